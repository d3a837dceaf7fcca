"""The `Gather`: from rows of the data, in its own type, to columns of the step's buffers."""

from __future__ import annotations

import cupy
import numpy as np

from gpunn.engines.cuda.buffers import ROW_GROUP, Buffers
from gpunn.engines.cuda.feed import DeviceFeed
from gpunn.engines.cuda.kernel import Call, Kernel
from gpunn.program.ops import Plan
from gpunn.program.parameters import Array


def bind_gather(feed: DeviceFeed, buffers: Buffers) -> Call:
    """Threads for the inputs, then for the targets and the rows' weights, then for the plan.

    Two neighbouring threads share one column of a group of rows, and the next two take the next column.
    So a warp reads whole sectors of the data's rows, and writes whole sectors of the buffer's lines.
    """
    stack, program = buffers.stack, buffers.program
    inputs, targets = buffers.strided(program.inputs), buffers.strided(program.targets)
    features, K, groups = program.inputs.units, program.targets.units, buffers.columns // ROW_GROUP
    input_threads, target_threads = (2 * stack.models * groups * columns for columns in (features, K))

    kernel = Kernel("gather", stack.dtype, "pack.cuh", "gather.cuh")
    kernel.compiles_in(N=ROW_GROUP // 2, WEIGHTED=feed.weighted)
    kernel.reads(**dict(zip(("x", "indices", "starts"), feed.X)), y=feed.targets)
    kernel.reads(order=feed.order, epoch_weights=feed.weights, plan=feed.plan, cursor=feed.cursor)
    kernel.reads(M=stack.models, rows=np.int32(buffers.batch), B=buffers.columns)
    kernel.reads(inputs_stride=inputs.stride, targets_stride=targets.stride)
    kernel.reads(input_threads=input_threads, target_threads=target_threads)
    kernel.divides_by(window=len(feed.order), groups=groups, features=features, K=K)
    kernel.writes(inputs=inputs.flat, targets=targets.flat, weights=buffers.row_weights)
    kernel.writes(now=buffers.now, keys=buffers.keys)

    is_sparse, has_labels = len(feed.X) > 1, feed.targets.ndim == 1
    x = (
        "sparse_value(x, indices, starts[r], starts[r + 1], column)"
        if is_sparse
        else "x[r * features + column]"
    )
    y = "y[r] == column" if has_labels else "y[r * K + column]"
    body = f"""
        const long long step = cursor[0];
        if (i >= input_threads + target_threads) {{
            const long long j = i - input_threads - target_threads;
            const double planned = plan[step * M * PLAN_COLUMNS + j];
            now[j] = planned;
            if (j % PLAN_COLUMNS == PLAN_KEY) keys[j / PLAN_COLUMNS] = planned;
            continue;
        }}
        const bool is_input = i < input_threads;
        const long long pair = (is_input ? i : i - input_threads) >> 1;
        const long long group = quotient(pair, is_input ? features_reciprocal : K_reciprocal);
        const long long column = pair - group * (is_input ? features : K);
        const long long model = quotient(group, groups_reciprocal);
        const int row = (2 * (group - model * groups) + (i & 1)) * N;
        const long long slot = step - quotient(step, window_reciprocal) * window;
        const long long first = (slot * M + model) * rows + row;

        // A row of weight zero is not read, so that nothing it holds can overflow into the sums.
        const auto data_rows = pack_of<int, N>([&](int k) {{
            return row + k < rows ? order[first + k] : -1;
        }});
        const auto weight = pack_of<T, N>([&](int k) {{
            return data_rows[k] < 0 ? T(0) : WEIGHTED ? epoch_weights[first + k] : T(1);
        }});
        if (is_input) {{
            store(&inputs[model * inputs_stride + column * B + row], pack_of<T, N>([&](int k) {{
                const long long r = data_rows[k];
                return weight[k] == 0 ? T(0) : T({_scaled(kernel, x, "features", stack.input_scaling)});
            }}));
        }} else {{
            store(&targets[model * targets_stride + column * B + row], pack_of<T, N>([&](int k) {{
                const long long r = data_rows[k];
                return weight[k] == 0 ? T(0) : T({_scaled(kernel, y, "K", stack.target_scaling)});
            }}));
            if (column == 0) store(&weights[model * B + row], weight);
        }}
    """
    return kernel.elementwise(body, input_threads + target_threads + stack.models * len(Plan))


def _scaled(kernel: Kernel, value: str, columns: str, scaling: Array) -> str:
    if scaling is None:
        return value
    kernel.reads(**{f"{columns}_scaling": cupy.asarray(scaling, np.float64, order="C")})
    return f"scaled({value}, {columns}_scaling, model, {columns}, column)"
