"""Looking inside a network: every layer's values, backprop's δ and gradients, and the inputs' gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import namespace, to_device_of, to_host
from gpunn.data.rows import Rows
from gpunn.engines.device import Device
from gpunn.engines.numpy.feed import scale_into
from gpunn.program import steps
from gpunn.program.ops import Total, reads
from gpunn.program.parameters import Array, Layout
from gpunn.program.steps import Step
from gpunn.training.ensemble import Ensemble
from gpunn.training.predictor import Pass, Predictor, place_rows
from gpunn.training.standardizing import rescaled


@dataclass(frozen=True)
class Forward:
    """u⁽ˡ⁾ and h⁽ˡ⁾ for l = 1 … L, each (rows, units). The last h is the output y."""

    u: list[Array]
    h: list[Array]


@dataclass(frozen=True)
class Backward:
    """The mean loss, each row's own δ⁽ˡ⁾ as (rows, units), and the mean loss's gradients shaped as theta.

    `named_gradients` has those of every parameter, named and shaped as `Network.named_parameters` gives them.
    """

    loss: float
    delta: list[Array]
    gradients: list[Array]
    named_gradients: dict[str, Array]


def by_name(layout: Layout, flat: Array) -> dict[str, Array]:
    """Views of each Θ, (units, 1 + inputs), and of each vector, (units,)."""
    views = zip(layout.parameters, layout.views(flat))
    return {parameter.name: view if parameter.inputs else view[:, 0] for parameter, view in views}


def _place_layers(results: list[Array], layers: list[Array], chunk: slice, X: Any, dtype: Any) -> None:
    for number, values in enumerate(layers):
        rows = values[0, :, : chunk.stop - chunk.start].T.astype(dtype)
        results[number] = place_rows(results[number], chunk, rows, X)


def on_raw_inputs(ensemble: Ensemble) -> Ensemble:
    """Its first layer takes the raw inputs, as `theta` does."""
    (state,) = ensemble.states
    if state.input_scaling is None:
        return ensemble
    return Ensemble(ensemble.head, [rescaled(state, None, state.target_scaling)])


def unscaled_last_layer(ensemble: Ensemble) -> tuple[Array, Array]:
    """The factor and the shift from the last layer's u to that of `theta`, which gives unscaled targets."""
    scaling = ensemble.states[0].target_scaling
    ones = np.ones(ensemble.head.outputs)
    if scaling is None or not ensemble.head.can_scale:
        return ones, 0 * ones
    return (1 / scaling[1], scaling[0]) if ensemble.head.can_centre else (ones, -np.log(scaling[1]))


def forward(ensemble: Ensemble, device_name: str, X: Any) -> Forward:
    device, dtype, ensemble = (
        ensemble.device_for(device_name, X),
        ensemble.output_type(X),
        on_raw_inputs(ensemble),
    )
    depth = ensemble.states[0].architecture.depth
    values: list[Array] = [None] * (2 * depth)
    with device.active(), np.errstate(all="ignore"):
        factor, shift = (device.reach(part[:, None]) for part in unscaled_last_layer(ensemble))
        for chunk, bound in ensemble.predictors[0].chunks(device, X, steps.layer_values):
            bound.ops.replay()
            *layers, last = bound.results
            layers[depth - 1] = layers[depth - 1] * factor + shift
            _place_layers(values, [*layers, ensemble.mean(last, dtype)[None]], chunk, X, dtype)
    return Forward(values[:depth], values[depth:])


def with_targets(
    predictor: Predictor, device: Device, X: Any, T: Array, step: Step
) -> Iterator[tuple[slice, Pass]]:
    """As `Predictor.chunks`, with the targets loaded too and the pass replayed."""
    outputs = predictor.architecture.sizes[-1]
    for chunk, bound in predictor.chunks(device, X, step):
        ops, t = bound.ops, device.reach(T[chunk])
        scaling = None if ops.stack.target_scaling is None else device.reach(ops.stack.target_scaling)
        t = t[:, None] == device.xp.arange(outputs) if t.ndim == 1 else t
        scale_into(ops.array(ops.program.targets)[:, :, : len(t)].mT, t, scaling)
        ops.count_first(len(t))
        ops.replay()
        yield chunk, bound


