"""One network, or the mean of several, as a PyTorch module.

It is made of PyTorch's own classes alone, so it is pickled, scripted and exported without gpunn.
What PyTorch has no layer for becomes a `torch.fx.GraphModule`, whose `code` can be read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from gpunn.data.heads import Head, Quantities
from gpunn.data.labels import Classes
from gpunn.program.formulas.activations import ACTIVATIONS, LEAK
from gpunn.program.formulas.tracing import COMPARISONS
from gpunn.program.grid import Grid
from gpunn.program.layers.backprop import Layer
from gpunn.program.layers.dense import Activate, Dense
from gpunn.program.layers.dropout import Dropout
from gpunn.program.layers.layer_norm import EPSILON, LayerNorm
from gpunn.program.layers.residual import Residual
from gpunn.program.parameters import Array, Parameter
from gpunn.program.state import State
from gpunn.storage.translation import translate
from gpunn.training.ensemble import Ensemble
from gpunn.training.standardizing import too_coarse_for_float32

try:
    import torch
    from torch import fx, nn
except ImportError as error:
    raise ImportError("to_torch and from_torch need PyTorch: pip install torch.") from error


ACTIVATION_MODULES: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "sigmoid": nn.Sigmoid,
    "tanh": nn.Tanh,
    "identity": nn.Identity,
    "leaky_relu": lambda: nn.LeakyReLU(LEAK),
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "elu": nn.ELU,
    "softplus": lambda: nn.Softplus(threshold=40),  # the usual 20 is not exact in float64
    "mish": nn.Mish,
}


def apply_primitive(name: str, *args: Any) -> Any:
    match name:
        case "expit":
            return torch.sigmoid(*args)
        case "ndtr":
            return torch.erfc(args[0] * -(0.5**0.5)) * 0.5
        case "where":
            return torch.where(args[0] != 0, *args[1:])
        case "weighted":
            return torch.where(args[1] == 0, 0.0, args[0] * args[1])
    result = getattr(torch, "eq" if name == "equal" else name)(*args)  # the others have NumPy's names
    return result.type_as(args[0]) if name in COMPARISONS else result


def apply_guarded(name: str, *args: Any) -> Any:
    """The same value, but no gradient flows back from where the value or its slope is not finite.

    Autograd goes through both branches of a `where`, and would multiply the unused one's NaN by 0.
    """
    result = apply_primitive(name, *args)
    if name in ("add", "subtract", "negative", "maximum", "minimum", "where", *COMPARISONS):
        return result  # their gradients are not multiplied by any value
    is_regular = torch.isfinite(args[0] if name == "weighted" else result)
    if name == "sqrt":
        is_regular = is_regular & (result > 0)
    return apply_primitive(name, *(torch.where(is_regular, arg, arg.detach()) for arg in args))


class _Function:
    """A module written as a function of `x`, which is recorded."""

    def __init__(self) -> None:
        self._graph, self._parts = fx.Graph(), nn.Module()
        self._tracer = fx.proxy.GraphAppendingTracer(self._graph)
        self.x: Any = fx.Proxy(self._graph.placeholder("x"), self._tracer)

    def tensor(self, name: str, tensor: torch.Tensor) -> Any:
        """A parameter if it is an `nn.Parameter`, and else a buffer."""
        if isinstance(tensor, nn.Parameter):
            self._parts.register_parameter(name, tensor)
        else:
            self._parts.register_buffer(name, tensor)
        return self._tracer.create_proxy("get_attr", name, (), {})

    def call(self, name: str, module: nn.Module, x: Any) -> Any:
        self._parts.add_module(name, module)
        return self._tracer.create_proxy("call_module", name, (x,), {})

    def giving(self, result: Any, name: str) -> nn.Module:
        self._graph.output(result.node)
        return fx.GraphModule(self._parts, self._graph, name)


class _Layers:
    """Turns a state's layers into modules, in order."""

    def __init__(self, state: State) -> None:
        self._state, self._units = state, state.architecture.sizes[0]
        self._values = dict(
            zip(state.architecture.parameters, state.architecture.layout.views(state.parameters))
        )

    def modules(self, layers: Sequence[Layer]) -> list[nn.Module]:
        return [module for module in map(self._module, layers) if module is not None]

    def _module(self, layer: Layer) -> nn.Module | None:
        match layer:
            case Dense():
                self._units = layer.theta.units
                return self.linear(layer.theta)
            case LayerNorm():
                norm = nn.LayerNorm(self._units, EPSILON)
                norm.weight, norm.bias = self.vector(layer.gain), self.vector(layer.shift)
                return norm
            case Dropout():
                rate = self._state.dropout[layer.number - 1]
                return nn.Dropout(rate) if rate else None
            case Residual():
                function = _Function()
                change = function.call("block", nn.Sequential(*self.modules(layer.layers)), function.x)
                return function.giving(change + function.x, "Residual")
            case Activate():
                name = layer.activation.name
                if name in ACTIVATION_MODULES and layer.activation is ACTIVATIONS[name]:
                    return ACTIVATION_MODULES[name]()
        architecture = self._state.architecture
        is_users = isinstance(layer, Activate) and layer.activation not in ACTIVATIONS.values()
        function = _Recorded(self, architecture.parameters, apply_guarded if is_users else apply_primitive)
        result, self._units = translate(function, architecture, [layer], function.x, self._units)
        return function.giving(result, "Activation" if isinstance(layer, Activate) else type(layer).__name__)

    def vector(self, parameter: Parameter) -> nn.Parameter:
        return nn.Parameter(_tensor(self._values[parameter][:, 0]), bool(parameter.rate))

    def linear(self, theta: Parameter) -> nn.Linear:
        linear = nn.Linear(theta.inputs, theta.units, device="meta")  # so no random numbers are drawn
        linear.weight, linear.bias = (
            nn.Parameter(_tensor(self._values[theta][:, 1:]), bool(theta.rate)),
            self.vector(theta),
        )
        return linear


