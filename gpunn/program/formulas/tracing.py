"""Calling a plain NumPy function on `Expression`s records what it computes. Nothing is differentiated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# The functions that each printer implements, with their numbers of arguments. They are NumPy's or SciPy's of
# these names, but on floats alone: a comparison gives 0 or 1, and `where` takes all but 0 as true.
# weighted(x, w) is x · w, but 0 where w is 0, whatever x holds.
PRIMITIVES = {
    **dict.fromkeys(("negative", "absolute", "sign", "sqrt", "exp", "expm1", "log", "log1p"), 1),
    **dict.fromkeys(("sin", "cos", "tanh", "expit", "ndtr"), 1),
    **dict.fromkeys(("add", "subtract", "multiply", "divide", "maximum", "minimum", "weighted"), 2),
    **dict.fromkeys(("less", "less_equal", "equal", "not_equal"), 2),
    "where": 3,
}
COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_LARGEST_MULTIPLIED_POWER = 2**32

_serials = itertools.count()


class MixesValuesError(ValueError):
    """A function does not work on each value by itself."""


class Expression(NDArrayOperatorsMixin):
    """`op` applied to `args`. It stands for `units` numbers for each row of a batch, and never changes.

    Besides the primitives, `op` may be "constant" or a leaf of the caller's; `value` then says which.
    """

    def __init__(self, op: str, args: tuple[Expression, ...] = (), value: Any = None, units: int = 0) -> None:
        self.op, self.args, self.value = op, args, value
        self.units: int = units or max((arg.units for arg in args), default=1)
        self.serial = next(_serials)  # arguments are always older, so this orders a graph

    __hash__ = object.__hash__

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        if method != "__call__":
            _refuse_mixing(f"{ufunc.__name__}.{method}")
        if keywords:
            raise ValueError(f"it passes {next(iter(keywords))}= to {ufunc.__name__}. Use the plain call")
        return apply(ufunc.__name__, *args)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        return apply(function.__name__, *args, **keywords)

    def _gives_a_new_value(self, other: Any) -> Any:
        return NotImplemented  # so Python reads `x += y` as `x = x + y`

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ipow__ = __iand__ = __ior__ = _gives_a_new_value

    def astype(self, dtype: Any) -> Expression:
        """As in `(u > 0).astype(u.dtype)`: a comparison is a number already."""
        if np.dtype(dtype).kind != "f":
            raise ValueError(f"it converts to {np.dtype(dtype)}. Keep to floating-point numbers")
        return self

    def clip(self, min: Any = None, max: Any = None) -> Any:
        return _clip(self, min, max)

    dtype = np.dtype(np.float64)

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "it asks whether an array is true, as Python's `if`, `and`, `max` and `min` do. "
            "Use np.where, &, np.maximum or np.minimum"
        )

    def __float__(self) -> NoReturn:
        raise ValueError("it takes an array for one number, as the `math` module does. Use NumPy's function")

    def __array__(self, *args: Any, **keywords: Any) -> NoReturn:
        raise ValueError("it converts its argument with np.array or np.asarray. Use it as it is")

    def __getitem__(self, *args: Any) -> NoReturn:
        raise MixesValuesError("it indexes an array. To choose between values, use np.where")

    __setitem__ = __getitem__


def _refuse_mixing(name: str) -> NoReturn:
    raise MixesValuesError(f"it calls {name}, which mixes values. Work on each value by itself")


def as_expression(value: Any) -> Expression:
    if isinstance(value, Expression):
        return value
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"it uses {value!r}. Besides its arguments, use single finite numbers")
    return Expression("constant", value=float(value))


def apply(name: str, *args: Any, **keywords: Any) -> Any:
    """The function of this name on expressions."""
    if name in _COMPOSITES:
        return _COMPOSITES[name](*args, **keywords)
    if name in ("sum", "mean", "max", "min", "prod", "std", "var", "dot", "matmul", "cumsum", "any", "all"):
        _refuse_mixing(name)
    if PRIMITIVES.get(name) != len(args):
        known = ", ".join(sorted({*PRIMITIVES, *_COMPOSITES} - {"weighted"}))
        raise ValueError(f"it calls {name}, which gpunn cannot compile. Write that with: {known}")
    expressions = tuple(map(as_expression, args))
    if all(expression.op == "constant" for expression in expressions):
        return as_expression(primitive(name)(*(np.float64(expression.value) for expression in expressions)))
    return Expression(name, expressions)


def primitive(name: str) -> Callable[..., Any]:
    """The function of this name on expressions and on NumPy arrays alike."""

    def function(*args: Any) -> Any:
        if any(isinstance(arg, Expression) for arg in args):
            return apply(name, *args)
        if name == "weighted":
            return np.where(args[1] == 0, 0, args[0] * args[1])
        if not hasattr(np, name):
            from scipy import special  # slow to import, and few models need it

            return getattr(special, name)(*args)
        result = getattr(np, name)(*args)
        return result.astype(np.result_type(*args)) if name in COMPARISONS else result

    return function


expit, ndtr, weighted = primitive("expit"), primitive("ndtr"), primitive("weighted")


def _power(x: Any, exponent: Any) -> Any:
    """Whole powers are multiplied out by repeated squaring, which is right for a negative x too."""
    if isinstance(exponent, Expression) or abs(exponent) > _LARGEST_MULTIPLIED_POWER or exponent % 0.5:
        return np.exp(exponent * np.log(x))
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent in (0, 0.5, 1):
        return np.sqrt(x) if exponent == 0.5 else x if exponent else 1.0
    if exponent % 1:
        return np.sqrt(x) * _power(x, exponent - 0.5)
    if exponent % 2:
        return _power(x, exponent - 1) * x
    half = _power(x, exponent // 2)
    return half * half


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    for limit, bounds in ((np.maximum, (a_min, min)), (np.minimum, (a_max, max))):
        for bound in bounds:
            if isinstance(bound, Expression) or not (bound is None or math.isinf(bound)):
                x = limit(x, bound)
    return x


def _logaddexp(x: Any, y: Any) -> Any:
    return np.maximum(x, y) + np.log1p(np.exp(-np.abs(x - y)))


# Functions that are spelled out in primitives, in their stable forms.
_COMPOSITES: dict[str, Callable[..., Any]] = {
    "positive": lambda x: x,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "power": _power,
    "fabs": np.absolute,
    "clip": _clip,
    "greater": lambda x, y: np.less(y, x),
    "greater_equal": lambda x, y: np.less_equal(y, x),
    "isnan": lambda x: x != x,
    "heaviside": lambda x, at_zero: (x > 0) + (x == 0) * at_zero,
    "bitwise_and": np.minimum,
    "bitwise_or": np.maximum,
    "invert": lambda x: x == 0,
    "logical_and": lambda x, y: (x != 0) & (y != 0),
    "logical_or": lambda x, y: (x != 0) | (y != 0),
    "logical_not": lambda x: x == 0,
    "ones_like": lambda x: 1.0,
    "zeros_like": lambda x: 0.0,
    "full_like": lambda x, fill_value: fill_value,
    "exp2": lambda x: np.exp(x * math.log(2)),
    "log2": lambda x: np.log(x) / math.log(2),
    "log10": lambda x: np.log(x) / math.log(10),
    "sinh": lambda x: (np.expm1(x) - np.expm1(-x)) / 2,
    "cosh": lambda x: (np.exp(x) + np.exp(-x)) / 2,
    "hypot": lambda x, y: np.sqrt(x * x + y * y),
    "logaddexp": _logaddexp,
    "log_expit": lambda x: -_logaddexp(-x, 0.0),
    "xlogy": lambda x, y: weighted(np.log(y), x),
    "erf": lambda x: 2 * ndtr(x * math.sqrt(2)) - 1,
    "erfc": lambda x: 2 * ndtr(x * -math.sqrt(2)),
}


def ancestors(results: list[Expression], is_leaf: Callable[[Expression], bool]) -> list[Expression]:
    """The results and every expression that they are computed from, down to the leaves, oldest first."""
    found: dict[int, Expression] = {}
    waiting = list(results)
    while waiting:
        expression = waiting.pop()
        if expression.serial not in found:
            found[expression.serial] = expression
            waiting += () if is_leaf(expression) else expression.args
    return [found[serial] for serial in sorted(found)]
