"""The `Update`: one kernel, whose threads walk each model's parameters a pack at a time."""

from __future__ import annotations

import cupy
import numpy as np

from gpunn.engines.cuda.buffers import PACK_BYTES, Buffers
from gpunn.engines.cuda.kernel import Call, Kernel
from gpunn.engines.cuda.losses import SUM_THREADS, parts_of_sum
from gpunn.program.formulas.printers.cuda import device_function
from gpunn.program.ops import Plan, Total, Update
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


def bind_update(op: Update, buffers: Buffers, cursor: Array) -> list[Call]:
    """It also moves the cursor on to the next step."""
    stack, pack = buffers.stack, PACK_BYTES // buffers.stack.dtype.itemsize
    rates, decays = _segments_by_pack(buffers, pack)
    settings = settings_on_device(stack)
    shared = {"gradient": buffers.gradient, "decays": cupy.asarray(decays), "settings": settings}
    norm_parts = cupy.zeros((stack.models, parts_of_sum(stack.layout.size)))

    kernel = Kernel("update", stack.dtype, "pack.cuh", "primitives.cuh")
    kernel.preamble += device_function(op.formula, "rule")
    kernel.compiles_in(N=pack, MOMENTS=op.moments, PENALISED=op.penalised, CLIPPED=op.clipped)
    kernel.compiles_in(HAS_FROZEN=not rates.all(), COPIES=buffers.operand_type != stack.dtype)
    kernel.reads(**shared, rates=cupy.asarray(rates), now=buffers.now, M=stack.models, packs=len(rates))
    kernel.reads(P=stack.layout.size, norm_parts=norm_parts, parts=np.int32(norm_parts.shape[1]))
    kernel.divides_by(threads=buffers.update_threads)
    kernel.writes(parameters=stack.parameters, moments=stack.moments, operands=buffers.operands)
    kernel.writes(squares=buffers.running[Total.SQUARES], cursor=cursor)
    update = kernel.elementwise(_body(op), stack.models * buffers.update_threads)
    return [_bind_norm(buffers, shared, pack, norm_parts), update] if op.clipped else [update]


def settings_on_device(stack: Stack) -> Array:
    with np.errstate(over="ignore"):  # a huge limit on the norm is as good as none
        return cupy.asarray(stack.settings.astype(stack.dtype, order="C"))


def rule_columns(op: Update) -> list[str]:
    """The op's columns, in a kernel that has a model's lines `plan` and `setting`."""
    return [
        f"plan[PLAN_{c.name}]" if isinstance(c, Plan) else f"setting[SETTING_{c.name}]" for c in op.columns
    ]


def _segments_by_pack(buffers: Buffers, pack: int) -> tuple[Array, Array]:
    """Each pack's rate, and whether it decays. Segments start and end on whole packs."""
    layout = buffers.stack.layout
    count = layout.dense_size // pack
    rates, decays = np.zeros(count, buffers.stack.dtype), np.zeros(count, bool)
    for segment in layout.segments:
        packs = slice(segment.start // pack, segment.stop // pack)
        rates[packs], decays[packs] = segment.rate, segment.decays
    return rates, decays


def _body(op: Update) -> str:
    moments = [f"moment[{n}][k]" for n in range(op.moments)]
    columns = [f"column[{n}]" for n in range(len(op.columns))]
    return f"""
        if (i == 0) cursor[0] += 1;
        const long long model = quotient(i, threads_reciprocal);
        const T *plan = &now[model * PLAN_COLUMNS], *setting = &settings[model * SETTING_COLUMNS];
        const T column[] = {{{", ".join(rule_columns(op))}}}, penalty = setting[SETTING_PENALTY];
        T scale = plan[PLAN_INVERSE_BATCH_WEIGHT], sum = 0;
        if (scale == 0) continue;
        if (CLIPPED) {{
            double total = 0;
            for (int part = 0; part < parts; ++part) total += norm_parts[model * parts + part];
            const double norm = scale * sqrt(total), most = setting[SETTING_MAX_NORM];
            if (norm > most) scale *= T(most / norm);
        }}
        #pragma unroll 1
        for (long long pack = i - model * threads; pack < packs; pack += threads) {{
            const T rate = rates[pack];
            if (HAS_FROZEN && rate == 0) continue;
            const long long at = model * P + pack * N;
            const auto summed = load<T, N>(&gradient[at]);
            Pack<T, N> theta = load<T, N>(&parameters[at]), moment[MOMENTS];
            for (int n = 0; n < MOMENTS; ++n) moment[n] = load<T, N>(&moments[n * M * P + at]);
            const bool is_weight = decays[pack];
            #pragma unroll
            for (int k = 0; k < N; ++k) {{
                const T weight = is_weight ? theta[k] : T(0);
                const T g = (PENALISED ? summed[k] + penalty * weight : summed[k]) * scale;
                sum += weight * weight;
                rule(theta[k], weight, g, rate, {", ".join([*moments, *columns, "theta[k]", *moments])});
            }}
            store(&parameters[at], theta);
            for (int n = 0; n < MOMENTS; ++n) store(&moments[n * M * P + at], moment[n]);
            if (COPIES) store(&operands[at], theta);
        }}
        if (PENALISED) squares[i] += plan[PLAN_LOSS_WEIGHT] * sum;
    """


def _bind_norm(buffers: Buffers, shared: dict[str, Array], pack: int, norm_parts: Array) -> Call:
    """The squared norm of each model's penalised gradient, for clipping."""
    stack = buffers.stack
    kernel = Kernel("gradient_norm", stack.dtype, "team.cuh", "sums.cuh")
    kernel.compiles_in(N=pack)
    kernel.reads(**shared, parameters=stack.parameters, P=stack.layout.size)
    kernel.writes(norm_parts=norm_parts)
    body = f"""
        const long long model = blockIdx.y;
        const T penalty = settings[model * SETTING_COLUMNS + SETTING_PENALTY];
        const double part = part_of_sum<{SUM_THREADS}>(P, [&](long long p) {{
            const T weight = decays[p / N] ? parameters[model * P + p] : T(0);
            const double g = gradient[model * P + p] + penalty * weight;
            return g * g;
        }});
        if (threadIdx.x == 0) norm_parts[model * gridDim.x + blockIdx.x] = part;
    """
    return kernel.raw(body, (norm_parts.shape[1], stack.models), SUM_THREADS)
