"""The column that `gpunn fit` is to predict: classes or a quantity, and which rows have one."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from gpunn.command.messages import counted, listed, note
from gpunn.layers.architecture import Array
from gpunn.tables.cells import read_cells
from gpunn.tables.guessing import guess
from gpunn.tables.parsing import conventions, parse
from gpunn.tables.readers import label_of
from gpunn.tables.text_targets import is_quantity, read_quantities

_MOST_NUMBERED_CLASSES = 20
_ROWS_A_CLASS = 5  # on average, for whole numbers to count as classes
_SAMPLED_ROWS = 1000
_WHOLE = re.compile(r"0|-?[1-9]\d{0,17}")


class Target(NamedTuple):
    task: str  # "classification" or "regression"
    reason: str
    values: Array  # of the rows that have one
    known: Array  # True for those rows


def read_target(
    name: str, cells: Array, task: str | None, others: list[Array], decimal: str | None
) -> Target:
    """`others` are the table's other columns, whose decimal mark tells what 1,234 means here."""
    labels = _labels(cells)
    if not any(label is not None for label in labels):
        raise ValueError(f"--target {name!r} is blank in every row. Name the column to predict.")
    reason = "as --task says"
    if task is None:
        task, reason = _choose(name, labels)
    if task == "regression":
        with conventions(decimal=decimal or _decimal_mark(others)):
            values = read_quantities(cells, f"The target {name!r}")
        known = ~np.isnan(values)
    else:
        values, known = np.array(labels, object), np.array([label is not None for label in labels])
    if not known.all():
        words = listed(list(dict.fromkeys(cells[~known])), 3)
        note(f"left out {counted(int((~known).sum()), 'row')} whose target is blank: {words}")
    values = values[known] if task == "regression" else _classes(name, values[known])
    return Target(task, reason, values, known)


def _labels(cells: Array) -> list[str | None]:
    def label(cell: Any) -> str | None:
        if not isinstance(cell, str):
            return label_of(cell)
        text = cell.strip()
        if text.lower() in ("none", "-", "true", "false"):  # the first two are common names of a class
            return text
        return None if parse(text).kind == "blank" else label_of(text)

    found = {cell: label(cell) for cell in set(cells)}
    return [found[cell] for cell in cells]


def _choose(name: str, labels: list[str | None]) -> tuple[str, str]:
    filled = [label for label in labels if label is not None]
    distinct = set(filled)
    if len(distinct) == 2 and len(filled) > 2:
        return "classification", "since it has 2 values"
    if not is_quantity(filled):
        if len(distinct) > max(_MOST_NUMBERED_CLASSES, len(filled) / 2):
            words = [label for label in filled if parse(label).kind != "number"] or filled
            raise ValueError(
                f"--target {name!r} is neither numbers nor a few classes: it has {len(distinct):,} values in "
                f"{len(filled):,} rows, such as {listed(words[:3])}. Mend it, or pass --task classification."
            )
        return "classification", f"since it has {counted(len(distinct), 'label')}"
    are_few = len(distinct) <= min(_MOST_NUMBERED_CLASSES, len(filled) / _ROWS_A_CLASS)
    if are_few and all(map(_WHOLE.fullmatch, distinct)):
        return "classification", f"since it has only {counted(len(distinct), 'whole number')}"
    return "regression", f"since it has {counted(len(distinct), 'different number')}"


def _classes(name: str, labels: Array) -> Array:
    """Whole numbers as numbers, so that the model gives what it would if it were fitted in Python."""
    distinct = sorted(set(labels))
    if len(distinct) < 2:
        raise ValueError(
            f"--target {name!r} is {distinct[0]!r} in every row. Give rows of another class too."
        )
    spellings = Counter(label.casefold() for label in distinct)
    if alike := [label for label in distinct if spellings[label.casefold()] > 1]:
        note(f"warning: the classes {listed(alike, 6)} differ only in letter case, and are kept apart")
    return labels.astype(np.int64) if all(map(_WHOLE.fullmatch, distinct)) else labels


def _decimal_mark(columns: list[Array]) -> str | None:
    marks = {guess(read_cells(column[:_SAMPLED_ROWS])).shows_mark for column in columns} - {""}
    return marks.pop() if len(marks) == 1 else None
