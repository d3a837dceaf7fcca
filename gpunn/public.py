"""The public names that need scikit-learn, which is imported only when one is asked for."""

from __future__ import annotations

import importlib
from typing import Any

MODULES = {
    "MLPClassifier": "estimators.classifier",
    "MLPRegressor": "estimators.regressor",
    "MLPEnsembleClassifier": "estimators.ensemble",
    "MLPEnsembleRegressor": "estimators.ensemble",
    "MLPSearchCV": "estimators.search",
    "TabularClassifier": "estimators.tabular",
    "TabularRegressor": "estimators.tabular",
    "TableEncoder": "tables.transformer",
    "fit_together": "estimators.together",
    "from_sklearn": "storage.from_sklearn",
}


def find(name: str) -> Any:
    return getattr(importlib.import_module(f"gpunn.{MODULES[name]}"), name)
