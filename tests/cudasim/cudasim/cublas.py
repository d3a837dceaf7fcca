"""A libcublas whose matrix products run in NumPy, for CuPy and for direct ctypes callers alike."""

from __future__ import annotations

import ctypes
import functools
from ctypes import c_int, c_void_p
from dataclasses import dataclass

import numpy as np

from . import device
from .library import Library

F32, F64, F16, BF16 = 0, 1, 2, 14
STORAGE = {F32: np.float32, F64: np.float64, F16: np.float16, BF16: np.uint16}
COMPUTE_16F, COMPUTE_32F, COMPUTE_64F, FAST_16F, FAST_16BF, FAST_TF32, TF32_MATH = 64, 68, 70, 74, 75, 77, 3
# compute type -> the (input, output) types that cuBLAS documents for it
ALLOWED = {
    **{key: {(F16, F16)} for key in (64, 65)},
    **{key: {(F16, F16), (BF16, BF16), (F16, F32), (BF16, F32), (F32, F32)} for key in (68, 69)},
    **{key: {(F32, F32)} for key in (FAST_16F, FAST_16BF, FAST_TF32)},
    **{key: {(F64, F64)} for key in (70, 71)},
}
STATUS_TEXT = """
const char *cublasGetStatusString(int s) { return s ? "see the line that cudasim printed" : "success"; }
const char *cublasGetStatusName(int s) {
    if (s == 7) return "CUBLAS_STATUS_INVALID_VALUE";
    return s ? "CUBLAS_STATUS_NOT_SUPPORTED" : "CUBLAS_STATUS_SUCCESS";
}
"""

library = Library("cublas", invalid=7, unsupported=15, extra_source=STATUS_TEXT, needs=("cublasLt",))
routine = library.routine


@dataclass
class Handle:
    stream: int = 0
    pointer_mode: int = 0
    math_mode: int = 0
    workspace: tuple[int, int] = (0, 0)


@dataclass
class Matrix:
    """`count` column-major matrices of `rows` x `columns`."""

    pointer: int
    type: int
    rows: int
    columns: int
    leading: int
    stride: int = 0
    count: int = 1

    def view(self, write: bool, used: list[device.Access]) -> np.ndarray:
        item = np.dtype(STORAGE[self.type]).itemsize
        if not self.rows * self.columns * self.count:
            return np.zeros((self.count, self.rows, self.columns), STORAGE[self.type])
        if (self.pointer or 0) % item:
            raise device.Fault(f"a matrix at {self.pointer:#x} is misaligned")
        size = ((self.count - 1) * self.stride + (self.columns - 1) * self.leading + self.rows) * item
        strides = self.stride * item, item, self.leading * item
        for access in device.checked(self.pointer or 0, size, write, "a cuBLAS operand"):
            if self.count * self.rows * self.columns * item < size <= device.MARKED:
                shape = self.count, self.columns, self.rows * item
                access = access._replace(
                    marks=_marks(self.pointer % 8, size, shape, (strides[0], strides[2], 1))
                )
            used.append(access)
        buffer = (ctypes.c_char * size).from_address(self.pointer)
        return np.ndarray((self.count, self.rows, self.columns), STORAGE[self.type], buffer, strides=strides)

    def read(self, used: list[device.Access]) -> np.ndarray:
        values = self.view(False, used)
        if self.type == BF16:
            return (values.astype(np.uint32) << 16).view(np.float32)
        return values.astype(np.float64 if self.type == F64 else np.float32)

    def write(self, values: np.ndarray, used: list[device.Access]) -> None:
        self.view(True, used)[...] = (
            _keep_bits(values, 16).view(np.uint32) >> 16 if self.type == BF16 else values
        )