def backward_pass(
    predictor: Predictor, device: Device, X: Any, T: Array, dtype: Any
) -> tuple[float, list[Array], Array]:
    """The mean loss, each layer's δ, and the mean gradient of every parameter, flat and on the host."""
    architecture, rows = predictor.architecture, X.shape[0]
    delta: list[Array] = [None] * architecture.depth
    loss, gradient = 0.0, 0.0
    with device.active(), np.errstate(all="ignore"):
        for chunk, bound in with_targets(predictor, device, X, T, steps.layer_errors):
            _place_layers(delta, bound.results, chunk, X, dtype)
            loss += float(bound.ops.take_totals()[0, Total.LOSS])
            gradient = gradient + bound.ops.flat_gradient[0].astype(np.float64)
        return (
            loss / rows,
            delta,
            bound.ops.stack.layout.convert(to_host(gradient), architecture.layout) / rows,
        )


def backward(ensemble: Ensemble, device_name: str, rows: Rows) -> Backward:
    X, T = rows.data.X, rows.data.targets
    device, dtype, ensemble = (
        ensemble.device_for(device_name, X),
        ensemble.output_type(X),
        on_raw_inputs(ensemble),
    )
    loss, delta, gradient = backward_pass(ensemble.predictors[0], device, X, T, dtype)
    share = len(rows) / (rows.total_weight or 1)  # a row whose targets are all missing does not count
    layout, factor = ensemble.states[0].architecture.layout, unscaled_last_layer(ensemble)[0]
    layout.theta(gradient)[-1] /= factor[:, None]
    delta[-1] /= to_device_of(factor, delta[-1])
    gradient = to_device_of((share * gradient).astype(dtype), X)
    return Backward(share * loss, delta, layout.theta(gradient), by_name(layout, gradient))


def _by_features(bound: Pass, by_u: Array) -> Array:
    """From derivatives by the logits, (M, K, B), to those by the raw features, summed over the models.

    The forward pass has run, so only the ops from the first that reads the error are replayed.
    """
    ops, program, count = bound.ops, bound.ops.program, by_u.shape[2]
    ops.array(program.targets)[:, :, :count] = by_u
    ops.replay(next(number for number, op in enumerate(program.ops) if program.targets in reads(op)))
    by_inputs = bound.results[1][:, :, :count]
    if bound.input_scaling is not None:
        by_inputs = by_inputs * bound.input_scaling[:, 1, :, None]
    return by_inputs.sum(axis=0).T


def _through_link(ensemble: Ensemble, members: slice, u: Array, pick: Array) -> tuple[Array, Array]:
    """The derivative by u of the mean prediction `pick`, as a part of size 1 and each row's size."""
    head, xp = ensemble.head, namespace(u)
    assert head.objective.link
    error = to_device_of(ensemble.shares[members], u) * (xp.arange(head.predicted)[:, None] == pick)
    by_u = head.objective.link.pull_back(ensemble.each(u, members), error)
    if ensemble.scaling is not None:
        by_u = by_u / to_device_of(ensemble.scaling[members, 1, :, None], u)
    size = xp.abs(by_u).max(axis=(0, 1))
    return by_u / xp.where(size > 0, size, 1), size


def input_gradients(ensemble: Ensemble, device_name: str, X: Any, chosen: Array = None) -> Array:
    """The derivative of the mean outputs by X, (rows, outputs, features), in the data's own units.

    With `chosen`, which is one output for each row, it is (rows, 1, features).
    """
    head, dtype, device = ensemble.head, ensemble.output_type(X), ensemble.device_for(device_name, X)
    gains = ensemble.gains_and_offset[0] * np.ones((head.outputs, 1))
    # The errors are kept near 1, so that targets in any units stay within float32's range.
    sizes = np.where(gains.any(axis=0), gains.max(axis=0), 1)
    result = None
    with device.active(), np.errstate(all="ignore"):
        for predictor, members in ensemble.stacks():
            shares, width, own = device.reach(gains[members] / sizes), predictor.architecture.sizes[0], None
            for chunk, bound in predictor.chunks(device, X, steps.input_errors):
                bound.ops.replay()
                u = bound.results[0][:, :, : chunk.stop - chunk.start]
                picks = np.arange(head.predicted)[:, None] if chosen is None else chosen[None, chunk]
                rows = device.xp.zeros((u.shape[2], len(picks), X.shape[1]), dtype)
                for number, pick in enumerate(picks):
                    if head.objective.link:
                        by_u, size = _through_link(ensemble, members, u, device.reach(pick))
                    else:
                        size, pick = device.reach(sizes[pick]), device.reach(pick)
                        by_u = head.pull_back(u, pick) * shares[:, pick, 0][:, None]
                    rows[:, number, :width] = _by_features(bound, by_u) * size.reshape(-1, 1)
                own = place_rows(own, chunk, rows, X)
            result = own if result is None else result + own
    return result
