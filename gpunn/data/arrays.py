"""Telling host arrays from device arrays, and moving between them, without importing CuPy for host data."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpunn.program.parameters import Array

_DLPACK_CUDA = (2, 13)  # device and managed memory
_CHUNK_ELEMENTS = 1 << 20


def is_sparse(X: object) -> bool:
    if type(X) in (np.ndarray, dict, list):  # spares a single row the search below
        return False
    modules = (sys.modules.get(name) for name in ("scipy.sparse", "cupyx.scipy.sparse"))
    return any(module and module.issparse(X) for module in modules)


def on_host(X: Any) -> bool:
    if isinstance(X, (np.ndarray, dict, list)):
        return True
    if is_sparse(X):
        return not type(X).__module__.startswith("cupyx")
    if hasattr(type(X), "__dlpack_device__"):
        return X.__dlpack_device__()[0] not in _DLPACK_CUDA
    return not hasattr(type(X), "__cuda_array_interface__")


def convertible(X: Any) -> Any:
    """X in a form that NumPy and CuPy convert rightly.

    A PyTorch tensor loses its gradient, and its bfloat16 or float8 is widened. Arrow's dictionary columns are
    decoded, since in chunks they would give NumPy the first value for each null.
    """
    torch, arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
    if arrow and isinstance(X, arrow.ChunkedArray) and arrow.types.is_dictionary(X.type):
        return X.cast(X.type.value_type)
    if arrow and isinstance(X, arrow.Table):
        return arrow.table([convertible(column) for column in X.columns], X.column_names)
    if torch is None or not isinstance(X, torch.Tensor):
        return X
    is_foreign = X.is_floating_point() and X.dtype not in (torch.float16, torch.float32, torch.float64)
    return X.detach().float() if is_foreign else X.detach()


def as_cupy(X: Any) -> Any:
    """A device array of any library as a CuPy array that shares its memory."""
    import cupy

    if isinstance(X, cupy.ndarray) or is_sparse(X):
        return X
    if not hasattr(X, "__dlpack__"):
        return cupy.asarray(X)
    return cupy.from_dlpack(convertible(X))


def to_host(X: Any) -> Any:
    if X is None or isinstance(X, np.ndarray):
        return X
    return convertible(X) if on_host(X) else as_cupy(X).get()


def device_index(X: Any) -> int:
    return int((X.data if is_sparse(X) else X).device.id)


def device_of(X: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes X's GPU the current one: CuPy works only on arrays of that."""
    if X is None or on_host(X):
        return contextlib.nullcontext()
    index = device_index(as_cupy(X))
    return sys.modules["cupy"].cuda.Device(index)  # type: ignore[no-any-return]


def to_device_of(values: Array, X: Any) -> Array:
    """`values` where `X` lives."""
    if on_host(X):
        return to_host(values)
    with device_of(X):
        return sys.modules["cupy"].asarray(values)


def namespace(X: Any) -> Any:
    return np if on_host(X) else sys.modules["cupy"]


def row_chunks(X: Array) -> Iterator[slice]:
    """Slices small enough that a temporary of that size does not matter."""
    rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(X.shape[1:])))
    return (slice(start, start + rows) for start in range(0, X.shape[0], rows))


def stored_bytes(X: Any) -> int:
    return int(X.data.nbytes + X.indices.nbytes + X.indptr.nbytes if is_sparse(X) else X.nbytes)
