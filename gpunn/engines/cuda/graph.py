"""`graph`: the same launches as `eager`, captured many steps to a CUDA graph.

Whatever changes from step to step is read from device arrays, so a replay is always right.
"""

from __future__ import annotations

from functools import partial
from itertools import chain

from gpunn.engines.cuda.branch import calls_with_branch
from gpunn.engines.cuda.capture import Graphs, graph_spans, in_whole_graphs
from gpunn.engines.cuda.cublas import BlasProducts
from gpunn.engines.cuda.eager import EagerGpu
from gpunn.engines.task import Task
from gpunn.program.ops import AllReduce


class GraphEngine(EagerGpu):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.steps_per_call = in_whole_graphs(self.steps_per_call)
        self._graphs = Graphs()
        ops, calls = self.ops.program.ops, calls_with_branch(self.ops)
        split = ops.index(AllReduce()) if AllReduce() in ops else len(ops)
        self._before, self._after = list(chain(*calls[:split])), list(chain(*calls[split + 1 :]))
        self._all_reduce = calls[split][0] if split < len(ops) else None
        self._step = self._before + self._after
        # Compile and run everything once, so that a failure comes early. With no plan yet, no model moves.
        super()._submit(1, True, True)

    def _products(self, task: Task) -> BlasProducts:
        return BlasProducts(task.stack.precision)

    def _submit(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        if not self._all_reduce:
            for first, count in graph_spans(n_steps):
                arguments = count, begins_epoch and first == 0, ends_epoch and first + count == n_steps
                self._graphs.launch(arguments, partial(super()._submit, *arguments))
            return
        if begins_epoch:
            self.feed.rewind()
        for _ in range(n_steps):
            self._graphs.launch_shared_step(self._before, self._all_reduce, self._after)
        if ends_epoch:
            self.ops.collect_totals()
