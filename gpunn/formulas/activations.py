"""The hidden activations: a(u) beside a′(u). Their CUDA twins are in kernels/activations.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpunn import checks
from gpunn.engines.numpy.calls import Calls
from gpunn.layers.architecture import Array

LEAK = 0.01


class Activation(NamedTuple):
    value: Callable[[Calls, Array, Array], object]  # (do, u, h): writes h = a(u)
    slope: Callable[[Calls, Array, Array], Array]  # (do, u, h): returns a′(u) in scratch, and writes neither
    kinked: bool = False  # a′ jumps at 0


def _relu(do: Calls, u: Array, h: Array) -> None:
    do(np.maximum, u, do.scratch(u, "zeros"), out=h)  # an array of zeros is vectorised, a scalar is not


def _relu_slope(do: Calls, u: Array, h: Array) -> Array:
    return do.copy(do(np.greater_equal, u, 0.0, out=do.scratch(u, dtype=bool)), out=do.scratch(u))


def _leaky_relu(do: Calls, u: Array, h: Array) -> None:
    do(np.maximum, u, do(np.multiply, u, LEAK, out=h), out=h)


def _leaky_relu_slope(do: Calls, u: Array, h: Array) -> Array:
    return do(np.maximum, _relu_slope(do, u, h), LEAK, out=do.scratch(u))


def sigmoid(do: Calls, u: Array, h: Array) -> Array:
    do(np.exp, do(np.negative, u, out=h), out=h)
    return do(np.reciprocal, do(np.add, h, 1.0, out=h), out=h)


def _sigmoid_slope(do: Calls, u: Array, h: Array) -> Array:
    slope = do(np.square, h, out=do.scratch(u))
    return do(np.subtract, h, slope, out=slope)


def _tanh(do: Calls, u: Array, h: Array) -> None:
    do(np.tanh, u, out=h)


def _tanh_slope(do: Calls, u: Array, h: Array) -> Array:
    slope = do(np.square, h, out=do.scratch(u))
    return do(np.subtract, np.ones((), u.dtype), slope, out=slope)


def _identity(do: Calls, u: Array, h: Array) -> None:
    do(np.positive, u, out=h)


def _identity_slope(do: Calls, u: Array, h: Array) -> Array:
    return np.ones((), u.dtype)


def _normal_cdf(do: Calls, u: Array, out: Array) -> Array:
    from scipy.special import ndtr  # slow to import, and few models need it

    return do(ndtr, u, out=out)


def _gelu(do: Calls, u: Array, h: Array) -> None:
    do(np.multiply, u, _normal_cdf(do, u, h), out=h)  # u Φ(u)


def _gelu_slope(do: Calls, u: Array, h: Array) -> Array:
    slope = do(np.square, u, out=do.scratch(u))  # Φ(u) + u φ(u)
    do(np.exp, do(np.multiply, slope, -0.5, out=slope), out=slope)
    do(np.multiply, do(np.multiply, slope, u, out=slope), 1 / math.sqrt(2 * math.pi), out=slope)
    return do(np.add, slope, _normal_cdf(do, u, do.scratch(u, "gate")), out=slope)


def _silu(do: Calls, u: Array, h: Array) -> None:
    do(np.multiply, u, sigmoid(do, u, h), out=h)  # u σ(u)


def _silu_slope(do: Calls, u: Array, h: Array) -> Array:
    gate = sigmoid(do, u, do.scratch(u, "gate"))  # σ(u) + h (1 − σ(u))
    slope = do(np.subtract, np.ones((), u.dtype), gate, out=do.scratch(u))
    return do(np.add, do(np.multiply, slope, h, out=slope), gate, out=slope)


ACTIVATIONS = {
    "relu": Activation(_relu, _relu_slope, kinked=True),
    "sigmoid": Activation(sigmoid, _sigmoid_slope),
    "tanh": Activation(_tanh, _tanh_slope),
    "identity": Activation(_identity, _identity_slope),
    "leaky_relu": Activation(_leaky_relu, _leaky_relu_slope, kinked=True),
    "gelu": Activation(_gelu, _gelu_slope),
    "silu": Activation(_silu, _silu_slope),
}
_SPELLINGS = {**{name: name for name in ACTIVATIONS}, "logistic": "sigmoid"}


def activation_names(activation: object, hidden_layers: int) -> tuple[str, ...]:
    """The table's name for each hidden layer, from one name or one a layer."""
    if isinstance(activation, str):
        checks.one_of("activation", activation, _SPELLINGS)  # even where no layer will use it
    given = checks.one_a_layer("activation", activation, hidden_layers)
    return tuple(_SPELLINGS[checks.one_of("activation", name, _SPELLINGS)] for name in given)