class _Recorded(_Function):
    """The `Library` for a layer that PyTorch lacks."""

    def __init__(self, layers: _Layers, table: Sequence[Parameter], apply: Callable[..., Any]) -> None:
        super().__init__()
        self._layers, self._table, self._apply = layers, table, apply

    def constant(self, value: float) -> Any:
        return self.x.new_full((), value)

    def primitive(self, name: str, *args: Any) -> Any:
        return self._apply(name, *args)

    def vector(self, parameter: int) -> Any:
        return self.tensor(self._table[parameter].name, self._layers.vector(self._table[parameter]))

    def product(self, parameter: int, h: Any) -> Any:
        return self.call(self._table[parameter].name, self._layers.linear(self._table[parameter]), h)

    def lookup(self, parameter: int, grid: Grid, x: Any) -> Any:
        """Until the last line, values are (…, levels, corners, dimensions), or have 1 for some of those."""
        numbers = self._layers.vector(self._table[parameter])
        table = nn.Parameter(numbers.detach().reshape(-1, grid.features), numbers.requires_grad)
        table = self.tensor("table", table)
        cells = self.tensor("cells", _tensor(grid.resolutions)[:, None, None])
        offsets = self.tensor("offsets", _tensor(grid.corner_offsets()))
        place = x.clamp(0.0, 1.0).unsqueeze(-2).unsqueeze(-2) * cells
        cell = torch.minimum(place.long(), cells - 1)
        weights = torch.where(offsets == 1, place - cell, 1 - (place - cell)).prod(-1, keepdim=True)
        terms = (cell + offsets) * self.tensor("strides", _tensor(grid.strides[:, None]))
        hashed = reduce(torch.bitwise_xor, [terms.select(-1, axis) for axis in range(grid.dimensions)])
        is_hashed = self.tensor("is_hashed", _tensor(grid.is_hashed[:, None]))
        entries = torch.where(is_hashed, hashed % grid.table_size, terms.sum(-1))
        entries = entries + self.tensor("starts", _tensor(grid.starts[:, None]))
        return (torch.embedding(table, entries) * weights).sum(-2).flatten(-2)

    def part(self, x: Any, start: int, stop: int) -> Any:
        return x.narrow(-1, start, stop - start)

    def join(self, *parts: Any) -> Any:
        return torch.cat(parts, dim=-1)

    def sum_units(self, x: Any) -> Any:
        return x.sum(-1, keepdim=True)


def _tensor(array: Array, dtype: Any = None) -> torch.Tensor:
    return torch.from_numpy(np.array(array, dtype, order="C"))


def _standardize(state: State) -> nn.Module:
    """The shift is in float64, so that a column with a large mean keeps its digits."""
    function, (shift, factor) = _Function(), state.input_scaling
    shift = function.tensor("shift", _tensor(shift, np.float64))
    factor = function.tensor("factor", _tensor(factor, state.parameters.dtype))
    return function.giving((function.x - shift).type_as(factor) * factor, "Standardize")


def _output(state: State, head: Head) -> list[nn.Module]:
    """The one module, if any, that leads from the last layer to the prediction."""
    function = _Recorded(_Layers(state), (), apply_guarded)
    name, y = head.output.name, function.x
    is_single = isinstance(head, Classes | Quantities) and head.predicted == 1
    if name == "softmax":
        return [nn.Softmax(dim=-1)]
    if name == "logistic" and not is_single:
        return [nn.Sigmoid()]
    if name == "logistic":
        return [function.giving(torch.sigmoid(torch.cat([-y, y], dim=-1)), "TwoClasses")]
    if name == "exp":
        y = torch.exp(y)
    if state.target_scaling is not None:
        is_coarse = len(too_coarse_for_float32(state.target_scaling))
        shift, factor = _tensor(state.target_scaling, np.float64 if is_coarse else state.parameters.dtype)
        y = y / function.tensor("factor", factor.clone()) + function.tensor("shift", shift.clone())
    if link := head.objective.link:
        y, _ = translate(function, state.architecture, [link], y, head.outputs)
    if head.quantile_ranks is not None:
        ranks = function.tensor("ranks", _tensor(head.quantile_ranks))
        y = y.sort(dim=-1)[0].index_select(-1, ranks)
    if is_single:
        y = y.squeeze(-1)
    return [] if y is function.x else [function.giving(y, "Targets")]


def _sequential(state: State, head: Head) -> nn.Sequential:
    scaling = [] if state.input_scaling is None else [_standardize(state)]
    layers = _Layers(state).modules(state.architecture.layers)
    return nn.Sequential(*scaling, *layers, *_output(state, head))


def to_torch(ensemble: Ensemble) -> Any:
    """An estimator's one output is given as `predict` or `predict_proba` gives it: (rows,) or (rows, 2)."""
    members = [_sequential(state, ensemble.head) for state in ensemble.states]
    if len(members) == 1:
        return members[0].eval()
    function = _Function()
    outputs = [function.call(f"member_{number}", member, function.x) for number, member in enumerate(members)]
    return function.giving(torch.stack(outputs).mean(0), "Ensemble").eval()
