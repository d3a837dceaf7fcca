"""Looking inside a network: every layer's values, backprop's δ and gradients, and the inputs' gradients."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import to_device_of, to_host
from gpunn.engines.device import Device
from gpunn.engines.numpy.feed import scale_into
from gpunn.engines.ops import Total
from gpunn.engines.program import reads
from gpunn.engines.recorder import Step
from gpunn.inference.predictor import Pass, Predictor, place_rows
from gpunn.layers import steps
from gpunn.layers.architecture import Array


@dataclass(frozen=True)
class Forward:
    """u⁽ˡ⁾ and h⁽ˡ⁾ for l = 1 … L, each (rows, units). The last h is the output y."""

    u: list[Array]
    h: list[Array]


@dataclass(frozen=True)
class Backward:
    """The mean loss, each row's own δ⁽ˡ⁾ as (rows, units), and the mean loss's gradients shaped as theta."""

    loss: float
    delta: list[Array]
    gradients: list[Array]


def _place_layers(results: list[Array], layers: list[Array], chunk: slice, X: Any, dtype: Any) -> None:
    for number, values in enumerate(layers):
        rows = values[0, :, : chunk.stop - chunk.start].T.astype(dtype)
        results[number] = place_rows(results[number], chunk, rows, X)


def forward(predictor: Predictor, device: Device, X: Any) -> Forward:
    depth, dtype = predictor.architecture.depth, predictor.output_type(X)
    values: list[Array] = [None] * (2 * depth)
    with device.active(), np.errstate(all="ignore"):
        for chunk, bound in predictor.chunks(device, X, steps.layer_values):
            bound.ops.replay()
            *layers, last = bound.results
            _place_layers(values, [*layers, predictor.outputs(last, dtype)], chunk, X, dtype)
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


def backward_pass(predictor: Predictor, device: Device, X: Any, T: Array) -> tuple[float, list[Array], Array]:
    """The mean loss, each layer's δ, and the mean gradient of every parameter, flat and on the host."""
    architecture, dtype, rows = predictor.architecture, predictor.output_type(X), X.shape[0]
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


def backward(predictor: Predictor, device: Device, X: Any, T: Array) -> Backward:
    loss, delta, gradient = backward_pass(predictor, device, X, T)
    theta = predictor.architecture.layout.theta(gradient.astype(predictor.output_type(X)))
    return Backward(loss, delta, [to_device_of(matrix, X) for matrix in theta])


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


def pull_back(predictor: Predictor, device: Device, X: Any, seed: Callable[[Array, slice], Array]) -> Array:
    """The derivative of one number a row by that row's features, (rows, features).

    `seed(u, chunk)` gives its derivative by the logits u of a chunk of rows, both (M, K, B).
    """
    result = None
    with device.active(), np.errstate(all="ignore"):
        for chunk, bound in predictor.chunks(device, X, steps.input_errors):
            bound.ops.replay()
            u = bound.results[0][:, :, : chunk.stop - chunk.start]
            result = place_rows(result, chunk, _by_features(bound, seed(u, chunk)), X)
    return result


def input_gradients(predictor: Predictor, device: Device, X: Any) -> Array:
    """∂y/∂x as (rows, outputs, features) in the data's own units, for the mean of the models' outputs."""
    architecture, dtype, result = predictor.architecture, predictor.output_type(X), None
    features, outputs, output = architecture.sizes[0], architecture.sizes[-1], architecture.objective.output
    with device.active(), np.errstate(all="ignore"):
        xp = device.xp
        for chunk, bound in predictor.chunks(device, X, steps.input_errors):
            bound.ops.replay()
            u, scaling = bound.results[0][:, :, : chunk.stop - chunk.start], bound.ops.stack.target_scaling
            y, sources = output.value(u), predictor.sources(u)
            spread = np.ones((len(u), outputs)) if scaling is None else 1 / scaling[:, 1]
            # The seed is kept near 1, so that targets in any units stay within float32's range.
            shares = device.reach(spread / spread.max(axis=0) / len(u))[:, :, None]
            rows = xp.empty((u.shape[2], outputs, features), dtype)
            for k in range(outputs):
                pick = (xp.arange(outputs)[:, None] == sources[:, k : k + 1]).astype(y.dtype)
                rows[:, k] = (
                    _by_features(bound, output.slope(y, pick) * shares[:, k : k + 1]) * spread[:, k].max()
                )
            result = place_rows(result, chunk, rows, X)
    return result
