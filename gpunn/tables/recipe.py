"""The members of a table model: a short rule on the effort and the table's size."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

EFFORTS = {"fast": 2, "balanced": 12, "best": 48}  # with their members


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
    least_steps: int
    activation: str = "silu"
    batch_size: int = 256


_SMOOTH = Design("text", 48, 3, 4, 0.1, 0.05, 0.3, 0.0, 20, 700)
_DETAILED = Design("value_means", 32, 3, 4, 0.15, 0.06, 0.25, 0.0, 15, 500)
_RAMPED = Design("ramps", 32, 3, 4, 0.3, 0.025, 0.5, 0.1, 12, 450)


def ramp_bins(rows: int, columns: int) -> int:
    """Fewer for a table that is short, which would overfit, or wide."""
    return min(56, rows // 100, 512 // columns)


def designs(effort: str, members: int, rows: int, generator: np.random.RandomState) -> list[Design]:
    kinds = [_DETAILED] if effort == "fast" else [_DETAILED, _SMOOTH, _RAMPED]
    return [for_rows(design, rows) for design in kinds[: max(1, members // 2)]]


def for_rows(design: Design, rows: int) -> Design:
    batch_size = min(256, rows, max(16, rows // 16))
    epochs = max(design.epochs, min(60, math.ceil(design.least_steps * batch_size / rows)))
    return replace(design, batch_size=batch_size, epochs=epochs)


def noise_design(rows: int) -> Design:
    """Of the one small network that learns where the errors are large."""
    return for_rows(Design("text", 16, 3, 4, 0.15, 0.02, 0.5, 0.0, 6, 150), rows)
