"""`MLPSearchCV`: a grid or random search whose candidates and folds train together."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Hashable, Iterator, Mapping
from itertools import product
from numbers import Real
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, check_cv
from sklearn.utils import check_consistent_length, indexable
from sklearn.utils.metadata_routing import process_routing
from sklearn.utils.parallel import Parallel, delayed

from gpunn import checks
from gpunn.data.arrays import to_host
from gpunn.errors import warn
from gpunn.estimators import search_metadata
from gpunn.estimators.search_candidates import list_settings, tabulate, unfitted_models
from gpunn.estimators.search_folds import (
    FoldResult,
    ScoredData,
    SearchFold,
    earlier_steps,
    final_step,
    fit_and_score,
    prepare_fold,
    sliceable,
)
from gpunn.estimators.search_metadata import FitKeywords


class MLPSearchCV(GridSearchCV):
    """Stands in for `GridSearchCV` over one of our estimators, or over a Pipeline that ends in one.

    estimator : one of our MLPs, or a Pipeline that ends in one
    param_grid : dict, or a list of them
        Each parameter's values. With `n_iter` they may be distributions. At most 100,000 candidates.
    scoring, refit, cv, verbose, pre_dispatch, error_score, return_train_score : as in `GridSearchCV`
    n_jobs : int or None
        Spreads the stacks through joblib. Leave it unset on one machine.
    n_iter : int or None
        Sample this many candidates, as `RandomizedSearchCV` does.
    random_state : int, RandomState or None
        Seeds that sample.
    """

    def __init__(
        self,
        estimator: Any,
        param_grid: Any,
        *,
        scoring: Any = None,
        n_jobs: int | None = None,
        refit: Any = True,
        cv: Any = None,
        verbose: int = 0,
        pre_dispatch: int | str = "2*n_jobs",
        error_score: float | str = np.nan,
        return_train_score: bool = False,
        n_iter: int | None = None,
        random_state: Any = None,
    ) -> None:
        shared = {"scoring": scoring, "n_jobs": n_jobs, "refit": refit, "cv": cv, "verbose": verbose}
        failures = {"pre_dispatch": pre_dispatch, "error_score": error_score}
        super().__init__(estimator, param_grid, return_train_score=return_train_score, **shared, **failures)
        self.n_iter = n_iter
        self.random_state = random_state

    def _scorers(self) -> Any:
        scoring = self.scoring
        if not isinstance(scoring, list | tuple | set | dict):
            return check_scoring(self.estimator, scoring)
        named = scoring if isinstance(scoring, dict) else {name: name for name in scoring}
        self._check_refit(named)
        return {name: check_scoring(self.estimator, scorer) for name, scorer in named.items()}

    def _check_refit(self, metrics: Mapping[str, Any]) -> None:
        if self.refit is not False and not callable(self.refit) and self.refit not in metrics:
            raise ValueError(
                f"With several metrics, refit={self.refit!r} must be one of {list(metrics)}, or False."
            )

    def fit(self, X: Any, y: Any, *, groups: Any = None, **params: Any) -> Self:
        """Score every candidate on every fold, then refit the best. `params` are weights and metadata."""
        with _callbacks_of(self) as task:
            task.call_on_fit_task_begin(estimator=self, X=X, y=y)
            self._search(X, y, groups, params, task)
            task.call_on_fit_task_end(estimator=self, X=X, y=y)
        return self

    def _search(self, X: Any, y: Any, groups: Any, params: dict[str, Any], task: Any) -> None:
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise ValueError(f"error_score={self.error_score!r} is not allowed. Use a number or 'raise'.")
        settings = list_settings(self.param_grid, self.n_iter, self.random_state)
        models, scorers = unfitted_models(self.estimator, settings), self._scorers()
        scoring = scorers if isinstance(scorers, dict) else {"score": scorers}
        if groups is not None:
            params["groups"] = groups
        if search_metadata.routing_is_on():
            process_routing(self, "fit", **params)  # refuses what nothing has requested
        keywords = [search_metadata.for_candidate(model, earlier_steps(model), params) for model in models]
        rows, targets = indexable(sliceable(X), sliceable(y))
        data = ScoredData(rows, targets, search_metadata.for_scorers(scoring, params))
        check_consistent_length(data.X, keywords[0].weights)
        splits = self._splits(data, params)
        if self.verbose:
            print(f"Fitting {len(models)} candidates on {len(splits)} folds")
        with Parallel(self.n_jobs, pre_dispatch=self.pre_dispatch) as parallel:
            folds = self._prepare(parallel, models, keywords, data, splits)
            with _evaluations(self, task, [fold for own in folds for fold in own]):
                outcomes = self._evaluate(parallel, models, folds, scoring)
        found = dict.fromkeys(
            name for row in outcomes for outcome in row for name in outcome.scores.get("test", ())
        )
        # The metrics by name, if there are several. One function may return them all, as a dict.
        metrics = scorers if isinstance(scorers, dict) else {} if found.keys() <= {"score"} else found
        results = tabulate(settings, outcomes, list(metrics or ["score"]), self.error_score)
        best = self._best(results, metrics)
        if self.refit:
            started, index = time.perf_counter(), best["best_index_"]
            refit, model = task.subcontext(task_name="refit-with-best-params"), clone(models[index])
            refit.call_on_fit_task_begin(estimator=self, X=X, y=y)
            self.best_estimator_ = model.fit(X, y, **keywords[index].whole)
            self.refit_time_ = time.perf_counter() - started
            self.__dict__.pop("feature_names_in_", None)
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_
            refit.call_on_fit_task_end(estimator=self, X=X, y=y)
        self.__dict__.update(
            best, cv_results_=results, n_splits_=len(splits), scorer_=scorers, multimetric_=bool(metrics)
        )

    def score(self, X: Any, y: Any = None, **params: Any) -> Any:
        """The best estimator's score, by `scoring`."""
        return super().score(to_host(X), to_host(y), **params)

    def _splits(self, data: ScoredData, params: dict[str, Any]) -> list[Any]:
        y = to_host(data.y)
        cv = check_cv(self.cv, y, classifier=is_classifier(self.estimator))
        keywords = search_metadata.for_splitter(cv, params)
        splits = list(cv.split(data.X, y, keywords.pop("groups", None), **keywords))
        if not splits:
            raise ValueError(f"cv={self.cv!r} gives no split. Give a number of folds, or a splitter.")
        return splits

    def _prepare(
        self,
        parallel: Any,
        models: list[Any],
        keywords: list[FitKeywords],
        data: ScoredData,
        splits: list[Any],
    ) -> list[list[SearchFold]]:
        """Each candidate's folds. Candidates with the same earlier steps share them, fitted once a fold."""
        keys = [(joblib.hash(earlier_steps(model)), id(own.weights)) for model, own in zip(models, keywords)]
        distinct = {key: (earlier_steps(model), own) for key, model, own in zip(keys, models, keywords)}
        tasks = [
            (steps, own, data, split, self.return_train_score)
            for steps, own in distinct.values()
            for split in splits
        ]
        if any(steps for steps, _ in distinct.values()):
            prepared = iter(parallel(delayed(prepare_fold)(*task) for task in tasks))
        else:
            prepared = (prepare_fold(*task) for task in tasks)
        folds = {key: [next(prepared) for _ in splits] for key in distinct}
        return [folds[key] for key in keys]

    def _evaluate(
        self, parallel: Any, models: list[Any], folds: list[list[SearchFold]], scoring: Any
    ) -> list[list[FoldResult]]:
        stacks: dict[Hashable, list[tuple[int, int]]] = {}
        for split, candidate in product(range(len(folds[0])), range(len(models))):
            last = final_step(models[candidate])
            own = last._settings()
            key = (
                own.hidden,
                own.network.activations,
                own.network.layer_options,
                own.placement,
                own.hyperparameters.batch_size,
                last.solver,
                getattr(last, "loss", ""),
            )
            stacks.setdefault(key, []).append((candidate, split))
        # Stacks differ in cost, so each is shared out among the workers.
        workers = joblib.effective_n_jobs(self.n_jobs)
        pieces = [
            stack[start : start + size]
            for stack in stacks.values()
            for size in [math.ceil(len(stack) / workers)]
            for start in range(0, len(stack), size)
        ]
        if workers == 1:  # one call, in which the stacks share each fold's reading
            pieces = [[pair for piece in pieces for pair in piece]]
        done = parallel(
            delayed(fit_and_score)(
                [final_step(models[c]) for c, _ in piece],
                [folds[c][s] for c, s in piece],
                scoring,
                self.error_score,
            )
            for piece in pieces
        )
        found = {
            pair: outcome for piece, outcomes in zip(pieces, done) for pair, outcome in zip(piece, outcomes)
        }
        if errors := [outcome.error for outcome in found.values() if outcome.error]:
            if len(errors) == len(found):
                raise ValueError(f"All the {len(found)} fits failed. {errors[0]}")
            message = (
                f"{len(errors)} fits failed out of {len(found)}, and score {self.error_score}. {errors[0]}"
            )
            warn(message, FitFailedWarning)
        return [[found[c, s] for s in range(len(folds[0]))] for c in range(len(models))]

    def _best(self, results: dict[str, Any], metrics: Mapping[str, Any]) -> dict[str, Any]:
        if metrics:
            self._check_refit(metrics)
            if not self.refit:
                return {}
        if callable(self.refit):
            index = checks.whole_number("refit's result", self.refit(results), 0)
            return {"best_index_": index, "best_params_": results["params"][index]}
        metric = self.refit if metrics else "score"
        index = int(results[f"rank_test_{metric}"].argmin())
        score = results[f"mean_test_{metric}"][index]
        if np.isnan(score):
            raise ValueError(
                f"No candidate has a {metric!r} on every fold, so none is the best: the scorer failed or "
                "gave "
                "NaN. Pass error_score='raise' to see a failure, or choose another scoring or cv."
            )
        return {"best_index_": index, "best_params_": results["params"][index], "best_score_": score}


