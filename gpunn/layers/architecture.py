"""What a network is, apart from its weights: a few settings, and the list of layers that they stand for."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any

from gpunn import checks
from gpunn.formulas.activations import Activation, activation_function, activation_names, read_activation
from gpunn.formulas.losses import LOSSES, Loss, Objective, objective_of
from gpunn.formulas.outputs import IDENTITY
from gpunn.layers.backprop import Layer
from gpunn.layers.dense import Activate, Dense
from gpunn.layers.dropout import Dropout
from gpunn.layers.embedding import Embedding
from gpunn.layers.layer_norm import LayerNorm
from gpunn.layers.parameters import Array as Array
from gpunn.layers.parameters import Layout as Layout
from gpunn.layers.parameters import Parameter
from gpunn.layers.residual import Residual


@dataclass(frozen=True)
class Architecture:
    sizes: tuple[int, ...]  # the features, the hidden layers' units, the outputs
    activations: tuple[str | Activation, ...]  # of layers 1 … L − 1
    loss: str | Loss
    loss_parameter: float | tuple[float, ...] = 0.0  # Huber's threshold, or the quantile, or one an output
    _: KW_ONLY
    output_activation: str | Activation | None = None
    embedding: int = 0  # waves for each feature
    embedded_inputs: int | None = None  # how many of the features, from the first, get waves; all by default
    embedding_rate: float = 1.0  # the factor on the embedding's learning rate
    layer_norm: bool = False
    residual: bool = False
    frozen_layers: int = 0
    ignores_missing: bool = False  # a target that is NaN adds nothing to the loss

    def __post_init__(self) -> None:
        if self.output_activation is not None and self.objective.output is not IDENTITY:
            raise ValueError(
                f"output_activation={self.output_activation!r} cannot go with loss={self.loss!r}, which has "
                f"its own ({self.objective.output.name}). Leave it out, or use loss='squared_error'."
            )
        if self.frozen_layers >= self.depth:
            raise ValueError(
                f"frozen_layers={self.frozen_layers} leaves nothing to train: the network has {self.depth} "
                f"weight matrices. Use 0 to {self.depth - 1}."
            )
        if isinstance(self.loss_parameter, tuple) and len(self.loss_parameter) != self.sizes[-1]:
            raise ValueError(
                f"quantile={list(self.loss_parameter)} needs {len(self.loss_parameter)} outputs, one each, "
                f"and the network has {self.sizes[-1]}. Give as many of both."
            )

    @property
    def depth(self) -> int:
        """L, the number of weight matrices."""
        return len(self.sizes) - 1

    @property
    def objective(self) -> Objective:
        return objective_of(self.loss)

    @property
    def layers(self) -> list[Layer]:
        return _layers(self)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameter table."""
        return self.layout.parameters

    @cached_property
    def layout(self) -> Layout:
        """That of the host state, with no padding."""
        return _layout(self)

    @property
    def n_parameters(self) -> int:
        return self.layout.size

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def unfrozen(self) -> Architecture:
        return replace(self, frozen_layers=0) if self.frozen_layers else self

    def encode(self) -> dict[str, Any]:
        """A plain MLP with built-in formulas comes out as format version 1 has it."""
        options = {
            item.name: getattr(self, item.name)
            for item in fields(self)
            if item.kw_only and getattr(self, item.name) != item.default
        }
        if isinstance(self.output_activation, Activation):
            options["output_activation"] = self.output_activation._encode()
        parameter = self.loss_parameter
        encoded = {
            "sizes": list(self.sizes),
            "activations": [one if isinstance(one, str) else one._encode() for one in self.activations],
            "loss": self.loss if isinstance(self.loss, str) else self.loss._encode(),
            "loss_parameter": list(parameter) if isinstance(parameter, tuple) else parameter,
        }
        names_are_old = all(name in _VERSION_1_NAMES for name in (*self.activations, self.loss))
        if options or not names_are_old or isinstance(parameter, tuple):
            return encoded | options | {"format_version": 2}
        return encoded

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Architecture:
        """Sizes and names end up in generated source, so each is checked."""

        def activation(stored: Any) -> Any:
            return Activation._decode(stored) if isinstance(stored, dict) else stored

        sizes = tuple(checks.whole_number("A layer's size", size) for size in encoded["sizes"])
        activations = activation_names([activation(one) for one in encoded["activations"]], len(sizes) - 2)
        loss, parameter = encoded["loss"], encoded["loss_parameter"]
        output, embedded = activation(encoded.get("output_activation")), encoded.get("embedded_inputs")
        if embedded is not None:
            checks.number(
                "embedded_inputs", checks.whole_number("embedded_inputs", embedded), 1, sizes[0] + 1
            )
        return cls(
            sizes,
            activations,
            Loss._decode(loss) if isinstance(loss, dict) else checks.one_of("loss", loss, LOSSES),
            tuple(map(float, parameter)) if isinstance(parameter, list) else float(parameter),
            output_activation=None if output is None else read_activation("output_activation", output),
            embedding=checks.whole_number("embedding", encoded.get("embedding", 0), 0),
            embedded_inputs=embedded,
            embedding_rate=checks.number("embedding_rate", encoded.get("embedding_rate", 1.0)),
            layer_norm=checks.flag("layer_norm", encoded.get("layer_norm", False)),
            residual=checks.flag("residual", encoded.get("residual", False)),
            frozen_layers=checks.whole_number("frozen_layers", encoded.get("frozen_layers", 0), 0),
            ignores_missing=checks.flag("ignores_missing", encoded.get("ignores_missing", False)),
        )


_VERSION_1_NAMES = frozenset(
    {"relu", "sigmoid", "tanh", "identity", "leaky_relu", "gelu", "silu"}
    | {"squared_error", "half_squared_error", "cross_entropy", "binary_cross_entropy"}
    | {"poisson", "absolute_error", "huber", "quantile"}
)


@lru_cache(maxsize=256)
def _layers(network: Architecture) -> list[Layer]:
    """The one place that lists layers."""
    layers: list[Layer] = []
    inputs = network.sizes[0]
    if network.embedding:
        rate = 0.0 if network.frozen_layers else network.embedding_rate
        embedding = Embedding(inputs, network.embedding, network.embedded_inputs or inputs, rate)
        layers.append(embedding)
        inputs = embedding.units

    for number, (units, activation) in enumerate(zip(network.sizes[1:], network.activations), 1):
        rate = 0.0 if number <= network.frozen_layers else 1.0
        block: list[Layer] = [Dense(number, inputs, units, activation, rate)]
        if network.layer_norm:
            block.append(LayerNorm(number, units, rate))
        block += [Activate(activation_function(activation)), Dropout(number)]
        skips = network.residual and number > 1 and units == inputs
        layers += [Residual(block)] if skips else block
        inputs = units

    last_activation = network.activations[-1] if network.activations else None
    layers.append(Dense(network.depth, inputs, network.sizes[-1], last_activation, 1.0))
    if network.output_activation is not None:
        layers.append(Activate(activation_function(network.output_activation)))
    return layers


@lru_cache(maxsize=256)
def _layout(network: Architecture) -> Layout:
    """Matrices come first, so that a plain MLP's buffer is the start of any other's."""
    table = [parameter for layer in network.layers for parameter in layer.parameters]
    return Layout(tuple(sorted(table, key=lambda parameter: not parameter.inputs)))
