"""What each engine takes. `auto`, the error messages and the tests all read this table."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpunn.backend.device import Device
from gpunn.backend.ops import Task
from gpunn.engines.base import Engine


@dataclass(frozen=True)
class Entry:
    classes: dict[str, str]  # by kind of device; imported on first use
    refusal: Callable[[Task], str | None] = lambda task: None  # why it cannot run a task
    pays: Callable[[Task], bool] = lambda task: True  # a rule on shapes, never a timing, so results repeat


# In the order that `auto` prefers them.
ENGINES = {
    "graph": Entry({"cuda": "graph.Graph"}),
    "eager": Entry({"cpu": "eager_cpu.EagerCpu", "cuda": "eager_gpu.EagerGpu"}),
}


def engine_class(name: str, device: Device) -> Any:
    module, _, attribute = ENGINES[name].classes[device.kind].rpartition(".")
    return getattr(importlib.import_module(f"gpunn.engines.{module}"), attribute)


def refusal(name: str, device: Device, task: Task) -> str | None:
    if device.kind not in ENGINES[name].classes:
        return f"it needs device={next(iter(ENGINES[name].classes))!r}, and this fit runs on {device.kind!r}"
    return ENGINES[name].refusal(task)


def build_engine(wanted: str, device: Device, task: Task) -> tuple[str, Engine]:
    if wanted != "auto":
        if reason := refusal(wanted, device, task):
            raise ValueError(f"engine={wanted!r} cannot run this model: {reason}. Use engine='auto'.")
        return wanted, engine_class(wanted, device)(task)
    name = next(n for n, entry in ENGINES.items() if not refusal(n, device, task) and entry.pays(task))
    if name != "eager":
        try:
            return name, engine_class(name, device)(task)
        except MemoryError:
            raise
        except Exception as error:
            message = f"engine={name!r} could not start ({error}), so this fit uses the slower 'eager'."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    return "eager", engine_class("eager", device)(task)
