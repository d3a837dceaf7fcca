"""A grid's ops on a GPU, with a thread for each model, level and row.

The scatter-add uses atomics on 64-bit whole numbers, whose sum is the same in any order. Their unit is a
power of two that each step chooses from its largest error, so they neither overflow nor lose small gradients.
"""

from __future__ import annotations

from functools import partial

import cupy
import numpy as np

from gpunn.engines.cuda.buffers import Buffers, Strided
from gpunn.engines.cuda.kernel import Call, Kernel
from gpunn.engines.cuda.losses import SUM_THREADS, parts_of_sum
from gpunn.engines.cuda.update import rule_columns, settings_on_device
from gpunn.program.formulas.printers.cuda import device_function
from gpunn.program.ops import Lookup, ScatterAdd, Update

_PLACE = """
    const long long line = quotient(i, B_reciprocal), row = i - line * B;
    const long long model = quotient(line, levels_reciprocal), level = line - model * levels;
"""
_CELL = "&level_table[level * (3 + D)], &x[model * x_stride + row], B"


def _reads(kernel: Kernel, **arrays: Strided) -> None:
    for name, array in arrays.items():
        kernel.reads(**{name: array.flat, f"{name}_stride": array.stride})


def _cell_kernel(name: str, op: Lookup | ScatterAdd, buffers: Buffers) -> Kernel:
    kernel = Kernel(name, buffers.stack.dtype, "pack.cuh", "grid.cuh")
    kernel.compiles_in(D=op.grid.dimensions, F=op.grid.features)
    kernel.reads(level_table=cupy.asarray(op.grid.level_table()))
    kernel.divides_by(B=buffers.columns, levels=op.grid.levels)
    _reads(kernel, x=buffers.strided(op.x))
    return kernel


def bind_lookup(op: Lookup, buffers: Buffers) -> Call:
    stack, kernel, out = buffers.stack, _cell_kernel("lookup", op, buffers), buffers.strided(op.out)
    _reads(kernel, table=Strided.of(stack.parameters, stack.layout.offsets[op.parameter]))
    kernel.reads(along=np.int32(-1 if op.along is None else op.along), out_stride=out.stride)
    kernel.writes(out=out.flat)
    body = f"""
        {_PLACE}
        const Cell<T, D> cell({_CELL}, along);
        auto total = repeated<T, F>(0);
        #pragma unroll
        for (int corner = 0; corner < 1 << D; ++corner) {{
            const auto values = load<T, F>(&table[model * table_stride + cell.entry(corner) * F]);
            for (int f = 0; f < F; ++f) total[f] += cell.weight(corner) * values[f];
        }}
        for (int f = 0; f < F; ++f) out[model * out_stride + (level * F + f) * B + row] = total[f];
    """
    return kernel.elementwise(body, stack.models * op.grid.levels * buffers.columns)


