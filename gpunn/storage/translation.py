"""The layers' own forward pass, restated in another library, so that an exporter need know no layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gpunn.engines.program import Style
from gpunn.engines.recorder import Recorder, Variant
from gpunn.formulas.tracing import Expression, ancestors
from gpunn.layers.architecture import Architecture
from gpunn.layers.backprop import Layer, forward


class Target(Protocol):
    """A library's spelling of what layers record. Units lie along the last axis of its values.

    A `parameter` is an index into the parameter table.
    """

    def constant(self, value: float) -> Any: ...

    def primitive(self, name: str, *args: Any) -> Any: ...

    def vector(self, parameter: int) -> Any: ...

    def product(self, parameter: int, h: Any) -> Any: ...

    def part(self, x: Any, start: int, stop: int) -> Any: ...

    def join(self, *parts: Any) -> Any: ...

    def sum_units(self, x: Any) -> Any: ...


def translate(
    target: Target, architecture: Architecture, layers: Sequence[Layer], x: Any, units: int
) -> tuple[Any, int]:
    """What these of its layers make of x, which has this many units, and how many the result has."""
    given = Expression("given", units=units)
    result, _ = forward(Recorder(Variant(architecture), Style()), layers, given)
    values = {given: x}
    for node in ancestors([result], lambda node: node is given):
        if node is not given:
            values[node] = _translated(target, node, [values[arg] for arg in node.args])
    return values[result], result.units


def _translated(target: Target, node: Expression, args: list[Any]) -> Any:
    def repeated(x: Any, units: int) -> Any:
        return x if units == node.units else target.join(*[x] * (node.units // units))

    match node.op:
        case "constant":
            return target.constant(node.value)
        case "operand":  # without dropout and the loss, always a vector
            return target.vector(node.value.parameter)
        case "product":
            return target.product(node.value, *args)
        case "part":
            return target.part(args[0], node.value, node.value + node.units)
        case "join":
            return target.join(*args)
        case "broadcast":
            return repeated(args[0], node.args[0].units)
        case "sum_units" if node.units == 1:
            return target.sum_units(*args)
    # Both libraries repeat a single unit by themselves.
    operands = (x if arg.units == 1 else repeated(x, arg.units) for x, arg in zip(args, node.args))
    return target.primitive(node.op, *operands)
