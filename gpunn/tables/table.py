"""A table as people hold it: a frame, an array, a dict of columns, or rows as dicts."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from sklearn.utils import check_array

from gpunn.data.arrays import is_sparse, to_host
from gpunn.errors import warn

ALL = slice(None)
_SINGLE_TYPES = {str, float, int, bool, type(None)}


class Table:
    """`names` is None for an array."""

    def __init__(self, X: Any) -> None:
        self.names: list[Any] | None = None
        if isinstance(X, str | os.PathLike):
            raise ValueError(f"X is {X!r:.200}, not a table. Read a file first, as with pandas.read_csv.")
        if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:  # a structured array
            X = {name: X[name] for name in X.dtype.names}
        self._source: Any = X
        is_mapping = isinstance(X, Mapping) and not is_sparse(X)  # SciPy's dok_array is a dict
        if is_mapping and not _holds_columns(X):
            self._form, self._source, self.names, self.rows = "dicts", [X], list(X), 1
        elif is_mapping:
            self._form, self._source, self.names = "columns", list(X.values()), list(X)
            self.rows = _common_length(X)
        elif isinstance(X, list | tuple) and X and isinstance(X[0], Mapping):
            self._form, self.names, self.rows = "dicts", _all_keys(X), len(X)
        elif hasattr(type(X), "column_names") and hasattr(X, "schema"):  # Arrow
            self._form, self._source, self.names = "columns", X.columns, X.column_names
            self.rows = X.num_rows
        elif hasattr(type(X), "columns"):
            if not hasattr(X, "to_numpy"):
                how = ", as collect() gives it" if hasattr(X, "collect") else ", or an array"
                raise TypeError(f"X is a {type(X).__name__}. Give a pandas or Polars DataFrame{how}.")
            self._form = "pandas" if hasattr(X, "iloc") else "polars"
            self.names = X.columns.tolist() if self._form == "pandas" else list(X.columns)
            self.rows = len(X)
        else:
            self._form, self._source = "array", _as_array(X)
            self.rows = len(self._source)
        self.width: int = self._source.shape[1] if self.names is None else len(self.names)
        if not self.rows or not self.width:
            raise ValueError(f"X has shape {self.rows, self.width}. Give at least one row and one column.")
        self._keys = self.names or []
        if self.names is not None:
            self.names = _distinct_names(self.names)

    @property
    def is_dicts(self) -> bool:
        return self._form == "dicts"

    def column(self, position: int, rows: slice = ALL) -> Any:
        """A list, an array, or a column of the table's own library."""
        source = self._source
        if self._form == "dicts":
            key = self._keys[position]
            return [row.get(key) for row in source[rows]]
        if self._form == "pandas":
            return source.iloc[rows, position]
        if self._form == "columns":
            return getattr(source[position], "iloc", source[position])[rows]
        return source[rows, position]

    def cells_by_row(self, positions: Sequence[int]) -> list[list[Any]]:
        """For a few rows, where taking out each column would cost more than reading it."""
        if self._form == "dicts":
            keys = [self._keys[position] for position in positions]
            return [list(map(row.get, keys)) for row in self._source]
        if self._form == "columns":
            columns = [_as_list(self._source[position]) for position in positions]
            return [list(row) for row in zip(*columns)]
        if self._form == "pandas" and self.width == 1:  # to_numpy would round large whole numbers
            return [[cell] * len(positions) for cell in self.column(0).astype(object)]
        if self._form == "pandas":
            rows = self._source.to_numpy(object)  # iloc is quicker, but looks for a common type
        else:
            rows = self._source.rows() if self._form == "polars" else self._source
        return [[row[position] for position in positions] for row in rows]

    def find(self, names: list[Any] | None, width: int, wanted: list[int], owner: str) -> list[int]:
        """Where the `wanted` columns of fit stand here: by name if both sides have names, else in order."""
        if names is not None and self.names is not None:
            return wanted if names == self.names else self._find_names([names[i] for i in wanted], owner)
        if self.width != width:
            raise ValueError(
                f"X has {self.width} features, but {owner} is expecting {width} features as input. "
                "Without names on both sides, give the columns of fit in their order."
            )
        if (names or self.names) not in (None, list(range(width))):
            had = "has no feature names, but" if names else "has feature names, but"
            fitted = "with" if names else "without"
            warn(f"X {had} {owner} was fitted {fitted} them, so columns are matched by position.")
        return wanted

    def _find_names(self, wanted: list[Any], owner: str) -> list[int]:
        present = self.names or []
        positions = dict(zip(present, range(self.width)))
        if not all(name in positions for name in wanted):
            # A CSV file or JSON turns the name 7 into "7".
            as_text = {str(name): position for name, position in positions.items()}
            positions = {name: as_text[str(name)] for name in wanted if str(name) in as_text} | positions
            if missing := [name for name in wanted if name not in positions]:
                raise ValueError(
                    f"X lacks the columns {missing[:20]}, which {owner} was fitted with; it has "
                    f"{present[:20]}. Add or rename them; a column may be all blank."
                )
        return [positions[name] for name in wanted]


def plain_name(name: Any) -> Any:
    """A name that equals itself and that a model file can hold: NaN or a timestamp becomes its text."""
    if isinstance(name, np.generic) and name.dtype.kind not in "Mm":
        name = name.item()
    if isinstance(name, tuple):
        return tuple(map(plain_name, name))
    is_plain = name is None or (isinstance(name, str | int | float | bytes) and name == name)
    return name if is_plain else str(name)


def _distinct_names(names: list[Any]) -> list[Any]:
    if set(map(type, names)) != {str}:
        names = list(map(plain_name, names))
    if len(set(names)) < len(names):
        repeated = Counter(names).most_common(1)[0][0]
        raise ValueError(f"X has several columns named {repeated!r}. Give each a name of its own.")
    return names


def _is_column(value: Any) -> bool:
    if type(value) in _SINGLE_TYPES or isinstance(value, str | bytes | Mapping):
        return False
    return hasattr(value, "__len__") and hasattr(value, "__getitem__") and getattr(value, "ndim", 1) > 0


def _holds_columns(X: Mapping[Any, Any]) -> bool:
    return bool(X) and all(map(_is_column, X.values()))


def _common_length(columns: Mapping[Any, Any]) -> int:
    first = next(iter(columns))
    for name, column in columns.items():
        if len(column) != len(columns[first]):
            raise ValueError(
                f"Column {name!r} has {len(column)} values and column {first!r} has {len(columns[first])}. "
                "Give each column one value a row."
            )
    return len(columns[first])


def _all_keys(rows: Sequence[Any]) -> list[Any]:
    for number, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise ValueError(
                f"Row {number} of X is {row!r:.60}, and row 0 is a dict. Give a dict for each row."
            )
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _as_list(column: Any) -> list[Any]:
    if np.ma.isMaskedArray(column):
        return [None if cell is np.ma.masked else cell for cell in column]
    if hasattr(column, "detach"):  # a tensor, whose items are tensors again
        return list(to_host(column).tolist())
    return list(column.to_pylist() if hasattr(column, "to_pylist") else column)


def _as_array(X: Any) -> Any:
    if np.ma.is_masked(X):
        X = np.where(X.mask, np.array(None), X.data)
    # NumPy would turn a list's numbers into text, if text stood beside them.
    X = np.array(X, object) if isinstance(X, list | tuple) else to_host(X)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
        return X
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
