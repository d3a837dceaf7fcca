"""A whole table as a network's inputs: which columns are used, and finding them again at prediction."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables.features import Categories, EncoderTrainingData, Numbers, Quantity, weigh_ramps
from gpunn.tables.reading import Table, distinct, kind_of

_MOST_NOTES = 20


@dataclass(frozen=True)
class Encoder:
    names: list[Any] | None  # of all the columns at fit; None for an array
    width: int
    used: dict[int, Numbers | Categories]  # by position at fit

    @classmethod
    def fit(cls, table: Table, kept: Array, lesson: EncoderTrainingData) -> tuple[Self, Array]:
        """Also returns the inputs of the `kept` rows, and warns of every reading that may not be meant."""
        used, blocks, notes = {}, [], []
        for position, name in enumerate(table.names or range(table.width)):
            cells = table.column(position)[kept]
            try:
                kind, note = ("category", "") if table.is_categorical(position) else kind_of(cells)
                column, block = (
                    Categories.fit(cells, lesson) if kind == "category" else Numbers.fit(cells, kind, lesson)
                )
            except TypeError:
                notes.append(f"Column {name!r} is left out: {cells[0]!r} is not a number, a date or a label.")
                continue
            if note:
                notes.append(f"Column {name!r} {note}.")
            if block.shape[1]:
                used[position] = column
                blocks.append(block)
            if reason := _why_unused(cells, column, block.shape[1]):
                notes.append(f"Column {name!r} {reason}.")
        report = "\n".join(notes[:_MOST_NOTES])
        report += f"\nThere are {len(notes) - _MOST_NOTES} more like these." * (len(notes) > _MOST_NOTES)
        if not used:
            raise ValueError(
                f"X has no column to learn from in its {len(lesson.order)} sample(s). "
                f"Give one whose numbers, dates or labels vary.\n{report}".strip()
            )
        if notes:
            warn(report, UserWarning)
        weigh_ramps(list(used.values()), blocks, lesson)
        return cls(table.names, table.width, used), np.hstack(blocks)

    def find(self, table: Table, owner: str) -> list[int]:
        """Where each used column stands in `table`: by name if both tables have names, else by position."""
        if self.names is not None and table.names is not None:
            positions = {name: position for position, name in enumerate(table.names)}
            wanted = [self.names[position] for position in self.used]
            if missing := [name for name in wanted if name not in positions]:
                raise ValueError(
                    f"X lacks the columns {missing[:20]}, which {owner} was fitted with; it has "
                    f"{table.names[:20]}. Add or rename them; a column may be all blank."
                )
            return [positions[name] for name in wanted]
        if table.width != self.width:
            raise ValueError(
                f"X has {table.width} features, but {owner} is expecting {self.width} features as input. "
                "Without names on both sides, give the columns of fit in their order."
            )
        if (self.names or table.names) not in (None, list(range(self.width))):
            had = "has no feature names, but" if self.names else "has feature names, but"
            fitted = "with" if self.names else "without"
            message = f"X {had} {owner} was fitted {fitted} them, so columns are matched by position."
            warn(message, UserWarning)
        return list(self.used)

    def inputs(self, table: Table, positions: list[int], rows: slice) -> Array:
        blocks = []
        for position, column in zip(positions, self.used.values()):
            name = table.names[position] if table.names else position
            try:
                blocks.append(column.inputs(table.column(position, rows), name))
            except TypeError as error:
                raise ValueError(
                    f"Column {name!r} has cells that are not one value. Give one a row."
                ) from error
        return np.hstack(blocks)

    def encode(self) -> dict[str, Any]:
        columns = [{"position": position, **asdict(column)} for position, column in self.used.items()]
        return {"names": self.names, "width": self.width, "columns": columns}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        used: dict[int, Numbers | Categories] = {}
        for fields in map(dict, encoded["columns"]):
            position = fields.pop("position")
            if fields["kind"] == "category":
                used[position] = Categories(**fields)
            else:
                parts = {name: Quantity(**part) for name, part in fields["parts"].items()}
                used[position] = Numbers(fields["kind"], parts, fields["had_strays"])
        return cls(encoded["names"], encoded["width"], used)


def _why_unused(cells: Array, column: Numbers | Categories, inputs: int) -> str:
    """A constant column is left out in silence, since nothing is lost."""
    if inputs and not (isinstance(column, Categories) and column.labels == [None]):
        return ""
    values = [value for value in distinct(cells)[0] if value is not None]
    if not values:
        return "is left out: it is blank"
    if len(values) == 1:
        return ""
    if isinstance(column, Numbers):
        return "is left out: it has no finite values that vary"
    fate = "counts only as blank or filled" if inputs else "is left out"
    return f"{fate}: its {len(values):,} values, such as {values[0]!r}, seldom repeat, as in an ID"
