"""The epoch loop, for one model or many."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from gpunn.data.rows import fingerprint
from gpunn.engines.backend import choose_device
from gpunn.engines.device import Device
from gpunn.training.job import Job
from gpunn.training.lbfgs import minimise
from gpunn.training.progress import ProgressBar
from gpunn.training.ranks import ALONE, Ranks
from gpunn.training.stacking import model_bytes
from gpunn.training.trainer import Trainer

_MOST_MODELS = 1 << 15  # a CUDA grid's second extent


@dataclass
class FitHooks:
    """Who looks on. When either function is called, the jobs' host states are up to date."""

    callback: Callable[[], object] | None = None  # after each epoch; a true result stops the fit
    save: Callable[[], None] | None = None
    save_interval: float = 60.0
    ranks: Ranks = ALONE
    shows_progress: bool = True
    independent: bool = False  # the jobs are not one model's, so some may diverge while others go on


def train(jobs: Sequence[Job], hooks: FitHooks) -> None:
    """Run the jobs to their ends, stacked where they can be. One that diverges is left with its `error`.

    Ctrl-C leaves every job with usable weights, and is raised again.
    """
    ranks = hooks.ranks
    _agree_on_start(jobs, hooks)
    unfinished = [job for job in jobs if not job.run.ended]
    rows = sum(len(job.rows) * (job.recipe.epochs - job.state.progress.epochs) for job in unfinished)
    shown = hooks.shows_progress and not ranks.rank and not any(job.recipe.verbose for job in jobs)
    try:
        with contextlib.closing(ProgressBar(ranks.sum(rows), shown)) as bar:
            for device, stack in _stacks(jobs, ranks):
                if all(job.run.ended for job in stack) or _is_over(jobs, hooks):
                    continue
                with device.active():
                    if stack[0].recipe.lbfgs_evaluations:
                        minimise(stack[0], device, ranks, hooks.callback)
                    else:
                        _train_stack(stack, device, hooks, bar)
    finally:
        for job in jobs:
            job.finish()
    if hooks.save and not ranks.rank and not any(job.error for job in jobs):
        hooks.save()
    for job in jobs:
        job.run.other_ranks = []


def _is_over(jobs: Sequence[Job], hooks: FitHooks) -> bool:
    return not hooks.independent and any(job.error for job in jobs)


def _agree_on_start(jobs: Sequence[Job], hooks: FitHooks) -> None:
    """Every rank starts from rank 0's model, whatever its own seed drew."""
    ranks, digests = hooks.ranks, {}
    ranks.check_same("Whether there is a checkpoint", hooks.save is not None)
    for job in jobs:
        state, run = job.state, job.run
        if hooks.save and job.recipe.lbfgs_evaluations:
            raise ValueError("checkpoint needs solver='adam' or 'sgd', not 'lbfgs'.")
        for name, rows in (("sample_weight", job.rows), ("the validation rows' weight", job.validation)):
            if any(ranks.gather(rows is not None)) and not ranks.sum(rows.total_weight if rows else 0) > 0:
                raise ValueError(f"{name} is zero for every row. Give at least one row a positive weight.")
        if hooks.save and not run.fingerprint:
            if (data := job.given.data) not in digests:
                digests[data] = fingerprint(job.given, job.given_validation)
            run.fingerprint = digests[data]
        if ranks.size > 1:
            ranks.check_same("The network", (state.architecture, state.dropout, job.placement.precision))
            ranks.check_same("The settings", replace(job.recipe, verbose=False))
            ranks.check_same("Whether there is validation data", job.validation is not None)
            start = state.parameters, state.moments, state.steps, state.progress, run.dropout_seed
            parameters, state.moments, state.steps, state.progress, run.dropout_seed = ranks.gather(
                None if ranks.rank else start
            )[0]
            state.parameters[...] = parameters


def _stacks(jobs: Sequence[Job], ranks: Ranks) -> Iterator[tuple[Device, Sequence[Job]]]:
    groups: dict[Hashable, list[Job]] = {}
    for job in jobs:
        groups.setdefault(job.stack_key(), []).append(job)
    for group in groups.values():
        device = choose_device(group[0].placement.device, group[0].rows.data.X, ranks.local_rank())
        size = 1
        if len(group) > 1:
            with device.active():
                fitting = device.free_bytes() // 2 // max(map(model_bytes, group))
            size = max(1, min(_MOST_MODELS, *ranks.gather(fitting)))
        for start in range(0, len(group), size):
            yield device, group[start : start + size]


def _train_stack(jobs: Sequence[Job], device: Device, hooks: FitHooks, bar: ProgressBar) -> None:
    saved = time.perf_counter()
    with contextlib.closing(Trainer(jobs, device, hooks.ranks)) as trainer:
        trainer.load(jobs)
        try:
            while running := [job for job in jobs if not job.run.ended]:
                if _is_over(jobs, hooks):
                    break
                trainer.drop_stopped()
                trainer.run_epoch(bar.advance)
                _report(running, bar, hooks.ranks)
                due = bool(hooks.save) and time.perf_counter() - saved >= hooks.save_interval
                if _oversee(trainer, hooks, due):
                    saved = time.perf_counter()
        except KeyboardInterrupt:
            if trainer.jobs:
                trainer.wait()
                trainer.pull()
            raise
        trainer.pull()


def _report(jobs: Sequence[Job], bar: ProgressBar, ranks: Ranks) -> None:
    for job in jobs:
        if job.lines and not ranks.rank:
            print(*job.lines, sep="\n")
        job.lines.clear()
    progress = jobs[0].state.progress
    if progress.history.loss:
        bar.show(progress.epochs, progress.history.loss[-1])


def _oversee(trainer: Trainer, hooks: FitHooks, save_is_due: bool) -> bool:
    """Give the callback and the checkpoint their turn. Returns whether a checkpoint was written."""
    ranks, jobs = hooks.ranks, trainer.jobs
    calls_back, save_is_due = map(any, zip(*ranks.gather((hooks.callback is not None, save_is_due))))
    if hooks.save and ranks.size > 1 and all(job.run.ended for job in jobs):
        save_is_due = True  # so that the last checkpoint knows every rank's data
    if not (calls_back or save_is_due):
        return False
    trainer.pull()
    if any(job.error for job in jobs):
        return False
    if calls_back:
        before = [job.state.parameters.copy() for job in jobs]
        stops = bool(hooks.callback and hooks.callback())
        edited = any((job.state.parameters != old).any() for job, old in zip(jobs, before))
        stops, edited = map(any, zip(*ranks.gather((stops, edited))))
        if edited:
            trainer.load(jobs)
        for job in jobs if stops else ():
            job.run.ended = "callback"
    if save_is_due and hooks.save:
        for job in jobs:
            job.run.other_ranks = []
            runs = ranks.gather(job.run)
            job.run.other_ranks = [] if ranks.rank else runs[1:]
        if not ranks.rank:
            hooks.save()
    return save_is_due
