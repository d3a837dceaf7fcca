"""The source of each op, for compiler.py. It holds no size or address, so networks of any shape share it."""

from __future__ import annotations

import textwrap
from functools import lru_cache
from typing import Any

import numpy as np

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.printers import numba as printer
from gpunn.program.layers import dropout
from gpunn.program.ops import (
    Constant,
    DropoutMask,
    Map,
    Plan,
    RowSum,
    RowWeights,
    Setting,
    Total,
    TotalSum,
    UnitSum,
    Update,
    Value,
    Vector,
)

_HEADER = """\
import math
import numpy as np
from gpunn.engines.numba.native.instructions import pointer, record
from gpunn.engines.numba.native.primitives import *
from gpunn.engines.numba.native.vectors import *
from gpunn.engines.numba.records import LINE, NORM, STEP, UPDATE

T = np.{dtype}
SIZE, LANES = np.dtype(T).itemsize, REGISTER_LANES[T]

"""

# Its arguments are `units`, `width` and `pitch`, and then those that each operand and output takes.
_MAP = """\
def op(arguments, step_address):
    given, step, zero = pointer(arguments, np.int64), record(step_address, STEP), zeros(T, LANES)
    units, width, pitch = given[0], given[1], given[2]
{before}
    for unit in range(units):
{before_unit}
        for at in range(0, width, LANES * SIZE):
{body}
{after_unit}
{after}
"""

_UPDATE = """\
def op(arguments, step_address):
    u, step, zero = record(arguments, UPDATE), record(step_address, STEP), zeros(T, LANES)
    plan = pointer(step.plan, np.float64)
    settings = pointer(u.settings + step.model * u.settings_pitch, np.float64)
    theta, gradient, count, decays = u.theta + step.offset, u.gradient, u.count, repeated(u.decays, zero)
    scale, squares = plan[{scale}], 0.0
{before}
    for first in range(0, count, 1024):  # few enough to sum their squares in T
        block_squares = zero
        for i in range(first, min(count, first + 1024), LANES):
            at, left = i * SIZE, count - i
{body}
        squares += sum_lanes(block_squares)
{after}
"""

_CLIPPING = f"""\
norm = 0.0
for part in range(u.parts):
    norm += pointer(u.totals, np.float64)[(step.model + part) * LINE + NORM]
scale *= min(1.0, settings[{Setting.MAX_NORM:d}] / (scale * math.sqrt(norm)))"""

# Others, such as 1 / a layer's width, are arguments of a map.
_PRINTED_CONSTANTS = (0.0, 1.0, -1.0)


@lru_cache(maxsize=256)
def hand_written(module: str, function: str, *arguments: Any) -> str:
    """The op that a function of a module of native/ makes for these dtypes and numbers."""
    printed = ", ".join(f"np.{x.name}" if isinstance(x, np.dtype) else repr(x) for x in arguments)
    imports = f"import numpy as np\nfrom gpunn.engines.numba.native.{module} import {function}\n"
    return f"{imports}\nop = {function}({printed})\n"


def map_constants(formula: Formula) -> list[float]:
    return [value for value in printer.constants(formula).values() if value not in _PRINTED_CONSTANTS]


def _indented(lines: list[str], depth: int) -> str:
    return textwrap.indent("\n".join(lines), "    " * depth)


