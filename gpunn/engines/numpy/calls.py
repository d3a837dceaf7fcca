"""A list of NumPy calls on fixed buffers: written down once, then replayed with no allocation."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np

from gpunn.layers.architecture import Array

_CACHE_LINE = 64


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


@cache
def _blas(name: str, dtype: np.dtype[Any]) -> Any:
    from scipy.linalg import get_blas_funcs  # slow to import, and prediction has no need of it

    return get_blas_funcs(name, dtype=dtype)


class Calls:
    """`do(np.add, a, 1.0, out=b)` records that call; `do.replay()` makes all that were recorded."""

    def __init__(self) -> None:
        self.recorded: list[Callable[[], object]] = []
        self._scratch: dict[object, Array] = {}

    def __call__(self, function: Any, *arguments: Any, out: Array, **keywords: Any) -> Array:
        # On small arrays the call is most of the cost: Python scalars and keywords each double it.
        operands = [np.array(x, arguments[0].dtype) if isinstance(x, float) else x for x in arguments]
        if isinstance(function, np.ufunc) and function not in (np.maximum, np.minimum):
            self.recorded.append(partial(function, *operands, out, **keywords))
        else:
            self.recorded.append(partial(function, *operands, out=out, **keywords))
        return out

    def copy(self, x: Array, out: Array) -> Array:
        """Casting in a call of its own is faster than mixing types in a ufunc."""
        self.recorded.append(partial(out.__setitem__, ..., x))
        return out

    def scale(self, x: Array, factor: Any) -> None:
        """x *= factor for a contiguous vector. BLAS does this, and the next, in half of NumPy's time."""
        self.recorded.append(partial(_blas("scal", x.dtype), factor, x))

    def add_multiple(self, y: Array, factor: Any, x: Array) -> None:
        """y += factor · x for contiguous vectors."""
        self.recorded.append(partial(_blas("axpy", x.dtype), x, y, len(x), factor))

    def scratch(self, like: Array, name: str = "", dtype: Any = None) -> Array:
        """A buffer shaped as `like`, shared by all who ask for that shape and name."""
        key = like.shape, dtype or like.dtype, name
        if key not in self._scratch:
            self._scratch[key] = aligned_zeros(*key[:2])
        return self._scratch[key]

    def replay(self) -> None:
        for call in self.recorded:
            call()
