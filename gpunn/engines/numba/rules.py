"""What `compiled` takes, how it spreads a step over threads, and when it is worth loading."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import step_flops
from gpunn.engines.task import Task
from gpunn.engines.threads import blas_libraries, thread_count

PASS_ROWS = 256  # validated or predicted at a time; their values stay in the second-level cache

# Times, counted in the flops that a core does in them. Against `eager` a step saves the calls' overhead and a
# share of its arithmetic. A fit must save twice the tenth of a second that loading cached code takes; the
# rest goes towards the seconds of compiling, which a machine spends once.
_LOADING_FLOPS, _CALLS_FLOPS, _SAVED_SHARE = 2e10, 4e6, 0.5
_FLOPS_PER_THREAD = 4e6  # with less, waiting for each other costs more than sharing saves
_CALLS_WEIGHTS = 2000  # NumPy's passes over a small network's values take as long as so many more weights
_ROWS_PER_THREAD = 32
_LARGE_STEP = 1e9  # nearly all of it is products


def is_plain_number(dtype: np.dtype[Any]) -> bool:
    """Whether Numba has this type."""
    return dtype.isnative and (dtype.kind in "iu" or dtype in (np.float32, np.float64))


def _is_readable(array: Any) -> bool:
    return bool(array.flags.aligned) and (array.dtype.itemsize <= 2 or is_plain_number(array.dtype))


def refusal(task: Task) -> str | None:
    X = task.data.X
    if task.stack.all_reduce and task.stack.models > 1:
        return "it trains one model at a time where comm is given"
    if is_sparse(X) and task.stack.input_scaling is not None:
        return "it does not standardise sparse input"
    for array in (task.data.targets, *((X.data, X.indices, X.indptr) if is_sparse(X) else (X,))):
        if not _is_readable(array):
            return f"it cannot read {'' if array.flags.aligned else 'unaligned '}data of dtype {array.dtype}"
    return None


def team(task: Task) -> tuple[int, int]:
    """The threads to use, and how many of them share one model's batch."""
    models = task.stack.models
    wanted = models if models > 1 else int(step_flops(task) / _FLOPS_PER_THREAD)
    threads = min(wanted, thread_count()) if wanted > 1 else 1
    if models > 1 or is_sparse(task.data.X):
        return threads, 1  # on sparse data the update is the work, and a second gradient would add to it
    shards = max(1, min(threads, task.batch // _ROWS_PER_THREAD))
    return shards, shards


def pays(task: Task) -> bool:
    flops = task.stack.models * step_flops(task)
    if task.total_steps * (_CALLS_FLOPS + _SAVED_SHARE * flops) < _LOADING_FLOPS:
        return False
    if flops < _LARGE_STEP:
        return True
    # BLAS can use the cores that a small batch's rows cannot, and Apple's has a matrix unit besides.
    is_apples_blas = sys.platform == "darwin" and not blas_libraries()
    return 4 * team(task)[0] > thread_count() and not is_apples_blas


def predicts(X: Any, engine: str, weights: int) -> bool:
    """Whether to predict a NumPy array with so many weights.

    `engine` is the one that trained them, if any.
    """
    flops = len(X) * 2 * (weights + _CALLS_WEIGHTS)
    # A machine that has trained a network on this engine has most of its ops in the cache.
    least = _LOADING_FLOPS / 10 if engine == "compiled" else _LOADING_FLOPS
    return engine != "eager" and flops >= least and len(X) >= 4 * PASS_ROWS and _is_readable(X)
