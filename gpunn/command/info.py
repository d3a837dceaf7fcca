"""`gpunn info`."""

from __future__ import annotations

import argparse
import importlib
import platform

import gpunn
from gpunn.engines import backend, libraries
from gpunn.engines.cuda import tuning
from gpunn.engines.device import Gpu
from gpunn.engines.memory import host_memory
from gpunn.engines.threads import blas_libraries, thread_count

_MODULES = {"numpy": "numpy", "scipy": "scipy", "scikit-learn": "sklearn", "numba": "numba", "cupy": "cupy"}


def _versions() -> list[str]:
    """Of the copies that import. What pip has on record may be another copy, or a leftover."""
    versions = [f"gpunn {gpunn.__version__}", f"Python {platform.python_version()}"]
    for name, module in _MODULES.items():
        try:
            versions.append(f"{name} {importlib.import_module(module).__version__}")
        except Exception as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == module):
                versions.append(f"{name} does not import ({' '.join(str(error).split())[:200]})")
    if driver := backend.driver_version():
        versions.append(f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}")
    return versions


def _describe_gpu(gpu: Gpu) -> dict[str, str]:
    with gpu.active():
        memory = gpu.xp.cuda.runtime.memGetInfo()[1] / 2**30
        cuda = f"CuPy for CUDA {libraries.cuda_major()}, NVRTC {libraries.nvrtc_major()}"
        stored = tuning.is_tuned()
        return {
            "device": f"{tuning.gpu_name()}, sm_{gpu.compute_capability()}, {memory:.0f} GiB, {cuda}",
            "tuned": f"yes, in {tuning.path()}" if stored else "no: `gpunn tune` measures this GPU for auto",
        }


def _describe_cpu() -> str:
    blas = ", ".join(f"{lib.internal_api} {lib.version}" for lib in blas_libraries())
    size = f"{thread_count()} threads, {host_memory() / 2**30:.0f} GiB"
    return f"CPU ({platform.machine()}), {size}, {blas or 'built-in BLAS'}"


def run(options: argparse.Namespace) -> None:
    """Print the back end, the device and the versions, and what to do if no GPU is used."""
    try:
        lines = {"reason": gpunn.get_backend().reason, **_describe_gpu(backend.working_gpu())}
    except backend.NoGpuError as error:
        lines = {"reason": error.reason, "device": _describe_cpu(), "for a GPU": error.cure}
    except gpunn.DeviceMemoryError as error:
        lines = {"reason": gpunn.get_backend().reason, "device": _describe_cpu(), "for a GPU": str(error)}
    lines = {"back end": gpunn.get_backend().name, **lines, "versions": ", ".join(_versions())}
    for label, text in lines.items():
        print(f"{label:<10}{text}")
