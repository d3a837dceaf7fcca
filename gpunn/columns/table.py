"""A table in any container: a data frame, an array, a dict of columns, a list of dicts, or one row."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from itertools import chain
from typing import Any

import numpy as np
from sklearn.utils import check_array

from gpunn.columns.cells import arrow_columns, as_list
from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.reading import MOST_ROWS
from gpunn.errors import warn

ALL = slice(None)
_SINGLE_TYPES = {str, float, int, bool, type(None)}


class Table:
    """Gives the columns of X by position. `names` is None for an array."""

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
        elif hasattr(type(X), "iloc") and X.ndim == 1:  # a pandas Series
            if isinstance(X.name, str) and X.index.dtype.kind in "iuM":
                raise ValueError(f"X is the column {X.name!r}, not a table or a row. Give X.to_frame().")
            self._form, self._source, self.names, self.rows = "dicts", [dict(X.items())], list(X.index), 1
        elif hasattr(type(X), "column_names") and hasattr(X, "schema"):  # an Arrow table or record batch
            self._form, self._source, self.names = "columns", arrow_columns(X), X.column_names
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
        if self.rows > MOST_ROWS:
            raise ValueError(f"X has {self.rows:,} rows. Give at most {MOST_ROWS:,}.")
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
        """For a few rows, this is faster than taking out each column."""
        if self._form == "dicts":
            keys = [self._keys[position] for position in positions]
            return [list(map(row.get, keys)) for row in self._source]
        # Polars' rows would cut a duration to microseconds.
        has_durations = self._form == "polars" and "Duration" in {
            type(one).__name__ for one in self._source.dtypes
        }
        if self._form == "columns" or has_durations:
            columns = self._source.get_columns() if has_durations else self._source
            return [list(row) for row in zip(*(as_list(columns[position]) for position in positions))]
        if self._form == "pandas" and self.width == 1:  # to_numpy would round large whole numbers
            return [[cell] * len(positions) for cell in self.column(0).astype(object)]
        if self._form == "pandas":
            rows = self._source.to_numpy(object)  # iloc is quicker, but converts the cells to a common type
        else:
            rows = self._source.rows() if self._form == "polars" else self._source
        return [[row[position] for position in positions] for row in rows]

    def positions(self, parameter: str, columns: Any) -> set[int]:
        """Of the columns that a parameter gives: by name, by position, or with one boolean for each."""
        if isinstance(columns, Mapping):
            raise ValueError(f"{parameter}={columns!r:.100} is a dict. Give a list of columns.")
        is_one = isinstance(columns, str | bytes) or not isinstance(columns, Iterable)
        given = [plain_name(one) for one in ([columns] if is_one else columns)]
        if any(isinstance(one, bool) for one in given):
            if len(given) != self.width or not all(isinstance(one, bool) for one in given):
                raise ValueError(
                    f"{parameter}={columns!r:.100} must have one boolean for each of the {self.width} "
                    "columns of X. Or give a list of columns."
                )
            return set(np.flatnonzero(given).tolist())
        names = self.names or []
        known = positions_by_key(names, self.width)
        if unknown := [one for one in given if one not in known]:
            choices = f"any of {names[:20]}" if names else f"positions from 0 to {self.width - 1}"
            raise ValueError(f"{parameter} has {unknown[:20]}, which X has no column for. Give {choices}.")
        return {known[one] for one in given}

    def find(self, names: list[Any] | None, width: int, wanted: list[int], owner: str) -> list[int]:
        """Where the `wanted` columns of fit stand here: by name if both sides have names, else in order."""
        if names is not None and self.names is not None:
            if names == self.names:
                return wanted
            places = self._find_names([names[i] for i in wanted], owner)
            if self.is_dicts and self.rows > 1:
                self._refuse_misspelled_keys(places, {str(name) for name in names})
            return places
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
                    f"{present[:20]}. Add or rename them; a value may be missing, but not its column."
                )
        return [positions[name] for name in wanted]

    def _refuse_misspelled_keys(self, places: list[int], known: set[str]) -> None:
        """A dict may omit a key. But an unknown key that only ever stands in its place is a misspelling."""
        unknown = [key for key in self._keys if str(key) not in known]
        needed = {self._keys[place] for place in places}
        if not unknown or all(row.keys() >= needed for row in self._source):
            return
        for key in unknown:
            numbers = [number for number, row in enumerate(self._source) if key in row]
            if absent := needed.difference(*(self._source[number] for number in numbers)):
                (meant,) = get_close_matches(str(key), list(map(str, absent)), 1, cutoff=0)
                raise ValueError(_misspelled(numbers[0], key, meant))

    def refuse_keys_in_two_spellings(self) -> None:
        """At fit no key is unknown. Two that differ in case or spacing alone, and never meet, are one."""
        rows = self._source if self.is_dicts else []
        commonest: dict[str, Any] = {}
        for key, _ in Counter(chain.from_iterable(rows)).most_common():
            other = commonest.setdefault(re.sub(r"[\s_]", "", str(key).casefold()), key)
            if other is not key and not any(key in row and other in row for row in rows):
                raise ValueError(_misspelled(next(i for i, row in enumerate(rows) if key in row), key, other))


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


def _misspelled(row: int, key: Any, meant: Any) -> str:
    return (
        f"Row {row} of X has the key {key!r} and lacks {meant!r}. "
        f"Correct the key, or give {meant!r} the value None there."
    )


def _as_array(X: Any) -> Any:
    if np.ma.is_masked(X):
        X = np.where(X.mask, np.array(None), X.data)
    # NumPy would turn a list's numbers into text, if text stood beside them.
    X = np.array(X, object) if isinstance(X, list | tuple) else to_host(X)
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind != "c":
        return X
    return check_array(X, dtype=None, ensure_all_finite=False, input_name="X")


def positions_by_key(names: list[Any], width: int) -> dict[Any, int]:
    """Each column's position, under its name and under the position itself."""
    # Where columns are named by numbers, a number that is no name must not be taken for a position.
    known: dict[Any, int] = {} if int in map(type, names) else {i: i for i in range(width)}
    return known | dict(zip(names, range(width)))
