"""The column that `gpunn fit` is to predict: classes or a quantity, and which rows have one."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpunn.columns.parsing import parse
from gpunn.columns.readers import category_of
from gpunn.columns.text_targets import is_quantity, read_quantities
from gpunn.command.evidence import is_string
from gpunn.command.messages import counted, listed, note
from gpunn.command.output import python_values
from gpunn.program.parameters import Array

_MOST_NUMBERED_CLASSES = 20
_ROWS_A_CLASS = 5  # on average, for whole numbers to count as classes
_WHOLE = re.compile(r"0|[-+]?[1-9]\d{0,17}")
_CODE = re.compile(r"(?!(YES|NO|TRUE|ON|OFF|OK)$)[A-Z]{2,5}")  # such as a region's or a country's


class Target(NamedTuple):
    name: str
    task: str  # "classification" or "regression"
    reason: str
    values: Any  # of the rows that have one
    known: Array  # True for those rows


def read_target(name: str, column: pa.ChunkedArray, task: str | None, is_text: bool) -> Target:
    """`is_text` says that the file's words may stand for numbers or for missing values."""
    is_categorical = pa.types.is_dictionary(column.type)
    column = cells = as_plain_values(column, f"--target {name!r}")
    if is_text and is_string(column.type):
        column = _labels(column, keeps_words=is_categorical)
    known = ~column.is_null(nan_is_null=True).to_numpy()
    if not known.any():
        raise ValueError(f"--target {name!r} is missing in every row. Name the column to predict.")
    reason = "as --task says"
    if task is None:
        task, reason = _choose(name, column.filter(known), is_categorical)
    if task == "regression" and is_string(column.type):
        column = pa.chunked_array([read_quantities(cells.to_pylist(), f"The target {name!r}")])
        known = ~column.is_nan().to_numpy()
    elif task == "regression" and pa.types.is_duration(column.type):
        column = pa.chunked_array([column.to_numpy() / np.timedelta64(1, "s")])
    if not known.all():
        words = cells.filter(~known).unique().fill_null("").to_pylist() if is_string(cells.type) else []
        shown = f": {listed(words, 3)}" if any(words) else ""
        note(f"left out {counted(int((~known).sum()), 'row')} whose target is missing{shown}")
    values = column.filter(known)
    return Target(
        name, task, reason, values if task == "regression" else _classes(name, values, is_text), known
    )


def as_plain_values(column: pa.ChunkedArray, subject: str) -> pa.ChunkedArray:
    """In a type that can be a class. Periods, UUIDs, times of day and zoned times become their text."""
    column = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    kind = column.type
    if pa.types.is_nested(kind) or kind == pa.json_():
        raise ValueError(f"{subject} has several values in a cell. Name a column with one in each.")
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_time(kind) or getattr(kind, "tz", None):
        return pa.chunked_array([[cell and str(cell) for cell in python_values(column)]], pa.string())
    return column


def _labels(column: pa.ChunkedArray, keeps_words: bool) -> pa.ChunkedArray:
    """Without outer spaces, and with null for each word that stands for a missing value."""
    distinct = column.unique()
    texts = [(cell or "").strip() for cell in distinct.to_pylist()]
    words = {"none", "-", "true", "false"}  # the first two are common names of a class
    is_among_codes = any(_CODE.fullmatch(text) and parse(text).kind == "word" for text in texts)

    def label(text: str) -> str | None:
        if text.lower() in words or (text == "NA" and is_among_codes):
            return text
        return None if parse(text).kind == "missing" and not keeps_words else category_of(text)

    return pa.chunked_array([[label(text) for text in texts]], pa.string()).take(
        pc.index_in(column, distinct)
    )


def _choose(name: str, column: pa.ChunkedArray, is_categorical: bool) -> tuple[str, str]:
    kind, rows, distinct = column.type, len(column), column.unique()
    if is_categorical:
        return "classification", "since it is categorical"
    if len(distinct) == 2 and rows > 2:
        return "classification", "since it has 2 values"
    if pa.types.is_duration(kind):
        return "regression", "since it holds durations, which are predicted in seconds"
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    if not is_number and not (is_string(kind) and is_quantity(column.to_pylist())):
        if len(distinct) > max(_MOST_NUMBERED_CLASSES, rows / 2):
            labels = [category_of(cell) for cell in distinct.to_pylist()]
            words = [label for label in labels if parse(label).kind != "number"] or labels
            raise ValueError(
                f"--target {name!r} is neither numbers nor a few classes: it has {len(distinct):,} values in "
                f"{rows:,} rows, such as {listed(words[:3])}. Correct it, or pass --task classification."
            )
        return "classification", f"since it has {counted(len(distinct), 'label')}"
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, rows / _ROWS_A_CLASS)
    if are_few and all(_is_whole(cell) for cell in distinct.to_pylist()):
        return "classification", f"since it has only {counted(len(distinct), 'whole number')}"
    return "regression", f"since it has {counted(len(distinct), 'different number')}"


def _is_whole(cell: Any) -> bool:
    return bool(_WHOLE.fullmatch(cell)) if isinstance(cell, str) else bool(float(cell).is_integer())


def _classes(name: str, column: pa.ChunkedArray, is_text: bool) -> pa.ChunkedArray:
    distinct = column.unique().to_pylist()
    if len(distinct) < 2:
        raise ValueError(
            f"--target {name!r} is {distinct[0]!r} in every row. Give rows of another class too."
        )
    if pa.types.is_floating(column.type) and not all(map(_is_whole, distinct)):
        return column.cast(pa.string())  # a classifier would take them for a quantity
    if not is_string(column.type):
        return column
    spellings = Counter(label.casefold() for label in distinct)
    if alike := sorted(label for label in distinct if spellings[label.casefold()] > 1):
        note(f"warning: the classes {listed(alike, 6)} differ only in letter case, and are kept apart")
    if is_text and all(map(_is_whole, distinct)):  # as numbers, as pandas would read them
        return pc.utf8_ltrim(column, "+").cast(pa.int64())
    return column
