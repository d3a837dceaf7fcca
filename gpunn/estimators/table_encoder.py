"""`TableEncoder`: a raw table as numbers, for any scikit-learn estimator."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpunn import checks
from gpunn.columns.cells import Cells, Typed, is_categorical, read_cells
from gpunn.columns.columns import Columns, read_columns
from gpunn.columns.encoding import ON_DRIFT
from gpunn.columns.errors import AmbiguousColumnError
from gpunn.columns.fitting import fit_encoder
from gpunn.columns.guessing import guess
from gpunn.columns.readers import category_of
from gpunn.columns.table import Table
from gpunn.columns.target_encoding import Targets
from gpunn.columns.text_targets import columns_of, quantities_of
from gpunn.data.arrays import to_host
from gpunn.program.parameters import Array
from gpunn.tabular import holdout
from gpunn.training import randomness

_FOLDS, _MOST_OUTPUTS, _MOST_BINS = 5, 32, 1000
_TARGET_TYPES = ("auto", "classes", "quantities")
_FEW_CLASSES = 20


class TableEncoder(TransformerMixin, BaseEstimator):
    """Turns a raw table, with missing values, categories, dates and text, into float32 of a scale near 1.

    target_type : "auto", "classes" or "quantities"
        What y holds, if it is given. "auto" takes text, and up to 20 different whole numbers, for classes.
    bins : int
        Also give each number a piecewise-linear encoding in about this many bins, with which a linear model
        can follow a curve.
    categorical_features : a list of columns, by name or position, or None
        Columns to read as categories although they look like numbers or dates, such as postcodes.
    on_drift : "error" or "warn"
        What `transform` does when a column has changed as a whole since `fit`, as to another unit.
    random_state : int, a NumPy generator or None
        For the folds, and the samples of a long table.

    Given y, some outputs are target encodings. `fit_transform` takes each row's from other rows, so use it
    for the training rows: `fit(X, y).transform(X)` would show each row its own target. See docs/columns.md.
    """

    on_drift, categorical_features = "error", None  # for a pickle that is older than these parameters

    def __init__(
        self,
        *,
        target_type: str = "auto",
        bins: int = 0,
        categorical_features: Any = None,
        on_drift: str = "error",
        random_state: Any = 0,
    ) -> None:
        self.target_type = target_type
        self.bins = bins
        self.categorical_features = categorical_features
        self.on_drift = on_drift
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags

    def fit(self, X: Any, y: Any = None, *, groups: Any = None) -> Self:
        """Learn how to read the columns of a frame, an array or dicts."""
        self._fit(X, y, groups)
        return self

    def fit_transform(self, X: Any, y: Any = None, *, groups: Any = None) -> Array:
        """`fit`, and the rows' outputs. With `groups`, a row's target encoding comes from other groups."""
        return self._fit(X, y, groups)

    def transform(self, X: Any) -> Array:
        """The outputs of new rows: (rows, outputs) in float32."""
        check_is_fitted(self)
        return self._encoder.transform(X, type(self).__name__, self.on_drift)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """A different name for each output, which starts with that of its column."""
        check_is_fitted(self)
        names = None if input_features is None else [str(name) for name in input_features]
        if names is not None and len(names) != self.n_features_in_:
            raise ValueError(
                "input_features should have length equal to the number of features, "
                f"{self.n_features_in_}, not {len(names)}."
            )
        if names is not None and names != list(getattr(self, "feature_names_in_", names)):
            raise ValueError("input_features is not equal to feature_names_in_. Leave it out.")
        return np.array(self._encoder.input_names(names), object)

    def summary(self) -> str:
        """A line for each column, on how it was read."""
        check_is_fitted(self)
        return self._encoder.summary()

    def _fit(self, X: Any, y: Any, groups: Any) -> Array:
        if self.target_type not in _TARGET_TYPES:
            raise ValueError(f"target_type={self.target_type!r} is unknown. Give one of {_TARGET_TYPES}.")
        if not isinstance(self.bins, int | np.integer) or not 0 <= self.bins <= _MOST_BINS:
            raise ValueError(f"bins={self.bins!r} must be a whole number from 0 to {_MOST_BINS}.")
        checks.one_of("on_drift", self.on_drift, ON_DRIFT)
        table, generator = Table(X), randomness.generator_for(self.random_state)
        columns, targets = (
            read_columns(table, categorical_features=self.categorical_features),
            Targets.none(table.rows),
        )
        if y is not None:
            values = _target_columns(to_host(y), table.rows, self.target_type)
            targets = Targets(values, targets.weights, _folds(columns, values, groups, generator))
        seed = int(generator.randint(2**31 - 1))
        self._encoder, outputs = fit_encoder(columns, targets, int(self.bins), seed)
        self.n_features_in_ = table.width
        self.__dict__.pop("feature_names_in_", None)
        if table.names and all(isinstance(name, str) for name in table.names):
            self.feature_names_in_ = np.array(table.names, object)
        return outputs


def _one_a_row(column: Any, rows: int, name: str) -> Cells:
    try:
        cells = read_cells(column)
    except (TypeError, IndexError) as error:
        raise ValueError(f"{name} cannot be read: {error}. Give one value a row.") from error
    if (length := len(cells.array if isinstance(cells, Typed) else cells.codes)) != rows:
        raise ValueError(f"{name} has {length} values, but X has {rows} rows. Give one value a row.")
    return cells


def _folds(columns: Columns, targets: Array, groups: Any, generator: np.random.RandomState) -> Array:
    """The copies of a row share a fold, or the row would see its own target in theirs."""
    if groups is not None:
        groups = _one_a_row(to_host(groups), columns.rows, "groups").coded().codes
    copies = holdout.copies(columns, targets) if targets.size else columns.row_ids()
    return holdout.assign_folds(copies, groups, None, generator) % _FOLDS


def _target_columns(y: Any, rows: int, target_type: str) -> Array:
    """Standardised quantities and class indicators, with NaN for a missing value."""
    blocks = []
    for column in list(columns_of(y).values())[:_MOST_OUTPUTS]:
        kind = "classes" if target_type == "auto" and is_categorical(column) else target_type
        blocks.append(_quantity_or_classes(_one_a_row(column, rows, "y"), kind))
    values = np.column_stack(blocks)[:, :_MOST_OUTPUTS]
    values = values[:, np.isfinite(values).any(axis=0)]
    values[np.isinf(values)] = np.nan
    deviation = np.nanstd(values, axis=0)
    return (values - np.nanmean(values, axis=0)) / np.where(deviation > 0, deviation, 1)


def _quantity_or_classes(cells: Cells, target_type: str) -> Array:
    if target_type == "quantities":
        return quantities_of(cells, "y")
    if target_type == "auto" and (found := guess(cells)).reader is not None:
        distinct = np.unique(found.numbers[~np.isnan(found.numbers)])
        if len(distinct) > _FEW_CLASSES or (distinct != np.floor(distinct)).any():
            if found.ambiguity and not found.ambiguity.only_scale:
                raise AmbiguousColumnError("y", found.ambiguity.kind, found.ambiguity.cell, "y")
            return found.numbers
    coded = cells.coded()
    labels = np.array([category_of(value) or "" for value in coded.values], object)
    classes, codes = np.unique(labels, return_inverse=True)
    codes = codes[coded.codes]
    commonest = [code for code in np.argsort(-np.bincount(codes), kind="stable") if classes[code]]
    chosen = sorted(commonest)[1:] if len(commonest) == 2 else sorted(commonest[:_MOST_OUTPUTS])
    return np.where(classes[codes, None] == "", np.nan, codes[:, None] == np.array(chosen, np.intp))