@functools.lru_cache(64)
def _marks(first: int, size: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> bytes:
    used = np.zeros(first + size, bool)
    np.ndarray(shape, bool, used, first, strides)[...] = True
    return np.packbits(used, bitorder="little").tobytes()


def _keep_bits(values: np.ndarray, dropped: int) -> np.ndarray:
    bits = values.astype(np.float32).view(np.uint32)
    rounded = (bits + (1 << dropped - 1) - 1 + (bits >> dropped & 1)) >> dropped << dropped
    return np.where(np.isnan(values), np.float32("nan"), rounded.view(np.float32))


_handles: dict[int, Handle] = {}


@routine("p", "cublasCreate_v2")
def create(out):
    device.forbid_in_capture(
        "cublasCreate", [s for s in device.streams.values() if s.capture and s.capture.strict]
    )
    _handles[handle := next(device.handles) + 2**40] = Handle()
    c_void_p.from_address(out).value = handle


routine("p", "cublasDestroy_v2")(lambda h: _handles.pop(h))
routine("pp", "cublasSetStream_v2")(lambda h, s: vars(_handles[h]).update(stream=s or 0, workspace=(0, 0)))
routine("pi", "cublasSetPointerMode_v2")(lambda h, mode: setattr(_handles[h], "pointer_mode", mode))
routine("pi", "cublasSetMathMode")(lambda h, mode: setattr(_handles[h], "math_mode", mode))
routine("pi", "cublasSetAtomicsMode")(lambda h, mode: _handles[h])
routine("pp", "cublasGetStream_v2")(
    lambda h, out: setattr(c_void_p.from_address(out), "value", _handles[h].stream)
)
routine("pp", "cublasGetPointerMode_v2")(
    lambda h, out: setattr(c_int.from_address(out), "value", _handles[h].pointer_mode)
)
routine("pp", "cublasGetMathMode")(
    lambda h, out: setattr(c_int.from_address(out), "value", _handles[h].math_mode)
)
routine("pp", "cublasGetVersion_v2")(lambda h, out: setattr(c_int.from_address(out), "value", 130100))


@routine("ppz", "cublasSetWorkspace_v2")
def set_workspace(handle, pointer, size):
    if (pointer or 0) % 256:
        raise ValueError("the workspace must be aligned to 256 bytes")
    device.checked(pointer or 0, size, True, "the workspace")
    _handles[handle].workspace = pointer or 0, size


def _scalar(handle: Handle, pointer: int, type_: int):
    """A host scalar is read now, and so frozen into a graph; a device scalar when the work runs."""
    if handle.pointer_mode != device.is_device(pointer):
        raise ValueError("alpha or beta is not where the pointer mode says")
    if handle.pointer_mode:
        return lambda used: Matrix(pointer, type_, 1, 1, 1).read(used).item()
    value = np.frombuffer(ctypes.string_at(pointer, np.dtype(STORAGE[type_]).itemsize), STORAGE[type_]).item()
    return lambda used: value


def _submit(h, run, pointers) -> None:
    workspace = _handles[h].workspace

    def run_in_workspace():
        device.counters["gemms"] += 1
        return device.checked(*workspace, True, "the cuBLAS workspace") + run()

    device.counters["launches"] += 1
    work = device.Work(
        "a cuBLAS product", run_in_workspace, [pointer or 0 for pointer in (*pointers, workspace[0])]
    )
    device.submit(device.streams[_handles[h].stream], work)


def _product(
    h,
    ta,
    tb,
    m,
    n,
    k,
    alpha,
    pa,
    type_a,
    lda,
    sa,
    pb,
    type_b,
    ldb,
    sb,
    beta,
    pc,
    type_c,
    ldc,
    sc,
    count,
    compute,
    algo,
):
    handle = _handles[h]
    compute = {F32: COMPUTE_32F, F64: COMPUTE_64F, F16: COMPUTE_16F}.get(compute, compute)
    if type_a != type_b or (type_a, type_c) not in ALLOWED.get(compute, ()):
        raise NotImplementedError(f"types {type_a}, {type_b} -> {type_c} with compute type {compute}")
    a = Matrix(pa, type_a, *((k, m) if ta else (m, k)), lda, sa, count)
    b = Matrix(pb, type_b, *((n, k) if tb else (k, n)), ldb, sb, count)
    c = Matrix(pc, type_c, m, n, ldc, sc, count)
    if (
        min(m, n, k, count) < 0
        or not {ta, tb} <= {0, 1, 2}
        or any(x.leading < max(1, x.rows) for x in (a, b, c))
    ):
        raise ValueError(f"m={m} n={n} k={k} with leading dimensions {lda}, {ldb}, {ldc}")
    scale_type = F16 if compute < COMPUTE_32F else F64 if type_a == F64 else F32
    alpha_of, beta_of = _scalar(handle, alpha, scale_type), _scalar(handle, beta, scale_type)
    if compute == COMPUTE_32F and type_a == F32 and handle.math_mode & 15 == TF32_MATH:
        compute = FAST_TF32
    dropped = {FAST_TF32: 13, FAST_16F: 13, FAST_16BF: 16}.get(compute)

    def run():
        used: list[device.Access] = []
        left, right = (_keep_bits(x.read(used), dropped) if dropped else x.read(used) for x in (a, b))
        if any(np.shares_memory(c.view(True, []), x.view(False, [])) for x in (a, b)):
            raise device.Fault("the output of a cuBLAS product overlaps an input")
        with np.errstate(all="ignore"):
            product = alpha_of(used) * ((left.mT if ta else left) @ (right.mT if tb else right))
            c.write(product + scale * c.read(used) if (scale := beta_of(used)) else product, used)
        item = np.dtype(STORAGE[type_a]).itemsize
        unaligned = any(x % 16 for x in (pa or 0, pb or 0, pc or 0, lda * item, ldb * item, ldc * item))
        device.counters.update(gemm_flops=2 * m * n * k * count, gemms_unaligned=unaligned)
        return used

    return run, (pa, pb, pc)


@routine("piiiiippiilpiilppiiliii", "cublasGemmStridedBatchedEx")
def gemm(h, *arguments):
    _submit(h, *_product(h, *arguments))


@routine("piiiiippiipiippiiii", "cublasGemmEx")
def gemm_ex(
    h,
    ta,
    tb,
    m,
    n,
    k,
    alpha,
    pa,
    type_a,
    lda,
    pb,
    type_b,
    ldb,
    beta,
    pc,
    type_c,
    ldc,
    compute=COMPUTE_32F,
    algo=-1,
):
    gemm(
        h,
        ta,
        tb,
        m,
        n,
        k,
        alpha,
        pa,
        type_a,
        lda,
        0,
        pb,
        type_b,
        ldb,
        0,
        beta,
        pc,
        type_c,
        ldc,
        0,
        1,
        compute,
        algo,
    )


routine("piiiiippiipiippii", "cublasSgemmEx")(gemm_ex)


def _register_typed(letter: str, t: int) -> None:
    @routine("piiiiippilpilppili", f"cublas{letter}gemmStridedBatched")
    def batched(h, ta, tb, m, n, k, alpha, pa, lda, sa, pb, ldb, sb, beta, pc, ldc, sc, count):
        gemm(h, ta, tb, m, n, k, alpha, pa, t, lda, sa, pb, t, ldb, sb, beta, pc, t, ldc, sc, count, t, -1)

    @routine("piiiiippipippii", f"cublas{letter}gemmBatched")
    def listed(h, ta, tb, m, n, k, alpha, list_a, lda, list_b, ldb, beta, list_c, ldc, count):
        lists = list_a, list_b, list_c
        if device.streams[_handles[h].stream].capture:
            raise NotImplementedError("cudasim captures only the strided form of a batched product")

        def run():
            used = [
                access
                for start in lists
                for access in device.checked(start, 8 * count, False, "a list of matrices")
            ]
            for pa, pb, pc in zip(*((ctypes.c_uint64 * count).from_address(start) for start in lists)):
                used += _product(
                    h, ta, tb, m, n, k, alpha, pa, t, lda, 0, pb, t, ldb, 0, beta, pc, t, ldc, 0, 1, t, -1
                )[0]()
            return used

        _submit(h, run, lists)

    @routine("piiiiippipippi", f"cublas{letter}gemm_v2")
    def single(h, ta, tb, m, n, k, alpha, pa, lda, pb, ldb, beta, pc, ldc):
        batched(h, ta, tb, m, n, k, alpha, pa, lda, 0, pb, ldb, 0, beta, pc, ldc, 0, 1)

    @routine("piiiippippipi", f"cublas{letter}geam")
    def add(h, ta, tb, m, n, alpha, pa, lda, beta, pb, ldb, pc, ldc):
        terms = [
            (_scalar(_handles[h], scale, t), Matrix(p, t, *((n, m) if turned else (m, n)), ld), turned)
            for scale, p, ld, turned in ((alpha, pa, lda, ta), (beta, pb, ldb, tb))
        ]

        def run():
            used: list[device.Access] = []
            total = sum(
                scale * (x.read(used).mT if turned else x.read(used))
                for of, x, turned in terms
                if (scale := of(used))
            )
            Matrix(pc, t, m, n, ldc).write(total, used)
            return used

        device.counters["launches"] += 1
        device.submit(
            device.streams[_handles[h].stream], device.Work("a cuBLAS sum", run, (pa or 0, pb or 0, pc or 0))
        )

    @routine("piiippipippi", f"cublas{letter}gemv_v2")
    def vector(h, ta, m, n, alpha, pa, lda, px, incx, beta, py, incy):
        rows, inner = (n, m) if ta else (m, n)
        single(h, 0, int(not ta), 1, rows, inner, alpha, px, incx, pa, lda, beta, py, incy)


_register_typed("S", F32)
_register_typed("D", F64)
