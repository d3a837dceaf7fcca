"""Where and how a model runs: its `device`, `precision` and `engine`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from gpunn import checks
from gpunn.engines.backend import check_device, get_backend
from gpunn.engines.choice import ENGINES
from gpunn.engines.device import PRECISIONS
from gpunn.engines.numba.rules import has_numba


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
    """Let a model that was fitted elsewhere run in this process, which may lack CuPy or Numba."""
    engine = getattr(model, "engine", None)
    if get_backend().name == "numpy":
        if str(model.device).startswith("cuda"):
            model.device = "auto"
        if engine in ENGINES and "cpu" not in ENGINES[engine].classes:
            model.engine = "auto"
    if engine == "compiled" and not has_numba():
        model.engine = "auto"
