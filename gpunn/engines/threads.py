"""How many CPU threads we use, our own or BLAS's."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

# Sizes of a matrix product, in multiply-adds.
_NEVER_THREADED = 1 << 18  # OpenBLAS keeps this much to one thread by itself
_WORTH_A_THREAD = 1 << 23

_CHUNKS_WORTH_A_THREAD, _CHUNKS_IN_A_RUN = 4, 64
_MOST_PYTHON_THREADS = 4  # they hold the GIL between NumPy's calls

_NO_CHANGE = contextlib.nullcontext()
_lowered: list[tuple[Any, int]] = []  # the libraries whose limit we hold down, and what it was


@cache
def _find_libraries(has_scipy: bool) -> list[Any]:
    """Looking takes milliseconds; SciPy brings a BLAS of its own, so look again once it is there."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def blas_libraries() -> list[Any]:
    """Those that threadpoolctl knows, which Apple's Accelerate is not."""
    return _find_libraries("scipy.linalg" in sys.modules)


@cache
def core_count() -> int:
    import joblib

    return int(joblib.cpu_count())  # unlike BLAS, it knows a container's quota


def thread_count() -> int:
    """The threads that we may use. OMP_NUM_THREADS, threadpoolctl and joblib's workers all lower that."""
    originals = {library.filepath: limit for library, limit in _lowered}
    limits = [originals.get(library.filepath) or library.num_threads for library in blas_libraries()]
    if not limits:
        settings = (os.environ.get(name, "") for name in ("VECLIB_MAXIMUM_THREADS", "OMP_NUM_THREADS"))
        limits = [int(setting) for setting in settings if setting.isdecimal()]
    return 1 if 1 in limits else min([core_count(), *(limit for limit in limits if limit)])


def blas_threads_for(multiply_adds: int) -> contextlib.AbstractContextManager[None]:
    """A context in which BLAS takes no more threads than a product of this size is worth.

    Its threads wait for each other by spinning, so on busy cores a small product takes a whole time slice.
    Hold this round NumPy's work alone, never round the user's code.
    """
    if multiply_adds <= _NEVER_THREADED or not _is_alone():
        return _NO_CHANGE
    wanted = multiply_adds // _WORTH_A_THREAD
    return _limited_to(min(wanted, core_count()) if wanted > 1 else 1)


def cores_left_by_blas(multiply_adds: int) -> int:
    """The threads that we may run ourselves, within `blas_threads_for` a product of this size."""
    return thread_count() if multiply_adds < 2 * _WORTH_A_THREAD and _is_alone() else 1


def spread_chunks(work: Callable[[int, int], None], rows: int, chunk: int, multiply_adds: int) -> None:
    """Call work(start, stop) on runs of whole chunks that cover the rows. The first ends before any other.

    Where a chunk's largest product is too small for BLAS's threads, ours take a run of chunks each.
    """
    with blas_threads_for(multiply_adds):
        is_long = rows > 2 * _CHUNKS_WORTH_A_THREAD * chunk and multiply_adds > _NEVER_THREADED
        threads = min(cores_left_by_blas(multiply_adds), _MOST_PYTHON_THREADS) if is_long else 1
        if threads == 1:
            return work(0, rows)
        work(0, chunk)
        run = chunk * min(_CHUNKS_IN_A_RUN, math.ceil((rows - chunk) / (chunk * threads)))
        starts = range(chunk, rows, run)
        with ThreadPoolExecutor(threads, "gpunn") as pool:
            list(pool.map(work, starts, [*starts[1:], rows]))  # an error or Ctrl-C cancels the later runs


def _is_alone() -> bool:
    """The limit is the whole process's: a thread that noted ours would later put it back, for good."""
    main = threading.main_thread()
    others = (thread for thread in threading.enumerate() if thread is not main)
    return threading.current_thread() is main and all(thread.daemon for thread in others)


def _set_limit(library: Any, threads: int) -> None:
    # From threadpoolctl 3.8, the public method also reserves OpenBLAS's limit for the calling thread.
    getattr(library, "_real_set_num_threads", library.set_num_threads)(threads)


@contextlib.contextmanager
def _limited_to(threads: int) -> Iterator[None]:
    already = len(_lowered)
    try:
        for library in blas_libraries():
            if (limit := library.num_threads or 1) > threads:
                _lowered.append((library, limit))
                _set_limit(library, threads)
        yield
    finally:
        _restore(already)


def _restore(keep: int = 0) -> None:
    while len(_lowered) > keep:
        _set_limit(*_lowered[-1])
        _lowered.pop()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore)
