"""What all our estimators share: predicting from whatever container holds X, and their stored forms."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Collection
from functools import cache
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import wrapt
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from gpunn.data.arrays import on_host, row_chunks
from gpunn.estimators.inputs import read_X
from gpunn.estimators.model import without_early_history
from gpunn.program import steps
from gpunn.program.formulas.activations import Activation
from gpunn.program.formulas.derived import retraced
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.layers.hash_grid import HashGrid
from gpunn.program.parameters import Array
from gpunn.program.steps import Step
from gpunn.storage import files
from gpunn.storage.migrations import FORMAT_VERSION
from gpunn.storage.migrations.models import upgrade_attributes
from gpunn.storage.writing import PathLike
from gpunn.training import randomness
from gpunn.training.ensemble import Ensemble
from gpunn.training.predictor import place_rows

Class = TypeVar("Class", bound=type)
Result = Callable[[Ensemble, Array, Any], Array]  # a method of `Ensemble`, such as `predictions`

_KEPT_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_", "_sparse_labels", "_has_new_head")


_OWN_CLASSES: dict[str, Any] = {"Loss": Loss, "Activation": Activation, "HashGrid": HashGrid}


def encode_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    return {name: encode_parameter(value) for name, value in parameters.items()}


def decode_parameters(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: decode_parameter(value) for name, value in stored.items()}


def encode_parameter(value: Any) -> Any:
    if kind := next((kind for kind, cls in _OWN_CLASSES.items() if isinstance(value, cls)), None):
        return {kind: value._encode()}
    if type(value) in (list, tuple):
        return type(value)(map(encode_parameter, value))
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return {"RandomState": randomness.state_of(randomness.generator_for(value))}
    if hasattr(value, "items"):  # a mapping, or a pandas Series
        return {"mapping": dict(value.items())}
    other_sequence = isinstance(value, Collection) and not isinstance(value, str | list | tuple | np.ndarray)
    return tuple(value) if other_sequence else value


def decode_parameter(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(decode_parameter, value))
    if not isinstance(value, dict):
        return value
    if kind := next((kind for kind in _OWN_CLASSES if kind in value), None):
        return _OWN_CLASSES[kind]._decode(value[kind])
    return value["mapping"] if "mapping" in value else randomness.restored(value["RandomState"])


def _own_class(cls: type) -> type:
    """Ours, where `cls` is a user's subclass of it."""
    return next(base for base in cls.__mro__ if "_kind" in vars(base))


def _read_parameter_names(cls: type) -> list[str]:
    return [name for name in inspect.signature(_own_class(cls)).parameters if name != "estimator"]


parameter_names: Callable[[type], list[str]] = cache(_read_parameter_names)


def known_to_skl2onnx(cls: Class) -> Class:
    """skl2onnx is slow to import and may be absent, so it learns of the class when the user imports it."""

    def register(skl2onnx: object) -> None:
        importlib.import_module("gpunn.storage.skl2onnx_converter").register(cls)

    wrapt.register_post_import_hook(register, "skl2onnx")
    return cls


class Estimator(BaseEstimator):
    _kind: ClassVar[str]  # its name in a model file

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _retrace_functions(self) -> None:
        """Replaces a user's function whose variables have changed, so the parameters say what trained."""
        for name in vars(self).keys() & {"activation", "loss", "output_activation"}:
            setattr(self, name, retraced(getattr(self, name)))

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _ensemble(self) -> Ensemble:
        raise NotImplementedError

    def _placement(self) -> tuple[str, str]:
        """The device and the engine to predict on."""
        raise NotImplementedError

    def _map(self, X: Any, result: Result, step: Step = steps.prediction) -> Array:
        ensemble, placement = self._ensemble(), self._placement()
        if type(X) is np.ndarray or not (hasattr(X, "columns") and on_host(X) and len(X)):
            return ensemble.map(result, read_X(self, X, reset=False), *placement, step)
        whole = None
        for chunk in row_chunks(X):  # a whole DataFrame would be copied on its way into one array
            rows = X if chunk.stop >= len(X) and not chunk.start else getattr(X, "iloc", X)[chunk]
            rows = ensemble.map(result, read_X(self, rows, reset=False), *placement, step, chunk.start)
            whole = place_rows(whole, chunk, rows, X)
        return whole

    def to_onnx(self, path: PathLike, *, dtype: Any = None) -> None:
        """Write an ONNX graph that takes `X` with any number of rows.

        By default its `dtype` is that of the weights, or float64 where a column's large mean needs that.
        A classifier's graph gives `label` and `probabilities`, and a regressor's gives `y`,
        and with loss="gaussian" also `std`.
        """
        from gpunn.storage.onnx_export import export

        export(path, self._ensemble(), dtype)

    def save(self, path: files.PathOrFile, optimizer: bool = True) -> None:
        """Write the model to a path or a binary file. `optimizer=False` keeps only what prediction needs."""
        files.write(path, without_early_history(self._encode(optimizer)))

    def _parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in parameter_names(type(self))}

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """The fitted model as JSON values and arrays; `_decode` is the inverse."""
        raise NotImplementedError

    def _encode_own(self) -> dict[str, Any]:
        """Its kind, plain parameters, and what it knows of the data."""
        self._check_fitted()
        parameters = encode_parameters(self._parameters())
        attributes = {name: vars(self)[name] for name in _KEPT_ATTRIBUTES if name in vars(self)}
        return {"kind": self._kind, "parameters": parameters, "attributes": attributes}

    @classmethod
    def _decode_own(cls, encoded: dict[str, Any]) -> Self:
        model = cls(**decode_parameters(encoded["parameters"]))
        model.__dict__.update(
            {name: value for name, value in encoded["attributes"].items() if name in _KEPT_ATTRIBUTES}
        )
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = upgrade_attributes(state)
        for cls in (_own_class(type(self)), type(self)):
            for name, parameter in inspect.signature(cls).parameters.items():
                if parameter.default is not parameter.empty:  # for a parameter that is newer than the pickle
                    self.__dict__[name] = parameter.default
        self.__dict__.update(state)
