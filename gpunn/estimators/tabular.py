"""`TabularClassifier` and `TabularRegressor`: a raw table in, and nothing to tune."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.columns.text_targets import read_quantities
from gpunn.data import labels, reading
from gpunn.data.arrays import is_sparse, on_host, to_host
from gpunn.data.heads import Head, Quantities
from gpunn.data.labels import Classes
from gpunn.data.rows import Dataset, Rows
from gpunn.estimators.inputs import one_column_flat, read_targets, read_y
from gpunn.estimators.predicting import Classifying, Regressing
from gpunn.estimators.tabular_base import BaseTabular
from gpunn.program.formulas.losses import loss_parameter
from gpunn.program.formulas.own_losses import Loss, RowLoss
from gpunn.program.parameters import Array
from gpunn.tabular import holdout
from gpunn.tabular.learning import TableRows
from gpunn.training.ensemble import Ensemble

_LOSSES = ("squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie", "quantile")


class TabularClassifier(Classifying, BaseTabular):
    """An ensemble of MLPs that classifies a raw table with missing values, text and dates, without tuning.

    n_estimators : int or None
        The most networks to train. None leaves that to `effort`.
    effort : "fast", "balanced" or "best"
        How many networks, how large, and for how long. "best" is meant for a GPU.
    time : "auto", a column or None
        The column that orders the rows in time; "auto" takes a date by which they are sorted. A backtest on
        the latest rows then gives the score, and the model trains on all of them.
    class_weight : dict, "balanced" or None
        Each class's weight in the loss. "balanced" gives all classes the same total.
    monitor : a scikit-learn scorer's name, a function, or None
        What picks each network's epoch and weight on held-out rows; None is the loss. A function is a scorer
        of (estimator, X, y), or a metric of (y, probabilities), which gets labels if it refuses those.
    max_time : float or None
        Seconds for the whole fit. The schedule is shortened to end within them.
    categorical_features : a list of columns, by name or position, or None
        Columns to read as categories although they look like numbers or dates, such as postcodes.
    on_drift : "error" or "warn"
        What a prediction does when a column has changed as a whole since `fit`, as to another unit.
    monotonic_cst : dict from columns to 1 or -1, or None
        The prediction never falls (1), or never rises (-1), as such a column rises.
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
        time: Any = "auto",
        class_weight: Mapping[Any, float] | str | None = None,
        monitor: Any = None,
        max_time: float | None = None,
        categorical_features: Any = None,
        on_drift: str = "error",
        monotonic_cst: Mapping[Any, int] | None = None,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.effort = effort
        self.time = time
        self.class_weight = class_weight
        self.monitor = monitor
        self.max_time = max_time
        self.categorical_features = categorical_features
        self.on_drift = on_drift
        self.monotonic_cst = monotonic_cst
        self.random_state = random_state
        self.device = device

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        y = y if isinstance(y, list | tuple) else to_host(y)
        y, _ = read_targets(self, y, rows, name, True, False, np.dtype(np.float64))
        if y.ndim == 1:
            labels.distinct(y, name)  # refuses what is no label, even in a row of weight 0
        return y

    def _head_for(self, y: Array) -> Head:
        if y.ndim == 2:
            return Classes.for_labels(np.arange(y.shape[1]), is_multilabel=True)
        classes = labels.distinct(y)
        labels.warn_of_many_classes(len(classes), len(y))
        return Classes.for_labels(classes, is_multilabel=False)

    def _table_rows(self, head: Any, X: Any, rows: Array, y: Array, weights: Array, name: str) -> TableRows:
        return TableRows(
            X, rows, y if y.ndim == 2 else labels.encode(y, head.classes, name), weights, weights
        )

    def _weigh_classes(self, head: Any, data: TableRows, training: TableRows) -> TableRows:
        if self.class_weight is None:
            return data
        rows = Rows(Dataset(training.targets, training.targets), training.weights)
        weights = labels.class_weights(self.class_weight, head.classes, rows)[head.numbers(data.targets)]
        weights = weights if data.weights is None else weights * data.weights
        reading.check_some_weight("class_weight", weights.sum())
        return data._replace(weights=weights / weights.mean())

    @property
    def baseline_(self) -> Array:
        """Each class's probability for the mean of the training rows, from which `explain` measures."""
        model = self._fitted()
        return model.run(Ensemble.probabilities, model.mean_inputs[None], self.device)[0]

    def explain(self, X: Any, target: Any = None) -> Array:
        """Each column's share of a class's probability, (rows, columns of `fit`).

        A row's shares add up to that probability less the class's `baseline_`.

        X : a table, as for `predict`
        target : one of `classes_`, or None for each row's most likely class
        """
        model = self._fitted()
        classes = model.ensemble.head.classes  # type: ignore[attr-defined]
        if target is not None and (np.ndim(target) or not (classes == target).any()):
            raise ValueError(f"target={target!r} is not a class. Use None or one of {classes[:20].tolist()}.")

        def shares(inputs: Array) -> Array:
            if target is None:
                chosen = model.run(Ensemble.probabilities, inputs, self.device).argmax(axis=1)
            else:
                chosen = np.full(len(inputs), (classes == target).argmax())
            if model.ensemble.head.outputs > 1:
                return model.shares(inputs, chosen, self.device)
            # Of two classes, the one output is the second's probability, and what that gains the first loses.
            return model.shares(inputs, np.zeros_like(chosen), self.device) * (2 * chosen[:, None] - 1)

        return self._on_inputs(model, X, shares)


