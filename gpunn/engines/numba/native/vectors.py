"""A Numba type for one SIMD register of numbers, with NumPy's operators.

Left to itself, LLVM gives up on a loop that works in place, sums, or reads many arrays. Code on vectors is
always vectorised, and sums in the order in which it is written. A plain number beside a vector is converted
to its type and repeated, and a comparison gives 0 or 1. NaN and infinity keep their meaning.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from gpunn.engines.numba.machine import VECTOR_BYTES
from gpunn.engines.numba.native.instructions import I32, instruction

REGISTER_LANES = {np.float32: VECTOR_BYTES // 4, np.float64: VECTOR_BYTES // 8}


class Register(types.Type):
    def __init__(self, element: Any, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"Register({element}, {lanes})")


@register_model(Register)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Register) -> None:
        element = manager.lookup(kind.element).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))  # type: ignore[no-untyped-call]


def constant(kind: Any, value: Any) -> Any:
    return ir.Constant(kind, [ir.Constant(kind.element, value)] * kind.count)


def _lane_numbers(count: int) -> Any:
    return ir.Constant(ir.VectorType(I32, count), [I32(lane) for lane in range(count)])


def _repeat(builder: Any, number: Any, count: int) -> Any:
    empty = ir.Constant(ir.VectorType(number.type, count), None)
    first = builder.insert_element(empty, number, I32(0))
    return builder.shuffle_vector(first, empty, constant(ir.VectorType(I32, count), 0))


def _as_vector(context: Any, builder: Any, value: Any, kind: Any, vector: Register) -> Any:
    if isinstance(kind, Register):
        return value
    return _repeat(builder, context.cast(builder, value, kind, vector.element), vector.lanes)


def _vector_among(*kinds: Any) -> Register | None:
    return next((kind for kind in kinds if isinstance(kind, Register)), None)


def _lowering(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's form of emit(builder, *vectors)."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = zip(values, signature.args)
        return emit(builder, *(_as_vector(context, builder, *x, signature.return_type) for x in operands))

    return lower


def lanewise(emit: Callable[..., Any]) -> Any:
    """A function of vectors of one type, and of plain numbers, from emit(builder, *vectors)."""
    typers: list[Callable[..., Any]] = [
        lambda context, x: (x(x), _lowering(emit)),
        lambda context, x, y: (_vector_among(x, y)(x, y), _lowering(emit)),  # type: ignore[misc]
        lambda context, x, y, z: (_vector_among(x, y, z)(x, y, z), _lowering(emit)),  # type: ignore[misc]
    ]
    return instruction(typers[emit.__code__.co_argcount - 2])


def _suffix(kind: Any) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


def call_llvm(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{_suffix(kind)}")
    return builder.call(function, vectors)


def _is_whole(vector: Any) -> bool:
    return isinstance(vector.type.element, ir.IntType)


def _arithmetic(on_floats: str, on_unsigned: str) -> Callable[..., Any]:
    return lambda builder, x, y: getattr(builder, on_unsigned if _is_whole(x) else on_floats)(x, y)


def _comparison(sign: str) -> Callable[..., Any]:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
        holds = (builder.icmp_unsigned if _is_whole(x) else on_floats)(sign, x, y)
        return builder.select(holds, constant(x.type, 1), constant(x.type, 0))

    return emit


_OPERATORS = {
    operator.add: _arithmetic("fadd", "add"),
    operator.iadd: _arithmetic("fadd", "add"),
    operator.sub: _arithmetic("fsub", "sub"),
    operator.mul: _arithmetic("fmul", "mul"),
    operator.truediv: _arithmetic("fdiv", "udiv"),
    operator.xor: lambda builder, x, y: builder.xor(x, y),
    operator.and_: lambda builder, x, y: builder.and_(x, y),
    operator.rshift: lambda builder, x, y: builder.lshr(x, y),
    operator.lt: _comparison("<"),
    operator.le: _comparison("<="),
    operator.gt: _comparison(">"),
    operator.ge: _comparison(">="),
    operator.eq: _comparison("=="),
    operator.ne: _comparison("!="),
}
for _operator, _emit in _OPERATORS.items():
    type_callable(_operator)(lambda context: lambda x, y: _vector_among(x, y))
    for _kinds in ((Register, Register), (Register, types.Number), (types.Number, Register)):
        lower_builtin(_operator, *_kinds)(_lowering(_emit))
type_callable(operator.neg)(lambda context: lambda x: _vector_among(x))
lower_builtin(operator.neg, Register)(_lowering(lambda builder, x: builder.fneg(x)))


def _is_true(builder: Any, x: Any) -> Any:
    return builder.fcmp_unordered("!=", x, constant(x.type, 0))


where = lanewise(lambda builder, condition, x, y: builder.select(_is_true(builder, condition), x, y))
repeated = lanewise(lambda builder, number, like: number)
absolute = lanewise(lambda builder, x: call_llvm(builder, "fabs", x))
sqrt = lanewise(lambda builder, x: call_llvm(builder, "sqrt", x))
multiply_add = lanewise(lambda builder, x, y, z: call_llvm(builder, "fmuladd", x, y, z))


@instruction
def zeros(context: Any, dtype: Any, lanes: Any) -> Any:
    """Other functions take this as `like`, for its type. A long vector takes several registers."""
    if not isinstance(lanes, types.IntegerLiteral):
        return None  # Numba then asks again, with the number
    vector = Register(dtype.instance_type, lanes.literal_value)
    return vector(dtype, lanes), lambda c, b, s, a: ir.Constant(c.get_value_type(vector), None)


@instruction
def in_float64(context: Any, x: Any) -> Any:
    wide = Register(types.float64, x.lanes)
    return wide(x), lambda c, b, s, a: a[0] if x == wide else b.fpext(a[0], c.get_value_type(wide))


@instruction
def lane_numbers(context: Any, like: Any) -> Any:
    """0, 1, 2 … as uint32."""
    return Register(types.uint32, like.lanes)(like), lambda c, b, s, a: _lane_numbers(like.lanes)


@instruction
def is_set(context: Any, flags: Any, like: Any) -> Any:
    """A comparison of uint32 vectors, in the type of `like`."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        holds = b.icmp_unsigned("!=", a[0], constant(a[0].type, 0))
        return b.select(holds, constant(a[1].type, 1), constant(a[1].type, 0))

    return like(flags, like), emit


