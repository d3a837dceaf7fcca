"""A grid's ops in NumPy: the lookup, the scatter-add, and the update of the entries that a batch touched."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gpunn.program.grid import Grid
from gpunn.program.ops import Plan, Update
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


def find_corners(grid: Grid, x: Array, along: int | None) -> tuple[Array, Array]:
    """The entry and the weight of each corner, (levels, corners, B), for points x, (dimensions, B)."""
    cells = np.array(grid.resolutions, x.dtype)[:, None, None]
    direct = np.count_nonzero(~grid.is_hashed)  # the coarse levels, which come first
    entries = np.zeros((grid.levels, grid.corners, x.shape[1]), np.intp)
    weights = np.ones(entries.shape, x.dtype)
    for axis, coordinate in enumerate(x):
        clamped = np.fmin(np.fmax(coordinate, 0), 1)
        place = clamped * cells
        cell = np.minimum(np.floor(place), cells - 1)
        upper = cells * (clamped == coordinate) if axis == along else place - cell
        lower = -upper if axis == along else 1 - upper
        stride = grid.strides[:, axis, None, None]
        term, known = cell.astype(np.intp) * stride, slice(1 << axis)
        # Each axis doubles the corners. The upper ones are made first, while the known ones are intact.
        for side, terms, factor in (
            (slice(1 << axis, 2 << axis), term + stride, upper),
            (known, term, lower),
        ):
            np.add(entries[:direct, known], terms[:direct], out=entries[:direct, side])
            np.bitwise_xor(entries[direct:, known], terms[direct:], out=entries[direct:, side])
            np.multiply(weights[:, known], factor, out=weights[:, side])
    entries[direct:] &= grid.table_size - 1
    entries += grid.starts[:, None, None]
    return entries, weights


class NumpyTable:
    """One grid's table in each model of a stack. Unlike the other ops, these allocate."""

    def __init__(self, stack: Stack, parameter: int, grid: Grid) -> None:
        self._stack, self._grid = stack, grid
        self._rate = stack.layout.parameters[parameter].rate
        self._span = slice(*stack.layout.offsets[parameter : parameter + 2])
        self._corners: dict[int, tuple[Array, Array]] = {}  # by model, of the latest lookup

    def lookup(self, x: Array, out: Array, along: int | None) -> None:
        features = self._grid.features
        for model, table in enumerate(self._stack.parameters[:, self._span]):
            entries, weights = find_corners(self._grid, x[model], along)
            if along is None:
                self._corners[model] = entries, weights
            values = table.reshape(-1, features).take(entries, axis=0)
            for feature in range(features):
                out[model, feature::features] = (values[..., feature] * weights).sum(axis=1)

    @cached_property
    def _owners(self) -> Array:
        """For each entry, one of the batch's corners that has it. Only those of this batch are ever read."""
        return np.empty(sum(self._grid.sizes), np.intp)

    def _scatter_add(self, model: int, error: Array, row_weights: Array) -> tuple[Array, Array]:
        """The entries that the batch touched, and their gradients, (entries, features)."""
        (entries, weights), features = self._corners[model], self._grid.features
        if not row_weights.all():
            entries, weights, error = (array[..., row_weights != 0] for array in (entries, weights, error))
        entries, numbers = entries.ravel(), np.arange(entries.size)
        self._owners[entries] = numbers
        owners = self._owners.take(entries)
        chosen = np.flatnonzero(owners == numbers)
        sums = np.empty((len(chosen), features), error.dtype)
        for feature in range(features):
            terms = weights * error[feature::features, None]
            sums[:, feature] = np.bincount(owners, terms.ravel()).take(chosen)
        return entries.take(chosen), sums

    def write_gradient(self, error: Array, row_weights: Array, flat_gradient: Array) -> None:
        for model, gradient in enumerate(flat_gradient[:, self._span]):
            entries, sums = self._scatter_add(model, error[model], row_weights[model, 0])
            gradient.fill(0)
            gradient.reshape(-1, self._grid.features)[entries] = sums

    def update(self, error: Array, row_weights: Array, op: Update, now: Array) -> None:
        stack, number = self._stack, self._stack.dtype.type
        entry = np.dtype((np.void, self._grid.features * stack.dtype.itemsize))  # NumPy moves these fastest
        for model in np.flatnonzero(now[:, Plan.INVERSE_BATCH_WEIGHT]).tolist():
            entries, sums = self._scatter_add(model, error[model], row_weights[model, 0])
            tables = [flat[model, self._span].view(entry) for flat in (stack.parameters, *stack.moments)]
            theta, *moments = (table.take(entries).view(stack.dtype) for table in tables)
            g = sums.ravel() * number(now[model, Plan.INVERSE_BATCH_WEIGHT])
            columns = [number((now if isinstance(c, Plan) else stack.settings)[model, c]) for c in op.columns]
            results = op.formula(theta, number(0), g, number(self._rate), *moments, *columns)
            for table, result in zip(tables, results):
                table.put(entries, result.view(entry))
