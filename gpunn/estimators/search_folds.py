"""The work of a search that runs in joblib's workers: preparing a fold, and fitting and scoring a stack."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from gpunn.data.arrays import on_host, to_device_of, to_host
from gpunn.errors import warn
from gpunn.estimators.base import warn_if_unconverged
from gpunn.estimators.inputs import Problem
from gpunn.estimators.together import read_for, train_together
from gpunn.training.job import Job
from gpunn.training.ranks import ALONE

Scorers = Mapping[str, Callable[..., Any]]  # each (model, X, y) → a score, or a dict of them


def final_step(model: Any) -> Any:
    return final_step(model[-1]) if isinstance(model, Pipeline) else model


def earlier_steps(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, Pipeline):
        return []
    name, last = model.steps[-1]
    return [*model.steps[:-1], *((f"{name}.{inner}", step) for inner, step in earlier_steps(last))]


def take(values: Any, rows: Any) -> Any:
    if values is None:
        return None
    return _safe_indexing(values, rows) if on_host(values) else values[to_device_of(rows, values)]


@dataclass(eq=False)
class Fold:
    steps: list[tuple[str, Any]]  # fitted on the training rows alone
    prepared: tuple[Any, Any, Any]  # X after those steps, y and the weights, to train on
    scored: dict[str, tuple[Any, Any, Any]]  # "test", and perhaps "train": raw X, y and the scorer's weights
    seconds: float = 0.0
    error: Exception | None = None


def prepare_fold(
    steps: list[tuple[str, Any]],
    data: tuple[Any, Any, Any, Any],
    split: tuple[Any, Any],
    step_parameters: Mapping[str, Any],
    scores_training: bool,
) -> Fold:
    """`data` is X, y, the weights to train with and those to score with."""
    started = time.perf_counter()
    (X, y, weights, score_weights), test = ([take(values, rows) for values in data] for rows in split)
    scored = {"test": (test[0], to_host(test[1]), to_host(test[3]))}
    if scores_training:
        scored["train"] = X, to_host(y), to_host(score_weights)
    fold = Fold([], (X, y, weights), scored)
    if steps:
        pipeline = clone(Pipeline(steps))
        try:
            X = pipeline.fit_transform(
                X, y, **{name: take(v, split[0]) for name, v in step_parameters.items()}
            )
        except Exception as error:  # it counts against the candidates that have these steps
            fold.error = error
        fold.steps, fold.prepared = pipeline.steps, (X, y, weights)
    fold.seconds = time.perf_counter() - started
    return fold


@dataclass
class Outcome:
    scores: dict[str, Any]  # by "test" and "train", then by metric; what failed is absent
    fit_time: float
    score_time: float = 0.0
    error: Exception | None = None


def fit_and_score(
    candidates: Sequence[Any], folds: Sequence[Fold], scorers: Scorers, error_score: Any
) -> list[Outcome]:
    """Candidate i on fold i, all together. Each is charged an equal share of the time."""
    started, models = time.perf_counter(), [clone(candidate) for candidate in candidates]
    outcomes = [Outcome({}, fold.seconds, error=fold.error) for fold in folds]
    problems: dict[Fold, Problem] = {}
    jobs: dict[int, Job] = {}
    for number, (model, fold) in enumerate(zip(models, folds)):
        if fold.error:
            continue
        try:
            if fold not in problems:
                problems[fold] = read_for([m for m, own in zip(models, folds) if own is fold], fold.prepared)
                problems[fold].warned = len(problems) > 1  # the folds are all of one scale
            jobs[number] = model._begin(problems[fold], ALONE, False)
        except ValueError as error:
            outcomes[number].error = error
    train_together([models[number] for number in jobs], list(jobs.values()))
    warn_if_unconverged(list(jobs.values()))
    share = (time.perf_counter() - started) / len(models)
    for number, (model, fold, outcome) in enumerate(zip(models, folds, outcomes)):
        outcome.fit_time += share
        outcome.error = outcome.error or jobs[number].error
        if outcome.error and error_score == "raise":
            raise outcome.error
        whole = Pipeline([*fold.steps, ("gpunn", model)]) if fold.steps else model
        for part, data in () if outcome.error else reversed(fold.scored.items()):
            started = time.perf_counter()
            outcome.scores[part] = _scores(whole, data, scorers, error_score)
            outcome.score_time = time.perf_counter() - started
    return outcomes


def takes_weights(scorer: Any) -> bool:
    """scikit-learn's scorers all have the keyword; only they know whether their metric does."""
    asks = getattr(scorer, "_accept_sample_weight", None)
    return bool(asks() if asks else "sample_weight" in inspect.signature(scorer).parameters)


def _scores(model: Any, data: tuple[Any, Any, Any], scorers: Scorers, error_score: Any) -> dict[str, Any]:
    X, y, weights = data
    scores: dict[str, Any] = {}
    for name, scorer in scorers.items():
        weighing = {"sample_weight": weights} if weights is not None and takes_weights(scorer) else {}
        try:  # scikit-learn's scorers take only host arrays
            score = scorer(model, to_host(X), y, **weighing)
        except Exception as error:
            if error_score == "raise":
                raise
            warn(f"Scoring failed, so {name} is {error_score}: {error!r}", UserWarning)
        else:
            scores |= score if isinstance(score, dict) else {name: score}
    return scores
