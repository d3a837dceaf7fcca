"""The interface that layers use. It builds expressions, and schedules the ones that the step needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpunn.program import ops as program
from gpunn.program.formulas.tracing import Expression, as_expression
from gpunn.program.grid import Grid
from gpunn.program.liveness import assign_buffers
from gpunn.program.ops import (
    Constant,
    DropoutMask,
    Program,
    RowSum,
    RowWeights,
    Style,
    Total,
    TotalSum,
    Vector,
)
from gpunn.program.parameters import Parameter
from gpunn.program.schedule import Scheduler


class Recorder:
    def __init__(
        self,
        parameters: Sequence[Parameter],
        inputs: int,
        targets: int,
        style: Style,
        dropping_layers: tuple[int, ...] = (),
    ) -> None:
        """`inputs` and `targets` are their numbers of units."""
        self.dropping_layers, self._numbers = dropping_layers, {p: n for n, p in enumerate(parameters)}
        self.inputs, self.targets = Expression("given", units=inputs), Expression("given", units=targets)
        self.row_weights = _operand(RowWeights())
        self.computes_gradient = True
        # By layer number, for `Network.forward` and `Network.backward`.
        self.u: dict[int, Expression] = {}
        self.h: dict[int, Expression] = {}
        self.delta: dict[int, Expression] = {}
        self._scheduler = Scheduler(style, self.inputs, self.targets)
        self._outer_products: list[program.OuterProduct] = []
        self._scatter_adds: list[program.ScatterAdd] = []

    def vector(self, parameter: Parameter) -> Expression:
        return _operand(Vector(self._numbers[parameter], parameter.units))

    def constant(self, name: Any, units: int) -> Expression:
        return _operand(Constant(name, units))

    def dropout_mask(self, layer: int, units: int) -> Expression:
        return _operand(DropoutMask(layer, units))

    def broadcast(self, x: Any, units: int) -> Expression:
        """x as an elementwise result with this many units, even if it is a constant or a stored value."""
        x = as_expression(x)
        fits = x.units == units and self._scheduler.is_elementwise(x)
        return x if fits else Expression("broadcast", (x,), units=units)

    def keep(self, x: Expression) -> Expression:
        """Marks x to be stored rather than computed twice, and returns it."""
        self._scheduler.kept.add(x)
        return x

    def split(self, x: Expression, units: int) -> tuple[Expression, Any]:
        """The first `units` units, and the rest or None."""
        if units == x.units:
            return x, None
        return Expression("part", (x,), 0, units), Expression("part", (x,), units, x.units - units)

    def blocks(self, x: Expression, count: int) -> list[Expression]:
        """x cut into so many equal runs of units."""
        units = x.units // count
        return [x] if count == 1 else [Expression("part", (x,), n * units, units) for n in range(count)]

    def join(self, first: Expression, *others: Expression | None) -> Expression:
        """Concatenates them along their units."""
        parts = (first, *(part for part in others if part is not None))
        return Expression("join", parts, units=sum(part.units for part in parts)) if parts[1:] else first

    def sum_units(self, x: Expression, units: int = 1) -> Expression:
        """Each row's sum; with `units`, the sums of every `units`-th unit."""
        return Expression("sum_units", (x,), units=units)

    def product(self, theta: Parameter, h: Expression, biased: bool = True) -> Expression:
        op = "product" if biased else "unbiased_product"
        return Expression(op, (h,), self._numbers[theta], theta.units)

    def transposed_product(self, theta: Parameter, delta: Expression) -> Expression:
        return Expression("transposed_product", (delta,), self._numbers[theta], theta.inputs)

    def lookup(self, table: Parameter, grid: Grid, x: Expression, along: int | None = None) -> Expression:
        """The grid's features at the points x; with `along`, their derivatives by that coordinate."""
        return Expression("lookup", (x,), (self._numbers[table], grid, along), grid.units)

    def scatter_add(self, error: Expression, grid: Grid, x: Expression, out: Parameter) -> None:
        """Gives the table `out` its gradient, from the error of a lookup at x."""
        if out.rate and self.computes_gradient:
            operands = self._scheduler.store(x), self._scheduler.store(error)
            self._scatter_adds.append(program.ScatterAdd(self._numbers[out], grid, *operands))

    def softmax_loss(self, u: Expression, targets: Expression, scores: bool) -> Expression:
        delta = Expression("softmax_loss", (u, targets), scores)
        self._scheduler.store(delta)
        return delta

    def outer_product(self, delta: Expression, h: Expression, out: Parameter, biased: bool = True) -> None:
        """Adds δ [1; h]ᵀ to the gradient of the matrix `out`.

        These products run after every δ is known, so that an engine can treat them all as one phase.
        """
        if out.rate and self.computes_gradient:
            operands = self._scheduler.store(delta), self._scheduler.store(h)
            self._outer_products.append(program.OuterProduct(self._numbers[out], *operands, biased=biased))

    def sum_rows(self, x: Expression, out: Parameter) -> None:
        """Adds the sum of x over the batch to the gradient of the vector `out`."""
        if out.rate and self.computes_gradient:
            self._scheduler.add_to_row_sum(x, RowSum(self._numbers[out]))

    def add_to_total(self, total: Total, x: Expression) -> None:
        self._scheduler.compute(x, TotalSum(total))

    def gather(self) -> None:
        self._scheduler.ops.append(program.Gather())

    def update(self, update: program.Update, reduces: bool) -> None:
        self._finish_gradient()
        if reduces:
            self._scheduler.ops.append(program.AllReduce())
        self._scheduler.ops.append(update)

    def accumulate(self) -> None:
        self._finish_gradient()
        self._scheduler.ops.append(program.Accumulate())

    def _finish_gradient(self) -> None:
        self._scheduler.ops += self._scatter_adds
        self._scatter_adds = []
        begun: set[int] = set()
        for op in reversed(self._outer_products):
            self._scheduler.ops.append(replace(op, adds=op.parameter in begun))
            begun.add(op.parameter)
        self._outer_products = []

    def finish(self, results: list[Expression]) -> Program:
        values = tuple(map(self._scheduler.store, results))
        self._finish_gradient()
        style = self._scheduler.style
        if not self.computes_gradient:  # the backward pass is replayed alone, so it must overwrite nothing
            style = replace(style, reuses_buffers=False)
        return assign_buffers(self._scheduler.finish(values), style)


def _operand(operand: program.Operand) -> Expression:
    return Expression("operand", value=operand, units=operand.units)
