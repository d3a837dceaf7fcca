"""An estimator's parameters, checked and put into the training loop's terms."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from gpunn import checks
from gpunn.estimators.network_options import NetworkOptions
from gpunn.program.optimizers import SGD, Adam
from gpunn.training.hyperparameters import SCHEDULES, Hyperparameters, Placement

_AUTO_BATCH = 200


@dataclass(frozen=True)
class Settings:
    hidden: tuple[int, ...]
    network: NetworkOptions
    placement: Placement
    hyperparameters: Hyperparameters
    standardize: bool | str  # or "auto"
    early_stopping: bool
    validation_fraction: float
    chose_batch_size: bool
    monotonic_cst: object  # as it was given: reading it takes the data's columns


def read_settings(model: Any, hidden: tuple[int, ...] | None = None) -> Settings:
    """`hidden` takes the place of the model's `hidden_layer_sizes`."""
    sizes = model.hidden_layer_sizes if hidden is None else hidden
    if isinstance(sizes, Iterable) and not isinstance(sizes, str):
        hidden = checks.layer_sizes("hidden_layer_sizes", sizes)
    else:
        hidden = (checks.whole_number("hidden_layer_sizes", sizes),)
    lbfgs = checks.one_of("solver", model.solver, ("adam", "sgd", "lbfgs")) == "lbfgs"
    checks.flag("warm_start", model.warm_start)
    if isinstance(model.standardize, str) and model.standardize != "auto":
        raise ValueError(f"standardize={model.standardize!r} is unknown. Use 'auto', True or False.")
    early_stopping = checks.flag("early_stopping", model.early_stopping) and not lbfgs
    settings = Settings(
        hidden,
        NetworkOptions.read(model._parameters(), len(hidden)),
        Placement.of(model),
        _hyperparameters(model, early_stopping),
        "auto" if model.standardize == "auto" else checks.flag("standardize", model.standardize),
        early_stopping,
        checks.number("validation_fraction", model.validation_fraction, 0, 1),
        model.batch_size != "auto" and not lbfgs,
        model.monotonic_cst,
    )
    if lbfgs:
        unused = {"dropout": any(settings.network.dropout), "weight_decay": model.weight_decay}
        unused |= {"weight_averaging": model.weight_averaging}
        unused |= {"max_grad_norm": model.max_grad_norm, "learning_rate": model.learning_rate == "cosine"}
        if name := next((name for name, given in unused.items() if given), None):
            raise ValueError(f"{name}={getattr(model, name)!r} needs solver='adam' or 'sgd', not 'lbfgs'.")
        if model.engine not in ("auto", "eager"):
            raise ValueError(f"engine={model.engine!r} cannot run solver='lbfgs'. Use engine='auto'.")
    return settings


def _limit(name: str, value: object) -> float:
    return math.inf if value is None else checks.number(name, value, closed="right")


def _hyperparameters(model: Any, early_stopping: bool) -> Hyperparameters:
    rate = checks.number("learning_rate_init", model.learning_rate_init, closed="neither")
    nesterov = checks.flag("nesterovs_momentum", model.nesterovs_momentum)
    sgd = SGD(rate, momentum=model.momentum, nesterov=nesterov, weight_decay=model.weight_decay)
    adam = Adam(
        rate, beta_1=model.beta_1, beta_2=model.beta_2, epsilon=model.epsilon, weight_decay=model.weight_decay
    )
    if isinstance(model.learning_rate, Real):
        raise ValueError(
            f"learning_rate={model.learning_rate!r} is not allowed: as in scikit-learn, it names a schedule. "
            f"Write learning_rate_init={model.learning_rate!r}."
        )
    schedule = checks.one_of("learning_rate", model.learning_rate, SCHEDULES)
    monitor = checks.one_of("monitor", model.monitor, ("score", "loss"))
    evaluations, patience = checks.whole_number("max_fun", model.max_fun), model.n_iter_no_change
    return Hyperparameters(
        sgd if model.solver == "sgd" else adam,
        epochs=checks.whole_number("max_iter", model.max_iter),
        batch_size=_AUTO_BATCH
        if model.batch_size == "auto"
        else checks.whole_number("batch_size", model.batch_size),
        shuffle=checks.flag("shuffle", model.shuffle),
        penalty=checks.number("alpha", model.alpha),
        max_norm=_limit("max_grad_norm", model.max_grad_norm),
        label_smoothing=checks.number("label_smoothing", getattr(model, "label_smoothing", 0.0), 0, 1),
        # As in scikit-learn, only SGD follows invscaling and adaptive.
        schedule=schedule if model.solver == "sgd" or schedule == "cosine" else "constant",
        power_t=checks.number("power_t", model.power_t),
        monitor=monitor if early_stopping else "training",
        tol=checks.number("tol", model.tol),
        patience=math.inf if patience == math.inf else checks.whole_number("n_iter_no_change", patience),
        max_time=_limit("max_time", model.max_time),
        verbose=bool(model.verbose),
        lbfgs_evaluations=evaluations if model.solver == "lbfgs" else 0,
    )
