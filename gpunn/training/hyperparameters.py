"""How and where a model is trained. A checkpoint stores the hyperparameters by name, under "recipe"."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from gpunn import checks
from gpunn.engines.backend import check_device, get_backend
from gpunn.engines.choice import ENGINES
from gpunn.engines.device import PRECISIONS
from gpunn.program.optimizers import OPTIMIZERS, Optimizer

SCHEDULES = ("constant", "invscaling", "adaptive", "cosine")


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
    shuffles_by_key: bool = False  # which a GPU can do itself; the order is then not scikit-learn's

    @property
    def runs_to_end(self) -> bool:
        """The training loss is noisy while a cosine schedule's rate is high, and falls again as that does."""
        return self.schedule == "cosine" and self.monitor == "training"

    def encode(self) -> dict[str, Any]:
        return vars(self) | {"optimizer": {"name": self.optimizer._name, **vars(self.optimizer)}}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Hyperparameters:
        settings = dict(encoded["optimizer"])
        decoded = replace(cls(**encoded), optimizer=OPTIMIZERS[settings.pop("name")](**settings))
        checks.whole_number("epochs", decoded.epochs)
        checks.whole_number("batch_size", decoded.batch_size)
        checks.one_of("schedule", decoded.schedule, SCHEDULES)
        return decoded


@dataclass(frozen=True)
class Placement:
    device: str
    precision: str
    engine: str

    def __post_init__(self) -> None:
        check_device(self.device)
        checks.one_of("precision", self.precision, PRECISIONS)
        checks.one_of("engine", self.engine, ("auto", *ENGINES))

    @classmethod
    def of(cls, model: Any) -> Placement:
        return cls(model.device, model.precision, model.engine)


def settle_here(model: Any) -> None:
    """Let a model that was fitted elsewhere run in this process, which may lack a GPU."""
    engine = getattr(model, "engine", None)
    if get_backend().name == "numpy":
        if str(model.device).startswith("cuda"):
            model.device = "auto"
        if engine in ENGINES and "cpu" not in ENGINES[engine].classes:
            model.engine = "auto"
