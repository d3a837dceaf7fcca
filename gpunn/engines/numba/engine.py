"""Builds the tables for `replay`, and calls it on our threads."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import scipy.linalg.cython_blas  # noqa: F401
from numba.extending import get_cython_function_address

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import Engine, step_flops
from gpunn.engines.numba.recorder import Recorder, address
from gpunn.engines.numba.records import BYTE, JOB, LINE, PLAIN_BYTE, SHORT, SOURCE
from gpunn.engines.numba.replay import replay
from gpunn.engines.numba.rules import WIDE_TYPES, team
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.ops import Epoch, Task, Total
from gpunn.engines.threads import blas_libraries, single_threaded_blas, thread_count
from gpunn.layers import backprop
from gpunn.layers.architecture import Array
from gpunn.optimizers import OPTIMIZERS

_FLOPS_PER_CALL = 1e10
_ROWS_WORTH_A_THREAD = 5000  # shuffling them takes longer than waking one
_KERNELS_FOR_SMALL_PRODUCTS = {"SkylakeX", "Cooperlake", "SapphireRapids"}


def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Compiled(Engine):
    skips_stopped = True

    def __init__(self, task: Task) -> None:
        stack, X = task.stack, task.data.X
        self._task, self._held = task, [task]  # the tables hold only addresses
        workers, shards = team(task, threads := thread_count())
        self._has_spare_core = workers < threads and task.steps * task.batch >= _ROWS_WORTH_A_THREAD
        self._host_work: list[Future[None]] = []
        recorders = self._record(workers, shards)
        self._shards = np.stack([recorder.shard for recorder in recorders])
        longest = max(len(recorder.recorded) for recorder in recorders)
        self._programs = np.stack([recorder.table(longest) for recorder in recorders])
        sizes, stored = stack.architecture.sizes, (X.data, X.indices, X.indptr) if is_sparse(X) else (X,)
        sources = [self._source(stored[0], sizes[0], stack.input_scaling)]
        sources += [
            self._source(task.data.targets, sizes[-1], stack.target_scaling),
            *map(self._source, stored[1:]),
        ]
        self._sources = np.array(sources, SOURCE)
        self._sums = aligned_zeros((stack.models, workers if stack.models == 1 else 1, LINE), np.float64)
        self._counters = aligned_zeros((1 + workers, LINE), np.int64)
        self._job = self._describe(workers, shards)
        self.steps_per_call = max(1, int(_FLOPS_PER_CALL / stack.models / (step_flops(task) + 1e5)))
        self._replay(0, 0, 0)  # compiles or loads, before any weight can change
        self._resources = contextlib.ExitStack()
        # Held between calls too: BLAS's own threads spin for a while after each use, on our cores.
        self._resources.enter_context(single_threaded_blas())
        self._helpers = range(1, workers)
        self._helping: list[Future[None]] = []
        self._pool = self._resources.enter_context(ThreadPoolExecutor(workers))

    def _record(self, workers: int, shards: int) -> list[Recorder]:
        task = self._task
        if task.stack.models > 1:
            spans = [(0, task.batch)] * workers
        else:  # cut at whole vectors; a worker past the shards only helps with the update
            cuts = [round(task.batch * shard / shards / 16) * 16 for shard in range(shards)]
            spans = list(pairwise([*cuts, *[task.batch] * (1 + workers - shards)]))
        tiles = any(
            getattr(lib, "architecture", "") in _KERNELS_FOR_SMALL_PRODUCTS
            for lib in blas_libraries().lib_controllers
        )
        recorders = [Recorder(task.stack, a, b - a, is_sparse(task.data.X), tiles) for a, b in spans]
        for recorder in recorders:
            if recorder.gradient:
                backprop.training_step(recorder)
        self._hold(recorders)
        return recorders

    def _hold(self, kept: Any) -> int:
        self._held.append(kept)
        return address(kept) if isinstance(kept, np.ndarray) else 0

    def _source(self, array: Array, columns: int = 1, scaling: Array = None) -> tuple[int, ...]:
        dtype, table = array.dtype, None
        if dtype in WIDE_TYPES:
            kind = WIDE_TYPES.index(dtype)
        else:
            kind = SHORT if dtype.itemsize == 2 else PLAIN_BYTE if dtype == np.uint8 else BYTE
            with np.errstate(invalid="ignore"):
                table = (
                    np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)
                )
        strides = array.strides[0], array.strides[-1]
        return address(array), kind, columns, *strides, self._hold(table), self._hold(scaling)

    def _describe(self, workers: int, shards: int) -> Array:
        stack, task, layout = self._task.stack, self._task, self._task.stack.layout
        starts = [(offset, offset + units) for offset, (_, units) in zip(layout.offsets, layout.shapes)]
        fields = {
            "models": stack.models,
            "batch": task.batch,
            "size": layout.size,
            "depth": stack.architecture.depth,
            "optimizer": list(OPTIMIZERS).index(stack.optimizer or ""),
            "clipped": stack.clipped,
            "labels": task.data.targets.ndim == 1,
            "sparse": is_sparse(task.data.X),
            "workers": workers,
            "shards": shards,
            "gemm": get_cython_function_address(
                "scipy.linalg.cython_blas", "sgemm" if stack.dtype == np.float32 else "dgemm"
            ),
            "yield_cpu": _yield_address(),
            "loss_parameter": self._hold(np.array([stack.architecture.loss_parameter], np.float64)),
            "settings": address(stack.settings),
            "dropout": address(stack.dropout),
            "parameters": address(stack.parameters),
            "moments": address(stack.moments[0]),
            "second_moments": address(stack.moments[-1]),
            "segments": self._hold(np.array([*np.ravel(starts), layout.size], np.int64)),
            "sums": address(self._sums),
            "counters": address(self._counters),
        }
        return np.array([tuple(fields.get(name, 0) for name in JOB.names or ())], JOB)

    def _replay(self, worker: int, first_step: int, n_steps: int) -> None:
        tables = self._job, self._shards, self._programs, self._sources
        replay(self._task.stack.dtype.type(1), *tables, worker, first_step, n_steps)

    def start_epoch(self, epoch: Epoch) -> None:
        self._epoch = {"order": epoch.order.resolve(), "row_weights": epoch.weights, "plan": epoch.plan}
        for name, array in self._epoch.items():
            self._job[name] = address(array)
        self._sums.fill(0)

    def run(self, first_step: int, n_steps: int) -> None:
        self._counters.fill(0)
        self._helping = [
            self._pool.submit(self._replay, worker, first_step, n_steps) for worker in self._helpers
        ]
        self._replay(0, first_step, n_steps)
        self.wait()

    def wait(self) -> None:
        for helper in self._helping:
            if not helper.cancel():  # one that never got a core is not waited for
                helper.result()

    def meanwhile(self, work: Callable[[], None]) -> None:
        if self._has_spare_core:
            self._host_work.append(self._pool.submit(work))

    def totals(self) -> Array:
        while self._host_work:
            self._host_work.pop().result()
        return self._sums[:, :, : len(Total)].sum(axis=1)

    def close(self) -> None:
        self._resources.close()
