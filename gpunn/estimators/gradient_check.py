"""Backprop held against central differences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import to_host
from gpunn.data.heads import Head
from gpunn.engines.device import Device
from gpunn.network import Network
from gpunn.program import steps
from gpunn.program.formulas.tracing import COMPARISONS, Expression, ancestors
from gpunn.program.ops import Total
from gpunn.program.parameters import Array, Layout
from gpunn.program.state import State
from gpunn.program.steps import NetworkRecorder
from gpunn.training import inspection
from gpunn.training.ensemble import Ensemble
from gpunn.training.predictor import Predictor

_STEP = 1e-5
_MOST_OF_A_LAYER = 2048
_STACKED_ELEMENTS = 1 << 22


def check_gradients(net: Network, X: Any, T: Any, gradients: Any = None) -> float:
    """‖backprop − central differences‖ / ‖backprop‖ in float64; under 1e-6 is right.

    Give `gradients` to check your own in the place of backprop's: those of the mean loss, as a list shaped
    as `theta`, or as a dict with any of the entries of `named_parameters`. The divisor is then the
    differences' norm.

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
    ensemble, sizes = Ensemble(Head.of(state.architecture), [state]), np.full(layout.size, _STEP)
    device = ensemble.device_for(net.device, X)
    if gradients is None:
        _, _, derived = inspection.backward_pass(ensemble.predictors[0], device, X, T, np.float64)
    else:  # they are by the weights that users see, and a row with no target does not count
        derived = _flattened(gradients, layout) * (rows.total_weight / len(rows))
        layout.theta(derived)[-1] *= inspection.unscaled_last_layer(ensemble)[0][:, None]
        _shorten_for_raw_inputs(sizes, state)
        (state,) = inspection.on_raw_inputs(ensemble).states

    sampler = np.random.default_rng(0)
    chosen = np.concatenate(
        [a + sampler.permutation(b - a)[:_MOST_OF_A_LAYER] for a, b in pairwise(layout.offsets)]
    )
    chosen = chosen if gradients is None else chosen[~np.isnan(derived[chosen])]
    at_once = int(np.clip(_STACKED_ELEMENTS // layout.size, 1, 256))
    parts = [
        _differences(state, device, X, T, chosen[i : i + at_once], sizes)
        for i in range(0, len(chosen), at_once)
    ]
    measured, smooth = map(np.concatenate, zip(*parts))
    if not smooth.any():
        raise ValueError("Every step crosses a kink, so nothing can be checked. Use other inputs or weights.")
    derived, measured = derived[chosen][smooth], measured[smooth]
    divisor = np.linalg.norm(derived if gradients is None else measured)
    return float(np.linalg.norm(derived - measured) / (divisor or 1.0))


def _flattened(gradients: Any, layout: Layout) -> Array:
    """As one buffer, with NaN for the parameters that are not given."""
    flat = np.full(layout.size, np.nan)
    views, matrices = inspection.by_name(layout, flat), [p.name for p in layout.parameters if p.inputs]
    if isinstance(gradients, list | tuple) and len(gradients) == len(matrices):
        gradients = dict(zip(matrices, gradients))
    if not (isinstance(gradients, Mapping) and gradients):
        raise ValueError(
            f"gradients must be a list of {len(matrices)} matrices shaped as theta, or a dict with any of "
            f"the keys {list(views)}."
        )
    for name, given in gradients.items():
        label = f"The gradient of {checks.one_of('A key of gradients', name, views)}"
        given = to_host(reading.as_numbers(label, given))
        if given.shape != views[name].shape:
            bias = ", with the biases in column 0" * (name in matrices)
            raise ValueError(f"{label} has shape {given.shape}. Give {views[name].shape}{bias}.")
        reading.check_finite(label, given, flat.dtype, nan_advice="Look for a 0 / 0 or a log of 0 in it.")
        views[name][...] = given
    return flat


def _shorten_for_raw_inputs(steps: Array, state: State) -> None:
    """A weight that multiplies a large feature takes a small step, and the other way round."""
    if state.input_scaling is None:
        return
    reach = np.abs(state.input_scaling[0]) + 1 / state.input_scaling[1]
    views = inspection.by_name(state.architecture.layout, steps)
    weights = views["theta_1"][:, 1 : 1 + len(reach)]
    weights /= reach[: weights.shape[1]]
    if "frequency" in views:
        views["frequency"] /= np.resize(reach[: state.architecture.embedded_inputs], len(views["frequency"]))


def _loss_and_sides(ops: NetworkRecorder) -> list[Expression]:
    """A derivative jumps only where a comparison or a sign in it does, so those tell the side of a kink."""
    ops.computes_gradient = False
    u, backward = steps.network(ops)
    in_derivative = ancestors([backward(steps.loss(ops, u))], lambda expression: False)
    return [expression for expression in in_derivative if expression.op in (*COMPARISONS, "sign")]


def _differences(
    state: State, device: Device, X: Any, T: Array, indices: Array, sizes: Array
) -> tuple[Array, Array]:
    """The slope along each of these parameters, and whether it is smooth: a stack of two models for each."""
    count = len(indices)
    moved = np.tile(state.parameters, (2, count, 1))
    moved[:, np.arange(count), indices] += np.array([[1], [-1]]) * sizes[indices]
    predictor = Predictor([replace(state, parameters=row) for row in moved.reshape(2 * count, -1)])
    loss, smooth = np.zeros(2 * count), np.ones(count, bool)
    with device.active(), np.errstate(all="ignore"):
        for chunk, bound in inspection.with_targets(predictor, device, X, T, _loss_and_sides):
            for side in bound.results:
                side = side[:, :, : chunk.stop - chunk.start]
                smooth &= to_host((side[:count] == side[count:]).all(axis=(1, 2)))
            loss += bound.ops.take_totals()[:, Total.LOSS]
    return (loss[:count] - loss[count:]) / (2 * sizes[indices] * X.shape[0]), smooth
