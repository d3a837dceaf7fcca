"""`graph`: the same launches as `eager`, captured many steps to a CUDA graph.

Whatever changes from step to step is read from device arrays, so a replay is always right.
"""

from __future__ import annotations

from functools import partial

from gpunn.engines.cuda.capture import Graphs
from gpunn.engines.cuda.cublas import Products
from gpunn.engines.cuda.eager import EagerGpu
from gpunn.engines.ops import Task

_STEPS_PER_GRAPH = 64


class Graph(EagerGpu):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if self.steps_per_call > _STEPS_PER_GRAPH:
            self.steps_per_call -= self.steps_per_call % _STEPS_PER_GRAPH
        self._graphs = Graphs()
        self.feed.rewind()
        self.ops.warm_up()

    def _products(self, task: Task) -> Products:
        return Products(task.stack.precision)

    def _submit(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        for done in range(0, n_steps, _STEPS_PER_GRAPH):
            count = min(_STEPS_PER_GRAPH, n_steps - done)
            key = count, begins_epoch and not done, ends_epoch and done + count == n_steps
            self._graphs.launch(key, partial(super()._submit, *key))
