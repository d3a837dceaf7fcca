"""NVIDIA's libraries, in the major version of CUDA that CuPy was built for.

Left alone, CuPy takes whichever NVRTC and cuBLAS are loaded already, and otherwise the newest that are
installed. Beside a PyTorch built for the other major version, that is the wrong pair.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
from functools import cache
from pathlib import Path


def cuda_major() -> int:
    """The version of CUDA that CuPy was built for, as 12 or 13. Initialises nothing."""
    import cupy

    return int(cupy.cuda.driver.get_build_version()) // 1000


def _in_wheels(pattern: str) -> list[Path]:
    return [path for folder in sys.path for path in sorted(Path(folder, "nvidia").glob(f"*/lib/{pattern}"))]


def _prefer_wheel(name: str, *helpers: str) -> None:
    """Load pip's copy of a library by its path. From then on, whoever asks for it by name gets that copy."""
    if sys.platform != "linux":
        return
    with contextlib.suppress(OSError):
        ctypes.CDLL(name, os.RTLD_NOLOAD)
        return
    for path in _in_wheels(name)[:1]:
        for pattern in helpers:
            for helper in path.parent.glob(pattern):
                ctypes.CDLL(str(helper))
        ctypes.CDLL(str(path))


def choose_nvrtc() -> None:
    """Settle which NVRTC CuPy uses, before any kernel is compiled. Initialises nothing."""
    major = cuda_major()
    name = f"libnvrtc.so.{major}"
    if _in_wheels(name):
        _prefer_wheel(name, f"libnvrtc-builtins.so.{major}.*")  # which some wheels cannot find by themselves
        nvrtc_major()  # CuPy keeps the library that its first call finds


def nvrtc_major() -> int:
    """CuPy's version of CUDA, unless a newer NVRTC was loaded before `choose_nvrtc`."""
    import cupy

    return int(cupy.cuda.nvrtc.getVersion()[0])


@cache
def cublas() -> ctypes.CDLL:
    import cupy

    major = cuda_major()
    name = f"cublas64_{major}.dll" if sys.platform == "win32" else f"libcublas.so.{major}"
    _prefer_wheel(name)
    cupy.cuda.cublas  # noqa: B018  (with no wheel, this finds conda's copy or the system's)
    return ctypes.CDLL(name)


def compute_capabilities() -> list[int]:
    """Those of the machine's GPUs, as 75 for 7.5. The driver's NVML needs no CuPy, and leaves CUDA alone."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2():  # each call returns 0 for success
        return []
    count, gpu, major, minor = ctypes.c_uint(), ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found = []
    for index in range(count.value):
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(gpu)):
            continue
        if not nvml.nvmlDeviceGetCudaComputeCapability(gpu, ctypes.byref(major), ctypes.byref(minor)):
            found.append(10 * major.value + minor.value)
    nvml.nvmlShutdown()
    return found
