"""A search's `cv_results_`, as scikit-learn lays it out."""

from __future__ import annotations

from itertools import product
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import rankdata

from gpunn.estimators.search_folds import Outcome


def _parameter_column(settings: list[dict[str, Any]], name: str) -> Any:
    values = {row: setting[name] for row, setting in enumerate(settings) if name in setting}
    numbers = all(isinstance(value, Real | np.bool_) for value in values.values())
    column = np.ma.masked_all(len(settings), np.array(list(values.values())).dtype if numbers else object)
    for row, value in values.items():
        column[row] = value
    return column


def tabulate(
    settings: list[dict[str, Any]], outcomes: list[list[Outcome]], metrics: list[str], error_score: Any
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
