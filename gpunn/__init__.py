"""Fast multilayer perceptrons with hand-derived backprop, on CUDA GPUs and on the CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from gpunn import public
from gpunn.engines.backend import get_backend
from gpunn.errors import DeviceMemoryError, DivergenceError
from gpunn.formulas.activations import Activation
from gpunn.formulas.losses import Loss
from gpunn.inference.gradient_check import check_gradients
from gpunn.network import Network
from gpunn.optimizers import SGD, Adam
from gpunn.state import History
from gpunn.storage import files as files
from gpunn.storage.from_torch import from_torch
from gpunn.storage.loading import load

if TYPE_CHECKING:
    from gpunn.estimators.classifier import MLPClassifier
    from gpunn.estimators.ensemble import MLPEnsembleClassifier, MLPEnsembleRegressor
    from gpunn.estimators.regressor import MLPRegressor
    from gpunn.estimators.search import MLPSearchCV
    from gpunn.estimators.tabular import TabularClassifier, TabularRegressor
    from gpunn.estimators.together import fit_together
    from gpunn.storage.from_sklearn import from_sklearn
    from gpunn.tables.transformer import TableEncoder

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "DeviceMemoryError",
    "DivergenceError",
    "History",
    "Loss",
    "MLPClassifier",
    "MLPEnsembleClassifier",
    "MLPEnsembleRegressor",
    "MLPRegressor",
    "MLPSearchCV",
    "Network",
    "TableEncoder",
    "TabularClassifier",
    "TabularRegressor",
    "check_gradients",
    "fit_together",
    "from_sklearn",
    "from_torch",
    "get_backend",
    "load",
]


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("gpunn.plot")
    if name in public.MODULES:
        return public.find(name)
    raise AttributeError(f"module 'gpunn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
