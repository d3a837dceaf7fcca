"""What `TabularClassifier` and `TabularRegressor` share: `fit`, its attributes and the stored forms."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from typing import Any, Self

import numpy as np

from gpunn import checks
from gpunn.columns.encoding import ON_DRIFT, Encoder
from gpunn.columns.table import Table
from gpunn.data import reading
from gpunn.data.heads import Head
from gpunn.engines.backend import check_device
from gpunn.estimators.estimator import Estimator, Result
from gpunn.estimators.model import asks_to_stop
from gpunn.program import steps
from gpunn.program.parameters import Array
from gpunn.program.steps import Step
from gpunn.storage.writing import PathLike
from gpunn.tabular import holdout, recipe
from gpunn.tabular.fitting import TableFit
from gpunn.tabular.learning import Options, TableRows
from gpunn.tabular.model import TableModel
from gpunn.tabular.monitor import check_monitor
from gpunn.training import randomness
from gpunn.training.ensemble import Ensemble
from gpunn.training.hyperparameters import settle_here
from gpunn.training.members import unchanged_on_failure


class BaseTabular(Estimator):
    n_estimators: int | None
    effort: str
    time: Any
    monitor: Any
    max_time: float | None
    categorical_features: Any
    on_drift: str
    monotonic_cst: Any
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

    def _head_for(self, y: Array) -> Head:
        """From the targets of the rows that count."""
        raise NotImplementedError

    def _table_rows(self, head: Head, X: Any, rows: Array, y: Array, weights: Array, name: str) -> TableRows:
        raise NotImplementedError

    def _weigh_classes(self, head: Head, data: TableRows, training: TableRows) -> TableRows:
        return data

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        groups: Any = None,
        callback: Callable[[Self], object] | None = None,
    ) -> Self:
        """Train on a table. If that fails, the estimator stays as it was.

        X : a pandas, Polars or Arrow table, a dict of columns, a list of dicts, or a 2-D array
        y : one value a row, or several columns
        sample_weight : one number a row, or None
            A row of weight 0 is dropped.
        X_val, y_val, sample_weight_val : like X, y and sample_weight, or None
            Rows to validate on, in the place of rows held out of X.
        groups : one value a row, or None
            Rows of one group, such as a patient's, are held out together.
        callback : function or None
            `callback(estimator)` runs after each epoch, and ends the training by returning True.
        """
        with unchanged_on_failure(self):
            self._retrace_functions()
            options = self._options()
            if callback is not None and not callable(callback):
                raise ValueError(f"callback={callback!r} cannot be called. Give a function of the model.")
            reading.check_validation_arguments(X_val, y_val, sample_weight_val)
            rows = Table(X).rows
            kept, y, weights = self._read(y, sample_weight, rows, "")
            head = self._head_for(y)
            data = self._table_rows(head, X, kept, y, weights, "y")
            given = None
            if X_val is not None:
                given = self._read_validation(head, X_val, y_val, sample_weight_val, y)
                given = self._weigh_classes(head, given, data)
            groups = None if groups is None else holdout.read_groups(groups, rows)[kept]
            data = self._weigh_classes(head, data, data)
            self._learn(TableFit(head, data, given, groups, options), callback)
        return self

    def _options(self) -> Options:
        effort = checks.one_of("effort", self.effort, recipe.EFFORTS)
        members = recipe.EFFORTS[effort] if self.n_estimators is None else self.n_estimators
        members = checks.whole_number("n_estimators", members, most=checks.MOST_MEMBERS)
        seconds = math.inf if self.max_time is None else self.max_time
        seconds = checks.number("max_time", seconds, closed="right")
        deadline = time.perf_counter() + seconds
        check_monitor(self.monitor)
        if not isinstance(self.time, Hashable):
            raise ValueError(f"time={self.time!r:.100} is not one column. Give its name, 'auto' or None.")
        check_device(self.device)
        generator = randomness.generator_for(self.random_state)
        on_drift = checks.one_of("on_drift", self.on_drift, ON_DRIFT)
        return Options(
            type(self).__name__,
            effort,
            members,
            self.monitor,
            self.time,
            seconds,
            deadline,
            self.device,
            generator,
            on_drift,
            self.monotonic_cst,
            categorical_features=self.categorical_features,
        )

    def _read(self, y: Any, sample_weight: Any, rows: int, suffix: str) -> tuple[Array, Array, Array]:
        """The rows that count, their targets, and their weights, which average 1."""
        y, name = self._read_y(y, rows, f"y{suffix}"), f"sample_weight{suffix}"
        counts = ~np.isnan(y).all(axis=1) if y.ndim == 2 else np.ones(rows, bool)
        weights = reading.read_weights(sample_weight, rows, np.dtype(np.float64), name)
        if weights is not None:
            reading.check_some_weight(name, weights[counts].sum())
            counts &= weights > 0
            weights = weights[counts] / weights[counts].mean()
        return np.flatnonzero(counts), y[counts], weights

    def _read_validation(self, head: Head, X_val: Any, y_val: Any, weights: Any, y: Array) -> TableRows:
        kept, y_val, weights = self._read(y_val, weights, Table(X_val).rows, "_val")
        if y_val.shape[1:] != y.shape[1:]:
            raise ValueError(
                f"y_val has shape {y_val.shape}, but y has {y.shape}. Give both the same columns."
            )
        return self._table_rows(head, X_val, kept, y_val, weights, "y_val")

    def _learn(self, fit: TableFit, callback: Callable[[Self], object] | None) -> None:
        learner = fit.learner

        def show() -> bool:
            if model := learner.so_far():
                self._hold(model, learner.training.progress)
            return model is not None

        call_back = None if callback is None else lambda: show() and asks_to_stop(callback(self))
        self._hold(fit.run(call_back, keep=show))

    def _hold(self, model: TableModel, progress: float = 1.0) -> None:
        names, validation = model.encoder.names, model.validation
        has_names = names and all(isinstance(name, str) for name in names)
        fitted = {
            "_model": model,
            "n_features_in_": model.encoder.width,
            "feature_names_in_": np.array(names, object) if has_names else None,
            "classes_": getattr(model.ensemble.head, "classes", None),
            "n_iter_": model.epochs,
            "engine_": model.engine,
            "progress_": float(progress),
            "validation_score_": validation and validation.score,
            "constant_score_": validation and validation.constant_score,
            "validation_metric_": validation and validation.metric,
            "feature_importances_": model.importances,
        }
        others = {name: value for name, value in vars(self).items() if name not in fitted}
        # In one step, since another thread may be predicting.
        self.__dict__ = others | {name: value for name, value in fitted.items() if value is not None}

    def _fitted(self) -> TableModel:
        self._check_fitted()
        return self._model

    def _ensemble(self) -> Ensemble:
        return self._fitted().ensemble

    def _map(self, X: Any, result: Result, step: Step = steps.prediction) -> Array:
        model = self._fitted()
        return self._on_inputs(model, X, lambda inputs: model.run(result, inputs, self.device))

    def _on_inputs(self, model: TableModel, X: Any, function: Callable[[Array], Array]) -> Array:
        return model.map(X, type(self).__name__, self.on_drift, function)

    @property
    def _encoder(self) -> Encoder:
        return self._fitted().encoder

    def summary(self) -> str:
        """How each column was read, and the score on held-out rows beside that of the best constant."""
        return self._fitted().summary()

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
        return super()._parameters() | ({"monitor": None} if callable(self.monitor) else {})

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """No fit goes on from these weights, so the optimizer is never stored."""
        return self._encode_own() | self._model.encode()

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        estimator = cls._decode_own(encoded)
        estimator._hold(TableModel.decode(encoded, vars(estimator).get("classes_")))
        settle_here(estimator)
        return estimator

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        return state | {"_model": state["_model"].encode()} if "_model" in state else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if encoded := vars(self).get("_model"):
            self._hold(TableModel.decode(encoded, state.get("classes_")), state.get("progress_", 1.0))
            settle_here(self)
