"""A grid's lookup as ONNX nodes."""

from __future__ import annotations

from functools import partial, reduce

import numpy as np

from gpunn.program.grid import Grid
from gpunn.program.parameters import Array
from gpunn.storage.onnx_graph import Graph

OPSET_FOR_GRIDS = 18  # the first with an exclusive or of whole numbers


def add_lookup(g: Graph, grid: Grid, tables: Array, x: str) -> str:
    """The features, (models, rows, units), from the models' tables and x, ([models,] rows, dimensions)."""
    if g.opset < OPSET_FOR_GRIDS:
        raise ValueError(
            f"encoding=HashGrid(...) needs ONNX's opset {OPSET_FOR_GRIDS}, not {g.opset}. Raise target_opset."
        )
    cells, offsets = np.array(grid.resolutions, g.dtype)[:, None], grid.corner_offsets()
    clamped = g("Min", g("Max", x, 0.0), 1.0)
    terms, factors = [], []  # of each axis, ([models,] rows, levels, corners)
    for axis, offset in enumerate(offsets.T):
        coordinate = g("Gather", clamped, np.array([[axis]], np.int64), axis=-1)
        place = g("Mul", coordinate, cells)
        cell = g("Min", g("Floor", place), cells - 1)
        # |1 − offset − fraction| is the fraction on the upper side, and 1 less that on the lower.
        factors.append(g("Abs", g("Sub", (1 - offset).astype(g.dtype), g("Sub", place, cell))))
        terms.append(g("Mul", g("Add", g.cast(cell, np.int64), offset), grid.strides[:, axis, None]))
    hashed = g("BitwiseAnd", reduce(partial(g, "BitwiseXor"), terms), np.array(grid.table_size - 1, np.int64))
    entries = g("Where", grid.is_hashed[:, None], hashed, reduce(partial(g, "Add"), terms))
    firsts = sum(grid.sizes) * np.arange(len(tables), dtype=np.int64)[:, None, None, None]
    values = g("Gather", tables.reshape(-1, grid.features), g("Add", entries, firsts + grid.starts[:, None]))
    weights = g("Unsqueeze", reduce(partial(g, "Mul"), factors), np.array([-1], np.int64))
    return g("Reshape", g.sum(g("Mul", values, weights), axis=3), np.array([0, 0, grid.units], np.int64))
