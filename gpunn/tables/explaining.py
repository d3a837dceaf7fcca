"""Each column's share of a prediction, by integrated gradients (Sundararajan, Taly and Yan, 2017)."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from gpunn.layers.architecture import Array
from gpunn.tables.encoding import Encoder
from gpunn.tables.mixture import Mixture


def shares(
    mixture: Mixture,
    encoder: Encoder,
    start: Array,
    inputs: Array,
    chosen: Array,
    device: str,
    points: int = 32,
) -> Array:
    """(rows, columns), which add up to each row's `chosen` output less that output at the inputs `start`.

    The gradient is averaged over `points` on the straight line from `start` to the row's inputs.
    """
    if any("sine" in state.architecture.activations for state in mixture.states):
        points *= 2  # such a network's gradient turns about twice as often along the line
    path = inputs - start.astype(np.float64)
    gradients = np.zeros(path.shape)
    for step in (np.arange(points) + 0.5) / points:
        gradients += mixture.gradients(start + step * path, chosen, device)
    by_column = sparse.csr_array(
        (np.ones(encoder.n_inputs), (np.arange(encoder.n_inputs), encoder.sources)),
        (encoder.n_inputs, encoder.width),
    )
    result = (gradients * path / points) @ by_column

    # What the few points miss of the integral is spread over the columns, by the size of their shares.
    ends = mixture.outputs(inputs, device)[np.arange(len(inputs)), chosen]
    missed = ends - mixture.outputs(start[None], device)[0, chosen] - result.sum(axis=1)
    sizes = np.abs(result) + 1e-100 * (np.abs(path) @ by_column)  # where every gradient is 0, by what moved
    return result + missed[:, None] * sizes / sizes.sum(axis=1, keepdims=True).clip(1e-300)


def importances(mixture: Mixture, encoder: Encoder, start: Array, inputs: Array, device: str) -> Array:
    """Each column's mean absolute share, as a part of 1. Several targets or labels take turns."""
    outputs = mixture.architecture.sizes[-1]
    chosen = np.arange(len(inputs)) % outputs
    if mixture.architecture.loss == "cross_entropy":
        chosen = mixture.outputs(inputs, device).argmax(axis=1)
    sizes = np.abs(shares(mixture, encoder, start, inputs, chosen, device, points=4)).mean(axis=0)
    return sizes / (sizes.sum() or 1)
