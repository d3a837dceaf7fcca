"""What differs between the CPU and a GPU, outside the ops themselves."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.engines.memory import host_memory
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.numpy.ops import NumpyOps
from gpunn.errors import DeviceMemoryError, warn
from gpunn.program.parameters import Array, Layout, Parameter
from gpunn.program.stack import Stack

PRECISIONS = ("float32", "float64", "tf32", "bfloat16")
_CAPABILITY = 75, 76  # cudaDevAttrComputeCapabilityMajor and Minor, which CuPy does not name


def weight_type(precision: str) -> np.dtype[Any]:
    return np.dtype(np.float64 if precision == "float64" else np.float32)


def _has_bfloat16() -> bool:
    """CuPy's own conditions for that type."""
    return np.lib.NumpyVersion(np.__version__) >= "2.1.2" and bool(importlib.util.find_spec("ml_dtypes"))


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

    @property
    def name(self) -> str:
        """As `device=` takes it."""
        return "cpu"

    def active(self) -> contextlib.AbstractContextManager[None]:
        """Everything below is used inside this."""
        return contextlib.nullcontext()

    def precision(self, wanted: str) -> str:
        return weight_type(wanted).name

    def layout(self, parameters: tuple[Parameter, ...], precision: str) -> Layout:
        return Layout(parameters)  # unpadded, as np.dot copies anything that is not contiguous

    def put(self, array: Array) -> Array:
        """A copy on this device of a host array."""
        result = aligned_zeros(array.shape, array.dtype)
        result[...] = array
        return result

    def reach(self, data: Any) -> Any:
        """The user's data where this device can read it, copied only if it must be."""
        return to_host(data)

    def free_bytes(self) -> int:
        return host_memory() // 2

    def ops(self, stack: Stack, batch: int, sparse: bool = False) -> Any:
        return NumpyOps(stack, batch, sparse)


@dataclass(frozen=True)
class Gpu(Device):
    index: int
    kind = "cuda"

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def xp(self) -> Any:
        return sys.modules["cupy"]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        device = self.xp.cuda.Device(self.index)
        # Going back to a GPU opens a context on it, which takes memory there, and fails if it is full.
        # So a thread that has used no GPU yet stays on this one.
        if not self.xp.cuda.driver.ctxGetCurrent():
            device.use()
        with device, explaining_memory_errors():
            yield

    def compute_capability(self) -> int:
        """75 for 7.5. CuPy's property of that name would open contexts."""
        major, minor = (self.xp.cuda.runtime.deviceGetAttribute(number, self.index) for number in _CAPABILITY)
        return int(10 * major + minor)

    def precision(self, wanted: str) -> str:
        if self.compute_capability() < 80:  # no tensor formats
            return weight_type(wanted).name
        if wanted == "bfloat16" and not _has_bfloat16():
            warn(
                "precision='bfloat16' needs ml_dtypes and NumPy 2.1.2 or later, so this fit uses float32. "
                'Run `pip install ml_dtypes "numpy>=2.1.2"`.',
                RuntimeWarning,
            )
            return "float32"
        return wanted

    def layout(self, parameters: tuple[Parameter, ...], precision: str) -> Layout:
        return Layout(
            parameters, 8 if precision == "bfloat16" else 4
        )  # 16 bytes or more, for the tensor cores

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
        from gpunn.engines.cuda.ops import CupyOps, products_if_available

        return CupyOps(stack, batch, products_if_available(stack))


CPU = Device()
