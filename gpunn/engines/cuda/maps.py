"""A `Map` as one kernel. A thread loads a pack of each operand, applies the printed formula, and stores.

A pack is N neighbouring rows of one unit. Its place is `model`, `unit` and `row`, or `at` = unit · B + row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import cupy
import numpy as np

from gpunn.engines.cuda.buffers import Buffers, Strided
from gpunn.engines.cuda.kernel import Call, Kernel
from gpunn.program.formulas.printers.cuda import device_function
from gpunn.program.layers import dropout
from gpunn.program.ops import (
    Constant,
    DropoutMask,
    Map,
    RowSum,
    RowWeights,
    TotalSum,
    UnitSum,
    Value,
    Vector,
)

_SUM_PACKS, _SUM_LANES = 4, 32  # a block that sums over units: its packs along the rows, and threads for each


@dataclass(frozen=True)
class ZeroExtended(Value):
    """An operand with fewer units than its map, which gives 0 for the others rather than repeating."""


def bind_map(op: Map, buffers: Buffers) -> Call:
    writer = _MapWriter(op, buffers)
    if unit_sums := _outputs_of(op, UnitSum):
        return writer.summing_units(unit_sums)
    if row_sums := _outputs_of(op, RowSum):
        return writer.summing_rows(row_sums)
    return writer.elementwise()


def _outputs_of(op: Map, kind: type) -> dict[int, Any]:
    return {number: output for number, output in enumerate(op.outputs) if isinstance(output, kind)}


def _name(op: Map) -> str:
    """What a profiler shows: the formula's first few primitives."""
    primitives = dict.fromkeys(node.op for node in op.formula.nodes if node.args)
    return "_".join(["map", *list(primitives)[:3]])


