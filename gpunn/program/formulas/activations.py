"""The activations. Each returns a(u), a′(u) and a″(u); a new one needs nothing outside this file."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.program.formulas.derived import Derived
from gpunn.program.formulas.tracing import expit, ndtr

LEAK = 0.01


class Activation(Derived):
    """An activation of your own. Pass it wherever an activation's name goes.

    function : callable
        Takes an array u and returns a(u) and a′(u), in plain NumPy that works on each value by itself.
        To train with `y_gradients`, it must return a″(u) as a third value. The derivatives are checked
        against central differences at once.

    >>> @Activation
    ... def softsign(u):
    ...     return u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2
    """

    _arguments = ("u",)
    _results = (2, 3)

    def _check_once(self) -> None:
        super()._check_once()
        with np.errstate(all="ignore"):
            if not np.isfinite(self._formula(np.linspace(-30, 30, 601))[0]).any():
                raise ValueError("its value is not finite anywhere from -30 to 30")


ACTIVATIONS: dict[str, Activation] = {}


def built_in(function: Callable[[Any], tuple[Any, Any, Any]]) -> Activation:
    return ACTIVATIONS.setdefault(function.__name__, Activation._built_in(function))


@built_in
def relu(u: Any) -> tuple[Any, Any, Any]:
    return np.maximum(u, 0), u >= 0, 0


@built_in
def sigmoid(u: Any) -> tuple[Any, Any, Any]:
    h = expit(u)
    return h, h * (1 - h), h * (1 - h) * (1 - 2 * h)


@built_in
def tanh(u: Any) -> tuple[Any, Any, Any]:
    h = np.tanh(u)
    return h, 1 - h * h, -2 * h * (1 - h * h)


@built_in
def identity(u: Any) -> tuple[Any, Any, Any]:
    return u, 1, 0


@built_in
def leaky_relu(u: Any) -> tuple[Any, Any, Any]:
    return np.maximum(u, LEAK * u), np.maximum(u >= 0, LEAK), 0


@built_in
def gelu(u: Any) -> tuple[Any, Any, Any]:
    cdf = ndtr(u)
    density = np.exp(u * u * -0.5) * (1 / math.sqrt(2 * math.pi))
    return u * cdf, cdf + u * density, density * (2 - u * u)


@built_in
def silu(u: Any) -> tuple[Any, Any, Any]:
    gate = expit(u)
    return u * gate, gate * (1 + u * (1 - gate)), gate * (1 - gate) * (2 + u * (1 - 2 * gate))


@built_in
def elu(u: Any) -> tuple[Any, Any, Any]:
    below = np.expm1(np.minimum(u, 0))
    return np.maximum(u, 0) + below, below + 1, (below + 1) * (u < 0)


@built_in
def softplus(u: Any) -> tuple[Any, Any, Any]:
    slope = expit(u)
    return np.logaddexp(u, 0), slope, slope * (1 - slope)


@built_in
def mish(u: Any) -> tuple[Any, Any, Any]:
    gate, inner = np.tanh(np.logaddexp(u, 0)), expit(u)
    outer = 1 - gate * gate
    return u * gate, gate + u * outer * inner, outer * inner * (2 + u * (1 - inner - 2 * gate * inner))


@built_in
def sine(u: Any) -> tuple[Any, Any, Any]:
    return np.sin(u), np.cos(u), -np.sin(u)


def activation_function(activation: str | Activation) -> Activation:
    return ACTIVATIONS[activation] if isinstance(activation, str) else activation


def read_activation(name: str, value: object) -> str | Activation:
    """Returns its name in `ACTIVATIONS`, or the user's own `Activation`."""
    if isinstance(value, Activation):
        return value
    if callable(value):
        raise ValueError(
            f"{name}={value!r} is not a gpunn.Activation. Wrap a function that returns a(u) and a′(u) in one."
        )
    known = checks.one_of(name, value, [*ACTIVATIONS, "logistic"])
    return "sigmoid" if known == "logistic" else known


def activation_names(activation: object, hidden_layers: int) -> tuple[str | Activation, ...]:
    """Each hidden layer's activation. The user gives one for all layers, or one for each."""
    if isinstance(activation, str):
        read_activation("activation", activation)  # even where no layer will use it
    given = checks.one_a_layer("activation", activation, hidden_layers)
    return tuple(read_activation("activation", one) for one in given)
