"""Fitting many estimators at once, in stacks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning

from gpunn.data.arrays import device_of
from gpunn.engines.device import explaining_memory_errors
from gpunn.errors import warn
from gpunn.estimators.base import BaseMLP
from gpunn.estimators.fitting import warn_if_unconverged
from gpunn.estimators.inputs import Problem
from gpunn.estimators.starting import read_problem
from gpunn.model import Given, put_back
from gpunn.training.fit import ModelFit
from gpunn.training.loop import FitHooks, train

Model = TypeVar("Model", bound=BaseMLP)


def check_ours(name: str, model: object) -> None:
    if not isinstance(model, BaseMLP):
        raise ValueError(
            f"{name} is a {type(model).__module__}.{type(model).__qualname__}, which gpunn cannot train. "
            "Use gpunn.MLPClassifier or gpunn.MLPRegressor."
        )


def read_for(models: Sequence[BaseMLP], training: tuple[Any, Any, Any]) -> Problem:
    """Read the data once, as the strictest of these models would."""
    reader = min(models, key=lambda model: (model._ignores_missing, model.precision == "float64"))
    return read_problem(reader, Given(training), reader._continues_fit())


def train_together(fits: Sequence[ModelFit]) -> None:
    """Each model is given its fit's result, unless that diverged or Ctrl-C came before its first step."""
    try:
        train(fits, FitHooks(independent=True))
    finally:
        for fit in fits:
            if fit.engine and not fit.error:
                fit.model._conclude([fit], warns=False)


def fit_together(models: Iterable[Model], X: Any, y: Any, sample_weight: Any = None) -> list[Model]:
    """Fit these estimators in place, and return them. Each ends as if it had been fitted alone.

    Those that share layer sizes, activation, loss, solver, batch size, device, precision, engine and
    `early_stopping` train as one stack.
    One that diverges is named in a `FitFailedWarning` and left as it was.
    """
    if not isinstance(models, Iterable):
        raise ValueError(f"models is a {type(models).__name__}. Give a list of estimators.")
    listed = list(models)
    if not listed:
        raise ValueError("models is empty. Give a list of gpunn.MLPClassifier or of gpunn.MLPRegressor.")
    for number, model in enumerate(listed):
        check_ours(f"models[{number}]", model)
        if is_classifier(model) != is_classifier(listed[0]):
            raise ValueError(
                f"models[0] and models[{number}] mix classifiers and regressors. Fit each kind apart."
            )
        model._settings()
    if len(set(map(id, listed))) < len(listed):
        raise ValueError(
            "models holds the same estimator twice. Give each place its own, with sklearn.base.clone."
        )
    before, fits = [dict(vars(model)) for model in listed], []
    try:
        with device_of(X), explaining_memory_errors():
            problem = read_for(listed, (X, y, sample_weight))
            fits = [model._begin(problem) for model in listed]
            train_together(fits)
    finally:
        for model, attributes, fit in zip_longest(listed, before, fits):
            if not fit or not fit.engine or fit.error:
                put_back(model, attributes)
    for number, fit in enumerate(fits):
        if fit.error:
            warn(f"models[{number}] was left as it was. {fit.error}", FitFailedWarning)
    warn_if_unconverged(fits)
    return listed
