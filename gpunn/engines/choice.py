"""What each engine takes. `auto`, the error messages and the tests all read this table."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from gpunn.engines.base import Engine
from gpunn.engines.cuda.fused import rules as fused_rules
from gpunn.engines.device import Device
from gpunn.engines.numba import rules as compiled_rules
from gpunn.engines.task import Task
from gpunn.errors import warn


@dataclass(frozen=True)
class Entry:
    classes: dict[str, str]  # by kind of device; imported on first use
    refusal: Callable[[Task], str | None] = lambda task: None  # why it cannot run a task
    pays: Callable[[Task], bool] = lambda task: True  # a rule on shapes, never a timing, so results repeat


# In the order that `auto` prefers them.
ENGINES = {
    "fused": Entry({"cuda": "cuda.fused.engine.Fused"}, fused_rules.refusal, fused_rules.pays),
    "graph": Entry({"cuda": "cuda.graph.GraphEngine"}),
    "compiled": Entry({"cpu": "numba.engine.Compiled"}, compiled_rules.refusal, compiled_rules.pays),
    "eager": Entry({"cpu": "numpy.eager.EagerCpu", "cuda": "cuda.eager.EagerGpu"}),
}


def engine_class(name: str, device: Device) -> Any:
    module, _, attribute = ENGINES[name].classes[device.kind].rpartition(".")
    return getattr(importlib.import_module(f"gpunn.engines.{module}"), attribute)


def refusal(name: str, device: Device, task: Task) -> str | None:
    if device.kind not in ENGINES[name].classes:
        return f"it needs device={next(iter(ENGINES[name].classes))!r}, and this fit runs on {device.kind!r}"
    return ENGINES[name].refusal(task)


_watchers: ContextVar[tuple[Callable[[str, Task], object], ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def watching(watcher: Callable[[str, Task], object]) -> Iterator[None]:
    """Within this, `watcher` is told of each engine that a fit asks for, and for which task."""
    token = _watchers.set((*_watchers.get(), watcher))
    try:
        yield
    finally:
        _watchers.reset(token)


_compiles: ContextVar[bool | None] = ContextVar("compiles", default=None)


@contextlib.contextmanager
def compiling(pays: bool) -> Iterator[None]:
    """Within this, whether `compiled` pays is settled, by a caller who knows more than any one task."""
    token = _compiles.set(pays)
    try:
        yield
    finally:
        _compiles.reset(token)


def _pays(name: str, task: Task) -> bool:
    settled = _compiles.get() if name == "compiled" else None
    return ENGINES[name].pays(task) if settled is None else settled


def build_engine(wanted: str, device: Device, task: Task) -> tuple[str, Engine]:
    for watcher in _watchers.get():
        watcher(wanted, task)
    if wanted != "auto":
        if reason := refusal(wanted, device, task):
            raise ValueError(f"engine={wanted!r} cannot run this model: {reason}. Use engine='auto'.")
        return wanted, engine_class(wanted, device)(task)
    *faster, last = (n for n in ENGINES if not refusal(n, device, task) and _pays(n, task))
    for name, slower in zip(faster, [*faster[1:], last]):
        try:
            return name, engine_class(name, device)(task)
        except MemoryError:
            raise
        except Exception as error:
            message = f"engine={name!r} could not start ({error}), so this fit uses the slower {slower!r}."
            warn(message, RuntimeWarning)
    return last, engine_class(last, device)(task)
