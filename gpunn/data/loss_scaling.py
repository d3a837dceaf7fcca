"""The size of each output under a user's loss. Only the loss can tell a mean from a logarithm or log odds."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from gpunn.data.summary import or_identity
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.parameters import Array

Terms = Callable[[Array], tuple[Array, Array]]  # from one u for all the rows to their losses and δ, (rows, K)
ElementTerms = Callable[[Array, Array], tuple[Array, ...]]  # from u and t to each one's loss and δ

SAMPLED_ROWS = 2000  # for a best constant that has no closed form
_TINY = 1e-12
_MOST_SEARCHES, _MOST_STEPS, _MOST_ROWS = 4, 200, 500
_USUAL = 4  # an output within this factor of 1 in spread, and this near to 0, trains well as it is
_DISTANCES = 2.0 ** np.arange(-60, 61)


# A loss on each output by itself


def for_loss(terms: ElementTerms, targets: Array, weights: Array) -> Array:
    """Estimate the scaling of u under a `Loss`, where u may be in any units.

    The shift is the best constant u. The scale is how far that moves for the above-average targets.
    """
    scaling = or_identity(None, targets.shape[1])
    for number, t in enumerate(targets.T):
        if len(known := t[~np.isnan(t)]):
            shift, high = best_constant(terms, t, weights), known[known > known.mean()]
            # For targets of 0 and 1, the best log odds of the high ones would be infinite.
            has_scale = len(high) and not np.isin(known, (0, 1)).all()
            scale = abs(best_constant(terms, high) - shift) if has_scale else 1
            scaling[:, number] = shift, 1 / (scale or 1)
    return scaling


def from_moments(terms: ElementTerms, mean: Array, sd: Array) -> Array:
    """As `for_loss`, for a stream, which keeps only its targets' means and standard deviations."""
    low, shift, high = np.array(
        [[best_constant(terms, t[None]) for t in mean + step * sd] for step in (-0.5, 0, 0.5)]
    )
    # One side may lie outside the loss's domain, where u runs off to the end of the search.
    scale = 2 * np.minimum(np.abs(high - shift), np.abs(shift - low))
    return np.stack([shift, 1 / np.where(scale > 0, scale, 1)])


