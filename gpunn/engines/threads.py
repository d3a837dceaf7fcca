"""Our own CPU threads take the place of BLAS's, so they obey the same limits."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Iterator
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_holders = 0
_limit: Any = None


@cache
def _libraries(has_scipy: bool) -> Any:
    """Looking for them takes milliseconds; SciPy brings a BLAS of its own, so look again once it is there."""
    return ThreadpoolController().select(user_api="blas")


def blas_libraries() -> Any:
    return _libraries("scipy.linalg" in sys.modules)


def thread_count() -> int:
    """As BLAS would use: OMP_NUM_THREADS, threadpoolctl and joblib's workers all lower that."""
    with _lock:
        held = _limit.get_original_num_threads()["blas"] if _holders else None
        return int(held or min((lib.num_threads for lib in blas_libraries().lib_controllers), default=1))


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """The setting is the whole process's, so the last of several threads to leave restores it."""
    global _holders, _limit
    with _lock:
        if not _holders:
            _limit = blas_libraries().limit(limits=1, user_api="blas")
        _holders += 1
    try:
        yield
    finally:
        with _lock:
            _holders -= 1
            if not _holders:
                _limit.restore_original_limits()
