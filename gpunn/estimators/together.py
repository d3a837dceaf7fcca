"""Fitting many estimators at once, in stacks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import FitFailedWarning

from gpunn.data import labels
from gpunn.data.arrays import device_of
from gpunn.engines.device import explaining_memory_errors
from gpunn.errors import warn
from gpunn.estimators.base import BaseMLP
from gpunn.estimators.fitting import warn_if_unconverged
from gpunn.estimators.inputs import Problem
from gpunn.estimators.model import Given
from gpunn.estimators.own_rows import Arrays, count_rows, read_rows, take_rows
from gpunn.program.parameters import Array
from gpunn.training.fit import ModelFit
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members, snapshot

Model = TypeVar("Model", bound=BaseMLP)


def check_ours(name: str, model: object) -> None:
    if not isinstance(model, BaseMLP):
        raise ValueError(
            f"{name} is a {type(model).__module__}.{type(model).__qualname__}, which gpunn cannot train. "
            "Use gpunn.MLPClassifier or gpunn.MLPRegressor."
        )


def read_for(models: Sequence[BaseMLP], training: Arrays) -> Problem:
    """Read the data once, as the strictest of these models would."""
    reader = min(models, key=lambda model: (model.missing_targets == "ignore", model.precision == "float64"))
    return reader._read(Given(training), reader._continues_fit())


def train_together(fits: Sequence[ModelFit]) -> None:
    """Each model is given its fit's result, unless that diverged or Ctrl-C came before its first step."""
    try:
        fit_members(fits, FitHooks(independent=True))
    finally:
        for fit in fits:
            if fit.is_usable:
                fit.model._conclude([fit], warns=False)


def fit_together(
    models: Iterable[Model], X: Any, y: Any, sample_weight: Any = None, *, rows: Iterable[Any] | None = None
) -> list[Model]:
    """Fit these estimators in place, and return them. Each ends as if it had been fitted alone.

    `rows` gives each model rows of its own: their positions in X, a mask, a slice, or None for all.
    Models that share their layers, loss, solver, batch size, device, precision, engine and `early_stopping`
    train as one stack. One that diverges is named in a `FitFailedWarning` and left as it was.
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
    before, fits = [snapshot(model) for model in listed], []
    try:
        with device_of(X), explaining_memory_errors():
            if rows is None:
                problem = read_for(listed, (X, y, sample_weight))
                fits = [model._begin(problem) for model in listed]
            else:
                fits = _begin_on_own_rows(listed, (X, y, sample_weight), read_rows(rows, len(listed), X))
            train_together(fits)
    finally:
        for put_back, fit in zip_longest(before, fits):
            if not fit or not fit.is_usable:
                put_back()
    for number, fit in enumerate(fits):
        if fit.error:
            warn(f"models[{number}] was left as it was. {fit.error}", FitFailedWarning)
    warn_if_unconverged(fits)
    return listed


def _begin_on_own_rows(models: Sequence[BaseMLP], training: Arrays, rows: list[Array]) -> list[ModelFit]:
    """The models share the data, and each has an index into it."""
    try:
        whole = read_for(models, training)
    except ValueError as error:  # perhaps over a row that no model takes
        used = np.unique(np.concatenate(rows))
        if len(used) == count_rows(training[0]) or count_rows(training[0]) != count_rows(training[1]):
            raise
        try:
            return _begin_on_own_rows(
                models, take_rows(training, used), [used.searchsorted(own) for own in rows]
            )
        except ValueError as among_used:
            raise ValueError(f"Among the {len(used)} rows that any model takes: {among_used}") from error
    fits = []
    for number, (model, own) in enumerate(zip(models, rows)):
        problem = replace(whole, rows=whole.rows.subset(own.astype(np.int32)))
        try:
            if whole.classes is not None and not labels.rows_by_class(problem.rows, len(whole.classes)).all():
                problem = read_for([model], take_rows(training, own))  # alone, it would have fewer classes
            fits.append(model._begin(problem))
        except ValueError as error:
            raise ValueError(f"models[{number}], on its {len(own)} rows: {error}") from error
    return fits
