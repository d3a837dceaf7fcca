"""The fused kernels on the device: compiled, and given their arguments."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any

import cupy
import numpy as np

from gpunn.engines.cuda.feed import DeviceFeed
from gpunn.engines.cuda.fused.spec import CONSTANTS, PrintedKernel
from gpunn.engines.cuda.fused.tiling import THREADS
from gpunn.engines.cuda.update import settings_on_device
from gpunn.engines.task import Task
from gpunn.program.layers import dropout
from gpunn.program.parameters import Array


@lru_cache(maxsize=128)
def _module(source: str, name: str) -> Any:
    return cupy.RawModule(code=source, options=("--std=c++17",), name_expressions=[name])


def compiled(kernel: PrintedKernel) -> Any:
    function = _module(kernel.source, kernel.name).get_function(kernel.name)
    function.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return function


def compilers(kernels: Iterable[PrintedKernel]) -> dict[Hashable, Callable[[], object]]:
    """For `compile_all`."""
    return {hash(kernel): partial(compiled, kernel) for kernel in kernels}


def launcher(kernel: PrintedKernel, grid: tuple[int, ...]) -> Callable[[tuple[Any, ...]], None]:
    return partial(compiled(kernel), grid, (THREADS,), shared_mem=kernel.shared_bytes)


class Struct:
    """A kernel's argument whose fields are all 8 bytes: device arrays, None for null, and whole numbers."""

    def __init__(self, *fields: Any) -> None:
        self._fields = fields  # keeps the arrays alive
        words = [field.data.ptr if isinstance(field, cupy.ndarray) else field or 0 for field in fields]
        self.value = np.array(words, np.int64).view([("words", np.int64, len(words))])


def _data(values: Array, scaling: Array) -> list[Any]:
    strides = (*values.strides, 0)[:2]
    table = None if scaling is None else cupy.asarray(scaling, np.float64, order="C")
    return [values, *(stride // values.itemsize for stride in strides), table]


def stack_argument(task: Task, feed: DeviceFeed, gradient: Array, totals: Array) -> Struct:
    """The `Stack` of kernels/fused_block.cuh."""
    stack = task.stack
    thresholds = gains = None
    if stack.dropout is not None and stack.dropout.any():
        thresholds = cupy.asarray(dropout.thresholds(stack.dropout.T), order="C")
        gains = cupy.asarray(1 / (1 - stack.dropout.T), stack.dtype, order="C")
    outputs = stack.architecture.sizes[-1]
    constants = np.zeros((stack.models, len(CONSTANTS), stack.layout.padded(outputs)), stack.dtype)
    for number, name in enumerate(CONSTANTS[: 1 if stack.own_units is None else None]):
        constants[:, number, :outputs] = stack.constant(name)
    return Struct(
        *_data(feed.X[0], stack.input_scaling),
        *_data(feed.targets, stack.target_scaling),
        *[feed.order, feed.weights if feed.weighted else None],
        *[len(feed.order), stack.models, task.batch, stack.first_row],
        *[feed.plan, settings_on_device(stack), thresholds, gains, cupy.asarray(constants)],
        *[stack.layout.size, stack.parameters, stack.moments, gradient, totals, totals.shape[2]],
    )
