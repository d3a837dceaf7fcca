"""The activations, losses and optimizers on single numbers: twins of their tables, under the same names."""

from __future__ import annotations

import math
from typing import Any

from gpunn.engines.numba.native import jit, power_of_two, typed, width
from gpunn.formulas.activations import LEAK

# The C library's exp and log1p are called a number at a time; these series are vectorised.
_EXP_SINGLE, _EXP_DOUBLE = (tuple(1 / math.factorial(n) for n in range(last, 0, -1)) for last in (7, 13))
_ATANH_SINGLE, _ATANH_DOUBLE = (tuple(2 / n for n in range(last, 0, -2)) for last in (15, 33))


@jit
def _horner(x: Any, coefficients: Any) -> Any:
    total = typed(0, x)
    for coefficient in coefficients:
        total = total * x + typed(coefficient, x)
    return total


@jit
def _exp_parts(x: Any) -> Any:
    """2ᵏ and p, such that eˣ = 2ᵏ (1 + p)."""
    single = width(x) == 4
    lowest, highest = typed(-88.0 if single else -709.0, x), typed(88.7 if single else 709.7, x)
    x = lowest if x < lowest else highest if x > highest else x
    magic = typed(1.5 * (2.0**23 if single else 2.0**52), x)  # adding it rounds to a whole number
    rounded = x * typed(1.4426950408889634, x) + magic
    k = rounded - magic
    r = (x - k * typed(0.693359375, x)) + k * typed(2.1219444005469058e-4, x)  # log 2, in two parts
    return power_of_two(rounded), r * (_horner(r, _EXP_SINGLE) if single else _horner(r, _EXP_DOUBLE))


@jit
def exp(x: Any) -> Any:
    power, p = _exp_parts(x)
    return power * (typed(1, x) + p)


@jit
def _log1p(x: Any) -> Any:
    """For 0 ≤ x ≤ 1, as 2 atanh(x / (2 + x))."""
    s = x / (typed(2, x) + x)
    return s * (_horner(s * s, _ATANH_SINGLE) if width(x) == 4 else _horner(s * s, _ATANH_DOUBLE))


# Activations: u → a(u), a′(u).


@jit
def relu(u: Any) -> Any:
    return (typed(0, u), typed(0, u)) if u < typed(0, u) else (u, typed(1, u))


@jit
def leaky_relu(u: Any) -> Any:
    slope = typed(LEAK, u) if u < typed(0, u) else typed(1, u)
    return u * slope, slope


@jit
def sigmoid(u: Any) -> Any:
    h = typed(1, u) / (typed(1, u) + exp(-u))
    return h, h * (typed(1, u) - h)


@jit
def tanh(u: Any) -> Any:
    power, p = _exp_parts(typed(40, u) if u > typed(20, u) else u + u)
    grown = power * p + (power - typed(1, u))  # exp(2u) − 1, without cancelling near 0
    h = grown / (grown + typed(2, u))
    return h, typed(1, u) - h * h


@jit
def identity(u: Any) -> Any:
    return u, typed(1, u)


@jit
def gelu(u: Any) -> Any:
    cdf = math.erfc(u * typed(-0.7071067811865476, u)) * typed(0.5, u)
    return u * cdf, cdf + u * exp(u * u * typed(-0.5, u)) * typed(0.3989422804014327, u)


@jit
def silu(u: Any) -> Any:
    gate, slope = sigmoid(u)
    return u * gate, gate + u * slope


# Losses that are one term an output: (u, t, parameter) → the term, δ.


@jit
def squared_error(u: Any, t: Any, _: Any) -> Any:
    return (u - t) * (u - t), typed(2, u) * (u - t)


@jit
def half_squared_error(u: Any, t: Any, _: Any) -> Any:
    return (u - t) * (u - t) * typed(0.5, u), u - t


@jit
def binary_cross_entropy(u: Any, t: Any, _: Any) -> Any:
    small, negative = exp(-abs(u)), u < typed(0, u)
    y = (small if negative else typed(1, u)) / (typed(1, u) + small)
    return (typed(0, u) if negative else u) - t * u + _log1p(small), y - t


@jit
def poisson(u: Any, t: Any, _: Any) -> Any:
    delta = exp(u) - t
    return (t * (math.log(t) - u) + delta if t > typed(0, u) else delta), delta


@jit
def absolute_error(u: Any, t: Any, _: Any) -> Any:
    return abs(u - t), typed(u > t, u) - typed(u < t, u)


@jit
def huber(u: Any, t: Any, threshold: Any) -> Any:
    delta = min(max(u - t, -threshold), threshold)
    return delta * (u - t - delta * typed(0.5, u)), delta


@jit
def quantile(u: Any, t: Any, q: Any) -> Any:
    delta = typed(0, u) if u == t else typed(u > t, u) - q
    return delta * (u - t), delta


# Optimizers: move the moments at index i, and return the change of the parameter.


@jit
def sgd(g: Any, first: Any, second: Any, i: int, numbers: Any) -> Any:
    rate, momentum, _, _, _, _, nesterov = numbers
    velocity = first[i] = momentum * first[i] - rate * g
    return momentum * velocity - rate * g if nesterov else velocity


@jit
def adam(g: Any, first: Any, second: Any, i: int, numbers: Any) -> Any:
    rate, beta_1, forget_1, beta_2, forget_2, epsilon, _ = numbers
    m = first[i] = beta_1 * first[i] + forget_1 * g
    v = second[i] = beta_2 * second[i] + forget_2 * (g * g)
    return -rate * (m / (math.sqrt(v) + epsilon))
