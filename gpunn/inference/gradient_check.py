"""Backprop held against central differences."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.engines.device import Device
from gpunn.engines.ops import Total
from gpunn.engines.recorder import Recorder
from gpunn.formulas.tracing import COMPARISONS, Expression, ancestors
from gpunn.inference import inspection
from gpunn.inference.predictor import Predictor
from gpunn.layers import steps
from gpunn.layers.architecture import Array
from gpunn.network import Network
from gpunn.state import State

_STEP = 1e-5
_MOST_OF_A_LAYER = 2048
_STACKED_ELEMENTS = 1 << 22


def check_gradients(net: Network, X: Any, T: Any) -> float:
    """‖backprop − central differences‖ / ‖backprop‖ in float64; under 1e-6 is right.

    Steps that cross a kink, as ReLU's at 0, are left out. Of a parameter with more than 2,048 entries,
    a fixed sample of that many is checked. Where the gradient is zero, the difference is not divided.
    """
    if not isinstance(net, Network):
        raise ValueError(
            f"net is a {type(net).__name__}. Pass a gpunn.Network, such as an estimator's network_."
        )
    state = replace(net._current(), parameters=net._current().parameters.astype(np.float64))
    rows = net._read(X, T, None, np.dtype(np.float64))
    X, T, layout = rows.data.X, rows.data.targets, state.architecture.layout
    predictor = Predictor([state])
    device = predictor.device_for(net.device, X)
    _, _, derived = inspection.backward_pass(predictor, device, X, T)

    sampler = np.random.default_rng(0)
    chosen = np.concatenate(
        [a + sampler.permutation(b - a)[:_MOST_OF_A_LAYER] for a, b in pairwise(layout.offsets)]
    )
    at_once = int(np.clip(_STACKED_ELEMENTS // layout.size, 1, 256))
    parts = [
        _differences(state, device, X, T, chosen[i : i + at_once]) for i in range(0, len(chosen), at_once)
    ]
    measured, smooth = map(np.concatenate, zip(*parts))
    if not smooth.any():
        raise ValueError("Every step crosses a kink, so nothing can be checked. Use other inputs or weights.")
    derived, measured = derived[chosen][smooth], measured[smooth]
    return float(np.linalg.norm(derived - measured) / (np.linalg.norm(derived) or 1.0))


def _loss_and_sides(ops: Recorder) -> list[Expression]:
    """A derivative jumps only where a comparison or a sign in it does, so those tell the side of a kink."""
    ops.computes_gradient = False
    u, backward = steps.network(ops)
    in_derivative = ancestors([backward(steps.loss(ops, u))], lambda expression: False)
    return [expression for expression in in_derivative if expression.op in (*COMPARISONS, "sign")]


def _differences(state: State, device: Device, X: Any, T: Array, indices: Array) -> tuple[Array, Array]:
    """The slope along each of these parameters, and whether it is smooth: a stack of two models for each."""
    count = len(indices)
    moved = np.tile(state.parameters, (2, count, 1))
    moved[:, np.arange(count), indices] += np.array([[_STEP], [-_STEP]])
    predictor = Predictor([replace(state, parameters=row) for row in moved.reshape(2 * count, -1)])
    loss, smooth = np.zeros(2 * count), np.ones(count, bool)
    with device.active(), np.errstate(all="ignore"):
        for chunk, bound in inspection.with_targets(predictor, device, X, T, _loss_and_sides):
            for side in bound.results:
                side = side[:, :, : chunk.stop - chunk.start]
                smooth &= to_host((side[:count] == side[count:]).all(axis=(1, 2)))
            loss += bound.ops.take_totals()[:, Total.LOSS]
    return (loss[:count] - loss[count:]) / (2 * _STEP * X.shape[0]), smooth
