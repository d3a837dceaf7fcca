"""The `SoftmaxLoss`, and the kernel that adds up an epoch's totals."""

from __future__ import annotations

import cupy
import numpy as np

from gpunn.engines.cuda.buffers import ROW_GROUP, Buffers
from gpunn.engines.cuda.kernel import Call, Kernel
from gpunn.program.ops import SoftmaxLoss, Total
from gpunn.program.parameters import Array

SUM_THREADS = 256
_FEW_OUTPUTS = 32  # up to here one thread takes a whole row
_LANES = 64  # the threads that share a row of more outputs


def bind_softmax(op: SoftmaxLoss, buffers: Buffers) -> Call:
    stack, (u, targets, delta) = buffers.stack, map(buffers.strided, (op.u, op.targets, op.delta))
    losses, scores = buffers.running[Total.LOSS], buffers.running[Total.SCORE]
    kernel = Kernel("softmax", stack.dtype, "pack.cuh", "team.cuh", "softmax.cuh")
    kernel.compiles_in(SCORES=op.scores)
    kernel.reads(u=u.flat, targets=targets.flat, stride=u.stride, K=np.int32(op.u.units))
    kernel.reads(weights=buffers.row_weights, now=buffers.now)
    kernel.reads(losses_stride=losses.shape[1], scores_stride=scores.shape[1])
    kernel.divides_by(B=buffers.columns)
    kernel.writes(delta=delta.flat, losses=losses, scores=scores)
    one_row = """
        const long long first = model * stride + row;
        const T weight = weights[model * B + row];
        const T counts = weight * now[model * PLAN_COLUMNS + PLAN_LOSS_WEIGHT];
        const T loss = softmax_loss(&u[first], &targets[first], &delta[first], B, K, weight, team);
        if (team.lane == 0 && weight != 0) {
            losses[model * losses_stride + row] += counts * loss;
            if (SCORES && softmax_is_right(&u[first], &targets[first], B, K))
                scores[model * scores_stride + row] += counts;
        }
    """
    if op.u.units <= _FEW_OUTPUTS:
        place = "const Alone team; const long long model = quotient(i, B_reciprocal), row = i - model * B;"
        return kernel.elementwise(place + one_row, stack.models * buffers.columns)
    # A block takes a group of rows, so that each read is a whole 32-byte sector.
    place = f"""
        const BlockTeam<{ROW_GROUP}, {_LANES}> team;
        const long long model = blockIdx.y, row = blockIdx.x * {ROW_GROUP} + team.column;
    """
    return kernel.raw(place + one_row, (buffers.columns // ROW_GROUP, stack.models), ROW_GROUP * _LANES)


def parts_of_sum(count: int) -> int:
    """The blocks that share one model's sum of this many numbers; see kernels/sums.cuh."""
    return max(1, min(128, count // (8 * SUM_THREADS)))


def bind_totals(buffers: Buffers) -> tuple[Call, Array]:
    """A call that collects and clears the running sums, and its result, (M, `Total`, parts)."""
    models, parts = (
        buffers.stack.models,
        parts_of_sum(max(sums.shape[1] for sums in buffers.running.values())),
    )
    totals = cupy.zeros((models, len(Total), parts))
    kernel, body = Kernel("totals", totals.dtype, "team.cuh", "sums.cuh"), ""
    for total, sums in buffers.running.items():
        name = total.name.lower()
        kernel.reads(**{f"{name}_count": sums.shape[1]})
        kernel.writes(**{name: sums}, totals=totals)
        body += f"take_total<{SUM_THREADS}>({name}, {name}_count, totals, TOTAL_{total.name});\n"
    return kernel.raw(body, (parts, models), SUM_THREADS), totals
