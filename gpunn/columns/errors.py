"""The refusals that a caller may want to word in its own way. Each keeps its advice apart from its cause."""

from __future__ import annotations

from typing import Any

WAY_OUT = {
    "date": "Parse it, as with pandas.to_datetime(column, format=...), or write it as 2024-01-31",
    "number": "Convert it, as with read_csv(thousands=..., decimal=...), or write it as 1234.5",
    "clock": "Write every cell with hours, minutes and seconds, as 0:59:59, or give the number of seconds",
    "century": "Write its years with four digits",
}
_QUESTIONS = {
    "date": "which part is the day, and which the month",
    "number": "whether that has a decimal mark or a thousands separator",
    "clock": "whether a time with one colon starts with hours or with minutes",
    "century": "which century each year is in",
}


class AmbiguousColumnError(ValueError):
    """A column's text has two readings. `kind` is a key of WAY_OUT, and `problem` is free of advice."""

    def __init__(self, column: Any, kind: str, cell: Any, subject: str = "") -> None:
        super().__init__(column, kind, cell, subject)  # pickle calls the constructor with these
        self.column, self.kind, self.cell = column, kind, cell
        subject = subject or f"Column {column!r}"
        self.problem = f"{subject} has two readings, as in {cell!r}: nothing shows {_QUESTIONS[kind]}."

    def __str__(self) -> str:
        return f"{self.problem} {WAY_OUT[self.kind]}."


class DriftError(ValueError):
    """The `columns` have changed as a whole since fit. `problem` has a line for each."""

    def __init__(self, columns: list[Any], problem: str) -> None:
        super().__init__(columns, problem)
        self.columns, self.problem = columns, problem

    def __str__(self) -> str:
        return f"{self.problem}\nTo go on all the same, use set_params(on_drift='warn')."


def unreadable(name: Any, error: Exception) -> ValueError:
    if isinstance(error, TypeError):
        return ValueError(f"Column {name!r} has cells that are not one value: {error}. Give one a row.")
    return ValueError(f"Column {name!r} cannot be read: {error}. Correct that value, or remove it.")


def report(notes: dict[Any, str], most: int = 20) -> str:
    """A line for each column's name and note. Past `most` of them, the columns are only named."""
    lines = [f"Column {name!r} {note}." for name, note in list(notes.items())[:most]]
    if others := list(notes)[most:]:
        lines.append(f"There are {len(others)} more like these: {others!r:.2000}.")
    return "\n".join(lines)
