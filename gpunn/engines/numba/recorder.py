"""The ops as rows of a table, for one thread's share of a batch."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpunn.engines.numba.records import OP, SHARD, Code
from gpunn.engines.numba.update_ops import BLOCK
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.ops import Stack
from gpunn.formulas.activations import ACTIVATIONS
from gpunn.formulas.losses import LOSSES
from gpunn.layers.architecture import Array

# OpenBLAS's AVX-512 kernels multiply without packing up to this many multiply-adds, if b lies row by row.
_SMALL_PRODUCT = 1_000_000
_LARGEST_TILED = 40 * _SMALL_PRODUCT


def address(array: Array) -> int:
    return 0 if array is None else int(array.__array_interface__["data"][0])


def _storage(matrices: Array) -> tuple[bool, int]:
    """Whether a matrix is stored transposed, and the elements from one stored line to the next."""
    _, rows, columns = matrices.shape
    down, across = (stride // matrices.itemsize for stride in matrices.strides[1:])
    if across == 1 or (columns == 1 and down != 1):
        return False, max(down, columns)
    return True, max(across, rows)


def _even_tile(extent: int, most: int, multiple: int) -> int:
    pieces = math.ceil(extent / max(multiple, most // multiple * multiple))
    return min(extent, math.ceil(extent / pieces / multiple) * multiple)


class Recorder:
    """Scratch has a model axis of length 1: a thread trains one model at a time."""

    def __init__(self, stack: Stack, first: int, rows: int, sparse: bool, tiles: bool) -> None:
        self._stack, self._rows, self._sparse, self._tiles = stack, rows, sparse, tiles
        self._buffers: list[Array] = []
        self.recorded: list[dict[str, int]] = []
        sizes = stack.architecture.sizes
        self.theta = stack.layout.theta(stack.parameters)
        flat_gradient = self._new(1, stack.layout.size if rows else 0)[0]
        self.gradient = stack.layout.theta(flat_gradient) if rows else []
        self.inputs = self._new(rows, 1 + (0 if sparse else sizes[0])).mT
        self.inputs[:, 0] = 1
        self._data_rows = np.full((2, max(1, rows)), -1, np.int64)
        buffers = [self.inputs, self._new(sizes[-1], rows), self._new(1, rows), *self._data_rows]
        buffers += [self._new(1, max(BLOCK, 4 * rows)), flat_gradient]
        self.shard = np.array((first, rows, *map(address, buffers)), SHARD)

    def _new(self, rows: int, columns: int) -> Array:
        self._buffers.append(aligned_zeros((1, rows, columns), self._stack.dtype))
        return self._buffers[-1]

    def _add(self, code: Code, a: Array, out: Array, **fields: int) -> Array:
        per_model = a.strides[0] if a is not None and len(a) > 1 else 0
        shape = {"rows": out.shape[1], "columns": out.shape[2]}
        self.recorded.append(
            {"code": code, "a": address(a), "a_model": per_model, "out": address(out), **shape, **fields}
        )
        return out

    def _transposed(self, a: Array) -> Array:
        return self._add(Code.TRANSPOSE, a, self._new(a.shape[2], a.shape[1]))

    def table(self, length: int) -> Array:
        table = np.zeros(length, OP)
        for row, fields in zip(table, self.recorded):
            for name, value in fields.items():
                row[name] = value
        return table

    def gather(self) -> None:
        self._add(Code.GATHER, None, self.inputs)

    def product(self, a: Array, b: Array, out: Any = None) -> Array:
        if self._sparse and address(b) == address(self.inputs):
            if out is not None:
                return self._add(Code.SPARSE_GRADIENT, self._transposed(a), out.mT).mT
            return self._transposed(self._add(Code.SPARSE_FORWARD, a, self._new(self._rows, a.shape[1])))
        if out is None:
            return self._multiply(a, b, self._new(a.shape[1], self._rows))
        return self._multiply(b.mT, a.mT, out.mT).mT  # gradients are stored transposed

    def _multiply(self, a: Array, b: Array, out: Array) -> Array:
        _, rows, columns = out.shape
        inner = a.shape[2]
        tile = rows, columns, inner
        if self._tiles and math.prod(tile) <= _LARGEST_TILED:
            if _storage(b)[0] and columns >= 16 and address(b) != address(self.inputs):
                b = self._transposed(b.mT)
            if math.prod(tile) > _SMALL_PRODUCT:
                tile_columns, tile_inner = _even_tile(columns, 128, 16), _even_tile(inner, 144, 1)
                tile = (
                    _even_tile(rows, _SMALL_PRODUCT // (tile_columns * tile_inner), 16),
                    tile_columns,
                    tile_inner,
                )
        names = "a_turned", "a_pitch", "b_turned", "b_pitch", "tile_rows", "tile_columns", "tile_inner"
        fields = dict(zip(names, (*_storage(a), *_storage(b), *tile)))
        return self._add(Code.PRODUCT, a, out, b=address(b), inner=inner, **fields)

    def activate(self, layer: int, u: Array) -> Array:
        h = self._new(1 + u.shape[1], self._rows)
        h[:, 0] = 1
        variant = list(ACTIVATIONS).index(self._stack.architecture.activations[layer - 1])
        self._add(Code.ACTIVATE, u, h[:, 1:], variant=variant, layer=layer)
        return h

    def loss(self, u: Array) -> Array:
        return self._add(Code.LOSS, None, u, variant=list(LOSSES).index(self._stack.architecture.loss))

    def times_slope(self, layer: int, error: Array, u: Array, h: Array) -> Array:
        return self._add(Code.MULTIPLY, u, error)  # `activate` left a′(u) in u

    def update(self) -> None:
        """Needs every thread's gradient, so `replay` runs it once their tables have ended."""
