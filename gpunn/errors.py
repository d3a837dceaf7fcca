"""Our exceptions and warnings. An exception holds only its message, so it crosses between processes."""

import contextlib
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from itertools import takewhile
from typing import Any


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""


class DeviceMemoryError(MemoryError):
    """The GPU ran out of memory."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the caller's line, however deep in gpunn the cause was found."""
    modules = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
    own_frames = sum(1 for _ in takewhile(lambda package: package.partition(".")[0] == "gpunn", modules))
    warnings.warn(message, category, stacklevel=1 + own_frames)


_is_quiet: ContextVar[bool] = ContextVar("is_quiet", default=False)


class _InQuietThread(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_quiet.get()


class _QuietWarning(Warning, metaclass=_InQuietThread):
    """As a filter's category it matches every warning, but only within `ignoring_warnings`."""


@contextlib.contextmanager
def ignoring_warnings() -> Iterator[None]:
    """For this thread alone.

    `catch_warnings` swaps the whole process's filters, so threads undo each other.
    """
    filters: Any = warnings.filters
    token, entry = _is_quiet.set(True), ("ignore", None, _QuietWarning, None, 0)
    filters.insert(0, entry)
    try:
        yield
    finally:
        _is_quiet.reset(token)
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def is_watched() -> bool:
    """Whether someone sees what this thread writes to stderr: on a terminal, or in a notebook."""
    multiprocessing = sys.modules.get("multiprocessing")
    if threading.current_thread() is not threading.main_thread():
        return False
    if multiprocessing and multiprocessing.parent_process():
        return False  # the workers of a search would write over each other
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
