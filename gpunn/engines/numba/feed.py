"""Where the compiled ops find the user's data and the epoch's order."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse
from gpunn.data.rows import Dataset
from gpunn.engines.numba.calls import address
from gpunn.engines.numba.records import EPOCH, SOURCE
from gpunn.engines.numba.rules import is_plain_number
from gpunn.engines.task import Epoch
from gpunn.program.parameters import Array

TARGETS, VALUES, INDICES, STARTS = range(4)  # the sources; only a sparse X has the last two


def _arrays(data: Dataset) -> list[Array]:
    X = data.X
    return [data.targets, X.data, X.indices, X.indptr] if is_sparse(X) else [data.targets, X]


@cache
def _table(dtype: np.dtype[Any]) -> Array:
    """The value of each bit pattern, for a type of one or two bytes that Numba lacks, such as float16."""
    if is_plain_number(dtype):
        return None
    with np.errstate(invalid="ignore"):
        return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).astype(np.float64)


class Feed:
    def __init__(self, data: Dataset) -> None:
        self._arrays = _arrays(data)  # the ops hold only their addresses
        self._dtypes = [array.dtype for array in self._arrays]
        self.is_sparse, self.has_labels = is_sparse(data.X), data.targets.ndim == 1
        self._sources = np.array(
            [(address(a), a.strides[0], a.strides[-1], address(_table(a.dtype))) for a in self._arrays],
            SOURCE,
        )
        self._epoch = np.zeros(1, EPOCH)
        self.epoch = address(self._epoch)
        self._held_epoch: tuple[Array, ...] = ()

    def start_epoch(self, epoch: Epoch) -> None:
        weights = None if epoch.weights is None else np.ascontiguousarray(epoch.weights, np.float64)
        self._held_epoch = epoch.order.resolved, weights
        self._epoch[0] = tuple(map(address, self._held_epoch))

    def move_to(self, X: Array) -> None:
        """Read these rows, which are a slice of the data's own."""
        self._sources["address"][VALUES] = address(X)

    def source(self, number: int) -> int:
        return address(self._sources) + number * SOURCE.itemsize

    def storage(self, number: int) -> tuple[np.dtype[Any], bool]:
        """The dtype in which an op loads a source's numbers, and whether it then looks them up."""
        dtype = self._dtypes[number]
        return (dtype, False) if is_plain_number(dtype) else (np.dtype(f"u{dtype.itemsize}"), True)

    def sparse_storage(self) -> tuple[Any, ...]:
        return (*self.storage(VALUES), self._dtypes[INDICES], self._dtypes[STARTS])
