"""Who gets which of the keywords of a search's `fit`, with scikit-learn's metadata routing or without."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import sklearn
from sklearn.pipeline import Pipeline
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping

from gpunn.errors import warn

Keywords = dict[str, Any]


class FitKeywords(NamedTuple):
    whole: Keywords  # for the candidate's own `fit`, at the refit
    earlier_steps: Keywords  # for a Pipeline of all its steps but the last
    weights: Any  # for the last


def routing_is_on() -> bool:
    return bool(sklearn.get_config()["enable_metadata_routing"])


def _requested(consumer: Any, method: str, params: Keywords) -> Keywords:
    mapping = MethodMapping().add(caller="fit", callee=method)
    router = MetadataRouter(owner="MLPSearchCV").add(consumer=consumer, method_mapping=mapping)
    return dict(router.route_params(caller="fit", params=params)["consumer"][method])


def for_splitter(cv: Any, params: Keywords) -> Keywords:
    return _requested(cv, "split", params) if routing_is_on() else {"groups": params.get("groups")}


def for_scorers(scorers: Mapping[str, Any], params: Keywords) -> dict[str, Keywords]:
    if routing_is_on():
        return {name: _requested(scorer, "score", params) for name, scorer in scorers.items()}
    if params.get("sample_weight") is None:
        return {name: {} for name in scorers}
    if plain := [name for name, scorer in scorers.items() if not _takes_weights(scorer)]:
        warn(f"The scorer for {plain} takes no sample_weight, so it is unweighted.")
    return {name: {} if name in plain else {"sample_weight": params["sample_weight"]} for name in scorers}


def _takes_weights(scorer: Any) -> bool:
    """scikit-learn's scorers all have the keyword; only they know whether their metric does."""
    asks = getattr(scorer, "_accept_sample_weight", None)
    return bool(asks() if asks else "sample_weight" in inspect.signature(scorer).parameters)


def for_candidate(model: Any, earlier_steps: list[tuple[str, Any]], params: Keywords) -> FitKeywords:
    path, last = "", model
    while isinstance(last, Pipeline):
        path, last = f"{path}{last.steps[-1][0]}__", last[-1]
    if routing_is_on():
        own = _requested(last, "fit", params)
        weights, refused = own.pop("sample_weight", None), list(own)
        earlier = _requested(Pipeline(earlier_steps), "fit_transform", params) if earlier_steps else {}
        whole, taken = _requested(model, "fit", params), "sample_weight"
    else:
        whole, taken = {name: v for name, v in params.items() if name != "groups"}, f"{path}sample_weight"
        weights, earlier = whole.get(taken), {name: v for name, v in whole.items() if name != taken}
        refused = [name for name in earlier if not path or name.startswith(path) or "__" not in name]
    if refused:
        raise ValueError(f"MLPSearchCV.fit cannot pass on {refused[0]!r}. It takes groups and {taken}.")
    return FitKeywords(whole, earlier, weights)
