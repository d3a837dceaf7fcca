"""What differs between the CPU and a GPU, outside the ops themselves."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.numpy.ops import NumpyOps
from gpunn.engines.ops import Stack
from gpunn.errors import DeviceMemoryError
from gpunn.layers.architecture import Array, Layout

PRECISIONS = ("float32", "float64", "tf32", "bfloat16")


def weight_type(precision: str) -> np.dtype[Any]:
    return np.dtype(np.float64 if precision == "float64" else np.float32)


@contextlib.contextmanager
def explaining_memory_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        if not type(error).__module__.startswith("cupy"):
            raise
        raise DeviceMemoryError(
            f"The GPU ran out of memory ({error}) Lower batch_size or the layers' widths, pass the data "
            "as a host array so that it can stream, or use device='cpu'."
        ) from None


class Device:
    """The CPU, and the base of `Gpu`."""

    kind = "cpu"
    xp: Any = np

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Everything below is used inside this."""
        return contextlib.nullcontext()

    def precision(self, wanted: str) -> str:
        return weight_type(wanted).name

    def layout(self, sizes: tuple[int, ...], precision: str) -> Layout:
        return Layout(sizes)  # unpadded, as np.dot copies anything that is not contiguous

    def put(self, array: Array) -> Array:
        """A copy on this device of a host array."""
        result = aligned_zeros(array.shape, array.dtype)
        result[...] = array
        return result

    def reach(self, data: Any) -> Any:
        """The user's data where this device can read it, copied only if it must be."""
        return to_host(data)

    def free_bytes(self) -> int:
        if sys.platform == "win32":
            return 4 << 30
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") // 2

    def ops(self, stack: Stack, batch: int, sparse: bool = False) -> Any:
        return NumpyOps(stack, batch, sparse)


@dataclass(frozen=True)
class Gpu(Device):
    index: int
    kind = "cuda"

    @property
    def xp(self) -> Any:
        return sys.modules["cupy"]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self.xp.cuda.Device(self.index), explaining_memory_errors():
            yield

    def precision(self, wanted: str) -> str:
        has_tensor_formats = int(self.xp.cuda.Device(self.index).compute_capability) >= 80
        return wanted if has_tensor_formats else weight_type(wanted).name

    def layout(self, sizes: tuple[int, ...], precision: str) -> Layout:
        return Layout(sizes, 8 if precision == "bfloat16" else 4)  # 16 bytes or more, for the tensor cores

    def put(self, array: Array) -> Array:
        return self.reach(array)

    def reach(self, data: Any) -> Any:
        from gpunn.engines.cuda.feed import upload

        return upload(data)

    def free_bytes(self) -> int:
        pool = self.xp.get_default_memory_pool()
        free = self.xp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    def ops(self, stack: Stack, batch: int, sparse: bool = False) -> Any:
        from gpunn.engines.cuda.ops import CupyOps, products_if_needed

        return CupyOps(stack, batch, products_if_needed(stack))


CPU = Device()
