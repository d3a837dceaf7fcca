"""The `rows` of `fit_together`: which of the data's rows each model takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from sklearn.utils import _safe_indexing

from gpunn.data.arrays import as_cupy, is_sparse, on_host, to_device_of, to_host
from gpunn.program.parameters import Array

Arrays = tuple[Any, Any, Any]  # X, y and sample weights, as the user holds them


def count_rows(values: Any) -> int:
    shape = values.shape if hasattr(values, "shape") else np.shape(values)
    return int(shape[0]) if len(shape) else 0


def read_rows(rows: object, models: int, X: Any) -> list[Array]:
    """Each model's positions in X."""
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        way_out = " For a mapping, pass its values()." if isinstance(rows, Mapping) else ""
        raise ValueError(f"rows is a {type(rows).__name__}. Give a list with each model's rows.{way_out}")
    listed, count = list(rows), count_rows(X)
    if len(listed) != models:
        raise ValueError(f"rows has {len(listed)} entries for {models} models. Give each model its rows.")
    return [_positions(f"rows[{number}]", own, count) for number, own in enumerate(listed)]


def _positions(name: str, own: Any, count: int) -> Array:
    if own is None or isinstance(own, slice):
        own = np.arange(*(own or slice(None)).indices(count))
    index = np.asarray(to_host(own))
    if index.dtype == bool and index.shape == (count,):
        index = np.flatnonzero(index)
    if not index.size:
        raise ValueError(f"{name} is empty. Give each model at least one row.")
    if index.ndim != 1 or index.dtype.kind not in "iu":
        raise ValueError(
            f"{name} has shape {index.shape} and dtype {index.dtype}. "
            f"Give a list of row positions, or a mask of all {count} rows."
        )
    for extreme in (int(index.min()), int(index.max())):
        if not -count <= extreme < count:
            raise ValueError(
                f"{name} holds {extreme}, but X has {count} rows. Give positions, not a frame's labels."
            )
    return index.astype(np.intp) % count


def take(values: Any, rows: Array) -> Any:
    if values is None or np.isscalar(values):
        return values
    if is_sparse(values):
        return to_host(values).tocsr()[rows]
    if on_host(values):
        return _safe_indexing(to_host(values), rows)
    return as_cupy(values)[to_device_of(rows, values)]


def take_rows(arrays: Arrays, rows: Array) -> Arrays:
    return take(arrays[0], rows), take(arrays[1], rows), take(arrays[2], rows)
