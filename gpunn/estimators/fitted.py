"""What a fitted estimator holds: its network, and scikit-learn's attributes as views of it."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from gpunn.data.arrays import to_host
from gpunn.engines.device import weight_type
from gpunn.estimators.settings import read_settings
from gpunn.formulas.losses import LOSSES
from gpunn.layers.architecture import Architecture, Array
from gpunn.model import Saveable
from gpunn.network import Network, flatten_theta
from gpunn.state import FORMAT_VERSION, State, check_version
from gpunn.training import randomness
from gpunn.training.placement import Placement, settle_here

_CURVES = (
    "loss_curve_",
    "best_loss_",
    "validation_scores_",
    "validation_loss_curve_",
    "best_validation_score_",
)
_KEPT_ATTRIBUTES = ("n_features_in_", "feature_names_in_", "classes_", "_sparse_labels")


def encode_parameter(value: Any) -> Any:
    if isinstance(value, np.random.RandomState | np.random.Generator):
        return {"RandomState": randomness.state_of(randomness.generator_for(value))}
    if isinstance(value, Mapping):
        return {"mapping": dict(value)}
    other_sequence = isinstance(value, Collection) and not isinstance(value, str | list | tuple | np.ndarray)
    return tuple(value) if other_sequence else value


def decode_parameter(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return value["mapping"] if "mapping" in value else randomness.restored(value["RandomState"])


class Estimator(Saveable, BaseEstimator):
    """The stored forms that all our estimators share."""

    _kind: ClassVar[str]  # its name in a model file

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")

    def _encode_own(self) -> dict[str, Any]:
        """Its kind, plain parameters, and what it knows of the data."""
        self._check_fitted()
        own = next(cls for cls in type(self).__mro__ if "_kind" in vars(cls))  # not a user's subclass
        names = [name for name in inspect.signature(own).parameters if name != "estimator"]
        parameters = {name: encode_parameter(getattr(self, name)) for name in names}
        attributes = {name: vars(self)[name] for name in _KEPT_ATTRIBUTES if name in vars(self)}
        return {"kind": self._kind, "parameters": parameters, "attributes": attributes}

    @classmethod
    def _decode_own(cls, encoded: dict[str, Any]) -> Self:
        model = cls(**{name: decode_parameter(value) for name, value in encoded["parameters"].items()})
        model.__dict__.update(
            {name: value for name, value in encoded["attributes"].items() if name in _KEPT_ATTRIBUTES}
        )
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_format_version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state["_format_version"], "This pickle")
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if parameter.default is not parameter.empty:  # for a parameter that is newer than the pickle
                self.__dict__[name] = parameter.default
        self.__dict__.update({name: value for name, value in state.items() if name != "_format_version"})


class FittedMLP(Estimator):
    _net: Network | None = None
    _bound: State | None = None  # that `_views` look into
    _views: tuple[Array, ...] = ()
    _coefs: Any = None  # the lists that the user holds; what is not one of `_views` has been assigned
    _intercepts: Any = None

    def _architecture(self, sizes: tuple[int, ...], activations: tuple[str, ...]) -> Architecture:
        raise NotImplementedError

    def __sklearn_is_fitted__(self) -> bool:
        return self._coefs is not None and self._intercepts is not None

    def _bind(self, state: State) -> None:
        if self._bound and self._bound.parameters is state.parameters and not self._is_assigned():
            self._bound = state  # lists that the user has taken out stay live
            return
        theta = state.architecture.layout.theta(state.parameters)
        self._coefs, self._intercepts = (
            [matrix[:, 1:].T for matrix in theta],
            [matrix[:, 0] for matrix in theta],
        )
        self._bound, self._views = state, (*self._coefs, *self._intercepts)

    def _is_assigned(self) -> bool:
        held = (*self._coefs, *self._intercepts)
        return len(held) != len(self._views) or not all(map(operator.is_, held, self._views))

    def _network(self) -> Network:
        """With whatever has been assigned to `coefs_`, `intercepts_` or its own `theta` taken in."""
        self._check_fitted()
        if self._is_assigned():
            self._take_assigned()
        assert self._net is not None
        if self._net._current() is not self._bound:
            self._bind(self._net._state)
        return self._net

    def _take_assigned(self) -> None:
        coefs, intercepts = (
            [np.asarray(to_host(a)) for a in arrays] for arrays in (self._coefs, self._intercepts)
        )
        shapes = [[array.shape for array in arrays] for arrays in (coefs, intercepts)]
        if [shape[1:] for shape in shapes[0]] != shapes[1] or any(len(shape) != 2 for shape in shapes[0]):
            raise ValueError(
                f"coefs_ has shapes {shapes[0]} and intercepts_ has {shapes[1]}. "
                "Give each layer (inputs, units) and (units,)."
            )
        theta = [np.column_stack([bias, weights.T]) for weights, bias in zip(coefs, intercepts)]
        old = self._net and self._net._state
        sizes, parameters = flatten_theta(theta, old.parameters.dtype if old else weight_type(self.precision))
        if old and sizes == old.architecture.sizes:
            state = replace(old, parameters=parameters)
        elif old and (len(sizes), sizes[0], sizes[-1]) == (
            old.architecture.depth + 1,
            *(old.architecture.sizes[i] for i in (0, -1)),
        ):
            fresh: dict[str, Any] = {
                "optimizer": None,
                "moments": None,
                "run": None,
            }  # hidden units were pruned or added
            state = replace(
                old, architecture=replace(old.architecture, sizes=sizes), parameters=parameters, **fresh
            )
        elif old:
            raise ValueError(
                f"coefs_ has layers of {sizes} units, where the model had {old.architecture.sizes}. "
                "Keep the number of layers, inputs and outputs, or assign them to a new estimator."
            )
        else:
            settings = read_settings(type(self)(**self.get_params() | {"hidden_layer_sizes": sizes[1:-1]}))
            state = State(self._architecture(sizes, settings.activations), parameters, settings.dropout)
            self.n_features_in_ = sizes[0]
        self._publish(state, getattr(self, "engine_", ""))

    @property
    def network_(self) -> Network:
        """The fitted `Network`, which shares its weights with this estimator."""
        network = self._network()
        vars(network).update(vars(Placement.of(self)))
        return network

    def _held(self, name: str) -> list[Array]:
        if getattr(self, name) is None:
            self._check_fitted()
        if self._net and not self._is_assigned():
            self._network()
        return getattr(self, name)  # type: ignore[no-any-return]

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, (inputs, units). Assigning to them or editing them takes effect."""
        return self._held("_coefs")

    @coefs_.setter
    def coefs_(self, coefs: list[Array]) -> None:
        self._coefs = list(coefs)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases. Assigning to them or editing them takes effect."""
        return self._held("_intercepts")

    @intercepts_.setter
    def intercepts_(self, intercepts: list[Array]) -> None:
        self._intercepts = list(intercepts)

    def _publish(self, state: State, engine: str) -> None:
        """Hold `state`, and show it in scikit-learn's attributes."""
        self._net = Network._around(state, Placement.of(self))
        self._net.engine_ = self.engine_ = engine
        self._bind(state)
        architecture, progress, history = state.architecture, state.progress, state.progress.history
        self.n_layers_, self.n_outputs_ = len(architecture.sizes), architecture.sizes[-1]
        self.out_activation_ = LOSSES[architecture.loss].output.name
        self.n_iter_, self.t_ = progress.epochs, progress.rows_seen
        self.loss_ = progress.best_loss if self.solver == "lbfgs" or not history.loss else history.loss[-1]
        if self.solver == "lbfgs":
            for name in _CURVES:
                self.__dict__.pop(name, None)
            return
        stops_early = progress.best_validation > -math.inf
        self.loss_curve_, self.best_loss_ = history.loss, None if stops_early else progress.best_loss
        self.validation_scores_ = history.validation_score or None
        self.validation_loss_curve_ = history.validation_loss or None
        self.best_validation_score_ = progress.best_validation if stops_early else None
        if stops_early and self.monitor == "loss":
            self.best_validation_score_ = history.validation_score[int(np.nanargmin(history.validation_loss))]

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        network = self._network()._encode(optimizer)
        return self._encode_own() | {"network": network}

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model, network = cls._decode_own(encoded), Network._decode(encoded["network"])
        settle_here(model)
        model._publish(network._state, getattr(network, "engine_", ""))
        return model

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return super().__getstate__()
        self._network()
        views = ("_bound", "_views", "_coefs", "_intercepts")
        return {name: value for name, value in super().__getstate__().items() if name not in views}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._net:
            self._bind(self._net._state)
            settle_here(self)
