"""Taking in the user's arrays: checked in chunks, left in their own dtype and place, never written to."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.data.arrays import as_cupy, convertible, is_sparse, on_host, row_chunks, to_host
from gpunn.program.parameters import Array

MOST_ROWS = 2**31 - 1
_LARGEST = {np.dtype(t): float(np.finfo(t).max) for t in (np.float32, np.float64)}


def as_numbers(name: str, values: Any) -> Array:
    """A NumPy or CuPy array of real numbers."""
    if np.ma.is_masked(values):
        raise ValueError(f"{name} has masked entries. Fill them in, or leave those rows out.")
    try:
        array = np.asarray(convertible(values)) if on_host(values) else as_cupy(values)
        if array.dtype.kind == "V" and not array.dtype.names:  # bfloat16 and its kin
            return array.astype(np.float32)
        if array.dtype.kind == "O":
            return array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} is not an array of numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} has dtype {array.dtype}. Give real numbers; encode text and dates first.")
    return array


def as_csr(X: Any) -> Any:
    if not on_host(X) and X.format == "csr":
        # Putting it in order on the device would need cuSPARSE; a matrix is seldom out of order.
        return X if X.has_canonical_format else as_csr(X.get())
    X = to_host(X).tocsr()
    if X.dtype.kind not in "biuf":
        raise ValueError(f"X has dtype {X.dtype}. Give real numbers.")
    if not X.has_canonical_format:
        X = X.copy()
        X.sum_duplicates()
    return X


def read_inputs(X: Any, features: int | None, name: str = "X") -> Any:
    """Dense or CSR rows of the right width. Their values are left to `check_finite`."""
    if type(X) is not np.ndarray or X.dtype.kind != "f":
        X = as_csr(X) if is_sparse(X) else as_numbers(name, X)
    if X.ndim != 2:
        raise ValueError(
            f"{name} has shape {X.shape}, but must be (rows, features). "
            f"Reshape your data: {name}.reshape(1, -1) for one row, or {name}.reshape(-1, 1) for one feature."
        )
    if features is not None and X.shape[1] != features:
        raise ValueError(
            f"{name} has {X.shape[1]} features, but the network takes {features}. Give that many."
        )
    if not 0 < X.shape[0] <= MOST_ROWS:
        raise ValueError(f"{name} has {X.shape[0] or 'no'} rows. Give between 1 and {MOST_ROWS:,}.")
    return X


def check_finite(
    name: str, values: Any, dtype: np.dtype[Any], first_row: int = 0, nan_advice: str = ""
) -> None:
    """Refuse NaN, infinity, and what would become infinity in `dtype`."""
    if values.dtype.kind != "f":
        return
    largest = _LARGEST[dtype]
    if type(values) is np.ndarray and values.size <= 1024 and float(np.vdot(values, values)) <= largest:
        return
    stored = values.data if is_sparse(values) else values
    for chunk in row_chunks(stored):
        part = stored[chunk]
        if not part.size or _is_within(part, dtype):
            continue
        part = to_host(part)
        place = np.argwhere(~(np.abs(part) <= np.float64(largest)))[0]
        value, place[0] = part[tuple(place)], place[0] + chunk.start
        if is_sparse(values):
            row = np.searchsorted(to_host(values.indptr), place[0], "right") - 1
            place = [row, int(values.indices[int(place[0])])]
        where = f"row {first_row + place[0]}" + (f", column {place[1]}" if len(place) > 1 else "")
        if np.isfinite(value):
            advice = "Rescale it" + (", or use precision='float64'." if dtype == np.float32 else ".")
            raise ValueError(f"{name} holds {value:g} at {where}, which is too large for {dtype}. {advice}")
        kind = "NaN" if np.isnan(value) else "infinity"
        advice = (kind == "NaN" and nan_advice) or "Drop such rows, or fill in a finite value."
        raise ValueError(f"{name} contains {kind} at {where}. {advice}")


def _is_within(values: Array, dtype: np.dtype[Any]) -> bool:
    if type(values) is np.ndarray and values.dtype.itemsize <= dtype.itemsize:
        return bool(np.isfinite(values).all())  # one pass over the data, not two
    return -_LARGEST[dtype] <= float(values.min()) and float(values.max()) <= _LARGEST[dtype]


def check_length(name: str, values: Array, rows: int) -> None:
    if values.ndim == 0 or values.shape[0] != rows:
        raise ValueError(f"{name} has shape {values.shape} for {rows} rows of inputs. Give one entry a row.")


def read_weights(weights: Any, rows: int, dtype: np.dtype[Any], name: str = "sample_weight") -> Array:
    """float64 on the host, where each batch's total is planned; or None."""
    if weights is None:
        return None
    weights = to_host(as_numbers(name, weights)).astype(np.float64)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    if weights.shape != (rows,):
        raise ValueError(f"{name} has shape {weights.shape}, expected {(rows,)}. Give one weight a row.")
    check_finite(name, weights, dtype)
    if weights.min() < 0:
        row = int(weights.argmin())
        raise ValueError(f"{name} is negative ({weights[row]:g}) at row {row}. Use weights of 0 or more.")
    return weights


def check_some_weight(name: str, total: float) -> None:
    if not total > 0:
        raise ValueError(f"{name} is zero for every row. Give at least one row a positive weight.")


def check_validation_arguments(X_val: Any, y_val: Any, sample_weight_val: Any) -> None:
    if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
        raise ValueError(
            "X_val and y_val go together, and sample_weight_val needs both. Give both or neither."
        )
