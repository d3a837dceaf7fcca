"""What Numba's Python lacks: raw addresses, atomics, calls through pointers and a few instructions."""

from __future__ import annotations

import platform
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpunn.engines.numba.records import TILE

Function = TypeVar("Function", bound=Callable[..., Any])

I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_FLUSH_DENORMALS = 0x8040  # x86's flush-to-zero and denormals-are-zero
# With these, an op runs in a process that has not imported Numba.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "boundscheck": False, "_nrt": False}


def jit(function: Function) -> Function:
    """A helper of ops. It is always inlined, so that an op's machine code needs no other."""
    wrapperless: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    inlined: Any = numba.njit(forceinline=True, **wrapperless, **_OPTIONS)
    return inlined(function)  # type: ignore[no-any-return]


def as_cfunc(op: Callable[[int, int], None]) -> Any:
    return numba.cfunc(types.void(types.int64, types.int64), **_OPTIONS)(op)


def instruction(typer: Callable[..., Any]) -> Any:
    """`typer` gives the signature for its arguments' types, and a function that emits LLVM's code."""
    return intrinsic(typer)


@instruction
def record(context: Any, address: Any, dtype: Any) -> Any:
    """The record of this dtype that lies at the address."""
    return dtype.dtype(types.int64, dtype), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(dtype.dtype))


@instruction
def pointer(context: Any, address: Any, like: Any) -> Any:
    """The address as a pointer to values of the type of `like`, or of the type that `like` is."""
    result = types.CPointer(getattr(like, "instance_type", like))
    return result(types.int64, like), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(result))


@instruction
def call(context: Any, function: Any, first: Any, second: Any) -> Any:
    """Call the op at an address. Numba passes the places for a result and an exception first."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        unused = b.bitcast(cgutils.alloca_once(b, _I64), _BYTES)
        kind = ir.FunctionType(I32, [_BYTES, _BYTES, _I64, _I64])
        b.call(b.inttoptr(a[0], kind.as_pointer()), [unused, unused, *a[1:]])

    return types.void(types.int64, types.int64, types.int64), emit


@instruction
def transpose_tile(
    context: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any, like: Any
) -> Any:
    """Turn a TILE × TILE block in registers. Addresses and pitches are in bytes.

    Moving a number to the other half of a register is slow. So the loads put each in the half where it will
    end, and the halves are then transposed as two 4 × 4 blocks.
    """

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        def line(start: Any, pitch: Any, i: int, lanes: int) -> Any:
            kind = ir.VectorType(a[4].type, lanes)
            return b.inttoptr(b.add(start, b.mul(pitch, _I64(i))), kind.as_pointer())

        def pick(x: Any, y: Any, lanes: Iterable[int]) -> Any:
            return b.shuffle_vector(x, y, ir.Constant(ir.VectorType(I32, TILE), list(lanes)))

        zips = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
        for side in range(2):
            halves = [b.load(b.gep(line(a[0], a[1], i, 4), [I32(side)]), align=1) for i in range(TILE)]
            lines = [pick(halves[i], halves[i + 4], range(TILE)) for i in range(4)]
            for _ in range(2):
                lines = [pick(lines[i], lines[i + 2], lanes) for i in range(2) for lanes in zips]
            for i, values in enumerate(lines):
                b.store(values, line(a[2], a[3], 4 * side + i, TILE), align=1)

    return types.void(*[types.int64] * 4, like), emit


@instruction
def prefetch(context: Any, address: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, I32, I32, I32])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(function, [b.inttoptr(a[0], _BYTES), I32(0), I32(2), I32(1)])

    return types.void(types.int64), emit


@instruction
def opaque(context: Any, number: Any) -> Any:
    """The number itself, at no cost, but LLVM cannot see where it came from."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", a, side_effect=False)

    return types.int64(types.int64), emit


@instruction
def lowest_set_bit(context: Any, bits: Any) -> Any:
    """Its position. `bits` must not be 0."""
    return types.int64(types.int64), lambda c, b, s, a: b.cttz(a[0], ir.IntType(1)(1))


@instruction
def rewrite_byte(context: Any, address: Any) -> Any:
    """Store the byte that is there already. The compiler may not leave this out."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        place = b.inttoptr(a[0], _BYTES)
        b.store_atomic(b.load_atomic(place, "monotonic", 1), place, "monotonic", 1)

    return types.void(types.int64), emit


@instruction
def atomic_read(context: Any, address: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.load_atomic(b.inttoptr(a[0], _I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@instruction
def atomic_increment(context: Any, address: Any) -> Any:
    """Returns the value before."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(a[0], _I64.as_pointer()), _I64(1), "acq_rel")

    return types.int64(types.int64), emit


@instruction
def atomic_claim(context: Any, address: Any, expected: Any) -> Any:
    """Increment the value if it is `expected`; returns whether it was."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        place = b.inttoptr(a[0], _I64.as_pointer())
        return b.extract_value(b.cmpxchg(place, a[1], b.add(a[1], _I64(1)), "acq_rel", "acquire"), 1)

    return types.boolean(types.int64, types.int64), emit


@instruction
def swap_denormal_mode(context: Any, mode: Any) -> Any:
    """With −1, flush denormals on this thread; returns the mode to put back. Only x86 is slow on them."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return _I64(0)
        slot, kind = cgutils.alloca_once(b, I32), ir.FunctionType(ir.VoidType(), [_BYTES])
        store, load = (
            cgutils.get_or_insert_function(b.module, kind, f"llvm.x86.sse.{n}mxcsr") for n in ("st", "ld")
        )
        b.call(store, [b.bitcast(slot, _BYTES)])
        before = b.load(slot)
        flushing = b.or_(before, I32(_FLUSH_DENORMALS))
        b.store(b.select(b.icmp_signed("<", a[0], _I64(0)), flushing, b.trunc(a[0], I32)), slot)
        b.call(load, [b.bitcast(slot, _BYTES)])
        return b.zext(before, _I64)

    return types.int64(types.int64), emit
