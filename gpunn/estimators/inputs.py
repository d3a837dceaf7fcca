"""X and y as people hold them, read into a data set with scikit-learn's checks of names and shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from gpunn.data import labels, reading
from gpunn.data.arrays import convertible, is_sparse, on_host, to_host
from gpunn.data.heads import check_targets_finite, empty_rows, without_weight
from gpunn.data.rows import Dataset, Rows
from gpunn.data.summary import Summary
from gpunn.engines.device import weight_type
from gpunn.estimators.model import Given
from gpunn.program.parameters import Array


@dataclass(eq=False)
class Problem:
    """Data that has been read once, for any number of estimators of one kind."""

    rows: Rows
    validation: Rows | None
    reader: Any  # the estimator that has already taken in the features' number and names
    named_X: Any  # X as given if that has column names, else as read
    classes: Array = None
    sparse_labels: bool = False
    # What is worked out once, and shared with the problems that are made from this one.
    done: dict[Any, Any] = field(default_factory=dict)

    @property
    def names(self) -> Array:
        return getattr(self.named_X, "column_names", getattr(self.named_X, "columns", None))

    def once(self, key: Hashable, work: Callable[[], Any]) -> Any:
        """The result of `work` on these rows."""
        if (self.rows, key) not in self.done:
            self.done[self.rows, key] = work()
        return self.done[self.rows, key]


def read_problem(model: Any, given: Given, continues_fit: bool, classes: Array = None) -> Problem:
    """As this MLP reads data. `classes` are those that the targets must be among, if they are known ahead."""
    reading.check_validation_arguments(*given.held_out)
    if given.derivatives[0] is not None and isinstance(model, ClassifierMixin):
        raise ValueError("y_gradients needs a regressor. Use gpunn.MLPRegressor, or leave it out.")
    X, y, weights = _read_arrays(model, given.training, "", reset=not continues_fit)
    validates, ranks = given.held_out[0] is not None, given.ranks
    if ranks.size > 1 or (y.ndim == 1 and classes is None):
        summary = ranks.sum(_summary(model, y, (continues_fit, validates)))
        if summary.classes is not None and classes is None:
            classes = labels.distinct(summary.classes)
            if not continues_fit and not ranks.rank:
                labels.warn_of_many_classes(len(classes), summary.rows)
    if isinstance(model, ClassifierMixin) and y.ndim == 2:
        classes = np.arange(y.shape[1])

    def share(X: Any, y: Array, weights: Array, name: str) -> Rows:
        targets = labels.encode(y, classes, name) if y.ndim == 1 else y
        return Rows(Dataset(X, targets), weights, total=ranks.sum)

    rows, validation = share(X, y, weights, "y"), None
    if validates:
        X_val, y_val, weights = _read_arrays(model, given.held_out, "_val", reset=False)
        if y_val.shape[1:] != y.shape[1:]:
            counts = [one.shape[1] if one.ndim == 2 else 1 for one in (y_val, y)]
            raise ValueError(
                f"y_val has {counts[0]} outputs, but y has {counts[1]}. Give both the same columns."
            )
        validation = share(X_val, y_val, weights, "y_val")
    named = given.training[0] if hasattr(given.training[0], "columns") else X
    return Problem(rows, validation, model, named, classes, is_sparse(given.training[1]))


def _read_arrays(
    model: Any, arrays: tuple[Any, Any, Any], suffix: str, reset: bool
) -> tuple[Any, Array, Array]:
    """X; y as one column of labels, or else as (rows, targets); and the weights or None."""
    X, dtype = read_X(model, arrays[0], reset, f"X{suffix}"), weight_type(model.precision)
    reading.check_finite(f"X{suffix}", X, dtype)
    ignores_missing, classifies = model.missing_targets == "ignore", isinstance(model, ClassifierMixin)
    y, empty = read_targets(model, arrays[1], X.shape[0], f"y{suffix}", classifies, ignores_missing, dtype)
    weights = reading.read_weights(arrays[2], X.shape[0], dtype, f"sample_weight{suffix}")
    return X, y, without_weight(weights, empty)


def read_targets(
    model: Any, y: Any, rows: int, name: str, classifies: bool, ignores_missing: bool, dtype: np.dtype[Any]
) -> tuple[Array, Array]:
    """One column of labels, or numbers (rows, targets); and the rows that have no target, or None."""
    y = read_y(model, y, rows, name, numeric=not classifies)
    if not classifies:
        check_targets_finite(name, y, dtype, ignores_missing)
        return y.reshape(rows, -1), empty_rows(y) if ignores_missing else None
    if y.ndim == 2:
        y = labels.check_indicators(y, name, ignores_missing)
        return y, empty_rows(y)
    return labels.filling_missing(y, name) if ignores_missing else (y, None)


def _summary(model: Any, y: Array, kind_of_fit: tuple[bool, ...]) -> Summary:
    class_weight = getattr(model, "class_weight", None)
    agreed = {
        # These decide which sums over the ranks follow.
        "The settings": (type(model).__name__, model.standardize, model.early_stopping, str(class_weight)),
        "The kind of fit": (*kind_of_fit, model.batch_size),
        "The features": (model.n_features_in_, list(getattr(model, "feature_names_in_", ()))),
        "The number of outputs": y.shape[1:],
    }
    return Summary(len(y), agreed, labels.distinct(y) if y.ndim == 1 else None)


def read_X(model: Any, X: Any, reset: bool, name: str = "X") -> Any:
    """Its values are left to `check_finite`."""
    plain = not reset and type(X) is np.ndarray and "feature_names_in_" not in vars(model)
    if plain and X.dtype.kind == "f" and X.shape[1:] == (model.n_features_in_,) and len(X):
        return X  # scikit-learn's checks take several times as long as predicting one row
    X = convertible(X)
    if not on_host(X) or np.ma.is_masked(X):
        X = reading.read_inputs(X, None, name)
        return validate_data(model, X, reset=reset, skip_check_array=True)
    try:
        read = validate_data(model, X, reset=reset, accept_sparse="csr", ensure_all_finite=False)
        return reading.read_inputs(read, None, name)
    except OverflowError as error:
        columns = _unusable_columns(X) if hasattr(X, "columns") else None
        where = f" in the columns {columns}" if columns else ""
        raise ValueError(f"{name} holds a number too large for float64{where}. Rescale it.") from error
    except (ValueError, TypeError) as error:
        if hasattr(X, "columns") and (unusable := _unusable_columns(X)):
            raise ValueError(
                f"{name} has columns that are not numbers: {unusable}. Encode them, "
                "or use gpunn.TabularClassifier or TabularRegressor, which take such a table as it is."
            ) from error
        raise


def _unusable_columns(frame: Any) -> list[str]:
    def is_numeric(column: Any) -> bool:
        try:
            values = np.asarray(frame[column])
            return values.dtype.kind not in "Mm" and values.astype(float) is not None
        except (ValueError, TypeError, OverflowError):
            return False

    return [column for column in getattr(frame, "column_names", frame.columns) if not is_numeric(column)][:10]


def as_labels(values: Any) -> Array:
    """As an array, in which a NaN among text is still a NaN: NumPy would make it the text "nan"."""
    array = np.asarray(values)
    if array.dtype.kind not in "US" or isinstance(values, np.ndarray):
        return array
    cells = np.array(values, object)
    return cells if (cells != cells).any() else array


def read_y(model: Any, y: Any, rows: int, name: str, numeric: bool) -> Array:
    """One column as (rows,). Only numbers may stay on a device."""
    if y is None:
        raise ValueError(f"{type(model).__name__} requires y to be passed, but the target y is None.")
    y = to_host(y).toarray() if is_sparse(y) else convertible(y)
    y = as_labels(y) if isinstance(y, list | tuple) and not numeric else y
    if np.ma.is_masked(y) or (numeric and not on_host(y)):
        y = reading.as_numbers(name, y)
    elif type(y) is not np.ndarray or y.dtype.kind not in "biuf":
        options = {
            "ensure_2d": False,
            "ensure_min_samples": 0,
            "ensure_all_finite": False,
            "input_name": name,
        }
        try:
            y = check_array(to_host(y), dtype="numeric" if numeric else None, **options)
        except (ValueError, OverflowError) as error:
            advice = " TabularRegressor reads text such as '$5' or '12%'." if numeric else ""
            raise ValueError(f"{name} cannot be read: {str(error).rstrip('.')}.{advice}") from error
        y = reading.as_numbers(name, y) if numeric else y
    if y.ndim == 0 or y.shape[0] != rows:
        raise ValueError(
            f"Found input variables with inconsistent numbers of samples: {rows} rows of X, "
            f"and {name} of shape {y.shape}. Give one entry a row."
        )
    if y.ndim > 2 or not y.size:
        raise ValueError(f"{name} has shape {y.shape}. Give (rows,) or (rows, outputs).")
    if y.shape[1:] == (1,):
        return column_or_1d(y, warn=True) if on_host(y) else y[:, 0]
    return y


def one_column_flat(y: Any) -> Any:
    """As (rows,), for where scikit-learn's warning about a column vector is not wanted."""
    is_column = not is_sparse(y) and (np.shape(y) if isinstance(y, list) else getattr(y, "shape", ()))[
        1:
    ] == (1,)
    return np.asarray(to_host(y))[:, 0] if is_column else y
