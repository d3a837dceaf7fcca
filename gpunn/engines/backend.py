"""Which back end this process has, and which device a model runs on."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import threading
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from typing import Any

from gpunn import checks
from gpunn.data.arrays import device_index, on_host
from gpunn.engines import first_use, libraries
from gpunn.engines.device import CPU, Device, Gpu
from gpunn.errors import DeviceMemoryError, warn

_OLDEST_CUPY = 14
_CUPY_PACKAGES = ("cupy", "cupy-cuda11x", "cupy-cuda12x", "cupy-cuda13x")
_DEVICE = re.compile(r"auto|cpu|cuda(:\d+)?")
_FORKED = (
    "This process was forked from one that had already used CUDA, and CUDA cannot run in it. Start workers "
    "with multiprocessing's 'spawn' method or joblib's default back end, or pass device='cpu'."
)


@dataclass(frozen=True)
class Backend:
    """`name` is "cupy" or "numpy", and `reason` says why."""

    name: str
    reason: str


class NoGpuError(RuntimeError):
    """Why gpunn cannot use a GPU, and what would let it."""

    def __init__(self, reason: str, cure: str) -> None:
        super().__init__(reason, cure)
        self.reason, self.cure = reason, cure

    def __str__(self) -> str:
        return f"gpunn cannot use a GPU: {self.reason}. {self.cure}"


def driver_version() -> int:
    """The CUDA version that the NVIDIA driver supports, as 13000 for 13.0, or 0. Initialises nothing."""
    try:  # CuPy's driverGetVersion calls cuInit, after which a forked child has no GPU
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _right_major(capability: int | None) -> int:
    """The newest CUDA that the driver and the GPU both take."""
    capability = capability or min(libraries.compute_capabilities(), default=first_use.OLDEST_FOR_CUDA_13)
    return 12 if 0 < driver_version() < 13000 or capability < first_use.OLDEST_FOR_CUDA_13 else 13


def _install_advice(major: int) -> str:
    """Two CuPy packages overwrite each other's files, so any that is there has to go first."""
    command = f'pip install ".[cuda{major}]"'
    if packages := [name for name in _CUPY_PACKAGES if any(metadata.distributions(name=name))]:
        command = f"pip uninstall -y {' '.join(packages)} && {command}"
    return f"run `{command}` in gpunn's source folder"


def _cure(capability: int | None = None, nvrtc: int | None = None) -> str:
    """What would give this process a GPU, given the GPU's compute capability and NVRTC's version if known."""
    if os.environ.get("GPUNN_BACKEND") == "numpy":
        return "Unset GPUNN_BACKEND."
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "Unset CUDA_VISIBLE_DEVICES, which hides every GPU."
    major = _right_major(capability)
    if driver_version() < 12000:
        return f"On a machine with an NVIDIA GPU, install driver 580 or later, then {_install_advice(major)}."
    if nvrtc and nvrtc != major == libraries.cuda_major():
        return (
            f"CuPy is built for CUDA {major}, but CUDA {nvrtc}'s NVRTC was loaded first, as importing a "
            f"PyTorch built for CUDA {nvrtc} does. Import gpunn before PyTorch and before using CuPy, or run "
            f"`pip uninstall -y torch` and install a PyTorch built for CUDA {major}."
        )
    if capability:
        return f"This driver and GPU take CUDA {major}, so {_install_advice(major)}."
    return f"Check that `nvidia-smi` lists a GPU, then {_install_advice(major)}."


def _cupy_problem() -> str | None:
    try:
        import cupy
    except Exception as error:  # a broken install raises more than ImportError
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return "CuPy is not installed" if missing else f"CuPy does not import ({error})"
    version = getattr(cupy, "__version__", None)
    if version is None:
        return "CuPy is only partly installed"
    if int(version.partition(".")[0]) < _OLDEST_CUPY:
        return f"CuPy {version} is installed, and gpunn needs {_OLDEST_CUPY} or later"
    return None


def _choose() -> Backend:
    wanted = os.environ.get("GPUNN_BACKEND")
    if wanted and checks.one_of("GPUNN_BACKEND", wanted, ("numpy", "cupy")) == "numpy":
        return Backend("numpy", "GPUNN_BACKEND=numpy is set")
    if reason := _cupy_problem():
        if wanted:
            raise ImportError(f"GPUNN_BACKEND=cupy is set, but {reason}. {_cure()}")
        return Backend("numpy", reason)
    if not wanted and not driver_version():
        return Backend("numpy", "no NVIDIA driver was found")
    with contextlib.suppress(Exception):  # the first use of the GPU reports a broken NVRTC
        libraries.choose_nvrtc()
    return Backend("cupy", "GPUNN_BACKEND=cupy is set" if wanted else "CuPy and an NVIDIA driver are present")


