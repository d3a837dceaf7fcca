"""What layers are written against. Its methods build expressions, and note which the step must produce."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, TypeAlias

from gpunn.engines import program
from gpunn.engines.liveness import assign_buffers
from gpunn.engines.ops import Stack, Total
from gpunn.engines.program import Constant, DropoutMask, Program, RowSum, RowWeights, Style, TotalSum, Vector
from gpunn.engines.schedule import Scheduler
from gpunn.formulas.tracing import Expression, as_expression
from gpunn.layers.architecture import Architecture
from gpunn.layers.parameters import Parameter
from gpunn.optimizers import update_op

Step: TypeAlias = Callable[["Recorder"], Any]  # one of layers/steps.py


@dataclass(frozen=True)
class Variant:
    """All of a stack that its program depends on."""

    architecture: Architecture
    dropping_layers: tuple[int, ...] = ()
    update: program.Update | None = None
    reduces: bool = False

    @classmethod
    def of(cls, stack: Stack) -> Variant:
        dropping = tuple(layer for layer in range(1, stack.architecture.depth) if stack.drops(layer))
        update = update_op(stack) if stack.optimizer else None
        return cls(stack.architecture, dropping, update, stack.all_reduce is not None)


class Recorder:
    def __init__(self, variant: Variant, style: Style) -> None:
        self.architecture, self.dropping_layers = variant.architecture, variant.dropping_layers
        self._variant, self._numbers = variant, {p: n for n, p in enumerate(self.architecture.parameters)}
        self.inputs = Expression("given", units=self.architecture.sizes[0])
        self.targets = Expression("given", units=self.architecture.sizes[-1])
        self.row_weights = _operand(RowWeights())
        self.computes_gradient = True
        # By layer, for whoever looks inside the network.
        self.u: dict[int, Expression] = {}
        self.h: dict[int, Expression] = {}
        self.delta: dict[int, Expression] = {}
        self._scheduler = Scheduler(style, self.inputs, self.targets)
        self._outer_products: list[program.Op] = []

    def vector(self, parameter: Parameter) -> Expression:
        return _operand(Vector(self._numbers[parameter], parameter.units))

    def constant(self, name: Any, units: int) -> Expression:
        return _operand(Constant(name, units))

    def dropout_mask(self, layer: int, units: int) -> Expression:
        return _operand(DropoutMask(layer, units))

    def broadcast(self, x: Any, units: int) -> Expression:
        """x as an elementwise result of this many units, even if it is a number or a product's own."""
        x = as_expression(x)
        is_one = x.units == units and self._scheduler.is_elementwise(x)
        return x if is_one else Expression("broadcast", (x,), units=units)

    def keep(self, x: Expression) -> Expression:
        """x, marked as worth storing rather than working out twice."""
        self._scheduler.kept.add(x)
        return x

    def split(self, x: Expression, units: int) -> tuple[Expression, Any]:
        """The first `units` units, and the rest or None."""
        if units == x.units:
            return x, None
        return Expression("part", (x,), 0, units), Expression("part", (x,), units, x.units - units)

    def join(self, first: Expression, second: Expression | None) -> Expression:
        """One above the other."""
        return (
            first if second is None else Expression("join", (first, second), units=first.units + second.units)
        )

    def sum_units(self, x: Expression, units: int = 1) -> Expression:
        """Each row's sum; with `units`, the sums of every `units`-th unit."""
        return Expression("sum_units", (x,), units=units)

    def product(self, theta: Parameter, h: Expression) -> Expression:
        return Expression("product", (h,), self._numbers[theta], theta.units)

    def transposed_product(self, theta: Parameter, delta: Expression) -> Expression:
        return Expression("transposed_product", (delta,), self._numbers[theta], theta.inputs)

    def softmax_loss(self, u: Expression, targets: Expression, scores: bool) -> Expression:
        delta = Expression("softmax_loss", (u, targets), scores)
        self._scheduler.store(delta)
        return delta

    def outer_product(self, delta: Expression, h: Expression, out: Parameter) -> None:
        """Put off until every δ is known, so that an engine can treat them all as one phase."""
        if out.rate and self.computes_gradient:
            operands = self._scheduler.store(delta), self._scheduler.store(h)
            self._outer_products.insert(0, program.OuterProduct(self._numbers[out], *operands))

    def sum_rows(self, x: Expression, out: Parameter) -> None:
        if out.rate and self.computes_gradient:
            self._scheduler.compute(x, RowSum(self._numbers[out]))

    def add_to_total(self, total: Total, x: Expression) -> None:
        self._scheduler.compute(x, TotalSum(total))

    def gather(self) -> None:
        self._scheduler.ops.append(program.Gather())

    def update(self) -> None:
        assert self._variant.update is not None
        self._finish_gradient()
        if self._variant.reduces:
            self._scheduler.ops.append(program.AllReduce())
        self._scheduler.ops.append(self._variant.update)

    def accumulate(self) -> None:
        self._finish_gradient()
        self._scheduler.ops.append(program.Accumulate())

    def _finish_gradient(self) -> None:
        self._scheduler.ops += self._outer_products
        self._outer_products = []

    def finish(self, results: list[Expression]) -> Program:
        values = tuple(map(self._scheduler.store, results))
        self._finish_gradient()
        return assign_buffers(self._scheduler.finish(values), self._scheduler.style)


def _operand(operand: program.Operand) -> Expression:
    return Expression("operand", value=operand, units=operand.units)


@lru_cache(maxsize=512)
def record_variant(step: Step, variant: Variant, style: Style) -> Program:
    ops = Recorder(variant, style)
    results = step(ops) or []
    if not ops.computes_gradient:  # the backward pass is replayed alone, so it must overwrite nothing
        ops._scheduler.style = replace(style, reuses_buffers=False)
    return ops.finish(results)


def record(step: Step, stack: Stack, style: Style) -> Program:
    """Programs are cached, so equal steps of equal stacks give the same object."""
    return record_variant(step, Variant.of(stack), style)
