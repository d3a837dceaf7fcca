"""The activations. Each returns a(u) and a′(u); a new one needs nothing outside this file."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.formulas.derived import Derived
from gpunn.formulas.tracing import expit, ndtr

LEAK = 0.01


class Activation(Derived):
    """An activation of your own. Pass it wherever an activation's name goes.

    function : callable
        Takes an array u and returns a(u) and a′(u), in plain NumPy that works on each value by itself.
        The derivative is checked against central differences at once.

    >>> @Activation
    ... def softsign(u):
    ...     return u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2
    """

    _arguments = ("u",)


ACTIVATIONS: dict[str, Activation] = {}


def built_in(function: Callable[[Any], tuple[Any, Any]]) -> Activation:
    return ACTIVATIONS.setdefault(function.__name__, Activation._built_in(function))


@built_in
def relu(u: Any) -> tuple[Any, Any]:
    return np.maximum(u, 0), u >= 0


@built_in
def sigmoid(u: Any) -> tuple[Any, Any]:
    h = expit(u)
    return h, h * (1 - h)


@built_in
def tanh(u: Any) -> tuple[Any, Any]:
    h = np.tanh(u)
    return h, 1 - h * h


@built_in
def identity(u: Any) -> tuple[Any, Any]:
    return u, 1


@built_in
def leaky_relu(u: Any) -> tuple[Any, Any]:
    return np.maximum(u, LEAK * u), np.maximum(u >= 0, LEAK)


@built_in
def gelu(u: Any) -> tuple[Any, Any]:
    cdf = ndtr(u)
    density = np.exp(u * u * -0.5) * (1 / math.sqrt(2 * math.pi))
    return u * cdf, cdf + u * density


@built_in
def silu(u: Any) -> tuple[Any, Any]:
    gate = expit(u)
    return u * gate, gate * (1 + u * (1 - gate))


@built_in
def elu(u: Any) -> tuple[Any, Any]:
    below = np.expm1(np.minimum(u, 0))
    return np.maximum(u, 0) + below, below + 1


@built_in
def softplus(u: Any) -> tuple[Any, Any]:
    return np.logaddexp(u, 0), expit(u)


@built_in
def mish(u: Any) -> tuple[Any, Any]:
    gate = np.tanh(np.logaddexp(u, 0))
    return u * gate, gate + u * (1 - gate * gate) * expit(u)


@built_in
def sine(u: Any) -> tuple[Any, Any]:
    return np.sin(u), np.cos(u)


def activation_function(activation: str | Activation) -> Activation:
    return ACTIVATIONS[activation] if isinstance(activation, str) else activation


def read_activation(name: str, value: object) -> str | Activation:
    """The table's name for it, or the user's own `Activation`."""
    if isinstance(value, Activation):
        return value
    if callable(value):
        raise ValueError(
            f"{name}={value!r} is not a gpunn.Activation. Wrap a function that returns a(u) and a′(u) in one."
        )
    known = checks.one_of(name, value, [*ACTIVATIONS, "logistic"])
    return "sigmoid" if known == "logistic" else known


def activation_names(activation: object, hidden_layers: int) -> tuple[str | Activation, ...]:
    """That of each hidden layer, from one for all or one a layer."""
    if isinstance(activation, str):
        read_activation("activation", activation)  # even where no layer will use it
    given = checks.one_a_layer("activation", activation, hidden_layers)
    return tuple(read_activation("activation", one) for one in given)
