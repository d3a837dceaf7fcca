"""Derivatives as targets (Sobolev training). docs/mathematics.md derives this.

A tangent, written u̇ or ḣ, is a value's derivative along one direction of the inputs. A tangent's error, ė, is
the loss's derivative by it. Each layer here pushes tangents forwards and pulls their errors backwards, and
keeps both, since its backward pass needs their products.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpunn.program.architecture import Architecture
from gpunn.program.formulas.outputs import EXP
from gpunn.program.formulas.tracing import Expression, weighted
from gpunn.program.layers.backprop import Layer, Tensor
from gpunn.program.layers.dense import Activate, Dense
from gpunn.program.layers.dropout import Dropout
from gpunn.program.layers.residual import Residual
from gpunn.program.ops import Total
from gpunn.program.recorder import Recorder

MOST_DERIVATIVES = 4096  # of a row: features × outputs
_KEYWORDS = {"LayerNorm": "layer_norm", "Embedding": "embedding", "GridEncoding": "encoding"}


def goes_by_feature(outputs: int, features: int) -> bool:
    """A step takes one more pass for each feature, or else for each output: whichever are fewer."""
    return features < outputs


class _Dense:
    def __init__(self, ops: Recorder, layer: Dense, h: Tensor) -> None:
        self._ops, self._theta = ops, layer.theta
        self.output, self._backward = layer(ops, h)
        self._tangents: list[Tensor] = []
        self._errors: list[Tensor] = []

    def push(self, tangent: Tensor) -> Tensor:
        self._tangents.append(tangent)
        return self._ops.product(self._theta, tangent, biased=False)  # u̇ = Θ ḣ

    def pull(self, error: Tensor) -> Tensor:
        self._errors.append(error)
        return self._ops.transposed_product(self._theta, error)

    def backward(self, delta: Tensor) -> Tensor:
        for tangent, error in zip(self._tangents, self._errors, strict=True):
            self._ops.outer_product(error, tangent, out=self._theta, biased=False)  # δ̇ ḣᵀ
        return self._backward(delta)


class _Activate:
    def __init__(self, ops: Recorder, layer: Activate, u: Tensor) -> None:
        h, self._slope, self._curvature = layer.activation(u)
        self.output = ops.broadcast(h, u.units)
        if isinstance(self._curvature, Expression):  # a smooth a′ is dear, and every pass needs it
            ops.keep(self._slope)
        self._tangents: list[Tensor] = []
        self._errors: list[Tensor] = []

    def push(self, tangent: Tensor) -> Tensor:
        self._tangents.append(tangent)
        return tangent * self._slope  # ḣ = a′(u) ⊙ u̇

    def pull(self, error: Tensor) -> Tensor:
        self._errors.append(error)
        return error * self._slope

    def backward(self, error: Tensor) -> Tensor:
        if not isinstance(self._curvature, Expression) and not self._curvature:
            return error * self._slope
        first, *others = (tangent * e for tangent, e in zip(self._tangents, self._errors, strict=True))
        return error * self._slope + self._curvature * sum(others, first)  # δ gains Σ a″(u) ⊙ u̇ ⊙ ė


class _Dropout:
    def __init__(self, ops: Recorder, layer: Dropout, h: Tensor) -> None:
        self.output, times_mask = layer(ops, h)
        self.push = self.pull = self.backward = times_mask


class _Residual:
    def __init__(self, ops: Recorder, layer: Residual, h: Tensor) -> None:
        self._ops, self._change = ops, Chain(ops, layer.layers, h)
        self.output = self._change.output + h

    def push(self, tangent: Tensor) -> Tensor:
        return self._change.push(tangent) + tangent

    def pull(self, error: Tensor) -> Tensor:
        return self._ops.keep(self._change.pull(error) + error)

    def backward(self, error: Tensor) -> Tensor:
        return self._ops.keep(self._change.backward(error) + error)


# By exact type: a subclass may compute something else.
_WITH_TANGENTS: dict[type, Any] = {Dense: _Dense, Activate: _Activate, Dropout: _Dropout, Residual: _Residual}


class Chain:
    """Layers, one after the other."""

    def __init__(self, ops: Recorder, layers: Sequence[Layer], x: Tensor) -> None:
        self._layers, self.output = [], x
        for layer in layers:
            self._layers.append(_WITH_TANGENTS[type(layer)](ops, layer, self.output))
            self.output = self._layers[-1].output

    def push(self, tangent: Tensor) -> Tensor:
        for layer in self._layers:
            tangent = layer.push(tangent)
        return tangent

    def pull(self, error: Tensor) -> Tensor:
        for layer in reversed(self._layers):
            error = layer.pull(error)
        return error

    def backward(self, error: Tensor) -> Tensor:
        for layer in reversed(self._layers):
            error = layer.backward(error)
        return error


def backward_with_derivatives(
    ops: Any, network: Chain, delta: Tensor, targets: Tensor, weight: float, has_own_units: bool
) -> None:
    """Add weight · Σ (∂y/∂x − targets)² to the loss, and backpropagate that together with δ⁽ᴸ⁾."""
    u, features = network.output, ops.inputs.units
    predicted = targets.units // features  # the first so many outputs
    slope = np.exp(u) if ops.architecture.objective.output is EXP else None  # then y = y′ = y″ = eᵘ

    def error_of(derivatives: Tensor, wanted: Tensor) -> Tensor:
        miss = np.where(np.isnan(wanted), 0, derivatives - wanted)
        share = weight * ops.constant("inverse_loss_factor", 1) if has_own_units else weight
        ops.add_to_total(Total.LOSS, miss * miss * share)
        return weighted(miss * (2 * weight), ops.row_weights)

    def through_output(values: Tensor) -> Tensor:
        return values if slope is None else values * slope

    by_feature = goes_by_feature(predicted, features)
    for number, wanted in enumerate(ops.blocks(targets, features if by_feature else predicted)):
        if by_feature:  # the tangent along one feature is a column of ∂y/∂x
            direction = ops.constant("feature_numbers", features) == number
            tangent = through_output(network.push(direction))
            error = error_of(ops.split(tangent, predicted)[0], wanted)
            error = ops.join(error, ops.broadcast(0, u.units - predicted) if predicted < u.units else None)
            network.pull(through_output(error))
        else:  # the error of one output, pulled back to the inputs, is a row of it
            error = ops.constant("output_numbers", u.units) == number
            tangent = through_output(network.push(error_of(network.pull(through_output(error)), wanted)))
        delta = delta if slope is None else delta + tangent * error
    network.backward(delta)


def check_covered(architecture: Architecture) -> None:
    """Refuse a network whose derivatives cannot be trained, and name the cause."""
    objective, loss = architecture.objective, architecture.loss
    if isinstance(architecture.loss_parameter, tuple):
        raise ValueError(
            f"y_gradients cannot go with quantile={list(architecture.loss_parameter)}, whose outputs are "
            "sorted. Give one quantile."
        )
    if objective.link and not isinstance(loss, str):
        raise ValueError(
            f"y_gradients cannot go with the prediction= of {loss!r}. Leave that out, and give the "
            "derivatives of u."
        )
    _check_layers(architecture.layers)


def _check_layers(layers: Sequence[Layer]) -> None:
    for layer in layers:
        if type(layer) not in _WITH_TANGENTS:
            name = type(layer).__name__
            keyword = f" ({_KEYWORDS[name]})" if name in _KEYWORDS else ""
            raise ValueError(
                f"y_gradients cannot train a network with a {name} layer{keyword}. Leave that layer out, "
                "or fit without y_gradients."
            )
        if isinstance(layer, Residual):
            _check_layers(layer.layers)
        if isinstance(layer, Activate) and len(layer.activation._formula.outputs) < 3:
            raise ValueError(
                f"y_gradients needs the second derivative of the activation {layer.activation.name!r}. "
                "Have its function return a″(u) as a third value."
            )
