"""A stack of fits on a device: runs their epochs, and moves their state to and from the host."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.engines.choice import build_engine
from gpunn.engines.device import Device
from gpunn.engines.ops import Epoch, Setting, Stack, Total, Walk
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.training.fit import ModelFit
from gpunn.training.passes import Validation
from gpunn.training.plan import plan_epoch
from gpunn.training.randomness import Shuffler
from gpunn.training.stacking import (
    Batches,
    Store,
    model_bytes,
    shown_parameters,
    training_stack,
    without_training,
)


class Trainer:
    """Holds the data for a whole fit. `load` puts some or all of the fits on the device."""

    def __init__(self, fits: Sequence[ModelFit], device: Device) -> None:
        self._all, self._device = fits, device
        reserved = sum(map(model_bytes, fits))
        self._store = Store([fit.rows for fit in fits], device, reserved)
        held_out = [fit.validation for fit in fits if fit.validation]
        self._validation_store = Store(held_out, device, reserved, self._store) if held_out else None
        self._longest = max(len(fit.rows) for fit in fits)
        self.engine_name = fits[0].placement.engine
        self.fits: Sequence[ModelFit] = ()

    def load(self, fits: Sequence[ModelFit]) -> None:
        self.close()
        device = self._device
        self._batches = Batches(
            [fit.rows for fit in fits], self._store, fits[0].hyperparameters.batch_size, self._longest
        )
        self._share_shufflers(fits)
        self._stack = stack = self._stack_of(fits)
        task = self._batches.task(
            stack, len(self._shufflers), max(fit.hyperparameters.epochs for fit in self._all)
        )
        self.engine_name, self._engine = build_engine(self.engine_name, device, task)
        self._validation = None
        if self._validation_store:
            shares = [fit.validation for fit in fits if fit.validation]
            self._validation = Validation(
                without_training(stack), device, shares, self._validation_store, self.engine_name
            )
        self._best: Array = None
        self._has_new_best = np.zeros(len(fits), bool)
        self.fits = fits

    def _stack_of(self, fits: Sequence[ModelFit]) -> Stack:
        return training_stack(fits, self._device)

    def _time_left(self, running: list[int]) -> float:
        """Time that runs out for every model cuts the epoch short."""
        return max(self.fits[m].hyperparameters.max_time - self.fits[m].run.seconds for m in running)

    def _seconds_since(self, started: float) -> float:
        return time.perf_counter() - started

    def _share_shufflers(self, fits: Sequence[ModelFit]) -> None:
        lines: dict[Hashable, int] = {}
        self._shufflers: list[Shuffler] = []
        for walk, fit in zip(self._batches.walks, fits):
            arguments = fit.run, len(fit.rows), fit.hyperparameters.shuffle
            walk[Walk.SHUFFLE] = line = lines.setdefault(Shuffler.key(*arguments), len(lines))
            walk[Walk.STRIDE], walk[Walk.SHIFT] = fit.run.stride, fit.run.shift
            if line == len(self._shufflers):
                self._shufflers.append(Shuffler(*arguments))
        self._shuffles = np.zeros((len(lines), self._batches.length), np.int32)

    def drop_stopped(self) -> None:
        """Shrink the stack in eighths. Its size goes by how many still run, so a resume has the same."""
        if self._engine.skips_stopped:
            return
        running = [fit for fit in self.fits if not fit.run.ended]
        eighth = math.ceil(len(self._all) / 8)
        size = math.ceil(len(running) / eighth) * eighth
        if size < len(self.fits):
            self.pull()
            self.load([*running, *(fit for fit in self.fits if fit.run.ended)][:size])

    def _next_epoch(self, running: list[int]) -> tuple[Epoch, Array]:
        lines = self._batches.walks[:, Walk.SHUFFLE].tolist()
        self._drawing = {lines[model]: self._shufflers[lines[model]] for model in running}
        for line, shuffler in self._drawing.items():
            shuffler.advance()
            self._shuffles[line, : len(shuffler.order)] = shuffler.order
        for model in running:
            run, shuffler = self.fits[model].run, self._shufflers[lines[model]]
            run.shuffle, run.generator = shuffler.order, shuffler.generator_state
        active = np.array([not fit.run.ended for fit in self.fits])
        order, weights = self._batches.order(self._shuffles, active)
        plan, rows = plan_epoch(self.fits, self._stack, order, weights)
        return Epoch(order, plan, weights), rows

    def _draw_ahead(self) -> None:
        for shuffler in self._drawing.values():
            shuffler.draw_ahead()

    def run_epoch(self, on_rows: Callable[[int], None]) -> None:
        started = time.perf_counter()
        running = [model for model, fit in enumerate(self.fits) if not fit.run.ended]
        epoch, rows = self._next_epoch(running)
        deadline = started + self._time_left(running)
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
            for fit, taken in zip(self.fits, (rows[:done] > 0).sum(axis=0).tolist()):
                fit.state.steps += taken
        self._end_epoch(running, rows[:done].sum(axis=0).tolist(), started)

    def _end_epoch(self, running: list[int], rows: list[float], started: float) -> None:
        totals = self._engine.totals()
        losses = self.fits[0].rows.total(totals[:, Total.LOSS]).tolist()
        penalties, squares = (
            self._stack.settings[:, Setting.PENALTY].tolist(),
            totals[:, Total.SQUARES].tolist(),
        )
        validation = self._validation and self._validation()
        seconds, best = self._seconds_since(started), []
        for model in running:
            fit, scale = self.fits[model], self.fits[model].hyperparameters.loss_scale
            if not rows[model]:  # time ran out before its first batch with any weight
                fit.run.ended = "time"
                continue
            penalty = penalties[model] / 2 * squares[model] if penalties[model] else 0.0
            held_out = (
                (scale * float(validation[0][model]), float(validation[1][model])) if validation else None
            )
            if fit.monitor and held_out:
                held_out = held_out[0], fit.monitor(self._validation_logits(model))
            if fit.end_epoch(
                (scale * losses[model] + penalty) / rows[model], held_out, int(rows[model]), seconds
            ):
                best.append(model)
        if best:
            parameters = shown_parameters(self._stack)
            self._best = self._device.xp.zeros_like(parameters) if self._best is None else self._best
            chosen = slice(None) if len(best) == len(self.fits) else best
            self._best[chosen], self._has_new_best[chosen] = parameters[chosen], True

    def _validation_logits(self, model: int) -> Array:
        fit, stack = self.fits[model], self._stack
        parameters = stack.layout.convert(to_host(shown_parameters(stack)[model]), stack.architecture.layout)
        predictor = Predictor([replace(fit.state, parameters=parameters)])
        assert fit.validation is not None
        return to_host(predictor.map(fit.placement.device, fit.validation.X, lambda u: u[0].T))

    def wait(self) -> None:
        self._engine.wait()

    def pull(self) -> None:
        """Bring the fits' host states up to date."""
        stack, plain = self._stack, self._stack.architecture.layout
        parameters, moments = (
            stack.layout.convert(to_host(a), plain) for a in (stack.parameters, stack.moments)
        )
        best = stack.layout.convert(to_host(self._best), plain) if self._has_new_best.any() else None
        for model, fit in enumerate(self.fits):
            state = fit.state
            state.parameters[...], state.moments[...] = (
                parameters[model],
                moments[: len(state.moments), model],
            )
            state.averaging = None
            if state.weight_averaging:
                state.averaging = np.stack([parameters[model], moments[-1, model]])
                state.parameters[...] = moments[-1, model]
            fit.engine = self.engine_name
            if best is not None and self._has_new_best[model]:
                fit.run.best_parameters = best[model].copy()
            if not fit.error and not np.isfinite(fit.state.parameters).all():
                fit.diverge()
        self._has_new_best[:] = False

    def close(self) -> None:
        if self.fits:
            self._engine.close()
            if self._validation:
                self._validation.close()
            self.fits = ()
            del self._engine, self._validation, self._stack, self._best
