"""A search's candidates, all checked before any training, and their results as `cv_results_`."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sized
from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import rankdata
from sklearn.base import clone, is_classifier
from sklearn.model_selection import ParameterGrid, ParameterSampler

from gpunn import checks
from gpunn.estimators.search_folds import FoldResult, final_step
from gpunn.estimators.together import check_ours

MOST_CANDIDATES = 100_000


def list_settings(param_grid: Any, n_iter: Any, random_state: Any) -> list[dict[str, Any]]:
    """Each candidate's parameters: the whole grid, or `n_iter` draws from it."""
    grids = [param_grid] if isinstance(param_grid, Mapping) else param_grid
    if not grids or not any(grids):
        raise ValueError(f"param_grid={param_grid!r} is empty. Name at least one parameter and its values.")
    if n_iter is None:
        if drawn := [name for grid in grids for name in grid if hasattr(grid[name], "rvs")]:
            raise ValueError(f"param_grid gives {drawn[0]!r} a distribution. Pass n_iter to sample from it.")
        settings, count = ParameterGrid(param_grid), _combinations(grids)
        asked, way_out = f"param_grid has {count:,} candidates", "Pass n_iter to try a sample of them"
    else:
        draws = checks.whole_number("n_iter", n_iter)
        settings = ParameterSampler(param_grid, draws, random_state=random_state)
        count = min(draws, _combinations(grids))
        asked, way_out = f"n_iter={draws} asks for {count:,} candidates", "Lower n_iter"
    if count > MOST_CANDIDATES:
        raise ValueError(f"{asked}, and a search takes at most {MOST_CANDIDATES:,}. {way_out}.")
    return list(settings)


def _combinations(grids: Any) -> float:
    """Counted without listing them. A distribution has no end of values."""
    return sum(
        math.prod(len(values) if isinstance(values, Sized) else math.inf for values in grid.values())
        for grid in grids
    )


def unfitted_models(estimator: Any, settings: list[dict[str, Any]]) -> list[Any]:
    check_ours("estimator", final_step(estimator))
    models = []
    for setting in settings:
        models.append(clone(estimator).set_params(**clone(setting, safe=False)))
        last = final_step(models[-1])
        check_ours("A candidate's last step", last)
        if is_classifier(last) != is_classifier(estimator):
            raise ValueError("param_grid mixes classifiers and regressors. Search each kind apart.")
        last._settings()
    return models


def _parameter_column(settings: list[dict[str, Any]], name: str) -> Any:
    values = {row: setting[name] for row, setting in enumerate(settings) if name in setting}
    numbers = all(isinstance(value, Real | np.bool_) for value in values.values())
    column = np.ma.masked_all(len(settings), np.array(list(values.values())).dtype if numbers else object)
    for row, value in values.items():
        column[row] = value
    return column


def tabulate(
    settings: list[dict[str, Any]], outcomes: list[list[FoldResult]], metrics: list[str], error_score: Any
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name in ("fit_time", "score_time"):
        seconds = np.array([[getattr(outcome, name) for outcome in row] for row in outcomes])
        results |= {f"mean_{name}": seconds.mean(axis=1), f"std_{name}": seconds.std(axis=1)}
    for name in dict.fromkeys(name for setting in settings for name in setting):
        results[f"param_{name}"] = _parameter_column(settings, name)
    results["params"] = settings
    scored = [outcome.scores for row in outcomes for outcome in row]
    parts = ["test", "train"] if any("train" in scores for scores in scored) else ["test"]
    for metric, part in product(metrics, parts):
        flat = [s.get(part, {}).get(metric, error_score) for s in scored]
        scores, name = np.array(flat, float).reshape(len(settings), -1), f"{part}_{metric}"
        results |= {f"split{split}_{name}": column for split, column in enumerate(scores.T)}
        results |= {f"mean_{name}": (means := scores.mean(axis=1)), f"std_{name}": scores.std(axis=1)}
        if part == "test":
            results[f"rank_{name}"] = rankdata(np.where(np.isnan(means), np.inf, -means), "min").astype(
                np.int32
            )
    return results