class _NoCallbacks:
    """Takes the place of scikit-learn's `CallbackContext` where there are no callbacks, as before its 1.9."""

    def subcontext(self, **details: Any) -> _NoCallbacks:
        return self

    call_on_fit_task_begin = call_on_fit_task_end = subcontext


@contextlib.contextmanager
def _callbacks_of(search: MLPSearchCV) -> Iterator[Any]:
    """The context of the whole fit. The callbacks are set up before, and torn down whatever happens."""
    if not getattr(search, "_skl_callbacks", None):
        yield _NoCallbacks()
        return
    from sklearn.callback._callback_support import callback_management_context

    with callback_management_context(search):
        yield search._init_callback_context(max_subtasks=1 + (search.refit is not False))


@contextlib.contextmanager
def _evaluations(search: MLPSearchCV, fit: Any, folds: list[SearchFold]) -> Iterator[None]:
    """The tasks that `GridSearchCV` reports. The candidates train together, so all begin before any ends."""
    whole = fit.subcontext(task_name="search", max_subtasks=len(folds), sequential_subtasks=False)
    whole.call_on_fit_task_begin(estimator=search)
    tasks = [whole.subcontext(task_name="candidate-split-evaluation", task_id=n) for n in range(len(folds))]
    for task, fold in zip(tasks, folds):
        task.call_on_fit_task_begin(estimator=search, X=fold.prepared[0], y=fold.prepared[1])
    yield
    for task, fold in zip(tasks, folds):
        task.call_on_fit_task_end(estimator=search, X=fold.prepared[0], y=fold.prepared[1])
    whole.call_on_fit_task_end(estimator=search)
