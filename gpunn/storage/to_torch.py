"""One network, or the mean of several, as a PyTorch module.

It is made of PyTorch's own classes alone, so it is pickled, scripted and exported without gpunn.
What PyTorch has no layer for becomes a `torch.fx.GraphModule`, whose `code` can be read.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpunn.formulas.activations import ACTIVATIONS, LEAK
from gpunn.layers.architecture import Array
from gpunn.layers.backprop import Layer
from gpunn.layers.dense import Activate, Dense
from gpunn.layers.dropout import Dropout
from gpunn.layers.layer_norm import EPSILON, LayerNorm
from gpunn.layers.parameters import Parameter
from gpunn.layers.residual import Residual
from gpunn.state import State
from gpunn.storage.translation import translate

try:
    import torch
    from torch import fx, nn
except ImportError as error:
    raise ImportError("to_torch and from_torch need PyTorch: pip install torch.") from error

from gpunn.formulas.printers.torch import apply_primitive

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
        function = _Recorded(self, architecture.parameters)
        result, self._units = translate(function, architecture, [layer], function.x, self._units)
        return function.giving(result, "Activation" if isinstance(layer, Activate) else type(layer).__name__)

    def vector(self, parameter: Parameter) -> nn.Parameter:
        return nn.Parameter(_tensor(self._values[parameter][:, 0]))

    def linear(self, theta: Parameter) -> nn.Linear:
        linear = nn.Linear(theta.inputs, theta.units, device="meta")  # so no random numbers are drawn
        linear.weight, linear.bias = nn.Parameter(_tensor(self._values[theta][:, 1:])), self.vector(theta)
        return linear


class _Recorded(_Function):
    """The `Target` for a layer that PyTorch lacks."""

    def __init__(self, layers: _Layers, table: Sequence[Parameter]) -> None:
        super().__init__()
        self._layers, self._table = layers, table

    def constant(self, value: float) -> Any:
        return self.x.new_full((), value)

    def primitive(self, name: str, *args: Any) -> Any:
        return apply_primitive(name, *args)

    def vector(self, parameter: int) -> Any:
        return self.tensor(self._table[parameter].name, self._layers.vector(self._table[parameter]))

    def product(self, parameter: int, h: Any) -> Any:
        return self.call(self._table[parameter].name, self._layers.linear(self._table[parameter]), h)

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


def _output(state: State, as_estimator: bool) -> list[nn.Module]:
    """The one module, if any, that leads from the last layer to the prediction."""
    architecture, function = state.architecture, _Function()
    name, y = architecture.objective.output.name, function.x
    is_single = as_estimator and architecture.sizes[-1] == 1
    if name == "softmax":
        return [nn.Softmax(dim=-1)]
    if name == "logistic" and not is_single:
        return [nn.Sigmoid()]
    if name == "logistic":
        return [function.giving(torch.sigmoid(torch.cat([-y, y], dim=-1)), "TwoClasses")]
    if name == "exp":
        y = torch.exp(y)
    if state.target_scaling is not None:
        shift, factor = _tensor(state.target_scaling, state.parameters.dtype)
        y = y / function.tensor("factor", factor.clone()) + function.tensor("shift", shift.clone())
    if isinstance(quantiles := architecture.loss_parameter, tuple):
        ranks = function.tensor("ranks", _tensor(np.argsort(np.argsort(quantiles))))
        y = y.sort(dim=-1)[0].index_select(-1, ranks)
    if is_single:
        y = y.squeeze(-1)
    return [] if y is function.x else [function.giving(y, "Targets")]


def _sequential(state: State, as_estimator: bool) -> nn.Sequential:
    scaling = [] if state.input_scaling is None else [_standardize(state)]
    layers = _Layers(state).modules(state.architecture.layers)
    return nn.Sequential(*scaling, *layers, *_output(state, as_estimator))


def to_torch(states: Sequence[State], as_estimator: bool) -> Any:
    """An estimator's one output is given as `predict` or `predict_proba` gives it: (rows,) or (rows, 2)."""
    members = [_sequential(state, as_estimator) for state in states]
    if len(members) == 1:
        return members[0].eval()
    function = _Function()
    outputs = [function.call(f"member_{number}", member, function.x) for number, member in enumerate(members)]
    return function.giving(torch.stack(outputs).mean(0), "Ensemble").eval()
