"""The compiled ops that read the user's data: the gather, and the first layer's sparse products."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native import jit, pointer, prefetch, typed, width
from gpunn.engines.numba.records import PLAIN_BYTE, SHORT

_AHEAD = 8  # rows: shuffled ones come from main memory, which is this far away
_PREFETCHED_BYTES = 1024  # of a row; the CPU follows a longer one by itself


@jit
def _value(source: Any, address: int) -> Any:
    if source.kind == 0:
        return np.float64(pointer(address, np.float32)[0])
    if source.kind == 1:
        return pointer(address, np.float64)[0]
    if source.kind == 2:
        return np.float64(pointer(address, np.int32)[0])
    if source.kind == 3:
        return np.float64(pointer(address, np.int64)[0])
    bits = np.int64(pointer(address, np.uint16)[0] if source.kind == SHORT else pointer(address, np.uint8)[0])
    return pointer(source.table, np.float64)[bits]


@jit
def _entry(source: Any, i: int) -> Any:
    return _value(source, source.address + i * source.down)


@jit
def _scaled(source: Any, value: Any, model: int, column: int) -> Any:
    if not source.scaling:
        return value
    scaling, at = pointer(source.scaling, np.float64), 2 * model * source.columns + column
    return (value - scaling[at]) * scaling[at + source.columns]


@jit
def _convert(values: Any, out: Any, count: int, one: Any) -> None:
    for i in range(count):
        out[i] = typed(values[i], one)


@jit
def _read_row(one: Any, X: Any, row: int, model: int, out: Any) -> None:
    start, plain = X.address + row * X.down, not X.scaling
    if plain and X.kind == 0 and X.across == 4:
        _convert(pointer(start, np.float32), out, X.columns, one)
    elif plain and X.kind == 1 and X.across == 8:
        _convert(pointer(start, np.float64), out, X.columns, one)
    elif plain and X.kind == PLAIN_BYTE and X.across == 1:
        _convert(pointer(start, np.uint8), out, X.columns, one)
    else:
        for column in range(X.columns):
            out[column] = typed(_scaled(X, _value(X, start + column * X.across), model, column), one)


@jit
def gather(one: Any, job: Any, shard: Any, X: Any, T: Any, step: int, model: int) -> None:
    """Rows of weight zero are blanked: whatever they hold must not overflow into the sums."""
    first, count = (step * job.models + model) * job.batch + shard.first, shard.rows
    order, given = pointer(job.order + 4 * first, np.int32), pointer(job.row_weights + 8 * first, np.float64)
    weights, rows = pointer(shard.weights, one), pointer(shard.data_rows, np.int64)
    for b in range(count):
        weights[b] = typed(given[b], one) if job.row_weights else typed(order[b] >= 0, one)
        rows[b] = order[b] if weights[b] else -1
        prefetch(T.address + order[b] * T.down)
    row_bytes = min(_PREFETCHED_BYTES, X.columns * X.across + 63)
    for b in range(0 if job.sparse else -_AHEAD, 0 if job.sparse else count):
        if b + _AHEAD < count:
            for offset in range(0, row_bytes, 64):
                prefetch(X.address + rows[b + _AHEAD] * X.down + offset)
        if b >= 0:
            out = pointer(shard.inputs + (b * (1 + X.columns) + 1) * width(one), one)
            if rows[b] >= 0:
                _read_row(one, X, rows[b], model, out)
            else:
                for column in range(X.columns):
                    out[column] = typed(0, one)
    targets = pointer(shard.targets, one)
    for k in range(T.columns):
        if job.labels:
            off, on = typed(_scaled(T, 0.0, model, k), one), typed(_scaled(T, 1.0, model, k), one)
            labels = pointer(shard.spare, np.int32)
            for b in range(0 if k else count):
                labels[b] = pointer(T.address + rows[b] * T.down, np.int32)[0] if rows[b] >= 0 else -1
            for b in range(count):
                targets[k * count + b] = on if labels[b] == k else off
        else:
            for b in range(count):
                value = _value(T, T.address + rows[b] * T.down + k * T.across) if rows[b] >= 0 else 0.0
                targets[k * count + b] = typed(_scaled(T, value, model, k), one)


@jit
def _add_multiple(out: Any, factor: Any, values: Any, count: int) -> None:
    for i in range(count):
        out[i] += factor * values[i]


@jit
def _entries(starts: Any, row: int) -> Any:
    return (
        range(np.int64(_entry(starts, row)), np.int64(_entry(starts, row + 1))) if row >= 0 else range(0, 0)
    )


@jit
def sparse_forward(one: Any, op: Any, shard: Any, X: Any, indices: Any, starts: Any, model: int) -> None:
    """out (rows of data × units) = [1, x] Θᵀ."""
    theta, units, pitch = op.a + model * op.a_model, op.columns, op.columns * width(one)
    for b in range(shard.rows):
        out = pointer(op.out + b * pitch, one)
        _convert(pointer(theta, one), out, units, one)
        for i in _entries(starts, pointer(shard.data_rows, np.int64)[b]):
            weights = pointer(theta + (1 + np.int64(_entry(indices, i))) * pitch, one)
            _add_multiple(out, typed(_entry(X, i), one), weights, units)


@jit
def sparse_gradient(one: Any, op: Any, shard: Any, X: Any, indices: Any, starts: Any) -> None:
    """out (1 + inputs × units) = [1, x]ᵀ a. Only the lines that the last batch wrote need clearing."""
    units, pitch = op.columns, op.columns * width(one)
    rows, earlier = pointer(shard.data_rows, np.int64), pointer(shard.earlier_rows, np.int64)
    biases = pointer(op.out, one)
    for unit in range(units):
        biases[unit] = typed(0, one)
    for b in range(shard.rows):
        for i in _entries(starts, earlier[b]):
            line = pointer(op.out + (1 + np.int64(_entry(indices, i))) * pitch, one)
            for unit in range(units):
                line[unit] = typed(0, one)
        earlier[b] = rows[b]
    for b in range(shard.rows):
        delta = pointer(op.a + b * pitch, one)
        _add_multiple(biases, one, delta, units)
        for i in _entries(starts, rows[b]):
            line = pointer(op.out + (1 + np.int64(_entry(indices, i))) * pitch, one)
            _add_multiple(line, typed(_entry(X, i), one), delta, units)
