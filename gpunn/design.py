"""The options that `Network` and the estimators share for what a network is, and the state they give."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.formulas.activations import Activation, activation_names, read_activation
from gpunn.formulas.losses import Loss
from gpunn.layers.architecture import Architecture
from gpunn.state import State
from gpunn.training.randomness import initial_parameters


@dataclass(frozen=True)
class Design:
    """All but the layers' sizes, which an estimator learns from the data, and the loss."""

    activation: Any  # as it was given
    activations: tuple[str | Activation, ...]
    dropout: tuple[float, ...]
    weight_averaging: float
    embedding_scale: float
    layer_options: tuple[tuple[str, Any], ...]  # `Architecture`'s keywords

    @classmethod
    def read(cls, options: dict[str, Any], hidden_layers: int) -> Design:
        """From the constructor's arguments, by name."""
        output = options.get("output_activation")
        missing = checks.one_of("missing_targets", options["missing_targets"], ("error", "ignore"))
        layer_options = {
            "output_activation": None if output is None else read_activation("output_activation", output),
            "embedding": checks.whole_number("embedding", options["embedding"], 0, checks.MOST_WAVES),
            "layer_norm": checks.flag("layer_norm", options["layer_norm"]),
            "residual": checks.flag("residual", options["residual"]),
            "frozen_layers": checks.whole_number("frozen_layers", options["frozen_layers"], 0, hidden_layers),
            "ignores_missing": missing == "ignore",
        }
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
        return State(architecture, parameters, self.dropout, weight_averaging=self.weight_averaging)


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
    checks.network_size("with_new_head", architecture)
    parameters = initial_parameters(architecture, None, generator, state.parameters.dtype)
    old, new = state.architecture.layout.views(state.parameters), architecture.layout.views(parameters)
    for number, (source, destination) in enumerate(zip(old, new), 1):
        if number != architecture.depth:
            destination[...] = source
    fresh = State(architecture, parameters, state.dropout, state.input_scaling)
    return replace(fresh, weight_averaging=state.weight_averaging)
