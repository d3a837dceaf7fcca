"""`predict` and `score` of classifiers and regressors, for one network or the mean of several."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length

from gpunn.data.arrays import to_host
from gpunn.data.reading import read_weights
from gpunn.estimators import labels
from gpunn.estimators.inputs import as_labels, read_y
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.training.passes import middle_quantile


def mean_output(predictor: Predictor, u: Array, dtype: Any) -> Array:
    y = predictor.outputs(u, dtype)
    return y[0] if len(y) == 1 else y.mean(axis=0)


def _probabilities(predictor: Predictor, u: Array, dtype: Any) -> Array:
    return mean_output(predictor, labels.class_logits(u), dtype).T


class Classifying(ClassifierMixin):
    _map: Callable[..., Array]  # these are the `Estimator`'s
    _predictor: Callable[[], tuple[Predictor, str]]
    _ignores_missing: Any
    classes_: Array
    _sparse_labels = False  # y was a sparse indicator matrix, so predictions are too

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def _decide(self, predictor: Predictor, u: Array, dtype: Any) -> Array:
        scores, threshold = (u[0], 0.0) if len(u) == 1 else (mean_output(predictor, u, dtype), 0.5)
        return labels.decide(
            scores, threshold, np.asarray(self.classes_), labels.is_multilabel(predictor.architecture)
        )

    def predict(self, X: Any) -> Array:
        """Each row's class; for multilabel targets, a 0 or 1 for each label."""
        result = self._map(X, self._decide)
        return sparse.csr_matrix(to_host(result)) if self._sparse_labels else result

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, (rows, classes)."""
        return self._map(X, _probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, taken from the logits where that underflows, so always finite."""

        def finish(predictor: Predictor, u: Array, dtype: Any) -> Array:
            logs = labels.log_probabilities(u.astype(dtype, copy=False), predictor.architecture)
            top, chances = logs.max(axis=0), _probabilities(predictor, u, dtype)
            from_logits = (top + np.log(np.exp(logs - top).mean(axis=0))).T
            return np.where(chances > 1e-30, np.log(chances), from_logits)

        return self._map(X, finish)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on X and y."""
        from sklearn.metrics import accuracy_score

        truth, guess = to_host(y), to_host(self.predict(X))
        if self._ignores_missing and not sparse.issparse(truth) and not sparse.issparse(guess):
            truth, guess, sample_weight = _known_labels(as_labels(truth), guess, sample_weight)
        # scikit-learn's metrics take neither NumPy's StringDType, nor objects other than str.
        if guess.dtype.kind == "T" or (guess.dtype.kind == "O" and not isinstance(guess[0], str)):
            numbers = {label: number for number, label in enumerate(self.classes_)}
            truth, guess = (
                [numbers.get(label, -1) for label in np.ravel(column)] for column in (truth, guess)
            )
        return float(accuracy_score(truth, guess, sample_weight=to_host(sample_weight)))


def _known_labels(truth: Array, guess: Array, weights: Any) -> tuple[Array, Array, Array]:
    """Rows with no label are left out, and a missing one of several labels counts as right."""
    check_consistent_length(truth, guess)
    truth = truth.reshape(guess.shape)
    gaps = labels.missing(truth)
    kept = ~gaps.reshape(len(gaps), -1).all(axis=1)
    if guess.ndim == 2:
        truth = np.asarray(np.where(gaps, guess, truth), np.int64)
    truth = truth[kept]
    if truth.dtype.kind == "O" and guess.dtype.kind in "biuf":  # None or NA had made objects of numbers
        truth = np.array(truth.tolist())
    return truth, guess[kept], _kept_weights(weights, kept)


def _kept_weights(weights: Any, kept: Array) -> Array:
    return None if weights is None else read_weights(weights, len(kept), np.dtype(np.float64))[kept]


def as_targets(y: Array) -> Array:
    """(K, B) as rows, with one output as a plain column."""
    return y[0] if len(y) == 1 else y.T


class Regressing(RegressorMixin):
    _map: Callable[..., Array]  # these are the `Estimator`'s
    _predictor: Callable[[], tuple[Predictor, str]]
    _ignores_missing: Any

    def predict(self, X: Any) -> Array:
        """The targets: (rows,) for one output, else (rows, outputs)."""
        return self._map(X, lambda *chunk: as_targets(mean_output(*chunk)))

    def _loss_parameter(self) -> Any:
        return self._predictor()[0].architecture.loss_parameter

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on X and y. With a list of quantiles, that of the one nearest to the median."""
        from sklearn.metrics import r2_score

        truth, guess = to_host(y), to_host(self.predict(X))
        if guess.ndim == 2 and isinstance(quantiles := self._loss_parameter(), tuple):
            guess = guess[:, middle_quantile(quantiles)]
        if not self._ignores_missing:
            return float(r2_score(truth, guess, sample_weight=to_host(sample_weight)))
        guess = guess.reshape(len(guess), -1)
        truth = read_y(self, truth, len(guess), "y", numeric=True).reshape(guess.shape)
        scores = [
            r2_score(t[known], g[known], sample_weight=_kept_weights(sample_weight, known))
            for t, g, known in zip(truth.T, guess.T, ~np.isnan(truth.T))
            if known.any()
        ]
        if not scores:
            raise ValueError("Every target of y is missing, so there is nothing to score.")
        return float(np.mean(scores))
