"""What activations and losses share: a value with its derivative by hand, traced and checked."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, ClassVar, Self

from gpunn.program.formulas import checking
from gpunn.program.formulas.formula import MOST_NODES, Formula

_is_in_users_function = ContextVar("is_in_users_function", default=False)


class Derived:
    """A function of u, and perhaps of more, that returns a value and that value's derivative by u.

    Its traced formula is what runs, is stored and is compared. The formula never changes, so neither does a
    fitted model. The function is kept only to be traced again, since it may read variables that change.
    """

    _arguments: ClassVar[tuple[str, ...]]
    _results: ClassVar[tuple[int, ...]] = (2,)  # how many things the function may return
    _function: Callable[..., Any] | None = None  # None if it is built in, or was loaded from a file
    _latest: Any = None  # in a pickle: what the function had come to compute
    _formula: Formula

    def __init__(self, function: Callable[..., tuple[Any, ...]]) -> None:
        if not callable(function):
            raise ValueError(
                f"function={function!r} cannot be called. Give a function of {self._signature()}."
            )
        self.name: str = getattr(function, "name", None) or getattr(function, "__name__", "function")
        self._function = function
        with self._refusing_by_name():
            vars(self).update(self._trace())
            self._check_once()

    @classmethod
    def _built_in(cls, function: Callable[..., tuple[Any, ...]]) -> Self:
        """The tests check these derivatives, so that importing need not."""
        inputs = len(inspect.signature(function).parameters)
        return cls._around(function.__name__, Formula.trace(function, inputs))

    @classmethod
    def _around(cls, name: str, formula: Formula) -> Self:
        derived = cls.__new__(cls)
        derived.name, derived._formula = name, formula
        return derived

    def _signature(self) -> str:
        return f"({', '.join(self._arguments)})"

    @contextlib.contextmanager
    def _refusing_by_name(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            cause = str(error).replace("'Expression' object", "an array of one value").rstrip(".")
            kind = type(self).__name__.removeprefix("Row").lower()
            message = f"The {kind} {self.name!r} cannot be used: {cause}.{self._advice(error)}"
            raise ValueError(message) from error

    def _advice(self, error: Exception) -> str:
        return ""

    def _call_function(self, *arguments: Any) -> Any:
        assert self._function is not None
        token = _is_in_users_function.set(True)
        try:
            results = self._function(*arguments)
        finally:
            _is_in_users_function.reset(token)
        if not isinstance(results, tuple | list) or len(results) not in self._results:
            raise ValueError(
                f"it must take {self._signature()} and return two things: the value, and its derivative "
                "by u, worked out by hand"
            )
        return results

    def _trace(self) -> dict[str, Any]:
        """The attributes that come from the user's functions."""
        return {"_formula": limited_trace(self._call_function, len(self._names()))}

    def _names(self) -> tuple[str, ...]:
        """Of the formula's inputs."""
        return self._arguments

    def _check_once(self) -> None:
        """The checks that need no data."""
        if not self._formula.depends_on(output=0, input=0):
            raise ValueError(
                "its value does not depend on u, so a network could learn nothing. Compute the value from u, "
                "the first argument"
            )
        self._check_at(checking.usual_points(self._arguments))

    def _check_at(self, points: checking.Points, allows_overflow: bool = False) -> None:
        if self._function is not None:
            checking.check_trace(self._call_function, self._formula, points)
        for claim in self._claims():
            checking.check_derivative(self._formula, points, allows_overflow, claim)

    def _claims(self) -> list[checking.Claim]:
        return [checking.FIRST, checking.SECOND][: len(self._formula.outputs) - 1]

    def _retraced(self) -> Self:
        """Itself, or a new, checked object if a variable that the function reads has changed."""
        if self._function is None:
            return self._latest or self
        with self._refusing_by_name():
            traced = self._trace()
            if all(value == getattr(self, name) for name, value in traced.items()):
                return self
            fresh = self._around(self.name, self._formula)
            vars(fresh).update(vars(self) | traced)
            fresh._check_once()
        return fresh

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """The value and its derivative."""
        # One user's function may call another, whose variables may have changed as well.
        return (self._retraced() if _is_in_users_function.get() else self)._formula(*arguments)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other._identity() == self._identity()

    def _identity(self) -> tuple[Any, ...]:
        return self.name, self._formula

    def __hash__(self) -> int:
        return hash(self._formula)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def _encode(self) -> dict[str, Any]:
        return {"name": self.name, "formula": self._formula.encode()}

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        results = max(cls._results) if len(encoded["formula"]["outputs"]) > 2 else 2
        formula = Formula.decode(encoded["formula"], len(cls._arguments), results)
        return cls._around(str(encoded["name"]), formula)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it never changes, and scikit-learn's clones must keep the function

    def __copy__(self) -> Self:
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds no function. Its latest trace stands in, for a fit in another process."""
        with contextlib.suppress(Exception):  # a fitted model must pickle even if the function now fails
            if (latest := self._retraced()) is not self:
                return self._encode() | {"latest": latest._encode()}
        return self._encode()

    def __setstate__(self, encoded: dict[str, Any]) -> None:
        vars(self).update(vars(self._decode(encoded)))
        if "latest" in encoded:
            self._latest = self._decode(encoded["latest"])


def limited_trace(function: Callable[..., Any], inputs: int) -> Formula:
    formula = Formula.trace(function, inputs)
    if len(formula.nodes) > MOST_NODES:
        raise ValueError(f"it has {len(formula.nodes):,} operations, and the limit is {MOST_NODES:,}")
    return formula


def retraced(value: Any) -> Any:
    """An option's value with each user's function in it up to date. The same object if none has changed."""
    if isinstance(value, Derived):
        return value._retraced()
    if not isinstance(value, list | tuple):
        return value
    items = [retraced(item) for item in value]
    return value if all(new is old for new, old in zip(items, value)) else tuple(items)
