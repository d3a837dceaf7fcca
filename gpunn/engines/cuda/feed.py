"""What the gather reads on a GPU: the data itself, or a window that the data streams through."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import cupy
import cupyx
import numpy as np

from gpunn.data.arrays import is_sparse, on_host, row_chunks, to_host
from gpunn.engines.cuda.kernel import Call, Kernel, call_each
from gpunn.engines.task import Epoch, Task, Walk
from gpunn.program.ops import Plan
from gpunn.program.parameters import Array

_WINDOW_BYTES = 64 << 20  # of each half: long enough for a copy to reach the link's speed


def _device_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype(np.float64) if dtype.itemsize > 8 else dtype.newbyteorder("=")


def upload(array: Any) -> Any:
    """Dense or CSR data on the current device, in its own dtype. The host never holds a second copy."""
    if is_sparse(array):
        return _DeviceCsr(array)
    if not on_host(array):
        return cupy.asarray(array)
    result = cupy.empty(array.shape, _device_type(array.dtype))
    for chunk in row_chunks(array):
        result[chunk].set(np.ascontiguousarray(array[chunk], result.dtype))
    return result


def read_back(array: Array) -> Array:
    """Through pinned memory, where the host waits once; a pageable copy waits by itself too."""
    return array.get(out=cupyx.empty_pinned(array.shape, array.dtype)).copy()


class FiniteWatch:
    """Looks for NaN and infinity on the device. The answer is there once the stream has been waited for."""

    _mark = cupy.ElementwiseKernel(
        "T x", "raw bool found", "if (!isfinite(x)) found[0] = true", "gpunn_finite"
    )

    def __init__(self) -> None:
        self._found, self._on_host = cupy.zeros(1, bool), cupyx.empty_pinned(1, bool)

    def look_at(self, *arrays: Array) -> None:
        for array in arrays:
            self._mark(array, self._found)
        self._found.get(out=self._on_host, blocking=False)

    def saw_only_finite(self) -> bool:
        return not self._on_host[0]


class _DeviceCsr:
    """Three plain arrays: CuPy's own sparse type would need cuSPARSE."""

    def __init__(self, matrix: Any) -> None:
        self.shape = matrix.shape
        self.data, self.indices, self.indptr = map(upload, (matrix.data, matrix.indices, matrix.indptr))


class DeviceFeed:
    """The data is on the device. `order` and `weights` are (steps, M, B), and `cursor` is the step."""

    def __init__(self, task: Task) -> None:
        X = task.data.X
        self.X = (X.data, X.indices, X.indptr) if isinstance(X, _DeviceCsr) else (X,)
        self.targets, self.weighted = task.data.targets, task.weighted
        self._allocate(task, task.steps)
        self.order = cupy.full((task.steps, task.stack.models, task.batch), -1, np.int32)
        self._walks = cupy.zeros((task.stack.models, len(Walk)), np.int64)
        row_lines, shuffle_lines, longest = task.order_lines
        self._rows = cupy.zeros((row_lines, longest), np.int32)
        self._shuffles = cupy.zeros((shuffle_lines, longest) if shuffle_lines else (1, 1), np.int32)
        self._epoch: Epoch | None = None
        self.longest_span = task.steps
        self.calls = [self._bind_order(task)]
        if task.row_weights is not None:
            self.calls.append(self._bind_batch_weights(task))

    def _bind_order(self, task: Task) -> Call:
        """`Order.resolved` on the device; it also puts the cursor at the epoch's first step."""
        kernel = Kernel("row_order", self.plan.dtype, "pack.cuh", "dropout.cuh", "shuffle.cuh")
        kernel.reads(rows=self._rows, shuffles=self._shuffles, walks=self._walks, longest=self._rows.shape[1])
        kernel.reads(is_keyed=np.bool_(not task.order_lines[1]))
        kernel.divides_by(M=task.stack.models, batch=task.batch)
        kernel.writes(order=self.order, cursor=self.cursor)
        weighing = ""
        if task.row_weights is not None:
            kernel.reads(row_weights=upload(task.row_weights.astype(self.weights.dtype)))
            kernel.writes(weights=self.weights)
            weighing = "weights[i] = at < 0 ? 0 : row_weights[at];"
        body = f"""
            const long long line = quotient(i, batch_reciprocal), step = quotient(line, M_reciprocal);
            const long long model = line - step * M, place = i + (step - line) * batch;
            const long long *walk = &walks[model * WALK_COLUMNS], count = walk[WALK_COUNT];
            long long at = -1;
            if (place < count && is_keyed) {{
                at = walk[WALK_ROWS] * longest + permuted(place, walk[WALK_KEY], count);
            }} else if (place < count) {{
                const long long position = (walk[WALK_STRIDE] * place + walk[WALK_SHIFT]) % count;
                at = walk[WALK_ROWS] * longest + shuffles[walk[WALK_SHUFFLE] * longest + position];
            }}
            order[i] = at < 0 ? -1 : rows[at];
            {weighing}
            if (i == 0) cursor[0] = 0;
        """
        return kernel.elementwise(body, self.order.size)

    def _bind_batch_weights(self, task: Task) -> Call:
        """A block adds up one batch's weights, and puts the sum into the plan in the place of its rows."""
        kernel = Kernel("batch_weights", self.plan.dtype, "team.cuh")
        kernel.reads(weights=self.weights, batch=task.batch)
        kernel.writes(plan=self.plan)
        body = """
            const BlockTeam<1, 32> team;
            const long long line = (long long)blockIdx.x * gridDim.y + blockIdx.y;
            double sum = 0;
            for (long long j = team.lane; j < batch; j += team.lanes) sum += weights[line * batch + j];
            sum = team.sum(sum);
            double* planned = &plan[line * PLAN_COLUMNS];
            if (team.lane == 0 && planned[PLAN_INVERSE_BATCH_WEIGHT] != 0) {
                planned[PLAN_LOSS_WEIGHT] = 1 / (planned[PLAN_INVERSE_BATCH_WEIGHT] * sum);
                planned[PLAN_INVERSE_BATCH_WEIGHT] = 1 / sum;
            }
        """
        return kernel.raw(body, (task.steps, task.stack.models), 32)

    def _allocate(self, task: Task, window: int) -> None:
        models = task.stack.models
        self.plan = cupy.zeros((task.steps, models, len(Plan)))
        self.cursor = cupy.zeros(1, np.int64)
        self.weights = cupy.zeros((window, models, task.batch) if self.weighted else 1, task.stack.dtype)

    def start_epoch(self, epoch: Epoch) -> None:
        if epoch is self._epoch:  # validation runs the same one each time
            return
        order = epoch.order
        if self._epoch is None:  # they hold for a whole fit
            self._rows.set(order.rows)
        if len(order.shuffles):
            self._shuffles.set(order.shuffles)
        self._walks.set(order.walks)
        self.plan.set(epoch.plan)
        if epoch.weights is not None:
            self.weights.set(epoch.weights.astype(self.weights.dtype))
        self._epoch = epoch

    def rewind(self) -> None:
        """The device's part of starting an epoch; a graph may hold it."""
        call_each(self.calls)

    def spans(self, first_step: int, n_steps: int) -> Iterator[tuple[int, int]]:
        """The same steps in runs whose data is there when the caller submits them."""
        yield first_step, n_steps

    def close(self) -> None:
        """Nothing is in flight on another stream."""


