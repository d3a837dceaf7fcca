"""Each primitive of a formula as nodes of an ONNX graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from gpunn.storage.onnx_graph import Graph

_OPERATORS = {
    "negative": "Neg",
    "absolute": "Abs",
    "sign": "Sign",
    "sqrt": "Sqrt",
    "exp": "Exp",
    "log": "Log",
    "sin": "Sin",
    "tanh": "Tanh",
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "maximum": "Max",
    "minimum": "Min",
}
_TAIL_SCALE, _TAIL_DEGREE = 4.0, 24


def _cos(g: Graph, x: str) -> str:
    """1 − 2 sin²(x / 2), since older runtimes have no Cos in float64. Adding π / 2 instead would round x."""
    sine = g("Sin", g("Mul", x, 0.5))
    return g("Sub", 1.0, g("Mul", g("Mul", sine, sine), 2.0))


def _expit(g: Graph, x: str) -> str:
    """1 / (1 + e⁻ˣ). Some runtimes fuse x · Sigmoid(x) into an operator that they lack in float64."""
    return g("Div", 1.0, g("Add", g("Exp", g("Neg", x)), 1.0))


def _expm1(g: Graph, x: str) -> str:
    """tanh(x / 2) · (eˣ + 1), which cancels no digits near 0."""
    return g("Mul", g("Tanh", g("Mul", x, 0.5)), g("Add", g("Exp", x), 1.0))


def _log1p(g: Graph, x: str) -> str:
    """log(1 + x), plus the first-order term for what rounding took from 1 + x."""
    total = g("Add", x, 1.0)
    lost = g("Div", g("Sub", x, g("Sub", total, 1.0)), total)
    return g("Add", g("Log", total), g("Where", g("Less", g("Abs", x), 1.0), lost, 0.0))


@functools.cache
def _tail_polynomial() -> list[float]:
    """p, highest power first, such that Φ(−a) = exp(−a² / 2) · p(t) where t = (a − scale) / (a + scale)."""
    from scipy.special import erfcx

    series = np.polynomial.chebyshev.chebinterpolate(
        lambda t: erfcx(_TAIL_SCALE * (1 + t) / (1 - t) / math.sqrt(2)) / 2, _TAIL_DEGREE
    )
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series)[::-1]]


def _ndtr(g: Graph, x: str) -> str:
    if g.dtype == np.float32:
        return g("Mul", g("Add", g("Erf", g("Div", x, math.sqrt(2))), 1.0), 0.5)
    # onnxruntime has no Erf in float64.
    t = g("Sub", 1.0, g("Div", 2 * _TAIL_SCALE, g("Add", g("Abs", x), _TAIL_SCALE)))
    highest, *others = _tail_polynomial()
    polynomial = g.constant(highest)
    for coefficient in others:
        polynomial = g("Add", g("Mul", polynomial, t), coefficient)
    tail = g("Mul", g("Exp", g("Mul", g("Mul", x, x), -0.5)), polynomial)
    return g("Where", g("Less", x, 0.0), tail, g("Sub", 1.0, tail))


_SPELLED_OUT: dict[str, Callable[..., str]] = {
    "cos": _cos,
    "expit": _expit,
    "expm1": _expm1,
    "log1p": _log1p,
    "ndtr": _ndtr,
    "less": lambda g, x, y: g.cast(g("Less", x, y)),
    "less_equal": lambda g, x, y: g.cast(g("Or", g("Less", x, y), g("Equal", x, y))),
    "equal": lambda g, x, y: g.cast(g("Equal", x, y)),
    "not_equal": lambda g, x, y: g.cast(g("Not", g("Equal", x, y))),
    "where": lambda g, condition, x, y: g("Where", g("Equal", condition, 0.0), y, x),
    "weighted": lambda g, x, weight: g("Where", g("Equal", weight, 0.0), 0.0, g("Mul", x, weight)),
}


def add_primitive(g: Graph, name: str, *args: str) -> str:
    if name == "maximum" and np.array_equal(g.constants.get(args[1], np.nan), 0):
        return g("Relu", args[0])  # which runtimes optimise best
    return g(_OPERATORS[name], *args) if name in _OPERATORS else _SPELLED_OUT[name](g, *args)
