"""Our own binding of the cuBLAS product: CuPy's refuses to run while a stream is being captured."""

from __future__ import annotations

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from functools import cache
from typing import Any

import cupy

from gpunn.engines import libraries
from gpunn.program.parameters import Array

_TYPES = {"float32": 0, "float64": 1, "bfloat16": 14}  # cudaDataType
_COMPUTE = {"float32": 68, "bfloat16": 68, "float64": 70, "tf32": 77}  # cublasComputeType_t
_DEFAULT_ALGORITHM = -1
_NO_NARROW_SUMS = 16  # or the parts of a sum that cuBLAS splits could be added in bfloat16
_SIZES = [c_void_p, c_int, c_int, c_int, c_int, c_int]  # handle, two transpositions, m, n, k
_MATRIX = [c_void_p, c_int, c_int]  # address, type, leading dimension
_STRIDED = [*_MATRIX, c_longlong]  # and the elements from one model to the next
_SIGNATURES: dict[str, list[Any]] = {
    "cublasCreate_v2": [c_void_p],
    "cublasSetMathMode": [c_void_p, c_int],
    "cublasSetStream_v2": [c_void_p, c_void_p],
    "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
    "cublasGemmEx": [*_SIZES, c_void_p, *_MATRIX * 2, c_void_p, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_SIZES, c_void_p, *_STRIDED * 2, c_void_p, *_STRIDED, *[c_int] * 3],
}
# By device. No handle is ever destroyed: that waits for the whole device, which breaks any thread's capture.
_idle_handles: defaultdict[int, list[c_void_p]] = defaultdict(list)


def _check(status: Any, function: Any, arguments: Any) -> Any:
    if status:
        raise RuntimeError(f"{function.__name__} failed with cuBLAS status {status}")


@cache
def library() -> ctypes.CDLL:
    loaded = libraries.cublas()
    for name, signature in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.argtypes, function.errcheck = signature, _check
    return loaded


def _borrow_handle(borrower: object, device: int) -> c_void_p:
    """A handle that nothing else uses until `borrower` is gone."""
    idle = _idle_handles[device]
    try:
        handle = idle.pop()
    except IndexError:
        handle = c_void_p()
        library().cublasCreate_v2(ctypes.byref(handle))
        library().cublasSetMathMode(handle, _NO_NARROW_SUMS)
    weakref.finalize(borrower, idle.append, handle)
    return handle


def _operand(matrix: Array) -> tuple[bool, list[int]]:
    """Whether it is stored transposed, and cuBLAS's description of the storage."""
    per_model, down, across = (stride // matrix.itemsize for stride in matrix.strides)
    stored = [matrix.data.ptr, _TYPES[matrix.dtype.name], max(down, across)]
    return across != 1, stored if len(matrix) == 1 else [*stored, per_model]


class BlasProducts:
    """Products on whichever stream is current. A graph that holds them needs this object kept alive."""

    def __init__(self, precision: str) -> None:
        device = cupy.cuda.Device()
        self._handle = _borrow_handle(self, device.id)
        self._compute = _COMPUTE[precision]
        scalar = ctypes.c_double if precision == "float64" else ctypes.c_float
        self._one, self._zero = ctypes.pointer(scalar(1)), ctypes.pointer(scalar(0))
        # With no workspace of ours, cuBLAS would add allocations to a graph. These are its advised sizes.
        advised = (32 if int(device.compute_capability) >= 90 else 4) << 20
        memory = cupy.get_default_memory_pool().get_limit() or device.mem_info[1]
        self._workspace = cupy.empty(min(advised, memory // 64), cupy.uint8)
        self._stream: int | None = None

    def _bind(self) -> None:
        stream = cupy.cuda.get_current_stream().ptr
        if stream != self._stream:
            library().cublasSetStream_v2(self._handle, stream)  # this discards the workspace
            library().cublasSetWorkspace_v2(self._handle, self._workspace.data.ptr, self._workspace.size)
            self._stream = stream

    def record(self, a: Array, b: Array, out: Array) -> Callable[[], None]:
        """out = a @ b for each model, where `out` is stored row by row."""
        (turn_a, stored_a), (turn_b, stored_b) = _operand(a), _operand(b)
        models, rows, columns = out.shape
        # cuBLAS is column-major, so it is asked for outᵀ = bᵀ aᵀ.
        arguments = [self._handle, turn_b, turn_a, columns, rows, a.shape[2], self._one]
        arguments += [*stored_b, *stored_a, self._zero, *_operand(out)[1]]
        arguments += [*[models] * (models > 1), self._compute, _DEFAULT_ALGORITHM]
        function = library().cublasGemmEx if models == 1 else library().cublasGemmStridedBatchedEx

        def product() -> None:
            self._bind()
            function(*arguments)

        return product
