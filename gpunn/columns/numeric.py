"""Fitting the inputs of a number: its scale, its normal scores and its piecewise-linear encoding.

Quantiles and edges are values of training rows, which may be IDs. They are rounded before they are stored.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import ndtr, ndtri

from gpunn.columns.fitted import Quantity
from gpunn.program.parameters import Array

LARGEST = 1e300  # so that a difference cannot overflow
_SCORE_SHARES = ndtr(np.linspace(-3, 3, 25))
_TREE_SHARE, _LEAF_ROWS = 0.4, 20  # of the bins that a tree places, and the least rows in each of those
_LARGEST_GAIN, _LEAST_SHARE = 6.0, 0.04


def rounded(value: float, step: float) -> float:
    """To a multiple of the largest power of ten that is at most `step`."""
    return round(value, -math.floor(math.log10(step))) if 0 < step < math.inf else value


def _rounded_points(points: Array) -> Array:
    """Sorted points, each moved by at most a twentieth of the distance to its nearest neighbour."""
    gaps = np.diff(points, prepend=-np.inf, append=np.inf)
    nearest = np.minimum(gaps[:-1], gaps[1:]) if len(points) > 1 else np.abs(points) / 100
    return np.array(list(map(rounded, points.tolist(), (nearest / 10).tolist())))


def fit_quantity(sample: Array, marks_missing: bool, edges: Array) -> Quantity:
    """`sample` is sorted. The normal scores turn a skewed size into something like its logarithm."""
    low, centre, high = np.interp(np.array([0.25, 0.5, 0.75]) * (len(sample) - 1), range(len(sample)), sample)
    away = np.abs(sample[sample != centre] - centre)  # for the spread, if most values are the same
    spread = float(high - low or (np.median(away) if len(away) else abs(centre) or 1.0))
    nearest = np.rint(_SCORE_SHARES * (len(sample) - 1)).astype(np.intp)
    quantiles, which = np.unique(sample[nearest], return_inverse=True)
    scores = ndtri(np.bincount(which, _SCORE_SHARES) / np.bincount(which))
    if not ((sample > sample[0]) & (sample < sample[-1])).any():  # of two values, a score says nothing more
        quantiles, scores = quantiles[:0], scores[:0]
    centre, spread = rounded(float(centre), spread / 1000), rounded(spread, spread / 1000)
    return Quantity(centre, spread, _rounded_points(quantiles), scores, marks_missing, _rounded_points(edges))


def most_bins(bins: int) -> int:
    return bins + int(bins * _TREE_SHARE)


def bin_edges(x: Array, targets: Array, weights: Array, bins: int) -> Array:
    """Quantiles cover the bulk of the values, and a tree finds the places where the target changes."""
    from sklearn.tree import DecisionTreeRegressor

    x = x.clip(-LARGEST, LARGEST)
    values, ranks = np.unique(x, return_inverse=True)
    if len(values) < 3 or bins < 2:
        return values[:0]
    if len(values) <= bins + 1:
        return values
    leaves = int(bins * _TREE_SHARE) if targets.shape[1] else 0
    even = np.quantile(x, np.linspace(0.001, 0.999, bins - leaves + 1), method="nearest")
    if leaves < 2:
        return np.unique(even)
    tree = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=_LEAF_ROWS, random_state=0)
    nodes = tree.fit(ranks[:, None], targets, weights).tree_  # ranks survive its cast to float32
    cuts = nodes.threshold[nodes.feature == 0].astype(np.intp)
    return np.unique(np.concatenate([even, values[cuts], values[cuts + 1]]))  # both sides, for a step


def gains(others: Array, encodings: list[Array], targets: Array, weights: Array) -> list[float]:
    """A scale for each piecewise-linear encoding, by what it adds to a linear model of the `others`.

    Bins let a network follow fine detail, such as a latitude's. Elsewhere they only help it to overfit.
    """
    errors = unexplained(others, targets, weights)
    total = float(weights @ np.square(errors).sum(axis=1))
    details = []
    for own in encodings:
        left = float(weights @ np.square(unexplained(own, errors, weights)).sum(axis=1))
        by_chance = 2 * own.shape[1] / len(own)  # each bin explains about one row's share
        details.append(max(0.0, total * (1 - by_chance) - left))
    # Columns share one budget, which is not all spent where they explain little.
    budget = max(float(np.linalg.norm(details)), 0.02 * total) or 1.0
    return [
        _LARGEST_GAIN * max(_LEAST_SHARE, detail / budget) / own.shape[1] ** 0.5
        for own, detail in zip(encodings, details)
    ]


def linear_model(inputs: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The slopes and intercepts of a ridge regression."""
    from sklearn.linear_model import ridge_regression

    mean_input, mean_target = weights @ inputs / weights.sum(), weights @ targets / weights.sum()
    centred = inputs - mean_input, targets - mean_target
    slopes = ridge_regression(*centred, 1.0, sample_weight=weights, solver="cholesky")
    slopes = slopes.reshape(targets.shape[1], -1).T
    return slopes, mean_target - mean_input @ slopes


def unexplained(inputs: Array, targets: Array, weights: Array) -> Array:
    """The residuals of a ridge regression."""
    slopes, intercepts = linear_model(inputs, targets, weights)
    return targets - inputs @ slopes - intercepts
