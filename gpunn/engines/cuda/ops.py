"""A program's ops in CuPy: products and kernels, each bound once to preallocated buffers."""

from __future__ import annotations

from functools import cached_property, partial
from itertools import chain

import cupy

from gpunn.engines.cuda.biases import sum_biases_in_maps
from gpunn.engines.cuda.buffers import Buffers
from gpunn.engines.cuda.compiling import compile_all
from gpunn.engines.cuda.cublas import BlasProducts
from gpunn.engines.cuda.feed import DeviceFeed, read_back
from gpunn.engines.cuda.gather import bind_gather
from gpunn.engines.cuda.grid import TableGradient, bind_lookup
from gpunn.engines.cuda.kernel import Call, call_each, launch_compilers
from gpunn.engines.cuda.losses import bind_softmax, bind_totals
from gpunn.engines.cuda.maps import bind_map
from gpunn.engines.cuda.update import bind_update
from gpunn.errors import warn
from gpunn.program import ops as op_types
from gpunn.program.ops import Op, OuterProduct, Style, Value
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.program.steps import Step, record


def products_if_available(stack: Stack) -> BlasProducts | None:
    """Our binding where it loads: CuPy's own handle is destroyed with its thread, which breaks captures."""
    try:
        return BlasProducts(stack.precision)
    except (OSError, AttributeError, RuntimeError) as error:
        if stack.models > 1 or stack.precision != stack.dtype.name:
            slower = f"products run in {stack.dtype}, a model at a time"
            warn(f"cuBLAS could not be bound ({error}), so {slower}.", RuntimeWarning)
        return None


def _bind_product(products: BlasProducts | None, a: Array, b: Array, out: Array) -> list[Call]:
    """out = a @ b for each model."""
    if products:
        return [products.record(a, b, out)]
    # Two-dimensional, since on a stack of transposed views CuPy would copy.
    return [partial(cupy.matmul, a[model], b[model], out=out[model]) for model in range(len(out))]


class CupyOps:
    """A GPU's `Runner`. A feed lets it gather. With no `products`, CuPy multiplies."""

    def __init__(
        self, stack: Stack, batch: int, products: BlasProducts | None, feed: DeviceFeed | None = None
    ) -> None:
        self.stack, self.batch, self._products, self._feed = stack, batch, products, feed

    def bind(self, step: Step) -> None:
        stack = self.stack
        precision = stack.precision if self._products else stack.dtype.name
        # Launches and memory traffic cost more here than arithmetic, so maps keep and hoist nothing.
        program = record(step, stack, Style(separates_operands=precision == "bfloat16"))
        self.program, self._summed_biases = sum_biases_in_maps(program, stack.layout)
        self._buffers = Buffers(self.program, stack, self.batch, precision)
        self._theta = stack.layout.views(self._buffers.operands)
        self.calls = [self._bind_op(op) for op in self.program.ops]  # they keep alive all that a graph uses
        for_epochs = [*self._feed.calls, self._totals[0]] if self._feed else []
        compile_all(launch_compilers(chain(for_epochs, *self.calls)))

    def array(self, value: Value) -> Array:
        return self._buffers.view(value)

    @property
    def flat_gradient(self) -> Array:
        return self._buffers.gradient

    @cached_property
    def _gradients(self) -> list[Array]:
        return self.stack.layout.views(self.flat_gradient)

    def _bind_op(self, op: Op) -> list[Call]:
        buffers, feed = self._buffers, self._feed
        match op:
            case op_types.Gather() if feed:
                return [bind_gather(feed, buffers)]
            case op_types.Product(parameter, h, out):
                return _bind_product(
                    self._products, self._theta[parameter], buffers.with_ones(h), buffers.padded(out)
                )
            case op_types.TransposedProduct(parameter, delta, out):
                error = buffers.padded(out)
                weights = self._theta[parameter][:, :, 1 : 1 + error.shape[1]]
                return _bind_product(self._products, weights.mT, buffers.padded(delta), error)
            case OuterProduct():
                return self.bind_outer_product(op, self._products)
            case op_types.Lookup():
                return [bind_lookup(op, buffers)]
            case op_types.ScatterAdd():
                return TableGradient(op, buffers).calls(self.program.update)
            case op_types.Map():
                return [bind_map(op, buffers)]
            case op_types.SoftmaxLoss():
                return [bind_softmax(op, buffers)]
            case op_types.AllReduce() if self.stack.all_reduce:
                return [partial(self.stack.all_reduce, buffers.gradient)]
            case op_types.Accumulate():
                self.gradient_sum = cupy.zeros(buffers.gradient.shape)
                return [partial(cupy.add, self.gradient_sum, buffers.gradient, self.gradient_sum)]
            case op_types.Update() if feed:
                return bind_update(op, buffers, feed.cursor)
        raise ValueError(f"{type(op).__name__} can only run in an engine, which has the data.")

    def bind_outer_product(self, op: OuterProduct, products: BlasProducts | None) -> list[Call]:
        """The gradient is stored transposed, so this is [1; h] δᵀ."""
        buffers, gradient = self._buffers, self._gradients[op.parameter].mT
        h = buffers.with_ones(op.h)
        if op.parameter in self._summed_biases:
            h = buffers.padded(op.h)
            gradient = gradient[:, 1 : 1 + h.shape[1]]
        out = cupy.zeros(gradient.shape, gradient.dtype) if op.adds else gradient
        calls = _bind_product(products, h, buffers.padded(op.delta).mT, out)
        return [*calls, partial(cupy.add, gradient, out, gradient)] if op.adds else calls

    def replay(self, first_op: int = 0) -> None:
        for calls in self.calls[first_op:]:
            call_each(calls)

    def count_first(self, rows: int) -> None:
        self._buffers.row_weights[...] = cupy.arange(self._buffers.columns) < rows

    @cached_property
    def _totals(self) -> tuple[Call, Array]:
        return bind_totals(self._buffers)

    def collect_totals(self) -> None:
        """The device's part of `take_totals`; a graph may hold it."""
        collect, _ = self._totals
        collect()

    def read_totals(self) -> Array:
        _, parts = self._totals
        return read_back(parts).sum(axis=2)

    def take_totals(self) -> Array:
        self.collect_totals()
        return self.read_totals()
