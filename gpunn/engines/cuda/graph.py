"""`graph`: the same launches as `eager`, captured many steps to a CUDA graph.

Whatever changes from step to step is read from device arrays, so a replay is always right.
"""

from __future__ import annotations

import contextlib
from typing import Any

import cupy

from gpunn.engines.cuda.cublas import Products
from gpunn.engines.cuda.eager import EagerGpu
from gpunn.engines.ops import Task

_STEPS_PER_GRAPH = 64


class Graph(EagerGpu):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if self.steps_per_call > _STEPS_PER_GRAPH:
            self.steps_per_call -= self.steps_per_call % _STEPS_PER_GRAPH
        self._graphs: dict[tuple[int, bool, bool], Any] = {}
        self._capturer = cupy.cuda.Stream(non_blocking=True)  # the caller's may be the null stream
        self.feed.rewind()
        self.ops.warm_up()
        # The first graph is captured now, so that a failure comes before any weight has changed.
        count = min(task.steps, self.steps_per_call, self.feed.longest_span, _STEPS_PER_GRAPH)
        self._graph(count, True, count == task.steps)

    def _products(self, task: Task) -> Products:
        return Products(task.stack.precision)

    def _submit(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        for done in range(0, n_steps, _STEPS_PER_GRAPH):
            count = min(_STEPS_PER_GRAPH, n_steps - done)
            self._graph(count, begins_epoch and not done, ends_epoch and done + count == n_steps).launch()

    def _graph(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> Any:
        key = n_steps, begins_epoch, ends_epoch
        if key not in self._graphs:
            with self._capturer:
                self._capturer.begin_capture()
                try:
                    super()._submit(*key)
                except BaseException:
                    with contextlib.suppress(Exception):  # the first error is the one to report
                        self._capturer.end_capture()
                    raise
                self._graphs[key] = self._capturer.end_capture()
        return self._graphs[key]
