"""How long a GPU would wait for Python between two epochs. It needs no card.

The fit runs on a stand-in for a GPU's engine, which computes nothing, copies each epoch's tables as an upload
would, and does the work that it is given for the meantime. The gap is the host's CPU time from the moment
an epoch's totals are back to the next one's first launch. The rest of the host's work overlaps the device's.
"""

import argparse
import importlib
import json
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

# The layers, the batch, the rows and the models of two workloads. No import of bench: a baseline has its own.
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

    def totals(self) -> Any:
        while self._work:
            self._work.pop()()
        totals = np.full((self.models, 3), 1e6 / len(self.launches))  # a loss that keeps falling
        self.ends.append(time.thread_time())
        return totals

    def wait(self) -> None: ...

    def close(self) -> None: ...


def measure(case: str) -> dict[str, float]:
    """Milliseconds an epoch, for whichever gpunn this process imports."""
    import gpunn

    (features, *hidden), batch, rows, models = CASES[case]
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
    (gpunn.MLPEnsembleRegressor(model, models) if models > 1 else model).fit(X, X[:, 0])
    (engine,) = engines
    gaps = np.subtract(engine.launches[1:], engine.ends[:-1])
    return {"gap": 1e3 * median(gaps), "whole": 1e3 * median(np.diff(engine.launches))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout of gpunn")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure", choices=CASES, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(options.measure)))
        return
    from bench.machine import in_checkout
    from bench.report import markdown

    checkouts = {"gpunn": Path(__file__).parent.parent}
    checkouts |= {"baseline": options.baseline} if options.baseline else {}
    lines = [["workload", "code", "gap, ms", "all the host's work, ms", "gap against gpunn's"]]
    for case in CASES:
        rounds = [
            {name: in_checkout(path, __file__, "--measure", case) for name, path in checkouts.items()}
            for _ in range(options.rounds)
        ]
        for name in checkouts:
            gap, whole = (median(one[name][key] for one in rounds) for key in ("gap", "whole"))
            ratio = median(one[name]["gap"] / one["gpunn"]["gap"] for one in rounds)
            lines.append([case, name, f"{gap:.3f}", f"{whole:.3f}", f"{ratio:.1f}"])
    print(markdown(lines))


if __name__ == "__main__":
    main()
