"""The members of a table model: a short rule on the effort and the table's size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

EFFORTS = {"fast": 2, "balanced": 12, "best": 40}  # with their members
LONG_TABLE, _WIDE_TABLE = 10_000, 100  # rows, and columns
FEWEST_TO_JUDGE = 300  # held-out rows; with fewer, every stage is trained
_MOST_EPOCHS = 100
_MOST_FREQUENCIES = 1024  # over all columns


@dataclass(frozen=True)
class Recipe:
    """One kind of member. Several are trained, each with its own held-out rows."""

    last_block: str  # of the encoder's inputs: it takes all up to this one
    width: int
    depth: int
    frequencies: int  # of the periodic embedding, for each number
    frequency_scale: float
    rate: float
    decay: float
    dropout: float
    epochs: int
    least_steps: int  # which add epochs where the rows are few
    activation: str = "silu"
    batch_size: int = 256
    stage: int = 0  # a later stage costs more, and is trained only if the one before it paid


# The columns are Recipe's fields, in order. docs/accuracy.md says how the values were chosen.
# fmt: off
_SHORT = [
    Recipe("value_encoding",    32, 3,  4, 0.15, 0.03,  0.15, 0.0, 15,  500, "silu",  64),
    Recipe("partial_one_hot",   48, 3,  4, 0.1,  0.025, 0.15, 0.0, 30, 1500, "silu",  64),
    Recipe("value_encoding",    48, 2,  8, 1.0,  0.03,  0.2,  0.0, 15,  800, "silu", 128),
    Recipe("piecewise_linear",  32, 1,  4, 0.3,  0.02,  0.5,  0.0, 12,  300, "silu", 256),
    Recipe("value_encoding",    32, 3,  4, 0.15, 0.03,  0.15, 0.0, 30, 1500, "silu",  64),
]
_SHORT_AND_WIDE = [
    Recipe("value_encoding",    32, 1,  4, 0.3,  0.02,  0.5,  0.0, 12,  300, "silu", 256),
    Recipe("value_encoding",    64, 1,  0, 0.0,  0.003, 1.0,  0.3, 15,  500, "silu",  64),
    Recipe("value_encoding",    32, 3,  0, 0.0,  0.003, 0.15, 0.0, 15,  500, "silu",  64),
    Recipe("value_encoding",    32, 3,  4, 0.15, 0.03,  0.15, 0.0, 15,  500, "silu",  64),
    Recipe("value_encoding",    64, 2,  0, 0.0,  0.001, 0.15, 0.1, 15,  500, "silu",  64),
]
_LONG = [
    Recipe("value_encoding",    64, 3,  8, 1.5,  0.05,  0.2,  0.0,  6,  700, "silu", 256, 0),
    Recipe("text",              48, 3,  4, 0.5,  0.02,  0.2,  0.1,  8,  700, "silu", 128, 0),
    Recipe("value_encoding",    48, 2,  4, 0.3,  0.025, 0.3,  0.1,  6,  700, "silu", 256, 0),
    Recipe("value_encoding",    64, 3,  8, 2.0,  0.04,  0.2,  0.0, 12, 3200, "silu", 256, 1),
    Recipe("partial_one_hot",   96, 3,  4, 0.5,  0.03,  0.2,  0.0, 10, 2200, "silu", 256, 2),
    Recipe("partial_one_hot",   64, 3, 12, 4.0,  0.03,  0.15, 0.0, 12, 6000, "sine", 128, 2),
    Recipe("value_encoding",   128, 3,  8, 1.0,  0.025, 0.2,  0.0, 30, 6000, "silu", 256, 3),
]
# fmt: on


def bins(rows: int, columns: int) -> int:
    """Fewer for a table that is short, which would overfit, or wide."""
    return min(56, rows // 100, 512 // columns)


def recipes(effort: str, members: int, rows: int, columns: int) -> list[Recipe]:
    """A long table supports wider networks and higher frequencies. Each recipe gets at least two members."""
    kinds = _LONG if rows >= LONG_TABLE else _SHORT_AND_WIDE if columns > _WIDE_TABLE else _SHORT
    count = {"fast": 1, "balanced": len(kinds) - 1, "best": len(kinds)}[effort]
    return [
        for_rows(
            replace(recipe, frequencies=min(recipe.frequencies, max(1, _MOST_FREQUENCIES // columns))), rows
        )
        for recipe in kinds[: max(1, min(count, members // 2))]
    ]


def for_rows(recipe: Recipe, rows: int) -> Recipe:
    batch_size = min(recipe.batch_size, rows, max(16, rows // 16))
    epochs = max(recipe.epochs, min(_MOST_EPOCHS, math.ceil(recipe.least_steps * batch_size / rows)))
    return replace(recipe, batch_size=batch_size, epochs=epochs)


def noise_recipe(rows: int) -> Recipe:
    """Of the one small network that learns where the errors are large."""
    return for_rows(Recipe("partial_one_hot", 16, 3, 4, 0.15, 0.02, 0.5, 0.0, 6, 150), rows)
