"""CUDA graphs that are captured when first needed, and done without when a capture fails."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import cupy

from gpunn.engines.cuda.kernel import Call, call_each
from gpunn.errors import warn

_STEPS_PER_GRAPH = 64
_MOST_FAILURES = 3  # in a row; by then the cause is not a passing one


def in_whole_graphs(n_steps: int) -> int:
    """Rounded down, so that an epoch is cut into few different graphs."""
    return n_steps if n_steps < _STEPS_PER_GRAPH else n_steps - n_steps % _STEPS_PER_GRAPH


def graph_spans(n_steps: int) -> Iterator[tuple[int, int]]:
    """The first step of each graph, and how many it holds."""
    for first in range(0, n_steps, _STEPS_PER_GRAPH):
        yield first, min(_STEPS_PER_GRAPH, n_steps - first)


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

    def launch_shared_step(self, gradient: Sequence[Call], all_reduce: Call, update: Sequence[Call]) -> None:
        """A step of several processes, as a graph on each side of their all-reduce.

        NCCL wants a call captured by every rank or by none, and a capture can fail on one rank alone.
        """
        self.launch("gradient", partial(call_each, gradient))
        all_reduce()
        self.launch("update", partial(call_each, update))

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
