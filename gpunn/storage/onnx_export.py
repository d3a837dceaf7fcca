"""One network, or the mean of several, as an ONNX graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from gpunn.data.heads import Head, Quantities
from gpunn.data.labels import Classes
from gpunn.program.formulas.links import Link
from gpunn.program.formulas.losses import GAUSSIAN_MEAN, GAUSSIAN_SD
from gpunn.program.grid import Grid
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.storage.onnx_graph import Graph
from gpunn.storage.onnx_grid import OPSET_FOR_GRIDS, add_lookup
from gpunn.storage.onnx_primitives import add_primitive
from gpunn.storage.translation import translate
from gpunn.storage.writing import PathLike
from gpunn.training.ensemble import Ensemble
from gpunn.training.standardizing import too_coarse_for_float32

_OUTPUT_OPERATORS = {"identity": "Identity", "logistic": "Sigmoid", "exp": "Exp", "softmax": "Softmax"}


class _Nodes:
    """The `Library` that adds a stack's forward pass to a graph. Values are (models, rows, units)."""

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

    def lookup(self, parameter: int, grid: Grid, x: str) -> str:
        return add_lookup(self._g, grid, self._transposed[parameter][:, 0], x)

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


def mean_outputs(g: Graph, ensemble: Ensemble, x: str, width: int) -> str:
    """What `Ensemble.outputs` gives, (rows, outputs), from x, which has `width` columns."""
    if link := ensemble.head.objective.link:
        return _mean(g, ensemble, _linked(g, ensemble, link, _each(g, ensemble, x, width)))
    (gains, offset), parts = ensemble.gains_and_offset, []
    for y, members in _stacks(g, ensemble, x, width):
        parts.append(g.sum(g("Mul", y, gains[members].mT.astype(g.dtype)), axis=0))
    parts += [] if offset is None else [g.constant(offset[:, 0].astype(g.dtype))]
    return reduce(partial(g, "Add"), parts)


def _stacks(g: Graph, ensemble: Ensemble, x: str, width: int) -> Iterator[tuple[str, slice]]:
    """The standardised outputs of each architecture's networks, and their places in the ensemble."""
    for predictor, members in ensemble.stacks():
        own_width = predictor.architecture.sizes[0]
        own = x if own_width == width else g("Slice", x, *np.array([[0], [own_width], [1]], np.int64))
        yield _activated(g, ensemble.head, stack_logits(g, predictor.states, own)), members


def _each(g: Graph, ensemble: Ensemble, x: str, width: int) -> str:
    """What `Ensemble.each` gives, as (models, rows, outputs)."""
    y = g("Concat", *(y for y, _ in _stacks(g, ensemble, x, width)), axis=0)
    if ensemble.scaling is None:
        return y
    scaling = ensemble.scaling.astype(g.dtype)
    return g("Add", g("Div", y, scaling[:, 1:]), scaling[:, :1])


def _linked(g: Graph, ensemble: Ensemble, link: Link, y: str) -> str:
    state = ensemble.states[0]
    return str(translate(_Nodes(g, [state]), state.architecture, [link], y, ensemble.head.outputs)[0])


def _mean(g: Graph, ensemble: Ensemble, values: str) -> str:
    return g.sum(g("Mul", values, ensemble.shares.astype(g.dtype)), axis=0)


def _mean_and_spread(g: Graph, ensemble: Ensemble, x: str, width: int) -> tuple[str, str]:
    """What `Ensemble.with_spread` gives for Gaussians."""
    each = _each(g, ensemble, x, width)
    means, deviations = (_linked(g, ensemble, link, each) for link in (GAUSSIAN_MEAN, GAUSSIAN_SD))
    misses = g("Sub", means, mean := _mean(g, ensemble, means))
    squares = g("Add", g("Mul", misses, misses), g("Mul", deviations, deviations))
    return mean, g("Sqrt", _mean(g, ensemble, squares))


def _activated(g: Graph, head: Head, u: str) -> str:
    operator = _OUTPUT_OPERATORS[head.output.name]
    y = g(operator, u, axis=2) if operator == "Softmax" else g(operator, u)
    if head.quantile_ranks is None:
        return y
    ascending, _ = g.several("TopK", [y, np.array([head.outputs], np.int64)], ["", ""], largest=0)
    return g("Gather", ascending, np.array(head.quantile_ranks, np.int64), axis=2)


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


def decide(g: Graph, y: str, head: Classes) -> tuple[str, str]:
    """A classifier's labels and probabilities, from its mean outputs y."""
    if head.is_multilabel:
        return g.cast(g("Greater", y, 0.5), np.int64), y
    probabilities = g("Concat", g("Sub", 1.0, y), y, axis=1) if head.outputs == 1 else y
    table = _label_table(np.resize(head.classes, max(2, head.outputs)))
    return g("Gather", table, g("ArgMax", probabilities, axis=1, keepdims=0)), probabilities


def add_outputs(g: Graph, y: str, head: Head, name: str = "y") -> None:
    """Declare a classifier's `label` and `probabilities`, or else `y`, shaped as `predict` gives it."""
    if isinstance(head, Classes):
        label, probabilities = decide(g, y, head)
        if head.is_multilabel:
            g.output(label, "label", np.int64, head.outputs)
        else:
            g.output(label, "label", _label_table(np.asarray(head.classes)).dtype)
        g.output(probabilities, "probabilities", g.dtype, max(2, head.outputs))
    elif isinstance(head, Quantities) and head.predicted == 1:
        g.output(g("Reshape", y, np.array([-1], np.int64)), name, g.dtype)
    else:
        g.output(y, name, g.dtype, head.predicted)


def coarse_columns(ensemble: Ensemble) -> str | None:
    """Names the standardised columns whose spread float32 cannot resolve, such as seconds since 1970."""
    state = ensemble.states[0]
    for what, scaling in (("X", state.input_scaling), ("y", state.target_scaling)):
        if len(coarse := too_coarse_for_float32(scaling)):
            mean, factor = scaling[:, coarse[0]]
            return (
                f"float32 is too coarse for columns {coarse[:10].tolist()} of {what}: the first has mean "
                f"{mean:.6g} and spread {1 / factor:.3g}."
            )
    return None


def export(path: PathLike, ensemble: Ensemble, dtype: Any = None) -> None:
    """The graph takes, computes and gives `dtype`. By default that is the weights' own, if it is enough."""
    if dtype is not None and not any(
        dtype == name or dtype is np.dtype(name).type for name in ("float32", "float64")
    ):
        raise ValueError(f"dtype={dtype!r} is not allowed. Use 'float32' or 'float64'.")
    coarse = coarse_columns(ensemble)
    g = Graph(dtype or (np.float64 if coarse else ensemble.dtype))
    if ensemble.states[0].architecture.encoding:
        g.opset = OPSET_FOR_GRIDS
    if coarse and g.dtype == np.float32:
        raise ValueError(f"{coarse} Leave dtype out, or use dtype='float64'.")
    width = ensemble.states[0].architecture.sizes[0]
    x = g.input("X", g.dtype, width)
    if ensemble.head.has_spread:
        for name, values in zip(("y", "std"), _mean_and_spread(g, ensemble, x, width)):
            add_outputs(g, values, ensemble.head, name)
    else:
        add_outputs(g, mean_outputs(g, ensemble, x, width), ensemble.head)
    g.save(path)
