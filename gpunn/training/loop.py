"""The epoch loop, for one model or many."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from gpunn.engines.backend import choose_device
from gpunn.engines.cuda import tuning
from gpunn.engines.device import CPU, Device
from gpunn.training.fit import ModelFit
from gpunn.training.lbfgs import minimise
from gpunn.training.progress import ProgressBar
from gpunn.training.side_by_side import MOST_STACKS, Job, run_side_by_side
from gpunn.training.stacking import Uploads, model_bytes
from gpunn.training.trainer import Trainer

_MOST_MODELS = 1 << 15  # limited by the second dimension of a CUDA grid
_BYTES_A_STACK = 256 << 20  # on a GPU, for cuBLAS's workspaces and the validation's buffers


class Saver(Protocol):
    """The part of a checkpoint that the loop uses."""

    interval: float

    def is_due(self) -> bool: ...

    def postpone(self, seconds: float) -> None: ...

    def save(self, is_last: bool) -> None: ...


@dataclass
class FitHooks:
    """What happens between epochs. The callback and the checkpoint find the fits' host states up to date."""

    callback: Callable[[], object] | None = None  # a true result stops the fits; it may also edit them
    checkpoint: Saver | None = None
    shows_progress: bool = True
    independent: bool = False  # the fits belong to separate models, so some may diverge while others go on
    uploads: Uploads | None = None  # to reuse what an earlier loop sent to the same device


