"""A buffer is reused after its last reader, so that a step's values stay in the processor's cache."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import fields, is_dataclass, replace
from typing import Any

from gpunn.program.formulas.formula import Formula
from gpunn.program.ops import (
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

_PRODUCTS = Product | TransposedProduct | OuterProduct


def assign_buffers(program: Program, style: Style) -> Program:
    """Takes a program in which each value has a buffer of its own, and returns it with buffers shared."""
    operands = {value.buffer for op in program.ops if isinstance(op, _PRODUCTS) for value in reads(op)}
    bias_inputs = {
        op.h.buffer: float(op.biased) for op in program.ops if isinstance(op, Product | OuterProduct)
    }
    with_ones = set(bias_inputs)
    last_use = {
        value.buffer: index for index, op in enumerate(program.ops) for value in reads(op) + writes(op)
    }
    reserved = with_ones | {value.buffer for value in (program.inputs, program.targets, *program.results)}
    buffers: list[Buffer] = []
    numbers: dict[int, int] = {}  # the new number of each old buffer
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)  # by kind, the latest freed at the end

    def kind(buffer: Buffer) -> tuple[int, bool]:
        """Buffers of one kind can take each other's place."""
        return buffer.units, buffer.is_operand and style.separates_operands

    def place(old: int, overwritable: list[int]) -> None:
        """Prefers an operand that the op may overwrite, then a free buffer, and last a new one."""
        wanted = Buffer(
            program.buffers[old].units, old in with_ones, old in operands, bias_inputs.get(old, 1.0)
        )
        suitable = [number for number in overwritable if kind(buffers[number]) == kind(wanted)]
        candidates = suitable or free[kind(wanted)]
        if candidates and style.reuses_buffers and not wanted.has_ones:
            numbers[old] = number = candidates.pop()
            is_operand = buffers[number].is_operand or wanted.is_operand
            buffers[number] = buffers[number]._replace(is_operand=is_operand)
        else:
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
                place(value.buffer, overwritable if _is_stored_whole(value, op, program) else [])
                overwritable = [number for number in overwritable if number != numbers[value.buffer]]
        written = {numbers[value.buffer] for value in writes(op)}
        for number in reversed(dict.fromkeys(numbers[value.buffer] for value in dying)):
            if number not in written:
                free[kind(buffers[number])].append(number)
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
