"""Translates the layers' forward pass into another library, so that an exporter need not know any layer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

from gpunn.program.architecture import Architecture
from gpunn.program.formulas.tracing import Expression, ancestors
from gpunn.program.grid import Grid
from gpunn.program.layers.backprop import Layer, forward
from gpunn.program.ops import Style
from gpunn.program.recorder import Recorder


class Library(Protocol):
    """A library's version of each operation that layers record. Units lie along the last axis of its values.

    A `parameter` is an index into the parameter table.
    """

    def constant(self, value: float) -> Any: ...

    def primitive(self, name: str, *args: Any) -> Any: ...

    def vector(self, parameter: int) -> Any: ...

    def product(self, parameter: int, h: Any) -> Any: ...

    def lookup(self, parameter: int, grid: Grid, x: Any) -> Any: ...

    def part(self, x: Any, start: int, stop: int) -> Any: ...

    def join(self, *parts: Any) -> Any: ...

    def sum_units(self, x: Any) -> Any: ...


def translate(
    target: Library, architecture: Architecture, layers: Sequence[Layer], x: Any, units: int
) -> tuple[Any, int]:
    """Applies these layers of the architecture to x, of `units` units. Returns the result and its units."""
    given = Expression("given", units=units)
    result, _ = forward(Recorder(architecture.parameters, units, 1, Style()), layers, given)
    values = {given: x}
    for node in ancestors([result], lambda node: node is given):
        if node is not given:
            values[node] = _translated(target, node, [values[arg] for arg in node.args])
    return values[result], result.units


def _translated(target: Library, node: Expression, args: list[Any]) -> Any:
    def repeated(x: Any, units: int) -> Any:
        return x if units == node.units else target.join(*[x] * (node.units // units))

    match node.op:
        case "constant":
            return target.constant(node.value)
        case "operand":  # without dropout and the loss, always a vector
            return target.vector(node.value.parameter)
        case "product":
            return target.product(node.value, *args)
        case "lookup":
            parameter, grid, _ = node.value
            return target.lookup(parameter, grid, *args)
        case "part":
            return target.part(args[0], node.value, node.value + node.units)
        case "join":
            return target.join(*args)
        case "broadcast":
            return repeated(args[0], node.args[0].units)
        case "sum_units" if node.units == 1:
            return target.sum_units(*args)
    # ONNX and PyTorch broadcast a single unit by themselves.
    operands = (x if arg.units == 1 else repeated(x, arg.units) for x, arg in zip(args, node.args))
    return target.primitive(node.op, *operands)
