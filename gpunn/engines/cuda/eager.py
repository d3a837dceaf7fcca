"""`eager` on a GPU: the host launches each recorded kernel and product."""

from __future__ import annotations

from functools import partial

import cupy
import numpy as np

from gpunn.engines.base import step_flops
from gpunn.engines.cuda.base import GpuEngine
from gpunn.engines.cuda.cublas import BlasProducts
from gpunn.engines.cuda.kernel import call_each
from gpunn.engines.cuda.ops import CupyOps, products_if_available
from gpunn.engines.task import Task
from gpunn.program.ops import Update
from gpunn.program.parameters import Array
from gpunn.program.steps import Step, training_step

# Between two chances for Ctrl-C: a fraction of a second at a small card's rated speed.
_FLOPS_PER_CALL = 4e11
_MOST_STEPS_PER_CALL = 1024


class EagerGpu(GpuEngine):
    def __init__(self, task: Task, step: Step = training_step) -> None:
        super().__init__(task)
        self.ops = CupyOps(task.stack, task.batch, self._products(task), self.feed)
        self.ops.bind(step)
        self._step = [call for calls in self.ops.calls for call in calls]
        if not isinstance(self.ops.program.ops[-1], Update):  # which would move on to the next batch
            self._step.append(partial(cupy.add, self.feed.cursor, 1, self.feed.cursor))
        flops = _FLOPS_PER_CALL / (8 if task.stack.dtype == np.float64 else 1)
        self.steps_per_call = int(
            np.clip(flops / task.stack.models / step_flops(task), 1, _MOST_STEPS_PER_CALL)
        )
        self._steps = task.steps
        self._collected = False  # whether the last submission ended by adding up the totals

    def _products(self, task: Task) -> BlasProducts | None:
        return products_if_available(task.stack)

    def run(self, first_step: int, n_steps: int) -> None:
        for first, count in self.feed.spans(first_step, n_steps):
            self._collected = first + count == self._steps
            self._submit(count, first == 0, self._collected)

    def _submit(self, n_steps: int, begins_epoch: bool, ends_epoch: bool) -> None:
        if begins_epoch:
            self.feed.rewind()
        for _ in range(n_steps):
            call_each(self._step)
        if ends_epoch:
            self.ops.collect_totals()

    def totals(self) -> Array:
        return self.ops.read_totals() if self._collected else self.ops.take_totals()
