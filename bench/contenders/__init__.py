"""The libraries under comparison, behind one interface. Each is imported only in its own process."""

from itertools import pairwise
from typing import Protocol

import numpy as np

from bench.workloads import WAVES, Array, Workload


class Missing(Exception):
    """The peer is not installed, or not for this device."""


class NotApplicable(Exception):
    """The contender cannot run this model."""


class Contender(Protocol):
    X: Array  # the training rows, where the contender keeps them
    rows: int  # rows trained on in one epoch, summed over the models
    note: str

    def fit(self, epochs: int) -> None:
        """Train from the initial weights, and wait for the device."""

    def predict(self, X: Array) -> Array:
        """Values or labels for rows of `self.X`, left on the device but waited for."""

    def outcome(self, rows: int) -> Array:
        """Every model's predictions of the first rows, on the host; NaN where its outputs are not finite."""


def build(name: str, workload: Workload, X: Array, y: Array, device: str) -> Contender:
    library, _, variant = name.partition("-")
    if library == "torch":
        from bench.contenders.with_torch import Torch

        return Torch(workload, X, y, device, variant)
    if library == "jax":
        from bench.contenders.with_jax import Jax

        return Jax(workload, X, y, device)
    from bench.contenders.estimators import Gpunn, Sklearn

    return Sklearn(workload, X, y) if library == "sklearn" else Gpunn(workload, X, y, device, variant)


def initial_weights(workload: Workload) -> list[Array]:
    """Glorot weights and zero biases, alternating, with a leading axis only where there are many models.

    A modern network then has its embedding's s, g, w and b, and each hidden layer's gain and shift.
    A grid's table comes last.
    """
    rng = np.random.default_rng(0)
    stack = (workload.models,) if workload.models > 1 else ()
    weights = []
    for inputs, units in pairwise(workload.widths):
        uniform = 2 * rng.random((*stack, inputs, units), dtype=np.float32) - 1
        weights.append(uniform * (6 / (inputs + units)) ** 0.5)
        weights.append(np.zeros((*stack, 1, units) if stack else units, np.float32))
    if workload.modern:
        waves = (WAVES, workload.layers[0])
        vectors = [np.ones(waves[1]), np.zeros(waves), rng.normal(0, 0.3, waves), rng.random(waves)]
        for units in workload.layers[1:-1]:
            vectors += [np.ones(units), np.zeros(units)]
        weights += [vector.astype(np.float32) for vector in vectors]
    return [*weights, workload.grid.initial_table(rng)] if workload.grid else weights


def batch_positions(workload: Workload) -> Array:
    """Positions in an epoch's shuffle, shaped (steps, batch) or (steps, models, batch).

    The peers get the cheapest fair schedule: one shuffle an epoch, which each model enters at its own
    place, and no short last batch (those rows are not counted either).
    """
    positions = np.arange(workload.rows // workload.batch * workload.batch, dtype=np.int32)
    if workload.models == 1:
        return positions.reshape(-1, workload.batch)
    offsets = np.arange(workload.models, dtype=np.int32)[:, None] * (workload.rows // workload.models)
    return (positions.reshape(-1, 1, workload.batch) + offsets) % workload.rows


def decide(outputs: Array, regression: bool) -> Array:
    """Values or labels from host outputs. argmax alone would hide a NaN."""
    chosen = outputs[..., 0] if regression else outputs.argmax(axis=-1)
    return np.where(np.isfinite(outputs).all(axis=-1), chosen, np.nan)