class _MapWriter:
    """Operand n is read from the array `in{n}` into `x{n}`, and result `y{n}` goes to `out{n}`."""

    def __init__(self, op: Map, buffers: Buffers) -> None:
        self._op, self._buffers, self._stack = op, buffers, buffers.stack
        files = "pack.cuh", "team.cuh", "dropout.cuh", "primitives.cuh"
        self._kernel = kernel = Kernel(_name(op), self._stack.dtype, *files)
        kernel.preamble += device_function(op.formula, "formula")
        kernel.compiles_in(N=buffers.pack, STACKED=self._stack.models > 1)
        kernel.reads(units=np.int32(op.units))
        kernel.divides_by(B=buffers.columns)
        self._packs_a_unit = buffers.columns // buffers.pack

    def elementwise(self) -> Call:
        packs = self._op.units * self._packs_a_unit
        self._kernel.divides_by(packs=packs)
        body = f"""
            const long long model = STACKED ? quotient(i, packs_reciprocal) : 0, at = (i - model * packs) * N;
            const int unit = quotient(at, B_reciprocal), row = at - unit * B;
            {self._one_pack()}
        """
        return self._kernel.elementwise(body, self._stack.models * packs)

    def summing_rows(self, sums: dict[int, RowSum]) -> Call:
        """A block for each unit."""
        threads = next((count for count in (32, 64, 128) if 2 * count >= self._packs_a_unit), 256)
        starts, additions, ends, layout = "", "", "", self._stack.layout
        for n, output in sums.items():
            gradient = Strided.of(self._buffers.gradient, layout.offsets[output.parameter])
            target = self._written(f"out{n}", gradient, "unit")
            self._kernel.reads(**{f"out{n}_units": np.int32(layout.parameters[output.parameter].units)})
            starts += f"T sum{n} = 0;\n"
            additions += f"sum{n} += sum_of(y{n});\n"
            ends += f"if (unit < out{n}_units) {{ sum{n} = team.sum(sum{n}); "
            ends += f"if (team.lane == 0) {target} = sum{n}; }}\n"
        body = f"""
            const BlockTeam<1, {threads}> team;
            const long long model = STACKED ? blockIdx.y : 0;
            const int unit = blockIdx.x;
            {starts}
            for (int row = team.lane * N; row < B; row += team.lanes * N) {{
                const long long at = unit * B + row;
                {self._one_pack()}
                {additions}
            }}
            {ends}
        """
        return self._kernel.raw(body, (self._op.units, self._stack.models), threads)

    def summing_units(self, sums: dict[int, UnitSum]) -> Call:
        """A block for each unit of the sums and each few packs of rows."""
        (sum_units,) = {output.value.units for output in sums.values()}
        self._kernel.divides_by(sum_units=sum_units)
        starts, additions, ends = "", "", ""
        for n, output in sums.items():
            target = self._written(f"out{n}", self._buffers.strided(output.value), "first_unit * B + row")
            starts += f"auto sum{n} = repeated<T, N>(0);\n"
            additions += f"sum{n} = sum{n} + y{n};\n"
            ends += f"sum{n} = team.sum(sum{n}); if (team.lane == 0 && row < B) store(&{target}, sum{n});\n"
        body = f"""
            const BlockTeam<{_SUM_PACKS}, {_SUM_LANES}> team;
            const long long model = STACKED ? blockIdx.y : 0;
            const int group = quotient(blockIdx.x, sum_units_reciprocal), step = team.lanes * sum_units;
            const int first_unit = blockIdx.x - group * sum_units;
            const int row = (group * {_SUM_PACKS} + team.column) * N;
            {starts}
            for (int unit = first_unit + team.lane * sum_units; unit < units && row < B; unit += step) {{
                const long long at = unit * B + row;
                {self._one_pack()}
                {additions}
            }}
            {ends}
        """
        grid = sum_units * -(-self._packs_a_unit // _SUM_PACKS), self._stack.models
        return self._kernel.raw(body, grid, _SUM_PACKS * _SUM_LANES)

    def _one_pack(self) -> str:
        """All but the sums that a team shares."""
        op = self._op
        inputs, results = (
            [f"x{n}" for n in range(len(op.operands))],
            [f"y{n}" for n in range(len(op.outputs))],
        )
        arguments = ", ".join(f"{name}[k]" for name in inputs + results)
        return "\n".join(
            [
                *(
                    f"const auto x{n} = {self._load(f'in{n}', operand)};"
                    for n, operand in enumerate(op.operands)
                ),
                f"Pack<T, N> {', '.join(results)};",
                "#pragma unroll",
                f"for (int k = 0; k < N; ++k) formula({arguments});",
                *(self._store(n, value) for n, value in _outputs_of(op, Value).items()),
                *(self._add_to_total(n, output) for n, output in _outputs_of(op, TotalSum).items()),
            ]
        )

    def _load(self, name: str, operand: Any) -> str:
        buffers, stack = self._buffers, self._stack
        match operand:
            case ZeroExtended():
                self._kernel.reads(**{f"{name}_units": np.int32(operand.units)})
                first = self._read(name, buffers.strided(operand), "at")
                return f"unit < {name}_units ? load<T, N>(&{first}) : repeated<T, N>(0)"
            case Value():
                unit = self._unit(name, operand.units)
                place = "at" if unit == "unit" else f"{unit} * B + row"
                return f"load<T, N>(&{self._read(name, buffers.strided(operand), place)})"
            case RowWeights():
                return f"load<T, N>(&{self._read(name, Strided.of(buffers.row_weights), 'row')})"
            case DropoutMask():
                return self._dropout_mask(name, operand)
            case Vector():
                numbers = Strided.of(stack.parameters, stack.layout.offsets[operand.parameter])
            case Constant():
                numbers = Strided.of(
                    cupy.asarray(stack.constant(operand.name).astype(stack.dtype, order="C"))
                )
        return f"repeated<T, N>({self._read(name, numbers, self._unit(name, operand.units))})"

    def _unit(self, name: str, units: int) -> str:
        """Which of an operand's units the map's `unit` reads."""
        if units == self._op.units:
            return "unit"
        if units == 1:
            return "0"
        self._kernel.divides_by(**{f"{name}_units": units})
        return f"(unit - quotient(unit, {name}_units_reciprocal) * {name}_units)"

    def _dropout_mask(self, name: str, mask: DropoutMask) -> str:
        stack, rates = self._stack, self._stack.dropout[:, mask.layer - 1]
        arguments = {
            f"{name}_layer": np.uint32(mask.layer),
            f"{name}_threshold": cupy.asarray(dropout.thresholds(rates)),
            f"{name}_gain": cupy.asarray((1 / (1 - rates)).astype(stack.dtype)),
        }
        self._kernel.reads(keys=self._buffers.keys, first_row=np.uint32(stack.first_row), **arguments)
        unit = self._unit(name, mask.units)
        return f"""pack_of<T, N>([&](int k) {{
            return dropout_mask(keys[model], {name}_layer, {unit}, first_row + row + k,
                                {name}_threshold[model], {name}_gain[model]);
        }})"""

    def _store(self, n: int, value: Value) -> str:
        return f"store(&{self._written(f'out{n}', self._buffers.strided(value), 'at')}, y{n});"

    def _add_to_total(self, n: int, output: TotalSum) -> str:
        self._kernel.reads(now=self._buffers.now)
        running = self._written(f"out{n}", Strided.of(self._buffers.running[output.total]), "size_t(at) / N")
        return f"""{{
            const auto w = {self._load("row_weights", RowWeights())};
            const auto terms = pack_of<T, N>([&](int k) {{ return primitive::weighted(y{n}[k], w[k]); }});
            {running} += sum_of(terms) * now[model * PLAN_COLUMNS + PLAN_LOSS_WEIGHT];
        }}"""

    def _read(self, name: str, array: Strided, place: str) -> str:
        self._kernel.reads(**{name: array.flat, f"{name}_stride": array.stride})
        return f"{name}[model * {name}_stride + {place}]"

    def _written(self, name: str, array: Strided, place: str) -> str:
        self._kernel.writes(**{name: array.flat})
        self._kernel.reads(**{f"{name}_stride": array.stride})
        return f"{name}[model * {name}_stride + {place}]"