class TableGradient:
    """A `ScatterAdd` as three kernels: one finds the largest error, one adds, and one takes the sums."""

    def __init__(self, op: ScatterAdd, buffers: Buffers) -> None:
        self._op, self._buffers, self._stack = op, buffers, buffers.stack
        models, self._entries = buffers.stack.models, sum(op.grid.sizes)
        self._corners = op.grid.levels * op.grid.corners * buffers.columns  # of one model's batch
        self._largest = cupy.zeros(models, np.uint64)  # the bits of a double, which sort as it does
        self._arrays = {
            "sums": cupy.zeros((models, self._entries, op.grid.features), np.int64),
            "is_touched": cupy.zeros((models, self._entries), np.int32),
            # For each corner, its entry if it was the first to touch that, and else −1.
            "owned": cupy.zeros((models, self._corners), np.int32),
            "unit": cupy.zeros(models),
        }

    def calls(self, update: Update | None) -> list[Call]:
        """With an update, they move the touched entries. Without, they write the table's whole gradient."""
        return [self._find_largest(), self._add(), *([self._update(update)] if update else self._write())]

    def _find_largest(self) -> Call:
        kernel = Kernel("largest_error", self._stack.dtype, "team.cuh")
        count = self._op.grid.units * self._buffers.columns
        _reads(kernel, error=self._buffers.strided(self._op.error))
        kernel.reads(count=count)
        kernel.writes(largest=self._largest)
        body = f"""
            T own = 0;
            for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
                own = fmax(own, fabs(T(error[blockIdx.y * error_stride + i])));
            const unsigned long long bits = __double_as_longlong(BlockTeam<1, {SUM_THREADS}>().largest(own));
            if (threadIdx.x == 0) atomicMax(&largest[blockIdx.y], bits);
        """
        return kernel.raw(body, (parts_of_sum(count), self._stack.models), SUM_THREADS)

    def _add(self) -> Call:
        buffers, kernel = self._buffers, _cell_kernel("scatter_add", self._op, self._buffers)
        _reads(kernel, error=buffers.strided(self._op.error))
        # A row's weights add up to 1 on each level, so no sum is above B times the largest error.
        kernel.reads(bits=np.int32(62 - buffers.columns.bit_length()), entries=self._entries)
        kernel.reads(row_weights=buffers.row_weights, largest=self._largest)
        kernel.writes(**self._arrays)
        body = f"""
            {_PLACE}
            const long long shift = bits - max((long long)(largest[model] >> 52) - 1022, -900ll);
            const double scale = __longlong_as_double((1023 + shift) << 52);
            if (level == 0 && row == 0) unit[model] = __longlong_as_double((1023 - shift) << 52);
            const Cell<T, D> cell({_CELL});
            const bool counts = row_weights[model * B + row] != 0;
            const auto scaled = pack_of<T, F>([&](int f) {{
                return T(error[model * error_stride + (level * F + f) * B + row]) * scale;
            }});
            #pragma unroll
            for (int corner = 0; corner < 1 << D; ++corner) {{
                const long long at = model * entries + cell.entry(corner);
                for (int f = 0; f < F && counts; ++f) {{
                    const long long term = llrint(cell.weight(corner) * scaled[f]);
                    atomicAdd((unsigned long long*)&sums[at * F + f], (unsigned long long)term);
                }}
                const bool is_first = counts && !atomicExch(&is_touched[at], 1);
                owned[((line << D) + corner) * B + row] = is_first ? int(cell.entry(corner)) : -1;
            }}
        """
        return kernel.elementwise(body, self._stack.models * self._op.grid.levels * buffers.columns)

    def _take_sums(self, kernel: Kernel, use: str) -> Call:
        """`use` gets an entry's gradient as `summed`, and its place in the flat buffers as `at`."""
        layout = self._stack.layout
        kernel.compiles_in(F=self._op.grid.features)
        kernel.reads(entries=self._entries, P=layout.size, offset=layout.offsets[self._op.parameter])
        kernel.divides_by(corners=self._corners)
        kernel.writes(**self._arrays, largest=self._largest)
        body = f"""
            const long long model = quotient(i, corners_reciprocal), entry = owned[i];
            if (i == model * corners) largest[model] = 0;
            if (entry < 0) continue;
            const long long slot = model * entries + entry, at = model * P + offset + entry * F;
            const auto whole = load<long long, F>(&sums[slot * F]);
            const auto summed = pack_of<T, F>([&](int f) {{ return whole[f] * unit[model]; }});
            store(&sums[slot * F], repeated<long long, F>(0));
            is_touched[slot] = 0;
            {use}
        """
        return kernel.elementwise(body, self._stack.models * self._corners)

    def _write(self) -> list[Call]:
        kernel, gradient = Kernel("table_gradient", self._stack.dtype, "pack.cuh"), self._buffers.gradient
        kernel.writes(gradient=gradient)
        clear = partial(self._stack.layout.views(gradient)[self._op.parameter].fill, 0)
        return [clear, self._take_sums(kernel, "store(&gradient[at], summed);")]

    def _update(self, op: Update) -> Call:
        stack, kernel = self._stack, Kernel("update_table", self._stack.dtype, "pack.cuh", "primitives.cuh")
        kernel.preamble += device_function(op.formula, "rule")
        kernel.compiles_in(MOMENTS=op.moments)
        kernel.reads(now=self._buffers.now, settings=settings_on_device(stack), M=stack.models)
        kernel.reads(rate=stack.dtype.type(stack.layout.parameters[self._op.parameter].rate))
        kernel.writes(parameters=stack.parameters, moments=stack.moments)
        moments = [f"moment[{n}][f]" for n in range(op.moments)]
        arguments = ", ".join([*moments, *rule_columns(op), "theta[f]", *moments])
        use = f"""
            const T *plan = &now[model * PLAN_COLUMNS], *setting = &settings[model * SETTING_COLUMNS];
            const T scale = plan[PLAN_INVERSE_BATCH_WEIGHT];
            if (scale == 0) continue;
            Pack<T, F> theta = load<T, F>(&parameters[at]), moment[MOMENTS];
            for (int n = 0; n < MOMENTS; ++n) moment[n] = load<T, F>(&moments[n * M * P + at]);
            #pragma unroll
            for (int f = 0; f < F; ++f) rule(theta[f], T(0), summed[f] * scale, rate, {arguments});
            store(&parameters[at], theta);
            for (int n = 0; n < MOMENTS; ++n) store(&moments[n * M * P + at], moment[n]);
        """
        return self._take_sums(kernel, use)
