"""The steps that are recorded for the engines: a training step, and the passes that change no weight."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import numpy as np

from gpunn.program import ops as program
from gpunn.program.architecture import Architecture
from gpunn.program.derivatives import Chain, backward_with_derivatives
from gpunn.program.formulas.outputs import SIGMOID
from gpunn.program.formulas.tracing import weighted
from gpunn.program.layers.backprop import Backward, Tensor, forward
from gpunn.program.ops import (
    Program,
    Style,
    Total,
)
from gpunn.program.optimizers import update_op
from gpunn.program.recorder import Recorder
from gpunn.program.stack import Stack


@dataclass(frozen=True)
class Variant:
    """The properties of a stack that its recorded program depends on."""

    architecture: Architecture
    dropping_layers: tuple[int, ...] = ()
    update: program.Update | None = None
    reduces: bool = False
    has_own_units: bool = False
    gradient_weight: float = 0.0

    @classmethod
    def of(cls, stack: Stack) -> Variant:
        dropping = tuple(layer for layer in range(1, stack.architecture.depth) if stack.drops(layer))
        update = update_op(stack) if stack.optimizer else None
        reduces, has_own_units = stack.all_reduce is not None, stack.own_units is not None
        return cls(stack.architecture, dropping, update, reduces, has_own_units, stack.gradient_weight)


class NetworkRecorder(Recorder):
    """A recorder that knows which network it records. A layer needs only the base class."""

    def __init__(self, variant: Variant, style: Style, targets: int) -> None:
        self.variant, self.architecture = variant, (network := variant.architecture)
        super().__init__(network.parameters, network.sizes[0], targets, style, variant.dropping_layers)


Step: TypeAlias = Callable[[NetworkRecorder], Any]  # one of the functions below


def network(ops: NetworkRecorder) -> tuple[Tensor, Backward]:
    """Returns the last layer's values, before the loss's output activation, and the backward pass."""
    return forward(ops, ops.architecture.layers, ops.inputs)


def _where_known(ops: NetworkRecorder, values: Tensor, *targets: Tensor) -> Tensor:
    if not ops.architecture.ignores_missing:
        return values
    return np.where(reduce(np.maximum, map(np.isnan, targets)), 0, values)


def loss(ops: NetworkRecorder, u: Tensor, scores: bool = False) -> Tensor:
    """Add the batch's loss to the epoch's total. Returns δ⁽ᴸ⁾, times each row's weight."""
    objective, targets = ops.architecture.objective, ops.split(ops.targets, ops.architecture.targets)[0]
    if objective.terms is None:
        return ops.softmax_loss(u, targets, scores)
    if ops.variant.has_own_units:
        u = ops.constant("output_shift", u.units) + ops.constant("output_scale", u.units) * u
    outputs, t = map(ops.blocks, (u, targets), objective.blocks)
    formula, parameter = objective.terms._formula, ops.constant("loss_parameter", u.units)
    results = formula(*(*outputs, *t, parameter)[: formula.inputs])
    term, *deltas = (ops.broadcast(_where_known(ops, x, *t), outputs[0].units) for x in results)
    ops.add_to_total(Total.LOSS, term)
    if scores:
        ops.add_to_total(Total.SCORE, term if objective.is_scored_by_loss else _score(ops, u, term))
    if ops.variant.has_own_units:
        deltas = [ops.join(*deltas) * ops.constant("delta_factor", u.units)]
    return ops.join(*(weighted(delta, ops.row_weights) for delta in deltas))


def _score(ops: NetworkRecorder, u: Tensor, term: Tensor) -> Tensor:
    """1 for a row whose labels are all correct. For quantities, each output's part of 1 − R² or of 1 − D²."""
    objective, t = ops.architecture.objective, ops.targets
    if objective.output is SIGMOID:
        return ops.sum_units(_where_known(ops, (u > 0) != (t > 0.5), t)) == 0
    if objective.is_for_amounts:
        return term * ops.constant("score_scale", u.units)
    y = objective.output.value(u)
    if objective.link:  # the first predictions stand for the first targets
        y = objective.link(ops, y)[0]
        y, t = (ops.split(part, min(y.units, t.units))[0] for part in (y, t))
    return _where_known(ops, (y - t) ** 2 * ops.constant("score_scale", y.units), t)


def _backpropagate(ops: NetworkRecorder) -> None:
    if not (weight := ops.variant.gradient_weight):
        u, backward = network(ops)
        backward(loss(ops, u))
        return
    chain = Chain(ops, ops.architecture.layers, ops.inputs)
    wanted = ops.split(ops.targets, ops.architecture.targets)[1]
    backward_with_derivatives(ops, chain, loss(ops, chain.output), wanted, weight, ops.variant.has_own_units)


def training_step(ops: NetworkRecorder) -> None:
    ops.gather()
    _backpropagate(ops)
    assert ops.variant.update is not None
    ops.update(ops.variant.update, ops.variant.reduces)  # Θ ← Θ − r ∂Loss/∂Θ, or the optimizer's version


def validation_step(ops: NetworkRecorder) -> None:
    ops.gather()
    u, _ = network(ops)
    loss(ops, u, scores=True)


def gradient_step(ops: NetworkRecorder) -> None:
    """For L-BFGS, which sums the gradient over all the rows."""
    ops.gather()
    _backpropagate(ops)
    ops.accumulate()


# The steps below gather no rows. The caller fills the inputs and targets, and reads what is returned.


def prediction(ops: NetworkRecorder) -> list[Tensor]:
    return [network(ops)[0]]


def layer_values(ops: NetworkRecorder) -> list[Tensor]:
    """u⁽¹⁾ … u⁽ᴸ⁾, then h⁽¹⁾ … h⁽ᴸ⁻¹⁾, then what `prediction` gives."""
    last, _ = network(ops)
    layers = range(1, ops.architecture.depth + 1)
    return [*(ops.u[layer] for layer in layers), *(ops.h[layer] for layer in layers[:-1]), last]


@dataclass(frozen=True)
class Gathered:
    """One of these steps with a gather before it, for an engine that fetches the rows itself."""

    step: Step

    def __call__(self, ops: NetworkRecorder) -> Any:
        ops.gather()
        return self.step(ops)


@dataclass(frozen=True)
class HiddenValues:
    layer: int

    def __call__(self, ops: NetworkRecorder) -> list[Tensor]:
        network(ops)
        return [ops.h[self.layer]]


def layer_errors(ops: NetworkRecorder) -> list[Tensor]:
    """δ⁽¹⁾ … δ⁽ᴸ⁾. The loss and the gradient are filled in too."""
    u, backward = network(ops)
    backward(loss(ops, u))
    return [ops.delta[layer] for layer in range(1, ops.architecture.depth + 1)]


def input_errors(ops: NetworkRecorder) -> list[Tensor]:
    """Returns u, and the gradient at the inputs. The targets' buffer holds the error to backpropagate."""
    ops.computes_gradient = False
    u, backward = network(ops)
    return [u, backward(ops.broadcast(ops.targets, u.units))]


@lru_cache(maxsize=512)
def record_variant(step: Step, variant: Variant, style: Style) -> Program:
    architecture = variant.architecture
    derivatives = bool(variant.gradient_weight) * architecture.predicted * architecture.sizes[0]
    targets = architecture.sizes[-1] if step is input_errors else architecture.targets + derivatives
    ops = NetworkRecorder(variant, style, targets)
    return ops.finish(step(ops) or [])


def record(step: Step, stack: Stack, style: Style) -> Program:
    """Programs are cached, so equal steps of equal stacks give the same object."""
    return record_variant(step, Variant.of(stack), style)
