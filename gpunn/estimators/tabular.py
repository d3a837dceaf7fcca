"""`TabularClassifier` and `TabularRegressor`: a raw table in, and nothing to tune."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import is_sparse, on_host, to_host
from gpunn.data.rows import Rows
from gpunn.data.targets import check_target_range
from gpunn.engines.ops import Dataset
from gpunn.estimators import labels
from gpunn.estimators.inputs import read_y
from gpunn.estimators.predicting import Classifying, Regressing
from gpunn.estimators.tabular_base import BaseTabular
from gpunn.formulas.losses import Loss, loss_parameter
from gpunn.layers.architecture import Array
from gpunn.tables import holdout, outcome
from gpunn.tables.learning import Data
from gpunn.tables.model import TableModel
from gpunn.tables.outcome import Outcome
from gpunn.tables.table import Table
from gpunn.tables.text_targets import read_quantities

_LOSSES = ("squared_error", "absolute_error", "huber", "poisson", "quantile")


class TabularClassifier(Classifying, BaseTabular):
    """Classes from a raw table, with blanks, text and dates, by a mixture of MLPs that needs no tuning.

    n_estimators : int or None
        The networks to train. None leaves that to `effort`.
    effort : "fast", "balanced" or "best"
        How many networks, how large, and for how long. "best" is meant for a GPU.
    class_weight : dict, "balanced" or None
        Each class's weight in the loss. "balanced" gives all classes the same total.
    monitor : a scikit-learn scorer's name, a function, or None
        What picks each network's epoch and weight on held-out rows; None is the loss. A function is a scorer
        of (estimator, X, y), or a metric of (y, probabilities), which gets labels if it refuses those.
    max_time : float or None
        Seconds for the whole fit. The schedule is shortened to end within them.
    random_state : int, a NumPy generator or None
    device : "auto", "cpu", "cuda" or "cuda:N"

    After `fit`, `validation_score_` and `constant_score_` are the `validation_metric_` on held-out rows, of
    the model and of a constant, and `feature_importances_` is each column's part in the predictions.
    docs/tables.md has examples.
    """

    _kind = "TabularClassifier"

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        effort: str = "balanced",
        class_weight: Mapping[Any, float] | str | None = None,
        monitor: Any = None,
        max_time: float | None = None,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.effort = effort
        self.class_weight = class_weight
        self.monitor = monitor
        self.max_time = max_time
        self.random_state = random_state
        self.device = device

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        y = read_y(self, y if isinstance(y, list | tuple) else to_host(y), rows, name, numeric=False)
        if y.ndim == 2:
            return labels.check_indicators(y, name)
        labels.distinct(y, name)
        return y

    def _outcome(self, y: Array, weights: Array, rows: Array) -> Outcome:
        if y.ndim == 2:
            return Outcome("binary_cross_entropy", y.shape[1], classes=np.arange(y.shape[1]))
        classes = labels.distinct(y)
        labels.warn_of_many_classes(len(classes), len(y))
        if len(classes) > 2:
            return Outcome("cross_entropy", len(classes), classes=classes)
        return Outcome("binary_cross_entropy", 1, classes=classes)

    def _targets(self, outcome: Outcome, y: Array, name: str) -> tuple[Array, Array]:
        if y.ndim == 2:
            return y, y
        targets = labels.encode(y, outcome.classes, name)
        return outcome.class_numbers(targets), targets

    def _weigh_classes(self, outcome: Outcome, data: Data, training: Data) -> Data:
        if self.class_weight is None:
            return data
        if not isinstance(self.class_weight, Mapping) and str(self.class_weight) != "balanced":
            raise ValueError(
                f"class_weight={self.class_weight!r} is unknown. Use a dict, 'balanced' or None."
            )
        rows = Rows(Dataset(training.targets, training.targets), training.weights)
        weights = labels.class_weights(self.class_weight, outcome.classes, rows)[data.y]
        weights = weights if data.weights is None else weights * data.weights
        reading.check_some_weight("class_weight", weights.sum())
        return data._replace(weights=weights / weights.mean())

    def predict(self, X: Any) -> Array:
        """Each row's class; for multilabel targets, a 0 or 1 for each label."""
        model = self._fitted()
        is_multilabel = labels.is_multilabel(model.mixture.architecture)

        def decide(inputs: Array) -> Array:
            outputs = model.mixture.outputs(inputs, self.device)
            return labels.decide(outputs.T, 0.5, model.classes, is_multilabel)

        return model.map(X, type(self).__name__, decide)

    def predict_proba(self, X: Any) -> Array:
        """The probability of each of `classes_`, (rows, classes)."""
        model = self._fitted()
        return model.map(X, type(self).__name__, lambda x: model.mixture.outputs(x, self.device, True))

    def predict_log_proba(self, X: Any) -> Array:
        """The logarithm of `predict_proba`, taken from the logits, so always finite."""
        model = self._fitted()
        return model.map(X, type(self).__name__, lambda x: model.mixture.log_probabilities(x, self.device))

    @property
    def baseline_(self) -> Array:
        """Each class's probability for the mean of the training rows, from which `explain` measures."""
        model = self._fitted()
        return model.mixture.outputs(model.mean_inputs[None], self.device, True)[0]

    def explain(self, X: Any, target: Any = None) -> Array:
        """Each column's share of a class's probability, (rows, columns of `fit`).

        A row's shares add up to that probability less the class's `baseline_`.

        X : a table, as for `predict`
        target : one of `classes_`, or None for each row's most likely class
        """
        model = self._fitted()
        classes = model.classes.tolist()
        if target is not None and (np.ndim(target) or not (model.classes == target).any()):
            raise ValueError(f"target={target!r} is not a class. Use None or one of {classes[:20]}.")

        def shares(inputs: Array) -> Array:
            if target is None:
                chosen = model.mixture.outputs(inputs, self.device, True).argmax(axis=1)
            else:
                chosen = np.full(len(inputs), (model.classes == target).argmax())
            if model.mixture.architecture.sizes[-1] > 1:
                return model.shares(inputs, chosen, self.device)
            # Of two classes, the one output is the second's probability, and what that gains the first loses.
            return model.shares(inputs, np.zeros_like(chosen), self.device) * (2 * chosen[:, None] - 1)

        return model.map(X, type(self).__name__, shares)


