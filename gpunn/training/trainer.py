"""A stack of fits on a device: runs their epochs, and moves their state to and from the host."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.data.heads import Head
from gpunn.engines.choice import build_engine
from gpunn.program.ops import Setting, Total
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.training.bookkeeping import Bookkeeper, Results
from gpunn.training.ensemble import Ensemble
from gpunn.training.fit import ModelFit
from gpunn.training.passes import Validation
from gpunn.training.plan import PlannedEpoch, Planner
from gpunn.training.stacking import (
    Batches,
    Store,
    Uploads,
    copy_into_state,
    shown_parameters,
    training_stack,
    without_training,
)


class Trainer:
    """Holds the data for a whole fit. `load` puts some or all of the fits on the device."""

    _overlaps_epochs = True  # the host plans the next epoch, and books the last, while one runs

    def __init__(self, fits: Sequence[ModelFit], uploads: Uploads, reserved: int) -> None:
        """`reserved` is the device memory that the data must leave for the models."""
        self._all, self._device = fits, uploads.device
        self._store = Store([fit.rows for fit in fits], uploads, reserved)
        held_out = [fit.validation for fit in fits if fit.validation]
        self._validation_store = Store(held_out, uploads, reserved, self._store) if held_out else None
        self._epoch_seconds = math.inf
        self._longest = max(len(fit.rows) for fit in fits)
        self.engine_name = fits[0].placement.engine
        self.fits: Sequence[ModelFit] = ()

    def load(self, fits: Sequence[ModelFit]) -> None:
        self.close()
        device = self._device
        self._batches = Batches(
            [fit.rows for fit in fits], self._store, fits[0].hyperparameters.batch_size, self._longest
        )
        self._stack = stack = self._stack_of(fits)
        row_weights = None if stack.all_reduce else self._batches.weights_for_gpu(stack.dtype)
        self._planner = Planner(fits, stack, self._batches, weighs=row_weights is None)
        self._books = Bookkeeper(fits)
        self._loss_scales = np.array([fit.hyperparameters.loss_scale for fit in fits])
        self._loss_factors = np.array([fit.state.loss_factor or 1.0 for fit in fits])
        self._monitored = [model for model, fit in enumerate(fits) if fit.monitor]
        epochs = max(max(fit.hyperparameters.epochs, fit.expected_epochs) for fit in self._all)
        task = self._batches.task(stack, len(self._planner.shufflers), epochs)
        task.row_weights, task.max_time = row_weights, float(self._books.max_time.max())
        self._validation = None
        self._best: Array = None
        self._has_new_best = np.zeros(len(fits), bool)
        self.engine_name, self._engine = build_engine(self.engine_name, device, task)
        self.fits = fits
        if self._validation_store:
            shares, store = [fit.validation for fit in fits if fit.validation], self._validation_store
            self._validation = Validation(without_training(stack), device, shares, store, self.engine_name)

    def count_set_up(self, started: float) -> None:
        if self._device.kind == "cuda":
            self._books.count_set_up(self._seconds_since(started))

    def _stack_of(self, fits: Sequence[ModelFit]) -> Stack:
        return training_stack(fits, self._device)

    def _time_left(self) -> float:
        """Time that runs out for every model cuts the epoch short."""
        return float((self._books.max_time - self._books.seconds)[self._books.running].max())

    def _seconds_since(self, started: float) -> float:
        return time.perf_counter() - started

    def drop_stopped(self) -> None:
        """Shrink the stack in eighths. Its size goes by how many still run, so a resume has the same."""
        if self._books.has_postponed:  # so none has stopped
            return
        eighth = math.ceil(len(self._all) / 8)
        size = math.ceil(np.count_nonzero(self._books.running) / eighth) * eighth
        if size < len(self.fits) and not self._engine.skips_stopped:
            self.pull()
            self.load(sorted(self.fits, key=lambda fit: bool(fit.run.ended))[:size])

    def run_epoch(self, on_rows: Callable[[int], None]) -> Iterator[None]:
        """Yields before each wait for the device, so that the host can serve another stack meanwhile."""
        engine, books, started = self._engine, self._books, time.perf_counter()
        planned = self._planner.next_epoch(books)
        deadline = math.inf if books.has_postponed else started + self._time_left()
        rows, done = planned.rows_by_step, 0
        # So many steps keep the device busy while the host plans the next epoch.
        queued_first = len(rows) * self._planner.seconds / (self._epoch_seconds or math.inf)
        engine.start_epoch(planned.epoch)
        if self._overlaps_epochs:
            engine.meanwhile(self._planner.plan_ahead)
        try:
            while done < len(rows) and (time.perf_counter() < deadline or not rows[:done].any()):
                if done > queued_first:
                    engine.do_host_work()
                    yield
                    engine.wait()  # or the device's queue would grow past what Ctrl-C can stop
                count = min(engine.steps_per_call, len(rows) - done)
                engine.run(done, count)
                done += count
                books.catch_up()
                on_rows(int(rows[done - count : done].sum()))
            if self._validation:
                self._validation.launch()
            engine.do_host_work()
            yield
            counted = _so_far(planned, done)
            can_postpone = self._overlaps_epochs and not self._validation and books.can_postpone()
            totals = engine.totals()  # a GPU is idle from here to the next epoch's first launch
            self._epoch_seconds = time.perf_counter() - started
            if can_postpone and np.isfinite(totals).all():
                return books.postpone(partial(self._with_loss, counted, totals, self._seconds_since(started)))
            results = self._validated(self._with_loss(counted, totals))
            results = results._replace(seconds=self._seconds_since(started))
        except KeyboardInterrupt:
            books.take(_so_far(planned, done))
            raise
        self._keep_best(books.take(results))
        self._planner.record_draws(among=~books.running)

    def _with_loss(self, results: Results, totals: Array, seconds: float = 0.0) -> Results:
        penalties = self._stack.settings[:, Setting.PENALTY] / self._loss_factors
        summed = self._loss_scales * self.fits[0].rows.total(totals[:, Total.LOSS])
        with np.errstate(all="ignore"):  # a model with no rows gets NaN
            loss = (summed + np.where(penalties, penalties / 2 * totals[:, Total.SQUARES], 0)) / results.rows
        return results._replace(loss=loss, seconds=seconds)

    def _validated(self, results: Results) -> Results:
        if not self._validation:
            return results
        held_out_loss, score = self._validation.results()
        for model in self._monitored:
            if (monitor := self.fits[model].monitor) and np.isfinite(results.loss[model]):
                score[model] = monitor(self._validation_outputs(model))
        return results._replace(validation=(self._loss_scales * held_out_loss, score))

    def _keep_best(self, is_best: Array) -> None:
        if is_best.any():
            parameters = shown_parameters(self._stack)
            self._best = self._device.xp.zeros_like(parameters) if self._best is None else self._best
            self._device.xp.copyto(self._best, parameters, where=self._device.reach(is_best[:, None]))
            self._has_new_best |= is_best

    def _validation_outputs(self, model: int) -> Array:
        fit, stack = self.fits[model], self._stack
        parameters = stack.layout.convert(to_host(shown_parameters(stack)[model]), stack.architecture.layout)
        ensemble = Ensemble(Head.of(fit.state.architecture), [replace(fit.state, parameters=parameters)])
        assert fit.validation is not None
        return to_host(
            ensemble.map(Ensemble.outputs, fit.validation.X, fit.placement.device, "eager")
        ).astype(float)

    def wait(self) -> None:
        self._engine.wait()

    def pull(self) -> None:
        """Bring the fits' host states up to date."""
        self._books.catch_up()
        self._planner.record_draws()
        stack, plain = self._stack, self._stack.architecture.layout
        parameters, moments = (
            stack.layout.convert(to_host(a), plain) for a in (stack.parameters, stack.moments)
        )
        best = stack.layout.convert(to_host(self._best), plain) if self._has_new_best.any() else None
        for model, fit in enumerate(self.fits):
            copy_into_state(fit.state, parameters[model], moments[:, model])
            fit.engine = self.engine_name
            if best is not None and self._has_new_best[model]:
                fit.run.best_parameters = best[model].copy()
            if not fit.error and not np.isfinite(fit.state.parameters).all():
                fit.diverge()
                self._books.running[model] = False
        self._has_new_best[:] = False

    def close(self) -> None:
        if self.fits:
            self._engine.close()
            if self._validation:
                self._validation.close()
            self.fits = ()
            del self._engine, self._validation, self._stack, self._best, self._planner, self._books


def _so_far(planned: PlannedEpoch, done: int) -> Results:
    """The steps and rows of each model, after so many steps of the epoch."""
    sizes = planned.sizes
    if done == len(sizes.rows):
        return Results(sizes.steps_taken[-1], planned.rows)
    rows = sizes.rows[:done] * planned.running
    return Results(np.count_nonzero(rows, axis=0), rows.sum(axis=0))
