"""Pairs of categories, such as a shop and a product, whose target tells what neither column does alone."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations

import numpy as np

from gpunn.columns.columns import Categories, Columns
from gpunn.columns.fitted import PairEncoding
from gpunn.columns.numeric import unexplained
from gpunn.columns.target_encoding import Targets, log_counts, shrunken_means, totals
from gpunn.program.parameters import Array

MOST_OUTPUTS = 4  # targets or classes that a pair has a target encoding of
_MOST_COLUMNS = 12  # those with the most categories are tried, so 66 pairs
_FEW_PAIRS = 50  # a network tells so few apart by itself
_PRIOR_ROWS = 3  # fewer than for one category, since most pairs are rare
_LEAST_EVIDENCE = 3  # standard errors
_SAMPLED_ROWS = 100_000
_MOST_KEYS = 1 << 18  # of one pair of columns; the commonest are stored


def candidates(columns: Columns) -> list[tuple[int, int]]:
    sizes = {position: _size(one) for position, one in columns.used.items() if isinstance(one, Categories)}
    largest = sorted(sorted(sizes, key=lambda position: -sizes[position])[:_MOST_COLUMNS])
    return [pair for pair in combinations(largest, 2) if sizes[pair[0]] * sizes[pair[1]] > _FEW_PAIRS]


def choose(
    columns: Columns, targets: Targets, rows: Array, inputs: Array, most: int, generator: np.random.Generator
) -> list[tuple[int, int]]:
    """Forward selection of the pairs that add most to a linear model of `inputs`, which are those of `rows`.

    A row is judged by an encoding from the other folds, so a pair that only memorises rows is not chosen.
    """
    others = generator.permutation(np.delete(np.arange(columns.rows), rows))
    sample = np.concatenate([rows, others[: max(0, _SAMPLED_ROWS - len(rows))]])
    sampled = Targets(targets.values[sample, :MOST_OUTPUTS], targets.weights[sample], targets.folds[sample])
    pairs, encodings = [], []
    for pair in candidates(columns):
        keys, codes = _coded(columns, pair, sample)
        if _FEW_PAIRS < len(keys) < np.count_nonzero(codes < len(keys)):  # many, and some repeat
            pairs.append(pair)
            encodings += [by_row[: len(rows)] for _, by_row in _target_encodings(codes, len(keys), sampled)]
    if not pairs:
        return []
    y, weights = sampled.values[: len(rows)].T, sampled.weights[: len(rows)]
    left = unexplained(inputs, np.array([*np.nan_to_num(y), *encodings], np.float32).T, weights).T
    left = left.reshape(-1, *y.shape) * np.sqrt(weights) * ~np.isnan(y)
    return [pairs[i] for i in _forward_selection(left[1:], left[0], most)]


def _evidence(features: Array, residuals: Array) -> Array:
    """How well each candidate agrees with the residuals, in standard errors."""
    agreement = np.einsum("ckr,kr->cr", features, residuals)
    return agreement.sum(axis=1) / np.sqrt(np.einsum("cr,cr->c", agreement, agreement) + 1e-6)


def _forward_selection(features: Array, residuals: Array, most: int) -> list[int]:
    """`features` are (candidates, outputs, rows), and `residuals` (outputs, rows). Both are overwritten.

    Each candidate must tell something by itself. Of those, the next is the one that adds most to the others.
    """
    chosen: list[int] = []
    is_open = _evidence(features, residuals) > _LEAST_EVIDENCE
    while len(chosen) < most and is_open.any():
        best = int(np.where(is_open, _evidence(features, residuals), -np.inf).argmax())
        chosen.append(best)
        unit = features[best] / np.linalg.norm(features[best], axis=1, keepdims=True).clip(1e-12)
        for line in (residuals, *features):
            line -= np.einsum("kr,kr->k", line, unit)[:, None] * unit
        is_open[best] = False
    return chosen


def encode(columns: Columns, pair: tuple[int, int], targets: Targets) -> tuple[PairEncoding, Array]:
    """Also gives the training rows' inputs, which come from the other folds."""
    keys, codes = _coded(columns, pair, slice(None))
    parts = [*_target_encodings(codes, len(keys), targets), log_counts(codes, len(keys), targets)]
    table, inputs = (np.array(lines, np.float32).T for lines in zip(*parts))
    return PairEncoding(pair[1], keys, np.ascontiguousarray(table)), inputs


def _target_encodings(codes: Array, known: int, targets: Targets) -> Iterator[tuple[Array, Array]]:
    """For each output: by key and then for any other pair, and by row.

    One row's target is not stored, so a pair needs two rows. In training it needs two in the other folds.
    """
    counts, cells = totals(codes, known, targets, None)
    in_all = counts.sum(axis=0)
    in_others = (in_all - counts).take(cells)
    for y in targets.values.T[:MOST_OUTPUTS]:
        by_key, by_row = shrunken_means(codes, known, y, targets, _PRIOR_ROWS)
        yield np.append(by_key, 0) * (in_all > 1), (by_row * (in_others > 1)).astype(np.float32)


def _size(column: Categories) -> int:
    return len(column.reader.categories)


def _coded(columns: Columns, pair: tuple[int, int], rows: Array | slice) -> tuple[Array, Array]:
    """The sorted keys of the pairs that occur, and each row's position among them, or else their number."""
    first, second = (columns.used[position] for position in pair)
    assert isinstance(first, Categories) and isinstance(second, Categories)
    a, b = first.values[rows].astype(np.int64), second.values[rows]
    all_keys = np.where((a < _size(first)) & (b < _size(second)), a * (_size(second) + 2) + b, -1)
    keys, codes, counts = np.unique(all_keys, return_inverse=True, return_counts=True)
    is_kept = keys >= 0
    is_kept[np.argsort(-counts * is_kept, kind="stable")[_MOST_KEYS:]] = False
    return keys[is_kept], np.where(is_kept, np.cumsum(is_kept) - 1, is_kept.sum())[codes]