@instruction
def any_lane(context: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        bits = ir.IntType(x.lanes)
        return b.icmp_unsigned("!=", b.bitcast(_is_true(b, a[0]), bits), bits(0))

    return types.boolean(x), emit


@instruction
def nonzero_bits(context: Any, x: Any) -> Any:
    """Bit i tells whether lane i, of 64, is other than 0."""
    return types.int64(x), lambda c, b, s, a: b.bitcast(_is_true(b, a[0]), ir.IntType(64))


@instruction
def sum_lanes(context: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        total, count = a[0], x.lanes
        while count := count // 2:
            picks = ir.VectorType(I32, count)
            halves = [ir.Constant(picks, [I32(start + i) for i in range(count)]) for start in (0, count)]
            total = b.fadd(*(b.shuffle_vector(total, total, half) for half in halves))
        return b.extract_element(total, I32(0))

    return x.element(x), emit


@instruction
def load(context: Any, address: Any, like: Any) -> Any:
    return like(types.int64, like), lambda c, b, s, a: b.load(
        b.inttoptr(a[0], a[1].type.as_pointer()), align=1
    )


@instruction
def store(context: Any, address: Any, x: Any) -> Any:
    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        b.store(a[1], b.inttoptr(a[0], a[1].type.as_pointer()), align=1)

    return types.void(types.int64, x), emit


@instruction
def load_repeated(context: Any, address: Any, like: Any) -> Any:
    """The one number at the address, in every lane."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        return _repeat(b, b.load(b.inttoptr(a[0], a[1].type.element.as_pointer())), like.lanes)

    return like(types.int64, like), emit


def _first_lanes(builder: Any, count: Any, kind: Any) -> Any:
    limit = _repeat(builder, builder.trunc(count, I32), kind.count)
    return builder.icmp_signed("<", _lane_numbers(kind.count), limit)


def _call_masked(builder: Any, name: str, kind: Any, result: Any, arguments: list[Any]) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    full_name = f"llvm.masked.{name}.{_suffix(kind)}.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, full_name), arguments)


@instruction
def load_first(context: Any, address: Any, like: Any, count: Any) -> Any:
    """At most `count` numbers, and zeros after them."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> Any:
        kind = a[1].type
        place, result = b.inttoptr(a[0], kind.as_pointer()), cgutils.alloca_once(b, kind)
        with b.if_else(b.icmp_signed(">=", a[2], a[2].type(kind.count)), likely=True) as (whole, part):
            with whole:
                b.store(b.load(place, align=1), result)
            with part:
                arguments = [place, I32(1), _first_lanes(b, a[2], kind), ir.Constant(kind, None)]
                b.store(_call_masked(b, "load", kind, kind, arguments), result)
        return b.load(result)

    return like(types.int64, like, types.int64), emit


@instruction
def store_first(context: Any, address: Any, x: Any, count: Any) -> Any:
    """At most `count` numbers."""

    def emit(c: Any, b: Any, s: Any, a: Any) -> None:
        kind = a[1].type
        place = b.inttoptr(a[0], kind.as_pointer())
        with b.if_else(b.icmp_signed(">=", a[2], a[2].type(kind.count)), likely=True) as (whole, part):
            with whole:
                b.store(a[1], place, align=1)
            with part:
                _call_masked(
                    b, "store", kind, ir.VoidType(), [a[1], place, I32(1), _first_lanes(b, a[2], kind)]
                )

    return types.void(types.int64, x, types.int64), emit
