"""The members of a table model: a short rule on the effort and the table's size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

EFFORTS = {"fast": 2, "balanced": 12, "best": 40}  # with their members
LONG_TABLE = 10_000  # rows
_MOST_EPOCHS = 100


@dataclass(frozen=True)
class Design:
    """One kind of member. Several are trained, each with its own held-out rows."""

    last_block: str  # of the encoder's inputs: it takes all up to this one
    width: int
    depth: int
    waves: int
    wave_scale: float
    rate: float
    decay: float
    dropout: float
    epochs: int
    least_steps: int  # which add epochs where the rows are few
    activation: str = "silu"
    batch_size: int = 256


# The columns are Design's fields, in order. docs/accuracy.md says how the values were chosen.
# fmt: off
_QUICK = Design("value_means",  32, 3, 4, 0.15, 0.03,  0.15, 0.0, 15,  500, "silu",  64)
_SHORT = [
    Design("value_means",  32, 3, 4, 0.15, 0.03,  0.15, 0.0, 30, 1500, "silu",  64),
    Design("text",         48, 3, 4, 0.1,  0.025, 0.15, 0.0, 30, 1500, "silu",  64),
    Design("value_means",  32, 3, 4, 0.15, 0.06,  0.25, 0.0, 15,  500, "silu", 256),
    Design("ramps",        32, 1, 4, 0.3,  0.02,  0.5,  0.0, 12,  300, "silu", 256),
    Design("text",         48, 3, 4, 0.1,  0.035, 0.3,  0.0, 20, 2000, "silu", 256),
    Design("value_means",  32, 3, 4, 0.15, 0.04,  0.25, 0.0, 15, 1500, "silu", 256),
    Design("value_means",  64, 3, 4, 0.3,  0.01,  0.3,  0.1, 25, 1200, "relu",  64),
    Design("value_means",  32, 3, 4, 0.15, 0.03,  0.04, 0.0, 25, 1200, "silu",  64),
]
_QUICK_ON_LONG = Design("value_means", 64, 3, 8, 1.5, 0.05, 0.2, 0.0, 6, 700, "silu", 256)
_LONG = [
    Design("value_means",  64, 3,  8, 2.0,  0.04,  0.2,  0.0, 12, 3200, "silu", 256),
    Design("text",         96, 3,  4, 0.5,  0.03,  0.2,  0.0, 10, 2200, "silu", 256),
    Design("ramps",        48, 2,  4, 0.3,  0.025, 0.3,  0.1,  6,  700, "silu", 256),
    Design("text",         64, 3, 12, 4.0,  0.03,  0.15, 0.0, 12, 6000, "sine", 128),
    Design("value_means", 128, 3,  8, 1.0,  0.025, 0.2,  0.0, 30, 6000, "silu", 256),
]
# fmt: on


def ramp_bins(rows: int, columns: int) -> int:
    """Fewer for a table that is short, which would overfit, or wide."""
    return min(56, rows // 100, 512 // columns)


def designs(effort: str, members: int, rows: int) -> list[Design]:
    """A long table supports wider networks and finer waves. Each design gets at least two members."""
    if rows < LONG_TABLE:
        kinds = {"fast": [_QUICK], "balanced": _SHORT[:4], "best": _SHORT}[effort]
    else:
        kinds = {"fast": [_QUICK_ON_LONG], "balanced": _LONG[:4], "best": _LONG}[effort]
    return [for_rows(design, rows) for design in kinds[: max(1, members // 2)]]


def for_rows(design: Design, rows: int) -> Design:
    batch_size = min(design.batch_size, rows, max(16, rows // 16))
    epochs = max(design.epochs, min(_MOST_EPOCHS, math.ceil(design.least_steps * batch_size / rows)))
    return replace(design, batch_size=batch_size, epochs=epochs)


def noise_design(rows: int) -> Design:
    """Of the one small network that learns where the errors are large."""
    return for_rows(Design("text", 16, 3, 4, 0.15, 0.02, 0.5, 0.0, 6, 150), rows)