class Loop:
    """The loop of one process. For several processes, distributed.py overrides the last few methods."""

    def __init__(self, fits: Sequence[ModelFit], hooks: FitHooks) -> None:
        self.fits, self.hooks = fits, hooks

    def run(self) -> None:
        try:
            with contextlib.closing(self._progress_bar()) as self._bar:
                started = time.perf_counter()
                for device, stacks in self._rounds():
                    if stacks := [stack for stack in stacks if self._running(stack)]:
                        with device.active():
                            self._train_stacks(stacks, device, started)
                    started = time.perf_counter()
            if self.hooks.checkpoint and not self._has_diverged():
                for fit in self.fits:
                    fit.keep_best()
                self._save(self.hooks.checkpoint, is_last=True)
        finally:
            for fit in self.fits:
                fit.finish()

    def _train_stacks(self, stacks: list[Sequence[ModelFit]], device: Device, started: float) -> None:
        first = stacks[0][0]
        if first.hyperparameters.lbfgs_evaluations:
            minimise(first, device, lambda: self._after_iteration(first))
            return
        # The stack with the most inputs is uploaded first, so that the others can reuse its columns.
        stacks.sort(key=lambda fits: -fits[0].state.architecture.sizes[0])
        uploads = self.hooks.uploads or Uploads(device)
        reserved = sum(model_bytes(fit) for fits in stacks for fit in fits)
        with contextlib.ExitStack() as cleanup:
            trainers = [self._trainer(fits, uploads, reserved) for fits in stacks]
            for trainer in trainers:
                cleanup.callback(trainer.close)
            run_side_by_side(
                device,
                [partial(trainer.load, fits) for trainer, fits in zip(trainers, stacks)],
                [self._epochs(trainer, fits, started) for trainer, fits in zip(trainers, stacks)],
            )

    def _epochs(self, trainer: Trainer, fits: Sequence[ModelFit], started: float) -> Job:
        trainer.count_set_up(started)
        try:
            while running := self._running(fits):
                trainer.drop_stopped()
                yield from trainer.run_epoch(partial(self._advance_bar, running[0]))
                self._report(running)
                self._between_epochs(trainer, fits)
        except KeyboardInterrupt:
            if trainer.fits:
                trainer.wait()
                trainer.pull()
            raise
        trainer.pull()

    def _between_epochs(self, trainer: Trainer, fits: Sequence[ModelFit]) -> None:
        checkpoint = self.hooks.checkpoint
        calls_back = self._any(self.hooks.callback is not None)
        saves = checkpoint is not None and self._any(checkpoint.is_due())
        if calls_back or saves:
            trainer.pull()
        if calls_back and not self._has_diverged() and self._call_back(fits):
            trainer.load(fits)
        if checkpoint and saves and not self._has_diverged():
            self._save(checkpoint, is_last=False)

    def _after_iteration(self, fit: ModelFit) -> None:
        self._report([fit])
        if self._any(self.hooks.callback is not None):
            self._call_back([fit])

    def _call_back(self, fits: Sequence[ModelFit]) -> bool:
        """Returns whether the callback changed what the device holds."""
        before = [(fit.state.parameters, _settings(fit)) for fit in fits]
        if self._any(bool(self.hooks.callback and self.hooks.callback())):
            for fit in fits:
                fit.run.ended = "callback"
        edits = (
            fit.state.parameters is not parameters or _settings(fit) != settings
            for fit, (parameters, settings) in zip(fits, before)
        )
        return self._any(any(edits))

    def _has_diverged(self) -> bool:
        return not self.hooks.independent and any(fit.error for fit in self.fits)

    def _running(self, fits: Sequence[ModelFit]) -> list[ModelFit]:
        return [] if self._has_diverged() else [fit for fit in fits if not fit.run.ended]

    def _rounds(self) -> Iterator[tuple[Device, list[Sequence[ModelFit]]]]:
        """Groups of stacks that train at once. A GPU takes several if they are independent and fit."""
        together: list[Sequence[ModelFit]] = []
        last: Device = CPU
        for device, stack in self._stacks():
            if together and not (device == last and self._can_share(device, [*together, stack])):
                yield last, together
                together = []
            together.append(stack)
            last = device
        yield last, together

    def _can_share(self, device: Device, stacks: Sequence[Sequence[ModelFit]]) -> bool:
        fits = [fit for stack in stacks for fit in stack]
        if device is CPU or not self.hooks.independent or len(stacks) > MOST_STACKS:
            return False
        if any(fit.hyperparameters.lbfgs_evaluations for fit in fits):
            return False
        with device.active():
            return sum(map(model_bytes, fits)) + len(stacks) * _BYTES_A_STACK <= device.free_bytes() // 2

    def _stacks(self) -> Iterator[tuple[Device, Sequence[ModelFit]]]:
        groups: dict[Hashable, list[ModelFit]] = {}
        for fit in self.fits:
            groups.setdefault(fit.stack_key(), []).append(fit)
        all_flops = sum(fit.flops()[1] for fit in self.fits)  # CUDA starts only once for all of them
        for group in groups.values():
            max_time = max(fit.hyperparameters.max_time for fit in group)
            is_small = not tuning.is_worth_a_gpu(all_flops, len(group) * group[0].flops()[0], max_time)
            device = self._device(group[0], is_small)
            size = 1 if len(group) == 1 else self._stack_size(group, device)
            for start in range(0, len(group), size):
                yield device, group[start : start + size]

    def _progress_bar(self) -> ProgressBar:
        left = [
            (fit, fit.hyperparameters.epochs - fit.state.progress.epochs) for fit in self._running(self.fits)
        ]
        rows = self.fits[0].rows.total(sum(len(fit.rows) * epochs for fit, epochs in left)) if left else 0
        is_verbose = any(fit.hyperparameters.verbose for fit in self.fits)
        return ProgressBar(rows, self.hooks.shows_progress and not is_verbose)

    def _report(self, fits: Sequence[ModelFit]) -> None:
        for fit in fits:
            fit.print_lines()

    def _advance_bar(self, fit: ModelFit, rows: int) -> None:
        progress = fit.state.progress
        if progress.history.loss:
            self._bar.show(progress.epochs, progress.history.loss[-1])
        self._bar.advance(rows)

    def _any(self, flag: bool) -> bool:
        return flag

    def _device(self, fit: ModelFit, is_small: bool) -> Device:
        return choose_device(fit.placement.device, fit.rows.data.X, is_small=is_small)

    def _stack_size(self, fits: Sequence[ModelFit], device: Device) -> int:
        with device.active():
            return max(1, min(_MOST_MODELS, device.free_bytes() // 2 // max(map(model_bytes, fits))))

    def _trainer(self, fits: Sequence[ModelFit], uploads: Uploads, reserved: int) -> Trainer:
        return Trainer(fits, uploads, reserved)

    def _save(self, checkpoint: Saver, is_last: bool) -> None:
        checkpoint.save(is_last)


def _settings(fit: ModelFit) -> Hashable:
    return fit.hyperparameters, fit.state.dropout, fit.state.weight_averaging
