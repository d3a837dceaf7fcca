"""What a network is, apart from its weights: a few settings, and the list of layers that they stand for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.program.formulas.activations import (
    Activation,
    activation_function,
    activation_names,
    read_activation,
)
from gpunn.program.formulas.derived import retraced
from gpunn.program.formulas.losses import LOSSES, Objective, objective_of
from gpunn.program.formulas.outputs import IDENTITY
from gpunn.program.formulas.own_losses import Loss, RowLoss
from gpunn.program.grid import Grid
from gpunn.program.layers.backprop import Layer
from gpunn.program.layers.dense import Activate, Dense, SineDense
from gpunn.program.layers.dropout import Dropout
from gpunn.program.layers.embedding import Embedding
from gpunn.program.layers.hash_grid import GridEncoding, HashGrid, read_encoding
from gpunn.program.layers.layer_norm import LayerNorm
from gpunn.program.layers.residual import Residual
from gpunn.program.monotonic import INCREASING_ACTIVATIONS, UNUSED, read_signs, unit_directions, weight_signs
from gpunn.program.parameters import Array, Layout, Parameter

_WEIGHTS_A_CORNER = 64  # reading and updating a grid's entry takes about as long as so many weights do


def _option(default: Any, check: Callable[[str, Any], Any]) -> Any:
    """A field that constructors and model files give by name. `check(name, value)` returns the value."""
    return field(default=default, metadata={"check": check})


def _read_output_activation(name: str, value: Any) -> str | Activation:
    return read_activation(name, Activation._decode(value) if isinstance(value, dict) else value)


def target_columns(loss: str | Loss, loss_parameter: object, outputs: int) -> int:
    """The outputs for a list of quantiles share one target."""
    per_block, targets = objective_of(loss).blocks
    return 1 if isinstance(loss_parameter, tuple) else outputs // per_block * targets


@dataclass(frozen=True)
class Architecture:
    sizes: tuple[int, ...]  # the features, the hidden layers' units, the outputs
    activations: tuple[str | Activation, ...]  # of layers 1 … L − 1
    loss: str | Loss
    loss_parameter: float | tuple[float, ...] = 0.0  # Huber's threshold, Tweedie's power, or quantiles
    _: KW_ONLY
    output_activation: str | Activation | None = _option(None, _read_output_activation)  # noqa: RUF009
    embedding: int = _option(0, partial(checks.whole_number, least=0, most=checks.MOST_FREQUENCIES))
    layer_norm: bool = _option(False, checks.flag)
    residual: bool = _option(False, checks.flag)
    frozen_layers: int = _option(0, partial(checks.whole_number, least=0))
    encoding: HashGrid | None = _option(None, read_encoding)  # noqa: RUF009
    sine_frequency: float | None = _option(None, partial(checks.number, closed="neither"))
    # The constructors have no keywords of these names.
    embedded_inputs: int | None = _option(None, checks.whole_number)  # how many are embedded; None: all
    embedding_rate: float = _option(1.0, checks.number)  # the factor on the embedding's learning rate
    ignores_missing: bool = _option(False, checks.flag)  # a target that is NaN adds nothing to the loss
    monotonic: tuple[int, ...] = _option((), read_signs)  # each input's sign, if any has one

    def __post_init__(self) -> None:
        if self.monotonic:
            self._check_monotonic()
        if self.output_activation is not None and self.objective.output is not IDENTITY:
            raise ValueError(
                f"output_activation={self.output_activation!r} cannot go with loss={self.loss!r}, which has "
                f"its own ({self.objective.output.name}). Leave it out, or use loss='squared_error'."
            )
        if (self.embedded_inputs or 0) > self.sizes[0]:
            raise ValueError(
                f"embedded_inputs={self.embedded_inputs} is more than the {self.sizes[0]} inputs."
            )
        if self.grid and self.embedding:
            raise ValueError(
                f"embedding={self.embedding} cannot go with encoding=HashGrid(...): each takes the inputs "
                "themselves. Leave one of them out."
            )
        if self.sine_frequency and set(self.activations) != {"sine"}:
            raise ValueError(
                f"sine_frequency={self.sine_frequency:g} gives initial weights for layers of sines, and the "
                f"hidden activations are {list(self.activations)}. Use activation='sine', or leave it out."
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
        self._check_blocks()

    def _check_blocks(self) -> None:
        outputs, (wanted, _) = self.sizes[-1], self.objective.blocks
        if isinstance(self.loss, RowLoss) and outputs != wanted:
            raise ValueError(
                f"{self.loss!r} has outputs={wanted}, and the network has {outputs}. Give as many of both."
            )
        if outputs % wanted:
            raise ValueError(
                f"loss={self.loss!r} needs two outputs for each target, and the network has {outputs}. "
                "Give it an even number: the means, and then the logarithms of the standard deviations."
            )
        if isinstance(self.loss, str) and wanted > 1 and self.output_activation is not None:
            raise ValueError(
                f"output_activation={self.output_activation!r} cannot go with loss={self.loss!r}, since it "
                "would bound the standard deviations too. Leave it out, or write a gpunn.RowLoss."
            )

    def _check_monotonic(self) -> None:
        if len(self.monotonic) != self.sizes[0]:
            raise ValueError(f"monotonic has {len(self.monotonic)} signs for {self.sizes[0]} inputs.")
        if self.objective.terms is None:
            raise ValueError("monotonic_cst has no meaning for more than two classes. Leave it out.")
        link = self.objective.link if isinstance(self.loss, Loss) else None
        if isinstance(self.loss, RowLoss) or (link and not link.is_increasing):
            raise ValueError(
                f"monotonic_cst cannot go with {self.loss!r}, whose prediction is not known to rise with its "
                "outputs. Use a built-in loss, or a gpunn.Loss with an increasing prediction."
            )
        if self.encoding:
            raise ValueError("monotonic_cst cannot go with encoding=HashGrid(...). Leave one of them out.")
        for activation in (*self.activations, self.output_activation or "identity"):
            if activation not in INCREASING_ACTIVATIONS:
                raise ValueError(
                    f"monotonic_cst cannot go with activation={activation!r}, which is not known to be "
                    f"increasing. Use one of: {', '.join(INCREASING_ACTIVATIONS)}."
                )
        _signs(self)

    @property
    def signs(self) -> Array:
        """A flat array of the sign that each parameter must keep (see monotonic.py), or None."""
        return _signs(self) if self.monotonic else None

    @property
    def depth(self) -> int:
        """L, the number of weight matrices."""
        return len(self.sizes) - 1

    @property
    def targets(self) -> int:
        return target_columns(self.loss, self.loss_parameter, self.sizes[-1])

    @property
    def predicted(self) -> int:
        """The columns of a prediction."""
        return link.width(self.sizes[-1]) if (link := self.objective.link) else self.sizes[-1]

    def passes(self, gradient_weight: float) -> int:
        """How many times a step goes forwards and backwards."""
        return 1 + bool(gradient_weight) * min(self.sizes[0], self.predicted)

    @property
    def repeats_of_targets(self) -> int:
        """How many outputs share each target.

        A checkpoint's digest of the data counts a target once for each, as in every earlier format.
        """
        return self.sizes[-1] if isinstance(self.loss_parameter, tuple) else 1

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
        """The layout of the parameters in the host's state, which has no padding."""
        return _layout(self)

    @property
    def n_parameters(self) -> int:
        return self.layout.size

    @cached_property
    def grid(self) -> Grid | None:
        return self.encoding._grid(self.sizes[0]) if self.encoding else None

    @cached_property
    def weights_a_row(self) -> int:
        """What one row costs, counted in weights. Of a grid's table it uses only a few entries."""
        corners = self.grid.levels * self.grid.corners if self.grid else 0
        return self.layout.dense_size + _WEIGHTS_A_CORNER * corners

    def __getstate__(self) -> dict[str, Any]:
        return {item.name: getattr(self, item.name) for item in fields(self)}

    def unfrozen(self) -> Architecture:
        return replace(self, frozen_layers=0) if self.frozen_layers else self

    @property
    def functions(self) -> dict[str, Any]:
        """The fields that may hold a user's functions."""
        return {name: getattr(self, name) for name in ("activations", "loss", "output_activation")}

    def retraced(self) -> Architecture:
        """This architecture with the user's functions traced again, in case what they compute has changed."""
        now = {name: retraced(value) for name, value in self.functions.items()}
        return (
            self if all(value is getattr(self, name) for name, value in now.items()) else replace(self, **now)
        )

    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        values = {item: getattr(self, item.name) for item in fields(self) if item.kw_only}
        return {item.name: value for item, value in values.items() if value != item.default}

    @classmethod
    def read_options(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """The options among `given`. They are checked, since sizes and names end up in generated source."""
        values = {item: given.get(item.name, item.default) for item in fields(cls) if item.kw_only}
        return {
            item.name: value if value is item.default else item.metadata["check"](item.name, value)
            for item, value in values.items()
        }

    def encode(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, tuple):
                return [plain(part) for part in value]
            return value._encode() if isinstance(value, Activation | Loss | HashGrid) else value

        required = {item.name: getattr(self, item.name) for item in fields(self) if not item.kw_only}
        return {name: plain(value) for name, value in (required | self.options()).items()}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Architecture:
        sizes = tuple(checks.whole_number("A layer's size", size) for size in encoded["sizes"])
        activations = [Activation._decode(a) if isinstance(a, dict) else a for a in encoded["activations"]]
        loss, parameter = encoded["loss"], encoded["loss_parameter"]
        if "encoding" in encoded:
            encoded = encoded | {"encoding": HashGrid._decode(encoded["encoding"])}
        return cls(
            sizes,
            activation_names(activations, len(sizes) - 2),
            Loss._decode(loss) if isinstance(loss, dict) else checks.one_of("loss", loss, LOSSES),
            tuple(map(float, parameter)) if isinstance(parameter, list) else float(parameter),
            **cls.read_options(encoded),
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
    if network.grid:
        layers.append(GridEncoding(network.grid, 0.0 if network.frozen_layers else 1.0))
        inputs = network.grid.units
    dense: Callable[..., Dense] = Dense
    if network.sine_frequency:
        dense = partial(SineDense, frequency=network.sine_frequency, depth=network.depth)

    for number, (units, activation) in enumerate(zip(network.sizes[1:], network.activations), 1):
        rate = 0.0 if number <= network.frozen_layers else 1.0
        block: list[Layer] = [dense(number, inputs, units, activation, rate)]
        if network.layer_norm:
            block.append(LayerNorm(number, units, rate))
        block += [Activate(activation_function(activation)), Dropout(number)]
        skips = network.residual and number > 1 and units == inputs
        layers += [Residual(block)] if skips else block
        inputs = units

    last_activation = network.activations[-1] if network.activations else None
    layers.append(dense(network.depth, inputs, network.sizes[-1], last_activation, 1.0))
    if network.output_activation is not None:
        layers.append(Activate(activation_function(network.output_activation)))
    return layers


@lru_cache(maxsize=256)
def _layout(network: Architecture) -> Layout:
    """Matrices come first, so that a plain MLP's buffer is the start of any other's."""
    table = dict.fromkeys(parameter for layer in network.layers for parameter in layer.parameters)
    return Layout(tuple(sorted(table, key=lambda parameter: (not parameter.inputs, parameter.is_table))))


@lru_cache(maxsize=16)
def _signs(network: Architecture) -> Array:
    signs, directions = np.zeros(network.n_parameters, np.int8), np.array(network.monotonic)
    values, has_free_inputs = (
        dict(zip(network.parameters, network.layout.views(signs))),
        0 in network.monotonic,
    )

    def constrain(layers: Sequence[Layer], directions: Array) -> Array:
        for layer in layers:
            if isinstance(layer, Residual):  # it adds units of the same directions
                directions = constrain(layer.layers, directions)
            elif isinstance(layer, Dense):
                count, is_last = layer.theta.units, layer.number == network.depth
                units = np.ones(count, int) if is_last else unit_directions(count, has_free_inputs)
                values[layer.theta][:, 1:], directions = weight_signs(units, directions), units
            elif isinstance(layer, Embedding):  # the periodic features of a constrained input go unused
                values[layer.scale][:, 0] = directions != 0
                periodic = np.resize(directions[: layer.embedded], layer.units - len(directions))
                directions = np.r_[directions, UNUSED * (periodic != 0)]
            elif not isinstance(layer, Activate | Dropout):
                raise ValueError(
                    f"monotonic_cst cannot go with {type(layer).__name__}. Leave one of them out."
                )
        return directions

    constrain(network.layers, directions)
    network.layout.theta(signs)[-1][network.predicted :] = 0  # a Gaussian's σ may rise or fall
    return signs
