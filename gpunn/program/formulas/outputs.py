"""The activations that losses put on the output, for predicting from the logits u, (M, K, B)."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpunn.program.parameters import Array

_SAFE_LOGIT = 600.0  # in float64, exp neither overflows nor underflows within plus or minus this
_ones = lru_cache(16)(np.ones)


class Output(NamedTuple):
    """An output activation, over axis 1 of NumPy and CuPy arrays alike."""

    name: str  # as scikit-learn's `out_activation_` spells it
    value: Callable[[Array], Array]  # y from u
    slope: Callable[[Array, Array], Array]  # (y, pick): the derivative by u of the output that `pick` marks
    # (u, shares): a quicker way to the networks' mean y for one row on the CPU. It may decline with None.
    mean_of_row: Callable[[Array, Array], Array] | None = None


def _shifted(u: Array) -> Array:
    return u - u.max(axis=1, keepdims=True)


def _softmax(u: Array) -> Array:
    y = np.exp(_shifted(u))
    y /= y.sum(axis=1, keepdims=True)
    return y


def _mean_softmax_of_row(u: Array, shares: Array) -> Array:
    """For so few numbers, NumPy takes longer to set up a reduction or a broadcast than to do a product."""
    logits = u[:, :, 0].astype(np.float64)
    if not np.vdot(logits, logits) < _SAFE_LOGIT**2:  # then the largest must be subtracted first
        return None
    powers = np.exp(logits)
    return (shares.ravel() / powers.dot(_ones(u.shape[1]))).dot(powers)[:, None]


def log_softmax(u: Array) -> Array:
    shifted = _shifted(u)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def log_sigmoid(u: Array) -> Array:
    return np.minimum(u, 0) - np.log1p(np.exp(-np.abs(u)))


IDENTITY = Output("identity", lambda u: u, lambda y, pick: pick)
EXP = Output("exp", np.exp, lambda y, pick: pick * y)
SIGMOID = Output("logistic", lambda u: 1 / (1 + np.exp(-u)), lambda y, pick: pick * y * (1 - y))
SOFTMAX = Output(
    "softmax",
    _softmax,
    lambda y, pick: (pick * y).sum(axis=1, keepdims=True) * (pick - y),
    _mean_softmax_of_row,
)
