"""L-BFGS: SciPy's minimiser over the loss and gradient of our back end, which take the rows in chunks."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.engines.device import Device
from gpunn.layers.architecture import Array
from gpunn.training.job import Job
from gpunn.training.passes import FullGradient
from gpunn.training.ranks import Ranks
from gpunn.training.stacking import stack_of, target_scaling


def minimise(job: Job, device: Device, ranks: Ranks, callback: Callable[[], object] | None) -> None:
    from scipy import optimize

    state, recipe, started = job.state, job.recipe, time.perf_counter()
    # The line search lives on the loss's last digits, so float64 data is not rounded first.
    precision = (
        "float64" if any(ranks.gather(job.rows.data.X.dtype == np.float64)) else state.parameters.dtype.name
    )
    stack = stack_of([replace(state, target_scaling=target_scaling(job))], device, precision)
    full = FullGradient(stack, device, job.rows, ranks)
    penalties = recipe.penalty * state.architecture.layout.is_weight()
    state.optimizer, state.moments = None, None

    def objective(parameters: Array) -> tuple[float, Array]:
        loss, gradient = full(parameters)
        pull = penalties * parameters
        return (recipe.loss_scale * loss + pull @ parameters / 2) / full.weight, (
            gradient + pull
        ) / full.weight

    def keep(result: Any) -> None:
        state.parameters[...], state.progress.best_loss = result.x, float(result.fun)
        job.engine = "eager"

    def after_iteration(intermediate_result: Any) -> None:
        keep(intermediate_result)
        state.progress.epochs += 1
        if recipe.verbose and not ranks.rank:
            print(f"Iteration {state.progress.epochs}, loss = {state.progress.best_loss:.8f}")
        stops = bool(callback and callback()) or time.perf_counter() - started >= recipe.max_time
        if any(ranks.gather(stops)):
            job.run.ended = "callback"
            raise StopIteration

    limits = {"maxfun": recipe.lbfgs_evaluations, "maxiter": recipe.epochs, "gtol": recipe.tol}
    try:
        with np.errstate(all="ignore"):
            start = state.parameters.astype(np.float64)
            result = optimize.minimize(
                objective, start, method="L-BFGS-B", jac=True, callback=after_iteration, options=limits
            )
            keep(result)
    finally:
        full.close()
    if not (np.isfinite(result.fun) and np.isfinite(state.parameters).all()):
        job.diverge()
    job.run.ended = job.run.ended or ("converged", "epochs", "stalled")[min(result.status, 2)]
