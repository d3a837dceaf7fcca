"""`compiled`: turns a program into lists of calls to compiled ops, and has our threads walk them."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import numpy as np

from gpunn.engines.base import Engine, step_flops
from gpunn.engines.numba import compiler, rules
from gpunn.engines.numba.calls import Memory, address, link
from gpunn.engines.numba.feed import Feed
from gpunn.engines.numba.phases import Phases
from gpunn.engines.numba.records import LINE, WALK
from gpunn.engines.numba.shard import Shard
from gpunn.engines.numba.sources import hand_written
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.task import Epoch, Order, Task, Walk
from gpunn.engines.threads import thread_count
from gpunn.program import steps
from gpunn.program.ops import AllReduce, Plan, Style, Total
from gpunn.program.parameters import Array
from gpunn.program.steps import Step, record

# A sine is not kept: its cosine comes with it for nothing.
STYLE = Style(
    frozenset({"exp", "expm1", "log", "log1p", "tanh", "expit", "ndtr"}), hoists=True, mixes_sums=True
)

_FLOPS_PER_CALL = 1e10
_ROWS_WORTH_A_THREAD = 5000  # shuffling them takes longer than waking one


@cache
def _yield_address() -> int:
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _shard_rows(batch: int, shards: int) -> list[range]:
    cuts = [round(batch * shard / shards / 16) * 16 for shard in range(shards)]  # at whole vectors
    return [range(*span) for span in pairwise([*cuts, batch])]


class Compiled(Engine):
    """It reads and writes the stack's arrays where they lie, and can run again after `close`."""

    skips_stopped = True

    def __init__(self, task: Task, step: Step = steps.training_step) -> None:
        stack = task.stack
        self._stack, self._memory, self._feed = stack, Memory(stack.dtype), Feed(task.data)
        self._workers, shards = rules.team(task)
        parts = self._workers if stack.models == 1 else 1
        self._totals = aligned_zeros((stack.models, parts, LINE), np.float64)
        self._counters = aligned_zeros((1 + self._workers, LINE), np.int64)

        program = record(step, stack, STYLE)
        self._reduces = AllReduce() in program.ops
        self._results: Array = None
        if program.results:
            shape = stack.models, program.results[0].units, task.steps * task.batch
            self._results = np.empty(shape, stack.dtype)
        lists = []
        for _ in range(self._workers // parts):  # the models that are worked on at a time
            team = [
                Shard(task, program, self._feed, self._memory, rows)
                for rows in _shard_rows(task.batch, shards)
            ]
            phases = Phases(task, program, team, parts, self._memory, address(self._totals))
            if program.results:
                phases.end_rows_with([shard.write_result(self._results) for shard in team])
            lists += [calls for part in range(parts) for calls in phases.of(part)]
        self._gradient, self._phases = team[0].gradient, len(lists) // self._workers
        walk = hand_written("walk", "walk_models" if parts == 1 else "walk_parts")
        walker, table = link(walk, lists, self._memory)
        self._walk, self._job = compiler.as_function(walker), self._describe(table, parts)
        self._job_address = address(self._job)

        self.steps_per_call = max(1, int(_FLOPS_PER_CALL / stack.models / (step_flops(task) + 1e5)))
        is_long = task.steps * task.batch >= _ROWS_WORTH_A_THREAD
        self._has_spare_core = is_long and self._workers < thread_count()
        self._pool: ThreadPoolExecutor | None = None
        self._helping: list[Future[None]] = []
        self._host_work: list[Future[None]] = []

    def _describe(self, table: int, parts: int) -> Array:
        fields = {
            "phases": self._phases,
            "models": self._stack.models,
            "parts": parts,
            "lists": table,
            "steps": self._memory.zeros(self._workers * LINE, np.int64),
            "totals": address(self._totals),
            "counters": address(self._counters),
            "yield_cpu": _yield_address(),
            "model_bytes": self._stack.parameters.strides[0],
            "plan_pitch": 8 * len(Plan),
            "skip_column": Plan.INVERSE_BATCH_WEIGHT,
            "loss_weight_column": Plan.LOSS_WEIGHT,
        }
        return np.array([tuple(fields.get(name, 0) for name in WALK.names or ())], WALK)

    def start_epoch(self, epoch: Epoch) -> None:
        self._feed.start_epoch(epoch)
        self._plan = np.ascontiguousarray(epoch.plan, np.float64)
        self._job["plan"] = address(self._plan)
        self._totals.fill(0)

    def run(self, first_step: int, n_steps: int) -> None:
        first, end = first_step * self._phases, (first_step + n_steps) * self._phases
        if not self._reduces:
            return self._take_turns(first, end)
        assert self._stack.all_reduce
        for turn in range(first, end, self._phases):
            if self._feed.is_sparse:
                self._gradient.fill(0)  # the sparse product clears only the lines of this process's rows
            self._take_turns(turn, turn + 2)
            self._stack.all_reduce(self._gradient)
            self._take_turns(turn + 2, turn + self._phases)

    def _take_turns(self, first: int, end: int) -> None:
        self._job["first_turn"], self._job["end_turn"] = first, end
        self._counters.fill(0)
        for worker in range(1, self._workers):
            self._helping.append(self._threads().submit(self._walk, self._job_address, worker))
        self._walk(self._job_address, 0)
        self.wait()

    def _threads(self) -> ThreadPoolExecutor:
        self._pool = self._pool or ThreadPoolExecutor(self._workers, "gpunn")
        return self._pool

    def wait(self) -> None:
        for helper in self._helping:
            if not helper.cancel():  # one that never got a core is not waited for
                helper.result()
        self._helping = []

    def meanwhile(self, plan_next: Callable[[], Epoch | None]) -> None:
        def prepare() -> None:
            if epoch := plan_next():
                _ = epoch.order.resolved  # looks the rows up, and caches them for `start_epoch`

        if self._has_spare_core:
            self._host_work.append(self._threads().submit(prepare))

    def totals(self) -> Array:
        while self._host_work:
            self._host_work.pop().result()
        return self._totals[:, :, : len(Total)].sum(axis=1)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
            self._pool = None

    @classmethod
    def for_prediction(cls, task: Task, step: Step) -> CompiledPass:
        return CompiledPass(cls(task, steps.Gathered(step)), task)


class CompiledPass:
    """Predicts one chunk of the task's X after another, each as an epoch."""

    def __init__(self, engine: Compiled, task: Task) -> None:
        self._engine, self._task, self._count = engine, task, 0
        self.close = engine.close

    def run(self, x: Array) -> Array:
        task, engine = self._task, self._engine
        if len(x) != self._count:
            self._count, rows = len(x), np.arange(len(x), dtype=np.int32)[None]
            walks = np.zeros((task.stack.models, len(Walk)), np.int64)
            walks[:, Walk.COUNT], walks[:, Walk.STRIDE] = len(x), 1
            order = Order(rows, rows, walks, task.steps, task.batch)
            engine.start_epoch(Epoch(order, np.ones((task.steps, task.stack.models, len(Plan)))))
        engine._feed.move_to(x)
        engine.run(0, -(-len(x) // task.batch))
        return engine._results[:, :, : len(x)]
