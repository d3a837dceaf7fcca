"""Which back end this process has, and which device a model runs on."""

from __future__ import annotations

import ctypes
import os
import re
import sys
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpunn import checks
from gpunn.data.arrays import device_index, on_host
from gpunn.engines.device import CPU, Device, Gpu
from gpunn.errors import warn

_FORKED = (
    "This process was forked from one that had already used CUDA, and CUDA cannot run in it. Start workers "
    "with multiprocessing's 'spawn' method or joblib's default back end, or pass device='cpu'."
)


@dataclass(frozen=True)
class Backend:
    """`name` is "cupy" or "numpy", and `reason` says why."""

    name: str
    reason: str


def driver_version() -> int:
    """The CUDA version that the NVIDIA driver supports, as 13000 for 13.0, or 0. Initialises nothing."""
    try:  # CuPy's driverGetVersion calls cuInit, after which a forked child has no GPU
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _install_advice() -> str:
    extra = "cuda12" if 0 < driver_version() < 13000 else "cuda13"
    return f'run `pip install ".[{extra}]"` in gpunn\'s source folder'


def cure() -> str:
    """What would give this process a GPU."""
    if os.environ.get("GPUNN_BACKEND") == "numpy":
        return "Unset GPUNN_BACKEND."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "Unset CUDA_VISIBLE_DEVICES, which hides every GPU."
    if driver_version() < 12000:
        return f"On a machine with an NVIDIA GPU, install driver 580 or later, then {_install_advice()}."
    return f"Check that `nvidia-smi` lists a GPU, uninstall any other CuPy package, then {_install_advice()}."


def _choose() -> Backend:
    wanted = os.environ.get("GPUNN_BACKEND")
    if wanted and checks.one_of("GPUNN_BACKEND", wanted, ("numpy", "cupy")) == "numpy":
        return Backend("numpy", "GPUNN_BACKEND=numpy is set")
    try:
        import cupy  # noqa: F401
    except Exception as error:  # a broken install raises more than ImportError
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        reason = "CuPy is not installed" if missing else f"CuPy does not import ({error})"
        if wanted:
            raise ImportError(f"GPUNN_BACKEND=cupy is set, but {reason}. {cure()}") from error
        return Backend("numpy", reason)
    if wanted:
        return Backend("cupy", "GPUNN_BACKEND=cupy is set")
    if not driver_version():
        return Backend("numpy", "no NVIDIA driver was found")
    return Backend("cupy", "CuPy and an NVIDIA driver are present")


_backend = _choose()
_proof = threading.Lock()  # concurrent first compiles crash NVRTC
_cuda_process: int | None = None
_warned = False


def get_backend() -> Backend:
    """The back end in use: its `name` is "cupy" or "numpy", and its `reason` says why."""
    return _backend


def check_device(device: object) -> None:
    if not isinstance(device, str) or not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ValueError(f"device={device!r} is unknown. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")


@cache
def _failure() -> str | None:
    """Why the GPU does not work, found by running a kernel and a product on it."""
    import cupy

    try:
        cupy.cuda.nvrtc.getVersion()
        double = cupy.ElementwiseKernel("float32 x", "float32 y", "y = 2 * x", "gpunn_proof")
        twos = double(cupy.ones((2, 2), "float32"))
        answer = (twos @ twos).get()
    except Exception as error:
        if getattr(error, "status", None) == 3:  # cudaErrorInitializationError: the parent used CUDA itself
            return _FORKED
        return f"{type(error).__name__}: {str(error).strip()}"
    return None if (answer == 8).all() else f"a test product gave {answer.tolist()}"


def _gpu_problem() -> str | None:
    global _backend, _cuda_process
    if _backend.name == "cupy":
        if _cuda_process not in (None, os.getpid()):
            raise RuntimeError(_FORKED)
        _cuda_process = os.getpid()
        with _proof:
            failure = _failure()
        if failure is None:
            return None
        if failure is _FORKED:
            raise RuntimeError(_FORKED)
        _backend = Backend("numpy", f"the GPU failed its first use ({failure})")
    return f"gpunn cannot use a GPU: {_backend.reason}. {cure()}"


def _warn_once(problem: str) -> None:
    global _warned
    asked_for = os.environ.get("GPUNN_BACKEND")
    if not _warned and asked_for != "numpy" and (asked_for or driver_version()):
        _warned = True
        warn(f"{problem} Running on the CPU.", RuntimeWarning)


def choose_device(device: str, X: Any = None, local_rank: int = 0) -> Device:
    """With no number given: the device that holds X, else the current one, moved on by `local_rank`."""
    check_device(device)
    if device == "cpu":
        return CPU
    if problem := _gpu_problem():
        if device != "auto":
            raise RuntimeError(problem)
        _warn_once(problem)
        return CPU
    runtime = sys.modules["cupy"].cuda.runtime
    count = runtime.getDeviceCount()
    if ":" in device:
        index = int(device.partition(":")[2])
        if index >= count:
            raise ValueError(f"device={device!r} does not exist. Use 'cuda:0' to 'cuda:{count - 1}'.")
    elif X is not None and not on_host(X):
        index = device_index(X)
    else:
        index = runtime.getDevice() or local_rank % count
    return Gpu(index)
