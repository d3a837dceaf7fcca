"""X and y as people hold them, read into a data set with scikit-learn's checks of names and shapes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.validation import validate_data

from gpunn.data import reading
from gpunn.data.arrays import convertible, is_sparse, on_host, to_host
from gpunn.data.rows import Rows
from gpunn.data.targets import known_or_zero
from gpunn.engines.ops import Dataset
from gpunn.errors import warn
from gpunn.layers.architecture import Array

_SAMPLED_ELEMENTS = 1 << 17
_LARGE_FEATURE, _LARGE_TARGET, _SMALL = 100.0, 1000.0, 1e-3


@dataclass(eq=False)
class Problem:
    """Data that has been read once, for any number of estimators of one kind."""

    rows: Rows
    validation: Rows | None
    reader: Any  # the estimator that has already taken in the features' number and names
    named_X: Any  # X as given if that has column names, else as read
    outputs: int
    classes: Array = None
    sparse_labels: bool = False
    # What is worked out or said once, and shared with the problems that are made from this one.
    done: dict[Any, Any] = field(default_factory=dict)

    def sizes(self, hidden: tuple[int, ...]) -> tuple[int, ...]:
        return self.rows.data.X.shape[1], *hidden, self.outputs

    def standardising(self) -> Array:
        """Of X, over all the rows."""
        if self.rows not in self.done:
            self.done[self.rows] = self.rows.moments(self.rows.data.X).standardising()
        return self.done[self.rows]

    def with_targets_repeated(self, outputs: int) -> Problem:
        """For a list of quantiles. Models that have as many share one data set, so that X is stored once."""

        def repeated(rows: Rows) -> Rows:
            data, key = rows.data, (rows.data, outputs)
            if key not in self.done:
                self.done[key] = Dataset(data.X, data.targets.repeat(outputs, axis=1))
            return replace(rows, data=self.done[key])

        validation = self.validation and repeated(self.validation)
        return replace(self, rows=repeated(self.rows), validation=validation, outputs=outputs)

    @property
    def warned(self) -> bool:
        """Whether the data's scale has been looked at."""
        return bool(self.done.get("warned"))

    @warned.setter
    def warned(self, value: bool) -> None:
        self.done["warned"] = value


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


def warn_of_bad_scale(problem: Problem, names: Array, regresses: bool) -> None:
    """Once for a data set, from a sample of its rows."""
    if problem.warned:
        return
    problem.warned = True
    data, findings = problem.rows.data, []
    size = _typical_sizes(data.X)
    column = int(size.argmax())
    if size[column] > _LARGE_FEATURE:
        label = repr(names[column]) if names is not None else column
        findings.append(f"column {label} of X has values of about {size[column]:.3g}")
    elif 0 < size[column] < _SMALL and not is_sparse(data.X):
        findings.append(f"X has values of only about {size[column]:.3g}")
    if regresses and (
        (largest := _typical_sizes(data.targets).max()) > _LARGE_TARGET or 0 < largest < _SMALL
    ):
        findings.append(f"y has values of about {largest:.3g}")
    if findings:
        message = (
            f"The data is badly scaled: {', and '.join(findings)}. An MLP learns best from values near 1."
        )
        warn(f"{message} Pass standardize=True, or scale the data.", UserWarning)


def _typical_sizes(values: Any) -> Array:
    """Each column's root mean square."""
    if is_sparse(values):
        sample = to_host(values)[:1000]
        squares = np.bincount(sample.indices, sample.data.astype(float) ** 2, values.shape[1])
        return np.sqrt(squares / sample.shape[0])
    rows = max(16, min(1000, _SAMPLED_ELEMENTS // values.shape[1]))
    sample = values[:: max(1, len(values) // rows)].astype(np.float64)
    with np.errstate(over="ignore"):
        return to_host(np.sqrt((known_or_zero(sample) ** 2).mean(axis=0)))
