"""`eager` on the CPU: the recorded NumPy calls, one after another."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gpunn.data.arrays import row_chunks
from gpunn.engines.base import Engine, step_flops
from gpunn.engines.numpy.branch import Branch, Call, calls_with_branch, find_forks
from gpunn.engines.numpy.ops import NumpyOps
from gpunn.engines.ops import Epoch, Task, Walk
from gpunn.engines.recorder import Step
from gpunn.engines.threads import blas_threads_for, cores_left_by_blas
from gpunn.layers.architecture import Array
from gpunn.layers.steps import training_step

_FLOPS_PER_CALL = 4e9
_TIDY_EVERY = 64  # steps
_STEPS_WORTH_A_THREAD = 8


class EagerCpu(Engine):
    def __init__(self, task: Task, step: Step = training_step) -> None:
        self.ops = NumpyOps(task.stack, task.batch, not isinstance(task.data.X, np.ndarray), task)
        self.ops.bind(step)
        self.steps_per_call = max(1, int(_FLOPS_PER_CALL / task.stack.models / (step_flops(task) + 3e6)))
        self._steps = task.steps
        self._largest_product = task.batch * task.stack.layout.largest
        self._plain = self._with_and_without_weights(self.ops.recorded)
        self._branch, self._forks = Branch(), find_forks(self.ops)

    def _with_and_without_weights(self, calls: list[Call]) -> tuple[list[Call], list[Call]]:
        return calls, [call for call in calls if call not in self.ops.do.weighing]

    @cached_property
    def _branched(self) -> tuple[list[Call], list[Call]]:
        self.ops.feed.allow_gathering_ahead()
        calls = calls_with_branch(self.ops, self._forks, self._branch)
        return self._with_and_without_weights(calls)

    def start_epoch(self, epoch: Epoch) -> None:
        self.ops.feed.start_epoch(epoch)
        counts = epoch.order.walks[:, Walk.COUNT]
        self._full_batches = 0 if epoch.weights is not None else int(counts.min()) // epoch.order.batch

    def run(self, first_step: int, n_steps: int) -> None:
        steps = range(first_step + 1, first_step + n_steps + 1)
        is_large = self._forks and n_steps >= _STEPS_WORTH_A_THREAD
        # Overflow is caught as divergence, with a better message.
        with np.errstate(all="ignore"), blas_threads_for(self._largest_product):
            if is_large and cores_left_by_blas(self._largest_product) > 1:
                with self._branch.running():
                    self._take_steps(steps, *self._branched)
            else:
                self._take_steps(steps, *self._plain)

    def _take_steps(self, steps: range, weighted: list[Call], unweighted: list[Call]) -> None:
        for step in steps:
            for call in unweighted if step <= self._full_batches else weighted:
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
            for flat, power in ((stack.parameters.ravel(), 0.5), (stack.moments.ravel(), 0.85)):
                for chunk in row_chunks(flat):
                    flat[chunk] *= np.abs(flat[chunk]) > np.finfo(flat.dtype).tiny ** power

    def totals(self) -> Array:
        with np.errstate(all="ignore"):
            return self.ops.take_totals()
