"""What activations and losses share: a value with its derivative by hand, traced and checked."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self

import numpy as np

from gpunn.formulas.formula import MOST_NODES, Formula

_STEP, _TOLERANCE = 1e-6, 1e-5
_SAMPLES = 256


class Derived:
    """A function of u, and perhaps more, that returns a value and that value's derivative by u.

    Only its traced formula is kept, so it is stored and compared without the function.
    """

    _arguments: ClassVar[tuple[str, ...]]

    def __init__(self, function: Callable[..., tuple[Any, Any]]) -> None:
        if not callable(function):
            raise ValueError(
                f"function={function!r} cannot be called. Give a function of {self._signature()}."
            )
        self.name: str = getattr(function, "name", None) or getattr(function, "__name__", "function")
        try:
            self._formula = self._trace(function, len(self._arguments))
            self._check_derivative()
        except (ValueError, TypeError, AttributeError) as error:
            cause = str(error).replace("'Expression' object", "an array of one value").rstrip(".")
            kind = type(self).__name__.lower()
            raise ValueError(f"The {kind} {self.name!r} cannot be used: {cause}.") from error

    @classmethod
    def _built_in(cls, function: Callable[..., tuple[Any, Any]]) -> Self:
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

    def _trace(self, function: Callable[..., Any], inputs: int) -> Formula:
        def both(*arguments: Any) -> Any:
            results = function(*arguments)
            if not isinstance(results, tuple | list) or len(results) != 2:
                raise ValueError(
                    f"it must take {self._signature()} and return two things: the value, and its derivative "
                    "by u, worked out by hand"
                )
            return results

        formula = Formula.trace(both, inputs)
        if len(formula.nodes) > MOST_NODES:
            raise ValueError(f"it has {len(formula.nodes):,} operations, and the limit is {MOST_NODES:,}")
        return formula

    def _check_derivative(self) -> None:
        u, *others = _sample_points(len(self._arguments))

        def difference(step: float) -> Any:
            return (self(u + step, *others)[0] - self(u - step, *others)[0]) / (2 * step)

        with np.errstate(all="ignore"):
            value, derivative = np.broadcast_arrays(*self(u, *others), u)[:2]
            measured = np.broadcast_to(difference(_STEP), u.shape)
            allowed = _TOLERANCE * np.abs(measured) + 1e-8 * (1 + np.abs(value))
            # Two step sizes disagree near a kink or a pole, where no difference can judge.
            smooth = np.abs(measured - difference(2 * _STEP)) <= allowed / 2
            wrong = smooth & ~(np.abs(derivative - measured) <= allowed)
        if not smooth.any():
            raise ValueError("its value is not finite anywhere from -30 to 30")
        if wrong.any():
            at = int(wrong.argmax())
            point = ", ".join(f"{name}={x[at]:.4g}" for name, x in zip(self._arguments, (u, *others)))
            raise ValueError(
                f"its derivative is wrong. At {point} it gives {derivative[at]:.6g}, but the value moves by "
                f"{measured[at]:.6g} for each unit of u. Correct the second thing that it returns"
            )

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """The value and its derivative."""
        return self._formula(*arguments)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(self._formula)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name})"

    def _encode(self) -> dict[str, Any]:
        return {"name": self.name, "formula": self._formula.encode()}

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        return cls._around(str(encoded["name"]), Formula.decode(encoded["formula"], len(cls._arguments), 2))

    def __getstate__(self) -> dict[str, Any]:
        return self._encode()

    def __setstate__(self, encoded: dict[str, Any]) -> None:
        vars(self).update(vars(self._decode(encoded)))


def _sample_points(count: int) -> list[Any]:
    """Values of u, and targets of every kind: any numbers, probabilities, labels and counts."""
    generator = np.random.default_rng(0)
    u = np.concatenate([generator.uniform(-reach, reach, _SAMPLES) for reach in (3, 0.3, 10, 30)])
    kinds = [generator.normal(0, 2, len(u)), generator.random(len(u)), generator.integers(0, 2, len(u))]
    kinds += [generator.poisson(3, len(u))]
    return [u, np.choose(np.arange(len(u)) % len(kinds), kinds)][:count]
