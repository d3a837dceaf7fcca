"""How much each member of a table model counts, and how far it is drawn towards a constant."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from gpunn.program.parameters import Array
from gpunn.program.state import State

_LEAST_ROUNDS = 12  # of the greedy choice of weights
_LEAST_GAIN = 0.02  # of the held-out loss, by which one stage of training earns the next


def shrunk(state: State, bias: Array, share: float) -> State:
    """With its u brought to this share of its distance from `bias`."""
    parameters = state.parameters.copy()
    last = state.architecture.layout.theta(parameters)[-1]
    last *= share
    last[:, 0] += (1 - share) * bias
    return replace(state, parameters=parameters)


def last_as_good(losses: Array) -> int:
    """Of (candidates, rows): the last candidate whose mean loss is within a standard error of the least."""
    excess = losses - losses[np.nanargmin(losses.mean(axis=1))]
    errors = excess.std(axis=1, ddof=1) / np.sqrt(losses.shape[1])
    return int(np.flatnonzero(excess.mean(axis=1) <= errors)[-1])


def greedy_weights(candidates: Sequence[Array], merit: Callable[[Array], float]) -> Array:
    """Add the candidate that makes the mean best, over and over (Caruana and others, 2004)."""
    if len(candidates) == 1:
        return np.ones(1)
    counts, total = np.zeros(len(candidates)), 0.0
    for size in range(1, 1 + max(_LEAST_ROUNDS, len(candidates))):
        merits = np.array([merit((total + candidate) / size) for candidate in candidates])
        best = int(np.nan_to_num(merits, nan=-np.inf).argmax())
        counts[best], total = counts[best] + 1, total + candidates[best]
    return counts / counts.sum()


def last_stage_paid(
    candidates: Sequence[Array], stages: Sequence[int], loss: Callable[[Array], float]
) -> bool:
    """Whether the candidates of the last stage lowered the ensemble's loss by enough to try a costlier one.

    The first stage is compared with its own median candidate. Where unlike networks together hardly beat a
    typical one, what is left is noise, which no further training removes.
    """

    def together(some: Sequence[Array]) -> float:
        weights = greedy_weights(some, lambda outputs: -loss(outputs))
        return loss(sum(weight * outputs for weight, outputs in zip(weights, some)))

    earlier = [outputs for outputs, stage in zip(candidates, stages) if stage < max(stages)]
    before = together(earlier) if earlier else float(np.median([loss(one) for one in candidates]))
    return not before - together(candidates) < _LEAST_GAIN * abs(before)  # a NaN goes on
