"""Online learning: one model's recorded step and its buffers, kept from one small data set to the next.

Recording a step takes many times as long as running it, so the loop in loop.py would spend most of such
a call on setting up. The host's state is still the truth: each call starts from it, and writes it last.
"""

from __future__ import annotations

import copy
import math
import operator
import time
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.heads import Head
from gpunn.data.rows import Dataset, Rows
from gpunn.engines.backend import choose_device
from gpunn.engines.base import training_flops
from gpunn.engines.choice import build_engine
from gpunn.engines.cuda import tuning
from gpunn.engines.device import Device
from gpunn.engines.task import Epoch
from gpunn.program.ops import Plan, Total
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.training.coordinates import with_bounds
from gpunn.training.fit import ModelFit
from gpunn.training.plan import fill_step_columns
from gpunn.training.stacking import Batches, Store, Uploads, copy_into_stack, copy_into_state, training_stack
from gpunn.training.standardizing import awaits_spreads

# Beyond either, an epoch takes far longer than setting it up.
_MOST_STEPS, _MOST_MULTIPLY_ADDS = 64, 1 << 28


# A stream that has lasted so far is expected to go on much longer. `auto` is asked again as it doubles.
_EXPECTED_GROWTH, _FIRST_REVIEW = 32, 16


def _is_small(fit: ModelFit, rows: Rows) -> bool:
    count = len(rows)
    return (
        count <= _MOST_STEPS * fit.hyperparameters.batch_size
        and count * fit.state.architecture.weights_a_row <= _MOST_MULTIPLY_ADDS
        and not is_sparse(rows.data.X)
    )


def _form(rows: Rows) -> tuple[object, ...]:
    data = rows.data
    derivatives = data.gradient_weight and data.gradients.dtype
    return data.X.dtype, data.targets.dtype, data.targets.ndim, rows.weights is None, derivatives


class Stream:
    """A run of `partial_fit` calls. It takes over the fit of a call that went through the training loop."""

    def __init__(self, fit: ModelFit, earlier: Stream | None, settings: Any) -> None:
        """`settings` is whatever the model must have unchanged for the stream to go on."""
        self.calls: int = 1 + (earlier.calls if earlier else 0)
        self._fit, self.settings, weight = copy.copy(fit), settings, fit.rows.data.gradient_weight
        # Neither the user's arrays nor the model are kept alive from here.
        self._fit.given = self._fit.rows = Rows(Dataset(np.empty((0, 0)), np.empty(0), None, weight))
        self._fit.model = None
        self.head = Head.of(fit.state.architecture)
        self._fixed = _fixed_parts(fit.state)
        self._trainer: OnlineTrainer | None = None
        self._next_review = _FIRST_REVIEW
        self.order: Array = ()  # of the latest call's rows
        self.generator: Any = None  # whatever the model keeps of the generator that it drew that from

    @property
    def expected_calls(self) -> int:
        return _EXPECTED_GROWTH * self.calls if self.calls >= _FIRST_REVIEW else 1

    def takes(self, state: State, rows: Rows) -> bool:
        """Whether this fast path can handle a call. The others go through the training loop."""
        is_alike = all(map(operator.is_, _fixed_parts(state), self._fixed))
        has_same_targets = rows.data.targets.shape[1:] in ((), (self.head.targets,))
        is_alike &= rows.data.gradient_weight == self._fit.rows.data.gradient_weight
        is_alike &= not (rows.data.gradient_weight and awaits_spreads(state))
        return is_alike and has_same_targets and _is_small(self._fit, rows)

    def learn(self, state: State, rows: Rows, order: Array, dropout_seed: int) -> tuple[State, str]:
        """One epoch, as the training loop would run it. Returns the new state, and the engine's name."""
        fit = self._fit
        fit.check_rows("sample_weight", rows)
        state = with_bounds(state, rows, is_partial=True)
        is_worth_a_gpu = tuning.is_worth_a_gpu(training_flops(state.architecture.weights_a_row, len(rows)))
        device = choose_device(fit.placement.device, rows.data.X, is_small=not is_worth_a_gpu)
        fit.state = State(**vars(state))
        try:
            with device.active():
                trainer = self._trainer_for(device, rows)
                trainer.run_epoch(rows, order, dropout_seed)
        except BaseException:
            self._trainer = None  # its buffers may hold NaN
            raise
        self.calls += 1
        fit.print_lines()
        return fit.state, trainer.engine_name

    def _trainer_for(self, device: Device, rows: Rows) -> OnlineTrainer:
        is_review_due = self.calls >= self._next_review and self._fit.placement.engine == "auto"
        if is_review_due or not self._trainer or not self._trainer.takes(device, rows):
            self._fit.expected_epochs = self.expected_calls
            self._trainer = OnlineTrainer(self._fit, device, rows)
            self._next_review = max(_FIRST_REVIEW, 2 * self.calls)
        return self._trainer


def _fixed_parts(state: State) -> tuple[object, ...]:
    """What a stream's buffers and recorded step depend on. They are compared by identity."""
    scaling = state.input_scaling, state.target_scaling, state.loss_factor
    # Any fit outside the stream gives the state a new `progress`.
    training = state.progress, state.optimizer, state.dropout, state.weight_averaging
    return state.architecture, state.parameters.dtype.type, *scaling, *training


class OnlineTrainer:
    """For data sets of the form of `first`, with at most as many rows. Use it within `device.active`."""

    def __init__(self, fit: ModelFit, device: Device, first: Rows) -> None:
        self._fit, self._device, self._form = fit, device, _form(first)
        data = first.data.for_training()
        self._data = Dataset(*(device.reach(array).copy() for array in (data.X, data.targets)))
        own = Rows(self._data, first.weights)
        self._batches = Batches([own], Store([own], Uploads(device), 0), fit.hyperparameters.batch_size)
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
        data = rows.data.for_training()
        for buffer, array in ((self._data.X, data.X), (self._data.targets, data.targets)):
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
        penalty = hyper.penalty and hyper.penalty / 2 * totals[Total.SQUARES] / (fit.state.loss_factor or 1)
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
        if key != self._planned_for or not 0 <= used <= len(self._planned) - len(self._plan):
            numbers = state.steps + 1 + np.arange(len(self._planned))[:, None]
            fill_step_columns(self._planned, self._stack, state.progress.rate, numbers, dropout_seed)
            self._planned_for, self._planned_from, used = key, state.steps, 0
        return self._planned[used:]
