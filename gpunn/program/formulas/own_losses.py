"""A user's losses: `Loss`, which works on each output by itself, and `RowLoss`, which sees a whole row."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, update_wrapper
from typing import Any, Self

import numpy as np

from gpunn import checks
from gpunn.program.formulas import checking
from gpunn.program.formulas.derived import Derived, limited_trace
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.links import Link
from gpunn.program.formulas.tracing import MixesValuesError

MOST_COLUMNS = 64  # of a row's outputs, and of its targets: each is an argument of one GPU kernel


class Loss(Derived):
    """A loss of your own. Pass it wherever a loss's name goes.

    function : callable
        Takes arrays u and t, the outputs and their targets, and returns each output's loss and that loss's
        derivative by u, in plain NumPy that works on each value by itself. The derivative is checked
        against central differences at once, and again on the targets of each fit.
    prediction : callable or None
        Takes u and returns what the model predicts, such as `np.exp` for a log link. By default that is u.

    >>> @Loss
    ... def log_cosh(u, t):
    ...     return np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)
    >>> @Loss(prediction=np.exp)
    ... def gamma(u, t):
    ...     return u + t * np.exp(-u), 1 - t * np.exp(-u)
    """

    _arguments = ("u", "t")
    # The formula takes the outputs and the targets in so many equal blocks, and gives a δ for each of the
    # first.
    _outputs = _targets = 1
    _prediction: Callable[..., Any] | None = None
    _link: Link | None = None

    def __init__(
        self, function: Callable[..., Any] | None = None, *, prediction: Callable[..., Any] | None = None
    ) -> None:
        if not (prediction is None or callable(prediction)):
            raise ValueError(f"prediction={prediction!r} cannot be called. Give a function of u, or None.")
        self._prediction = prediction
        super().__init__(function)  # type: ignore[arg-type]

    def __new__(cls, *function: Any, **options: Any) -> Any:
        """With keywords alone, it is a decorator."""
        is_decorator = options and not function and "function" not in options
        return partial(cls, **options) if is_decorator else super().__new__(cls)

    update_wrapper(__new__, __init__, assigned=())  # so that help() shows the real parameters

    def _advice(self, error: Exception) -> str:
        couples = " For a loss that couples a row's outputs or targets, use gpunn.RowLoss."
        return couples if isinstance(error, MixesValuesError) else ""

    def _predict(self, *u: Any) -> Sequence[Any]:
        assert self._prediction is not None
        if isinstance(result := self._prediction(*u), tuple | list):
            raise ValueError("it must return one array, with no derivative")
        return [result]

    def _trace(self) -> dict[str, Any]:
        traced = super()._trace()
        if self._prediction is None:
            return traced
        try:
            formula = limited_trace(self._predict, self._outputs)
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"in its prediction, {error}") from error
        inputs, results = range(formula.inputs), range(len(formula.outputs))
        if not (results and all(any(formula.depends_on(y, u) for u in inputs) for y in results)):
            raise ValueError("its prediction does not depend on u. Compute it from u, its one argument")
        return traced | {"_link": Link(formula)}

    def _check_once(self) -> None:
        super()._check_once()
        self._check_prediction(checking.usual_points(("u",)))

    def _check_prediction(self, points: checking.Points) -> None:
        if self._link:
            outputs = dict(list(points.items())[: self._outputs])
            checking.check_trace(self._predict, self._link.formula, outputs, "prediction")

    def _check_on(self, targets: Any) -> None:
        """Repeats the checks on a sample of a fit's targets: a host array, with NaN for a missing value."""
        with self._refusing_by_name():
            if points := checking.points_for_targets(self._formula, targets):
                self._check_at(points, allows_overflow=True)  # a fit that gets there stops as diverged

    def _identity(self) -> tuple[Any, ...]:
        return *super()._identity(), self._link

    def _encode(self) -> dict[str, Any]:
        return super()._encode() | ({"prediction": self._link.formula.encode()} if self._link else {})

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Any:
        """Either class, whichever was stored."""
        prediction = encoded.get("prediction")
        if "outputs" in encoded:
            loss: Loss = RowLoss._sized(encoded["outputs"], encoded["targets"])
            loss.name, inputs = str(encoded["name"]), loss._outputs + loss._targets
            loss._formula = Formula.decode(encoded["formula"], inputs, 1 + loss._outputs)
            results = max(1, len(prediction["outputs"])) if prediction else 0
        else:
            loss, results = super()._decode(encoded), 1
        if prediction:
            loss._link = Link(Formula.decode(prediction, loss._outputs, results))
        return loss


