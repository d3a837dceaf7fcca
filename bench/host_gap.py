"""How long a GPU would wait for Python between two epochs. It needs no card.

The fit runs on a stand-in for a GPU's engine, which computes nothing, copies each epoch's tables as an upload
would, and does the work that it is given for the meantime. The gap is the host's CPU time from the moment
an epoch's totals are back to the next one's first launch. The rest of the host's work overlaps the device's.
"""

import importlib
import time
import warnings
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

from bench.trials import Job, Sample, Trial

# The layers, the batch, the rows and the models of two workloads.
CASES = {"tiny": ((8, 32, 32), 32, 20_000, 1), "many-1024": ((16, 64, 64), 128, 20_000, 1024)}
EPOCHS = 12


class IdleEngine:
    steps_per_call, skips_stopped = 1 << 30, False

    def __init__(self, task: Any) -> None:
        self.models = task.stack.models
        self.launches: list[float] = []
        self.ends: list[float] = []
        self._work: list[Callable[[], None]] = []
        self._uploaded: list[Any] = []

    def start_epoch(self, epoch: Any) -> None:
        tables = [epoch.order.shuffles, epoch.order.walks, epoch.plan]
        self._uploaded = self._uploaded or [table.copy() for table in tables]
        for copy, table in zip(self._uploaded, tables, strict=True):
            copy[...] = table

    def meanwhile(self, plan_next: Callable[[], Any]) -> None:
        self._work.append(plan_next)

    def run(self, first_step: int, n_steps: int) -> None:
        self.launches.append(time.thread_time())

    def do_host_work(self) -> None:
        while self._work:
            self._work.pop()()

    def totals(self) -> Any:
        self.do_host_work()
        totals = np.full((self.models, 3), 1e6 / len(self.launches))  # a loss that keeps falling
        self.ends.append(time.thread_time())
        return totals

    def wait(self) -> None: ...

    def close(self) -> None: ...


def trial(job: Job) -> Trial:
    import gpunn

    (features, *hidden), batch, rows, models = CASES[job.workload]
    rows, models = (4 * batch, min(models, 3)) if job.rehearse else (rows, models)
    engines: list[IdleEngine] = []

    def build_engine(name: str, device: Any, task: Any) -> tuple[str, IdleEngine]:
        engines.append(IdleEngine(task))
        return "eager", engines[-1]

    vars(importlib.import_module("gpunn.training.trainer"))["build_engine"] = build_engine
    warnings.simplefilter("ignore")
    X = np.random.default_rng(0).normal(size=(rows, features)).astype(np.float32)
    model: Any = gpunn.MLPRegressor(
        hidden_layer_sizes=hidden, batch_size=batch, max_iter=EPOCHS, random_state=0, device="cpu"
    )
    yield None
    while True:
        (gpunn.MLPEnsembleRegressor(model, models) if models > 1 else model).fit(X, X[:, 0])
        engine = engines.pop()
        gaps, whole = np.subtract(engine.launches[1:], engine.ends[:-1]), np.diff(engine.launches)
        yield Sample(
            1e3 * median(gaps), None, f"all the host's work in an epoch: {1e3 * median(whole):.2f} ms"
        )
