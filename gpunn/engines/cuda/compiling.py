"""Compiling kernels side by side. NVRTC releases the GIL, so threads are enough."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor

import cupy

from gpunn.engines.threads import core_count

_locks: defaultdict[Hashable, threading.Lock] = defaultdict(threading.Lock)
_compiled: set[Hashable] = set()


def compile_all(compilers: Mapping[Hashable, Callable[[], object]]) -> None:
    """Call each function whose key this process has not compiled yet. Any that another thread has begun
    is waited for, so stacks that start together compile the kernels they share only once."""
    device, stream = cupy.cuda.Device(), cupy.cuda.get_current_stream()

    def compile_one(key: Hashable) -> None:
        device.use()
        with _locks[device.id, key], stream:
            if (device.id, key) not in _compiled:
                compilers[key]()
                _compiled.add((device.id, key))

    if new := [key for key in compilers if (device.id, key) not in _compiled]:
        with ThreadPoolExecutor(core_count(), "gpunn") as pool:
            list(pool.map(compile_one, new))
