"""The `field` workload's image, and its hash grid in PyTorch and JAX.

The peers look up all the levels and corners in one gather, with the rows innermost, which is their fastest
layout on a CPU. They update the whole table with Adam, so the table is a small one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

Array = Any
Encoder = Callable[[Array, Array], Array]  # from the table and points of the unit square to their features

_SIDES = np.array([[0, 1, 0, 1], [0, 0, 1, 1]], np.int32)[..., None]  # of the four corners, along each axis
_HASH_FACTOR = 2654435761


class GridShape(NamedTuple):
    """The arguments of `gpunn.HashGrid`. The table's size is that of tiny-cuda-nn's example for images."""

    levels: int = 16
    features: int = 2
    table_size: int = 2**15
    coarsest: int = 16
    finest: int = 512

    def _levels(self) -> tuple[Array, Array]:
        """Each level's cells along an axis, and its entries, as (levels, 1, 1)."""
        cells = np.geomspace(self.coarsest, self.finest, self.levels).round().astype(np.int32)[:, None, None]
        return cells, np.minimum((cells + 1) ** 2, self.table_size)

    def constants(self) -> dict[str, Array]:
        cells, sizes = self._levels()
        is_hashed, starts = (cells + 1) ** 2 > sizes, sizes.cumsum(axis=0, dtype=np.int32) - sizes
        strides = np.where(is_hashed, _HASH_FACTOR % self.table_size, cells + 1)
        return {"cells": cells, "is_hashed": is_hashed, "strides": strides, "starts": starts, "sides": _SIDES}

    def initial_table(self, rng: np.random.Generator) -> Array:
        return rng.uniform(-1e-4, 1e-4, (self._levels()[1].sum(), self.features)).astype(np.float32)


def image(rows: int, finest: int) -> tuple[Array, Array]:
    """Random points of an image that has detail at every scale up to the grid's."""
    rng = np.random.default_rng(0)
    X, frequencies = rng.random((rows, 2), dtype=np.float32), np.geomspace(2, finest, 12)
    directions = np.exp(2j * np.pi * rng.random(len(frequencies))) * frequencies
    waves = np.sin(X @ [directions.real, directions.imag] + 6 * rng.random(len(frequencies)))
    y = waves @ frequencies**-0.5 + 0.02 * rng.standard_normal(rows)
    return X, (y / y.std()).astype(np.float32)


def _corners(xp: Any, grid: GridShape, c: dict[str, Array], x: Array, whole: Callable[[Array], Array]) -> Any:
    """The entries and weights, (levels, corners, rows), in either library."""
    corners, weights = [], 1.0
    for axis in range(2):
        place = xp.clip(x[:, axis], 0, 1) * c["cells"]
        cell = xp.minimum(whole(place), c["cells"] - 1)
        corners.append(cell + c["sides"][axis])
        weights = weights * xp.where(c["sides"][axis] == 1, place - cell, 1 - (place - cell))
    first, second = corners[0], corners[1] * c["strides"]
    entries = xp.where(c["is_hashed"], (first ^ second) & (grid.table_size - 1), first + second)
    return entries + c["starts"], weights


def torch_encoder(grid: GridShape, device: str) -> Encoder:
    import torch

    c = {name: torch.as_tensor(value, device=device) for name, value in grid.constants().items()}
    features = torch.arange(grid.features, device=device)[:, None]

    def encode(table: Array, x: Array) -> Array:
        entries, weights = _corners(torch, grid, c, x, torch.Tensor.int)
        # A gather of single numbers trains three times as fast as index_select of whole entries.
        places = grid.features * entries[:, :, None] + features
        values = table.view(-1).gather(0, places.flatten()).view(places.shape)
        return (values * weights[:, :, None]).sum(1).flatten(0, 1).T

    return encode


def jax_encoder(grid: GridShape) -> Encoder:
    import jax.numpy as jnp

    c = {name: jnp.asarray(value) for name, value in grid.constants().items()}

    def encode(table: Array, x: Array) -> Array:
        entries, weights = _corners(jnp, grid, c, x, lambda place: place.astype(jnp.int32))
        values = table.at[entries].get(mode="promise_in_bounds")
        return (values * weights[..., None]).sum(1).swapaxes(0, 1).reshape(len(x), -1)

    return encode
