"""CUDA graphs that are captured when first needed, and done without when a capture fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import cupy

from gpunn.errors import warn

_MOST_FAILURES = 3  # in a row; by then the cause is not a passing one


class Graphs:
    """Any thread can break a capture, by waiting for the whole device. That must not end a fit."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Any] = {}
        self._stream = cupy.cuda.Stream(non_blocking=True)  # the caller's may be the null stream
        self._failures = 0

    def launch(self, key: Hashable, submit: Callable[[], None]) -> None:
        """Do on the current stream what `submit` does, which must be the same whenever `key` is."""
        if key not in self._graphs and self._failures < _MOST_FAILURES:
            self._try_to_capture(key, submit)
        if key in self._graphs:
            self._graphs[key].launch()
        else:
            submit()  # a capture runs nothing, so nothing is done twice

    def _try_to_capture(self, key: Hashable, submit: Callable[[], None]) -> None:
        try:
            self._graphs[key] = self._capture(submit)
            self._failures = 0
        except Exception as error:
            self._failures += 1
            if self._failures == _MOST_FAILURES:
                warn(
                    f"CUDA graphs could not be captured ({error}), so this fit launches its kernels one by "
                    "one, which is slower. Another thread may keep waiting for the whole device.",
                    RuntimeWarning,
                )

    def _capture(self, submit: Callable[[], None]) -> Any:
        with self._stream:
            self._stream.begin_capture()
            try:
                submit()
            except BaseException:
                with contextlib.suppress(Exception):  # the first error is the one to report
                    self._stream.end_capture()
                raise
            return self._stream.end_capture()
