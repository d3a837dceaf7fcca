"""One network, or the mean of several, as an ONNX graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpunn.errors import warn
from gpunn.formulas.printers.onnx import add_primitive
from gpunn.layers.architecture import Architecture, Array
from gpunn.state import State
from gpunn.storage.onnx_graph import Graph
from gpunn.storage.translation import translate
from gpunn.storage.writing import PathLike

_COARSEST_ROUNDING = 1e-3  # of a column's spread
_OUTPUT_OPERATORS = {"identity": "Identity", "logistic": "Sigmoid", "exp": "Exp", "softmax": "Softmax"}


class _Nodes:
    """The `Target` that adds a stack's forward pass to a graph. Values are (models, rows, units)."""

    def __init__(self, g: Graph, states: Sequence[State]) -> None:
        flat = np.stack([state.parameters for state in states]).astype(g.dtype)
        self._g, self._transposed = g, [view.mT for view in states[0].architecture.layout.views(flat)]

    def constant(self, value: float) -> str:
        return self._g.constant(value)

    def primitive(self, name: str, *args: str) -> str:
        return add_primitive(self._g, name, *args)

    def vector(self, parameter: int) -> str:
        return self._g.constant(self._transposed[parameter])

    def product(self, parameter: int, h: str) -> str:
        theta = self._transposed[parameter]
        return self._g("Add", self._g("MatMul", h, theta[:, 1:]), theta[:, :1])

    def part(self, x: str, start: int, stop: int) -> str:
        return self._g("Slice", x, *np.array([[start], [stop], [-1]], np.int64))

    def join(self, *parts: str) -> str:
        return self._g("Concat", *parts, axis=-1)

    def sum_units(self, x: str) -> str:
        return self._g.sum(x, axis=2, keepdims=True)


def stack_logits(g: Graph, states: Sequence[State], x: str) -> str:
    """The last layer of networks of one architecture, (models, rows, outputs), from x, (rows, inputs)."""
    architecture = states[0].architecture
    if states[0].input_scaling is not None:  # in float64, so that a column with a large mean keeps its digits
        scaling = np.stack([state.input_scaling for state in states]).astype(np.float64)
        x = g("Mul", g("Sub", g.cast(x, np.float64), scaling[:, :1]), scaling[:, 1:])
    u, _ = translate(_Nodes(g, states), architecture, architecture.layers, g.cast(x), architecture.sizes[0])
    return str(u)


def stack_outputs(g: Graph, states: Sequence[State], x: str) -> str:
    """What they predict, likewise: probabilities, or targets in their own units."""
    architecture = states[0].architecture
    operator = _OUTPUT_OPERATORS[architecture.objective.output.name]
    u = stack_logits(g, states, x)
    y = g(operator, u, axis=2) if operator == "Softmax" else g(operator, u)
    if states[0].target_scaling is not None:
        scaling = np.stack([state.target_scaling for state in states]).astype(g.dtype)
        y = g("Add", g("Div", y, scaling[:, 1:]), scaling[:, :1])
    if isinstance(quantiles := architecture.loss_parameter, tuple):
        ascending, _ = g.several("TopK", [y, np.array([len(quantiles)], np.int64)], ["", ""], largest=0)
        y = g("Gather", ascending, np.argsort(np.argsort(quantiles)), axis=2)
    return y


def _label_table(classes: Array) -> Array:
    table = np.array(classes.tolist()) if classes.dtype.kind in "OT" else classes
    if table.dtype.kind in "biufU":
        whole = np.uint64 if table.dtype.kind == "u" and table.max() >= 2**63 else np.int64
        table = table.astype({"f": np.float64, "U": object, "b": bool}.get(table.dtype.kind, whole))
        if table.tolist() == classes.tolist():
            return table
    raise ValueError(
        f"ONNX cannot express labels such as {classes[-1]!r}. Fit on text, or on numbers of one 64-bit type."
    )


def decide(g: Graph, y: str, architecture: Architecture, classes: Array) -> tuple[str, str]:
    """A classifier's labels and probabilities, from its mean output y, (rows, outputs)."""
    outputs = architecture.sizes[-1]
    if is_multilabel(architecture):
        return g.cast(g("Greater", y, 0.5), np.int64), y
    probabilities = g("Concat", g("Sub", 1.0, y), y, axis=1) if outputs == 1 else y
    table = _label_table(np.resize(classes, max(2, outputs)))
    return g("Gather", table, g("ArgMax", probabilities, axis=1, keepdims=0)), probabilities


def is_multilabel(architecture: Architecture) -> bool:
    return architecture.sizes[-1] > 1 and architecture.loss == "binary_cross_entropy"


def add_outputs(
    g: Graph, y: str, architecture: Architecture, classes: Array = None, squeezes: bool = True
) -> None:
    """Declare `label` and `probabilities`, or else `y`, which is (rows,) for one output if it `squeezes`."""
    outputs = architecture.sizes[-1]
    if classes is not None:
        classes = np.asarray(classes)
        label, probabilities = decide(g, y, architecture, classes)
        if is_multilabel(architecture):
            g.output(label, "label", np.int64, outputs)
        else:
            g.output(label, "label", _label_table(classes).dtype)
        g.output(probabilities, "probabilities", g.dtype, max(2, outputs))
    elif squeezes and outputs == 1:
        g.output(g("Reshape", y, np.array([-1], np.int64)), "y", g.dtype)
    else:
        g.output(y, "y", g.dtype, outputs)


def warn_of_rounding(state: State, way_out: str) -> None:
    """Of standardized columns whose spread float32 cannot resolve, such as seconds since 1970."""
    for what, scaling in (("X", state.input_scaling), ("y", state.target_scaling)):
        if scaling is None:
            continue
        mean, factor = scaling
        coarse = np.flatnonzero(np.abs(mean * factor) * np.finfo(np.float32).eps > _COARSEST_ROUNDING)
        if len(coarse):
            first = coarse[0]
            warn(
                f"float32 is too coarse for columns {coarse[:10].tolist()} of {what}: the first has mean "
                f"{mean[first]:.6g} and spread {1 / factor[first]:.3g}, so the graph will be off. {way_out}"
            )


def export(
    path: PathLike, states: Sequence[State], classes: Array = None, squeezes: bool = False, dtype: Any = None
) -> None:
    """The graph takes, computes and gives `dtype`, by default that of the weights."""
    if dtype is not None and not any(
        dtype == name or dtype is np.dtype(name).type for name in ("float32", "float64")
    ):
        raise ValueError(f"dtype={dtype!r} is not allowed. Use 'float32' or 'float64'.")
    architecture, g = states[0].architecture, Graph(states[0].parameters.dtype if dtype is None else dtype)
    if g.dtype == np.float32:
        warn_of_rounding(states[0], "Use to_onnx(path, dtype='float64').")
    x = g.input("X", g.dtype, architecture.sizes[0])
    add_outputs(g, g.mean(stack_outputs(g, states, x), axis=0), architecture, classes, squeezes)
    g.save(path)
