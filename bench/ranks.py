"""One CPU rank against two on the wide workload, through mpiexec. `batch_size` is each rank's.

It reports ratios only. The workload's rows/s are bench.compare's to give.
"""

import argparse
import json
import os
import subprocess
import sys
import warnings
from pathlib import Path
from statistics import median
from typing import Any

from bench import machine
from bench.contenders.estimators import Gpunn, outcome
from bench.report import markdown
from bench.trials import CHECKED_ROWS, timed
from bench.workloads import TOY_EPOCHS, WORKLOADS, learned, load, relative_error


def be_a_rank(options: argparse.Namespace) -> None:
    from mpi4py import MPI
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_info

    warnings.simplefilter("ignore", ConvergenceWarning)
    comm = MPI.COMM_WORLD
    workload = WORKLOADS["wide"].toy() if options.rehearse else WORKLOADS["wide"]
    epochs = 2 * TOY_EPOCHS if options.rehearse else options.epochs
    X, y = load(workload)
    X_shard, y_shard = X[comm.rank :: comm.size].copy(), y[comm.rank :: comm.size].copy()
    model = Gpunn(workload, X, y, "cpu", options.engine).estimator(1)

    def fit(epochs: int) -> None:
        model.set_params(max_iter=epochs).fit(X_shard, y_shard, comm=comm)
        comm.Barrier()

    fit(epochs)  # the same fit, so that whatever engine it takes is loaded
    rate = workload.rows * epochs / timed(fit, epochs)
    if comm.rank == 0:
        error = relative_error(outcome([model], X[:CHECKED_ROWS], False), y[:CHECKED_ROWS])
        threads = max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")
        found = {"ranks": comm.size, "threads": threads, "engine": model.engine_}
        print(json.dumps(found | {"rate": rate, "error": error}))


def launch(ranks: int, threads: int) -> dict[str, Any]:
    variables = machine.environment("cpu")
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"  # the wheel's mpiexec
    # Under `-m mpi4py` an exception on one rank ends them all.
    command = ["mpiexec", "-n", str(ranks), sys.executable, "-m", "mpi4py", "-m", "bench.ranks", "--as-rank"]
    output = subprocess.check_output([*command, *sys.argv[1:]], cwd=machine.ROOT, env=variables)
    result = dict(json.loads(output.splitlines()[-1]))
    if result["ranks"] != ranks:
        raise SystemExit(
            f"mpiexec started {ranks} ranks and mpi4py saw {result['ranks']}: their MPIs differ."
        )
    if not learned(result["error"]):
        raise SystemExit(f"{ranks} ranks did not learn: {result['error']:.2f} of a constant guess's error.")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ranks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=3, help="with fewer, two ranks barely learn")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--rehearse", action="store_true", help="run at a toy size, and report no times")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if min(options.rounds, options.epochs) < 1:
        parser.error("--rounds and --epochs must be at least 1")
    if options.as_rank:
        be_a_rank(options)
        return

    half = max(1, machine.cores() // 2)
    layouts = [(1, half), (1, 2 * half), (2, half)]  # the second rank against none, and against more threads
    rounds = [
        [launch(*layout) for layout in layouts] for _ in range(1 if options.rehearse else options.rounds)
    ]
    baseline = median(results[0]["rate"] for results in rounds)
    lines = [["ranks", "BLAS threads each", "engine", "speed ratio", "min to max"]]
    for results in zip(*rounds, strict=True):
        ratios = sorted(result["rate"] / baseline for result in results)
        figures = [f"{median(ratios):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"]
        setup = [str(results[0][key]) for key in ("ranks", "threads", "engine")]
        lines.append(setup + (["rehearsed", ""] if options.rehearse else figures))
    print(f"{machine.summary(machine.probe('cpu'))}\n\n{markdown(lines)}")


if __name__ == "__main__":
    main()
