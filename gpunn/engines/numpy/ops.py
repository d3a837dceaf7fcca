"""The ops in NumPy: every call is bound once to preallocated buffers."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from gpunn.engines.numpy.calls import Calls, aligned_zeros
from gpunn.engines.numpy.feed import HostFeed
from gpunn.engines.numpy.sparse import SparseInputs
from gpunn.engines.numpy.update import Update
from gpunn.engines.ops import Plan, Stack, Task, Total
from gpunn.formulas.activations import ACTIVATIONS
from gpunn.formulas.losses import LOSSES, SOFTMAX
from gpunn.layers import dropout
from gpunn.layers.architecture import Array


class NumpyOps:
    feed: HostFeed

    def __init__(self, stack: Stack, batch: int, sparse: bool = False) -> None:
        self.stack, self.batch = stack, batch
        self.do = Calls()
        self.recorded = self.do.recorded
        self.weighing: list[object] = []  # the calls that change nothing where every row's weight is 1
        self.theta = stack.layout.theta(stack.parameters)
        self._features, self._outputs = stack.architecture.sizes[0], stack.architecture.sizes[-1]
        # One buffer, so that one copy a step fills it: targets, row weights, and weights in the totals.
        self._truth = self._matrix(self._outputs + 2)
        self._truth[:, -2:] = 1
        self.targets, self.weights = self._truth[:, :-2], self._truth[:, -2:-1]
        self._now = np.zeros((stack.models, len(Plan)))
        self._sums = np.zeros((stack.models, len(Total)))
        self._undropped: dict[int, tuple[Array, Array]] = {}
        self._totalled: list[tuple[Total, Array]] = []
        self.inputs: Any = SparseInputs(stack, batch) if sparse else self._dense_inputs()

    @classmethod
    def for_task(cls, task: Task) -> NumpyOps:
        ops = cls(task.stack, task.batch, sparse=not isinstance(task.data.X, np.ndarray))
        ops.feed = HostFeed(task, ops.inputs, ops._truth, ops._now)
        return ops

    def _matrix(self, rows: int) -> Array:
        return aligned_zeros((self.stack.models, rows, self.batch), self.stack.dtype)

    def _dense_inputs(self) -> Array:
        rows = aligned_zeros((self.stack.models, self.batch, 1 + self._features), self.stack.dtype)
        rows[:, :, 0] = 1
        return rows.mT  # stored row by row as the data is, so that the gather transposes nothing

    @cached_property
    def flat_gradient(self) -> Array:
        return aligned_zeros(self.stack.parameters.shape, self.stack.dtype)

    @cached_property
    def gradient(self) -> list[Array]:
        return self.stack.layout.theta(self.flat_gradient)

    def gather(self) -> None:
        self.recorded.append(self.feed.next_batch)

    def product(self, a: Array, b: Array, out: Array = None) -> Array:
        out = self._matrix(a.shape[1]) if out is None else out
        if isinstance(b, SparseInputs):
            self.recorded.append(partial(b.forward if b is self.inputs else b.gradient, a, out))
            return out
        left, right, result = (a, b, out) if out[0].flags.c_contiguous else (b.mT, a.mT, out.mT)
        if self.stack.models == 1:
            self.recorded.append(partial(left[0].dot, right[0], result[0]))  # half of matmul's overhead
        else:
            self.do(np.matmul if left.shape[2] > 1 else np.multiply, left, right, out=result)
        return out

    def activate(self, layer: int, u: Array) -> Array:
        h = self._matrix(1 + u.shape[1])
        h[:, 0] = 1
        activation = ACTIVATIONS[self.stack.architecture.activations[layer - 1]]
        if self.stack.drops(layer):
            value, mask = self._undropped[layer] = self._matrix(u.shape[1]), self._dropout_mask(layer, u)
            activation.value(self.do, u, value)
            self.do(np.multiply, value, mask, out=h[:, 1:])
        else:
            activation.value(self.do, u, h[:, 1:])
        return h

    def _dropout_mask(self, layer: int, u: Array) -> Array:
        """0 for a dropped unit, and 1 / (1 − rate) for a kept one."""
        do, rates = self.do, self.stack.dropout[:, layer - 1, None, None]
        bits, spare = do.scratch(u, "bits", np.uint32), do.scratch(u, "spare", np.uint32)
        keys, offsets = np.zeros((len(u), u.shape[1], 1), np.uint32), dropout.unit_offsets(layer, u.shape[1])
        do(np.positive, self._now[:, Plan.KEY, None, None], out=keys, casting="unsafe")
        do(np.add, keys, offsets[:, None], out=keys)
        do.recorded.append(partial(dropout.mix, keys, np.zeros_like(keys)))
        do(np.add, keys, dropout.row_offsets(self.stack.first_row, self.batch), out=bits)
        do.recorded.append(partial(dropout.mix, bits, spare))
        kept = do(np.greater_equal, bits, dropout.thresholds(rates), out=do.scratch(u, dtype=bool))
        return do(np.multiply, kept, (1 / (1 - rates)).astype(u.dtype), out=self._matrix(u.shape[1]))

    def times_slope(self, layer: int, error: Array, u: Array, h: Array) -> Array:
        value, mask = self._undropped.get(layer, (h[:, 1:], None))
        slope = ACTIVATIONS[self.stack.architecture.activations[layer - 1]].slope(self.do, u, value)
        if mask is not None:
            self.do(np.multiply, error, mask, out=error)
        return self.do(np.multiply, error, slope, out=error)

    def loss(self, u: Array) -> Array:
        architecture = self.stack.architecture
        terms, delta = self._matrix(self._outputs), self._matrix(self._outputs)
        LOSSES[architecture.loss].record(self.do, u, self.targets, terms, delta, architecture.loss_parameter)
        self._add_to_total(Total.LOSS, terms)
        return self._weigh(delta, self.weights)

    def _weigh(self, values: Array, weights: Array) -> Array:
        self.do(np.multiply, values, weights, out=values)
        self.weighing.append(self.recorded[-1])
        return values

    def score(self, u: Array, scale: Array) -> None:
        """Add to the totals 1 for each row classified rightly, or its squared errors times `scale`."""
        do, t, loss = self.do, self.targets, LOSSES[self.stack.architecture.loss]
        row = do.scratch(u[:, :1], "right", bool)
        if not loss.classifies:
            terms = self._matrix(self._outputs)
            do.recorded.append(lambda: np.subtract(loss.output.value(u), t, out=terms))
            do(np.multiply, do(np.square, terms, out=terms), scale[:, :, None].astype(u.dtype), out=terms)
        elif loss.output is SOFTMAX:
            chosen, true = (do.scratch(row, name, np.intp) for name in ("chosen", "true"))
            do(np.argmax, u, out=chosen, axis=1, keepdims=True)
            terms = do(np.equal, chosen, do(np.argmax, t, out=true, axis=1, keepdims=True), out=row)
        else:
            chosen, true = (do.scratch(u, name, bool) for name in ("chosen", "true"))
            do(np.equal, do(np.greater, u, 0.0, out=chosen), do(np.greater, t, 0.5, out=true), out=chosen)
            terms = do(np.logical_and.reduce, chosen, out=row, axis=1, keepdims=True)
        self._add_to_total(Total.SCORE, do.copy(terms, out=self._matrix(terms.shape[1])))

    def _add_to_total(self, total: Total, terms: Array) -> None:
        weighted = self._weigh(terms, self._truth[:, -1:])
        running = self._matrix(terms.shape[1])
        self._totalled.append((total, self.do(np.add, running, weighted, out=running)))

    def update(self) -> None:
        if self.stack.all_reduce:
            self.recorded.append(partial(self.stack.all_reduce, self.flat_gradient))
        for model in range(self.stack.models):
            update = Update(self.stack, model, self.flat_gradient[model], self._now[model], self._sums[model])
            self.recorded.append(update.apply)

    def accumulate(self, total: Array) -> None:
        self.do(np.add, total, self.flat_gradient, out=total)

    def count_first(self, rows: int) -> None:
        """Without a gather: give the batch's first rows a weight of 1, and the others none."""
        self._truth[:, -2:] = np.arange(self.batch) < rows

    def carry_totals(self) -> None:
        """Move the running sums into float64, before float32 would round new terms away."""
        for total, running in self._totalled:
            self._sums[:, total] += running.sum(axis=(1, 2), dtype=np.float64)
            running.fill(0)

    def take_totals(self) -> Array:
        self.carry_totals()
        totals = self._sums.copy()
        self._sums.fill(0)
        return totals

    def replay(self) -> None:
        with np.errstate(all="ignore"):  # overflow is caught as divergence, with a better message
            self.do.replay()
