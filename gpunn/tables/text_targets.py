"""A target given as text, such as "$5" or "3.475,0". Unlike a column of X, it is never guessed at."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.layers.architecture import Array
from gpunn.tables.cells import Cells, Typed, read_cells
from gpunn.tables.guessing import WAY_OUT, guess
from gpunn.tables.parsing import parse
from gpunn.tables.readers import plain_numbers
from gpunn.tables.table import Table


def read_quantities(y: Any, name: str = "y") -> Array:
    """One column or several, in float64 with NaN for a blank."""
    columns = columns_of(y)
    if None in columns and len(columns) == 1:
        return _read_column(y, name)
    return np.column_stack([_read_column(one, f"Column {key!r} of {name}") for key, one in columns.items()])


def columns_of(y: Any) -> dict[Any, Any]:
    """By name or position. If y has one dimension, its name is None."""
    is_rows = isinstance(y, list | tuple) and len(y) > 0 and np.ndim(y[0]) > 0
    if not is_rows and len(getattr(y, "shape", ())) < 2:
        return {None: y}
    table = Table(y)
    return {key: table.column(i) for i, key in enumerate(table.names or range(table.width))}


def is_quantity(column: Any) -> bool:
    """Whether the column reads as numbers, even if it has two readings or a few words among them."""
    reader = guess(read_cells(column)).reader
    return reader is not None and reader.kind == "number"


def _read_column(column: Any, name: str) -> Array:
    try:
        return quantities_of(read_cells(column), name)
    except (TypeError, OverflowError) as error:
        raise ValueError(f"{name} cannot be read: {error}. Give one number a row.") from error


def quantities_of(cells: Cells, name: str) -> Array:
    if not isinstance(cells, Typed) and (numbers := plain_numbers(cells.values)) is not None:
        return numbers[cells.codes]
    found = guess(cells)
    if found.doubtful is not None and found.reader and found.reader.kind == "number":
        raise ValueError(f"{name} has two readings, as in {found.doubtful!r}. {WAY_OUT['number']}.")
    if found.reader and found.reader.kind == "number" and not found.reader.strays:
        return found.numbers
    values = cells.coded().values
    if all(parse(value).kind == "blank" for value in values):
        return np.full(len(cells.coded().codes), np.nan)
    words = found.reader.strays if found.reader else []
    words = words or [value for value in values if parse(value).kind in ("word", "date")]
    if words:
        raise ValueError(
            f"{name} should hold numbers, but holds {[str(word)[:80] for word in words[:3]]}. "
            "Mend those, or use a classifier if they are classes."
        )
    examples = [value for value in values if isinstance(value, str) and value.strip()]
    raise ValueError(f"{name} has no one reading as numbers, as in {examples[:3]}. {WAY_OUT['number']}.")
