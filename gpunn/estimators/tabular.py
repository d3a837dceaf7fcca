"""`TabularClassifier` and `TabularRegressor`: a raw table in, and nothing to tune."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise
from typing import Any, ClassVar, Self

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import on_host, to_device_of, to_host
from gpunn.estimators import labels
from gpunn.estimators.ensemble import MLPEnsembleClassifier, MLPEnsembleRegressor
from gpunn.estimators.estimator import Estimator, Finish
from gpunn.estimators.inputs import read_y
from gpunn.estimators.predicting import Classifying, Regressing
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.model import unchanged_on_failure
from gpunn.storage.files import PathLike
from gpunn.tables.encoder import Encoder
from gpunn.tables.features import EncoderTrainingData
from gpunn.tables.reading import Table
from gpunn.training import randomness
from gpunn.training.placement import settle_here

_FLOAT64 = np.dtype(np.float64)
_CHUNK_INPUTS = 1 << 20  # encoded at a time for prediction
_MOST_TAUGHT_CLASSES = 32
_HIDDEN = (256, 128, 128)
_SHORT_TABLE = 5000  # rows
_WORK = 1.5e11  # epochs × rows × weights, for one member


def _bins(rows: int, columns: int) -> int:
    """Fewer for a table that is short, which would overfit, or so large that its inputs would fill memory."""
    return min(56, rows // 100, 512 // columns, (1 << 28) // (rows * columns))


def _recipe(rows: int, inputs: int) -> dict[str, Any]:
    """The members' parameters, which depend on the table's size alone."""
    short, weights = rows < _SHORT_TABLE, sum(a * b for a, b in pairwise((inputs, *_HIDDEN)))
    epochs = max(15, min(40 if short else 100, round(_WORK / (rows * weights))))
    return {
        "hidden_layer_sizes": _HIDDEN,
        "learning_rate": "cosine",
        "learning_rate_init": 3e-3 if short else 8e-3,
        "beta_2": 0.95,
        "alpha": 0.0,
        "weight_decay": 0.4,
        "dropout": 0.2 if short else 0.1,
        "batch_size": min(256, rows, max(16, rows // 16)),
        "max_iter": epochs,
        # The best epoch is kept, but most gains come late in a cosine schedule, so it is seldom cut short.
        "n_iter_no_change": epochs // 2 + 10,
        "tol": 0.0,
        "monitor": "loss" if short else "score",  # a few rows' accuracy is too coarse
    }


class _Tabular(Estimator):
    _ensemble_class: ClassVar[Any]
    _ensemble: Any
    _encoder: Encoder

    def __init__(
        self,
        n_estimators: int = 4,
        *,
        max_time: float | None = None,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.max_time = max_time
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan, tags.input_tags.string = False, True, True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_ensemble")

    def _read_targets(self, y: Any, rows: int) -> Array:
        raise NotImplementedError

    def _prepare_targets(self, y: Array, weights: Array) -> tuple[Array, Array, bool]:
        """The members' y; y as centred columns, for the encoder; and whether it can spare validation rows."""
        raise NotImplementedError

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Train on a pandas or Polars frame, or a 2-D array. If that fails, the estimator stays as it was."""
        with unchanged_on_failure(self):
            count = checks.whole_number("n_estimators", self.n_estimators)
            member = self._ensemble_class._member(max_time=self.max_time, device=self.device)
            member._settings()
            table, generator = Table(X), randomness.generator_for(self.random_state)
            y = self._read_targets(to_host(y), table.rows)
            kept, weights = _weighed_rows(sample_weight, table.rows)
            y, targets, can_spare = self._prepare_targets(y[kept], weights)
            rows = len(y)
            lesson = EncoderTrainingData(
                targets, weights, generator.permutation(rows), _bins(rows, table.width)
            )
            encoder, inputs = Encoder.fit(table, kept, lesson)
            member.set_params(early_stopping=can_spare and rows >= 100, **_recipe(*inputs.shape))
            ensemble = self._ensemble_class(member, count, random_state=int(generator.randint(2**31 - 1)))
            try:
                ensemble.fit(inputs, y, None if sample_weight is None else weights)
            finally:  # Ctrl-C keeps what has been learned
                if ensemble.__sklearn_is_fitted__():
                    self._hold(encoder, ensemble)
        return self

    def _hold(self, encoder: Encoder, ensemble: Any) -> None:
        self._encoder, self._ensemble = encoder, ensemble
        self.n_features_in_, self.n_iter_, self.engine_ = encoder.width, ensemble.n_iter_, ensemble.engine_
        self.__dict__.pop("feature_names_in_", None)
        if encoder.names and all(isinstance(name, str) for name in encoder.names):
            self.feature_names_in_ = np.array(encoder.names, object)
        if hasattr(ensemble, "classes_"):
            self.classes_ = ensemble.classes_

    def _predictor(self) -> tuple[Predictor, str]:
        """In float64, where rounding does not make a row's prediction depend on the rows beside it."""
        self._check_fitted()
        states = [member.network_._state for member in self._ensemble.estimators_]
        return Predictor([replace(s, parameters=s.parameters.astype(_FLOAT64)) for s in states]), self.device

    def _map(self, X: Any, finish: Finish, layer: int = 0) -> Array:
        (predictor, device), table = self._predictor(), Table(X)
        positions = self._encoder.find(table, type(self).__name__)
        step, parts = max(1, _CHUNK_INPUTS // predictor.architecture.sizes[0]), []
        for start in range(0, table.rows, step):
            inputs = self._encoder.inputs(table, positions, slice(start, start + step))
            parts.append(
                predictor.map(device, inputs, lambda u: finish(predictor, u, _FLOAT64), layer, start)
            )
        result = np.concatenate(parts)
        return result if on_host(X) or result.dtype.kind not in "biuf" else to_device_of(result, X)

    def to_onnx(self, path: PathLike) -> None:
        """Refused: the exported graph takes numbers, not a table."""
        raise ValueError(f"to_onnx cannot express how a {self._kind} reads text and dates. Use save.")

    def to_sklearn(self) -> Any:
        """Refused: no scikit-learn MLP reads a table, or is a mean of several."""
        raise ValueError(
            f"scikit-learn's MLP cannot express a {self._kind}. Use it as it is, in a Pipeline or a search."
        )

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """No fit goes on from these weights, so the optimizer is never stored."""
        return self._encode_own() | {
            "table": self._encoder.encode(),
            "ensemble": self._ensemble._encode(False),
        }

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model = cls._decode_own(encoded)
        model._hold(Encoder.decode(encoded["table"]), cls._ensemble_class._decode(encoded["ensemble"]))
        settle_here(model)
        return model

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {"_encoder": self._encoder.encode()} if self.__sklearn_is_fitted__() else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__():
            self._encoder = Encoder.decode(state["_encoder"])
            settle_here(self)


def _weighed_rows(sample_weight: Any, rows: int) -> tuple[Array, Array]:
    """The rows that count, and their weights, which average 1."""
    weights = reading.read_weights(sample_weight, rows, _FLOAT64)
    if weights is None:
        return slice(None), np.ones(rows)
    if not weights.any():
        raise ValueError("sample_weight is zero for every row. Give at least one row a positive weight.")
    kept = weights > 0
    return kept, weights[kept] / weights[kept].mean()


class TabularClassifier(Classifying, _Tabular):
    """Classes from a raw table, with blanks, text and dates, by an ensemble of MLPs that needs no tuning.

    n_estimators : int
        The networks whose probabilities are averaged. They train as one stack.
    max_time : float or None
        Seconds of training after which the fit ends, at the end of an epoch.
    random_state : int, a NumPy generator or None
    device : "auto", "cpu", "cuda" or "cuda:N"

    docs/tables.md says how each kind of column is read.
    """

    _kind = "TabularClassifier"
    _ensemble_class = MLPEnsembleClassifier

    def _read_targets(self, y: Any, rows: int) -> Array:
        y = read_y(self, y, rows, "y", numeric=False)
        if y.ndim == 2:
            return labels.check_indicators(y, "y")
        labels.distinct(y)
        return y

    def _prepare_targets(self, y: Array, weights: Array) -> tuple[Array, Array, bool]:
        if y.ndim == 2:
            columns, can_spare = y[:, :_MOST_TAUGHT_CLASSES], True
        else:
            _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
            commonest = np.argsort(-counts, kind="stable")[: 1 if len(counts) == 2 else _MOST_TAUGHT_CLASSES]
            columns, can_spare = codes[:, None] == commonest, len(counts) > 2 or counts.min() >= 10
        return y, _standardised(columns.astype(np.float32), weights)[0], can_spare


class TabularRegressor(Regressing, _Tabular):
    """Quantities from a raw table, with blanks, text and dates, by an ensemble of MLPs that needs no tuning.

    n_estimators : int
        The networks whose predictions are averaged. They train as one stack.
    max_time : float or None
        Seconds of training after which the fit ends, at the end of an epoch.
    random_state : int, a NumPy generator or None
    device : "auto", "cpu", "cuda" or "cuda:N"

    docs/tables.md says how each kind of column is read.
    """

    _kind = "TabularRegressor"
    _ensemble_class = MLPEnsembleRegressor

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _read_targets(self, y: Any, rows: int) -> Array:
        one_column = getattr(y, "shape", ())[1:] == (1,)
        y = read_y(self, np.asarray(y)[:, 0] if one_column else y, rows, "y", numeric=True)
        reading.check_finite("y", y, _FLOAT64)
        return y.astype(np.float64)

    def _prepare_targets(self, y: Array, weights: Array) -> tuple[Array, Array, bool]:
        columns, mean, deviation = _standardised(y.reshape(len(y), -1), weights)
        self._target = {"mean": mean, "deviation": deviation}
        return columns.reshape(y.shape), columns, True

    def predict(self, X: Any) -> Array:
        """The targets: (rows,) for one output, else (rows, outputs)."""
        y = super().predict(X)
        return y * to_device_of(self._target["deviation"], y) + to_device_of(self._target["mean"], y)

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        return super()._encode(optimizer) | {"target": self._target}

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model = super()._decode(encoded)
        model._target = encoded["target"]
        return model


def _standardised(columns: Array, weights: Array) -> tuple[Array, Array, Array]:
    """With their mean and deviation. A constant column has deviation 0, so it is predicted exactly."""
    mean = np.average(columns, axis=0, weights=weights)
    deviation = np.sqrt(np.average((columns - mean) ** 2, axis=0, weights=weights))
    return ((columns - mean) / np.where(deviation > 0, deviation, 1)).astype(np.float32), mean, deviation
