"""The options that say what a network is, which `Network` and the estimators share."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.checks import MOST_ENSEMBLE_WEIGHTS, MOST_WEIGHTS
from gpunn.program.architecture import Architecture
from gpunn.program.formulas.activations import Activation, activation_names
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.state import State
from gpunn.training.coordinates import scaling_for_bounds
from gpunn.training.randomness import initial_parameters


@dataclass(frozen=True)
class NetworkOptions:
    """All but the layers' sizes, which an estimator learns from the data, and the loss."""

    activation: Any  # as it was given
    activations: tuple[str | Activation, ...]
    dropout: tuple[float, ...]
    weight_averaging: float
    embedding_scale: float
    layer_options: tuple[tuple[str, Any], ...]  # `Architecture`'s keywords

    @classmethod
    def read(cls, options: dict[str, Any], hidden_layers: int) -> NetworkOptions:
        """From the constructor's arguments, by name."""
        missing = checks.one_of("missing_targets", options["missing_targets"], ("error", "ignore"))
        layer_options = Architecture.read_options(options) | {"ignores_missing": missing == "ignore"}
        checks.whole_number("frozen_layers", options["frozen_layers"], 0, hidden_layers)
        return cls(
            options["activation"],
            activation_names(options["activation"], hidden_layers),
            checks.dropout_rates(options["dropout"], hidden_layers),
            checks.number("weight_averaging", options["weight_averaging"], 0, 1),
            checks.number("embedding_scale", options["embedding_scale"]),
            tuple(layer_options.items()),
        )

    def architecture(
        self, sizes: tuple[int, ...], loss: str | Loss, loss_parameter: Any = 0.0
    ) -> Architecture:
        return Architecture(sizes, self.activations, loss, loss_parameter, **dict(self.layer_options))

    def new_state(self, architecture: Architecture, generator: np.random.RandomState, dtype: Any) -> State:
        parameters = initial_parameters(architecture, self.activation, generator, dtype, self.embedding_scale)
        box = scaling_for_bounds(architecture)
        return State(architecture, parameters, self.dropout, box, weight_averaging=self.weight_averaging)


def read_loss(loss: object, names: Collection[str]) -> str | Loss:
    if isinstance(loss, Loss):
        return loss
    if callable(loss):
        raise ValueError(
            f"loss={loss!r} is not a gpunn.Loss. Wrap in one a function of (u, t) that returns the loss "
            "and its derivative by u."
        )
    return checks.one_of("loss", loss, names)


def with_new_head(state: State, architecture: Architecture, generator: np.random.RandomState) -> State:
    """An untrained state of `architecture`, with all of this one's parameters but the last layer's."""
    check_size("with_new_head", architecture)
    parameters = initial_parameters(architecture, None, generator, state.parameters.dtype)
    old, new = state.architecture.layout.views(state.parameters), architecture.layout.views(parameters)
    for number, (source, destination) in enumerate(zip(old, new), 1):
        if number != architecture.depth:
            destination[...] = source
    fresh = State(architecture, parameters, state.dropout, state.input_scaling, has_new_head=True)
    return replace(fresh, weight_averaging=state.weight_averaging, random_layers=max(1, state.random_layers))


def check_size(name: str, architecture: Architecture, members: int = 1) -> None:
    sizes, weights = architecture.layout.sizes, architecture.n_parameters
    if weights > MOST_WEIGHTS:
        raise ValueError(
            f"{name} gives layers of {sizes[:10]} units, with {weights:,} weights. "
            f"A network has at most {MOST_WEIGHTS:,}: use narrower layers."
        )
    if members * weights > MOST_ENSEMBLE_WEIGHTS:
        raise ValueError(
            f"n_estimators={members} networks of {weights:,} weights each have more than the "
            f"{MOST_ENSEMBLE_WEIGHTS:,} that an ensemble may. Lower n_estimators or {name}."
        )
