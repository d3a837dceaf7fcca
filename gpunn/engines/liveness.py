"""Buffers are used again once nobody reads them, so that a step's values stay in the cache."""

from __future__ import annotations

from dataclasses import fields, is_dataclass, replace
from typing import Any

from gpunn.engines.program import (
    Buffer,
    Map,
    Op,
    OuterProduct,
    Product,
    Program,
    Style,
    TransposedProduct,
    Value,
    reads,
    writes,
)
from gpunn.formulas.formula import Formula

_PRODUCTS = Product | TransposedProduct | OuterProduct


def assign_buffers(program: Program, style: Style) -> Program:
    """The same program, in which each value had a buffer of its own, on fewer."""
    operands = {value.buffer for op in program.ops if isinstance(op, _PRODUCTS) for value in reads(op)}
    with_ones = {op.h.buffer for op in program.ops if isinstance(op, Product)}
    last_use = {
        value.buffer: index for index, op in enumerate(program.ops) for value in reads(op) + writes(op)
    }
    reserved = with_ones | {value.buffer for value in (program.inputs, program.targets, *program.results)}
    buffers: list[Buffer] = []
    numbers: dict[int, int] = {}  # the new number of each old buffer
    free: list[int] = []

    def place(old: int, candidates: list[int]) -> None:
        """In the first of these that suits, which is then taken from the list; or else in a new buffer."""
        wanted = Buffer(program.buffers[old].units, old in with_ones, old in operands)
        for number in candidates if style.reuses_buffers and not wanted.has_ones else ():
            held = buffers[number]
            if held.units == wanted.units and (held == wanted or not style.separates_operands):
                buffers[number] = held._replace(is_operand=held.is_operand or wanted.is_operand)
                numbers[old] = number
                candidates.remove(number)
                return
        numbers[old] = len(buffers)
        buffers.append(wanted)

    place(program.inputs.buffer, [])
    place(program.targets.buffer, [])
    for index, op in enumerate(program.ops):
        dying = [value for value in reads(op) if last_use[value.buffer] == index]
        dying = [value for value in dying if value.buffer not in reserved]
        overwritable = [numbers[value.buffer] for value in dying if _is_whole(value, op, program)]
        for value in writes(op):
            if value.buffer not in numbers:
                in_place = overwritable if _is_stored_whole(value, op, program) else []
                candidates = [*reversed(in_place), *free]
                place(value.buffer, candidates)
                overwritable = [number for number in overwritable if number != numbers[value.buffer]]
                free = [number for number in free if number in candidates]
        written = {numbers[value.buffer] for value in writes(op)}
        free = [*dict.fromkeys(numbers[v.buffer] for v in dying if numbers[v.buffer] not in written), *free]
    renumbered: Program = _renumbered(program, numbers)
    return replace(renumbered, buffers=tuple(buffers))


def _is_whole(value: Value, op: Op, program: Program) -> bool:
    """Whether a map touches each number of the buffer once, and through this value alone."""
    uses = sum(other.buffer == value.buffer for other in reads(op) + writes(op))
    return (
        isinstance(op, Map) and uses == 1 and value.units == op.units == program.buffers[value.buffer].units
    )


def _is_stored_whole(value: Value, op: Op, program: Program) -> bool:
    return isinstance(op, Map) and value in op.outputs and _is_whole(value, op, program)


def _renumbered(part: Any, numbers: dict[int, int]) -> Any:
    if isinstance(part, Value):
        return replace(part, buffer=numbers[part.buffer])
    if type(part) is tuple:
        return tuple(_renumbered(item, numbers) for item in part)
    if is_dataclass(part) and not isinstance(part, Formula | type):
        return replace(part, **{f.name: _renumbered(getattr(part, f.name), numbers) for f in fields(part)})
    return part
