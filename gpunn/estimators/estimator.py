"""What all our estimators share: predicting from whatever container holds X, and their stored forms."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from gpunn.data.arrays import on_host, row_chunks
from gpunn.estimators.inputs import read_X
from gpunn.formulas.activations import Activation
from gpunn.formulas.losses import Loss
from gpunn.inference.predictor import Predictor, place_rows
from gpunn.layers.architecture import Array
from gpunn.state import check_version
from gpunn.storage import files
from gpunn.storage.files import PathLike
from gpunn.training import randomness

Finish = Callable[[Predictor, Array, Any], Array]  # (predictor, logits (M, K, B), dtype) → rows

_KEPT_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_", "_sparse_labels", "_has_new_head")


# Format version 1 lacks these parameters, so they are stored only where they differ from this.
_ADDED_DEFAULTS: dict[str, Any] = {
    "output_activation": None,
    "embedding": 0,
    "embedding_scale": 0.3,
    "layer_norm": False,
    "residual": False,
    "frozen_layers": 0,
    "weight_averaging": 0.0,
    "missing_targets": "error",
}
_FORMULAS: dict[str, Any] = {"Activation": Activation, "Loss": Loss}


def encode_parameters(parameters: dict[str, Any]) -> dict[str, Any]:
    stored = {
        name: encode_parameter(value)
        for name, value in parameters.items()
        if name not in _ADDED_DEFAULTS or not np.array_equal(value, _ADDED_DEFAULTS[name])
    }
    return stored | {"format_version": 2} if stored.keys() & _ADDED_DEFAULTS else stored


def decode_parameters(stored: dict[str, Any]) -> dict[str, Any]:
    return {name: decode_parameter(value) for name, value in stored.items() if name != "format_version"}


def encode_parameter(value: Any) -> Any:
    if isinstance(value, Activation | Loss):
        return {"Loss" if isinstance(value, Loss) else "Activation": value._encode(), "format_version": 2}
    if type(value) in (list, tuple):
        return type(value)(map(encode_parameter, value))
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return {"RandomState": randomness.state_of(randomness.generator_for(value))}
    if isinstance(value, Mapping):
        return {"mapping": dict(value)}
    other_sequence = isinstance(value, Collection) and not isinstance(value, str | list | tuple | np.ndarray)
    return tuple(value) if other_sequence else value


def decode_parameter(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(decode_parameter, value))
    if not isinstance(value, dict):
        return value
    if kind := next((kind for kind in _FORMULAS if kind in value), None):
        return _FORMULAS[kind]._decode(value[kind])
    return value["mapping"] if "mapping" in value else randomness.restored(value["RandomState"])


def _own_class(cls: type) -> type:
    """Ours, where `cls` is a user's subclass of it."""
    return next(base for base in cls.__mro__ if "_kind" in vars(base))


def _read_parameter_names(cls: type) -> list[str]:
    return [name for name in inspect.signature(_own_class(cls)).parameters if name != "estimator"]


_parameter_names: Callable[[type], list[str]] = cache(_read_parameter_names)


class Estimator(BaseEstimator):
    _kind: ClassVar[str]  # its name in a model file

    _ignores_missing: Any = False  # whether `score` leaves out targets that are NaN

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _predictor(self) -> tuple[Predictor, str]:
        """The networks, and the `device` that they were asked to run on."""
        raise NotImplementedError

    def _map(self, X: Any, finish: Finish, layer: int = 0) -> Array:
        predictor, device = self._predictor()

        def of(rows: Any, first_row: int = 0) -> Array:
            rows = read_X(self, rows, reset=False)
            dtype = predictor.output_type(rows)
            return predictor.map(device, rows, lambda u: finish(predictor, u, dtype), layer, first_row)

        if not (hasattr(X, "columns") and on_host(X) and len(X)):
            return of(X)
        result = None
        for chunk in row_chunks(X):  # a whole DataFrame would be copied on its way into one array
            rows = X if chunk.stop >= len(X) and not chunk.start else getattr(X, "iloc", X)[chunk]
            result = place_rows(result, chunk, of(rows, chunk.start), X)
        return result

    def to_onnx(self, path: PathLike, *, dtype: Any = None) -> None:
        """Write an ONNX graph that takes `X` with any number of rows, in `dtype` or the weights' own.

        A classifier's gives `label` and `probabilities`, and a regressor's gives `y`.
        """
        from gpunn.storage.onnx_export import export

        export(path, self._predictor()[0].states, getattr(self, "classes_", None), squeezes=True, dtype=dtype)

    def save(self, path: PathLike, optimizer: bool = True) -> None:
        """Write one safetensors file, atomically. `optimizer=False` keeps only what prediction needs."""
        files.write(path, self._encode(optimizer))

    def _parameters(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _parameter_names(type(self))}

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
        own = {name: vars(self).get(name) for name in _parameter_names(type(self))}
        return {**vars(self), "_format_version": files.version_needed(encode_parameters(own))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["_format_version"], "This pickle")
        for cls in (_own_class(type(self)), type(self)):
            for name, parameter in inspect.signature(cls).parameters.items():
                if parameter.default is not parameter.empty:  # for a parameter that is newer than the pickle
                    self.__dict__[name] = parameter.default
        self.__dict__.update({name: value for name, value in state.items() if name != "_format_version"})
