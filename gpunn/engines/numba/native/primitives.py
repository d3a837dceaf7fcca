"""The formulas' primitives on vectors. The C library's versions would take one number at a time.

Each is within a few roundings of the true value, in float32 and float64. Those that are one
instruction, such as `sqrt` and `where`, are in vectors.py.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.polynomial import Chebyshev, Polynomial
from scipy.special import erfcx

from gpunn.engines.numba.native.instructions import I32, jit
from gpunn.engines.numba.native.vectors import (
    absolute,
    any_lane,
    call_llvm,
    constant,
    lanewise,
    multiply_add,
    where,
)

_LOG_2_HIGH, _LOG_2_LOW = 0.693359375, -2.1219444005469058e-4  # a whole number times the first is exact


def _is_single(x: Any) -> bool:
    return isinstance(x.type.element, ir.FloatType)


def _by_type(single: float, double: float) -> Any:
    """A function of `like`, which gives the number for its type."""
    return lanewise(lambda builder, like: constant(like.type, single if _is_single(like) else double))


def _polynomial(single: Sequence[float], double: Sequence[float]) -> Any:
    """With these coefficients, the constant first, by Horner's rule."""

    def emit(builder: Any, x: Any) -> Any:
        total, *others = (constant(x.type, float(c)) for c in reversed(single if _is_single(x) else double))
        for coefficient in others:
            total = call_llvm(builder, "fmuladd", total, x, coefficient)
        return total

    return lanewise(emit)


def _bit_layout(x: Any) -> tuple[Any, int, int]:
    """The integer vector of the same width, the bits of the mantissa, and the bias of the exponent."""
    bits, mantissa, bias = (32, 23, 127) if _is_single(x) else (64, 52, 1023)
    return ir.VectorType(ir.IntType(bits), x.type.count), mantissa, bias


@lanewise
def _round(builder: Any, x: Any) -> Any:
    """Adding 1.5 · 2^mantissa leaves no room for a fraction; the whole number then stands in the low bits."""
    rounder = constant(x.type, 1.5 * 2.0 ** _bit_layout(x)[1])
    return builder.fsub(builder.fadd(x, rounder), rounder)


@lanewise
def _power_of_two(builder: Any, k: Any) -> Any:
    whole, mantissa, bias = _bit_layout(k)
    exponent = builder.bitcast(builder.fadd(k, constant(k.type, 1.5 * 2.0**mantissa + bias)), whole)
    return builder.bitcast(builder.shl(exponent, constant(whole, mantissa)), k.type)


@lanewise
def _exponent(builder: Any, x: Any) -> Any:
    """⌊log₂ x⌋ of a positive, normal number."""
    whole, mantissa, bias = _bit_layout(x)
    biased = builder.lshr(builder.bitcast(x, whole), constant(whole, mantissa))
    narrow = biased if _is_single(x) else builder.trunc(biased, ir.VectorType(I32, whole.count))
    return builder.fsub(builder.sitofp(narrow, x.type), constant(x.type, bias))


@lanewise
def _has_bit(builder: Any, k: Any, bit: Any) -> Any:
    """Whether a whole number has this power of two in its two's complement."""
    whole, mantissa, _ = _bit_layout(k)
    low_bits = builder.bitcast(builder.fadd(k, constant(k.type, 1.5 * 2.0**mantissa)), whole)
    holds = builder.icmp_unsigned(
        "!=", builder.and_(low_bits, builder.fptosi(bit, whole)), constant(whole, 0)
    )
    return builder.select(holds, constant(k.type, 1), constant(k.type, 0))


@lanewise
def _clip(builder: Any, x: Any, lowest: Any, highest: Any) -> Any:
    x = builder.select(builder.fcmp_ordered("<", x, lowest), lowest, x)
    return builder.select(builder.fcmp_ordered(">", x, highest), highest, x)


def _extreme(sign: str) -> Any:
    def emit(builder: Any, x: Any, y: Any) -> Any:
        unless_y_is_nan = builder.select(builder.fcmp_ordered(sign, y, x), y, x)
        return builder.select(builder.fcmp_unordered("uno", y, y), y, unless_y_is_nan)

    return lanewise(emit)


maximum, minimum = _extreme(">"), _extreme("<")
_exact_multiply_add = lanewise(lambda builder, x, y, z: call_llvm(builder, "fma", x, y, z))  # rounds once


@lanewise
def weighted(builder: Any, x: Any, weight: Any) -> Any:
    zero = constant(x.type, 0)
    return builder.select(builder.fcmp_ordered("==", weight, zero), zero, builder.fmul(x, weight))


@jit
def sign(x: Any) -> Any:
    return where(x == x, (x > 0) - (x < 0), x)


_expm1_series = _polynomial(*([1 / math.factorial(n) for n in range(1, last + 1)] for last in (7, 13)))
_beyond_exp = _by_type(104, 746)  # past this, eˣ overflows and e⁻ˣ is 0


@jit
def _exp_parts(x: Any) -> Any:
    """p and whole numbers i and j, with eˣ = (1 + p) 2ⁱ 2ʲ. One power alone would overflow too early."""
    k = _round(x * (1 / math.log(2)))
    r = multiply_add(k, -_LOG_2_LOW, multiply_add(k, -_LOG_2_HIGH, x))
    half = _round(k * 0.5)
    return r * _expm1_series(r), half, k - half


