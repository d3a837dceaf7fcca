"""`load`, and finding a public name that needs scikit-learn, which is imported only when one is asked for."""

from __future__ import annotations

import importlib
import os
from typing import Any

from gpunn.network import Network
from gpunn.storage import files

MODULES = {
    "MLPClassifier": "estimators.classifier",
    "MLPRegressor": "estimators.regressor",
    "MLPEnsembleClassifier": "estimators.ensemble",
    "MLPEnsembleRegressor": "estimators.ensemble",
    "MLPSearchCV": "estimators.search",
    "TabularClassifier": "estimators.tabular",
    "TabularRegressor": "estimators.tabular",
    "TableEncoder": "estimators.table_encoder",
    "fit_together": "estimators.together",
    "from_sklearn": "estimators.from_sklearn",
}


def find(name: str) -> Any:
    return getattr(importlib.import_module(f"gpunn.{MODULES[name]}"), name)


def load(path: files.PathOrFile) -> Any:
    """The model that `save` or a checkpoint wrote, from a path or a binary file. No code in it is run.

    One that was fitted with a device or engine that this process lacks gets "auto" in its place.
    """
    try:
        encoded = files.read(path)
        kind = encoded["kind"]
        cls = Network if kind == "Network" else find(kind) if kind in MODULES else None
        if cls is None or not hasattr(cls, "_decode"):
            raise ValueError(
                f"{files.name_of(path)} holds a {kind!r}, which this gpunn does not have. Upgrade gpunn."
            )
        model = cls._decode(encoded)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{files.name_of(path)} does not hold a model as gpunn writes one: {error!r}."
        ) from error
    if "checkpoint_interval" in encoded and isinstance(path, str | os.PathLike):
        model._checkpoint = os.path.abspath(path), encoded["checkpoint_interval"]
    return model