def best_constant(terms: ElementTerms, t: Array, weights: Array = None) -> float:
    """A grid search over the targets' range, and over the range of plausible logarithms and log odds."""
    rows = np.flatnonzero(~np.isnan(t))
    rows = rows[:: 1 + len(rows) // SAMPLED_ROWS]
    t, weights = t[rows].astype(np.float64), None if weights is None else weights[rows] + _TINY
    candidates = np.union1d(np.quantile(t, np.linspace(0, 1, 33)), np.arange(-30, 30))
    for _ in range(3):
        by_row = np.broadcast_to(terms(candidates[:, None], t)[0], (len(candidates), len(t)))
        with np.errstate(all="ignore"):
            losses = np.average(by_row, axis=1, weights=weights)
        best = int(np.where(np.isfinite(losses), losses, np.inf).argmin())
        constant, last = candidates[best], len(candidates) - 1
        candidates = np.linspace(candidates[max(0, best - 1)], candidates[min(last, best + 1)], 17)
        candidates = np.union1d(candidates, [constant])
    # Targets that are all 0 or all 1, as a stream's first may be, have an infinite logarithm or log odds.
    return 0.0 if abs(constant) > 20 and set(t) in ({0}, {1}) else float(constant)


# A loss on a whole row


@np.errstate(all="ignore")
def row_terms(loss: Loss, u: Array, t: Array) -> tuple[Array, Array]:
    """The losses, (rows, blocks), and δ, (rows, K), which are NaN where a target is missing."""
    outputs, targets = np.split(u, loss._outputs, axis=-1), np.split(t, loss._targets, axis=-1)
    is_missing = np.isnan(targets).any(axis=0)
    term, *deltas = (np.where(is_missing, np.nan, x) for x in loss._formula(*outputs, *targets))
    return term, np.hstack(deltas)


@np.errstate(all="ignore")
def for_row_loss(loss: Loss, targets: Array, weights: Array) -> Array:
    """The shift and factor, (2, outputs), or None if no output has a best value, as with a policy's logits.

    The shift is the best constant. An output's scale is how far it must move to change its δ by much.
    """
    rows, outputs = np.flatnonzero(~np.isnan(targets).any(axis=1)), loss._outputs
    rows = rows[:: 1 + len(rows) // _MOST_ROWS]
    targets, weights = targets[rows], 1.0 if weights is None else weights[rows, None]

    def terms(u: Array) -> tuple[Array, Array]:
        losses, delta = row_terms(loss, u, targets)
        return losses * weights, delta * weights

    if (targets == targets[:1]).all():
        return _for_one_row(terms, outputs, targets[0]) if len(targets) else None
    is_free = np.ones(outputs, bool)
    for _ in range(_MOST_SEARCHES):  # an output that runs away is held at 0, and the others are sought again
        best, is_settled = _best_row(terms, is_free)
        if is_settled.all() or not (is_free := is_free & is_settled).any():
            break
    if not is_settled.all():
        return None
    scales = np.array([_scale(terms, best, k) if is_free[k] else 1.0 for k in range(outputs)])
    scales[(scales > 1 / _USUAL) & (scales < _USUAL)] = 1
    return np.stack([np.where((scales == 1) & (np.abs(best) < _USUAL), 0, best), 1 / scales])


def _for_one_row(terms: Terms, outputs: int, targets: Array) -> Array:
    """One row shows no spread. But an output whose δ vanishes at a target's value stands for that target."""
    scaling = or_identity(None, outputs)
    for output in np.flatnonzero(terms(scaling[0])[1][0]):
        for target in targets:
            if terms(target * (np.arange(outputs) == output))[1][0, output] == 0:
                scaling[0, output] = target
    return scaling


def _best_row(terms: Terms, is_free: Array) -> tuple[Array, Array]:
    """By Rprop (Riedmiller and Braun), which uses only the slopes' signs, and so needs no units.

    Returns u, and which of its outputs have settled.
    """
    outputs = len(is_free)
    u, steps, signs = np.zeros(outputs), np.full(outputs, 0.5), np.zeros(outputs)
    before, turned = u, np.zeros(outputs)
    for count in range(_MOST_STEPS):
        losses, delta = terms(u)
        if not (np.isfinite(losses).all() and np.isfinite(delta).all()):
            u, steps = (u + before) / 2 if count else u + 1, steps / 2
            continue
        slope, size = is_free * delta.mean(axis=0), np.abs(delta).mean(axis=0)
        is_flat = size * np.maximum(1, np.abs(u)) <= 1e-13 * np.abs(losses).mean()
        if (is_flat | (np.abs(slope) <= 0.01 * size)).all() and not is_flat.all():
            return u, np.ones(outputs, bool)
        agreement = signs * np.sign(slope)
        steps = steps * np.select([agreement > 0, agreement < 0], [1.5, 0.5], 1)
        turned[(agreement < 0) | (slope == 0)] = count
        signs = np.where(agreement < 0, 0, np.sign(slope))
        before, u = u, u - signs * steps
    return before, turned > 0.8 * _MOST_STEPS


def _scale(terms: Terms, u: Array, output: int) -> float:
    (losses, delta), direction = terms(u), np.arange(len(u)) == output
    size = np.abs(delta[:, output]).mean()

    def is_far(distance: float) -> bool:
        return not np.abs(terms(u + distance * direction)[1] - delta)[:, output].mean() < 0.7 * size

    low, high = 0, len(_DISTANCES) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if is_far(_DISTANCES[middle]) else (middle, high)
    distance = float(_DISTANCES[high])
    change = np.abs(terms(u + distance * direction)[0] - losses).mean()
    is_rounding = distance < 1e-9 * abs(u[output]) or not change > 1e-13 * np.abs(losses).mean()
    return 1.0 if is_rounding or not low or high == len(_DISTANCES) - 1 else distance
