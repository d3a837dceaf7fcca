"""What is known of a whole data set. Processes that each hold a shard add up their summaries with `+`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, row_chunks, to_device_of, to_host
from gpunn.program.parameters import Array

_ROUNDING_STEPS = 4  # a column whose deviation is within so many steps of its dtype varies by rounding alone


@dataclass(frozen=True)
class Summary:
    rows: int
    agreed: dict[str, Any]  # what must be the same in every shard, by its name in a message
    classes: Array = None  # after `+`, with repeats
    shards: int = 1

    def __add__(self, other: Summary) -> Summary:
        for what, value in self.agreed.items():
            if other.agreed.get(what) != value:
                raise ValueError(
                    f"{what} must be the same on every rank: "
                    f"rank 0 has {value}, rank {self.shards} has {other.agreed.get(what)}."
                )
        classes = None if self.classes is None else np.concatenate([self.classes, other.classes])
        return Summary(self.rows + other.rows, self.agreed, classes, self.shards + other.shards)


@dataclass(frozen=True)
class Moments:
    """Each column's weighted mean and variance. A NaN is left out of its column."""

    weight: Array
    mean: Array
    raw_variance: Array
    resolution: Array  # the relative step between neighbouring values of the column's dtype

    def __add__(self, other: Moments) -> Moments:
        weight = self.weight + other.weight
        share, gap = _ratio(other.weight, weight), other.mean - self.mean
        within = (1 - share) * self.raw_variance + share * other.raw_variance
        variance = within + share * (1 - share) * gap**2
        return Moments(
            weight, self.mean + share * gap, variance, np.maximum(self.resolution, other.resolution)
        )

    @property
    def variance(self) -> Array:
        """Exactly 0 for a constant column."""
        return np.where(self.raw_variance <= (1e-14 * self.mean) ** 2, 0, self.raw_variance)

    def standardising(self) -> Array:
        """The shift and factor, (2, columns), that give each column mean 0 and variance 1.

        A column that is constant, or differs by rounding alone, is centred but not magnified.
        """
        deviation = np.sqrt(self.variance)
        is_noise = deviation <= _ROUNDING_STEPS * self.resolution * np.abs(self.mean)
        scale: Array = np.where(is_noise, np.maximum(deviation, 1), deviation)
        return np.stack([self.mean, 1 / scale])


def column_moments(values: Any, weights: Array = None, index: Array = None) -> Moments:
    """Of the rows `index` of dense or sparse `values`, by default all, with one weight for each of them."""
    sums = _sparse_sums if is_sparse(values) else _dense_sums
    weight, total, _ = sums(values, weights, index, np.zeros(values.shape[1]))
    rough = _ratio(total, weight)
    # A long sum drifts, by more than a constant column varies; the second pass measures that too.
    drift, squares = _ratio(sums(values, weights, index, rough)[1:], weight)
    return Moments(weight, rough + drift, squares - drift**2, _resolution(values, rough, squares))


def _ratio(a: Array, b: Array) -> Array:
    return a / np.where(b > 0, b, 1)


def _resolution(values: Any, mean: Array, variance: Array) -> Array:
    steps = np.full(len(mean), np.finfo(values.dtype).eps if values.dtype.kind == "f" else 0.0, float)
    if values.dtype == np.float64 and not is_sparse(values):
        # A frame's float32 columns arrive as float64 when others are, but keep their coarse steps.
        single = float(np.finfo(np.float32).eps)
        for column in np.flatnonzero((variance > 0) & (variance <= (_ROUNDING_STEPS * single * mean) ** 2)):
            sample = to_host(values[:1000, column])
            with np.errstate(over="ignore"):
                if (sample.astype(np.float32) == sample).all() and (sample % 1).any():
                    steps[column] = single
    return steps


def _dense_sums(values: Array, weights: Array, index: Array, centre: Array) -> Array:
    """The weighted sums of 1, of value − centre and of its square, (3, columns)."""
    xp, centre = namespace(values), to_device_of(centre, values)
    sums = xp.zeros((3, len(centre)))
    for x, w in _chunks(values, weights, index):
        x -= centre
        missing = xp.isnan(x)
        if missing.any():
            x[missing], w = 0, ~missing * (1.0 if w is None else w)
        weighted = x if w is None else x * w
        sums[0] += len(x) if w is None else w.sum(axis=0)
        sums[1] += weighted.sum(axis=0)
        sums[2] += (weighted * x).sum(axis=0)
    return to_host(sums)


def _chunks(values: Array, weights: Array, index: Array) -> Iterator[tuple[Array, Any]]:
    count = len(values if index is None else index)
    size = next(row_chunks(values)).stop
    for start in range(0, count, size):
        chunk = slice(start, start + size)
        x = values[chunk if index is None else to_device_of(index[chunk], values)]
        w = None if weights is None else to_device_of(weights[chunk, None], values)
        yield x.astype(np.float64, order="C"), w


def _sparse_sums(values: Any, weights: Array, index: Array, centre: Array) -> Array:
    values = to_host(values) if index is None else to_host(values)[index]
    weights = np.ones(values.shape[0]) if weights is None else weights
    stored, deviations = np.repeat(weights, np.diff(values.indptr)), values.data - centre[values.indices]
    sums = np.array([np.bincount(values.indices, stored * deviations**n, len(centre)) for n in (0, 1, 2)])
    full = np.bincount(values.indices, stored > 0, len(centre)) == np.count_nonzero(weights)
    zeros = np.where(full, 0, weights.sum() - sums[0])
    return sums + zeros * np.array([np.ones_like(centre), -centre, centre**2])


def or_identity(scaling: Array, columns: int) -> Array:
    """The scaling, (2, columns), with None written out as shifts of 0 and factors of 1."""
    return np.repeat([[0.0], [1.0]], columns, axis=1) if scaling is None else scaling