@jit
def exp(x: Any) -> Any:
    p, i, j = _exp_parts(_clip(x, -_beyond_exp(x), _beyond_exp(x)))
    return (1 + p) * _power_of_two(i) * _power_of_two(j)


@jit
def expm1(x: Any) -> Any:
    p, i, j = _exp_parts(_clip(x, -40, _beyond_exp(x)))
    power = _power_of_two(i)
    return multiply_add(power, p, power - _power_of_two(-j)) * _power_of_two(j)


@jit
def expit(x: Any) -> Any:
    return 1 / (1 + exp(-x))


@jit
def tanh(x: Any) -> Any:
    p, i, j = _exp_parts(_clip(x + x, -40, 40))
    power = _power_of_two(i + j)
    grown = multiply_add(power, p, power - 1)  # e²ˣ − 1, without cancelling near 0
    return grown / (grown + 2)


_atanh_series = _polynomial(*([2 / n for n in range(1, last + 1, 2)] for last in (9, 21)))


@jit
def log(x: Any) -> Any:
    """x = 2ᵏ m with m near 1, and log m = 2 atanh((m − 1) / (m + 1))."""
    shift = where(x < 1e-30, 60, where(x > 1e30, -60, 0))  # keeps both x and 2⁻ᵏ normal
    shifted = x * _power_of_two(shift)
    k = _exponent(shifted * math.sqrt(2))
    m = shifted * _power_of_two(-k)
    s = (m - 1) / (m + 1)
    k = k - shift
    result = multiply_add(k, _LOG_2_HIGH, multiply_add(k, _LOG_2_LOW, s * _atanh_series(s * s)))
    return where(x > 0, where(x < math.inf, result, x), where(x == 0, -math.inf, math.nan))


@jit
def log1p(x: Any) -> Any:
    rounded = 1 + x
    correction = (x - (rounded - 1)) / rounded  # for what that sum lost
    return log(rounded) + where(correction == correction, correction, 0)


_sin_series = _polynomial(*([(-1) ** n / math.factorial(2 * n + 1) for n in range(end)] for end in (5, 9)))
_cos_series = _polynomial(*([(-1) ** n / math.factorial(2 * n) for n in range(end)] for end in (6, 9)))
# π/2 as a sum of three numbers of each type.
_half_pi_high = _by_type(1.5707963705062866, 1.5707963267948966)
_half_pi_middle = _by_type(-4.371138828673793e-08, 6.123233995736766e-17)
_half_pi_low = _by_type(-1.7151245100058819e-15, -1.4973849048591698e-33)
_largest_angle = _by_type(1e5, 1e9)  # for which those are enough


def _sinusoid(name: str, quarter_turns: int) -> Any:
    from_c_library = lanewise(lambda builder, x: call_llvm(builder, name, x))

    def sinusoid(x: Any) -> Any:
        k = _round(x * (2 / math.pi))
        r = _exact_multiply_add(-k, _half_pi_high(x), x)
        r = _exact_multiply_add(-k, _half_pi_middle(x), r)
        r = _exact_multiply_add(-k, _half_pi_low(x), r)
        quadrant = k + quarter_turns
        size = where(_has_bit(quadrant, 1), _cos_series(r * r), r * _sin_series(r * r))
        result = where(_has_bit(quadrant, 2), -size, size)
        too_large = absolute(x) > _largest_angle(x)
        return where(too_large, from_c_library(x), result) if any_lane(too_large) else result

    return jit(sinusoid)


sin, cos = _sinusoid("sin", 0), _sinusoid("cos", 1)


def _tail_coefficients(degree: int) -> Any:
    """Of (1 + z) exp(z²/2) Φ(−z), which is nearly flat as a function of t = (z − 5) / (z + 5)."""

    def flat(t: Any) -> Any:
        z = 5 * (1 + t) / (1 - t)
        return (1 + z) * erfcx(z / math.sqrt(2)) / 2

    nodes = np.cos(np.linspace(0, np.pi, 2000)[1:])  # many, so that their roundings average out
    series = Chebyshev.fit(nodes, flat(nodes), degree, domain=[-1, 1])
    series += Chebyshev.fit(nodes, flat(nodes) - series(nodes), degree, domain=[-1, 1])
    return series.convert(kind=Polynomial).coef


_tail_series = _polynomial(_tail_coefficients(11), _tail_coefficients(24))


@jit
def ndtr(x: Any) -> Any:
    z = _clip(absolute(x), 0, 40)
    square = z * z
    correction = 1 - 0.5 * _exact_multiply_add(z, z, -square)  # for what that product lost
    tail = exp(-0.5 * square) * correction * _tail_series((z - 5) / (z + 5)) / (1 + z)
    return where(x < 0, tail, 1 - tail)


@jit
def mix(x: Any, first: int, second: int) -> Any:
    """Dropout's hash, on a vector of uint32."""
    x = (x ^ (x >> 16)) * first
    x = (x ^ (x >> 13)) * second
    return x ^ (x >> 16)
