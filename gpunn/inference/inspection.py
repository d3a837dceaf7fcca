"""Looking inside a network: every layer's values, backprop's δ and gradients, and the inputs' gradients."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import to_device_of
from gpunn.engines.device import Device
from gpunn.engines.numpy.feed import scale_into
from gpunn.engines.ops import Total
from gpunn.formulas.losses import LOSSES
from gpunn.inference.predictor import Predictor, place_rows
from gpunn.layers import backprop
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


def _place_layers(
    results: list[Array], layers: list[Array], sizes: Any, chunk: slice, X: Any, dtype: Any
) -> None:
    for number, (values, units) in enumerate(zip(layers, sizes)):
        rows = values[0, :units, : chunk.stop - chunk.start].T.astype(dtype)
        results[number] = place_rows(results[number], chunk, rows, X)


def forward(predictor: Predictor, device: Device, X: Any) -> Forward:
    sizes, dtype = predictor.architecture.sizes[1:], predictor.output_type(X)
    result = Forward([None] * len(sizes), [None] * len(sizes))
    with device.active(), np.errstate(all="ignore"):
        for chunk, program in predictor.chunks(device, X, backprop.forward):
            program.ops.replay()
            u, h = program.result
            y = predictor.outputs(u[-1][:, : sizes[-1]], dtype)
            _place_layers(result.u, u[1:], sizes, chunk, X, dtype)
            _place_layers(result.h, [*(layer[:, 1:] for layer in h[1:]), y], sizes, chunk, X, dtype)
    return result


def with_targets(
    predictor: Predictor, device: Device, X: Any, T: Array, record: Any
) -> Iterator[tuple[slice, Any]]:
    """As `Predictor.chunks`, with the targets loaded too and the program replayed."""
    outputs = predictor.architecture.sizes[-1]
    for chunk, program in predictor.chunks(device, X, record):
        ops, t = program.ops, device.reach(T[chunk])
        scaling = None if ops.stack.target_scaling is None else device.reach(ops.stack.target_scaling)
        t = t[:, None] == device.xp.arange(outputs) if t.ndim == 1 else t
        scale_into(ops.targets[:, :outputs, : len(t)].mT, t, scaling)
        ops.count_first(len(t))
        ops.replay()
        yield chunk, program


def backward(predictor: Predictor, device: Device, X: Any, T: Array) -> Backward:
    sizes, dtype, rows = predictor.architecture.sizes[1:], predictor.output_type(X), X.shape[0]
    delta: list[Array] = [None] * len(sizes)
    loss, gradient = 0.0, 0.0
    with device.active():
        for chunk, program in with_targets(predictor, device, X, T, backprop.gradients):
            ops = program.ops
            _place_layers(delta, program.result[1:], sizes, chunk, X, dtype)
            loss += float(ops.take_totals()[0, Total.LOSS])
            gradient = gradient + ops.flat_gradient[0].astype(np.float64)
        gradients = [
            to_device_of((g / rows).astype(dtype), X) for g in ops.stack.layout.trimmed_theta(gradient)
        ]
    return Backward(loss / rows, delta, gradients)


def _record_input_gradients(ops: Any) -> tuple[Array, int, Array, Array]:
    u, h = backprop.forward(ops)
    forward_calls, seed = len(ops.recorded), ops.targets  # free here, and shaped as δ⁽ᴸ⁾
    delta = backprop.backward(ops, u, h, seed)
    features = ops.stack.layout.padded(ops.stack.architecture.sizes[0])
    return u[-1], forward_calls, seed, backprop.error_below(ops, 1, delta[1], features)


def input_gradients(predictor: Predictor, device: Device, X: Any) -> Array:
    """∂y/∂x as (rows, outputs, features), in the data's own units: the recurrence, one layer further."""
    state, dtype, result = predictor.states[0], predictor.output_type(X), None
    sizes, output = state.architecture.sizes, LOSSES[state.architecture.loss].output
    units = np.ones((sizes[-1], sizes[0]))
    if state.input_scaling is not None:
        units = units * state.input_scaling[1]
    if state.target_scaling is not None:
        units = units / state.target_scaling[1][:, None]
    with device.active(), np.errstate(all="ignore"):
        xp = device.xp
        for chunk, program in predictor.chunks(device, X, _record_input_gradients):
            (u, forward_calls, seed, error), count = program.result, chunk.stop - chunk.start
            program.ops.replay()
            y, rows = output.value(u[:, : sizes[-1]]), xp.empty((count, *units.shape), dtype)
            for k in range(sizes[-1]):
                seed[:, : sizes[-1]] = output.slope(
                    y, (xp.arange(sizes[-1]) == k)[None, :, None].astype(y.dtype)
                )
                for call in program.ops.recorded[forward_calls:]:
                    call()
                rows[:, k] = error[0, : sizes[0], :count].T * device.reach(units[k])
            result = place_rows(result, chunk, rows, X)
    return result
