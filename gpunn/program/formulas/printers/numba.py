"""A formula as Numba source, on the vectors and primitives of engines/numba/native."""

from __future__ import annotations

from gpunn.program.formulas.formula import Formula

_OPERATORS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "{} / {}",
    "negative": "-{}",
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
}


def name(node: int) -> str:
    """The variable of a node. The caller assigns those of the inputs and the constants."""
    return f"x{node}"


def constants(formula: Formula) -> dict[str, float]:
    return {name(number): node.value for number, node in enumerate(formula.nodes) if node.op == "constant"}


def statements(formula: Formula) -> list[str]:
    lines = []
    for number, (op, args, _) in enumerate(formula.nodes):
        if op not in ("input", "constant"):
            operands = [name(arg) for arg in args]
            value = _OPERATORS[op].format(*operands) if op in _OPERATORS else f"{op}({', '.join(operands)})"
            lines.append(f"{name(number)} = {value}")
    return lines
