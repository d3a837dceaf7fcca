"""The ops in CuPy: products, and ElementwiseKernels bound once to preallocated buffers."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import cupy
import numpy as np

from gpunn.engines.cuda import kernels
from gpunn.engines.cuda.cublas import Products
from gpunn.engines.cuda.feed import DeviceFeed, read_back
from gpunn.engines.ops import Plan, Setting, Stack, Total
from gpunn.errors import warn
from gpunn.layers import dropout
from gpunn.layers.architecture import Array

_FEW_OUTPUTS = 32  # up to here one thread takes a whole row's loss
_UPDATE_THREADS = 1 << 18  # fills the largest device, and bounds the running sums of squared weights
_MOST_PARTS = 128


def _operand_type(stack: Stack) -> Any:
    if stack.precision != "bfloat16":
        return stack.dtype
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def products_if_needed(stack: Stack) -> Products | None:
    """Our binding where it loads: CuPy's own handle is destroyed with its thread, which breaks captures."""
    try:
        return Products(stack.precision)
    except (OSError, AttributeError, RuntimeError) as error:
        if stack.models > 1 or stack.precision != stack.dtype.name:
            slower = f"products run in {stack.dtype}, a model at a time"
            warn(f"cuBLAS could not be bound ({error}), so {slower}.", RuntimeWarning)
        return None


