"""What `MLPClassifier` and `MLPRegressor` share: one network, shown in scikit-learn's attributes."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier

from gpunn.data.arrays import device_of
from gpunn.data.rows import Rows
from gpunn.design import with_new_head
from gpunn.engines.device import weight_type
from gpunn.errors import warn
from gpunn.estimators import changes
from gpunn.estimators.coefficients import Coefficients, check_only_matrices
from gpunn.estimators.fitting import MLPEstimator, warn_if_unconverged, warn_of_untrained_classes
from gpunn.estimators.inputs import Problem
from gpunn.estimators.settings import Settings, read_settings
from gpunn.estimators.starting import begin_fit, generator_of, read_problem
from gpunn.estimators.stream import Stream
from gpunn.formulas.activations import activation_function
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Architecture, Array
from gpunn.model import FitOptions, Given, fit_model, unchanged_on_failure
from gpunn.network import Network
from gpunn.scaling import Scaling, as_scaling, with_scaling
from gpunn.state import State
from gpunn.training import randomness
from gpunn.training.fit import ModelFit
from gpunn.training.placement import Placement, settle_here
from gpunn.training.resuming import resumed_fit

_CURVES = (
    "loss_curve_",
    "best_loss_",
    "validation_scores_",
    "validation_loss_curve_",
    "best_validation_score_",
)
_NEED_A_WHOLE_FIT = {"early_stopping": True, "learning_rate": "cosine", "class_weight": "balanced"}


def is_stochastic(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'.")
    return True


class BaseMLP(MLPEstimator):
    _net: Network | None = None
    _coefficients = Coefficients()
    _stream: Stream | None = None  # of the latest calls of partial_fit
    _assigned_scaling: Scaling | None = None  # before there is a network to hold it

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    # What differs between the classifier and the regressor

    def _settings(self) -> Settings:
        return read_settings(self)

    def _architecture(self, sizes: tuple[int, ...], settings: Settings) -> Architecture:
        raise NotImplementedError

    def _read_y(self, y: Any, rows: int, name: str) -> tuple[Array, Array]:
        """One column of labels, or numbers (rows, outputs); and the rows that have no target, or None."""
        raise NotImplementedError

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> Problem:
        """Check the targets against this estimator. The result has the final targets and weights."""
        raise NotImplementedError

    def _adopt_head(self, classes_or_outputs: Any) -> int:
        """Take on what `with_new_head` was given; returns the number of output units."""
        raise NotImplementedError

    def _target_scaling(self, rows: Rows) -> Array:
        return None

    # Fitting

    @property
    def _ignores_missing(self) -> bool:
        return bool(self.missing_targets == "ignore")

    def _continues_fit(self, is_partial: bool = False) -> bool:
        return (is_partial or bool(self.warm_start)) and self.__sklearn_is_fitted__()

    def _begin(self, problem: Problem) -> ModelFit:
        fit = begin_fit(self, problem)
        warn_of_untrained_classes([fit])
        return fit

    def _begin_fits(self, given: Given) -> list[ModelFit]:
        self._settings()
        return [self._begin(read_problem(self, given, self._continues_fit()))]

    def _resume_fits(self, given: Given) -> list[ModelFit]:
        return [self._resumed(read_problem(self, given, continues_fit=True), given)]

    def _resumed(self, problem: Problem, given: Given) -> ModelFit:
        changes.refuse_fixed(self, changes.ON_RESUME, "before resume")
        problem, state = self._adopt_targets(problem, True), self._network()._state
        fit = resumed_fit(state, self._settings().placement, problem.rows, problem.validation, given.ranks)
        fit.model = self
        changes.follow_parameters(self, fit, warns_if_over=True)
        return fit

    def _partial_fit(self, training: tuple[Any, Any, Any], classes: Array) -> Self:
        stream, given = self._stream, Given(training)
        with unchanged_on_failure(self), device_of(training[0]):
            continues = stream is not None and stream.continues(self)
            if not continues:
                self._check_partial_settings()
            problem = read_problem(self, given, self._continues_fit(is_partial=True), classes)
            if stream and continues and stream.takes(adopted := self._adopt_targets(problem, True)):
                self._show_progress(stream.learn(self, adopted.rows))
                return self
            fit = begin_fit(self, problem, is_partial=True)
            fit.expected_epochs = stream.expected_calls if stream else 1
            fit_model(self, given, lambda _: [fit], FitOptions())
            self._stream = Stream(self, fit, stream.calls if stream else 0)
        return self

    def _check_partial_settings(self) -> None:
        self._settings()
        for name, value in _NEED_A_WHOLE_FIT.items():
            if getattr(self, name, None) == value:
                raise ValueError(
                    f"partial_fit does not support {name}={value!r}, which needs a whole fit. Use fit."
                )

    def _show(self, fits: Sequence[ModelFit]) -> None:
        self._publish(fits[0].state, fits[0].engine or getattr(self, "engine_", ""))

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        (fit,) = fits
        fit.take_weights(self._network()._state)
        if changes.changed_parameters(self):
            allowed = changes.IN_LBFGS if fit.hyperparameters.lbfgs_evaluations else changes.IN_CALLBACK
            changes.refuse_fixed(self, allowed, "in a callback")
            changes.follow_parameters(self, fit)

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        (fit,) = fits
        if warns and not fit.is_partial:
            warn_if_unconverged(fits)
        if not isinstance(self.random_state, int | np.integer):
            randomness.move_on(generator_of(self), fit.first_generator, fit.run.generator)
        fit.keep_buffer()
        self._show(fits)

    # The fitted network

    def __sklearn_is_fitted__(self) -> bool:
        return self._coefficients.coefs is not None and self._coefficients.intercepts is not None

    def _network(self) -> Network:
        """With whatever has been assigned to `coefs_`, `intercepts_` or its own `theta` taken in."""
        self._check_fitted()
        if self._coefficients.are_assigned():
            state = (
                self._coefficients.put_into(self._net._state) if self._net else self._state_from_assigned()
            )
            self._publish(state, getattr(self, "engine_", ""))
        assert self._net is not None
        if self._net._current().parameters is not self._coefficients.buffer:
            self._coefficients = self._coefficients.viewing(self._net._state)
        return self._net

    def _state_from_assigned(self) -> State:
        sizes, parameters = self._coefficients.flattened(weight_type(self.precision))
        settings = read_settings(type(self)(**self.get_params() | {"hidden_layer_sizes": sizes[1:-1]}))
        state = State(self._architecture(sizes, settings), parameters, settings.design.dropout)
        check_only_matrices(state.architecture, "make an unfitted model a fitted one")
        state = with_scaling(state, self._assigned_scaling, is_classifier(self))
        if settings.standardize and self._assigned_scaling is None:
            warn(
                "coefs_ was assigned to a model with standardize=True, but scaling_ was not, so nothing is "
                "scaled. Copy that too: model.scaling_ = source.scaling_."
            )
        self.n_features_in_ = sizes[0]
        self.__dict__.pop("_assigned_scaling", None)
        return state

    @property
    def network_(self) -> Network:
        """The fitted `Network`, which shares its weights with this estimator."""
        network = self._network()
        vars(network).update(vars(Placement.of(self)))
        return network

    def _held(self, name: str) -> list[Array]:
        if getattr(self._coefficients, name) is None:
            self._check_fitted()
        if self._net and not self._coefficients.are_assigned():
            self._network()
        return getattr(self._coefficients, name)  # type: ignore[no-any-return]

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, (inputs, units). Assigning to them or editing them takes effect."""
        return self._held("coefs")

    @coefs_.setter
    def coefs_(self, coefs: list[Array]) -> None:
        self._coefficients = self._coefficients._replace(coefs=list(coefs))

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases. Assigning to them or editing them takes effect."""
        return self._held("intercepts")

    @intercepts_.setter
    def intercepts_(self, intercepts: list[Array]) -> None:
        self._coefficients = self._coefficients._replace(intercepts=list(intercepts))

    @property
    def scaling_(self) -> Scaling | None:
        """What `standardize` found, or None. Assign it beside `coefs_`, or before a first fit to use that."""
        return (
            self._assigned_scaling if self._assigned_scaling and not self._net else self._network().scaling_
        )

    @scaling_.setter
    def scaling_(self, scaling: Any) -> None:
        if self._net:
            self._network().scaling_ = scaling
        else:
            self._assigned_scaling = as_scaling(scaling)

    def _publish(self, state: State, engine: str) -> None:
        """Hold `state`, and show it in scikit-learn's attributes."""
        self._net = Network._around(state, Placement.of(self))
        self._coefficients, architecture = self._coefficients.viewing(state), state.architecture
        self.__dict__.pop("_stream", None)
        self.n_layers_, self.n_outputs_ = len(architecture.sizes), architecture.sizes[-1]
        self.out_activation_ = architecture.objective.output.name
        if (own := architecture.output_activation) is not None:
            self.out_activation_ = "logistic" if own == "sigmoid" else activation_function(own).name
        self._show_progress(engine)

    def _show_progress(self, engine: str) -> None:
        assert self._net is not None
        self._net.engine_ = self.engine_ = engine
        progress, history = self._net._state.progress, self._net.history_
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

    def _predictor(self) -> tuple[Predictor, str]:
        return self._network()._predictor, self.device

    def hidden_features(self, X: Any, layer: int = -1) -> Array:
        """The activations of a hidden layer, (rows, units). `layer` indexes `hidden_layer_sizes`."""
        hidden = self._network()._state.architecture.depth - 1
        if not isinstance(layer, int | np.integer) or not -hidden <= layer < hidden:
            way_out = f"Use {-hidden} to {hidden - 1}." if hidden else "Fit a model that has one."
            raise ValueError(f"layer={layer!r} is not one of the {hidden} hidden layers. {way_out}")
        return self._map(X, lambda _, h, dtype: h[0].T.astype(dtype, copy=False), 1 + layer % hidden)

    def with_new_head(self, classes_or_outputs: Any) -> Self:
        """A copy with a new last layer, for these classes or so many outputs, and with `warm_start=True`.

        Its `fit` goes on from this model's hidden layers and input scaling; `frozen_layers` keeps them fixed.
        """
        state, model = self._network()._state, copy.deepcopy(self)
        sizes = (*state.architecture.sizes[:-1], model._adopt_head(classes_or_outputs))
        head = model._architecture(sizes, model._settings())
        names = ("sizes", "loss", "loss_parameter", "output_activation")
        architecture = replace(state.architecture, **{name: getattr(head, name) for name in names})
        model._publish(with_new_head(state, architecture, generator_of(model)), "")
        model.warm_start, model._has_new_head = True, True
        return model

    def to_sklearn(self) -> Any:
        """scikit-learn's own estimator with these weights, and any standardisation folded into them."""
        from gpunn.storage.to_sklearn import to_sklearn

        return to_sklearn(self)

    # Stored forms

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        network = self._network()._encode(optimizer)
        return self._encode_own() | {"network": network}

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model, network = cls._decode_own(encoded), Network._decode(encoded["network"])
        settle_here(model)
        model._publish(network._state, getattr(network, "engine_", ""))
        model._remember_parameters()
        return model

    def __getstate__(self) -> dict[str, Any]:
        if not self.__sklearn_is_fitted__():
            return super().__getstate__()
        self._network()
        rebuilt = ("_coefficients", "_stream")
        return {name: value for name, value in super().__getstate__().items() if name not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._net:
            self._coefficients = Coefficients().viewing(self._net._state)
            settle_here(self)
            if not self._fitted_with:
                self._remember_parameters()
        elif "_coefs" in state or "_intercepts" in state:  # version 1, with only one of the two assigned
            self._coefficients = Coefficients(
                self.__dict__.pop("_coefs", None), self.__dict__.pop("_intercepts", None)
            )
