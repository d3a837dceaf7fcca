"""A target given as text, such as "$5" or "3.475,0". A word among its numbers is refused."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.columns.cells import Cells, Typed, read_cells
from gpunn.columns.errors import WAY_OUT, AmbiguousColumnError
from gpunn.columns.guessing import guess, unambiguous_numbers
from gpunn.columns.parsing import parse
from gpunn.columns.table import Table
from gpunn.program.parameters import Array


def read_quantities(y: Any, name: str = "y") -> Array:
    """One column or several, in float64 with NaN for a missing value."""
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
    if not isinstance(cells, Typed) and (numbers := unambiguous_numbers(cells.values)) is not None:
        return numbers[cells.codes]
    found = guess(cells)
    reader = found.reader if found.reader and found.reader.kind == "number" else None
    # A target's scale matters too. Only a column that is written like 1.234 throughout has a usual reading.
    if reader and (doubt := found.ambiguity) and not (doubt.only_scale and "." in doubt.cell):
        raise AmbiguousColumnError(name, doubt.kind, doubt.cell, name)
    if reader and not reader.ignores:
        return found.numbers
    coded = cells.coded()
    kinds = [parse(value).kind for value in coded.values]
    if set(kinds) == {"missing"}:
        return np.full(len(coded.codes), np.nan)
    if words := [str(value)[:80] for value, kind in zip(coded.values, kinds) if kind in ("word", "date")]:
        raise ValueError(
            f"{name} should hold numbers, but holds {words[:3]}. "
            "Correct those, or use a classifier if they are classes."
        )
    # A few odd cells are the likeliest cause, so they are shown first.
    odd = coded.codes[np.isnan(found.numbers)].tolist() if reader else []
    texts = [coded.values[code] for code in dict.fromkeys([*odd, *range(len(kinds))])]
    examples = [text for text in texts if isinstance(text, str) and text.strip()]
    raise ValueError(f"{name} fits no single number format, as in {examples[:3]}. {WAY_OUT['number']}.")
