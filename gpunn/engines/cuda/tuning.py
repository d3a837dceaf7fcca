"""The sizes at which `auto` changes device or engine. `gpunn tune` measures them for the user's machine."""

from __future__ import annotations

import json
import math
import re
from dataclasses import asdict, dataclass, fields
from functools import cache as remembered
from pathlib import Path

from gpunn import cache

# Below these values of `max_time`, starting CUDA, or compiling `fused`, would take much of the fit's time.
_SECONDS_FOR_GPU = 5
SECONDS_FOR_FUSED = 10

_FILE = "thresholds-1.json"  # raise the number when a change to the kernels moves the thresholds


@dataclass(frozen=True)
class Thresholds:
    """The defaults are estimates, which no card has checked. Flops are those of `engines.base.step_flops`."""

    gpu_flops: float = 1e11  # in a whole fit: a smaller one ends on the CPU before a GPU has started
    gpu_step_flops: float = 1e6  # in a step of the whole stack: the CPU takes a smaller step faster
    fused_steps: float = 2e4  # in a whole fit: fewer do not win back the time that compiling takes
    block_flops: float = 1e6  # in one model's step: up to here, one block is faster than the spread form
    block_models: float = 32  # and so it is for a stack of at least this many models
    spread_flops: float = 1e9  # in a step of the whole stack: up to here, the spread form beats `graph`


_ESTIMATES = Thresholds()


def gpu_name() -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())


@remembered
def _key(index: int) -> str:
    """A part of a GPU has the whole one's name, but fewer multiprocessors."""
    import cupy

    multiprocessors = cupy.cuda.Device(index).attributes["MultiProcessorCount"]
    return "-".join([*re.findall(r"\w+", gpu_name()), str(multiprocessors)])


def _current_key() -> str:
    import cupy

    return _key(cupy.cuda.Device().id)


def path() -> Path:
    return cache.folder() / _FILE


@remembered
def _stored() -> dict[str, Thresholds]:
    """By model of GPU, read once in a process. A damaged file counts as none."""
    try:
        found = {gpu: Thresholds(**own) for gpu, own in json.loads(cache.read(_FILE) or b"{}").items()}
        values = [getattr(one, field.name) for one in found.values() for field in fields(one)]
        return found if all(0 <= value < math.inf for value in values) else {}
    except (ValueError, TypeError, AttributeError):
        return {}


def store(thresholds: Thresholds) -> bool:
    """For the current GPU. Returns whether they could be written."""
    every = _stored() | {_current_key(): thresholds}
    _stored.cache_clear()
    return cache.write(_FILE, json.dumps({gpu: asdict(own) for gpu, own in every.items()}, indent=1).encode())


def is_tuned() -> bool:
    return _current_key() in _stored()


def thresholds() -> Thresholds:
    """Those of the current GPU."""
    return _stored().get(_current_key(), _ESTIMATES)


def is_worth_a_gpu(flops: float, step_flops: float = math.inf, max_time: float = math.inf) -> bool:
    """Asking for a GPU's name would start CUDA, so the work must be worth each GPU that was tuned here."""
    return max_time >= _SECONDS_FOR_GPU and all(
        flops >= limits.gpu_flops and step_flops >= limits.gpu_step_flops
        for limits in _stored().values() or [_ESTIMATES]
    )
