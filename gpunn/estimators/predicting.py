"""`predict` and `score` of every classifier and regressor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils import check_consistent_length

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.heads import Head, Quantities
from gpunn.data.labels import Classes
from gpunn.data.reading import read_weights
from gpunn.estimators.inputs import as_labels, one_column_flat, read_targets
from gpunn.program.parameters import Array
from gpunn.training.ensemble import Ensemble


class Classifying(ClassifierMixin):
    _map: Callable[..., Array]  # these are the `Estimator`'s
    _ensemble: Callable[[], Ensemble]
    _head_type: type[Head] = Classes
    classes_: Array
    _sparse_labels = False  # y was a sparse indicator matrix, so predictions are too

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def predict(self, X: Any) -> Array:
        """Each row's class; for multilabel targets, a 0 or 1 for each label."""
        result = self._map(X, Ensemble.predictions)
        return sparse.csr_matrix(to_host(result)) if self._sparse_labels else result

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, (rows, classes)."""
        return self._map(X, Ensemble.probabilities)

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, taken from the logits where that underflows, so always finite."""
        return self._map(X, Ensemble.log_probabilities)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy on X and y."""
        truth, guess = to_host(y), to_host(self.predict(X))
        truth, guess = (part.toarray() if is_sparse(part) else part for part in (truth, guess))
        check_consistent_length(truth, guess)
        head: Any = self._ensemble().head
        return float(
            head.score(
                as_labels(truth) if head.ignores_missing else truth, guess, _weights(sample_weight, guess)
            )
        )


class Regressing(RegressorMixin):
    _map: Callable[..., Array]  # these are the `Estimator`'s
    _ensemble: Callable[[], Ensemble]
    _head_type: type[Head] = Quantities

    def predict(self, X: Any) -> Array:
        """The targets: (rows,) for one output, else (rows, outputs)."""
        return self._map(X, Ensemble.predictions)

    def _truth(self, y: Any, rows: int) -> Array:
        ignores_missing, dtype = self._ensemble().head.ignores_missing, np.dtype(np.float64)
        return to_host(read_targets(self, one_column_flat(y), rows, "y", False, ignores_missing, dtype)[0])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on X and y, averaged over the targets. With a list of quantiles, that of the one nearest to 0.5.

        With loss="gamma" or "tweedie" it is D², the share of the deviance that is explained.
        With a `RowLoss` it is the R² of its `prediction` against the first columns of y, or if it has none,
        minus the mean loss.
        """
        guess, head = to_host(self.predict(X)), self._ensemble().head
        assert isinstance(head, Quantities)
        return head.score(self._truth(y, len(guess)), guess, _weights(sample_weight, guess))


def _weights(sample_weight: Any, guess: Array) -> Array:
    return read_weights(sample_weight, len(guess), np.dtype(np.float64))
