"""`TableEncoder`: a raw table as numbers, for any scikit-learn estimator."""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from gpunn.data.arrays import to_host
from gpunn.layers.architecture import Array
from gpunn.tables.cells import Cells, Typed, is_categorical, read_cells
from gpunn.tables.columns import read_columns
from gpunn.tables.fitting import Targets, fit_encoder
from gpunn.tables.guessing import guess
from gpunn.tables.readers import label_of
from gpunn.tables.table import Table
from gpunn.tables.text_targets import columns_of, quantities_of
from gpunn.training import randomness

_FOLDS, _MOST_OUTPUTS, _MOST_BINS = 5, 32, 1000
_TARGET_TYPES = ("auto", "classes", "quantities")
_FEW_CLASSES = 20


class TableEncoder(TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """A raw table, with blanks, labels, dates and free text, as finite float32 columns of a scale near 1.

    target_type : "auto", "classes" or "quantities"
        What y holds, if it is given. "auto" takes labels, and up to 20 different whole numbers, for classes.
    bins : int
        Also split each number into up to so many ramps, with which a linear model can follow a curve.
    random_state : int, a NumPy generator or None
        For the folds, and the samples of a long table.

    Given y, some outputs are mean targets. `fit_transform` takes a row's from other rows, so use it for the
    training rows: `fit(X, y).transform(X)` would show each row its own target. docs/columns.md has more.
    """

    def __init__(self, *, target_type: str = "auto", bins: int = 0, random_state: Any = 0) -> None:
        self.target_type = target_type
        self.bins = bins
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
        """`fit`, and the rows' outputs. With `groups`, a row's mean targets come from other groups."""
        return self._fit(X, y, groups)

    def transform(self, X: Any) -> Array:
        """The outputs of new rows: (rows, outputs) in float32."""
        check_is_fitted(self)
        return self._encoder.transform(X, type(self).__name__)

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
        table, generator = Table(X), randomness.generator_for(self.random_state)
        targets = Targets.none(table.rows)
        if y is not None:
            values = _target_columns(to_host(y), table.rows, self.target_type)
            targets = Targets(values, targets.weights, _folds(groups, table.rows, generator))
        seed = int(generator.randint(2**31 - 1))
        self._encoder, outputs = fit_encoder(read_columns(table), targets, int(self.bins), seed)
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


def _folds(groups: Any, rows: int, generator: np.random.RandomState) -> Array:
    if groups is None:
        return generator.permutation(rows) % _FOLDS
    coded = _one_a_row(to_host(groups), rows, "groups").coded()
    return generator.permutation(len(coded.values))[coded.codes] % _FOLDS


def _target_columns(y: Any, rows: int, target_type: str) -> Array:
    """Standardised quantities and class indicators, with NaN for a blank."""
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
            return found.numbers
    coded = cells.coded()
    labels = np.array([label_of(value) or "" for value in coded.values], object)
    classes, codes = np.unique(labels, return_inverse=True)
    codes = codes[coded.codes]
    commonest = [code for code in np.argsort(-np.bincount(codes), kind="stable") if classes[code]]
    chosen = sorted(commonest)[1:] if len(commonest) == 2 else sorted(commonest[:_MOST_OUTPUTS])
    return np.where(classes[codes, None] == "", np.nan, codes[:, None] == np.array(chosen, np.intp))
