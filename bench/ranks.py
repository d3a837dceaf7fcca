"""One CPU process against two on the wide workload, through mpiexec. `batch_size` is each process's.

A contender's variant is its number of processes and of threads in each, as in gpunn-2x1.
"""

import json
import os
import subprocess
import sys
import warnings
from pathlib import Path

from bench import machine
from bench.contenders import NotApplicable
from bench.contenders.estimators import Gpunn, outcome
from bench.trials import CHECKED_ROWS, Job, Sample, Trial, timed
from bench.workloads import TOY_EPOCHS, WORKLOADS, load, relative_error

_EPOCHS = 3  # with fewer, two ranks barely learn


def be_a_rank(rehearse: bool) -> None:
    from mpi4py import MPI
    from sklearn.exceptions import ConvergenceWarning
    from threadpoolctl import threadpool_info

    warnings.simplefilter("ignore", ConvergenceWarning)
    comm = MPI.COMM_WORLD
    workload = WORKLOADS["wide"].toy() if rehearse else WORKLOADS["wide"]
    epochs = 2 * TOY_EPOCHS if rehearse else _EPOCHS
    X, y = load(workload)
    X_shard, y_shard = X[comm.rank :: comm.size].copy(), y[comm.rank :: comm.size].copy()
    model = Gpunn(workload, X, y, "cpu", "auto").estimator(1)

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


def trial(job: Job) -> Trial:
    ranks, threads = job.variant.split("x")
    variables = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    variables["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{variables['PATH']}"  # the wheel's mpiexec
    if job.checkout:
        raise NotApplicable("the processes import this checkout")
    # Under `-m mpi4py` an exception on one rank ends them all.
    command = [
        "mpiexec",
        "-n",
        ranks,
        sys.executable,
        "-m",
        "mpi4py",
        "-m",
        "bench.ranks",
        *["rehearse"] * job.rehearse,
    ]
    yield None
    while True:
        output = subprocess.check_output(command, cwd=machine.ROOT, env=variables, stdin=subprocess.DEVNULL)
        result = json.loads(output.splitlines()[-1])
        if result["ranks"] != int(ranks):
            raise RuntimeError(
                f"mpiexec started {ranks} ranks and mpi4py saw {result['ranks']}: their MPIs differ"
            )
        yield Sample(result["rate"], result["error"], f"{result['engine']}, {result['threads']} BLAS threads")


if __name__ == "__main__":
    be_a_rank(rehearse="rehearse" in sys.argv)
