"""One network, or the mean of several, as an ONNX graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpunn.formulas.activations import LEAK
from gpunn.formulas.losses import LOSSES
from gpunn.layers.architecture import Array
from gpunn.state import State
from gpunn.storage.writing import PathLike, write_atomically

try:
    from onnx import TensorProto, checker, helper, numpy_helper
except ImportError as error:
    raise ImportError('to_onnx needs the onnx package: pip install ".[onnx]".') from error

_OPSET, _IR_VERSION = 17, 8
_MOST_BYTES = 2**31 - 2**20  # of a protocol buffer


class _Graph:
    """`graph("Add", x, array)` adds a node, and gives the name of its result."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype, self.type = dtype, helper.np_dtype_to_tensor_dtype(dtype)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def __call__(self, operator: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"{operator}_{len(self.nodes)}"
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        self.nodes.append(helper.make_node(operator, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any) -> str:
        array = np.array(value, self.dtype) if isinstance(value, float) else np.asarray(value)
        self.constants.append(numpy_helper.from_array(array, f"constant_{len(self.constants)}"))
        return str(self.constants[-1].name)


def _gelu(g: _Graph, u: str) -> str:
    # onnxruntime has Erf in float32 only.
    erf = g("Cast", g("Erf", g("Cast", g("Mul", u, 1 / math.sqrt(2)), to=TensorProto.FLOAT)), to=g.type)
    return g("Mul", g("Mul", u, 0.5), g("Add", erf, 1.0))


_FUNCTIONS: dict[str, Callable[[_Graph, str], str]] = {
    "relu": lambda g, u: g("Relu", u),
    "sigmoid": lambda g, u: g("Sigmoid", u),
    "logistic": lambda g, u: g("Sigmoid", u),
    "tanh": lambda g, u: g("Tanh", u),
    "identity": lambda g, u: u,
    "leaky_relu": lambda g, u: g("Max", u, g("Mul", u, LEAK)),
    "gelu": _gelu,
    "silu": lambda g, u: g("Mul", u, g("Sigmoid", u)),
    "softmax": lambda g, u: g("Softmax", u, axis=-1),
    "exp": lambda g, u: g("Exp", u),
}


def _mean_output(g: _Graph, states: Sequence[State]) -> str:
    """Values are (models, rows, units) throughout."""
    architecture, h = states[0].architecture, "X"
    if states[0].input_scaling is not None:  # in float64, so that a column with a large mean keeps its digits
        scaling = np.stack([state.input_scaling for state in states])
        h = g(
            "Cast",
            g("Mul", g("Sub", g("Cast", h, to=TensorProto.DOUBLE), scaling[:, :1]), scaling[:, 1:]),
            to=g.type,
        )
    layers = architecture.layout.theta(np.stack([state.parameters for state in states]))
    for theta, function in zip(layers, (*architecture.activations, LOSSES[architecture.loss].output.name)):
        h = _FUNCTIONS[function](g, g("Add", g("MatMul", h, theta.mT[:, 1:]), theta.mT[:, :1]))
    if states[0].target_scaling is not None:
        scaling = np.stack([state.target_scaling for state in states]).astype(g.dtype)
        h = g("Add", g("Div", h, scaling[:, 1:]), scaling[:, :1])
    return g("ReduceMean", h, axes=[0], keepdims=0)


def _label_table(classes: Array) -> Array:
    table = np.array(classes.tolist()) if classes.dtype.kind in "OT" else classes
    if table.dtype.kind not in "biufU":
        raise ValueError(f"ONNX cannot express labels such as {classes[0]!r}. Fit on numbers or text.")
    return table.astype(
        {"i": np.int64, "u": np.int64, "f": np.float64, "U": object, "b": bool}[table.dtype.kind]
    )


def _classifier_outputs(g: _Graph, y: str, classes: Array, state: State) -> list[Any]:
    outputs = state.architecture.sizes[-1]
    if outputs > 1 and state.architecture.loss == "binary_cross_entropy":
        g("Cast", g("Greater", y, 0.5), to=TensorProto.INT64, name="label")
        label = helper.make_tensor_value_info("label", TensorProto.INT64, ["rows", outputs])
    else:
        y = g("Concat", g("Sub", 1.0, y), y, axis=1) if outputs == 1 else y
        table = _label_table(np.resize(classes, max(2, outputs)))
        g("Gather", table, g("ArgMax", y, axis=1, keepdims=0), name="label")
        label = helper.make_tensor_value_info("label", helper.np_dtype_to_tensor_dtype(table.dtype), ["rows"])
    g("Identity", y, name="probabilities")
    return [label, helper.make_tensor_value_info("probabilities", g.type, ["rows", max(2, outputs)])]


def export(path: PathLike, states: Sequence[State], classes: Array = None, squeezes: bool = False) -> None:
    """With `squeezes`, a single output is (rows,), as the estimators give it."""
    sizes, g = states[0].architecture.sizes, _Graph(states[0].parameters.dtype)
    if (size := sum(state.parameters.nbytes for state in states)) > _MOST_BYTES:
        raise ValueError(f"The weights take {size:,} bytes, and one ONNX file holds 2 GB. Use save.")
    y = _mean_output(g, states)
    if classes is not None:
        outputs = _classifier_outputs(g, y, np.asarray(classes), states[0])
    elif squeezes and sizes[-1] == 1:
        outputs = [helper.make_tensor_value_info(g("Squeeze", y, np.array([1]), name="y"), g.type, ["rows"])]
    else:
        outputs = [helper.make_tensor_value_info(g("Identity", y, name="y"), g.type, ["rows", sizes[-1]])]
    graph = helper.make_graph(
        g.nodes,
        "gpunn",
        [helper.make_tensor_value_info("X", g.type, ["rows", sizes[0]])],
        outputs,
        g.constants,
    )
    model = helper.make_model(
        graph, producer_name="gpunn", ir_version=_IR_VERSION, opset_imports=[helper.make_opsetid("", _OPSET)]
    )
    checker.check_model(model)
    write_atomically(path, model.SerializeToString())
