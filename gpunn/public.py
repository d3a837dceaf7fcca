"""The public names that need scikit-learn, which is imported only when one is asked for."""

from __future__ import annotations

import importlib
from typing import Any

MODULES = {
    "MLPClassifier": "classifier",
    "MLPRegressor": "regressor",
    "MLPEnsembleClassifier": "ensemble",
    "MLPEnsembleRegressor": "ensemble",
    "MLPSearchCV": "search",
    "TabularClassifier": "tabular",
    "TabularRegressor": "tabular",
    "fit_together": "together",
    "from_sklearn": "from_sklearn",
}


def find(name: str) -> Any:
    return getattr(importlib.import_module(f"gpunn.estimators.{MODULES[name]}"), name)
