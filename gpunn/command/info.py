"""`gpunn info`."""

from __future__ import annotations

import argparse
import platform
import warnings
from importlib import metadata

import gpunn
from gpunn.engines import backend as choice
from gpunn.engines.threads import blas_libraries, thread_count

_PACKAGES = ("numpy", "scipy", "scikit-learn", "numba", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def run(options: argparse.Namespace) -> None:
    """Print the back end, the device and the versions, and what to do if no GPU is used."""
    with warnings.catch_warnings(action="ignore"):  # it would say what is printed below
        device = choice.choose_device("auto")
    backend = gpunn.get_backend()
    print(f"back end  {backend.name}\nreason    {backend.reason}")
    if device.kind == "cuda":
        runtime = device.xp.cuda.runtime
        gpu = runtime.getDeviceProperties(runtime.getDevice())
        memory = gpu["totalGlobalMem"] / 2**30
        print(f"device    {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {memory:.0f} GiB")
    else:
        blas = ", ".join(f"{lib.internal_api} {lib.version}" for lib in blas_libraries().lib_controllers)
        print(f"device    CPU ({platform.machine()}), {thread_count()} threads, {blas or 'built-in BLAS'}")
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = [f"gpunn {gpunn.__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    if driver := choice.driver_version():
        versions.append(f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}")
    print(f"versions  {', '.join(versions)}")
    if device.kind != "cuda":
        print(f"for a GPU {choice.cure()}")
