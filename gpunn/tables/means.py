"""Mean targets of labels and of repeated values, which for a training row come from the other folds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.columns import Columns, Numbers
from gpunn.tables.fitted import PARTS, ValueMeans

MOST_VALUE_MEANS = 8
_PRIOR_ROWS = 10  # a mean is pulled towards the overall mean, as if by so many rows
_FEW_VALUES = 12  # a network tells so few apart by itself
_LEAST_EVIDENCE = 4  # standard errors
_DEVIATION = 0.5  # of such an input


@dataclass(frozen=True)
class Targets:
    """What the encoder may learn from y."""

    values: Array  # (rows, outputs), centred and of a scale near 1. Nothing is learned from a NaN.
    weights: Array  # that average 1
    folds: Array  # a row's means draw only on the targets of other folds
    teaches: Array = None  # the rows whose targets may shape all else, if not every row's

    @classmethod
    def none(cls, rows: int) -> Self:
        return cls(np.empty((rows, 0)), np.ones(rows), np.zeros(rows, np.intp))

    @cached_property
    def fold_numbers(self) -> Array:
        return np.unique(self.folds, return_inverse=True)[1]


def shrunken_means(codes: Array, known: int, y: Array, targets: Targets) -> tuple[Array, Array]:
    """Distances from the overall mean: for each code below `known`, and for each row. Other codes get 0."""
    folds, weights = targets.fold_numbers, np.where(np.isnan(y), 0, targets.weights)
    shape, cells = (folds.max() + 1, known + 1), folds * (known + 1) + np.minimum(codes, known)
    counts = np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells, np.where(np.isnan(y), 0, weights * y), counts.size).reshape(shape)

    def shrunken(sums: Array, counts: Array) -> Array:
        overall = sums.sum(axis=-1, keepdims=True) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
        means = (sums - counts * overall) / (counts + _PRIOR_ROWS)
        means[..., known] = 0
        return means

    all_sums, all_counts = sums.sum(axis=0), counts.sum(axis=0)
    return shrunken(all_sums, all_counts)[:known], shrunken(all_sums - sums, all_counts - counts).take(cells)


@dataclass(frozen=True)
class Candidate:
    """A number, or a date's day, whose values repeat."""

    position: int
    part: str
    shift: float
    keys: Array  # sorted
    codes: Array  # of the rows, with len(keys) for a blank


def candidates(columns: Columns) -> Iterator[Candidate]:
    for position, column in columns.used.items():
        if not isinstance(column, Numbers):
            continue
        for part in ("value",) if column.reader.kind == "number" else ("day", "day_of_year"):
            x = PARTS[part](column.values)
            finite = x[np.isfinite(x)]
            # Keys are float32, so that a value matches in either precision. Large codes are shifted to fit.
            shift = -float(np.median(finite)) if np.abs(finite).min() > 1 << 24 else 0.0
            with np.errstate(over="ignore"):
                x = (x + shift).astype(np.float32)
            keys = np.unique(x[np.isfinite(x)])
            if _FEW_VALUES < len(keys) < len(x) / 3:
                yield Candidate(
                    position, part, shift, keys, np.where(np.isfinite(x), keys.searchsorted(x), len(keys))
                )


def value_means(columns: Columns, errors: Array, targets: Targets) -> list[tuple[int, ValueMeans, Array]]:
    """Where an exact value, such as a holiday or a flight number, tells what a linear model misses.

    `errors` are that model's. Gives each such input's column, its table, and its value in each row.
    """
    best: list[tuple[float, int, ValueMeans, Array]] = []
    for one in candidates(columns):
        for error in errors.T:
            means, of_rows = shrunken_means(one.codes, len(one.keys), error, targets)
            agreement = (targets.weights * of_rows * error)[~np.isnan(error)]
            evidence = float(agreement.sum() / np.sqrt(agreement @ agreement + 1e-12))
            if evidence > _LEAST_EVIDENCE:
                scale = _DEVIATION / of_rows.std()
                table = ValueMeans(one.part, one.shift, one.keys, (scale * means).astype(np.float32))
                best.append((evidence, one.position, table, (scale * of_rows).astype(np.float32)))
                best = sorted(best, key=lambda found: -found[0])[:MOST_VALUE_MEANS]
    return [found[1:] for found in best]
