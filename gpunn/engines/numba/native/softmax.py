"""Softmax with cross-entropy. A vector holds several rows, so no sum runs across its lanes."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native.instructions import pointer, record
from gpunn.engines.numba.native.primitives import exp, log, weighted
from gpunn.engines.numba.native.vectors import REGISTER_LANES, load, store, sum_lanes, where, zeros
from gpunn.engines.numba.records import SOFTMAX, STEP


def softmax_loss(dtype: Any) -> Any:
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step_address: int) -> None:
        s, step, zero = record(arguments, SOFTMAX), record(step_address, STEP), zeros(dtype, lanes)
        loss = score = 0.0
        for first in range(0, s.width, lanes * size):
            weights = load(s.weights + first, zero)
            top, top_target = load(s.u + first, zero), load(s.targets + first, zero)
            predicted = actual = zero
            for k in range(1, s.classes):
                u, t = load(s.u + first + k * s.pitch, zero), load(s.targets + first + k * s.pitch, zero)
                predicted, top = where(u > top, k, predicted), where(u > top, u, top)
                actual, top_target = where(t > top_target, k, actual), where(t > top_target, t, top_target)
            total = mass = term = zero
            for k in range(s.classes):
                at = first + k * s.pitch
                shifted, t = load(s.u + at, zero) - top, load(s.targets + at, zero)
                power = exp(shifted)
                store(s.delta + at, power)
                total, mass, term = total + power, mass + t, term - t * shifted
            factor = mass / total
            for k in range(s.classes):
                at = first + k * s.pitch
                delta = load(s.delta + at, zero) * factor - load(s.targets + at, zero)  # y Σt − t
                store(s.delta + at, weighted(delta, weights))
            loss += sum_lanes(weighted(term + mass * log(total), weights))  # −Σ t log y
            score += sum_lanes((predicted == actual) * weights)
        totals = pointer(step.totals, np.float64)
        totals[s.loss_column] += step.loss_weight * loss
        if s.score_column >= 0:
            totals[s.score_column] += step.loss_weight * score

    return op
