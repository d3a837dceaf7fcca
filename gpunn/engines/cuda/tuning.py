"""The costs that `gpunn tune` measured on a model of GPU, kept in the user's cache for `auto` to read."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from functools import cache as remembered
from pathlib import Path

import gpunn
from gpunn import cache


def gpu_name() -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())


def _file_name() -> str:
    """Another version of gpunn has other kernels, and a part of a GPU has fewer multiprocessors."""
    import cupy

    multiprocessors = cupy.cuda.Device().attributes["MultiProcessorCount"]
    name = "-".join(re.findall(r"\w+", gpu_name()))
    return f"tuning/{gpunn.__version__}/{name}-{multiprocessors}.json"


def path() -> Path:
    return cache.folder() / _file_name()


def store_costs(costs: Mapping[str, float]) -> bool:
    """Whether they could be written."""
    _stored.cache_clear()
    return cache.write(_file_name(), json.dumps(costs, indent=1).encode())


@remembered
def _stored(index: int) -> dict[str, float] | None:
    try:
        costs = json.loads(cache.read(_file_name()) or b"null")
    except ValueError:
        return None
    if not isinstance(costs, dict) or not costs:
        return None
    return costs if all(isinstance(cost, float) and 0 < cost < math.inf for cost in costs.values()) else None


def stored_costs() -> dict[str, float] | None:
    """Those of the current GPU, read once in a process. None if there are none, or the file is damaged."""
    import cupy

    return _stored(cupy.cuda.Device().id)