class RowLoss(Loss):
    """A loss of your own on a whole row, whose outputs may depend on each other.

    function : callable
        Takes u and t, which are tuples with one array for each output and for each column of y. Returns the
        row's loss, and a list of its derivatives by each output. It is checked as a `Loss` is.
    outputs, targets : int
        How many outputs the network has, and how many columns y has; at most 64 of each.
    prediction : callable or None
        Takes u and returns what the model predicts: an array, or a list of them. By default that is u.

    >>> @RowLoss(outputs=2, targets=1)
    ... def gaussian(u, t):
    ...     mean, log_sd = u
    ...     z = (t[0] - mean) * np.exp(-log_sd)
    ...     return z**2 / 2 + log_sd, [-z * np.exp(-log_sd), 1 - z**2]
    """

    def __init__(
        self,
        function: Callable[..., Any] | None = None,
        *,
        outputs: int,
        targets: int,
        prediction: Callable[..., Any] | None = None,
    ) -> None:
        vars(self).update(vars(self._sized(outputs, targets)))
        super().__init__(function, prediction=prediction)

    @classmethod
    def _sized(cls, outputs: int, targets: int) -> Self:
        loss = object.__new__(cls)
        loss._outputs = checks.whole_number("outputs", outputs, most=MOST_COLUMNS)
        loss._targets = checks.whole_number("targets", targets, most=MOST_COLUMNS)
        return loss

    @classmethod
    def _built_in_blocks(cls, function: Callable[..., Any], outputs: int, link: Link) -> Self:
        """For a flat function of so many outputs and one target."""
        loss = cls._sized(outputs, 1)
        loss.name, loss._formula, loss._link = function.__name__, Formula.trace(function, outputs + 1), link
        return loss

    def _names(self) -> tuple[str, ...]:
        return *(f"u[{k}]" for k in range(self._outputs)), *(f"t[{k}]" for k in range(self._targets))

    def _advice(self, error: Exception) -> str:
        is_misread = isinstance(error, TypeError | IndexError | AttributeError | MixesValuesError)
        if is_misread or "unpack" in str(error) or "np.array" in str(error):
            return (
                f" u is a tuple of {self._outputs} arrays, one for each output, and t one of {self._targets}."
            )
        return ""

    def _call_function(self, *arguments: Any) -> Any:
        value, delta = super()._call_function(arguments[: self._outputs], arguments[self._outputs :])
        if not isinstance(delta, tuple | list) or len(delta) != self._outputs:
            raise ValueError(
                f"the second thing that it returns must be a list of {self._outputs} derivatives, one for "
                "each output"
            )
        if isinstance(value, tuple | list):
            raise ValueError("the first thing that it returns must be one array. Add up the row's terms")
        return value, *delta

    def _predict(self, *u: Any) -> Sequence[Any]:
        assert self._prediction is not None
        result = self._prediction(u)
        return result if isinstance(result, tuple | list) else [result]

    def _claims(self) -> list[checking.Claim]:
        return [
            checking.Claim(0, 1 + k, k, f"derivative by u[{k}]", f"entry {k} of the list that it returns")
            for k in range(self._outputs)
        ]

    def _check_once(self) -> None:
        """A derivative may hold only for valid targets, such as a one-hot action, which are not known yet.

        So it is refused here only if it is wrong for every kind of row.
        """
        if not any(self._formula.depends_on(output=0, input=k) for k in range(self._outputs)):
            raise ValueError("its value does not depend on u, so a network could learn nothing")
        generator, shape, errors = np.random.default_rng(0), (8, self._targets), []
        kinds = generator.normal(0, 2, shape), generator.random(shape), np.ones(shape), np.zeros(shape)
        for targets in (*kinds, np.eye(1, self._targets).repeat(8, axis=0)):
            points = checking.points_for_rows(self._names(), targets)
            try:
                self._check_at(points, allows_overflow=True)
            except ValueError as error:
                errors.append(error)
                continue
            if self._is_finite_at(points):
                errors = []
                break
        if errors:
            raise errors[0]
        self._check_prediction(checking.points_for_rows(self._names(), kinds[0]))

    @np.errstate(all="ignore")
    def _is_finite_at(self, points: checking.Points) -> bool:
        return bool(np.isfinite(self._formula(*points.values())[0]).any())

    def _check_on(self, targets: Any) -> None:
        with self._refusing_by_name():
            if len(rows := checking.sampled_rows(targets)):
                points = checking.points_for_rows(self._names(), rows)
                if not self._is_finite_at(points):
                    raise ValueError("its value is not finite for the targets. Correct it or the targets")
                self._check_at(points, allows_overflow=True)

    def __call__(self, u: Any, t: Any) -> tuple[Any, ...]:
        """The row's loss, and the list of its derivatives."""
        value, *delta = super().__call__(*u, *t)
        return value, delta

    def _encode(self) -> dict[str, Any]:
        return super()._encode() | {"outputs": self._outputs, "targets": self._targets}
