"""A model's share of a data set, and what is computed from one."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, on_host, row_chunks, to_device_of, to_host
from gpunn.data.summary import Moments, column_moments
from gpunn.program.parameters import Array


@dataclass(eq=False)
class Dataset:
    X: Any  # dense in any dtype and order, or CSR with sorted indices; on the host or a device
    targets: Array  # int32 labels (rows,), or numbers (rows, K)
    gradients: Array = None  # `y_gradients`, (rows, outputs · features), in the order that a step takes them
    gradient_weight: float = 0.0

    def for_training(self) -> Dataset:
        """With any derivatives as further columns of the targets, which is all that an engine gathers."""
        if self.gradients is None:
            return self
        return Dataset(self.X, namespace(self.targets).concatenate([self.targets, self.gradients], axis=1))


def _whole(value: Any) -> Any:
    return value


@dataclass(eq=False)
class Rows:
    data: Dataset
    weights: Array = None  # on the host, one for each of these rows
    index: Array = None  # which rows of the data; all of them by default
    total: Callable[[Any], Any] = _whole  # where these rows are one shard: sums a value over all the shards

    def __len__(self) -> int:
        return int(self.data.X.shape[0] if self.index is None else len(self.index))

    @property
    def total_weight(self) -> float:
        return float(self.total(len(self) if self.weights is None else self.weights.sum()))

    @property
    def X(self) -> Any:
        return self._own(self.data.X)

    @property
    def targets(self) -> Array:
        return self._own(self.data.targets)

    def _own(self, values: Any) -> Any:
        return values if self.index is None else values[to_device_of(self.index, values)]

    def subset(self, positions: Array) -> Rows:
        if positions is None:
            return self
        weights = None if self.weights is None else self.weights[positions]
        return replace(
            self, weights=weights, index=positions if self.index is None else self.index[positions]
        )

    def sample(self, most: int) -> Rows:
        """About so many, evenly spaced among those that have any weight."""
        if self.weights is None and len(self) <= most:
            return self
        counted = (
            range(len(self)) if self.weights is None or not self.weights.any() else self.weights.nonzero()[0]
        )
        return self.subset(np.asarray(counted[:: max(1, len(counted) // most)]))

    def moments(self, values: Any) -> Moments:
        """Of the data's `X` or `targets`, over these rows."""
        moments: Moments = self.total(column_moments(values, self.weights, self.index))
        return moments


def standardising(values: Any, weights: Array = None) -> Array:
    """The shift and factor, (2, columns), that give each column mean 0 and variance 1."""
    return column_moments(values, weights).standardising()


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


def fingerprint(*shares: Rows | None, repeats: int = 1) -> str:
    """A digest of the values, whatever their dtype, order or place. Each target counts `repeats` times."""
    digest = hashlib.sha256()
    for rows in shares:
        X: Any = rows and rows.data.X
        targets: Any = rows and (
            rows.data.targets if repeats == 1 else rows.data.targets.repeat(repeats, axis=1)
        )
        others = [targets, rows.weights] if rows else []
        if rows and rows.data.gradient_weight:
            others += [rows.data.gradients, np.array([rows.data.gradient_weight])]
        for array in [*((X.data, X.indices, X.indptr) if is_sparse(X) else (X,)), *others]:
            digest.update(repr(None if array is None else array.shape).encode())
            for chunk in () if array is None else row_chunks(array):
                digest.update(np.ascontiguousarray(to_host(array[chunk]), "<f8").data)
    return digest.hexdigest()
