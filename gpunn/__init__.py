"""Fast multilayer perceptrons with hand-derived backprop, on CUDA GPUs and on the CPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from gpunn.engines.backend import get_backend
from gpunn.errors import DeviceMemoryError, DivergenceError
from gpunn.estimators.from_torch import from_torch
from gpunn.estimators.gradient_check import check_gradients
from gpunn.estimators.loading import MODULES as _MODULES
from gpunn.estimators.loading import find as _find
from gpunn.estimators.loading import load
from gpunn.network import Network
from gpunn.program.formulas.activations import Activation
from gpunn.program.formulas.own_losses import Loss, RowLoss
from gpunn.program.layers.hash_grid import HashGrid
from gpunn.program.optimizers import SGD, Adam
from gpunn.program.state import History
from gpunn.storage.migrations.modules import MovedModules as _MovedModules

if TYPE_CHECKING:
    from gpunn.estimators.classifier import MLPClassifier
    from gpunn.estimators.ensemble import MLPEnsembleClassifier, MLPEnsembleRegressor
    from gpunn.estimators.from_sklearn import from_sklearn
    from gpunn.estimators.regressor import MLPRegressor
    from gpunn.estimators.search import MLPSearchCV
    from gpunn.estimators.table_encoder import TableEncoder
    from gpunn.estimators.tabular import TabularClassifier, TabularRegressor
    from gpunn.estimators.together import fit_together

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "Activation",
    "Adam",
    "DeviceMemoryError",
    "DivergenceError",
    "HashGrid",
    "History",
    "Loss",
    "MLPClassifier",
    "MLPEnsembleClassifier",
    "MLPEnsembleRegressor",
    "MLPRegressor",
    "MLPSearchCV",
    "Network",
    "RowLoss",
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

sys.meta_path.append(_MovedModules)


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("gpunn.plot")
    if name in _MODULES:
        return _find(name)
    raise AttributeError(f"module 'gpunn' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
