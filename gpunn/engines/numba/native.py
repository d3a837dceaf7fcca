"""What Numba's Python lacks: raw addresses, atomics, calls through pointers and a few instructions.

Code here and in the modules built on it is generic in T, the weights' type, which `one` carries.
"""

from __future__ import annotations

import platform
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

TILE = 8  # the side of what `transpose_tile` turns
_I32, _I64, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
_FLUSH_DENORMALS = 0x8040  # x86's flush-to-zero and denormals-are-zero


def jit(function: Function, reorders: bool = False) -> Function:
    """NaN and infinity keep their meaning, so that divergence is seen.

    Always inlined, so that loops around it are vectorised and its code exists once. A real call would reach
    the callee's own build in the process that compiles, and a copy that rounds differently in the cache.
    """
    flags = {"contract", "reassoc"} if reorders else {"contract"}
    options: dict[str, Any] = {
        "nogil": True,
        "error_model": "numpy",
        "no_cpython_wrapper": True,
        "no_cfunc_wrapper": True,
    }
    return numba.njit(fastmath=flags, forceinline=True, **options)(function)  # type: ignore[no-any-return]


def summing(function: Function) -> Function:
    """For a loop whose sum may be taken in vector lanes."""
    return jit(function, reorders=True)


def by_number(functions: Sequence[Any]) -> Any:
    """A function of (n, arguments) that calls the n-th of these with that tuple of arguments."""
    first = functions[0]
    if len(functions) == 1:
        return jit(lambda number, arguments: first(*arguments))
    others = by_number(functions[1:])
    return jit(lambda number, arguments: others(number - 1, arguments) if number else first(*arguments))


def _instruction(typer: Callable[..., Any]) -> Any:
    return intrinsic(typer)


@_instruction
def pointer(context: Any, address: Any, like: Any) -> Any:
    """The address as a pointer to values of the type of `like`, or of the type that `like` is."""
    result = types.CPointer(getattr(like, "instance_type", like))
    return result(types.int64, like), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(result))


@_instruction
def typed(context: Any, value: Any, like: Any) -> Any:
    """`value` in the type of `like`: a bare literal would make the arithmetic float64."""
    return like(value, like), lambda c, b, s, a: c.cast(b, a[0], value, like)


@_instruction
def width(context: Any, like: Any) -> Any:
    """The bytes of one value."""
    return types.int64(like), lambda c, b, s, a: _I64(like.bitwidth // 8)


@_instruction
def power_of_two(context: Any, rounded: Any) -> Any:
    """2ᵏ, where the low bits of `rounded` hold k."""
    whole = ir.IntType(rounded.bitwidth)
    mantissa, bias = (23, 127) if rounded.bitwidth == 32 else (52, 1023)

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.bitcast(b.shl(b.add(b.bitcast(a[0], whole), whole(bias)), whole(mantissa)), a[0].type)

    return rounded(rounded), emit


@_instruction
def gemm(context: Any, function: Any, turns: Any, sizes: Any, matrices: Any, alpha: Any, beta: Any) -> Any:
    """Fortran's ?gemm at `function`: turns (a, b), sizes (m, n, k), matrices (a, lda, b, ldb, c, ldc)."""

    def emit(c: Any, b: Any, s: Any, args: Any) -> None:
        def by_reference(value: Any) -> Any:
            return b.bitcast(cgutils.alloca_once_value(b, value), _BYTES)

        letters = [by_reference(b.trunc(x, ir.IntType(8))) for x in cgutils.unpack_tuple(b, args[1])]
        extents = [by_reference(b.trunc(x, _I32)) for x in cgutils.unpack_tuple(b, args[2])]
        stored = [
            by_reference(b.trunc(x, _I32)) if i % 2 else b.inttoptr(x, _BYTES)
            for i, x in enumerate(cgutils.unpack_tuple(b, args[3]))
        ]
        passed = [*letters, *extents, by_reference(args[4]), *stored[:4], by_reference(args[5]), *stored[4:]]
        b.call(b.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [_BYTES] * 13).as_pointer()), passed)

    return types.void(types.int64, turns, sizes, matrices, alpha, beta), emit


@_instruction
def call(context: Any, function: Any) -> Any:
    """Call a C function that takes nothing."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        b.call(b.inttoptr(a[0], ir.FunctionType(_I32, []).as_pointer()), [])

    return types.void(types.int64), emit


@_instruction
def transpose_tile(
    context: Any, source: Any, source_pitch: Any, target: Any, target_pitch: Any, like: Any
) -> Any:
    """Turn a TILE × TILE block in registers. Addresses and pitches are in bytes."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        vector, half = ir.VectorType(a[4].type, TILE), TILE // 2

        def line(start: Any, pitch: Any, i: int) -> Any:
            return b.inttoptr(b.add(start, b.mul(pitch, _I64(i))), vector.as_pointer())

        zips = [
            ir.Constant(ir.VectorType(_I32, TILE), [first + i // 2 + i % 2 * TILE for i in range(TILE)])
            for first in (0, half)
        ]
        lines = [b.load(line(a[0], a[1], i), align=1) for i in range(TILE)]
        for _ in range(TILE.bit_length() - 1):
            lines = [b.shuffle_vector(lines[i], lines[i + half], mask) for i in range(half) for mask in zips]
        for i, values in enumerate(lines):
            b.store(values, line(a[2], a[3], i), align=1)

    return types.void(*[types.int64] * 4, like), emit


@_instruction
def prefetch(context: Any, address: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTES, _I32, _I32, _I32])
        function = cgutils.get_or_insert_function(b.module, kind, "llvm.prefetch.p0")
        b.call(function, [b.inttoptr(a[0], _BYTES), _I32(0), _I32(2), _I32(1)])

    return types.void(types.int64), emit


@_instruction
def atomic_read(context: Any, address: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.load_atomic(b.inttoptr(a[0], _I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@_instruction
def atomic_increment(context: Any, address: Any) -> Any:
    """Returns the value before."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return b.atomic_rmw("add", b.inttoptr(a[0], _I64.as_pointer()), _I64(1), "acq_rel")

    return types.int64(types.int64), emit


@_instruction
def atomic_claim(context: Any, address: Any, expected: Any) -> Any:
    """Increment the value if it is `expected`; returns whether it was."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        place = b.inttoptr(a[0], _I64.as_pointer())
        return b.extract_value(b.cmpxchg(place, a[1], b.add(a[1], _I64(1)), "acq_rel", "acquire"), 1)

    return types.boolean(types.int64, types.int64), emit


@_instruction
def swap_denormal_mode(context: Any, mode: Any) -> Any:
    """With −1, flush denormals on this thread; returns the mode to put back. Only x86 is slow on them."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        if platform.machine().lower() not in ("x86_64", "amd64"):
            return _I64(0)
        slot, kind = cgutils.alloca_once(b, _I32), ir.FunctionType(ir.VoidType(), [_BYTES])
        store, load = (
            cgutils.get_or_insert_function(b.module, kind, f"llvm.x86.sse.{n}mxcsr") for n in ("st", "ld")
        )
        b.call(store, [b.bitcast(slot, _BYTES)])
        before = b.load(slot)
        flushing = b.or_(before, _I32(_FLUSH_DENORMALS))
        b.store(b.select(b.icmp_signed("<", a[0], _I64(0)), flushing, b.trunc(a[0], _I32)), slot)
        b.call(load, [b.bitcast(slot, _BYTES)])
        return b.zext(before, _I64)

    return types.int64(types.int64), emit
