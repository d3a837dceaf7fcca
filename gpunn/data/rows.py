"""A model's share of a data set, and what is computed from one."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, on_host, row_chunks, to_device_of, to_host
from gpunn.engines.ops import Dataset
from gpunn.layers.architecture import Array
from gpunn.training.ranks import Ranks


@dataclass(eq=False)
class Rows:
    data: Dataset
    weights: Array = None  # on the host, one for each of these rows
    index: Array = None  # which rows of the data; all of them by default

    def __len__(self) -> int:
        return int(self.data.X.shape[0] if self.index is None else len(self.index))

    @property
    def total_weight(self) -> float:
        return float(len(self) if self.weights is None else self.weights.sum())

    def subset(self, index: Array) -> Rows:
        """Of rows that are still the whole data."""
        return (
            self
            if index is None
            else Rows(self.data, None if self.weights is None else self.weights[index], index)
        )

    def moments(self, values: Any, ranks: Ranks) -> tuple[Array, Array]:
        """Each column's weighted mean and variance, 0 for a constant one, over these rows of every rank."""
        total, sums = (
            ranks.sum(self.total_weight),
            self._sparse_sums if is_sparse(values) else self._dense_sums,
        )
        rough = ranks.sum(sums(values, np.zeros(values.shape[1]))[0]) / total
        # A long sum drifts, by more than a constant column varies; the second pass measures that too.
        drift, squares = ranks.sum(sums(values, rough)) / total
        mean, variance = rough + drift, squares - drift**2
        return mean, np.where(variance <= (1e-14 * mean) ** 2, 0, variance)

    def _dense_sums(self, values: Array, centre: Array) -> Array:
        """The weighted sums of value − centre and of its square, (2, columns)."""
        centre = to_device_of(centre, values)
        sums = namespace(values).zeros((2, len(centre)))
        for x, w in self._chunks(values):
            x -= centre
            weighted = x if w is None else x * w
            sums[0] += weighted.sum(axis=0)
            sums[1] += (weighted * x).sum(axis=0)
        return to_host(sums)

    def _sparse_sums(self, values: Any, centre: Array) -> Array:
        values = to_host(values) if self.index is None else to_host(values)[self.index]
        weights = np.ones(len(self)) if self.weights is None else self.weights
        stored, deviations = np.repeat(weights, np.diff(values.indptr)), values.data - centre[values.indices]
        sums = np.array([np.bincount(values.indices, stored * deviations**n, len(centre)) for n in (0, 1, 2)])
        full = np.bincount(values.indices, stored > 0, len(centre)) == np.count_nonzero(weights)
        zeros = np.where(full, 0, weights.sum() - sums[0])
        return sums[1:] + zeros * np.array([-centre, centre**2])

    def _chunks(self, values: Array) -> Iterator[tuple[Array, Any]]:
        for chunk in row_chunks(values[: len(self)]):
            x = (
                values[: len(self)][chunk]
                if self.index is None
                else values[to_device_of(self.index[chunk], values)]
            )
            w = None if self.weights is None else to_device_of(self.weights[chunk, None], values)
            yield x.astype(np.float64, order="C"), w

    def standardising(self, values: Any, ranks: Ranks) -> Array:
        """The shift and factor, (2, columns), that give each column mean 0 and variance 1."""
        mean, variance = self.moments(values, ranks)
        return np.stack([mean, 1 / np.sqrt(np.where(variance > 0, variance, 1))])


def join(datasets: Sequence[Dataset]) -> Dataset:
    """One after another, so that models with data of their own can share a stack."""
    if len(datasets) == 1:
        return datasets[0]
    return Dataset(_stacked([data.X for data in datasets]), _stacked([data.targets for data in datasets]))


def _stacked(parts: list[Any]) -> Any:
    if is_sparse(parts[0]):
        from scipy import sparse

        return sparse.vstack([to_host(part) for part in parts], format="csr")
    if len({on_host(part) for part in parts}) > 1:
        parts = [to_host(part) for part in parts]
    return namespace(parts[0]).concatenate(parts)


def fingerprint(*shares: Rows | None) -> str:
    """A digest of the values, whatever their dtype, order or place."""
    digest = hashlib.sha256()
    for rows in shares:
        X: Any = rows and rows.data.X
        others = [rows.data.targets, rows.weights] if rows else []
        for array in [*((X.data, X.indices, X.indptr) if is_sparse(X) else (X,)), *others]:
            digest.update(repr(None if array is None else array.shape).encode())
            for chunk in () if array is None else row_chunks(array):
                digest.update(np.ascontiguousarray(to_host(array[chunk]), "<f8").data)
    return digest.hexdigest()
