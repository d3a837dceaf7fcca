"""`eager` on the CPU: the recorded NumPy calls, one after another."""

from __future__ import annotations

import numpy as np

from gpunn.data.arrays import row_chunks
from gpunn.engines.base import Engine, step_flops
from gpunn.engines.numpy.ops import NumpyOps
from gpunn.engines.task import Epoch, Task, Walk
from gpunn.engines.threads import blas_threads_for
from gpunn.program.parameters import Array
from gpunn.program.steps import Step, training_step

_FLOPS_PER_CALL = 4e9
_TIDY_EVERY = 64  # steps


class EagerCpu(Engine):
    def __init__(self, task: Task, step: Step = training_step) -> None:
        self.ops = NumpyOps(task.stack, task.batch, not isinstance(task.data.X, np.ndarray), task)
        self.ops.bind(step)
        self.steps_per_call = max(1, int(_FLOPS_PER_CALL / task.stack.models / (step_flops(task) + 3e6)))
        self._steps = task.steps
        self._largest_product = task.batch * task.stack.layout.largest
        self._weighted = self.ops.recorded
        self._unweighted = [call for call in self._weighted if call not in self.ops.do.weighing]

    def start_epoch(self, epoch: Epoch) -> None:
        self.ops.feed.start_epoch(epoch)
        counts = epoch.order.walks[:, Walk.COUNT]
        self._full_batches = 0 if epoch.weights is not None else int(counts.min()) // epoch.order.batch

    def run(self, first_step: int, n_steps: int) -> None:
        steps = range(first_step + 1, first_step + n_steps + 1)
        # Overflow is caught as divergence, with a better message.
        with np.errstate(all="ignore"), blas_threads_for(self._largest_product):
            self._take_steps(steps)

    def _take_steps(self, steps: range) -> None:
        for step in steps:
            for call in self._unweighted if step <= self._full_batches else self._weighted:
                call()
            if step % _TIDY_EVERY == 0:
                self.ops.carry_totals()
            is_last_step, epoch_is_long = step == self._steps, self._steps > 8
            if step % _TIDY_EVERY == 0 or (is_last_step and epoch_is_long):
                self._flush_vanishing()

    def _flush_vanishing(self) -> None:
        """A dead unit's weights and moments decay into denormal numbers, which many CPUs are slow on."""
        stack = self.ops.stack
        if stack.moments is not None:
            for array, power in ((stack.parameters, 0.5), (stack.moments, 0.85)):
                flat = array[..., : stack.layout.dense_size].T  # a table's entries do not decay
                for chunk in row_chunks(flat):
                    flat[chunk] *= np.abs(flat[chunk]) > np.finfo(flat.dtype).tiny ** power

    def totals(self) -> Array:
        with np.errstate(all="ignore"):
            return self.ops.take_totals()
