"""`fused`: the recorded step as one kernel. A block trains a model, on chip, for many steps a launch."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from gpunn.engines.cuda.base import GpuEngine
from gpunn.engines.cuda.feed import read_back
from gpunn.engines.cuda.fused.rules import current_limits, steps_per_launch
from gpunn.engines.cuda.fused.source import KERNEL, THREADS, program_for
from gpunn.engines.ops import Task, Total
from gpunn.layers import dropout
from gpunn.layers.architecture import Array

_NULL = np.uintp(0)


@lru_cache(maxsize=128)
def _module(source: str) -> Any:
    return cupy.RawModule(code=source, options=("--std=c++17",), name_expressions=[KERNEL])


def _table(values: Array, scaling: Array) -> list[Any]:
    """The kernel's arguments for the inputs or the targets, which it reads where they lie."""
    strides = (*values.strides, 0)[:2]
    steps = (np.int64(stride // values.itemsize) for stride in strides)
    return [values, *steps, _NULL if scaling is None else cupy.asarray(scaling, np.float64, order="C")]


class Fused(GpuEngine):
    skips_stopped = True

    def __init__(self, task: Task) -> None:
        stack, limits = task.stack, current_limits()
        self.program = program = program_for(task, limits.shared_bytes)
        self.kernel = _module(program.source).get_function(KERNEL)
        self.kernel.max_dynamic_shared_size_bytes = program.shared_bytes
        self.steps_per_call = steps_per_launch(task, program, limits)
        super().__init__(task)
        feed = self.feed
        self._totals = cupy.zeros((stack.models, len(Total)))
        masks = [_NULL, _NULL]
        if stack.dropout is not None and stack.dropout.any():
            gains = (1 / (1 - stack.dropout)).astype(stack.dtype)
            masks = [cupy.asarray(table, order="C") for table in (dropout.thresholds(stack.dropout), gains)]
        self._arguments = (
            *_table(feed.X[0], stack.input_scaling),
            *_table(feed.targets, stack.target_scaling),
            *[feed.order, feed.weights if feed.weighted else _NULL],
            *[np.int32(len(feed.order)), np.int32(task.batch), feed.plan],
            *[cupy.asarray(stack.settings, order="C"), *masks, np.float64(stack.architecture.loss_parameter)],
            *[stack.parameters, stack.moments],
            cupy.zeros((stack.models, program.global_gradient), stack.dtype),
            *[cupy.zeros((stack.models, 2, THREADS)), self._totals],
        )

    def run(self, first_step: int, n_steps: int) -> None:
        for first, count in self.feed.spans(first_step, n_steps):
            if first == 0:
                self.feed.rewind()
            arguments = (*self._arguments, np.int32(first), np.int32(count))
            self.kernel((len(self._totals),), (THREADS,), arguments, shared_mem=self.program.shared_bytes)

    def _read_totals(self) -> Array:
        return read_back(self._totals)
