"""A PyTorch `Sequential` as a `Network`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.heads import Head
from gpunn.estimators.weights import Scaling, read_scaling
from gpunn.network import Network
from gpunn.program.formulas.activations import LEAK
from gpunn.program.layers.layer_norm import EPSILON
from gpunn.program.parameters import Array

# By class: our activation, and the settings that make it ours.
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "ReLU": ("relu", {}),
    "Sigmoid": ("sigmoid", {}),
    "Tanh": ("tanh", {}),
    "LeakyReLU": ("leaky_relu", {"negative_slope": LEAK}),
    "GELU": ("gelu", {"approximate": "none"}),
    "SiLU": ("silu", {}),
    "ELU": ("elu", {"alpha": 1}),
    "Softplus": ("softplus", {"beta": 1}),
    "Mish": ("mish", {}),
    "Softmax": ("softmax", {}),
}
_LOSS_AFTER = {"softmax": "cross_entropy", "sigmoid": "binary_cross_entropy"}
_SETTLED = {"activation", "output_activation", "layer_norm", "residual", "embedding"}
_TAKEN = f"It takes Linear, LayerNorm, Dropout, Identity and {', '.join(_ACTIVATIONS)}"


@dataclass
class _Block:
    """A Linear, with the layers that follow it."""

    linear: Any
    norm: Any = None
    activation: str | None = None
    dropout: float = 0.0


def from_torch(module: Any, *, loss: Any = None, **options: Any) -> Network:
    """A `Network` with copies of the weights of a PyTorch module, which predicts as that does in `eval()`.

    module : torch.nn.Sequential
        Of Linear layers, each perhaps followed by a LayerNorm, an activation that gpunn has, and Dropout.
        The scaling that `to_torch` writes is taken too. First layers that require no gradient stay frozen.
    loss : str, Loss or None
        What further training minimises. By default "cross_entropy" after a Softmax, "binary_cross_entropy"
        after a Sigmoid, and otherwise "squared_error". For a module that gives logits, name the
        cross-entropy: the network then predicts probabilities.
    **options
        Those of `Network` that the module does not settle, such as `frozen_layers` or `device`.
    """
    if settled := sorted(options.keys() & _SETTLED):
        raise ValueError(f"{settled[0]}={options[settled[0]]!r} is for the module to settle. Leave it out.")
    layers, scaling = _layers(module), _Scaling()
    *hidden, last = blocks = _blocks(scaling.strip(layers))
    loss = scaling.loss(loss)
    _check_whole(hidden, last)
    weights = [block.linear.weight for block in blocks]
    sizes = [weights[0].shape[1], *(len(matrix) for matrix in weights)]
    if loss is None:
        loss = _LOSS_AFTER.get(last.activation or "", "squared_error")
    if last.activation == "softmax" and loss != "cross_entropy":
        raise ValueError(
            f"loss={loss!r} cannot follow a Softmax. Use 'cross_entropy', or remove the Softmax."
        )
    if last.activation and _LOSS_AFTER.get(last.activation) != loss:
        options["output_activation"] = last.activation
    options.setdefault("precision", "float64" if weights[0].element_size() == 8 else "float32")
    options.setdefault("dropout", [block.dropout for block in hidden])
    if "frozen_layers" not in options:
        options["frozen_layers"] = _frozen_layers(blocks)
    norms = [block.norm for block in hidden if block.norm is not None]
    activations = [block.activation or "identity" for block in hidden]
    network = Network(sizes, activations, loss, layer_norm=bool(norms), **options)
    values = {f"theta_{number}": _theta(block.linear) for number, block in enumerate(blocks, 1)}
    for number, norm in enumerate(norms, 1):
        values |= {f"gain_{number}": _column(norm.weight, 1.0), f"shift_{number}": _column(norm.bias, 0.0)}
    _fill(network, values)
    scaling.put_into(network)
    return network


def _named_layers(module: Any, name: str) -> Iterator[tuple[str, Any]]:
    from torch import nn

    if module._forward_hooks or module._forward_pre_hooks:
        raise ValueError(
            f"from_torch cannot take {name}, since its hooks may change what it does. Remove them."
        )
    if isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward:
        for number, child in enumerate(module):
            yield from _named_layers(child, f"{name}[{number}]")
    else:
        yield name, module


def _layers(module: Any) -> list[tuple[str, Any]]:
    try:
        from torch import nn
    except ImportError as error:
        raise ImportError("from_torch needs PyTorch: pip install torch.") from error
    if not isinstance(module, nn.Module):
        raise ValueError(f"module is a {type(module).__name__}. Give a torch.nn.Sequential.")
    return list(_named_layers(module, "module"))


def _calls(layer: Any) -> list[str]:
    """The functions that a `torch.fx.GraphModule` calls, in order."""
    nodes = getattr(getattr(layer, "graph", None), "nodes", ())
    return [getattr(node.target, "__name__", node.target) for node in nodes if node.op.startswith("call")]


@dataclass
class _Scaling:
    """What the modules that `to_torch` puts before and after a network's layers do."""

    inputs: Array = None
    targets: Array = None
    own_loss: str | None = None

    def strip(self, layers: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
        """Take those modules in, and return the others."""
        if layers and _calls(first := layers[0][1]) == ["sub", "type_as", "mul"] and _has_scaling(first):
            self.inputs, layers = _scaling(first), layers[1:]
        calls = _calls(last := layers[-1][1]) if layers else []
        if calls == ["neg", "cat", "sigmoid"]:
            self.own_loss = "binary_cross_entropy"
            return layers[:-1]
        scales = ["truediv", "add"] * (bool(calls) and _has_scaling(last))
        if calls and calls == ["exp"] * ("exp" in calls) + scales + ["squeeze"] * ("squeeze" in calls):
            self.targets, self.own_loss = (
                _scaling(last) if scales else None,
                "poisson" if "exp" in calls else None,
            )
            return layers[:-1]
        return layers

    def loss(self, wanted: Any) -> Any:
        if self.own_loss and wanted not in (None, self.own_loss):
            raise ValueError(
                f"loss={wanted!r} cannot follow this module's last layer. Use {self.own_loss!r}."
            )
        return self.own_loss or wanted

    def put_into(self, network: Network) -> None:
        parts = [None if one is None else (one[0], 1 / one[1]) for one in (self.inputs, self.targets)]
        given, state = Scaling(*parts[0] or (None, None), *parts[1] or ()), network._state
        state.input_scaling, state.target_scaling = read_scaling(
            given, Head.of(state.architecture), network.layer_sizes[0]
        )


def _has_scaling(layer: Any) -> bool:
    return dict(layer.named_buffers()).keys() == {"shift", "factor"}


def _scaling(layer: Any) -> Array:
    return np.hstack([_column(layer.shift, 0.0), _column(layer.factor, 1.0)]).T


def _frozen_layers(blocks: list[_Block]) -> int:
    """A module that is frozen as a whole has only been set up for prediction, so none of it counts."""
    parts = [[block.linear, *([] if block.norm is None else [block.norm])] for block in blocks]
    trains = [{weights.requires_grad for part in own for weights in part.parameters()} for own in parts]
    count = next((number for number, flags in enumerate(trains) if True in flags), None)
    if count is not None and any(False in flags for flags in trains[count:]):
        number = next(number for number in range(count, len(trains)) if False in trains[number])
        raise ValueError(
            f"Linear number {number + 1} of the module, or its LayerNorm, has frozen parameters, and "
            "gpunn can "
            "freeze only the first so many whole layers. Say how many with frozen_layers."
        )
    return count or 0


def _blocks(layers: list[tuple[str, Any]]) -> list[_Block]:
    from torch import nn

    blocks: list[_Block] = []
    for name, layer in layers:
        # A subclass may compute anything, so only PyTorch's own class counts.
        kind = type(layer).__name__ if getattr(nn, type(layer).__name__, None) is type(layer) else ""
        if kind == "Identity" or (kind == "Dropout" and not layer.p):
            continue
        if objection := _objection(kind, layer, blocks[-1] if blocks else None):
            shown = f"{type(layer).__name__}({layer.extra_repr()})"
            raise ValueError(f"from_torch cannot take {name}, {shown}. {objection}.")
        if kind == "Linear":
            blocks.append(_Block(layer))
        elif kind == "LayerNorm":
            blocks[-1].norm = layer
        elif kind == "Dropout":
            blocks[-1].dropout = (
                1 - (1 - blocks[-1].dropout) * (1 - layer.p) if blocks[-1].dropout else layer.p
            )
        else:
            blocks[-1].activation = _ACTIVATIONS[kind][0]
    if not blocks:
        raise ValueError("module has no Linear layer. Give a torch.nn.Sequential with at least one.")
    return blocks


def _objection(kind: str, layer: Any, block: _Block | None) -> str | None:
    """Why this layer cannot follow the block so far."""
    if kind not in ("Linear", "LayerNorm", "Dropout", *_ACTIVATIONS):
        return f"{_TAKEN}, in a Sequential"
    if block is None:
        return (
            None if kind == "Linear" else "The first layer must be a Linear: leave out what comes before it"
        )
    units = len(block.linear.weight)
    if block.activation == "softmax":
        return "A Softmax must be the last layer"
    if kind == "Linear":
        return None if layer.weight.shape[1] == units else f"The layer before it has {units} units"
    if kind == "Dropout":
        return None
    if kind == "LayerNorm" and (block.activation or block.norm is not None):
        return "gpunn's layer norm comes straight after a Linear, before the activation"
    if block.activation:
        return "gpunn has one activation after each Linear"
    if kind == "Softmax":
        return None if layer.dim in (1, -1, None) else "It must have dim=-1"
    if kind == "Softplus" and layer.threshold < 20:
        return "It must have a threshold of 20 or more"
    needed = {"eps": EPSILON, "normalized_shape": (units,)} if kind == "LayerNorm" else _ACTIVATIONS[kind][1]
    return next(
        (f"It must have {key}={value!r}" for key, value in needed.items() if getattr(layer, key) != value),
        None,
    )


def _check_whole(hidden: list[_Block], last: _Block) -> None:
    if last.norm is not None or last.dropout:
        kind = "Dropout" if last.dropout else "LayerNorm"
        raise ValueError(f"from_torch cannot take a {kind} after the last Linear. Leave it out.")
    if len({block.norm is None for block in hidden}) > 1:
        raise ValueError(
            "from_torch cannot take a LayerNorm in only some hidden layers. Give all of them one."
        )


def _column(tensor: Any, default: float) -> Array:
    return default if tensor is None else tensor.detach().cpu().double().numpy()[:, None]


def _theta(linear: Any) -> Array:
    weights = linear.weight.detach().cpu().double().numpy()
    return np.hstack([np.broadcast_to(_column(linear.bias, 0.0), (len(weights), 1)), weights])


def _fill(network: Network, values: dict[str, Array]) -> None:
    state = network._state
    layout, state.random_layers = state.architecture.layout, 0
    for parameter, view in zip(layout.parameters, layout.views(state.parameters)):
        if not np.isfinite(values[parameter.name]).all():
            raise ValueError(f"The module's weights for {parameter.name} are not finite. Train it again.")
        view[...] = values[parameter.name]
