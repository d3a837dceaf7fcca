"""What a model predicts where that is not its last layer's u: a loss's `prediction`, or a Gaussian's mean."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.tracing import primitive, weighted
from gpunn.program.parameters import Array

# Each primitive's derivatives by its arguments, from its result y and those. The others are piecewise
# constant.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "negative": lambda y, x: (-1,),
    "absolute": lambda y, x: (np.sign(x),),
    "sqrt": lambda y, x: (0.5 / y,),
    "exp": lambda y, x: (y,),
    "expm1": lambda y, x: (np.exp(x),),
    "log": lambda y, x: (1 / x,),
    "log1p": lambda y, x: (1 / (1 + x),),
    "sin": lambda y, x: (np.cos(x),),
    "cos": lambda y, x: (-np.sin(x),),
    "tanh": lambda y, x: (1 - y * y,),
    "expit": lambda y, x: (y * (1 - y),),
    "ndtr": lambda y, x: (np.exp(x * x * -0.5) / math.sqrt(2 * math.pi),),
    "add": lambda y, a, b: (1, 1),
    "subtract": lambda y, a, b: (1, -1),
    "multiply": lambda y, a, b: (b, a),
    "weighted": lambda y, a, b: (b, np.where(np.isfinite(a), a, 0)),
    "divide": lambda y, a, b: (1 / b, -y / b),
    # At a tie each side gets half, which makes the slope of logaddexp right there.
    "maximum": lambda y, a, b: ((1 + np.sign(a - b)) / 2, (1 - np.sign(a - b)) / 2),
    "minimum": lambda y, a, b: ((1 - np.sign(a - b)) / 2, (1 + np.sign(a - b)) / 2),
    "where": lambda y, test, a, b: (0, test != 0, test == 0),
}


@dataclass(frozen=True)
class Link:
    """The outputs, in the data's own units, are cut into one equal block for each input of the formula.

    Its results, one after the other, are the predictions. Arrays are (M, units, B).
    """

    formula: Formula
    parameters = ()

    def width(self, outputs: int) -> int:
        return outputs // self.formula.inputs * len(self.formula.outputs)

    def __call__(self, ops: Any, u: Any) -> tuple[Any, Any]:
        """As a layer with no backward pass, for a recorded score and for the exporters."""
        results = self.formula(*ops.blocks(u, self.formula.inputs))
        return ops.join(*(ops.broadcast(y, u.units // self.formula.inputs) for y in results)), None

    def apply(self, u: Array) -> Array:
        results = self.formula(*np.split(u, self.formula.inputs, axis=1))
        return results[0] if len(results) == 1 else np.concatenate(results, axis=1)

    def pull_back(self, u: Array, error: Array) -> Array:
        """From derivatives by the predictions to those by u, by the chain rule through the formula."""
        formula, values = self.formula, list(np.split(u, self.formula.inputs, axis=1))
        zeros = np.zeros_like(values[0])
        for op, args, constant in formula.nodes[formula.inputs :]:
            values.append(zeros + constant if op == "constant" else primitive(op)(*(values[a] for a in args)))
        errors = [zeros] * len(values)
        for node, part in zip(formula.outputs, np.split(error, len(formula.outputs), axis=1)):
            errors[node] = errors[node] + part
        for node, (op, args, _) in reversed(list(enumerate(formula.nodes))):
            partials = _PARTIALS[op](values[node], *(values[a] for a in args)) if op in _PARTIALS else ()
            for arg, partial in zip(args, partials):
                errors[arg] = errors[arg] + weighted(partial, errors[node])
        return np.concatenate(errors[: formula.inputs], axis=1)

    # The rest is for a formula of one input.

    @np.errstate(all="ignore")
    def _samples(self) -> tuple[Array, Array]:
        """Finite predictions and their u, which ascend by 1% at a time, from 1e-12 to 1e18 in size."""
        sizes = np.geomspace(1e-12, 1e18, 7000)
        (y,) = self.formula(u := np.r_[-sizes[::-1], 0, sizes])
        return y[np.isfinite(y)], u[np.isfinite(y)]

    @cached_property
    def is_increasing(self) -> bool:
        y, _ = self._samples()
        return bool((np.diff(y) >= -1e-12 * np.abs(y[1:])).all())

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """Predictions in ascending order, each with the smallest u that gives it."""
        y, u = self._samples()
        by_size = np.argsort(np.abs(u))
        y, first = np.unique(y[by_size], return_index=True)
        return y, u[by_size[first]]

    @np.errstate(all="ignore")
    def inverse(self, y: Array) -> Array:
        """A u that gives these predictions, (rows, outputs), by Newton's method."""
        known, sources = self._table
        u = sources[np.searchsorted(known, y).clip(max=len(known) - 1)]
        for _ in range(4):
            miss = self.apply(u) - y
            better = u - miss / self.pull_back(u, np.ones_like(u))
            u = np.where(np.abs(self.apply(better) - y) < np.abs(miss), better, u)
        return u
