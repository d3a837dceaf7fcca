"""`set_params` in the middle of a run, in a callback or before `resume`: what can change is followed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from gpunn.errors import warn
from gpunn.estimators.settings import Settings
from gpunn.training.fit import ModelFit

IN_LBFGS = ("max_time", "verbose", "warm_start")
IN_CALLBACK = (
    *("learning_rate_init", "learning_rate", "power_t", "momentum", "nesterovs_momentum"),
    *("beta_1", "beta_2", "epsilon", "alpha", "weight_decay", "max_grad_norm", "dropout", "label_smoothing"),
    *(
        "weight_averaging",
        "batch_size",
        "shuffle",
        "max_iter",
        "max_fun",
        "tol",
        "n_iter_no_change",
        *IN_LBFGS,
    ),
)
ON_RESUME = (*IN_CALLBACK, "device", "engine", "precision")


def changed(before: dict[str, Any], now: dict[str, Any]) -> dict[str, Any]:
    """The present values of the parameters that differ."""
    return {
        name: now[name]
        for name, value in before.items()
        if name in now and now[name] is not value and not are_equal(now[name], value)
    }


def are_equal(a: Any, b: Any) -> bool:
    try:
        return bool(a == b)
    except ValueError:  # arrays
        return repr(a) == repr(b)


def refuse_fixed(before: dict[str, Any], now: dict[str, Any], allowed: Collection[str], when: str) -> None:
    for name, value in changed(before, now).items():
        if name.removeprefix("estimator__") not in allowed:
            raise ValueError(
                f"{name} was changed from {before[name]!r} to {value!r} {when}, but is fixed for "
                f"the whole run. Set it back, or start a new fit. What can change: {', '.join(allowed)}."
            )


def follow(settings: Settings, fit: ModelFit, warns_if_over: bool = False) -> None:
    before = fit.hyperparameters
    wanted = replace(settings.hyperparameters, loss_scale=before.loss_scale, monitor=before.monitor)
    if type(wanted.optimizer) is not type(before.optimizer):
        raise ValueError(
            f"solver={wanted.optimizer._name!r} cannot take up a run of {before.optimizer._name!r}. Set "
            "it back."
        )
    fit.state.dropout, fit.state.weight_averaging = (
        settings.network.dropout,
        settings.network.weight_averaging,
    )
    was_over = fit.run.ended
    if wanted != before:
        fit.change(wanted)
        if warns_if_over and was_over and fit.run.ended and replace(wanted, verbose=before.verbose) != before:
            warn(
                f"This run had ended at epoch {fit.state.progress.epochs}, and the new parameters do not "
                "change that, so resume trains nothing. To train on, use warm_start=True and fit."
            )
