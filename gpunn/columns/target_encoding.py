"""Target encodings and counts of categories and repeated numbers. A training row's come from other folds."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from gpunn.columns.columns import Columns, Numbers
from gpunn.columns.fitted import PARTS, ValueEncoding
from gpunn.columns.numeric import rounded
from gpunn.program.parameters import Array

_MOST_VALUE_ENCODINGS = 8
_PRIOR_ROWS = 10  # a mean is pulled towards the overall mean, as if by so many rows
_FEW_VALUES = 12  # a network tells so few apart by itself
_LEAST_EVIDENCE = 4  # standard errors
_LEAST_TEACHING = 0.74  # of the rows
_DEVIATION = 0.5  # of such an input


@dataclass(frozen=True)
class Targets:
    """What the encoder may learn from y."""

    values: Array  # (rows, outputs), centred and of a scale near 1. Nothing is learned from a NaN.
    weights: Array  # that average 1
    folds: Array  # a row's target encoding draws only on the targets of other folds
    teaches: Array = None  # the rows whose targets may shape the other inputs; None for all

    @classmethod
    def none(cls, rows: int) -> Self:
        return cls(np.empty((rows, 0)), np.ones(rows), np.zeros(rows, np.intp))

    @cached_property
    def fold_numbers(self) -> Array:
        return np.unique(self.folds, return_inverse=True)[1]


def totals(codes: Array, known: int, targets: Targets, *values: Array) -> tuple[Array, ...]:
    """The sums of each of `values` as (folds, known + 1), and last each row's flat position in those."""
    folds = targets.fold_numbers
    shape, cells = (folds.max() + 1, known + 1), folds * (known + 1) + np.minimum(codes, known)
    return *(np.bincount(cells, one, shape[0] * shape[1]).reshape(shape) for one in values), cells


def log_counts(codes: Array, known: int, targets: Targets) -> tuple[Array, Array]:
    """How common a code is, centred: for each code below `known` and then for any other, and for each row.

    A training row counts the other folds alone, so it counts neither itself, its copies nor its group.
    """
    counts, cells = totals(codes, known, targets, targets.weights)
    counts[:, known] = 0
    in_all = counts.sum(axis=0)
    by_row = np.log1p((in_all - counts).take(cells))
    # Where no training row had a rare code, the networks cannot know what a low count means.
    by_code = np.log1p(in_all * (1 - 1 / len(counts))).clip(by_row.min(), by_row.max())
    mean, scale = by_row.mean(), _DEVIATION / max(by_row.std(), _DEVIATION)
    return scale * (by_code - mean), scale * (by_row - mean)


def shrunken_means(
    codes: Array, known: int, y: Array, targets: Targets, prior_rows: int = _PRIOR_ROWS
) -> tuple[Array, Array]:
    """The mean of y less the overall mean: for each code below `known`, and for each row. Others get 0."""
    weights, y = np.where(np.isnan(y), 0, targets.weights), np.nan_to_num(y)
    counts, sums, cells = totals(codes, known, targets, weights, weights * y)

    def shrunken(sums: Array, counts: Array) -> Array:
        overall = sums.sum(axis=-1, keepdims=True) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
        means = (sums - counts * overall) / (counts + prior_rows)
        means[..., known] = 0
        return means

    by_code = shrunken(sums.sum(axis=0), counts.sum(axis=0))[:known]
    # A large network can work out a held-out row's target from the encodings of the rows that it trains on,
    # and then seems better than it is. So those targets are left out, unless they are too many to spare.
    if targets.teaches is not None and targets.teaches.mean() >= _LEAST_TEACHING:
        weights = weights * targets.teaches
        counts, sums, _ = totals(codes, known, targets, weights, weights * y)
    return by_code, shrunken(sums.sum(axis=0) - sums, counts.sum(axis=0) - counts).take(cells)


@dataclass(frozen=True)
class Candidate:
    """A number, or a date's day, whose values repeat."""

    position: int
    part: str
    shift: float
    keys: Array  # sorted
    codes: Array  # of the rows, with len(keys) for any other value


def candidates(columns: Columns) -> Iterator[Candidate]:
    for position, column in columns.used.items():
        if not isinstance(column, Numbers):
            continue
        for part in ("value",) if column.reader.kind == "number" else ("day", "day_of_year"):
            x = PARTS[part](column.values)
            finite = x[np.isfinite(x)]
            # Keys are float32, so that a value matches in either precision. Large codes are shifted to fit.
            middle = rounded(
                float(np.quantile(finite, 0.5, method="lower")),
                (float(finite.max()) - float(finite.min())) / 100,
            )
            shift = -middle if np.abs(finite).min() > 1 << 24 else 0.0
            with np.errstate(over="ignore"):
                x = (x + shift).astype(np.float32)
            keys, counts = np.unique(x[np.isfinite(x)], return_counts=True)
            if _FEW_VALUES < len(keys) < len(x) / 3:
                keys = keys[counts > 1]  # one row's own value is not stored
                codes = np.where(np.isin(x, keys), keys.searchsorted(x), len(keys))
                yield Candidate(position, part, shift, keys, codes)


def value_encodings(
    columns: Columns, residuals: Array, targets: Targets
) -> list[tuple[int, ValueEncoding, Array]]:
    """Finds where an exact value, such as a holiday or a flight number, tells what a linear model misses.

    `residuals` are that model's. Gives each such input's column, its table, and its value in each row.
    """
    best: list[tuple[float, int, ValueEncoding, Array]] = []
    for one in candidates(columns):
        for residual in residuals.T:
            means, of_rows = shrunken_means(one.codes, len(one.keys), residual, targets)
            agreement = (targets.weights * of_rows * residual)[~np.isnan(residual)]
            evidence = float(agreement.sum() / np.sqrt(agreement @ agreement + 1e-12))
            if evidence > _LEAST_EVIDENCE:
                scale = _DEVIATION / of_rows.std()
                table = ValueEncoding(one.part, one.shift, one.keys, (scale * means).astype(np.float32))
                best.append((evidence, one.position, table, (scale * of_rows).astype(np.float32)))
                best = sorted(best, key=lambda found: -found[0])[:_MOST_VALUE_ENCODINGS]
    return [found[1:] for found in best]
