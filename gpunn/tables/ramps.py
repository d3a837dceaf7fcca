"""Ramps, each rising across one bin of a quantity: where the bins lie, and how much they count."""

from __future__ import annotations

import numpy as np

from gpunn.layers.architecture import Array

_TREE_SHARE, _LEAF_ROWS = 0.4, 20  # of the bins, and in each of the tree's
_LARGEST_GAIN, _LEAST_SHARE = 6.0, 0.04


def most_ramps(bins: int) -> int:
    return bins + int(bins * _TREE_SHARE)


def edges(x: Array, targets: Array, weights: Array, bins: int) -> Array:
    """Quantiles cover the bulk of the values, and a tree finds the places where the target changes."""
    from sklearn.tree import DecisionTreeRegressor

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


def gains(others: Array, ramps: list[Array], targets: Array, weights: Array) -> list[float]:
    """For each quantity's ramps, by how much they explain that a linear model of the `others` cannot.

    Ramps let a network follow fine detail, such as a latitude's, and elsewhere only help it to overfit.
    """
    errors = _unexplained(others, targets, weights)
    total = float(weights @ np.square(errors).sum(axis=1))
    details = []
    for own in ramps:
        left = float(weights @ np.square(_unexplained(own, errors, weights)).sum(axis=1))
        by_chance = 2 * own.shape[1] / len(own)  # each ramp explains about one row's share
        details.append(max(0.0, total * (1 - by_chance) - left))
    # Columns share one budget, which is not all spent where they explain little.
    budget = max(float(np.linalg.norm(details)), 0.02 * total) or 1.0
    return [
        _LARGEST_GAIN * max(_LEAST_SHARE, detail / budget) / own.shape[1] ** 0.5
        for own, detail in zip(ramps, details)
    ]


def linear_model(inputs: Array, targets: Array, weights: Array) -> tuple[Array, Array]:
    """The slopes and intercepts of a ridge regression."""
    from sklearn.linear_model import ridge_regression

    mean_input, mean_target = weights @ inputs / weights.sum(), weights @ targets / weights.sum()
    centred = inputs - mean_input, targets - mean_target
    slopes = ridge_regression(*centred, 1.0, sample_weight=weights, solver="cholesky")
    slopes = slopes.reshape(targets.shape[1], -1).T
    return slopes, mean_target - mean_input @ slopes


def _unexplained(inputs: Array, targets: Array, weights: Array) -> Array:
    slopes, intercepts = linear_model(inputs, targets, weights)
    return targets - inputs @ slopes - intercepts
