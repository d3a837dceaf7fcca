"""The multiresolution hash encoding (T. Müller and others, "Instant neural graphics primitives", 2022)."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.program.grid import Grid
from gpunn.program.layers.backprop import Backward, Tensor
from gpunn.program.parameters import Array, Parameter, Start
from gpunn.program.recorder import Recorder

_MOST_DIMENSIONS, _MOST_LEVELS, _MOST_CELLS = 4, 32, 2**20
_MOST_ENTRIES, _MOST_NUMBERS = 2**24, 2**28  # of one level, and of all the levels
_INITIAL_BOUND = 1e-4


@dataclass(frozen=True)
class HashGrid:
    """Learned features on grids of several resolutions, which the first layer sees in place of X.

    X has 1 to 4 coordinates. A point's features are interpolated linearly from the corners of its cell.

    levels : int, at most 32
        The number of grids. Their resolutions grow geometrically.
    features : 1, 2, 4 or 8
        The numbers that are learned at each corner.
    table_size : a power of two, at most 2**24
        The most entries of one level. The corners of a level that has more share them by a hash.
    coarsest, finest : int, at most 2**20
        The cells along each axis of the first level and of the last. A single level has `finest`.
    bounds : (low, high) or None
        Two opposite corners of the box that the grids cover, in X's units. Each is one number, or one for
        each coordinate. By default it is the training rows' box. Points outside it are clamped.
    """

    levels: int = 16
    features: int = 2
    table_size: int = 2**19
    coarsest: int = 16
    finest: int = 512
    bounds: Any = None

    def __post_init__(self) -> None:
        limits = {"levels": _MOST_LEVELS, "features": 8, "table_size": _MOST_ENTRIES}
        for name, most in (limits | {"coarsest": _MOST_CELLS, "finest": _MOST_CELLS}).items():
            value = checks.whole_number(name, getattr(self, name), 2 if name == "table_size" else 1, most)
            if name in ("features", "table_size") and value.bit_count() != 1:
                above = 1 << value.bit_length()
                raise ValueError(f"{name}={value} is not a power of two. Use {above // 2} or {above}.")
            object.__setattr__(self, name, value)
        if self.finest < self.coarsest:
            raise ValueError(f"finest={self.finest} is below coarsest={self.coarsest}. Lower coarsest.")
        if self.bounds is not None:
            object.__setattr__(self, "bounds", _read_bounds(self.bounds))

    def _grid(self, dimensions: int) -> Grid:
        if dimensions > _MOST_DIMENSIONS:
            raise ValueError(
                f"encoding=HashGrid(...) takes 1 to {_MOST_DIMENSIONS} coordinates, not {dimensions} inputs. "
                "Pass the coordinates alone, or use embedding, which takes any number."
            )
        if self.bounds and np.shape(self.bounds[0]) not in ((), (dimensions,)):
            raise ValueError(
                f"bounds={self.bounds} has {len(self.bounds[0])} coordinates, and there are {dimensions} "
                "inputs. Give (low, high), each with one number for each input."
            )
        resolutions = np.geomspace(self.finest, self.coarsest, self.levels)[::-1].tolist()
        grid = Grid(dimensions, self.features, self.table_size, tuple(map(round, resolutions)))
        if (numbers := sum(grid.sizes) * self.features) > _MOST_NUMBERS:
            raise ValueError(
                f"encoding={self!r} holds {numbers:,} numbers for {dimensions} coordinates, and the limit is "
                f"{_MOST_NUMBERS:,}. Lower table_size, levels or features."
            )
        return grid

    def _encode(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> HashGrid:
        return cls(**encoded)


def _read_bounds(bounds: Any) -> tuple[Any, ...]:
    """As plain floats, which can be hashed and stored."""
    try:
        low, high = np.broadcast_arrays(*(np.asarray(corner, np.float64) for corner in bounds))
    except (TypeError, ValueError):
        low = high = np.zeros(())
    with np.errstate(all="ignore"):
        width = high - low
    if low.ndim > 1 or not (np.isfinite(width) & (width > 0)).all():
        raise ValueError(
            f"bounds={bounds!r} is not a box. Give (low, high) with low below high, each one finite number "
            "or one for each coordinate, such as (0, 1) or ([0, 0], [479, 639])."
        )
    return tuple(tuple(corner.tolist()) if corner.ndim else float(corner) for corner in (low, high))


def read_encoding(name: str, value: object) -> HashGrid:
    if not isinstance(value, HashGrid):
        raise ValueError(f"{name}={value!r} is unknown. Use gpunn.HashGrid(...) or None.")
    return value


class GridEncoding:
    """It takes points of the unit cube. The state's `input_scaling` maps the grid's bounds onto that."""

    def __init__(self, grid: Grid, rate: float) -> None:
        self.grid = grid
        self.table = Parameter("table", sum(grid.sizes) * grid.features, 0, self._initial, rate, True)
        self.parameters = (self.table,)

    def __call__(self, ops: Recorder, x: Tensor) -> tuple[Tensor, Backward]:
        features = ops.lookup(self.table, self.grid, x)  # Σ over the corners c of w_c(x) · table[c]

        def backward(error: Tensor) -> Tensor:
            ops.scatter_add(error, self.grid, x, out=self.table)  # ∂Loss/∂table[c] = Σ w_c(x) · error
            slopes = [ops.lookup(self.table, self.grid, x, along=axis) for axis in range(x.units)]
            return reduce(ops.join, [ops.sum_units(error * slope) for slope in slopes])

        return features, backward

    def _initial(self, start: Start) -> Array:
        return start.generator.uniform(-_INITIAL_BOUND, _INITIAL_BOUND, (self.table.units, 1))
