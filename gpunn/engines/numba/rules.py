"""What `compiled` takes, how it spreads a step over threads, and when it is worth loading."""

from __future__ import annotations

import importlib.util
from functools import cache
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import step_flops
from gpunn.engines.ops import Task
from gpunn.engines.threads import thread_count

WIDE_TYPES = tuple(map(np.dtype, (np.float32, np.float64, np.int32, np.int64)))

# Loading Numba and the cached code takes half a second. Against `eager` a step saves the calls' overhead
# and a share of its arithmetic, both counted here in the flops that a core does in that time.
_LOADING_FLOPS, _CALLS_FLOPS, _SAVED_SHARE = 8e10, 4e6, 0.5
_FLOPS_PER_THREAD = 4e6  # with less, waiting for each other costs more than sharing saves
_ROWS_PER_THREAD = 32


@cache
def has_numba() -> bool:
    return importlib.util.find_spec("numba") is not None


def _is_readable(array: Any) -> bool:
    return bool(array.flags.aligned) and (array.dtype.itemsize <= 2 or array.dtype in WIDE_TYPES)


def refusal(task: Task) -> str | None:
    X = task.data.X
    if not has_numba():
        return 'it needs Numba, which `pip install ".[fast]"` brings'
    if task.stack.all_reduce:
        return "it runs in one process, and comm is given"
    if is_sparse(X) and task.stack.input_scaling is not None:
        return "it does not standardise sparse input"
    for array in (X.data if is_sparse(X) else X, task.data.targets):
        if not _is_readable(array):
            return f"it cannot read {'' if array.flags.aligned else 'unaligned '}data of dtype {array.dtype}"
    return None


def team(task: Task, threads: int) -> tuple[int, int]:
    """The threads to use, and how many of them share one model's batch."""
    if task.stack.models > 1:
        return min(threads, task.stack.models), 1
    threads = max(1, min(threads, int(step_flops(task) / _FLOPS_PER_THREAD)))
    if is_sparse(task.data.X):
        return threads, 1  # the update is the work, and a second gradient would only add to it
    shards = max(1, min(threads, task.batch // _ROWS_PER_THREAD))
    return shards, shards


def pays(task: Task) -> bool:
    flops = task.stack.models * step_flops(task)
    if task.total_steps * (_CALLS_FLOPS + _SAVED_SHARE * flops) < _LOADING_FLOPS:
        return False
    # Large layers on a small batch: BLAS can use the cores that the batch's rows cannot.
    threads = thread_count()
    return flops < 1e9 or 4 * team(task, threads)[0] > threads
