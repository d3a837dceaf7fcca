"""The check that a GPU works, made once before gpunn relies on it."""

from __future__ import annotations

from gpunn.engines import libraries
from gpunn.engines.device import Gpu

OLDEST_FOR_CUDA_13 = 75  # compute capability

_OUT_OF_MEMORY, _NOT_INITIALISED, _UNAVAILABLE = 2, 3, 46  # the same numbers in the runtime and the driver
_ROOM_FOR_CUBLAS = 256 << 20


def check(gpu: Gpu) -> None:
    """Run a kernel and a product on it, and raise if either fails."""
    import cupy

    capability = gpu.compute_capability()
    if libraries.nvrtc_major() >= 13 and capability < OLDEST_FOR_CUDA_13:
        raise RuntimeError(f"CUDA 13 does not compile for compute capability {capability / 10}")
    from gpunn.engines.cuda.cublas import BlasProducts

    with gpu.active():
        double = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x", "gpunn_proof")
        twos = double(cupy.ones((1, 4, 4), "float32"))
        product = cupy.empty_like(twos)
        try:
            BlasProducts("float32").record(twos, twos, product)()
        except RuntimeError:  # cuBLAS that has no room to start says only that it is not initialised
            if cupy.cuda.runtime.memGetInfo()[0] < _ROOM_FOR_CUBLAS:
                raise MemoryError("there is no room to start cuBLAS") from None
            raise
        answer = product.get()
    if not (answer == 16).all():
        raise RuntimeError(f"a test product gave {answer.tolist()}")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or getattr(error, "status", None) == _OUT_OF_MEMORY


def is_busy(error: Exception) -> bool:
    """Whether another process holds a GPU that serves one process at a time."""
    return getattr(error, "status", None) == _UNAVAILABLE


def is_forked(error: Exception) -> bool:
    """Whether the parent of this process had used CUDA."""
    return getattr(error, "status", None) == _NOT_INITIALISED