class _MapPrinter:
    """Takes the arguments in the order in which `Shard` gives them."""

    def __init__(self, op: Map) -> None:
        self._op, self._taken = op, 3
        self.before: list[str] = []
        self.before_unit: list[str] = []
        self.body: list[str] = []
        self.after_unit: list[str] = []
        self.after: list[str] = []

    def _take(self) -> str:
        self.before.append(f"a{self._taken} = given[{self._taken}]")
        self._taken += 1
        return f"a{self._taken - 1}"

    def _unit(self, units: int) -> str:
        """Which of an operand's units this unit of the map reads."""
        count = self._take()
        return "unit" if units == self._op.units else "0" if units == 1 else f"unit % {count}"

    def _line(self, value: Value) -> str:
        start = self._take()
        self.before_unit.append(f"line_{start} = {start} + {self._unit(value.units)} * pitch")
        return f"line_{start} + at"

    def constants(self) -> None:
        table, count = self._take(), 0
        for name, value in printer.constants(self._op.formula).items():
            if value in _PRINTED_CONSTANTS:
                self.before.append(f"{name} = repeated({value!r}, zero)")
            else:
                self.before.append(f"{name} = load_repeated({table} + {count} * SIZE, zero)")
                count += 1

    def operand(self, name: str, operand: Any) -> None:
        match operand:
            case Value():
                self.body.append(f"{name} = load({self._line(operand)}, zero)")
            case RowWeights():
                self.body.append(f"{name} = load({self._take()} + at, zero)")
            case Vector():
                place = f"{self._take()} + step.offset + {self._unit(operand.units)} * SIZE"
                self.before_unit.append(f"{name} = load_repeated({place}, zero)")
            case Constant():
                numbers = f"pointer({self._take()} + step.model * {self._take()}, np.float64)"
                self.before_unit.append(f"{name} = repeated({numbers}[{self._unit(operand.units)}], zero)")
            case DropoutMask():
                self._dropout_mask(name, operand)

    def _dropout_mask(self, name: str, mask: DropoutMask) -> None:
        rates, rates_pitch, layer, first_row = (self._take() for _ in range(4))
        step_key = f"pointer(step.plan, np.float64)[{Plan.KEY:d}]"
        mix = f"mix({{}}, {dropout.FIRST}, {dropout.SECOND})"
        self.before += [
            f"{name}_rate = pointer({rates} + step.model * {rates_pitch}, np.float64)[0]",
            f"{name}_gain, {name}_threshold = 1 / (1 - {name}_rate), np.int64({name}_rate * 2.0**32)",
            f"{name}_key = np.int64({step_key}) + {layer} * {dropout.LAYER}",
            f"{name}_rows = (lane_numbers(zero) + {first_row}) * {dropout.ROW}",
        ]
        unit_key = f"repeated({name}_key + {self._unit(mask.units)} * {dropout.UNIT}, {name}_rows)"
        self.before_unit.append(f"{name}_counter = {mix.format(unit_key)} + {name}_rows")
        self.body += [
            f"{name}_kept = {mix.format(f'{name}_counter')} >= {name}_threshold",
            f"{name} = where(is_set({name}_kept, zero), {name}_gain, 0)",
            f"{name}_counter += LANES * {dropout.ROW}",
        ]

    def output(self, name: str, output: Any) -> None:
        total = f"sum{self._taken}"
        match output:
            case Value():
                self.body.append(f"store({self._line(output)}, {name})")
            case UnitSum():
                start, count = f"a{self._taken}", f"a{self._taken + 1}"
                place = self._line(output.value)
                self.before.append(f"for at in range(0, {count} * pitch, LANES * SIZE):")
                self.before.append(f"    store({start} + at, zero)")
                self.body.append(f"store({place}, load({place}, zero) + {name})")
            case RowSum():
                self.before_unit.append(f"{total} = zero")
                self.body.append(f"{total} += {name}")
                self.after_unit.append(f"pointer({self._take()}, T)[unit] = sum_lanes({total})")
            case TotalSum():
                self.before.append(f"{total}_all = 0.0")
                self.before_unit.append(f"{total} = zero")
                self.body.append(f"{total} += weighted({name}, load({self._take()} + at, zero))")
                self.after_unit.append(f"{total}_all += sum_lanes({total})")
                totals = "pointer(step.totals, np.float64)"
                self.after.append(f"{totals}[{output.total:d}] += step.loss_weight * {total}_all")


@lru_cache(maxsize=1024)
def of_map(op: Map, dtype: np.dtype[Any]) -> str:
    parts = _MapPrinter(op)
    parts.constants()
    for number, operand in enumerate(op.operands):
        parts.operand(printer.name(number), operand)
    parts.body += printer.statements(op.formula)
    for node, output in zip(op.formula.outputs, op.outputs):
        parts.output(printer.name(node), output)
    return _HEADER.format(dtype=dtype.name) + _MAP.format(
        before=_indented(parts.before, 1),
        before_unit=_indented(parts.before_unit, 2),
        body=_indented(parts.body, 3),
        after_unit=_indented(parts.after_unit, 2),
        after=_indented(parts.after, 1),
    )


@lru_cache(maxsize=128)
def of_update(op: Update, dtype: np.dtype[Any]) -> str:
    theta, weight, g, rate, *others = map(printer.name, range(op.formula.inputs))
    moments = [f"moment_{number}" for number in range(op.moments)]
    columns = [f"{'plan' if isinstance(column, Plan) else 'settings'}[{column:d}]" for column in op.columns]
    numbers: dict[str, object] = {rate: "pointer(u.rate, np.float64)[0]"}
    numbers |= dict(zip(others[op.moments :], columns)) | printer.constants(op.formula)

    before = [_CLIPPING] if op.clipped else []
    before += [f"{name} = repeated({number}, zero)" for name, number in numbers.items()]
    before += [f"{name} = u.moments + step.offset + {i} * u.moments_pitch" for i, name in enumerate(moments)]
    body = [
        f"{theta}, {g} = load_first(theta + at, zero, left), load_first(gradient + at, zero, left)",
        f"{weight} = where(decays, {theta}, 0)",
        *(f"{name} = load_first({place} + at, zero, left)" for name, place in zip(others, moments)),
    ]
    after = []
    if op.penalised:
        before.append(f"penalty = settings[{Setting.PENALTY:d}]")
        body += [f"{g} += penalty * {weight}", f"block_squares += {weight} * {weight}"]
        after.append(f"pointer(step.totals, np.float64)[{Total.SQUARES:d}] += step.loss_weight * squares")
    body += [f"{g} = {g} * scale", *printer.statements(op.formula)]
    for place, node in zip(["theta", *moments], op.formula.outputs):
        body.append(f"store_first({place} + at, {printer.name(node)}, left)")
    return _HEADER.format(dtype=dtype.name) + _UPDATE.format(
        scale=int(Plan.INVERSE_BATCH_WEIGHT),
        before=_indented(before, 1),
        body=_indented(body, 3),
        after=_indented(after, 1),
    )