class TabularRegressor(Regressing, BaseTabular):
    """An ensemble of MLPs for regression on a raw table with missing values, text and dates, without tuning.

    n_estimators : int or None
        The most networks to train. None leaves that to `effort`.
    effort : "fast", "balanced" or "best"
        How many networks, how large, and for how long. "best" is meant for a GPU.
    time : "auto", a column or None
        The column that orders the rows in time; "auto" takes a date by which they are sorted. A backtest on
        the latest rows then gives the score, and the model trains on all of them.
    loss : "squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie", "quantile" or a Loss
        A `Loss` gets the targets in their own units, and the model predicts its `prediction`, or else its u.
    quantile : float
        The quantile that loss="quantile" estimates.
    huber_delta : float
        The error past which loss="huber" is linear, in standard deviations of the target.
    tweedie_power : float, between 1 and 2
        loss="tweedie" takes the variance to grow as this power of the mean.
    monitor : a scikit-learn scorer's name, a function, or None
        What picks each network's epoch and weight on held-out rows; None is the loss. A function is a scorer
        of (estimator, X, y), or a metric of (y, predictions).
    max_time : float or None
        Seconds for the whole fit. The schedule is shortened to end within them.
    categorical_features : a list of columns, by name or position, or None
        Columns to read as categories although they look like numbers or dates, such as postcodes.
    on_drift : "error" or "warn"
        What a prediction does when a column has changed as a whole since `fit`, as to another unit.
    monotonic_cst : dict from columns to 1 or -1, or None
        The prediction never falls (1), or never rises (-1), as such a column rises.
    random_state : int, a NumPy generator or None
    device : "auto", "cpu", "cuda" or "cuda:N"

    y may be text such as "$5", and where it has several columns some may be missing. After `fit`,
    `validation_score_` and `constant_score_` are the `validation_metric_` on held-out rows, of the model and
    of a constant, and `feature_importances_` is each column's part in the predictions.
    docs/tables.md has examples.
    """

    _kind = "TabularRegressor"

    def __init__(
        self,
        n_estimators: int | None = None,
        *,
        effort: str = "balanced",
        time: Any = "auto",
        loss: str | Loss = "squared_error",
        quantile: float = 0.5,
        huber_delta: float = 1.0,
        tweedie_power: float = 1.5,
        monitor: Any = None,
        max_time: float | None = None,
        categorical_features: Any = None,
        on_drift: str = "error",
        monotonic_cst: Mapping[Any, int] | None = None,
        random_state: Any = None,
        device: str = "auto",
    ) -> None:
        self.n_estimators = n_estimators
        self.effort = effort
        self.time = time
        self.loss = loss
        self.quantile = quantile
        self.huber_delta = huber_delta
        self.tweedie_power = tweedie_power
        self.monitor = monitor
        self.max_time = max_time
        self.categorical_features = categorical_features
        self.on_drift = on_drift
        self.monotonic_cst = monotonic_cst
        self.random_state = random_state
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        """(rows, targets), with NaN where one of several targets is missing."""
        if _may_hold_text(y):
            y = read_quantities(y, name)
        y = read_y(self, one_column_flat(y), rows, name, numeric=True)
        y = to_host(y).astype(np.float64)
        missing = np.isnan(y) & (y.ndim == 2)
        reading.check_finite(name, np.where(missing, 0, y), np.dtype(np.float64))
        if missing.all():
            raise ValueError(f"{name} is missing in every row. Give the targets.")
        return y.reshape(rows, -1)

    def _head_for(self, y: Array) -> Head:
        loss = self.loss if isinstance(self.loss, Loss) else checks.one_of("loss", self.loss, _LOSSES)
        if isinstance(loss, RowLoss):
            raise ValueError(f"loss={loss!r} is not for a table model. Use a gpunn.Loss, or MLPRegressor.")
        quantile = checks.number("quantile", self.quantile, 0, 1, closed="neither")
        if len(absent := np.flatnonzero(np.isnan(y).all(axis=0))):
            raise ValueError(f"Column {absent[0]} of y is missing from every row that counts. Leave it out.")
        parameter = loss_parameter(loss, quantile, self.huber_delta, self.tweedie_power)
        return Quantities.named(loss, parameter, y.shape[1])

    def _table_rows(self, head: Head, X: Any, rows: Array, y: Array, weights: Array, name: str) -> TableRows:
        head.check_range(name, y)
        return TableRows(X, rows, y, weights, weights)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² for the squared error, Huber's loss or your own; else D², the share of the loss explained."""
        guess, head = to_host(self.predict(X)), self._ensemble().head
        assert isinstance(head, Quantities)
        weights = reading.read_weights(sample_weight, len(guess), np.dtype(np.float64))
        return head.suited_score(self._read_y(y, len(guess), "y"), guess, weights)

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
            outputs = model.outputs(inputs, self.device)
            ends = outputs[:, :, None] + intervals.offsets(
                inputs, outputs, quantiles, model.trend, self.device
            )
            ends = np.maximum(ends, model.balance.floor[:, None]) if model.balance else ends
            return _squeezed(ends if model.ensemble.head.can_centre else ends.clip(0))

        return self._on_inputs(model, X, bounds)

    @property
    def baseline_(self) -> Array:
        """The prediction for the mean of the training rows, from which `explain` measures."""
        model = self._fitted()
        return model.run(Ensemble.predictions, model.mean_inputs[None], self.device)[0]

    def explain(self, X: Any, target: int | None = None) -> Array:
        """Each column's share of the prediction, (rows, columns of `fit`), in the target's units.

        A row's shares add up to its prediction less `baseline_`.

        X : a table, as for `predict`
        target : which column of y, from 0, where it has several
        """
        model = self._fitted()
        last = model.ensemble.head.outputs - 1
        number = checks.whole_number("target", 0 if target is None and not last else target, 0, last)
        return self._on_inputs(model, X, lambda x: model.shares(x, np.full(len(x), number), self.device))


def _may_hold_text(y: Any) -> bool:
    """Or missing values that are not NaN, such as None and pandas.NA."""
    if y is None or is_sparse(y) or not on_host(y):
        return False
    values = np.asarray(y)
    return values.ndim > 0 and values.dtype.kind in "OUST"


def _squeezed(y: Array) -> Array:
    """Without the targets' axis, if there is one target."""
    return y[:, 0] if y.shape[1] == 1 else y
