"""The losses. Each takes the last layer's u and the target t, and returns one output's term and δ⁽ᴸ⁾.

A row's loss is the sum of its outputs' terms. A new loss of that kind needs nothing outside this file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunn import checks
from gpunn.formulas.derived import Derived
from gpunn.formulas.outputs import EXP, IDENTITY, SIGMOID, SOFTMAX, Output
from gpunn.formulas.tracing import expit, weighted

Terms = Callable[..., tuple[Any, ...]]


class Loss(Derived):
    """A loss of your own. Pass it wherever a loss's name goes. The model then predicts u itself.

    function : callable
        Takes arrays u and t, the outputs and their targets, and returns each output's loss and that loss's
        derivative by u, in plain NumPy that works on each value by itself. The derivative is checked
        against central differences at once.

    >>> @Loss
    ... def log_cosh(u, t):
    ...     return np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)
    """

    _arguments = ("u", "t")


class Objective(NamedTuple):
    """A loss with the activation that it puts on the output."""

    output: Output
    terms: Derived | None  # None for softmax, whose outputs depend on each other: an op of its own

    @property
    def classifies(self) -> bool:
        return self.output in (SIGMOID, SOFTMAX)


LOSSES = {"cross_entropy": Objective(SOFTMAX, None)}


def built_in(output: Output) -> Callable[[Terms], Terms]:
    """A third argument is given the loss's parameter."""

    def register(function: Any) -> Terms:
        LOSSES[function.__name__] = Objective(output, Loss._built_in(function))
        return function  # type: ignore[no-any-return]

    return register


@built_in(IDENTITY)
def squared_error(u: Any, t: Any) -> tuple[Any, Any]:
    return (u - t) ** 2, 2 * (u - t)


@built_in(IDENTITY)
def half_squared_error(u: Any, t: Any) -> tuple[Any, Any]:
    return (u - t) ** 2 * 0.5, u - t


@built_in(SIGMOID)
def binary_cross_entropy(u: Any, t: Any) -> tuple[Any, Any]:
    """−t log y − (1 − t) log(1 − y), in a form that cannot overflow."""
    return np.maximum(u, 0) - t * u + np.log1p(np.exp(-abs(u))), expit(u) - t


@built_in(EXP)
def poisson(u: Any, t: Any) -> tuple[Any, Any]:
    """t log(t / y) + y − t, where 0 log 0 is 0."""
    delta = np.exp(u) - t
    return weighted(np.log(t) - u, t) + delta, delta


@built_in(IDENTITY)
def absolute_error(u: Any, t: Any) -> tuple[Any, Any]:
    return abs(u - t), np.sign(u - t)


@built_in(IDENTITY)
def huber(u: Any, t: Any, threshold: Any) -> tuple[Any, Any]:
    delta = np.clip(u - t, -threshold, threshold)
    return delta * (u - t - 0.5 * delta), delta


@built_in(IDENTITY)
def quantile(u: Any, t: Any, q: Any) -> tuple[Any, Any]:
    delta = np.heaviside(u - t, q) - q
    return delta * (u - t), delta


def objective_of(loss: str | Loss) -> Objective:
    return LOSSES[loss] if isinstance(loss, str) else Objective(IDENTITY, loss)


def loss_parameter(loss: str | Loss, quantile: Any, huber_delta: float) -> float | tuple[float, ...]:
    """A list of quantiles gives a tuple, with one for each output."""
    huber_delta = checks.number("huber_delta", huber_delta, closed="neither")
    several = np.ndim(quantile) == 1 and len(quantile) > 0
    given = quantile if several else [quantile]
    quantiles = tuple(checks.number("quantile", q, 0, 1, closed="neither") for q in given)
    if loss == "quantile":
        return quantiles if several else quantiles[0]
    return huber_delta if loss == "huber" else 0.0