class CupyOps:
    """With `products`, our cuBLAS binding multiplies; without, CuPy does, a model at a time."""

    feed: DeviceFeed

    def __init__(self, stack: Stack, batch: int, products: Products | None = None) -> None:
        self.stack, self.batch, self._products = stack, batch, products
        self.recorded: list[Callable[[], object]] = []
        self._collective: object = None
        self._buffers: list[Array] = []  # a graph keeps no array alive
        models, layout, sizes = stack.models, stack.layout, stack.architecture.sizes
        self._columns = -(-batch // kernels.MANY_OUTPUTS_ROWS) * kernels.MANY_OUTPUTS_ROWS
        self._operand = _operand_type(stack) if products else stack.dtype
        self._operands = stack.parameters.astype(self._operand, copy=False)
        self.theta = layout.theta(self._operands)
        # Stored row by row as the data is, so that the gather reads and writes in order.
        self._input_rows = cupy.zeros((models, self._columns, layout.with_bias(sizes[0])), self._operand)
        self._input_rows[:, :, 0] = 1
        self.inputs = self._input_rows.mT
        self.targets, self.weights = self._matrix(layout.padded(sizes[-1])), self._matrix(1)
        self._now = cupy.ones((models, len(Plan)))
        self._steps = cupy.zeros((models, kernels.STEP_VALUES), stack.dtype)
        self._settings = (
            cupy.zeros((models, len(Setting))) if stack.settings is None else cupy.asarray(stack.settings)
        )
        self.lanes = min(layout.size, max(32, _UPDATE_THREADS // models // 32 * 32))
        self._parts = max(1, min(_MOST_PARTS, self.lanes // 2048))
        self.losses, self._scores = cupy.zeros((2, models, 1, self._columns))
        self.squares = cupy.zeros((models, self.lanes if stack.optimizer and stack.penalised else 1))
        self._totals = cupy.zeros((models, len(Total), self._parts))

    def _matrix(self, rows: int, dtype: Any = None) -> Array:
        self._buffers.append(cupy.zeros((self.stack.models, rows, self._columns), dtype or self.stack.dtype))
        return self._buffers[-1]

    def _launch(self, kernel: Any, *arguments: Any, **keywords: Any) -> None:
        self.recorded.append(partial(kernel, *arguments, **keywords))

    @cached_property
    def flat_gradient(self) -> Array:
        return cupy.zeros_like(self.stack.parameters)

    @cached_property
    def gradient(self) -> list[Array]:
        return self.stack.layout.theta(self.flat_gradient)

    def gather(self) -> None:
        stack, feed, sizes = self.stack, self.feed, self.stack.architecture.sizes
        scalings = stack.input_scaling, stack.target_scaling
        options = len(feed.X) > 1, feed.targets.ndim == 1, feed.weighted, *(s is not None for s in scalings)
        self._launch(
            kernels.gather(*options),
            *[*feed.X, feed.targets, feed.order, feed.weights, feed.plan, feed.cursor, self._settings],
            *[self._totals if scaling is None else cupy.asarray(scaling) for scaling in scalings],
            *[len(feed.order), stack.models, self.batch, self._columns],
            *[sizes[0], self._input_rows.shape[2], sizes[-1], self.targets.shape[1]],
            *[self._input_rows, self.targets, self.weights, self._now, self._steps],
            size=stack.models * (self.batch * (sizes[0] + sizes[-1] + 1) + 1),
        )

    def product(self, a: Array, b: Array, out: Array = None) -> Array:
        out = self._matrix(a.shape[1]) if out is None else out
        left, right, result = (a, b, out) if out.strides[2] == out.itemsize else (b.mT, a.mT, out.mT)
        if self._products:
            self.recorded.append(self._products.record(left, right, result))
        else:  # two-dimensional, since on a stack of transposed views CuPy would copy
            for model in range(self.stack.models):
                self._launch(cupy.matmul, left[model], right[model], out=result[model])
        return out

    def _on_layer(self, kernel: Any, layer: int, u: Array, *rest: Any) -> None:
        stack, units = self.stack, self.stack.architecture.sizes[layer]
        drops = stack.drops(layer)
        if drops:
            rates = stack.dropout[:, layer - 1]
            mask = cupy.asarray(dropout.thresholds(rates)), cupy.asarray(1 / (1 - rates), stack.dtype)
        else:
            mask = cupy.empty(1, np.uint32), self.weights  # not read
        self._launch(
            kernel(stack.architecture.activations[layer - 1], drops),
            *[u, self._now, *mask, layer, stack.first_row, units, u.shape[1], self._columns, *rest],
            size=stack.models * units * self._columns,
        )

    def activate(self, layer: int, u: Array) -> Array:
        h = self._matrix(self.stack.layout.with_bias(u.shape[1]), self._operand)
        h[:, 0] = 1
        self._on_layer(kernels.activate, layer, u, h.shape[1], h)
        return h

    def times_slope(self, layer: int, error: Array, u: Array, h: Array) -> Array:
        delta = error if error.dtype == self._operand else self._matrix(u.shape[1], self._operand)
        self._on_layer(kernels.times_slope, layer, u, error, delta)
        return delta

    def _row_arguments(self, u: Array) -> list[Any]:
        extents = self.stack.architecture.sizes[-1], u.shape[1], self._columns
        return [u, self.targets, self.weights, self._now, *map(np.int32, extents)]

    def loss(self, u: Array) -> Array:
        architecture, delta = self.stack.architecture, self._matrix(u.shape[1], self._operand)
        arguments = (*self._row_arguments(u), np.float64(architecture.loss_parameter), delta, self.losses)
        if architecture.sizes[-1] <= _FEW_OUTPUTS:
            self._launch(kernels.loss(architecture.loss), *arguments)
        else:
            kernel = kernels.many_outputs(architecture.loss, self.stack.dtype.name, self._operand.name)
            grid = self._columns // kernels.MANY_OUTPUTS_ROWS, self.stack.models
            self._launch(kernel, grid, (kernels.MANY_OUTPUTS_ROWS * kernels.MANY_OUTPUTS_LANES,), arguments)
        return delta

    def score(self, u: Array, scale: Array) -> None:
        kernel = kernels.score(self.stack.architecture.loss)
        self._launch(kernel, *self._row_arguments(u), cupy.asarray(scale, self.stack.dtype), self._scores)

    def update(self) -> None:
        stack, gradient = self.stack, self.flat_gradient
        models, size = stack.parameters.shape
        settings, is_weight = self._settings, cupy.asarray(stack.layout.is_weight())
        norm_parts = cupy.zeros((models, self._parts))
        if stack.all_reduce:
            self._launch(stack.all_reduce, gradient)
            self._collective = self.recorded[-1]
        if stack.clipped:
            arguments = stack.parameters, gradient, is_weight, self._now, settings, np.int64(size), norm_parts
            kernel = kernels.gradient_squares(stack.dtype.name)
            self._launch(kernel, (self._parts, models), (kernels.SUM_THREADS,), arguments)
        self._launch(
            kernels.update(stack.optimizer, stack.penalised, stack.clipped, self._operand != stack.dtype),
            *[gradient, is_weight, self._steps, self._now, settings, norm_parts],
            *[self._parts, models, size, self.lanes],
            *[stack.parameters, stack.moments, self._operands, self.squares, self.feed.cursor],
            size=models * self.lanes,
        )

    def accumulate(self, total: Array) -> None:
        self._launch(cupy.add, total, self.flat_gradient, total)

    def count_first(self, rows: int) -> None:
        """Without a gather: give the batch's first rows a weight of 1, and the others none."""
        self.weights[...] = cupy.arange(self._columns) < rows

    def advance(self) -> None:
        """Move on to the next batch in a step that has no update to do so."""
        self._launch(cupy.add, self.feed.cursor, 1, self.feed.cursor)

    def collect_totals(self) -> None:
        counts = np.int64(self._columns), self.squares, np.int64(self.squares.shape[1])
        grid, arguments = (self._parts, self.stack.models), (self.losses, self._scores, *counts, self._totals)
        kernels.take_totals()(grid, (kernels.SUM_THREADS,), arguments)

    def read_totals(self) -> Array:
        return read_back(self._totals).sum(axis=2)

    def take_totals(self) -> Array:
        self.collect_totals()
        return self.read_totals()

    def warm_up(self) -> None:
        """Compile and run all that needs no other process. Before the first plan arrives, no model moves."""
        for call in self.recorded:
            if call is not self._collective:
                call()
        self.take_totals()

    def replay(self) -> None:
        for call in self.recorded:
            call()
