"""Online learning: one model's recorded step and its buffers, kept from one small data set to the next.

Recording a step takes many times as long as running it, so the loop in loop.py would spend most of such
a call on setting up. The host's state is still the truth: each call starts from it, and writes it last.
"""

from __future__ import annotations

import math
import time

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.rows import Rows
from gpunn.engines.choice import build_engine
from gpunn.engines.device import Device
from gpunn.engines.ops import Dataset, Epoch, Plan, Total
from gpunn.layers.architecture import Array
from gpunn.training.fit import ModelFit
from gpunn.training.plan import fill_step_columns
from gpunn.training.stacking import Batches, Store, copy_into_stack, copy_into_state, training_stack

# Beyond either, an epoch takes far longer than setting it up.
_MOST_STEPS, _MOST_MULTIPLY_ADDS = 64, 1 << 28


def is_small(fit: ModelFit, rows: Rows) -> bool:
    count = len(rows)
    return (
        count <= _MOST_STEPS * fit.hyperparameters.batch_size
        and count * len(fit.state.parameters) <= _MOST_MULTIPLY_ADDS
        and not is_sparse(rows.data.X)
    )


def _form(rows: Rows) -> tuple[object, ...]:
    return rows.data.X.dtype, rows.data.targets.dtype, rows.data.targets.ndim, rows.weights is None


class OnlineTrainer:
    """For data sets of the form of `first`, with at most as many rows. Use it within `device.active`."""

    def __init__(self, fit: ModelFit, device: Device, first: Rows) -> None:
        self._fit, self._device, self._form = fit, device, _form(first)
        self._data = Dataset(*(device.reach(array).copy() for array in (first.data.X, first.data.targets)))
        own = Rows(self._data, first.weights)
        self._batches = Batches([own], Store([own], device, 0), fit.hyperparameters.batch_size)
        self._stack = training_stack([fit], device)
        task = self._batches.task(self._stack, epochs=fit.expected_epochs)
        self.engine_name, self._engine = build_engine(fit.placement.engine, device, task)
        self._shuffle: Array = None  # that `_order` was made from
        self._plan = np.zeros((task.steps, 1, len(Plan)))
        self._planned = np.zeros((_MOST_STEPS, 1, len(Plan)))
        self._planned_for, self._planned_from = (math.nan, 0), 0

    def takes(self, device: Device, rows: Rows) -> bool:
        """Fewer rows are padded, unless that would be most of the work."""
        room = len(self._data.X)
        fits = len(rows) <= room <= max(256, 4 * len(rows))
        return fits and device == self._device and _form(rows) == self._form

    def run_epoch(self, rows: Rows, shuffle: Array, dropout_seed: int) -> None:
        """Raises the fit's `error` if it diverges. Whatever fails, the fit's state stays as it was."""
        fit, stack, started = self._fit, self._stack, time.perf_counter()
        for buffer, array in ((self._data.X, rows.data.X), (self._data.targets, rows.data.targets)):
            buffer[: len(shuffle)] = self._device.reach(array)
        copy_into_stack(fit.state, stack, self._device)
        epoch, steps, trained_rows = self._epoch(rows.weights, shuffle, dropout_seed)
        try:
            self._engine.start_epoch(epoch)
            self._engine.run(0, len(self._plan))
            totals = self._engine.totals()[0].tolist()
        finally:
            self._engine.close()  # no thread of ours outlives the call

        hyper, plain = fit.hyperparameters, stack.architecture.layout
        penalty = hyper.penalty and hyper.penalty / 2 * totals[Total.SQUARES]
        loss = (hyper.loss_scale * totals[Total.LOSS] + penalty) / trained_rows
        parameters = stack.layout.convert(to_host(stack.parameters)[0], plain)
        moments = stack.layout.convert(to_host(stack.moments)[:, 0], plain)
        if not (math.isfinite(loss) and np.isfinite(parameters).all()):
            raise fit.divergence()
        copy_into_state(fit.state, parameters, moments)
        fit.state.steps += steps
        fit.state.progress.epochs, fit.run.ended = 0, None
        fit.end_epoch(loss, None, trained_rows, time.perf_counter() - started)

    def _epoch(self, row_weights: Array, shuffle: Array, dropout_seed: int) -> tuple[Epoch, int, int]:
        """What plan.py works out for a stack, in plain numbers; with the steps and rows that train."""
        if shuffle is not self._shuffle:
            shuffles = np.zeros((1, self._batches.length), np.int32)
            shuffles[0, : len(shuffle)], self._batches.counts[0] = shuffle, len(shuffle)
            self._order, self._shuffle = self._batches.order_of(shuffles, True), shuffle
        order, steps, trained_rows = self._order, 0, 0
        weights = None if row_weights is None else order.spread(lambda model: row_weights, 0.0)
        columns_by_step = self._coming_steps(dropout_seed)
        for step in range(order.steps):
            rows = max(0, min(order.batch, len(shuffle) - step * order.batch))
            weight = rows if weights is None else weights[step].sum()
            columns = self._plan[step, 0]
            columns[:] = columns_by_step[steps, 0]
            if weight:
                columns[Plan.INVERSE_BATCH_WEIGHT], columns[Plan.LOSS_WEIGHT] = 1 / weight, rows / weight
                steps, trained_rows = steps + 1, trained_rows + rows
        return Epoch(order, self._plan, weights), steps, trained_rows

    def _coming_steps(self, dropout_seed: int) -> Array:
        """The plan of the model's next steps, but for their batches' weights. It serves many calls."""
        state = self._fit.state
        key, used = (state.progress.rate, dropout_seed), state.steps - self._planned_from
        if key != self._planned_for or used + len(self._plan) > len(self._planned):
            numbers = state.steps + 1 + np.arange(len(self._planned))[:, None]
            fill_step_columns(self._planned, self._stack, state.progress.rate, numbers, dropout_seed)
            self._planned_for, self._planned_from, used = key, state.steps, 0
        return self._planned[used:]
