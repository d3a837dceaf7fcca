"""What `TabularClassifier` and `TabularRegressor` share: `fit`, its attributes and the stored forms."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.engines.backend import check_device
from gpunn.estimators.estimator import Estimator
from gpunn.layers.architecture import Array
from gpunn.model import asks_to_stop, put_back, unchanged_on_failure
from gpunn.storage.files import PathLike
from gpunn.tables import holdout, recipe
from gpunn.tables.encoding import Encoder
from gpunn.tables.learning import Data, Learner, Options
from gpunn.tables.model import TableModel
from gpunn.tables.monitor import check_monitor
from gpunn.tables.outcome import Outcome
from gpunn.tables.table import Table
from gpunn.training import randomness
from gpunn.training.placement import settle_here

_VERSION_1_PARAMETERS = ("n_estimators", "max_time", "random_state", "device")


class BaseTabular(Estimator):
    n_estimators: int | None
    effort: str
    monitor: Any
    max_time: float | None
    random_state: Any
    device: str
    _model: TableModel  # all that prediction reads, so that a refit in another thread swaps it whole

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.input_tags.allow_nan, tags.input_tags.string = False, True, True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_model" in vars(self)

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        raise NotImplementedError

    def _outcome(self, y: Array, weights: Array, rows: Array) -> Outcome:
        """What is to be predicted, from the targets of the `rows` that count."""
        raise NotImplementedError

    def _targets(self, outcome: Outcome, y: Array, name: str) -> tuple[Array, Array]:
        """y as it is scored, and as the members learn it."""
        raise NotImplementedError

    def _weigh_classes(self, outcome: Outcome, data: Data, training: Data) -> Data:
        return data

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        groups: Any = None,
        callback: Callable[[Self], object] | None = None,
    ) -> Self:
        """Train on a table. If that fails, the estimator stays as it was.

        X : a pandas, Polars or Arrow table, a dict of columns, a list of dicts, or a 2-D array
        y : one value a row, or several columns
        sample_weight : one number a row, or None
            A row of weight 0 is dropped.
        X_val, y_val : like X and y, or None
            Rows to validate on, such as the latest ones, in the place of rows held out of X.
        groups : one value a row, or None
            Rows of one group, such as a patient's, are held out together.
        callback : function or None
            `callback(estimator)` runs after each epoch, and ends the training by returning True.
        """
        with unchanged_on_failure(self):
            options = self._options()
            if callback is not None and not callable(callback):
                raise ValueError(f"callback={callback!r} cannot be called. Give a function of the model.")
            reading.check_validation_arguments(X_val, y_val, None)
            rows = Table(X).rows
            kept, y, weights = self._read(y, sample_weight, rows, "y")
            outcome = self._outcome(y, weights, kept)
            data = Data(X, kept, *self._targets(outcome, y, "y"), weights, weights)
            given = None
            if X_val is not None:
                given = self._weigh_classes(outcome, self._read_validation(outcome, X_val, y_val, y), data)
            groups = None if groups is None else holdout.read_groups(groups, rows)[kept]
            data = self._weigh_classes(outcome, data, data)
            self._learn(Learner(outcome, data, given, groups, options), callback)
        return self

    def _options(self) -> Options:
        effort = checks.one_of("effort", self.effort, recipe.EFFORTS)
        members = recipe.EFFORTS[effort] if self.n_estimators is None else self.n_estimators
        members = checks.whole_number("n_estimators", members, most=checks.MOST_MEMBERS)
        seconds = math.inf if self.max_time is None else self.max_time
        seconds = checks.number("max_time", seconds, closed="right")
        deadline = time.perf_counter() + seconds
        check_monitor(self.monitor)
        check_device(self.device)
        generator = randomness.generator_for(self.random_state)
        return Options(
            type(self).__name__, effort, members, self.monitor, seconds, deadline, self.device, generator
        )

    def _read(self, y: Any, sample_weight: Any, rows: int, name: str) -> tuple[Array, Array, Array]:
        """The rows that count, their targets, and their weights, which average 1."""
        y = self._read_y(y, rows, name)
        counts = ~np.isnan(y).all(axis=1) if y.ndim == 2 else np.ones(rows, bool)
        weights = reading.read_weights(sample_weight, rows, np.dtype(np.float64))
        if weights is not None:
            reading.check_some_weight("sample_weight", weights[counts].sum())
            counts &= weights > 0
            weights = weights[counts] / weights[counts].mean()
        return np.flatnonzero(counts), y[counts], weights

    def _read_validation(self, outcome: Outcome, X_val: Any, y_val: Any, y: Array) -> Data:
        kept, y_val, _ = self._read(y_val, None, Table(X_val).rows, "y_val")
        if y_val.shape[1:] != y.shape[1:]:
            raise ValueError(
                f"y_val has shape {y_val.shape}, but y has {y.shape}. Give both the same columns."
            )
        return Data(X_val, kept, *self._targets(outcome, y_val, "y_val"), None, None)

    def _learn(self, learner: Learner, callback: Callable[[Self], object] | None) -> None:
        def call_back() -> bool:
            if not callback or not (model := learner.so_far()):
                return False
            self._hold(model, learner.training.progress)
            return asks_to_stop(callback(self))

        try:
            self._hold(learner.run(call_back if callback else None))
        except KeyboardInterrupt as interrupt:  # Ctrl-C keeps what has been learned
            if model := learner.so_far():
                self._hold(model, learner.training.progress)
                interrupt.keeps_model = True  # type: ignore[attr-defined]
            raise

    def _hold(self, model: TableModel, progress: float = 1.0) -> None:
        names, validation = model.encoder.names, model.validation
        has_names = names and all(isinstance(name, str) for name in names)
        fitted = {
            "_model": model,
            "n_features_in_": model.encoder.width,
            "feature_names_in_": np.array(names, object) if has_names else None,
            "classes_": model.classes,
            "n_iter_": model.epochs,
            "engine_": model.engine,
            "progress_": float(progress),
            "validation_score_": validation and validation.score,
            "constant_score_": validation and validation.constant_score,
            "validation_metric_": validation and validation.metric,
            "feature_importances_": model.importances,
        }
        others = {name: value for name, value in vars(self).items() if name not in fitted}
        put_back(self, others | {name: value for name, value in fitted.items() if value is not None})

    def _fitted(self) -> TableModel:
        self._check_fitted()
        return self._model

    @property
    def _encoder(self) -> Encoder:
        return self._fitted().encoder

    def summary(self) -> str:
        """How each column was read, and the score on held-out rows beside that of the best constant."""
        model = self._fitted()
        text, validation = model.encoder.summary(), model.validation
        if not validation or not validation.rows:
            return text
        return (
            f"{text}\n{validation.metric} on {validation.rows:,} held-out rows: {validation.score:.4g} "
            f"(a constant scores {validation.constant_score:.4g})"
        )

    def to_onnx(self, path: PathLike, *, dtype: Any = None) -> None:
        """Write an ONNX graph with one input for each column in use; docs/saving.md describes them.

        path : where to write it
        dtype : None or "float64", in which the graph computes, as `predict` does
        """
        if dtype not in (None, "float64", np.float64):
            raise ValueError(f"dtype={dtype!r} is not allowed: dates need float64. Leave it out.")
        self._fitted().to_onnx(path)

    def to_sklearn(self) -> Any:
        """Refused: no scikit-learn MLP reads a table, or is a mean of several."""
        raise ValueError(
            f"scikit-learn's MLP cannot express a {self._kind}. Use it as it is, in a Pipeline or a search."
        )

    def _parameters(self) -> dict[str, Any]:
        """Those that a file holds. It holds no code, so a function that was the monitor is left out."""
        defaults, parameters = type(self)().get_params(), super()._parameters()
        return {
            name: value
            for name, value in parameters.items()
            if name in _VERSION_1_PARAMETERS
            or not (value == defaults.get(name) or (name == "monitor" and callable(value)))
        }

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """No fit goes on from these weights, so the optimizer is never stored."""
        own = self._encode_own()
        is_new = own["parameters"].keys() - _VERSION_1_PARAMETERS
        return own | ({"format_version": 2} if is_new else {}) | self._model.encode()

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        estimator = cls._decode_own(encoded)
        estimator._hold(TableModel.decode(encoded, vars(estimator).get("classes_")))
        settle_here(estimator)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__() | {"_format_version": 2}
        return state | {"_model": state["_model"].encode()} if "_model" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if "_ensemble" in state:  # a pickle of format version 1
            state["_model"] = {
                "table": state.pop("_encoder"),
                "ensemble": state.pop("_ensemble")._encode(False),
            }
            if "_target" in state:
                state["_model"]["target"] = state.pop("_target")
        super().__setstate__(state)
        if "_model" in state:
            self._hold(TableModel.decode(state["_model"], state.get("classes_")), state.get("progress_", 1.0))
            settle_here(self)
