"""The work of a search that runs in joblib's workers: preparing a fold, and fitting and scoring a stack."""

from __future__ import annotations

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sklearn.base import clone
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing

from gpunn.backend.arrays import beside, on_host, to_host
from gpunn.estimators.base import warn_if_unconverged
from gpunn.estimators.together import fit_on_problems, read_for

Scoring = Callable[..., Any]  # (model, X, y, sample_weight=) → a score, or a dict of them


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
    return _safe_indexing(values, rows) if on_host(values) else values[beside(rows, values)]


@dataclass(eq=False)
class Fold:
    steps: list[tuple[str, Any]]  # fitted on the training rows alone
    prepared: tuple[Any, Any, Any]  # X after those steps, y and the weights, to train on
    scored: dict[str, tuple[Any, Any, Any]]  # "test", and perhaps "train": raw X, y and the scorer's weights
    seconds: float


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
    if steps:
        pipeline = clone(Pipeline(steps))
        X = pipeline.fit_transform(X, y, **{name: take(v, split[0]) for name, v in step_parameters.items()})
        steps = pipeline.steps
    return Fold(steps, (X, y, weights), scored, time.perf_counter() - started)


@dataclass
class Outcome:
    scores: dict[str, Any]  # by "test" and "train"; empty where it failed
    fit_time: float
    score_time: float = 0.0
    error: Exception | None = None


def fit_and_score(
    candidates: Sequence[Any], folds: Sequence[Fold], scoring: Scoring, raises: bool
) -> list[Outcome]:
    """Candidate i on fold i, all together. Each is charged an equal share of the time."""
    started, models = time.perf_counter(), [clone(candidate) for candidate in candidates]
    problems = {
        fold: read_for([m for m, own in zip(models, folds) if own is fold], fold.prepared)
        for fold in dict.fromkeys(folds)
    }
    for problem in list(problems.values())[1:]:
        problem.warned = True  # the folds are all of one scale
    jobs = fit_on_problems(models, [problems[fold] for fold in folds])
    warn_if_unconverged(jobs)
    share, outcomes = (time.perf_counter() - started) / len(models), []
    for model, fold, job in zip(models, folds, jobs):
        outcomes.append(outcome := Outcome({}, share + fold.seconds, error=job.error))
        if job.error and raises:
            raise job.error
        if not job.error:
            _score(
                outcome,
                Pipeline([*fold.steps, ("gpunn", model)]) if fold.steps else model,
                fold,
                scoring,
                raises,
            )
    return outcomes


def _score(outcome: Outcome, model: Any, fold: Fold, scoring: Scoring, raises: bool) -> None:
    for name, (X, y, weights) in reversed(fold.scored.items()):
        started = time.perf_counter()
        try:  # scikit-learn's scorers take only host arrays
            outcome.scores[name] = scoring(
                model, to_host(X), y, **({} if weights is None else {"sample_weight": weights})
            )
        except Exception as error:
            if raises:
                raise
            warnings.warn(
                f"Scoring failed, so this {name} score is error_score: {error!r}", UserWarning, stacklevel=2
            )
        outcome.score_time = time.perf_counter() - started
