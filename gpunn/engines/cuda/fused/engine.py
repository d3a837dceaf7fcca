"""`fused`: the recorded step as kernels of our own, in the form that rules.py chooses."""

from __future__ import annotations

from functools import partial

import cupy
import numpy as np

from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.base import GpuEngine
from gpunn.engines.cuda.capture import Graphs, graph_spans, in_whole_graphs
from gpunn.engines.cuda.compiling import compile_all
from gpunn.engines.cuda.feed import DeviceFeed, read_back
from gpunn.engines.cuda.fused import rules, spread
from gpunn.engines.cuda.fused.arguments import Struct, compilers, launcher, stack_argument
from gpunn.engines.cuda.fused.spec import Spec
from gpunn.engines.cuda.fused.tiling import THREADS
from gpunn.engines.cuda.kernel import call_each, launch_compilers
from gpunn.engines.task import Task
from gpunn.program.ops import Total
from gpunn.program.parameters import Array


class _OneBlock:
    """One launch takes many steps."""

    def __init__(self, task: Task, feed: DeviceFeed, limits: rules.Limits) -> None:
        stack, design = task.stack, rules.block_design(task, limits)
        assert design is not None
        self.kernels, self._feed = [design.kernel], feed
        compile_all(compilers(self.kernels) | launch_compilers(feed.calls))
        self.steps_per_call = rules.steps_per_launch(task, "block", limits)
        self.totals = cupy.zeros((stack.models, len(Total), 1))
        gradient = None if design.gradient_on_chip else cupy.empty_like(stack.parameters)
        self._stack = stack_argument(task, feed, gradient, self.totals)
        longest = min(self.steps_per_call, task.steps)
        self._steps = cupy.empty((stack.models, longest, Spec.of(task).step_bytes), np.uint8)
        self._running = cupy.zeros((stack.models, THREADS, 4), stack.dtype)
        self._launch = launcher(design.kernel, (stack.models,))

    def submit(self, first_step: int, n_steps: int) -> None:
        if first_step == 0:
            self._feed.rewind()
        end = first_step + n_steps
        for first in range(first_step, end, self.steps_per_call):
            span = np.int32(first), np.int32(min(self.steps_per_call, end - first))
            self._launch((self._stack.value, self._steps, self._running, *span))


class _Spread:
    """A few launches take one step, and a CUDA graph replays many of those."""

    def __init__(self, task: Task, feed: DeviceFeed, limits: rules.Limits) -> None:
        stack, design = task.stack, rules.spread_design(task, limits)
        by_rows = design.row_launches(task.batch, stack.models)
        by_patches = design.update_launches(stack.models)
        self.kernels = [launch.kernel for launch in by_rows + by_patches]
        compile_all(compilers(self.kernels) | launch_compilers(feed.calls))
        self.steps_per_call = in_whole_graphs(rules.steps_per_launch(task, "spread", limits))
        self._feed, self._graphs = feed, Graphs()

        self.totals = cupy.zeros((stack.models, len(Total), max(by_rows[-1].grid[0], design.patch_count)))
        gradient = cupy.zeros_like(stack.parameters) if len(by_patches) > 1 else None  # else never stored
        self._all_reduce = partial(stack.all_reduce, gradient) if stack.all_reduce else None
        self._stack = stack_argument(task, feed, gradient, self.totals)
        rows = spread.saved_rows(task.batch)
        saved = cupy.zeros((stack.models, rows, design.width), stack.dtype)
        saved[:, :, 0].fill(1)  # the 1 of [1; h]
        now = cupy.zeros((stack.models, Spec.of(task).step_bytes), np.uint8)
        rates = cupy.asarray([parameter.rate for parameter in stack.layout.parameters], stack.dtype)
        norms = cupy.zeros((stack.models, design.patch_count))
        table = cupy.asarray(design.patches())
        self._patches = Struct(table, rates, saved, rows, design.width, now, norms, feed.cursor)

        row_arguments = self._stack.value, saved, np.int32(rows), feed.cursor, now
        patch_arguments = self._stack.value, self._patches.value
        self._step = [partial(launcher(*launch), row_arguments) for launch in by_rows]
        self._step += [partial(launcher(*launch), patch_arguments) for launch in by_patches]
        self._until_gradient = len(by_rows) + 1

    def submit(self, first_step: int, n_steps: int) -> None:
        if first_step == 0:
            self._feed.rewind()
            self.totals.fill(0)
        if self._all_reduce:
            gradient, update = self._step[: self._until_gradient], self._step[self._until_gradient :]
            for _ in range(n_steps):
                self._graphs.launch_shared_step(gradient, self._all_reduce, update)
        else:
            for _, count in graph_spans(n_steps):
                self._graphs.launch(count, partial(call_each, self._step * count))


class Fused(GpuEngine):
    skips_stopped = True

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        limits = rules.current_limits()
        self.form, _ = rules.choose(task, limits, tuning.thresholds())
        self.launches = (_OneBlock if self.form == "block" else _Spread)(task, self.feed, limits)
        self.steps_per_call = self.launches.steps_per_call

    def run(self, first_step: int, n_steps: int) -> None:
        for first, count in self.feed.spans(first_step, n_steps):
            self.launches.submit(first, count)

    def totals(self) -> Array:
        return read_back(self.launches.totals).sum(axis=2)
