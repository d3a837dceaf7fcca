"""What is recorded: a step of training, and the passes that change no weight."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from gpunn.engines.ops import Total
from gpunn.formulas.outputs import SIGMOID
from gpunn.formulas.tracing import weighted
from gpunn.layers.backprop import Backward, Tensor, forward

if TYPE_CHECKING:
    from gpunn.engines.recorder import Recorder


def network(ops: Recorder) -> tuple[Tensor, Backward]:
    """The last layer's values, on which the loss puts its own activation, and the backward pass."""
    return forward(ops, ops.architecture.layers, ops.inputs)


def _where_known(ops: Recorder, values: Tensor) -> Tensor:
    if not ops.architecture.ignores_missing:
        return values
    return np.where(np.isnan(ops.targets), 0, values)


def loss(ops: Recorder, u: Tensor, scores: bool = False) -> Tensor:
    """Add the batch's loss to the epoch's total. Returns δ⁽ᴸ⁾, times each row's weight."""
    terms = ops.architecture.objective.terms
    if terms is None:
        return ops.softmax_loss(u, ops.targets, scores)
    parameter = ops.constant("loss_parameter", u.units)
    term, delta = terms(*(u, ops.targets, parameter)[: terms._formula.inputs])
    ops.add_to_total(Total.LOSS, ops.broadcast(_where_known(ops, term), u.units))
    if scores:
        ops.add_to_total(Total.SCORE, _score(ops, u))
    return weighted(ops.broadcast(_where_known(ops, delta), u.units), ops.row_weights)


def _score(ops: Recorder, u: Tensor) -> Tensor:
    """1 for a row whose labels are all right; or for quantities, each output's share of 1 − R²."""
    output = ops.architecture.objective.output
    if output is SIGMOID:
        return ops.sum_units(_where_known(ops, (u > 0) != (ops.targets > 0.5))) == 0
    return _where_known(ops, (output.value(u) - ops.targets) ** 2 * ops.constant("score_scale", u.units))


def training_step(ops: Recorder) -> None:
    ops.gather()
    u, backward = network(ops)
    backward(loss(ops, u))
    ops.update()  # Θ ← Θ − r ∂Loss/∂Θ, or the optimizer's refinement of it


def validation_step(ops: Recorder) -> None:
    ops.gather()
    u, _ = network(ops)
    loss(ops, u, scores=True)


def gradient_step(ops: Recorder) -> None:
    """For L-BFGS, which sums the gradient over all the rows."""
    ops.gather()
    u, backward = network(ops)
    backward(loss(ops, u))
    ops.accumulate()


# With no gather, the caller fills the inputs and targets, and reads what is returned.


def prediction(ops: Recorder) -> list[Tensor]:
    return [network(ops)[0]]


def layer_values(ops: Recorder) -> list[Tensor]:
    """u⁽¹⁾ … u⁽ᴸ⁾, then h⁽¹⁾ … h⁽ᴸ⁻¹⁾, then what `prediction` gives."""
    last, _ = network(ops)
    layers = range(1, ops.architecture.depth + 1)
    return [*(ops.u[layer] for layer in layers), *(ops.h[layer] for layer in layers[:-1]), last]


class HiddenValues(NamedTuple):
    layer: int

    def __call__(self, ops: Recorder) -> list[Tensor]:
        network(ops)
        return [ops.h[self.layer]]


def layer_errors(ops: Recorder) -> list[Tensor]:
    """δ⁽¹⁾ … δ⁽ᴸ⁾. The loss and the gradient are filled in too."""
    u, backward = network(ops)
    backward(loss(ops, u))
    return [ops.delta[layer] for layer in range(1, ops.architecture.depth + 1)]


def input_errors(ops: Recorder) -> list[Tensor]:
    """What `prediction` gives; then the derivative by the inputs, from an error in the targets' place."""
    ops.computes_gradient = False
    u, backward = network(ops)
    return [u, backward(ops.broadcast(ops.targets, u.units))]
