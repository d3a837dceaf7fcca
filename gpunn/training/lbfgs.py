"""L-BFGS: SciPy's minimiser over the loss and gradient of our back end, which take the rows in chunks."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

from gpunn.engines.device import Device
from gpunn.program.monotonic import projected
from gpunn.program.parameters import Array
from gpunn.training.fit import ModelFit
from gpunn.training.passes import FullGradient
from gpunn.training.stacking import ready_to_train, stack_of

_SCIPYS_FTOL = 1e7 * float(np.finfo(float).eps)


def minimise(fit: ModelFit, device: Device, between: Callable[[], object]) -> None:
    """`between` runs after each iteration, and may end the run."""
    from scipy import optimize

    state, hyper, started = fit.state, fit.hyperparameters, time.perf_counter()
    # The line search lives on the loss's last digits, so float64 data is not rounded first.
    precision = (
        "float64" if fit.rows.total(fit.rows.data.X.dtype == np.float64) else state.parameters.dtype.name
    )
    stack = ready_to_train(stack_of([state], device, precision), [fit])
    full = FullGradient(stack, device, fit.rows)
    penalties = hyper.penalty * state.architecture.layout.is_weight()
    factor = state.loss_factor or 1.0
    state.optimizer = state.moments = state.averaging = None

    def objective(parameters: Array) -> tuple[float, Array]:
        loss, gradient = full(parameters)
        pull = penalties * parameters
        value = hyper.loss_scale * factor * loss + pull @ parameters / 2
        return value / full.weight, (gradient + pull) / full.weight

    def keep(result: Any) -> None:
        state.parameters = result.x.astype(state.parameters.dtype)
        state.progress.best_loss = float(result.fun) / factor
        fit.engine = "eager"

    def after_iteration(intermediate_result: Any) -> None:
        keep(intermediate_result)
        state.progress.epochs += 1
        fit.say(f"Iteration {state.progress.epochs}, loss = {state.progress.best_loss:.8f}")
        between()
        if fit.rows.total(time.perf_counter() - started >= fit.hyperparameters.max_time):
            fit.run.ended = "time"
        if fit.run.ended:
            raise StopIteration

    limits = {"maxfun": hyper.lbfgs_evaluations, "maxiter": hyper.epochs, "gtol": hyper.tol}
    limits["ftol"] = min(hyper.tol, _SCIPYS_FTOL)  # or that would end a fit that asked for more
    try:
        with np.errstate(all="ignore"):
            start = state.parameters.astype(np.float64)
            signs, bounds = state.architecture.signs, None
            if signs is not None:
                bounds = optimize.Bounds(*(projected(end, signs) for end in (-np.inf, np.inf)))
            result = optimize.minimize(
                objective,
                start,
                method="L-BFGS-B",
                jac=True,
                bounds=bounds,
                callback=after_iteration,
                options=limits,
            )
            keep(result)
    finally:
        full.close()
    if not (np.isfinite(result.fun) and np.isfinite(state.parameters).all()):
        fit.diverge()
    fit.run.ended = fit.run.ended or ("converged", "epochs", "stalled")[min(result.status, 2)]
