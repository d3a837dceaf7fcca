"""`graph`: the same launches as `eager`, captured many steps to a CUDA graph.

Whatever changes from step to step is read from device arrays, so a replay is always right.
"""

from __future__ import annotations

from functools import partial

from gpunn.engines.cuda.branch import calls_with_branch
from gpunn.engines.cuda.capture import Graphs
from gpunn.engines.cuda.cublas import Products
from gpunn.engines.cuda.eager import EagerGpu
from gpunn.engines.cuda.kernel import Call
from gpunn.engines.ops import Task
from gpunn.engines.program import AllReduce

_STEPS_PER_GRAPH = 64


def _call_each(calls: list[Call]) -> None:
    for call in calls:
        call()


class Graph(EagerGpu):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        if self.steps_per_call > _STEPS_PER_GRAPH:
            self.steps_per_call -= self.steps_per_call % _STEPS_PER_GRAPH
        self._graphs = Graphs()
        ops, calls = self.ops.program.ops, calls_with_branch(self.ops)
        split = ops.index(AllReduce()) if AllReduce() in ops else len(ops)
        self._before, self._all_reduce, self._after = (
            [call for own in part for call in own]
            for part in (calls[:split], calls[split : split + 1], calls[split + 1 :])
        )
        self._step = self._before + self._after
        # Compile and run everything once, so that a failure comes early. With no plan yet, no model moves.
        super()._submit(1, True, True)

    def _products(self, task: Task) -> Products:
        return Products(task.stack.precision)

    def _submit(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        if self._all_reduce:
            self._submit_around_all_reduce(n_steps, begins_epoch, ends_epoch)
            return
        for done in range(0, n_steps, _STEPS_PER_GRAPH):
            count = min(_STEPS_PER_GRAPH, n_steps - done)
            key = count, begins_epoch and not done, ends_epoch and done + count == n_steps
            self._graphs.launch(key, partial(super()._submit, *key))

    def _submit_around_all_reduce(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        """NCCL wants a call captured by every rank or by none, and a capture can fail on one rank alone."""
        if begins_epoch:
            self.feed.rewind()
        for _ in range(n_steps):
            self._graphs.launch("gradient", partial(_call_each, self._before))
            _call_each(self._all_reduce)
            self._graphs.launch("update", partial(_call_each, self._after))
        if ends_epoch:
            self.ops.collect_totals()
