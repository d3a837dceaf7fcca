"""How a model is trained. A checkpoint stores these fields by name, under "recipe"."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpunn import checks
from gpunn.optimizers import OPTIMIZERS, Optimizer

SCHEDULES = ("constant", "invscaling", "adaptive", "cosine")
_NOT_IN_VERSION_1 = ("warmup_steps", "anneals_in_time")


@dataclass(frozen=True)
class Hyperparameters:
    optimizer: Optimizer
    epochs: int
    batch_size: int
    shuffle: bool = True
    penalty: float = 0.0  # α of ½ α ‖weights‖², which each batch divides by its weight
    max_norm: float = math.inf
    label_smoothing: float = 0.0
    loss_scale: float = 1.0  # of the loss as reported, not of its gradient
    schedule: str = "constant"
    power_t: float = 0.5
    monitor: str = "training"  # or the validation's score or loss, whose best epoch is then kept
    tol: float = 0.0
    patience: float = math.inf  # stale epochs that are put up with
    max_time: float = math.inf
    verbose: bool = False
    lbfgs_evaluations: int = 0  # if any, L-BFGS takes the optimizer's place, and an epoch is its iteration
    warmup_steps: int = 0  # over which the rate rises linearly
    anneals_in_time: bool = False  # a cosine schedule also ends by `max_time`

    @property
    def runs_to_end(self) -> bool:
        """The training loss is noisy while a cosine schedule's rate is high, and falls again as that does."""
        return self.schedule == "cosine" and self.monitor == "training"

    def encode(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if value or name not in _NOT_IN_VERSION_1}
        return stored | {"optimizer": {"name": self.optimizer._name, **vars(self.optimizer)}}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Hyperparameters:
        settings = dict(encoded["optimizer"])
        decoded = replace(cls(**encoded), optimizer=OPTIMIZERS[settings.pop("name")](**settings))
        checks.whole_number("epochs", decoded.epochs)
        checks.whole_number("batch_size", decoded.batch_size)
        checks.one_of("schedule", decoded.schedule, SCHEDULES)
        return decoded
