"""What `fused` takes, in which form, and where `auto` prefers it. docs/fused.md gives the reasons."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import fields
from functools import cache

from gpunn.data.arrays import is_sparse
from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.fused import estimate, spread
from gpunn.engines.cuda.fused.estimate import Costs, Limits
from gpunn.engines.cuda.fused.spec import STORED_TYPES
from gpunn.engines.ops import Task

# By the assumed costs, which are a best case: a card ten times slower still ends a launch within a second.
_LAUNCH_SECONDS, _LONGEST_STEP_SECONDS = 0.025, 0.1
_MOST_STEPS_PER_LAUNCH = 4096
_UNMEASURED_MARGIN = 2  # how many times as fast as `graph` the spread form must seem, by assumed costs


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


def measured_costs() -> Costs | None:
    stored = tuning.stored_costs() or {}
    known = {field.name: stored[field.name] for field in fields(Costs) if field.name in stored}
    return Costs(**known) if known else None


_forced: ContextVar[str | None] = ContextVar("forced", default=None)


@contextlib.contextmanager
def forcing(form: str) -> Iterator[None]:
    """Within this, `fused` runs as "block" or as "spread", or refuses."""
    token = _forced.set(form)
    try:
        yield
    finally:
        _forced.reset(token)


def estimates(task: Task, costs: Costs, limits: Limits | None = None) -> dict[str, float]:
    """The seconds of the whole stack's step as "block", "spread" and "graph", where these can run it."""
    limits = limits or current_limits()
    seconds = {"graph": estimate.graph_seconds(task, costs, limits)}
    if _unsupported(task):
        return seconds
    forms = {
        "block": estimate.block_seconds(task, costs, limits),
        "spread": estimate.spread_seconds(task, costs, limits),
    }
    return {form: step for form, step in forms.items() if step is not None} | seconds


def _unsupported(task: Task) -> str | None:
    stack, X = task.stack, task.data.X
    if is_sparse(X) or hasattr(X, "indptr"):
        return "it needs dense data, and X is sparse"
    if stack.precision != stack.dtype.name:
        return f"it computes in float32 or float64, not with precision={stack.precision!r}"
    for name, values in (("X", X), ("the targets", task.data.targets)):
        if values.dtype.name not in STORED_TYPES:
            return f"it cannot read {name} in {values.dtype.name}"
    return None


def _usable_forms(task: Task, limits: Limits) -> list[str]:
    steps = estimates(task, Costs(), limits)
    forms = [form for form in ("block", "spread") if _forced.get() in (None, form)]
    return [form for form in forms if steps.get(form, math.inf) <= _LONGEST_STEP_SECONDS]


def refusal(task: Task, limits: Limits | None = None) -> str | None:
    limits = limits or current_limits()
    if reason := _unsupported(task):
        return reason
    if _usable_forms(task, limits):
        return None
    if _forced.get() == "block" and not estimate.block_design(task, limits):
        return f"one block, with {limits.shared_bytes // 1024} KB of shared memory, cannot train it"
    if not estimates(task, Costs(), limits).keys() - {"graph"}:
        return f"it takes at most {spread.MOST_MODELS:,} models of this size, not {task.stack.models:,}"
    return f"one step on batches of {task.batch} rows would hold the GPU too long for Ctrl-C or a display"


def choose(task: Task, limits: Limits, measured: Costs | None) -> tuple[str, bool]:
    """The form in which the whole fit would end first, and whether that is before `graph` would."""
    costs = measured or Costs()
    steps, compiling = estimates(task, costs, limits), estimate.compile_seconds(task, costs)
    fit = {form: compiling[form] + task.total_steps * step for form, step in steps.items()}

    def beats_graph(form: str) -> bool:
        margin = _UNMEASURED_MARGIN if form == "spread" and not measured else 1
        return margin * steps[form] <= steps["graph"] and fit[form] <= fit["graph"]

    form = min(_usable_forms(task, limits), key=lambda form: (not beats_graph(form), fit[form]))
    return form, beats_graph(form)


def pays(task: Task) -> bool:
    return choose(task, current_limits(), measured_costs())[1]


def steps_per_launch(task: Task, form: str, limits: Limits) -> int:
    steps = _LAUNCH_SECONDS / estimates(task, Costs(), limits)[form]
    return max(1, int(min(steps, _MOST_STEPS_PER_LAUNCH)))
