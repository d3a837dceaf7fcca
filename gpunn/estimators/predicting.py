"""Prediction for one network or the mean of several, from whatever container holds X."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.base import ClassifierMixin, RegressorMixin

from gpunn.data.arrays import on_host, row_chunks, to_host
from gpunn.estimators import labels
from gpunn.estimators.inputs import read_X
from gpunn.inference.predictor import Predictor, place_rows
from gpunn.layers.architecture import Array
from gpunn.storage.files import PathLike

Finish = Callable[[Predictor, Array, Any], Array]  # (predictor, logits (M, K, B), dtype) → rows


def mean_output(predictor: Predictor, u: Array, dtype: Any) -> Array:
    y = predictor.outputs(u, dtype)
    return y[0] if len(y) == 1 else y.mean(axis=0)


class Predicting:
    def _predictor(self) -> tuple[Predictor, str]:
        """The networks, and the `device` that they were asked to run on."""
        raise NotImplementedError

    def _map(self, X: Any, finish: Finish, layer: int = 0) -> Array:
        predictor, device = self._predictor()

        def of(rows: Any, first_row: int = 0) -> Array:
            rows = read_X(self, rows, reset=False)
            dtype = predictor.output_type(rows)
            return predictor.map(device, rows, lambda u: finish(predictor, u, dtype), layer, first_row)

        if not (hasattr(X, "columns") and on_host(X) and len(X)):
            return of(X)
        result = None
        for chunk in row_chunks(X):  # a whole DataFrame would be copied on its way into one array
            rows = X if chunk.stop >= len(X) and not chunk.start else getattr(X, "iloc", X)[chunk]
            result = place_rows(result, chunk, of(rows, chunk.start), X)
        return result

    def to_onnx(self, path: PathLike) -> None:
        """Write an ONNX graph that takes `X` with any number of rows; docs/saving.md names its outputs."""
        from gpunn.storage.onnx_export import export

        export(path, self._predictor()[0].states, getattr(self, "classes_", None), squeezes=True)


def _probabilities(predictor: Predictor, u: Array, dtype: Any) -> Array:
    return mean_output(predictor, labels.class_logits(u), dtype).T


class Classifying(Predicting, ClassifierMixin):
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
        if guess.dtype.kind == "O" and not isinstance(
            guess[0], str
        ):  # the only objects that its metrics take
            numbers = {label: number for number, label in enumerate(self.classes_)}
            truth, guess = (
                [numbers.get(label, -1) for label in np.ravel(column)] for column in (truth, guess)
            )
        return float(accuracy_score(truth, guess, sample_weight=to_host(sample_weight)))


def as_targets(y: Array) -> Array:
    """(K, B) as rows, with one output as a plain column."""
    return y[0] if len(y) == 1 else y.T


class Regressing(Predicting, RegressorMixin):
    def predict(self, X: Any) -> Array:
        """The targets: (rows,) for one output, else (rows, outputs)."""
        return self._map(X, lambda *chunk: as_targets(mean_output(*chunk)))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on X and y."""
        from sklearn.metrics import r2_score

        return float(r2_score(to_host(y), to_host(self.predict(X)), sample_weight=to_host(sample_weight)))