class StreamedFeed(DeviceFeed):
    """The host gathers batches into one pinned half while the device trains on the other."""

    def __init__(self, task: Task) -> None:
        self._data, self.weighted = task.data, True  # padding is told by its weight
        X, targets = task.data.X, task.data.targets
        rows = task.stack.models * task.batch
        step_bytes = rows * (X.shape[1] * X.dtype.itemsize + targets[:1].nbytes + 12)
        self.longest_span = min(task.steps, max(1, min(_WINDOW_BYTES, task.window_bytes // 2) // step_bytes))
        self._allocate(task, 2 * self.longest_span)
        self.order = cupy.arange(self.weights.size, dtype=np.int32).reshape(self.weights.shape)
        self.X = (cupy.zeros((self.order.size, X.shape[1]), _device_type(X.dtype)),)
        self.targets = cupy.zeros((self.order.size, *targets.shape[1:]), _device_type(targets.dtype))
        self._host_targets = to_host(targets)
        self._windows = [
            w.reshape(2, self.longest_span * rows, -1) for w in (*self.X, self.targets, self.weights)
        ]
        self._pinned = [cupyx.empty_pinned(window.shape, window.dtype) for window in self._windows]
        self.calls = [partial(self.cursor.fill, 0)]
        self._copier = cupy.cuda.Stream(non_blocking=True)
        self._copied, self._used = ([cupy.cuda.Event(disable_timing=True) for _ in "01"] for _ in "01")

    def start_epoch(self, epoch: Epoch) -> None:
        self._order = epoch.order.resolved
        self._weights = self._order >= 0 if epoch.weights is None else epoch.weights
        self.plan.set(epoch.plan)
        for used in self._used:
            used.record()

    def spans(self, first_step: int, n_steps: int) -> Iterator[tuple[int, int]]:
        step, end = first_step, first_step + n_steps
        while step < end:
            chunk, within = divmod(step, self.longest_span)
            if not within:
                self._send(chunk % 2, slice(step, step + self.longest_span))
            count = min(end - step, self.longest_span - within)
            yield step, count
            self._used[chunk % 2].record()
            step += count

    def close(self) -> None:
        self._copier.synchronize()  # the pools must not hand out buffers that a copy still uses

    def _send(self, half: int, steps: slice) -> None:
        rows, X = self._order[steps].ravel(), self._data.X
        inputs, targets, weights = (pinned[half, : len(rows)] for pinned in self._pinned)
        self._copied[half].synchronize()
        inputs[...] = X[rows].toarray() if is_sparse(X) else X[rows]
        targets[...] = self._host_targets[rows].reshape(targets.shape)
        weights[:, 0] = self._weights[steps].ravel()
        self._copier.wait_event(self._used[half])
        for window, values in zip(self._windows, (inputs, targets, weights)):
            window[half, : len(rows)].set(values, self._copier)
        self._copied[half].record(self._copier)
        cupy.cuda.get_current_stream().wait_event(self._copied[half])
