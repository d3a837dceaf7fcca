"""Where the `fused` engine stops beating `graph` on a GPU, and what `auto` chooses there."""

import argparse
import sys
import warnings
from dataclasses import replace
from itertools import product
from statistics import median

from sklearn.exceptions import ConvergenceWarning

from bench import machine
from bench.contenders import NotApplicable
from bench.contenders.estimators import Gpunn
from bench.trials import CHECKED_ROWS, enough, timed
from bench.workloads import TOY_EPOCHS, Array, Workload, learned, load, relative_error

STEPS = 200  # in an epoch, whatever the batch


def step_time(contender: Gpunn, y: Array, seconds: float | None) -> float:
    """Microseconds a step, from a long fit less a short one, which takes out the set-up. None rehearses."""
    contender.fit(1)
    if seconds is None:
        contender.fit(TOY_EPOCHS)
        step = 1.0
    else:
        short = median(timed(contender.fit, 1) for _ in range(3))
        epochs, long = enough(contender.fit, (1.5 * short + seconds) / 0.9, short)
        step = 1e6 * (long - short) / ((epochs - 1) * STEPS)
    error = relative_error(contender.outcome(CHECKED_ROWS), y[:CHECKED_ROWS])
    if not learned(error):
        raise SystemExit(f"{contender.engine} did not learn {contender.workload}: relative error {error:.2f}")
    return step


def compare(workload: Workload, seconds: float | None) -> list[str]:
    X, y = load(workload)
    times = {}
    for engine in ("fused", "graph"):
        try:
            times[engine] = step_time(Gpunn(workload, X, y, "cuda", engine), y, seconds)
        except NotApplicable as error:
            print(f"{engine}: {error}", file=sys.stderr)
    auto = Gpunn(workload, X, y, "cuda", "auto")
    auto.fit(1)
    shown = {engine: "ran" if seconds is None else f"{step:.2f}" for engine, step in times.items()}
    loss = f"{times[auto.note] / min(times.values()):.2f}" if seconds and auto.note in times else ""
    return [shown.get("fused", "n/a"), shown.get("graph", "n/a"), auto.note, loss]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.crossover", description=__doc__)
    parser.add_argument("--widths", type=int, nargs="+", default=[32, 64, 128], help="of both hidden layers")
    parser.add_argument("--batches", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--models", type=int, nargs="+", default=[1, 32, 256])
    parser.add_argument("--seconds", type=float, default=0.1, help="of steps, in each timed fit")
    parser.add_argument("--rehearse", action="store_true", help="run at toy sizes, and report no times")
    options = parser.parse_args()
    if min(*options.widths, *options.batches, *options.models, options.seconds) <= 0:
        parser.error("widths, batches, models and seconds must be positive")
    host = machine.describe("cuda")
    if not options.rehearse:
        machine.refuse_simulated(host)
    warnings.simplefilter("ignore", ConvergenceWarning)

    workloads = [
        Workload("crossover", (16, width, width, 1), batch, STEPS * batch, models)
        for models, width, batch in product(options.models, options.widths, options.batches)
    ]
    if options.rehearse:
        workloads = [replace(workloads[0], models=models).toy() for models in (1, 2)]
    header = ["models", "layers", "batch", "fused µs/step", "graph µs/step", "auto chose", "its time / best"]
    print(f"{machine.summary(host)}\n\n| {' | '.join(header)} |\n|{' --- |' * len(header)}")
    for workload in workloads:  # a line at a time, so that a timeout keeps the lines before it
        shape = [str(workload.models), "-".join(map(str, workload.layers)), str(workload.batch)]
        results = compare(workload, None if options.rehearse else options.seconds)
        print(f"| {' | '.join(shape + results)} |", flush=True)


if __name__ == "__main__":
    main()
