"""Each column's share of a prediction, by integrated gradients (Sundararajan, Taly and Yan, 2017)."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from gpunn.columns.encoding import Encoder
from gpunn.data.labels import Classes
from gpunn.program.parameters import Array
from gpunn.training.ensemble import Ensemble
from gpunn.training.inspection import input_gradients


def shares(
    ensemble: Ensemble,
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
    if any("sine" in state.architecture.activations for state in ensemble.states):
        points *= 2  # such a network's gradient turns about twice as often along the line
    path = inputs - start.astype(np.float64)
    gradients = np.zeros(path.shape)
    for step in (np.arange(points) + 0.5) / points:
        gradients += input_gradients(ensemble, device, start + step * path, chosen)[:, 0]
    # The two columns of a pair of categories each get half of its share.
    places = np.tile(np.arange(encoder.n_inputs), 2), np.append(encoder.sources, encoder.second_sources)
    by_column = sparse.csr_array(
        (np.full(2 * encoder.n_inputs, 0.5), places), (encoder.n_inputs, encoder.width)
    )
    result = (gradients * path / points) @ by_column

    # What the few points miss of the integral is spread over the columns, by the size of their shares.
    ends = ensemble.map(Ensemble.outputs, inputs, device)[np.arange(len(inputs)), chosen]
    missed = ends - ensemble.map(Ensemble.outputs, start[None], device)[0, chosen] - result.sum(axis=1)
    sizes = np.abs(result) + 1e-100 * (np.abs(path) @ by_column)  # where every gradient is 0, by what moved
    return result + missed[:, None] * sizes / sizes.sum(axis=1, keepdims=True).clip(1e-300)


def importances(ensemble: Ensemble, encoder: Encoder, start: Array, inputs: Array, device: str) -> Array:
    """Each column's mean absolute share, as a part of 1. Several targets or labels take turns."""
    head, scaling = ensemble.head, ensemble.head.for_predictions(ensemble.states[0].target_scaling)
    chosen = np.arange(len(inputs)) % head.outputs
    if isinstance(head, Classes) and not head.is_multilabel:
        chosen = ensemble.map(Ensemble.outputs, inputs, device).argmax(axis=1)
    sizes = np.abs(shares(ensemble, encoder, start, inputs, chosen, device, points=4))
    if scaling is not None:  # so that targets in different units count alike
        sizes *= np.nan_to_num(scaling[1], posinf=0)[chosen, None]
    sizes = sizes.mean(axis=0)
    return sizes / (sizes.sum() or 1)
