"""The compiled update. Each worker takes one part of a model's parameters."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpunn.engines.numba import functions
from gpunn.engines.numba.native import by_number, jit, pointer, summing, typed, width
from gpunn.engines.numba.records import LINE, NORM
from gpunn.engines.ops import Plan, Setting, Total
from gpunn.optimizers import OPTIMIZERS

BLOCK = 2048  # parameters whose shards' gradients are summed in the first-level cache
_SCALE, _SHARE, _RATE, _STEP_SIZE = (
    int(c) for c in (Plan.INVERSE_BATCH_WEIGHT, Plan.LOSS_WEIGHT, Plan.RATE, Plan.STEP_SIZE)
)
_PENALTY, _WEIGHT_DECAY, _MAX_NORM, _MOMENTUM, _NESTEROV, _BETA_2, _EPSILON = map(int, Setting)
_SETTINGS, _SQUARES = len(Setting), int(Total.SQUARES)


def _over_block(rule: Any) -> Any:
    def apply(theta: Any, gradient: Any, first: Any, second: Any, count: int, shared: Any, own: Any) -> Any:
        """Returns the sum of squares of the parameters as they were."""
        scale, penalty, decay = shared
        squares = typed(0, scale)
        for i in range(count):
            before = theta[i]
            squares += before * before
            theta[i] = before + (
                rule((gradient[i] + penalty * before) * scale, first, second, i, own) - decay * before
            )
        return squares

    return summing(apply)


_apply = by_number([_over_block(getattr(functions, name)) for name in OPTIMIZERS])


@summing
def _squared_norm(theta: Any, gradient: Any, count: int, penalty: Any) -> Any:
    total = 0.0
    for i in range(count):
        total += np.float64(gradient[i] + penalty * theta[i]) ** 2
    return total


@jit
def _summed(one: Any, shards: Any, first: int, n_shards: int, spare: int, start: int, count: int) -> Any:
    total = pointer(shards[first].gradient + start * width(one), one)
    for shard in range(first + 1, first + n_shards):
        more, out = pointer(shards[shard].gradient + start * width(one), one), pointer(spare, one)
        if shard == first + 1:
            for i in range(count):
                out[i] = total[i] + more[i]
        else:
            for i in range(count):
                out[i] += more[i]
        total = out
    return total


@jit
def update(
    one: Any, job: Any, shards: Any, worker: int, plan: Any, model: int, parts: int, measures: bool
) -> None:
    """With `measures`, only leave this part of the gradient's squared norm for the clipping."""
    part, first_shard = (worker, 0) if parts > 1 else (0, worker)
    settings = pointer(job.settings + 8 * model * _SETTINGS, np.float64)
    sums = pointer(job.sums + 8 * LINE * model * parts, np.float64)
    scale = plan[_SCALE]
    if job.clipped and not measures:
        norm = 0.0
        for other in range(parts):
            norm += sums[other * LINE + NORM]
        scale *= min(1.0, settings[_MAX_NORM] / (scale * math.sqrt(norm)))
    momentum, beta_2 = settings[_MOMENTUM], settings[_BETA_2]
    own = (
        *(typed(plan[_STEP_SIZE], one), typed(momentum, one), typed(1 - momentum, one)),
        *(
            typed(beta_2, one),
            typed(1 - beta_2, one),
            typed(settings[_EPSILON], one),
            settings[_NESTEROV] != 0,
        ),
    )
    length = -(-job.size // (16 * parts)) * 16
    bounds, total = pointer(job.segments, np.int64), 0.0
    for segment in range(2 * job.depth):  # each layer's biases, then its weights
        is_weight = segment % 2
        penalty = typed(is_weight * settings[_PENALTY], one)
        shared = typed(scale, one), penalty, typed(is_weight * plan[_RATE] * settings[_WEIGHT_DECAY], one)
        end = min(bounds[segment + 1], (part + 1) * length)
        for start in range(max(bounds[segment], part * length), end, BLOCK):
            count, at = min(BLOCK, end - start), (model * job.size + start) * width(one)
            gradient = _summed(one, shards, first_shard, job.shards, shards[worker].spare, start, count)
            theta, first, second = (
                pointer(job.parameters + at, one),
                pointer(job.moments + at, one),
                pointer(job.second_moments + at, one),
            )
            if measures:
                total += _squared_norm(theta, gradient, count, penalty)
            else:
                total += is_weight * np.float64(
                    _apply(job.optimizer, (theta, gradient, first, second, count, shared, own))
                )
    if measures:
        sums[part * LINE + NORM] = total
    else:
        sums[part * LINE + _SQUARES] += plan[_SHARE] * total
