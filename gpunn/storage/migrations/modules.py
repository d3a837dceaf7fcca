"""A pickle names the module of each class in it. This finds those that a release had and that have moved."""

from __future__ import annotations

import importlib
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "gpunn.formulas.activations": "gpunn.program.formulas.activations",
    "gpunn.formulas.losses": "gpunn.program.formulas.losses",
    "gpunn.inference.inspection": "gpunn.training.inspection",
    "gpunn.estimators.coefficients": "gpunn.storage.migrations.models",
    "gpunn.optimizers": "gpunn.program.optimizers",
    "gpunn.scaling": "gpunn.estimators.weights",
    "gpunn.state": "gpunn.program.state",
    "gpunn.tables.encoding": "gpunn.columns.encoding",
    "gpunn.tables.transformer": "gpunn.estimators.table_encoder",
}
_PACKAGES = {"gpunn.formulas", "gpunn.inference", "gpunn.tables"}


class MovedModules:
    """An import finder and loader, for the end of `sys.meta_path`."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = name in _MOVED or name in _PACKAGES
        return ModuleSpec(name, cls, is_package=name in _PACKAGES) if is_old else None  # type: ignore[arg-type]

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        if new_name := _MOVED.get(module.__name__):
            names = vars(importlib.import_module(new_name))
            vars(module).update({name: value for name, value in names.items() if isinstance(value, type)})
