"""`MLPSearchCV`: a grid or random search whose candidates and folds train together."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Mapping
from itertools import product
from numbers import Real
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import clone, is_classifier
from sklearn.exceptions import FitFailedWarning
from sklearn.metrics import check_scoring
from sklearn.model_selection import GridSearchCV, ParameterGrid, ParameterSampler, check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import indexable
from sklearn.utils.parallel import Parallel, delayed

from gpunn import checks
from gpunn.data.arrays import as_cupy, on_host, to_host
from gpunn.errors import warn
from gpunn.estimators.search_folds import (
    Fold,
    Outcome,
    earlier_steps,
    final_step,
    fit_and_score,
    prepare_fold,
    takes_weights,
)
from gpunn.estimators.search_results import tabulate
from gpunn.estimators.together import check_ours


class MLPSearchCV(GridSearchCV):
    """Stands in for `GridSearchCV` over one of our estimators, or over a Pipeline that ends in one.

    With `n_iter`, that many candidates are sampled from `param_grid`, whose values may then be
    distributions, as in `RandomizedSearchCV`. `n_jobs` spreads the stacks through joblib.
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

    def _candidates(self) -> tuple[list[dict[str, Any]], list[Any]]:
        """Every candidate's parameters and its unfitted model, all checked before any training."""
        check_ours("estimator", final_step(self.estimator))
        if self.error_score != "raise" and not isinstance(self.error_score, Real):
            raise ValueError(f"error_score={self.error_score!r} is not allowed. Use a number or 'raise'.")
        grids = [self.param_grid] if isinstance(self.param_grid, Mapping) else self.param_grid
        if not grids or not any(grids):
            raise ValueError(
                f"param_grid={self.param_grid!r} is empty. Name at least one parameter and its values."
            )
        if self.n_iter is None:
            if drawn := [name for grid in grids for name in grid if hasattr(grid[name], "rvs")]:
                raise ValueError(
                    f"param_grid gives {drawn[0]!r} a distribution. Pass n_iter to sample from it."
                )
            settings = list(ParameterGrid(self.param_grid))
        else:
            count = checks.whole_number("n_iter", self.n_iter)
            settings = list(ParameterSampler(self.param_grid, count, random_state=self.random_state))
        models = [clone(self.estimator).set_params(**clone(setting, safe=False)) for setting in settings]
        for last in map(final_step, models):
            check_ours("A candidate's last step", last)
            if is_classifier(last) != is_classifier(self.estimator):
                raise ValueError("param_grid mixes classifiers and regressors. Search each kind apart.")
            last._settings()
        return settings, models

    def _weights(self, params: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
        """The weights to train with and to score with, and what is left for a Pipeline's earlier steps."""
        path, model = "", self.estimator
        while isinstance(model, Pipeline):
            path, model = f"{path}{model.steps[-1][0]}__", model[-1]
        others = {name: value for name, value in params.items() if name != f"{path}sample_weight"}
        for name in others:
            if not path or name.startswith(path) or "__" not in name:
                raise ValueError(
                    f"MLPSearchCV.fit cannot pass on {name!r}. It takes groups and {path}sample_weight."
                )
        return params.get(f"{path}sample_weight"), params.get("sample_weight"), others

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
        """Score every candidate on every fold, then refit the best. `params` may hold sample weights."""
        (settings, models), scorers = self._candidates(), self._scorers()
        weights, score_weights, step_parameters = self._weights(params)
        data = indexable(
            *(v if v is None or on_host(v) else as_cupy(v) for v in (X, y, weights, score_weights))
        )
        cv = check_cv(self.cv, to_host(data[1]), classifier=is_classifier(self.estimator))
        splits = list(cv.split(data[0], to_host(data[1]), groups))
        if not splits:
            raise ValueError(f"cv={self.cv!r} gives no split. Give a number of folds, or a splitter.")
        if self.verbose:
            print(f"Fitting {len(models)} candidates on {len(splits)} folds")
        scoring = scorers if isinstance(scorers, dict) else {"score": scorers}
        if score_weights is not None and (plain := [n for n, s in scoring.items() if not takes_weights(s)]):
            warn(f"The scorer for {plain} takes no sample_weight, so it is unweighted.")
        with Parallel(self.n_jobs, pre_dispatch=self.pre_dispatch) as parallel:
            folds = self._prepare(parallel, models, tuple(data), splits, step_parameters)
            outcomes = self._evaluate(parallel, models, folds, scoring)
        found = dict.fromkeys(
            name for row in outcomes for outcome in row for name in outcome.scores.get("test", ())
        )
        # The metrics by name, if there are several. One function may return them all, as a dict.
        metrics = scorers if isinstance(scorers, dict) else {} if found.keys() <= {"score"} else found
        results = tabulate(settings, outcomes, list(metrics or ["score"]), self.error_score)
        best = self._best(results, metrics)
        if self.refit:
            started = time.perf_counter()
            self.best_estimator_ = clone(models[best["best_index_"]]).fit(X, y, **params)
            self.refit_time_ = time.perf_counter() - started
            self.__dict__.pop("feature_names_in_", None)
            if hasattr(self.best_estimator_, "feature_names_in_"):
                self.feature_names_in_ = self.best_estimator_.feature_names_in_
        self.__dict__.update(
            best, cv_results_=results, n_splits_=len(splits), scorer_=scorers, multimetric_=bool(metrics)
        )
        return self

    def score(self, X: Any, y: Any = None, **params: Any) -> Any:
        """The best estimator's score, by `scoring`."""
        return super().score(to_host(X), to_host(y), **params)

    def _prepare(
        self, parallel: Any, models: list[Any], data: Any, splits: list[Any], parameters: Any
    ) -> list[list[Fold]]:
        """Each candidate's folds. Candidates with the same earlier steps share them, fitted once a fold."""
        keys = [joblib.hash(earlier_steps(model)) for model in models]
        steps = {key: earlier_steps(model) for key, model in zip(keys, models)}
        tasks = [
            (own, data, split, parameters, self.return_train_score)
            for own in steps.values()
            for split in splits
        ]
        if any(steps.values()):
            prepared = iter(parallel(delayed(prepare_fold)(*task) for task in tasks))
        else:
            prepared = (prepare_fold(*task) for task in tasks)
        folds = {key: [next(prepared) for _ in splits] for key in steps}
        return [folds[key] for key in keys]

    def _evaluate(
        self, parallel: Any, models: list[Any], folds: list[list[Fold]], scoring: Any
    ) -> list[list[Outcome]]:
        stacks: dict[Hashable, list[tuple[int, int]]] = {}
        for split, candidate in product(range(len(folds[0])), range(len(models))):
            last = final_step(models[candidate])
            own = last._settings()
            key = (
                own.hidden,
                own.activations,
                own.placement,
                own.recipe.batch_size,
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
            warn("No candidate has a score on every fold, so the first stands in as the best.")
        return {"best_index_": index, "best_params_": results["params"][index], "best_score_": score}
