"""The losses: each one's output activation, value and δ⁽ᴸ⁾. Their CUDA twins are in kernels/losses.cuh.

All start from the logits u, (M, K, B). `record(do, u, t, terms, delta, parameter)` writes δ⁽ᴸ⁾, and
terms whose sum over the K outputs is the row's loss.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpunn import checks
from gpunn.engines.numpy.calls import Calls
from gpunn.formulas.activations import sigmoid
from gpunn.layers.architecture import Array


class Output(NamedTuple):
    """An output activation, over axis 1 of NumPy and CuPy arrays alike."""

    name: str  # as scikit-learn's `out_activation_` spells it
    value: Callable[[Array], Array]  # y from u
    slope: Callable[[Array, Array], Array]  # (y, pick): the derivative by u of the output that `pick` marks


def _shifted(u: Array) -> Array:
    return u - u.max(axis=1, keepdims=True)


def _softmax(u: Array) -> Array:
    y = np.exp(_shifted(u))
    y /= y.sum(axis=1, keepdims=True)
    return y


def log_softmax(u: Array) -> Array:
    shifted = _shifted(u)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def log_sigmoid(u: Array) -> Array:
    return np.minimum(u, 0) - np.log1p(np.exp(-np.abs(u)))


IDENTITY = Output("identity", lambda u: u, lambda y, pick: pick)
EXP = Output("exp", np.exp, lambda y, pick: pick * y)
SIGMOID = Output("logistic", lambda u: 1 / (1 + np.exp(-u)), lambda y, pick: pick * y * (1 - y))
SOFTMAX = Output("softmax", _softmax, lambda y, pick: (pick * y).sum(axis=1, keepdims=True) * (pick - y))


class Loss(NamedTuple):
    output: Output
    record: Callable[[Calls, Array, Array, Array, Array, float], None]
    kinked: bool = False  # δ⁽ᴸ⁾ jumps at y = t

    @property
    def classifies(self) -> bool:
        return self.output in (SIGMOID, SOFTMAX)


def _squared_error(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    do(np.square, do(np.subtract, u, t, out=delta), out=terms)  # (y − t)²
    do(np.add, delta, delta, out=delta)  # 2 (y − t)


def _half_squared_error(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    do(np.subtract, u, t, out=delta)  # y − t
    do(np.multiply, do(np.square, delta, out=terms), 0.5, out=terms)  # ½ (y − t)²


def _cross_entropy(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    row, total = do.scratch(u[:, :1], "row"), do.scratch(u[:, :1], "total")
    shifted = do(np.subtract, u, do(np.maximum.reduce, u, out=row, axis=1, keepdims=True), out=terms)
    do(np.add.reduce, do(np.exp, shifted, out=delta), out=total, axis=1, keepdims=True)
    do(np.subtract, do(np.log, total, out=row), shifted, out=terms)
    do(np.multiply, terms, t, out=terms)  # −t log y
    do(np.divide, do(np.add.reduce, t, out=row, axis=1, keepdims=True), total, out=row)
    do(np.subtract, do(np.multiply, delta, row, out=delta), t, out=delta)  # y Σt − t


def _binary_cross_entropy(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    do(np.subtract, do(np.maximum, u, 0.0, out=terms), do(np.multiply, t, u, out=delta), out=terms)
    do(np.exp, do(np.copysign, u, -1.0, out=delta), out=delta)
    do(np.add, terms, do(np.log1p, delta, out=delta), out=terms)  # max(u, 0) − t u + log(1 + exp(−|u|))
    do(np.subtract, sigmoid(do, u, delta), t, out=delta)  # y − t


def _poisson(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    do(np.subtract, do(np.exp, u, out=delta), t, out=delta)  # y − t
    do(np.log, do(np.maximum, t, float(np.finfo(t.dtype).tiny), out=terms), out=terms)  # 0 log 0 = 0
    do(np.multiply, do(np.subtract, terms, u, out=terms), t, out=terms)
    do(np.add, terms, delta, out=terms)  # t log(t / y) + y − t


def _absolute_error(do: Calls, u: Array, t: Array, terms: Array, delta: Array, _: float) -> None:
    do(np.sign, do(np.subtract, u, t, out=terms), out=delta)  # sign(y − t)
    do(np.absolute, terms, out=terms)  # |y − t|


def _huber(do: Calls, u: Array, t: Array, terms: Array, delta: Array, threshold: float) -> None:
    residual = do(np.subtract, u, t, out=terms)
    do(np.minimum, do(np.maximum, residual, -threshold, out=delta), threshold, out=delta)  # y − t, clipped
    do(np.subtract, residual, do(np.multiply, delta, 0.5, out=do.scratch(u)), out=terms)
    do(np.multiply, terms, delta, out=terms)  # δ (y − t − δ / 2)


def _quantile(do: Calls, u: Array, t: Array, terms: Array, delta: Array, quantile: float) -> None:
    residual = do(np.subtract, u, t, out=terms)
    do(np.subtract, do(np.heaviside, residual, quantile, out=delta), quantile, out=delta)  # [y > t] − q
    do(np.multiply, residual, delta, out=terms)  # δ (y − t)


LOSSES = {
    "squared_error": Loss(IDENTITY, _squared_error),
    "cross_entropy": Loss(SOFTMAX, _cross_entropy),
    "binary_cross_entropy": Loss(SIGMOID, _binary_cross_entropy),
    "half_squared_error": Loss(IDENTITY, _half_squared_error),
    "poisson": Loss(EXP, _poisson),
    "absolute_error": Loss(IDENTITY, _absolute_error, kinked=True),
    "huber": Loss(IDENTITY, _huber),
    "quantile": Loss(IDENTITY, _quantile, kinked=True),
}


def loss_parameter(loss: str, quantile: float, huber_delta: float) -> float:
    quantile = checks.number("quantile", quantile, 0, 1, closed="neither")
    huber_delta = checks.number("huber_delta", huber_delta, closed="neither")
    return {"quantile": quantile, "huber": huber_delta}.get(loss, 0.0)