class TabularRegressor(Regressing, BaseTabular):
    """Quantities from a raw table, with blanks, text and dates, by a mixture of MLPs that needs no tuning.

    n_estimators : int or None
        The networks to train. None leaves that to `effort`.
    effort : "fast", "balanced" or "best"
        How many networks, how large, and for how long. "best" is meant for a GPU.
    loss : "squared_error", "absolute_error", "huber", "poisson", "quantile" or a gpunn.Loss
        A `Loss` gets the targets in their own units, and the model predicts its u.
    quantile : float
        The quantile that loss="quantile" estimates.
    huber_delta : float
        The error past which loss="huber" is linear, in standard deviations of the target.
    monitor : a scikit-learn scorer's name, a function, or None
        What picks each network's epoch and weight on held-out rows; None is the loss. A function is a scorer
        of (estimator, X, y), or a metric of (y, predictions).
    max_time : float or None
        Seconds for the whole fit. The schedule is shortened to end within them.
    random_state : int, a NumPy generator or None
    device : "auto", "cpu", "cuda" or "cuda:N"

    y may be text such as "$5", and where it has several columns they may have blanks. After `fit`,
    `validation_score_` and `constant_score_` are the `validation_metric_` on held-out rows, of the model and
    of a constant, and `feature_importances_` is each column's part in the predictions.
    docs/tables.md has examples.
    """

    _kind = "TabularRegressor"
    _ignores_missing = True

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        effort: str = "balanced",
        loss: str | Loss = "squared_error",
        quantile: float = 0.5,
        huber_delta: float = 1.0,
        monitor: Any = None,
        max_time: float | None = None,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.effort = effort
        self.loss = loss
        self.quantile = quantile
        self.huber_delta = huber_delta
        self.monitor = monitor
        self.max_time = max_time
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss == "poisson"
        return tags

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        """(rows, targets), with NaN for a blank among several."""
        if _may_hold_text(y):
            y = read_quantities(y, name)
        one_column = getattr(y, "shape", ())[1:] == (1,) and not is_sparse(y)
        y = read_y(self, np.asarray(to_host(y))[:, 0] if one_column else y, rows, name, numeric=True)
        y = to_host(y).astype(np.float64)
        blanks = np.isnan(y) & (y.ndim == 2)
        reading.check_finite(name, np.where(blanks, 0, y), np.dtype(np.float64))
        if blanks.all():
            raise ValueError(f"{name} is blank in every row. Give the targets.")
        return y.reshape(rows, -1)

    def _outcome(self, y: Array, weights: Array, rows: Array) -> Outcome:
        loss = self.loss if isinstance(self.loss, Loss) else checks.one_of("loss", self.loss, _LOSSES)
        quantile = checks.number("quantile", self.quantile, 0, 1, closed="neither")
        parameter: Any = loss_parameter(loss, quantile, self.huber_delta)
        if len(blank := np.flatnonzero(np.isnan(y).all(axis=0))):
            raise ValueError(f"Column {blank[0]} of y is blank in every row that counts. Leave it out.")
        if loss in ("squared_error", "poisson"):
            outcome.warn_of_wild_targets(y, rows)
        return outcome.of_quantities(loss, parameter, y, weights)

    def _targets(self, outcome: Outcome, y: Array, name: str) -> tuple[Array, Array]:
        if self.loss == "poisson":
            check_target_range(name, np.nan_to_num(y), "poisson")
        return y, outcome.scaled(y)

    def predict(self, X: Any) -> Array:
        """The targets: (rows,) for one, else (rows, targets)."""
        model = self._fitted()
        return model.map(X, type(self).__name__, lambda inputs: self._predict(model, inputs))

    def _predict(self, model: TableModel, inputs: Array) -> Array:
        return _squeezed(model.mixture.outputs(inputs, self.device) * model.scale + model.shift)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> Array:
        """Bounds that hold the target in that share of new rows: (rows, 2), or (rows, targets, 2).

        X : a table, as for `predict`
        coverage : float, between 0 and 1
        """
        model = self._fitted()
        intervals = model.intervals
        if not intervals:
            raise ValueError(
                "This model has no held-out errors to make intervals from. They come from a finished fit on "
                f"at least {holdout.FEWEST_ROWS} rows, or with X_val and y_val: fit it again so."
            )
        quantiles = intervals.quantiles(checks.number("coverage", coverage, 0, 1, closed="neither"))

        def bounds(inputs: Array) -> Array:
            outputs = model.mixture.outputs(inputs, self.device)
            centres = (outputs * model.scale + model.shift)[:, :, None]
            ends = centres + intervals.offsets(inputs, outputs, quantiles, self.device)
            return _squeezed(ends.clip(0) if model.mixture.architecture.loss == "poisson" else ends)

        return model.map(X, type(self).__name__, bounds)

    @property
    def baseline_(self) -> Array:
        """The prediction for the mean of the training rows, from which `explain` measures."""
        model = self._fitted()
        return self._predict(model, model.mean_inputs[None])[0]

    def explain(self, X: Any, target: int | None = None) -> Array:
        """Each column's share of the prediction, (rows, columns of `fit`), in the target's units.

        A row's shares add up to its prediction less `baseline_`.

        X : a table, as for `predict`
        target : which column of y, from 0, where it has several
        """
        model = self._fitted()
        last = model.mixture.architecture.sizes[-1] - 1
        number = checks.whole_number("target", 0 if target is None and not last else target, 0, last)
        return model.map(
            X, type(self).__name__, lambda x: model.shares(x, np.full(len(x), number), self.device)
        )

    def _loss_parameter(self) -> Any:
        return self._fitted().mixture.architecture.loss_parameter

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² on X and y, averaged over the targets, each on the rows that have it."""
        y = self._read_y(y, Table(X).rows, "y")
        return super().score(X, y[:, 0] if y.shape[1] == 1 else y, sample_weight)


def _may_hold_text(y: Any) -> bool:
    """Or blanks that are not NaN, such as None and pandas.NA."""
    if y is None or is_sparse(y) or not on_host(y):
        return False
    values = np.asarray(y)
    return values.ndim > 0 and values.dtype.kind in "OUST"


def _squeezed(y: Array) -> Array:
    """Without the targets' axis, if there is one target."""
    return y[:, 0] if y.shape[1] == 1 else y