_backend = _choose()
_lock = threading.Lock()  # concurrent first compiles crash NVRTC
_cuda_process: int | None = None
_checked: dict[int, NoGpuError | None] = {}  # by GPU: why it does not work, if it does not
_warned = False


def get_backend() -> Backend:
    """The back end in use: its `name` is "cupy" or "numpy", and its `reason` says why."""
    return _backend


def check_device(device: object) -> None:
    if not isinstance(device, str) or not _DEVICE.fullmatch(device):
        raise ValueError(f"device={device!r} is unknown. Use 'auto', 'cpu', 'cuda' or 'cuda:N'.")


def _failure(error: Exception, cure: str) -> NoGpuError:
    return NoGpuError(f"the GPU failed its first use ({type(error).__name__}: {str(error).strip()})", cure)


def _count_gpus() -> int:
    global _backend, _cuda_process
    if _backend.name != "cupy":
        failure = next(filter(None, _checked.values()), None)
        raise NoGpuError(_backend.reason, failure.cure if failure else _cure())
    if _cuda_process not in (None, os.getpid()):
        raise RuntimeError(_FORKED)
    _cuda_process = os.getpid()
    try:
        return int(sys.modules["cupy"].cuda.runtime.getDeviceCount())
    except Exception as error:
        if first_use.is_forked(error):
            raise RuntimeError(_FORKED) from None
        failure = _failure(error, _cure())
    _backend = Backend("numpy", failure.reason)
    raise failure


def _check(gpu: Gpu) -> NoGpuError | None:
    """What is wrong with it for good. What may pass, such as a lack of memory, is raised instead."""
    try:
        first_use.check(gpu)
    except Exception as error:
        cure = "End what else is using it (`nvidia-smi` lists that), or name another with device='cuda:N'."
        if first_use.is_out_of_memory(error):
            raise DeviceMemoryError(f"GPU {gpu.index} has no free memory. {cure}") from None
        if first_use.is_busy(error):
            raise NoGpuError(f"another process holds GPU {gpu.index}", cure) from None
        nvrtc = None
        with contextlib.suppress(Exception):  # a missing NVRTC may be the failure itself
            nvrtc = libraries.nvrtc_major()
        return _failure(error, _cure(gpu.compute_capability(), nvrtc))
    return None


def working_gpu(device: str = "cuda", X: Any = None, local_rank: int = 0) -> Gpu:
    """With no number given: the GPU that holds X, else the current one, moved on by `local_rank`."""
    global _backend
    count = _count_gpus()
    if ":" in device:
        index = int(device.partition(":")[2])
        if index >= count:
            raise ValueError(f"device={device!r} does not exist. Use 'cuda:0' to 'cuda:{count - 1}'.")
    elif X is not None and not on_host(X):
        index = device_index(X)
    else:
        index = sys.modules["cupy"].cuda.runtime.getDevice() or local_rank % count
    gpu = Gpu(index)
    with _lock:
        if index not in _checked:
            _checked[index] = _check(gpu)
        if failure := _checked[index]:
            if len(_checked) == count and all(_checked.values()):
                _backend = Backend("numpy", failure.reason)
            raise NoGpuError(*failure.args)
    return gpu


def choose_device(device: str, X: Any = None, local_rank: int = 0, is_small: bool = False) -> Device:
    """The device that was named. "auto" takes a GPU if one works, except for small work on host data."""
    global _warned
    check_device(device)
    if device == "cpu" or (device == "auto" and is_small and (X is None or on_host(X))):
        return CPU
    if device != "auto":
        return working_gpu(device, X, local_rank)
    if _backend.name != "cupy" and (_warned or not _expects_gpu()):
        return CPU
    try:
        return working_gpu(device, X, local_rank)
    except DeviceMemoryError as error:
        warn(f"{error} Running on the CPU this time.", RuntimeWarning)
    except NoGpuError as error:
        if not _warned:
            _warned = True
            warn(f"{error} Running on the CPU.", RuntimeWarning)
    return CPU


@cache
def _expects_gpu() -> bool:
    asked_for = os.environ.get("GPUNN_BACKEND")
    return asked_for != "numpy" and bool(asked_for or driver_version())
