"""The box that a neural field's coordinates lie in, which its input scaling maps onto a fixed one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpunn.data.arrays import is_sparse, row_chunks, to_host
from gpunn.data.rows import Rows
from gpunn.program.architecture import Architecture
from gpunn.program.parameters import Array
from gpunn.program.state import State

# n uniform points leave a gap of more than this / n at an end of their range once in 3,000 times.
_GAP = 8
_NEAR = 0.1  # a box whose sides are so near −1 and 1 is the one that SIREN was designed for


@dataclass(frozen=True)
class Box:
    low: Array
    high: Array

    @classmethod
    def around(cls, rows: Rows) -> Box:
        nothing = np.full(rows.data.X.shape[1], np.inf)
        boxes = (cls(x.min(axis=0), x.max(axis=0)) for x in _points(rows) if len(x))
        box: Box = rows.total(sum(boxes, cls(nothing, -nothing)))
        return box

    def __add__(self, other: Box) -> Box:
        return Box(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    @property
    def width(self) -> Array:
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    def onto_unit_cube(self) -> Array:
        return np.stack([self.low, 1 / self.width])


def _points(rows: Rows) -> Iterator[Array]:
    """The rows that have any weight, some at a time, on the host."""
    X = rows.X
    for chunk in row_chunks(X):
        x = to_host(X[chunk]).astype(np.float64, order="F")
        yield x if rows.weights is None else x[rows.weights[chunk] > 0]


def scaling_for_sines(rows: Rows) -> Array:
    """The input scaling that brings the rows between −1 and 1."""
    box = Box.around(rows)
    is_near = np.maximum(np.abs(box.low + 1), np.abs(box.high - 1)) <= _NEAR
    return np.where(is_near, [[0.0], [1.0]], [(box.low + box.high) / 2, 2 / box.width])


def scaling_for_bounds(architecture: Architecture) -> Array:
    """The input scaling of a grid that was given bounds, and else None."""
    if not (architecture.encoding and architecture.encoding.bounds):
        return None
    return Box(
        *(np.full(architecture.sizes[0], side) for side in architecture.encoding.bounds)
    ).onto_unit_cube()


def with_bounds(state: State, rows: Rows, is_partial: bool) -> State:
    """Give a grid its box, before it trains on these rows. The box cannot change once it has one."""
    encoding = state.architecture.encoding
    if not encoding:
        return state
    if is_sparse(rows.data.X):
        raise ValueError("encoding=HashGrid(...) takes dense coordinates, and X is sparse. Pass X.toarray().")
    if state.input_scaling is not None:
        if not encoding.bounds:
            _check_inside(state.input_scaling, rows)
        return state
    if not rows.total_weight > 0:  # the fit is about to refuse these rows
        return state
    box = Box.around(rows)
    margin = is_partial * min(1, _GAP / len(rows)) * (box.high - box.low)  # a first batch is only a sample
    return replace(state, input_scaling=Box(box.low - margin, box.high + margin).onto_unit_cube())


def _check_inside(scaling: Array, rows: Rows) -> None:
    """Rows that are clamped teach the wrong place, and with no bounds given nobody has asked for that."""
    low, high, outside, count = scaling[0], scaling[0] + 1 / scaling[1], 0, 0
    for x in _points(rows):
        outside += int((np.abs((x - low) * scaling[1] - 0.5) > 0.501).any(axis=1).sum())
        count += len(x)
    if 2 * outside > count:
        raise ValueError(
            f"{outside:,} of these {count:,} rows lie outside the grid, which took its box from the first "
            f"rows that it trained on: {low.tolist()} to {high.tolist()}. Start again with "
            "HashGrid(bounds=(low, high)), and a box that holds all the rows."
        )
