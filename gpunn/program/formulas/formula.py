"""A `Formula`: a traced function as plain data, which printers read and model files hold."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpunn.program.formulas.tracing import PRIMITIVES, Expression, ancestors, as_expression, primitive

MOST_NODES = 1000


class Node(NamedTuple):
    op: str  # "input", "constant", or one of PRIMITIVES
    args: tuple[int, ...] = ()  # earlier nodes
    value: float = 0.0  # of a constant, which is finite


@dataclass(frozen=True)
class Formula:
    """The first `inputs` nodes are the inputs, in order. An output may be any node, even an input."""

    inputs: int
    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]

    @classmethod
    def trace(cls, function: Callable[..., Sequence[Any]], inputs: int) -> Formula:
        arguments = [Expression("input") for _ in range(inputs)]
        return cls.between(arguments, [as_expression(result) for result in function(*arguments)])

    @classmethod
    def between(cls, inputs: list[Expression], results: list[Expression]) -> Formula:
        """The formula that computes these results from these inputs. Equal nodes are merged."""
        nodes = [Node("input")] * len(inputs)
        numbers = {expression: number for number, expression in enumerate(inputs)}
        known: dict[Node, int] = {}
        for expression in ancestors(results, numbers.__contains__):
            if expression in numbers:
                continue
            args = tuple(numbers[arg] for arg in expression.args)
            if expression.op == "broadcast":
                numbers[expression] = args[0]
                continue
            node = Node(expression.op, args, expression.value or 0.0)
            numbers[expression] = known.setdefault(node, len(nodes))
            if numbers[expression] == len(nodes):
                nodes.append(node)
        return cls(len(inputs), tuple(nodes), tuple(numbers[result] for result in results))

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """Evaluates it, on NumPy arrays or on expressions."""
        if len(arguments) != self.inputs:
            raise TypeError(f"The formula takes {self.inputs} arguments, not {len(arguments)}.")
        values = list(arguments)
        for op, args, constant in self.nodes[self.inputs :]:
            values.append(constant if op == "constant" else primitive(op)(*(values[arg] for arg in args)))
        return tuple(values[output] for output in self.outputs)

    def depends_on(self, output: int, input: int) -> bool:
        reached = {input}
        for number, node in enumerate(self.nodes):
            if reached.intersection(node.args):
                reached.add(number)
        return self.outputs[output] in reached

    def encode(self) -> dict[str, Any]:
        nodes = [[op, value] if op == "constant" else [op, *args] for op, args, value in self.nodes]
        return {"nodes": nodes[self.inputs :], "outputs": list(self.outputs)}

    @classmethod
    def decode(cls, encoded: dict[str, Any], inputs: int, outputs: int) -> Formula:
        """Printers turn a formula into source, so nothing but known names and numbers may get through."""
        nodes = [Node("input")] * inputs

        def are_earlier(numbers: Sequence[Any]) -> bool:
            return all(type(number) is int and 0 <= number < len(nodes) for number in numbers)

        if len(encoded["nodes"]) > MOST_NODES:
            raise ValueError(
                f"A formula has {len(encoded['nodes']):,} nodes, and the limit is {MOST_NODES:,}."
            )
        for op, *args in encoded["nodes"]:
            if op == "constant" and len(args) == 1 and type(args[0]) is float and math.isfinite(args[0]):
                nodes.append(Node(op, value=args[0]))
            elif PRIMITIVES.get(op) == len(args) and are_earlier(args):
                nodes.append(Node(op, tuple(args)))
            else:
                raise ValueError(f"A formula holds {[op, *args]!r}, which this gpunn does not know.")
        if len(encoded["outputs"]) != outputs or not are_earlier(encoded["outputs"]):
            raise ValueError(f"A formula gives {encoded['outputs']!r}, not {outputs} of its nodes.")
        return cls(inputs, tuple(nodes), tuple(encoded["outputs"]))
