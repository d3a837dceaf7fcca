"""One model's update in NumPy: mean gradient, penalty, clipping, weight decay, then the optimizer's rule."""

from __future__ import annotations

import math

import numpy as np

from gpunn.architecture import Array
from gpunn.backend.calls import Calls, aligned_zeros
from gpunn.backend.ops import Plan, Setting, Stack, Total
from gpunn.optimizers import OPTIMIZERS

# The rule makes a dozen passes, so it takes the parameters in pieces that stay in cache.
_PIECE = 1 << 15
_SCALE, _SHARE, _RATE, _STEP_SIZE = (int(c) for c in (Plan.SCALE, Plan.SHARE, Plan.RATE, Plan.STEP_SIZE))
_SQUARES = int(Total.SQUARES)


class Update:
    def __init__(self, stack: Stack, model: int, gradient: Array, now: Array, totals: Array) -> None:
        assert stack.optimizer is not None
        settings = stack.settings[model]
        self._now, self._totals, self._gradient = now, totals, gradient
        self._penalty, self._max_norm = float(settings[Setting.PENALTY]), float(settings[Setting.MAX_NORM])
        self._weight_decay = float(settings[Setting.WEIGHT_DECAY])
        self._scale, self._step_size, self._decay = (np.zeros((), stack.dtype) for _ in range(3))
        self._penalise, self._move = Calls(), Calls()
        pieces = [slice(start, start + _PIECE) for start in range(0, len(gradient), _PIECE)]
        self._squares = np.zeros(len(pieces), stack.dtype)
        is_weight = stack.layout.is_weight()
        ones = aligned_zeros(is_weight[:_PIECE].shape, stack.dtype)
        ones.fill(1)
        penalties = ones * self._penalty
        for number, piece in enumerate(pieces):
            theta, g = stack.parameters[model, piece], gradient[piece]
            has_biases = not is_weight[piece].all()
            if self._penalty:
                # Clipping needs the whole gradient first; without it each piece is finished while in cache.
                do = self._move if self._max_norm == math.inf else self._penalise
                alpha = penalties[: len(g)] * is_weight[piece] if has_biases else penalties[: len(g)]
                pull = do(np.multiply, theta, alpha, out=do.scratch(g))
                do(theta[None].dot, pull, out=self._squares[number : number + 1])
                do(np.add, g, pull, out=g)
            do = self._move
            do(np.multiply, g, self._scale, out=g)
            if self._weight_decay:
                lost = do(np.multiply, theta, self._decay, out=do.scratch(g))
                if has_biases:
                    do(np.multiply, lost, is_weight[piece].astype(g.dtype), out=lost)
                do(np.subtract, theta, lost, out=theta)
            moments = stack.moments[:, model, piece]
            OPTIMIZERS[stack.optimizer]._record(do, theta, g, moments, settings, self._step_size)

    def apply(self) -> None:
        now = self._now.tolist()
        scale = now[_SCALE]
        if not scale:
            return
        if self._max_norm != math.inf:
            self._penalise.replay()
            norm = scale * math.sqrt(np.einsum("i,i", self._gradient, self._gradient, dtype=np.float64))
            scale *= self._max_norm / max(norm, self._max_norm)
        self._scale[()], self._step_size[()] = scale, now[_STEP_SIZE]
        if self._weight_decay:
            self._decay[()] = now[_RATE] * self._weight_decay
        for call in self._move.recorded:
            call()
        if self._penalty:
            self._totals[_SQUARES] += now[_SHARE] * sum(self._squares.tolist()) / self._penalty
