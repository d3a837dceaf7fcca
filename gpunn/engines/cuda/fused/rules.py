"""What `fused` takes, in which form, and where `auto` prefers it. docs/fused.md gives the reasons."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache

from gpunn.data.arrays import is_sparse
from gpunn.engines.base import step_flops
from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.fused import one_block, spread
from gpunn.engines.cuda.fused.spec import STORED_TYPES, Spec
from gpunn.engines.task import Task

# What one multiprocessor does between two chances for Ctrl-C: some tens of milliseconds' work.
_FLOPS_PER_LAUNCH = 2e9
_LONGEST_STEP = 10  # in such launches
_MOST_STEPS_PER_LAUNCH = 4096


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


_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(form: str) -> Iterator[None]:
    """Within this, `fused` runs as "block" or as "spread", or refuses."""
    token = _forced.set(form)
    try:
        yield
    finally:
        _forced.reset(token)


def block_design(task: Task, limits: Limits) -> one_block.OneBlock | None:
    if task.stack.all_reduce:
        return None
    return one_block.design(Spec.of(task), task.batch, limits.shared_bytes)


def spread_design(task: Task, limits: Limits) -> spread.Spread:
    extents = task.batch, task.stack.models, limits.shared_bytes, limits.multiprocessors
    return spread.design(Spec.of(task), *extents)


def _model_flops(task: Task, limits: Limits) -> int:
    """Of one model's step, counted as float32 operations."""
    return step_flops(task) * (limits.float64_slowdown if task.stack.precision == "float64" else 1)


def _launches_a_step(task: Task, form: str, limits: Limits) -> float:
    """In one block, each model keeps a multiprocessor to itself. In the spread form, all share the work."""
    turns = task.stack.models / limits.multiprocessors
    return _model_flops(task, limits) * (math.ceil(turns) if form == "block" else turns) / _FLOPS_PER_LAUNCH


def steps_per_launch(task: Task, form: str, limits: Limits) -> int:
    return max(1, int(min(1 / _launches_a_step(task, form, limits), _MOST_STEPS_PER_LAUNCH)))


def _form_refusal(task: Task, form: str, limits: Limits) -> str | None:
    if form == "block" and not block_design(task, limits):
        return f"one block, with {limits.shared_bytes // 1024} KB of shared memory, cannot train it"
    if form == "spread" and task.stack.models > spread.MOST_MODELS:
        return f"it takes at most {spread.MOST_MODELS:,} models of this size, not {task.stack.models:,}"
    if _launches_a_step(task, form, limits) > _LONGEST_STEP:
        return f"one step on batches of {task.batch} rows would hold the GPU too long for Ctrl-C or a display"
    return None


def _usable_forms(task: Task, limits: Limits) -> list[str]:
    forms = [form for form in ("block", "spread") if _forced.get() in (None, form)]
    return [form for form in forms if not _form_refusal(task, form, limits)]


def refusal(task: Task, limits: Limits | None = None) -> str | None:
    limits, X = limits or current_limits(), task.data.X
    if task.stack.architecture.encoding:
        return "it has no kernel for encoding=HashGrid(...)"
    if is_sparse(X) or hasattr(X, "indptr"):
        return "it needs dense data, and X is sparse"
    for name, values in (("X", X), ("the targets", task.data.targets)):
        if values.dtype.name not in STORED_TYPES:
            return f"it cannot read {name} in {values.dtype.name}"
    if task.stack.gradient_weight:
        return "it does not train on y_gradients"
    if shared := Spec.of(task).program.shared_matrices:
        name = task.stack.layout.parameters[min(shared)].name
        return f"it cannot sum the gradients of {name}, which a step uses more than once"
    return None if _usable_forms(task, limits) else _form_refusal(task, _forced.get() or "spread", limits)


def choose(task: Task, limits: Limits, thresholds: tuning.Thresholds) -> tuple[str, bool]:
    """The faster form, and whether the fit would end sooner in it than in `graph`."""
    flops, models, forms = _model_flops(task, limits), task.stack.models, _usable_forms(task, limits)
    suits_block = flops <= thresholds.block_flops or models >= thresholds.block_models
    form = forms[0] if suits_block else forms[-1]
    is_faster = suits_block if form == "block" else models * flops <= thresholds.spread_flops
    is_long = task.total_steps >= thresholds.fused_steps and task.max_time >= tuning.SECONDS_FOR_FUSED
    return form, is_faster and is_long


def pays(task: Task) -> bool:
    return choose(task, current_limits(), tuning.thresholds())[1]
