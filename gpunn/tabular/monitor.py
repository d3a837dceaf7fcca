"""Scoring a table model's outputs for held-out rows, by a scorer's name, a scorer or a metric."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any

import numpy as np
from sklearn import config_context, metrics
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing

from gpunn.data.heads import Head, Quantities
from gpunn.data.labels import Classes
from gpunn.errors import ignoring_warnings
from gpunn.program.parameters import Array


def check_monitor(monitor: Any) -> None:
    if monitor is None or callable(monitor) or str(monitor) in ("loss", *metrics.get_scorer_names()):
        return
    near = get_close_matches(str(monitor), metrics.get_scorer_names(), 2)
    raise ValueError(
        f"monitor={monitor!r} is unknown. Use None for the loss, a function, or one of "
        f"sklearn.metrics.get_scorer_names(), such as {near or ['roc_auc', 'neg_mean_absolute_error']}."
    )


class _Known(BaseEstimator):
    """Stands in for the model before a scorer, with predictions that are already made."""

    def __init__(
        self, X: Any, predictions: Array, probabilities: Array = None, classes: Array = None
    ) -> None:
        self.X, self.predictions, self.probabilities, self.classes_ = X, predictions, probabilities, classes

    def _check(self, X: Any) -> None:
        if X is not self.X:
            raise ValueError("a monitor can predict only the X that it is given")

    def predict(self, X: Any) -> Array:
        self._check(X)
        return self.predictions


class _KnownQuantities(RegressorMixin, _Known):
    pass


class _KnownClasses(ClassifierMixin, _Known):
    def predict_proba(self, X: Any) -> Array:
        self._check(X)
        return self.probabilities


class Monitor:
    """`outputs` are an ensemble's, (rows, outputs), for some `rows` of the held-out ones."""

    def __init__(
        self, monitor: Any, head: Head, targets: Array, weights: Array, X: Any, X_rows: Array, constant: Array
    ) -> None:
        """The targets are those of `X_rows` of the user's X."""
        self._is_multilabel = isinstance(head, Classes) and head.is_multilabel
        classes = head.classes if isinstance(head, Classes) else None
        y = targets if classes is None or self._is_multilabel else targets.ravel().astype(np.intp)
        self.is_default = monitor is None or monitor == "loss"
        self.name = self.name_of(monitor, head)
        if self.is_default:
            monitor = head.suited_score if isinstance(head, Quantities) else self.name
        self._head, self._y, self._weights, self._X, self._X_rows = head, y, weights, X, X_rows
        self._classes: Array = classes
        self._gives_labels, self._sign = False, 1.0
        if isinstance(monitor, str):
            # Named scorers take the class 1 as the positive one, so they get numbers for labels.
            self._classes = None if classes is None else np.arange(len(classes))
            self._function, self._is_scorer, self._X = self._named(monitor), True, None
        else:
            self._function, self._is_scorer = monitor, _required_arguments(monitor) >= 3
        self._takes_weights = weights is not None and _takes_weights(self._function)
        self._constant = np.tile(constant, (len(y), 1))
        if not self.is_default:
            self._try_out()

    @staticmethod
    def name_of(monitor: Any, head: Head) -> str:
        """Where the loss is watched, what is reported is the estimator's usual score."""
        if monitor is None or monitor == "loss":
            return str(head.metric)  # type: ignore[attr-defined]
        return monitor if isinstance(monitor, str) else getattr(monitor, "__name__", repr(monitor))

    def _named(self, name: str) -> Callable[..., float]:
        if name == "neg_log_loss" and self._classes is not None:  # held-out rows may lack a rare class
            options = {"response_method": "predict_proba", "labels": self._classes}
            return metrics.make_scorer(metrics.log_loss, greater_is_better=False, **options)  # type: ignore[no-any-return]
        return metrics.get_scorer(name)  # type: ignore[no-any-return]

    def _try_out(self) -> None:
        """Before any training."""
        everything = slice(None)
        if not self._is_scorer and self._classes is not None:
            self._gives_labels = not self.can_score(everything)
        try:
            with ignoring_warnings():
                self.score(self._constant, everything)
                self._sign = 1.0 if self._is_scorer else self._direction()
        except (ValueError, TypeError, AttributeError) as error:
            raise ValueError(f"monitor={self.name!r} cannot score the held-out rows: {error}") from error

    def _direction(self) -> float:
        """A metric is better in the direction in which the right answers lie from wrong ones."""
        y = self._y
        right = y[:, None] == np.arange(self._head.outputs) if y.ndim == 1 and self._head.outputs > 1 else y
        right = np.nan_to_num(right.reshape(len(y), -1).astype(float))
        shuffled = right[np.random.default_rng(0).permutation(len(y))]
        # A metric may have no value for a constant, as a correlation has not, or for a perfect prediction.
        for good in (right, 0.9 * right + 0.1 * shuffled):
            for bad in (self._constant, shuffled):
                gain = self.score(good, slice(None)) - self.score(bad, slice(None))
                if abs(gain) > 0:
                    return math.copysign(1, gain)
        if (right == right[0]).all():  # every answer is the constant, so there is nothing to choose
            return 1.0
        raise ValueError(
            "it scores right and wrong answers alike, so whether higher is better is unknown. "
            "Give a scorer, from sklearn.metrics.make_scorer"
        )

    def scores(self, outputs: Array) -> tuple[float, float]:
        """Of these outputs for all the held-out rows, and of the best constant."""
        with ignoring_warnings():
            return self.score(outputs, slice(None)), self.score(self._constant, slice(None))

    def can_score(self, rows: slice) -> bool:
        """A few rows may lack a class that the score needs."""
        try:
            with ignoring_warnings():
                self.score(self._constant[rows], rows)
        except (ValueError, TypeError):
            return False
        return True

    def merit(self, outputs: Array, rows: slice) -> float:
        """Higher is better."""
        with ignoring_warnings():  # as of a precision with no positives, every epoch
            return self._sign * self.score(outputs, rows)

    def score(self, outputs: Array, rows: slice) -> float:
        numbers = np.arange(len(self._y))[rows]
        if self._classes is not None:
            return self._score_classes(outputs, numbers)
        y, predictions = self._y[rows], outputs
        if y.shape[1] > 1 and not np.isnan(y).any():
            return self._call(numbers, y, predictions)
        scores = [
            self._call(numbers[filled], truth[filled], guess[filled])
            for truth, guess, filled in zip(y.T, predictions.T, ~np.isnan(y.T))
            if filled.sum() > 1
        ]
        return float(np.mean(scores)) if scores else math.nan

    def _score_classes(self, outputs: Array, numbers: Array) -> float:
        y = self._y[numbers]
        if self._is_multilabel:
            return self._call(numbers, y.astype(int), (outputs > 0.5).astype(int), outputs)
        probabilities = np.hstack([1 - outputs, outputs]) if len(self._classes) == 2 else outputs
        probabilities = probabilities / probabilities.sum(axis=1, keepdims=True)
        labels = self._classes[probabilities.argmax(axis=1)]
        return self._call(numbers, self._classes[y], labels, probabilities)

    def _call(self, numbers: Array, y: Array, predictions: Array, probabilities: Array = None) -> float:
        options = {"sample_weight": self._weights[numbers]} if self._takes_weights else {}
        if self._is_scorer:
            X = None if self._X is None else _take(self._X, self._X_rows[numbers])
            kind = _KnownQuantities if probabilities is None else _KnownClasses
            with config_context(enable_metadata_routing=False):
                return float(
                    self._function(kind(X, predictions, probabilities, self._classes), X, y, **options)
                )
        if probabilities is not None and not self._gives_labels:
            is_binary = probabilities.shape[1] == 2 and not self._is_multilabel
            predictions = probabilities[:, 1] if is_binary else probabilities
        return float(self._function(y, predictions, **options))


def _take(X: Any, rows: Array) -> Any:
    if isinstance(X, Mapping):
        return {name: _safe_indexing(column, rows) for name, column in X.items()}
    return _safe_indexing(X, rows)


def _required_arguments(function: Callable[..., float]) -> int:
    return sum(
        one.default is one.empty and one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        for one in inspect.signature(function).parameters.values()
    )


def _takes_weights(function: Callable[..., float]) -> bool:
    metric = getattr(function, "_score_func", function)  # scikit-learn's scorers wrap one
    return "sample_weight" in inspect.signature(metric).parameters
