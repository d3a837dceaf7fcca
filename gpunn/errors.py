"""Our exceptions and warnings. An exception holds only its message, so it crosses between processes."""

import sys
import threading
import traceback
import warnings
from itertools import takewhile


class DivergenceError(ValueError):
    """The loss or the weights stopped being finite."""


class DeviceMemoryError(MemoryError):
    """The GPU ran out of memory."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Points at the caller's line, however deep in gpunn the cause was found."""
    modules = (frame.f_globals.get("__package__") or "" for frame, _ in traceback.walk_stack(sys._getframe()))
    own_frames = sum(1 for _ in takewhile(lambda package: package.partition(".")[0] == "gpunn", modules))
    warnings.warn(message, category, stacklevel=1 + own_frames)


def is_watched() -> bool:
    """Whether someone sees what this thread writes to stderr: on a terminal, or in a notebook."""
    multiprocessing = sys.modules.get("multiprocessing")
    if threading.current_thread() is not threading.main_thread():
        return False
    if multiprocessing and multiprocessing.parent_process():
        return False  # the workers of a search would write over each other
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
