"""One model's update in NumPy: mean gradient, penalty, clipping, weight decay, then the optimizer's rule."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from gpunn.engines.numpy.calls import Calls
from gpunn.engines.ops import Plan, Setting, Stack, Total
from gpunn.layers.architecture import Array
from gpunn.optimizers import OPTIMIZERS

# The rule makes a dozen passes, so it takes the parameters in pieces that stay in cache,
# and that SciPy's BLAS does not spread over threads of its own, as it would past 10,000.
_PIECE = 9984
_SCALE, _SHARE, _RATE, _STEP_SIZE = (
    int(c) for c in (Plan.INVERSE_BATCH_WEIGHT, Plan.LOSS_WEIGHT, Plan.RATE, Plan.STEP_SIZE)
)
_SQUARES = int(Total.SQUARES)


def _without_biases(do: Calls, theta: Array, is_weight: Array) -> Array:
    if is_weight.all():
        return theta
    return do(np.multiply, theta, is_weight.astype(theta.dtype), out=do.scratch(theta))


class Update:
    def __init__(self, stack: Stack, model: int, gradient: Array, now: Array, totals: Array) -> None:
        assert stack.optimizer is not None
        settings = stack.settings[model]
        self._now, self._totals, self._gradient = now, totals, gradient
        self._penalty, self._max_norm = float(settings[Setting.PENALTY]), float(settings[Setting.MAX_NORM])
        self._weight_decay = float(settings[Setting.WEIGHT_DECAY])
        self._scale, self._descent, self._decay = (np.zeros(()) for _ in range(3))
        self._move = do = Calls()
        # Clipping needs the whole gradient first; without it each piece is finished while in cache.
        self._penalise = do if self._max_norm == math.inf else Calls()
        pieces = [slice(start, start + _PIECE) for start in range(0, len(gradient), _PIECE)]
        self._squares = np.zeros(len(pieces), stack.dtype)
        is_weight = stack.layout.is_weight()
        for number, piece in enumerate(pieces):
            theta, g = stack.parameters[model, piece], gradient[piece]
            if self._penalty:
                weights = _without_biases(self._penalise, theta, is_weight[piece])
                self._penalise.recorded.append(
                    partial(weights[None].dot, weights, self._squares[number : number + 1])
                )
                self._penalise.add_multiple(g, self._penalty, weights)
            do.scale(g, self._scale)
            if self._weight_decay:
                do.add_multiple(theta, self._decay, _without_biases(do, theta, is_weight[piece]))
            OPTIMIZERS[stack.optimizer]._record(
                do, theta, g, stack.moments[:, model, piece], settings, self._descent
            )

    def apply(self) -> None:
        now = self._now.tolist()
        scale = now[_SCALE]
        if not scale:
            return
        if self._max_norm != math.inf:
            self._penalise.replay()
            norm = scale * math.sqrt(np.einsum("i,i", self._gradient, self._gradient, dtype=np.float64))
            scale *= self._max_norm / max(norm, self._max_norm)
        self._scale[()], self._descent[()] = scale, -now[_STEP_SIZE]
        if self._weight_decay:
            self._decay[()] = -now[_RATE] * self._weight_decay
        for call in self._move.recorded:
            call()
        if self._penalty:
            self._totals[_SQUARES] += now[_SHARE] * sum(self._squares.tolist())
