"""The activations that losses put on the output, for predicting from the logits u, (M, K, B)."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpunn.program.parameters import Array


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
