"""The losses. Each takes the last layer's u and the target t, and returns one output's term and δ⁽ᴸ⁾.

A row's loss is the sum of its outputs' terms. A new loss of that kind needs nothing outside this file.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpunn import checks
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.links import Link
from gpunn.program.formulas.outputs import EXP, IDENTITY, SIGMOID, SOFTMAX, Output
from gpunn.program.formulas.own_losses import Loss as Loss
from gpunn.program.formulas.own_losses import RowLoss
from gpunn.program.formulas.tracing import expit, weighted

Terms = Callable[..., tuple[Any, ...]]


class Objective(NamedTuple):
    """A loss with the activation that it puts on the output."""

    output: Output
    terms: Loss | None  # None for softmax, whose outputs depend on each other: an op of its own

    @property
    def classifies(self) -> bool:
        return self.output in (SIGMOID, SOFTMAX)

    @property
    def is_for_amounts(self) -> bool:
        """Such targets have a long tail, which rules R². So they are scored by the deviance explained."""
        return self in (LOSSES["gamma"], LOSSES["tweedie"])

    @property
    def link(self) -> Link | None:
        """What makes the predictions of the outputs, once those are in the data's own units."""
        return self.terms._link if self.terms else None

    @property
    def blocks(self) -> tuple[int, int]:
        """So many outputs go with so many targets."""
        return (self.terms._outputs, self.terms._targets) if self.terms else (1, 1)

    @property
    def is_scored_by_loss(self) -> bool:
        """Nothing says which target an output of a `RowLoss` stands for, unless a `prediction` does."""
        return isinstance(self.terms, RowLoss) and not self.link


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


@built_in(EXP)
def gamma(u: Any, t: Any) -> tuple[Any, Any]:
    """t / y − log(t / y) − 1."""
    ratio = t * np.exp(-u)
    return ratio - np.log(t) + u - 1, 1 - ratio


@built_in(EXP)
def tweedie(u: Any, t: Any, p: Any) -> tuple[Any, Any]:
    """Half the deviance of a variance that grows as yᵖ. It tends to `poisson` at 1 and to `gamma` at 2."""
    rising, falling = np.exp((2 - p) * u), weighted(np.exp((1 - p) * u), t)
    perfect = weighted(np.exp((1 - p) * np.log(t)), t)
    return (rising - perfect) / (2 - p) + (falling - perfect) / (p - 1), rising - falling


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


def gaussian(mean: Any, log_sd: Any, t: Any) -> tuple[Any, Any, Any]:
    """Minus the log of the normal density. The outputs are each target's mean, and then each one's log σ."""
    inverse_sd = np.exp(-log_sd)
    z = (mean - t) * inverse_sd
    return z * z * 0.5 + log_sd + 0.5 * np.log(2 * np.pi), z * inverse_sd, 1 - z * z


GAUSSIAN_MEAN = Link(Formula.trace(lambda mean, log_sd: [mean], 2))
GAUSSIAN_SD = Link(Formula.trace(lambda mean, log_sd: [np.exp(log_sd)], 2))
LOSSES["gaussian"] = Objective(IDENTITY, RowLoss._built_in_blocks(gaussian, 2, GAUSSIAN_MEAN))


def objective_of(loss: str | Loss) -> Objective:
    return LOSSES[loss] if isinstance(loss, str) else Objective(IDENTITY, loss)


def loss_parameter(
    loss: str | Loss, quantile: Any, huber_delta: float, tweedie_power: float
) -> float | tuple[float, ...]:
    """A list of quantiles gives a tuple, with one for each output."""
    huber_delta = checks.number("huber_delta", huber_delta, closed="neither")
    several = np.ndim(quantile) == 1 and len(quantile) > 0
    given = quantile if several else [quantile]
    quantiles = tuple(checks.number("quantile", q, 0, 1, closed="neither") for q in given)
    tweedie_power = checks.number("tweedie_power", tweedie_power, 1, 2, closed="neither")
    if loss == "tweedie":
        return tweedie_power
    if loss == "quantile":
        return quantiles if several else quantiles[0]
    return huber_delta if loss == "huber" else 0.0
