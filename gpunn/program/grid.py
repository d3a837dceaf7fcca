"""The shape of a multiresolution grid over the unit cube, and where each level's entries lie in its table."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gpunn.program.parameters import Array

_HASH_FACTORS = (1, 2654435761, 805459861, 3674653429)  # those of Müller and others, one for each axis


@dataclass(frozen=True)
class Grid:
    """The table holds `features` numbers for each entry, and one level's entries after another's.

    The corner with the whole coordinates c has the entry `start` + Σ c · `strides` on a level that fits its
    table. On a hashed level, the terms are joined by exclusive or, and the result is taken mod `table_size`.
    """

    dimensions: int
    features: int
    table_size: int  # a power of two
    resolutions: tuple[int, ...]  # each level's cells along an axis, in rising order

    @property
    def levels(self) -> int:
        return len(self.resolutions)

    @property
    def corners(self) -> int:
        """Of one cell."""
        return 1 << self.dimensions

    @property
    def units(self) -> int:
        """Feature f of level l is unit l · features + f."""
        return self.levels * self.features

    @cached_property
    def sizes(self) -> list[int]:
        """Each level's entries."""
        return [min((cells + 1) ** self.dimensions, self.table_size) for cells in self.resolutions]

    @cached_property
    def starts(self) -> Array:
        return np.cumsum([0, *self.sizes[:-1]], dtype=np.int64)

    @cached_property
    def is_hashed(self) -> Array:
        return np.array([(cells + 1) ** self.dimensions > self.table_size for cells in self.resolutions])

    @cached_property
    def strides(self) -> Array:
        """(levels, dimensions)."""
        axes, factors = range(self.dimensions), [factor % self.table_size for factor in _HASH_FACTORS]
        levels = zip(self.resolutions, self.is_hashed)
        strides = [[factors[a] if hashed else (cells + 1) ** a for a in axes] for cells, hashed in levels]
        return np.array(strides, np.int64)

    def level_table(self) -> Array:
        """For compiled code, a line for each level: resolution, start, the hash's mask or 0, and strides."""
        masks = self.is_hashed * (self.table_size - 1)
        return np.column_stack([self.resolutions, self.starts, masks, self.strides]).astype(np.uint32, "C")

    def corner_offsets(self) -> Array:
        """(corners, dimensions): 1 where a corner lies on its cell's upper side along an axis, and else 0."""
        return np.arange(self.corners, dtype=np.int64)[:, None] >> np.arange(self.dimensions) & 1
