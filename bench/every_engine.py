"""A few steps on every GPU engine and in both forms of `fused`, for compute-sanitizer and ncu to watch."""

import argparse
from typing import Any

import numpy as np

import gpunn
from bench import workloads
from bench.workloads import MODERN, WORKLOADS
from gpunn.engines.cuda.fused.rules import forcing

WAYS = {"eager": "eager", "graph": "graph", "block": "fused", "spread": "fused"}


def train(way: str, layers: tuple[int, ...], batch: int, rows: int, models: int = 1, **options: Any) -> None:
    X, y = workloads.synthetic(workloads.Workload(way, layers, batch, rows))
    kind: Any = gpunn.MLPRegressor if layers[-1] == 1 else gpunn.MLPClassifier
    options |= {"batch_size": batch, "max_iter": 2, "learning_rate": "cosine", "engine": WAYS[way]}
    stack = [kind(hidden_layer_sizes=layers[1:-1], device="cuda", **options) for _ in range(models)]
    with forcing(way):
        gpunn.fit_together(stack, X, y)
    if not np.isfinite([*stack[-1].loss_curve_, *stack[-1].predict(X)]).all():
        raise SystemExit(f"{way} gave numbers that are not finite on {layers}.")
    print(f"{way}: {models} of {layers}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.every_engine", description=__doc__)
    parser.add_argument("--profile", action="store_true", help="only `fused`, on tiny and tabular")
    if parser.parse_args().profile:
        for way, name, steps in (("block", "tiny", 64), ("spread", "tabular", 1)):
            workload = WORKLOADS[name]
            train(way, workload.layers, workload.batch, steps * workload.batch)
        return
    # Odd sizes and a short last batch, which is where a kernel would overrun.
    for way in WAYS:
        train(way, (5, 17, 9, 1), 12, 29)
        train(way, (5, 17, 17, 3), 37, 90, models=3, max_grad_norm=1.0, early_stopping=True, **MODERN)
    for way in ("eager", "graph"):
        train(way, (3, 9, 1), 12, 29, models=2, encoding=gpunn.HashGrid(3, 2, 64, 2, 9))
    train("spread", (515, 130, 3), 12, 29)  # a first layer so wide that it is taken in slices
    train("graph", (512, 17, 35), 40, 200, precision="bfloat16")


if __name__ == "__main__":
    main()
