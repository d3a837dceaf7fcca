"""A list of NumPy calls on fixed buffers: written down once, then replayed with no allocation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Literal

import numpy as np

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.printers.numpy import Place, UfuncCall, print_calls
from gpunn.program.parameters import Array

Order = Literal["C", "F"]
LONGEST_BLAS_VECTOR = 9984  # past 10,000, SciPy's BLAS would spread it over threads of its own
_CACHE_LINE = 64
_MIRRORED = {"less": np.greater, "less_equal": np.greater_equal}


def aligned_zeros(shape: tuple[int, ...], dtype: Any, order: Order = "C") -> Array:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + _CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % _CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape, order=order)


@cache
def _blas(name: str, dtype: np.dtype[Any]) -> Any:
    from scipy.linalg import get_blas_funcs  # slow to import, and prediction has no need of it

    return get_blas_funcs(name, dtype=dtype)


def _ufunc(name: str) -> Any:
    if hasattr(np, name):
        return getattr(np, name)
    from scipy import special

    return getattr(special, name)


class Calls:
    """`do(np.add, a, b, out=c)` records that call; `do.replay()` makes all that were recorded."""

    def __init__(self, dtype: np.dtype[Any], order: Order = "C") -> None:
        self.dtype, self.order = dtype, order
        self.recorded: list[Callable[[], object]] = []
        self.weighing: set[object] = set()  # the calls that change nothing where every row's weight is 1
        self._scratch: dict[object, Array] = {}

    def __call__(self, function: Any, *arguments: Any, out: Array, **keywords: Any) -> Array:
        # On small arrays the call is most of the cost, and a keyword doubles it.
        if function in (np.maximum, np.minimum):  # they take `out` only by name
            a, b = arguments
            self.recorded.append(lambda: function(a, b, out=out))
        elif isinstance(function, np.ufunc):
            self.recorded.append(partial(function, *arguments, out, **keywords))
        else:
            self.recorded.append(partial(function, *arguments, out=out, **keywords))
        return out

    def copy(self, x: Array, out: Array) -> Array:
        self.recorded.append(partial(out.__setitem__, ..., x))
        return out

    def scale(self, x: Array, factor: Any) -> None:
        """x *= factor for a contiguous vector. BLAS does this, and the next, in half of NumPy's time."""
        self.recorded.append(partial(_blas("scal", x.dtype), factor, x))

    def add_multiple(self, y: Array, factor: Any, x: Array) -> None:
        """y += factor · x for contiguous vectors."""
        self.recorded.append(partial(_blas("axpy", x.dtype), x, y, len(x), factor))

    def add_to(self, y: Array, x: Array) -> None:
        """y += x for arrays of one shape."""
        if x.size <= LONGEST_BLAS_VECTOR and x.flags.c_contiguous and y.flags.c_contiguous:
            self.add_multiple(y.ravel(), 1.0, x.ravel())
        else:
            self(np.add, y, x, out=y)

    def weigh(self, x: Array, weights: Array, out: Array, are_rows: bool = True) -> Array:
        """x · weights, and 0 where the weight is, even if x is not finite."""
        first = len(self.recorded)
        is_zero = self(np.logical_not, weights, out=self.scratch(weights.shape, "is zero", bool))
        self(np.multiply, x, weights, out=out)
        self.recorded.append(partial(np.copyto, out, 0, where=is_zero))
        if are_rows and out is x:
            self.weighing.update(self.recorded[first:])
        return out

    def scratch(self, shape: tuple[int, ...], name: object, dtype: Any = None) -> Array:
        """A buffer that is shared by all who ask for that shape and name."""
        key = shape, dtype or self.dtype, name
        if key not in self._scratch:
            self._scratch[key] = aligned_zeros(*key[:2], self.order)
        return self._scratch[key]

    def formula(
        self,
        formula: Formula,
        operands: Sequence[Array],
        outputs: Sequence[Array],
        spare: Array = None,
        row_weights: Array = None,
    ) -> None:
        """Arrays that share memory must be the same object. The operand `spare` may be overwritten."""
        arrays = [*operands, *outputs]
        numbers: dict[int, int] = {}
        places = [Place("array", numbers.setdefault(id(a), n), a.shape) for n, a in enumerate(arrays)]
        spares = tuple(place for place, array in zip(places, operands) if array is spare)
        known = dict(zip(places, arrays))
        for call in print_calls(
            formula, tuple(places[: len(operands)]), tuple(places[len(operands) :]), spares
        ):
            args = [known[place] if place in known else self._array(place, call) for place in call.args]
            if call.out.kind == "single":
                known[call.out] = self._single(call.function, args)
                continue
            out = known[call.out] if call.out in known else self._array(call.out, call)
            self._add(call.function, args, out, row_weights)

    def _array(self, place: Place, call: UfuncCall) -> Array:
        if place.kind != "number":
            return self.scratch(place.shape, place.number, bool if place.kind == "flags" else None)
        # NumPy vectorises a maximum against an array, and not against a scalar.
        shape = call.out.shape if call.function in ("maximum", "minimum") else ()
        key = shape, place
        if key not in self._scratch:
            with np.errstate(over="ignore"):
                self._scratch[key] = np.full(shape, place.number, self.dtype, self.order)
        return self._scratch[key]

    def _single(self, function: str, args: list[Array]) -> Array:
        """A function of single numbers, which hold for a whole replay, is worked out once in it."""
        key = function, *map(id, args)
        if key not in self._scratch:
            self._scratch[key] = np.zeros((), np.result_type(self.dtype, *args))
            self._add(function, args, self._scratch[key], None)
        return self._scratch[key]

    def _add(self, function: str, args: list[Array], out: Array, row_weights: Array) -> None:
        if function == "copy":
            self.copy(args[0], out)
        elif function == "scal":
            self.scale(out, args[0])
        elif function == "axpy":
            self.add_multiple(out, *args)
        elif function == "where":
            self.recorded.append(partial(np.copyto, out, args[1], where=args[0]))
        elif function == "weighted":
            self.weigh(args[0], args[1], out, args[1] is row_weights)
        elif function in _MIRRORED and not args[0].ndim:  # NumPy is twice as fast with the number second
            self(_MIRRORED[function], args[1], args[0], out=out)
        else:
            self(_ufunc(function), *args, out=out)

    def replay(self) -> None:
        for call in self.recorded:
            call()
