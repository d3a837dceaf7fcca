"""A stack of jobs on a device: runs their epochs, and moves their state to and from the host."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.engines.choice import build_engine
from gpunn.engines.device import Device
from gpunn.engines.ops import Epoch, Setting, Total, Walk
from gpunn.layers.architecture import Array
from gpunn.training.job import Job
from gpunn.training.passes import Validation
from gpunn.training.plan import plan_epoch
from gpunn.training.randomness import Shuffler
from gpunn.training.ranks import Ranks
from gpunn.training.stacking import Batches, Store, model_bytes, training_stack, without_training


class Trainer:
    """Holds the data for a whole fit. `load` puts some or all of the jobs on the device."""

    def __init__(self, jobs: Sequence[Job], device: Device, ranks: Ranks) -> None:
        self._all, self._device, self._ranks = jobs, device, ranks
        reserved = sum(map(model_bytes, jobs))
        self._store = Store([job.rows for job in jobs], device, reserved)
        held_out = [job.validation for job in jobs if job.validation]
        self._validation_store = Store(held_out, device, reserved, self._store) if held_out else None
        self._longest = max(ranks.gather(max(len(job.rows) for job in jobs)))
        self.engine_name = jobs[0].placement.engine
        self.jobs: Sequence[Job] = ()

    def load(self, jobs: Sequence[Job]) -> None:
        self.close()
        device, ranks = self._device, self._ranks
        self._batches = Batches(
            [job.rows for job in jobs], self._store, jobs[0].recipe.batch_size, self._longest
        )
        self._share_shufflers(jobs)
        self._stack = stack = training_stack(jobs, device)
        stack.first_row, stack.all_reduce = ranks.rank * self._batches.batch, ranks.all_reduce(device)
        task = self._batches.task(stack, len(self._shufflers), max(job.recipe.epochs for job in self._all))
        self._validation = None
        if self._validation_store:
            shares = [job.validation for job in jobs if job.validation]
            self._validation = Validation(
                without_training(stack), device, shares, self._validation_store, ranks
            )
        self._best: Array = None
        self._has_new_best = np.zeros(len(jobs), bool)
        self.engine_name, self._engine = build_engine(self.engine_name, device, task)
        self.jobs = jobs

    def _share_shufflers(self, jobs: Sequence[Job]) -> None:
        lines: dict[Hashable, int] = {}
        self._shufflers: list[Shuffler] = []
        for walk, job in zip(self._batches.walks, jobs):
            arguments = job.run, len(job.rows), job.recipe.shuffle
            walk[Walk.SHUFFLE] = line = lines.setdefault(Shuffler.key(*arguments), len(lines))
            walk[Walk.STRIDE], walk[Walk.SHIFT] = job.run.stride, job.run.shift
            if line == len(self._shufflers):
                self._shufflers.append(Shuffler(*arguments))
        self._shuffles = np.zeros((len(lines), self._batches.length), np.int32)

    def drop_stopped(self) -> None:
        """Shrink the stack in eighths. Its size goes by how many still run, so a resume has the same."""
        if self._engine.skips_stopped:
            return
        running = [job for job in self.jobs if not job.run.ended]
        eighth = math.ceil(len(self._all) / 8)
        size = math.ceil(len(running) / eighth) * eighth
        if size < len(self.jobs):
            self.pull()
            self.load([*running, *(job for job in self.jobs if job.run.ended)][:size])

    def _next_epoch(self, running: list[int]) -> tuple[Epoch, Array]:
        lines = self._batches.walks[:, Walk.SHUFFLE].tolist()
        self._drawing = {lines[model]: self._shufflers[lines[model]] for model in running}
        for line, shuffler in self._drawing.items():
            shuffler.advance()
            self._shuffles[line, : len(shuffler.order)] = shuffler.order
        for model in running:
            run, shuffler = self.jobs[model].run, self._shufflers[lines[model]]
            run.shuffle, run.generator = shuffler.order, shuffler.generator_state
        active = np.array([not job.run.ended for job in self.jobs])
        order, weights = self._batches.order(self._shuffles, active)
        plan, rows = plan_epoch(self.jobs, self._stack, order, weights, self._ranks)
        return Epoch(order, plan, weights), rows

    def _draw_ahead(self) -> None:
        for shuffler in self._drawing.values():
            shuffler.draw_ahead()

    def run_epoch(self, on_rows: Callable[[int], None]) -> None:
        started = time.perf_counter()
        running = [model for model, job in enumerate(self.jobs) if not job.run.ended]
        epoch, rows = self._next_epoch(running)
        # Time that runs out for every model cuts the epoch short; several ranks only agree between epochs.
        time_left = max(self.jobs[m].recipe.max_time - self.jobs[m].run.seconds for m in running)
        deadline = started + time_left if self._ranks.size == 1 else math.inf
        engine, steps, done = self._engine, len(rows), 0
        engine.start_epoch(epoch)
        engine.meanwhile(self._draw_ahead)
        try:
            while done < steps and (time.perf_counter() < deadline or not rows[:done].any()):
                if done:
                    engine.wait()  # or the device's queue would grow past what Ctrl-C can stop
                count = min(engine.steps_per_call, steps - done)
                engine.run(done, count)
                done += count
                on_rows(int(rows[done - count : done].sum()))
        finally:
            for job, taken in zip(self.jobs, (rows[:done] > 0).sum(axis=0).tolist()):
                job.state.steps += taken
        self._end_epoch(running, rows[:done].sum(axis=0).tolist(), started)

    def _end_epoch(self, running: list[int], rows: list[float], started: float) -> None:
        totals = self._engine.totals()
        losses = self._ranks.sum(totals[:, Total.LOSS]).tolist()
        penalties, squares = (
            self._stack.settings[:, Setting.PENALTY].tolist(),
            totals[:, Total.SQUARES].tolist(),
        )
        validation = self._validation and self._validation()
        seconds, best = max(self._ranks.gather(time.perf_counter() - started)), []
        for model in running:
            job, scale = self.jobs[model], self.jobs[model].recipe.loss_scale
            if not rows[model]:  # time ran out before its first batch with any weight
                job.run.ended = "time"
                continue
            penalty = penalties[model] / 2 * squares[model] if penalties[model] else 0.0
            held_out = (
                (scale * float(validation[0][model]), float(validation[1][model])) if validation else None
            )
            if job.end_epoch(
                (scale * losses[model] + penalty) / rows[model], held_out, int(rows[model]), seconds
            ):
                best.append(model)
        if best:
            parameters = self._stack.parameters
            self._best = self._device.xp.zeros_like(parameters) if self._best is None else self._best
            chosen = slice(None) if len(best) == len(self.jobs) else best
            self._best[chosen], self._has_new_best[chosen] = parameters[chosen], True

    def wait(self) -> None:
        self._engine.wait()

    def pull(self) -> None:
        """Bring the jobs' host states up to date."""
        stack, plain = self._stack, self._stack.architecture.layout
        parameters, moments = (
            stack.layout.convert(to_host(a), plain) for a in (stack.parameters, stack.moments)
        )
        best = stack.layout.convert(to_host(self._best), plain) if self._has_new_best.any() else None
        for model, job in enumerate(self.jobs):
            job.state.parameters[...], job.state.moments[...] = parameters[model], moments[:, model]
            job.engine = self.engine_name
            if best is not None and self._has_new_best[model]:
                job.run.best_parameters = best[model].copy()
            if not job.error and not np.isfinite(job.state.parameters).all():
                job.diverge()
        self._has_new_best[:] = False

    def close(self) -> None:
        if self.jobs:
            self._engine.close()
            if self._validation:
                self._validation.close()
            self.jobs = ()
            del self._engine, self._validation, self._stack, self._best
