"""What `fused` takes, and where `auto` prefers it to `graph`. docs/fused.md explains the estimate."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cache

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import step_flops
from gpunn.engines.cuda.fused.source import STORED_TYPES, Program, program_for
from gpunn.engines.ops import Task

# Two assumptions that no GPU has measured; `python -m bench.crossover` tests them.
_MULTIPROCESSOR_FLOPS = 0.4e12  # in float32, at best
_NODE_SECONDS = 2e-6

# By the estimate, which is a best case: a card ten times slower still ends a launch within a second.
_LAUNCH_SECONDS, _LONGEST_STEP_SECONDS = 0.025, 0.1
_MOST_STEPS_PER_LAUNCH = 4096  # a tiny step's time is its barriers, which the estimate leaves out


@dataclass(frozen=True)
class Limits:
    shared_bytes: int  # of one block
    multiprocessors: int
    float64_slowdown: int


@cache
def _limits(index: int) -> Limits:
    import cupy

    attributes = cupy.cuda.Device(index).attributes
    return Limits(
        attributes["MaxSharedMemoryPerBlockOptin"],
        attributes["MultiProcessorCount"],
        max(2, attributes["SingleToDoublePrecisionPerfRatio"]),  # twice the bytes, at the least
    )


def current_limits() -> Limits:
    import cupy

    return _limits(cupy.cuda.Device().id)


def _model_seconds(task: Task, limits: Limits) -> float:
    """One model's step on one multiprocessor."""
    slowdown = limits.float64_slowdown if task.stack.precision == "float64" else 1
    return step_flops(task) * slowdown / _MULTIPROCESSOR_FLOPS


def fused_seconds(task: Task, program: Program, limits: Limits) -> float:
    """A step of the whole stack: models take turns at the multiprocessors, and batches are whole tiles."""
    tiled = replace(task, batch=math.ceil(task.batch / program.tile) * program.tile)
    return math.ceil(task.stack.models / limits.multiprocessors) * _model_seconds(tiled, limits)


def graph_seconds(task: Task, program: Program, limits: Limits) -> float:
    """A node for each op, and the arithmetic spread evenly over the device."""
    arithmetic = task.stack.models / limits.multiprocessors * _model_seconds(task, limits)
    return (program.ops + task.stack.clipped) * _NODE_SECONDS + arithmetic


def steps_per_launch(task: Task, program: Program, limits: Limits) -> int:
    turns = math.ceil(task.stack.models / limits.multiprocessors)
    steps = min(_LAUNCH_SECONDS / fused_seconds(task, program, limits), _MOST_STEPS_PER_LAUNCH / turns)
    return max(1, int(steps))


def refusal(task: Task, limits: Limits | None = None) -> str | None:
    stack, X = task.stack, task.data.X
    if is_sparse(X) or hasattr(X, "indptr"):
        return "it needs dense data, and X is sparse"
    if stack.precision != stack.dtype.name:
        return f"it computes in float32 or float64, not with precision={stack.precision!r}"
    if stack.all_reduce:
        return "it cannot sum gradients over several processes"
    for name, values in (("X", X), ("the targets", task.data.targets)):
        if values.dtype.name not in STORED_TYPES:
            return f"it cannot read {name} in {values.dtype.name}"
    limits = limits or current_limits()
    needed = stack.parameters[0].nbytes
    if needed <= limits.shared_bytes:  # else the program of a huge network would be laid out for nothing
        program = program_for(task, limits.shared_bytes)
        needed = program.shared_bytes
    if needed > limits.shared_bytes:
        return (
            f"the network needs at least {math.ceil(needed / 1024)} KB of shared memory, "
            f"and this GPU gives a block {limits.shared_bytes // 1024} KB"
        )
    if fused_seconds(task, program, limits) > _LONGEST_STEP_SECONDS:
        return f"one step on batches of {task.batch} rows would hold the GPU too long for Ctrl-C or a display"
    return None


def pays(task: Task, limits: Limits | None = None) -> bool:
    limits = limits or current_limits()
    program = program_for(task, limits.shared_bytes)
    return fused_seconds(task, program, limits) < graph_seconds(task, program, limits)
