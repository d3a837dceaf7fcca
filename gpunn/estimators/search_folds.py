"""The work of a search that runs in joblib's workers: preparing a fold, and fitting and scoring a stack."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sklearn.base import clone
from sklearn.pipeline import Pipeline

from gpunn.data.arrays import as_cupy, on_host, to_host
from gpunn.errors import warn
from gpunn.estimators.fitting import warn_if_unconverged
from gpunn.estimators.inputs import Problem
from gpunn.estimators.own_rows import take
from gpunn.estimators.search_metadata import FitKeywords, Keywords
from gpunn.estimators.together import read_for, train_together
from gpunn.training.fit import ModelFit

Scorers = Mapping[str, Callable[..., Any]]  # each (model, X, y) → a score, or a dict of them


def final_step(model: Any) -> Any:
    return final_step(model[-1]) if isinstance(model, Pipeline) else model


def earlier_steps(model: Any) -> list[tuple[str, Any]]:
    if not isinstance(model, Pipeline):
        return []
    name, last = model.steps[-1]
    return [*model.steps[:-1], *((f"{name}.{inner}", step) for inner, step in earlier_steps(last))]


def sliceable(values: Any) -> Any:
    return values if values is None or on_host(values) else as_cupy(values)


def _length(values: Any) -> int | None:
    if hasattr(values, "shape"):
        return values.shape[0] if values.shape else None
    return len(values) if isinstance(values, Sequence) and not isinstance(values, str) else None


class ScoredData(NamedTuple):
    X: Any
    y: Any
    keywords: dict[str, Keywords]  # by scorer

    def share(self, keywords: Keywords, rows: Any) -> Keywords:
        """What has a value for each row is cut down to `rows`; anything else is passed on whole."""
        return {
            name: take(value, rows) if _length(value) == _length(self.X) else value
            for name, value in keywords.items()
        }

    def part(self, rows: Any) -> ScoredData:
        keywords = {scorer: self.share(own, rows) for scorer, own in self.keywords.items()}
        return ScoredData(take(self.X, rows), take(self.y, rows), keywords)


@dataclass(eq=False)
class SearchFold:
    steps: list[tuple[str, Any]]  # fitted on the training rows alone
    prepared: tuple[Any, Any, Any]  # X after those steps, y and the weights, to train on
    scored: dict[str, ScoredData]  # "test", and perhaps "train", before those steps
    seconds: float = 0.0
    error: Exception | None = None


def prepare_fold(
    steps: list[tuple[str, Any]],
    keywords: FitKeywords,
    data: ScoredData,
    split: tuple[Any, Any],
    scores_training: bool,
) -> SearchFold:
    started = time.perf_counter()
    train, test = (data.part(rows) for rows in split)
    weights = data.share({"weights": keywords.weights}, split[0])["weights"]
    scored = {"test": test, "train": train} if scores_training else {"test": test}
    fold = SearchFold([], (train.X, train.y, weights), scored)
    if steps:
        pipeline = clone(Pipeline(steps))
        try:
            X = pipeline.fit_transform(train.X, train.y, **data.share(keywords.earlier_steps, split[0]))
        except Exception as error:  # it counts against the candidates that have these steps
            fold.error = error
        else:
            fold.steps, fold.prepared = pipeline.steps, (X, train.y, weights)
    fold.seconds = time.perf_counter() - started
    return fold


@dataclass
class FoldResult:
    scores: dict[str, Any]  # by "test" and "train", then by metric; what failed is absent
    fit_time: float
    score_time: float = 0.0
    error: Exception | None = None


def fit_and_score(
    candidates: Sequence[Any], folds: Sequence[SearchFold], scorers: Scorers, error_score: Any
) -> list[FoldResult]:
    """Candidate i on fold i, all together. Each is charged an equal share of the time."""
    started, models = time.perf_counter(), [clone(candidate) for candidate in candidates]
    outcomes = [FoldResult({}, fold.seconds, error=fold.error) for fold in folds]
    problems: dict[SearchFold, Problem] = {}
    fits: dict[int, ModelFit] = {}
    for number, (model, fold) in enumerate(zip(models, folds)):
        if fold.error:
            continue
        try:
            if fold not in problems:
                problems[fold] = read_for([m for m, own in zip(models, folds) if own is fold], fold.prepared)
            fits[number] = model._begin(problems[fold])
        except ValueError as error:
            outcomes[number].error = error
    train_together(list(fits.values()))
    warn_if_unconverged(list(fits.values()))
    share = (time.perf_counter() - started) / len(models)
    for number, (model, fold, outcome) in enumerate(zip(models, folds, outcomes)):
        outcome.fit_time += share
        outcome.error = outcome.error or fits[number].error
        if outcome.error and error_score == "raise":
            raise outcome.error
        whole = Pipeline([*fold.steps, ("gpunn", model)]) if fold.steps else model
        for part, data in () if outcome.error else reversed(fold.scored.items()):
            started = time.perf_counter()
            outcome.scores[part] = _scores(whole, data, scorers, error_score)
            outcome.score_time = time.perf_counter() - started
    return outcomes


def _scores(model: Any, data: ScoredData, scorers: Scorers, error_score: Any) -> dict[str, Any]:
    scores: dict[str, Any] = {}
    for name, scorer in scorers.items():
        keywords = {key: to_host(value) for key, value in data.keywords[name].items()}
        try:  # scikit-learn's scorers take only host arrays
            score = scorer(model, to_host(data.X), to_host(data.y), **keywords)
        except Exception as error:
            if error_score == "raise":
                raise
            warn(f"Scoring failed, so {name} is {error_score}: {error!r}", UserWarning)
        else:
            scores |= score if isinstance(score, dict) else {name: score}
    return scores
