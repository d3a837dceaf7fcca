"""A stack: models of one architecture, whose buffers have a leading axis for the model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from gpunn.program.architecture import Architecture
from gpunn.program.ops import Setting
from gpunn.program.parameters import Array, Layout

OWN_UNITS = ("output_shift", "output_scale", "delta_factor")


@dataclass
class Stack:
    """M models of one architecture. `parameters` and `moments` are on the device, all else on the host."""

    architecture: Architecture
    layout: Layout
    parameters: Array  # (M, P)
    precision: str = "float32"  # of the products' operands
    optimizer: str | None = None
    moments: Array = (
        None  # (moments, M, P): the optimizer's, any `Architecture.signs`, and any moving average
    )
    settings: Array = None
    dropout: Array = None  # (M, L − 1) rates
    input_scaling: Array = None  # (M, 2, inputs): the gather gives (x − [0]) · [1]
    target_scaling: Array = None  # (M, 2, targets), likewise
    # (M, 3, K), for a loss that sees the data's own units: it is given [0] + [1] · u, and δ is multiplied by
    # [2]
    own_units: Array = None
    first_row: int = 0  # where this process's rows start in a batch that several share
    all_reduce: Callable[[Array], None] | None = None  # sums a buffer over the processes, in place
    score_scale: Array = None  # (M, K): what each output's squared error counts for in the score
    gradient_weight: float = 0.0  # if any, each row's targets are followed by its `y_gradients`

    @property
    def models(self) -> int:
        return len(self.parameters)

    @property
    def dtype(self) -> np.dtype[Any]:
        return cast("np.dtype[Any]", self.parameters.dtype)

    @property
    def penalised(self) -> bool:
        return bool(self.settings[:, Setting.PENALTY].any())

    @property
    def clipped(self) -> bool:
        return bool(np.isfinite(self.settings[:, Setting.MAX_NORM]).any())

    @property
    def averages(self) -> bool:
        return bool(np.count_nonzero(self.settings[:, Setting.AVERAGING]))

    def constant(self, name: str) -> Array:
        """A map's `Constant`, (M, K) in float64 on the host."""
        if name in OWN_UNITS:
            return self.own_units[:, OWN_UNITS.index(name)]
        if name == "inverse_loss_factor":
            return self.own_units[:, 1, :1] / self.own_units[:, 2, :1]
        if name == "score_scale":
            return self.score_scale
        units = self.architecture.sizes[0 if name == "feature_numbers" else -1]
        values = self.architecture.loss_parameter if name == "loss_parameter" else np.arange(units)
        return np.full((self.models, units), values, np.float64)

    def drops(self, layer: int) -> bool:
        return self.dropout is not None and bool(self.dropout[:, layer - 1].any())
