"""One model's update in NumPy: the penalty, the mean gradient and clipping, then the op's formula."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import Any

import numpy as np

from gpunn.engines.numpy.calls import LONGEST_BLAS_VECTOR, Calls
from gpunn.program.ops import Plan, Setting, Total, Update
from gpunn.program.parameters import Array, Layout
from gpunn.program.stack import Stack

_INVERSE_BATCH_WEIGHT, _LOSS_WEIGHT = int(Plan.INVERSE_BATCH_WEIGHT), int(Plan.LOSS_WEIGHT)
_SQUARES = int(Total.SQUARES)


@lru_cache(maxsize=64)
def _pieces(layout: Layout, dtype: np.dtype[np.floating]) -> list[tuple[slice, float, Array]]:
    """Each with its rate, and with 1 for a weight and 0 for a bias, or None if it is all weights."""
    runs: list[tuple[int, int, float]] = []
    for start, stop, _, rate in layout.segments:
        continues = runs and runs[-1][1:] == (start, rate)
        runs.append((runs.pop()[0] if continues else start, stop, rate))
    pieces, is_weight = [], layout.is_weight()
    for start, stop, rate in runs:
        # The formula makes a dozen passes, and this many parameters stay in cache.
        for first in range(start, stop, LONGEST_BLAS_VECTOR):
            piece = slice(first, min(stop, first + LONGEST_BLAS_VECTOR))
            pieces.append((piece, rate, None if is_weight[piece].all() else is_weight[piece].astype(dtype)))
    return pieces


class ModelUpdate:
    def __init__(
        self, op: Update, stack: Stack, model: int, gradient: Array, now: Array, totals: Array
    ) -> None:
        settings, pieces = stack.settings[model], _pieces(stack.layout, stack.dtype)
        self._penalty, self._max_norm = float(settings[Setting.PENALTY]), float(settings[Setting.MAX_NORM])
        self._gradients = [gradient[piece] for piece, _, _ in pieces]
        scale, squares = np.zeros(()), np.zeros(len(pieces), stack.dtype)
        # A memoryview reads and writes one number several times faster than an array does.
        views: list[Any] = [array.data for array in (now, totals, scale, squares)]
        self._now, self._totals, self._scale, self._squares = views
        self._move = do = Calls(stack.dtype)
        # Clipping needs the whole gradient first; without it each piece is finished while in cache.
        self._penalise = do if self._max_norm == math.inf else Calls(stack.dtype)
        columns = [
            now[column, ...] if isinstance(column, Plan) else np.array(settings[column], stack.dtype)
            for column in op.columns
        ]
        rates = {rate: np.array(rate) for _, rate, _ in pieces}
        formula_reads_weights = any(1 in node.args for node in op.formula.nodes)
        for number, (piece, rate, is_weight) in enumerate(pieces):
            theta, g = stack.parameters[model, piece], self._gradients[number]
            weights = theta
            if self._penalty:
                weights = _without_biases(self._penalise, theta, is_weight)
                self._penalise.recorded.append(partial(weights[None].dot, weights, squares[number, None]))
                self._penalise.add_multiple(g, self._penalty, weights)
            if formula_reads_weights and not (self._penalty and self._penalise is do):
                weights = _without_biases(do, theta, is_weight)
            do.scale(g, scale)
            moments = list(stack.moments[:, model, piece])
            do.formula(op.formula, [theta, weights, g, rates[rate], *moments, *columns], [theta, *moments], g)

    def apply(self) -> None:
        scale = self._now[_INVERSE_BATCH_WEIGHT]
        if not scale:
            return
        if self._max_norm != math.inf:
            self._penalise.replay()
            norm = scale * math.sqrt(sum(np.einsum("i,i", g, g, dtype=np.float64) for g in self._gradients))
            scale *= self._max_norm / max(norm, self._max_norm)
        self._scale[()] = scale
        for call in self._move.recorded:
            call()
        if self._penalty:
            self._totals[_SQUARES] += self._now[_LOSS_WEIGHT] * sum(self._squares)


def _without_biases(do: Calls, theta: Array, is_weight: Array) -> Array:
    if is_weight is None:
        return theta
    return do(np.multiply, theta, is_weight, out=do.scratch(theta.shape, "weights"))
