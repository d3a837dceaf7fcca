"""The compiled ops on a layer's values: products, activations and losses."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gpunn.engines.numba import functions
from gpunn.engines.numba.native import (
    TILE,
    by_number,
    gemm,
    jit,
    pointer,
    summing,
    transpose_tile,
    typed,
    width,
)
from gpunn.formulas.activations import ACTIVATIONS
from gpunn.formulas.losses import LOSSES, SOFTMAX
from gpunn.layers.dropout import FIRST, LAYER, ROW, SECOND, UNIT

_PLAIN, _TURNED = ord("N"), ord("T")


@jit
def product(one: Any, op: Any, function: int, model: int) -> None:
    """out = a @ b, tile by tile. BLAS is column-major, so it is asked for outᵀ = bᵀ aᵀ."""
    size, a = width(one), op.a + model * op.a_model
    turns = _TURNED if op.b_turned else _PLAIN, _TURNED if op.a_turned else _PLAIN
    for j in range(0, op.columns, op.tile_columns):
        for k in range(0, op.inner, op.tile_inner):
            b_tile = op.b + size * (j * op.b_pitch + k if op.b_turned else k * op.b_pitch + j)
            for i in range(0, op.rows, op.tile_rows):
                a_tile = a + size * (k * op.a_pitch + i if op.a_turned else i * op.a_pitch + k)
                sizes = (
                    min(op.tile_columns, op.columns - j),
                    min(op.tile_rows, op.rows - i),
                    min(op.tile_inner, op.inner - k),
                )
                matrices = (
                    b_tile,
                    op.b_pitch,
                    a_tile,
                    op.a_pitch,
                    op.out + size * (i * op.columns + j),
                    op.columns,
                )
                gemm(function, turns, sizes, matrices, one, typed(k > 0, one))


@jit
def transpose(one: Any, op: Any) -> None:
    """out (rows × columns) from a (columns × rows)."""
    size, rows, columns = width(one), op.rows, op.columns
    whole_rows, whole_columns = rows - rows % TILE, columns - columns % TILE
    for j in range(0, whole_columns, TILE):
        for i in range(0, whole_rows, TILE):
            source, target = op.a + size * (j * rows + i), op.out + size * (i * columns + j)
            transpose_tile(source, size * rows, target, size * columns, one)
    a, out = pointer(op.a, one), pointer(op.out, one)
    for i in range(0 if whole_columns < columns else whole_rows, rows):
        for j in range(whole_columns if i < whole_rows else 0, columns):
            out[i * columns + j] = a[j * rows + i]


def _over_layer(activation: Any) -> Any:
    def apply(u: Any, h: Any, count: int) -> None:
        for i in range(count):
            h[i], u[i] = activation(u[i])

    return jit(apply)


_activate = by_number([_over_layer(getattr(functions, name)) for name in ACTIVATIONS])


@jit
def _mix(x: Any) -> Any:
    x = np.uint32(x)
    x = np.uint32((x ^ (x >> np.uint32(16))) * np.uint32(FIRST))
    x = np.uint32((x ^ (x >> np.uint32(13))) * np.uint32(SECOND))
    return np.uint32(x ^ (x >> np.uint32(16)))


@jit
def activate(one: Any, op: Any, rate: float, key: int, first_row: int) -> None:
    """out = a(u), and u is overwritten with a′(u); both times the dropout mask."""
    u, h, columns = pointer(op.a, one), pointer(op.out, one), op.columns
    _activate(op.variant, (u, h, op.rows * columns))
    threshold, gain = np.uint32(rate * 2.0**32), typed(1 / (1 - rate), one)
    for unit in range(op.rows if rate else 0):
        start = np.uint32(_mix(key + op.layer * LAYER + unit * UNIT) + first_row * ROW)
        for b in range(columns):
            mask = gain if _mix(start + np.uint32(b) * np.uint32(ROW)) >= threshold else typed(0, one)
            h[unit * columns + b] *= mask
            u[unit * columns + b] *= mask


@jit
def multiply(one: Any, op: Any) -> None:
    slope, error = pointer(op.a, one), pointer(op.out, one)
    for i in range(op.rows * op.columns):
        error[i] *= slope[i]


@jit
def _weighted(x: Any, weight: Any) -> Any:
    return x * weight if weight else weight


def _over_outputs(loss: Any) -> Any:
    def apply(u: Any, t: Any, weights: Any, losses: Any, outputs: int, rows: int, parameter: Any) -> None:
        for k in range(outputs):
            for b in range(rows):
                term, delta = loss(u[k * rows + b], t[k * rows + b], parameter)
                u[k * rows + b] = _weighted(delta, weights[b])
                losses[b] += term

    return jit(apply)


@jit
def _cross_entropy(u: Any, t: Any, weights: Any, spare: Any, outputs: int, rows: int, parameter: Any) -> None:
    """Every loop runs along the rows, so that it is vectorised. `spare` holds the losses, then three more."""
    top, total, mass = rows, 2 * rows, 3 * rows
    for b in range(rows):
        spare[top + b], spare[total + b], spare[mass + b] = u[b], typed(0, parameter), typed(0, parameter)
    for k in range(1, outputs):
        for b in range(rows):
            spare[top + b] = max(spare[top + b], u[k * rows + b])
    for k in range(outputs):
        for b in range(rows):
            shifted = u[k * rows + b] - spare[top + b]
            u[k * rows + b] = functions.exp(shifted)
            spare[b] -= t[k * rows + b] * shifted
        for b in range(rows):
            spare[total + b] += u[k * rows + b]
            spare[mass + b] += t[k * rows + b]
    for b in range(rows):
        spare[b] += spare[mass + b] * math.log(spare[total + b])  # −Σ t log y
        spare[mass + b] /= spare[total + b]
    for k in range(outputs):
        for b in range(rows):
            u[k * rows + b] = _weighted(
                u[k * rows + b] * spare[mass + b] - t[k * rows + b], weights[b]
            )  # y Σt − t


_loss = by_number(
    [
        _cross_entropy if loss.output is SOFTMAX else _over_outputs(getattr(functions, name))
        for name, loss in LOSSES.items()
    ]
)


@summing
def loss(one: Any, op: Any, shard: Any, parameter: float) -> Any:
    """Overwrites u with the weighted δ⁽ᴸ⁾, and returns the weighted sum of the rows' losses."""
    weights, losses, rows = pointer(shard.weights, one), pointer(shard.spare, one), shard.rows
    for b in range(rows):
        losses[b] = typed(0, one)
    u, t = pointer(op.out, one), pointer(shard.targets, one)
    _loss(op.variant, (u, t, weights, losses, op.rows, rows, typed(parameter, one)))
    total = 0.0
    for b in range(rows):
        total += _weighted(losses[b], weights[b])
    return total
