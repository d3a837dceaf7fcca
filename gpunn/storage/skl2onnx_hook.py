"""Tells skl2onnx of our estimators, whichever of the two packages is imported first.

skl2onnx looks a model's class up in a registry, and has no entry points. It is slow to import and may be
absent, so we wait until the user imports it.
"""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

_waiting: list[type] = []


def known_to_skl2onnx(cls: Class) -> Class:
    """A class decorator."""
    _waiting.append(cls)
    if sys.modules.get("skl2onnx"):
        _register_waiting()
    elif _AfterImport not in sys.meta_path:
        sys.meta_path.insert(0, _AfterImport)
    return cls


def _register_waiting() -> None:
    from gpunn.storage.skl2onnx_converter import register

    while _waiting:
        register(_waiting.pop())


class _AfterImport:
    """An import finder that finds nothing itself, and removes itself once skl2onnx has been imported."""

    _is_asking = False

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "skl2onnx" or cls._is_asking:
            return None
        cls._is_asking = True  # Python holds its import lock here
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            cls._is_asking = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and cls in sys.meta_path:  # a loader may serve other modules too
                sys.meta_path.remove(cls)
                _register_waiting()

        spec.loader.exec_module = execute_and_register
        return spec  # type: ignore[no-any-return]
