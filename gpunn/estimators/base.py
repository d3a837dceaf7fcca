"""What `MLPClassifier` and `MLPRegressor` share: one network, exposed through scikit-learn's attributes."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from gpunn.data.heads import Head
from gpunn.engines.device import weight_type
from gpunn.estimators import changes
from gpunn.estimators.fitting import MLPEstimator, warn_if_unconverged
from gpunn.estimators.inputs import Problem, read_problem
from gpunn.estimators.model import Given
from gpunn.estimators.network_options import with_new_head
from gpunn.estimators.settings import Settings, read_settings
from gpunn.estimators.starting import architecture_for, begin_fit, resume_fit
from gpunn.estimators.weights import (
    Scaling,
    as_scaling,
    check_only_matrices,
    flatten_theta,
    theta_of,
    with_scaling,
    with_theta,
)
from gpunn.network import Network
from gpunn.program import steps
from gpunn.program.formulas.activations import activation_function
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.training import randomness
from gpunn.training.ensemble import Ensemble, ensemble_of
from gpunn.training.fit import ModelFit
from gpunn.training.hyperparameters import Placement, settle_here

_CURVES = (
    "loss_curve_",
    "best_loss_",
    "validation_scores_",
    "validation_loss_curve_",
    "best_validation_score_",
)


class BaseMLP(MLPEstimator):
    _net: Network | None = None
    # Weights and a scaling that the user assigned before there was a network to hold them.
    _assigned_weights: tuple[Any, Any] = (None, None)
    _assigned_scaling: Scaling | None = None

    def _keep_parameters(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    # What differs between the classifier and the regressor

    def _settings(self) -> Settings:
        return read_settings(self)

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> tuple[Head, Problem]:
        """Check the targets against this estimator.

        Returns its head, and the problem with its final weights.
        """
        raise NotImplementedError

    def _adopt_head(self, classes_or_outputs: Any) -> Head:
        """Adopt the classes or the number of outputs that `with_new_head` was given, and return the head."""
        raise NotImplementedError

    def _head_with(self, outputs: int) -> Head:
        """The head for weights that were assigned to an unfitted estimator."""
        raise NotImplementedError

    # Fitting

    def _continues_fit(self, is_partial: bool = False) -> bool:
        return (is_partial or bool(self.warm_start)) and self.__sklearn_is_fitted__()

    def _generator(self) -> np.random.RandomState:
        """With no seed this is NumPy's global generator, as in scikit-learn."""
        seed = self.random_state
        return randomness.generator_for(
            check_random_state(None) if seed is None or seed is np.random else seed
        )

    def _read(self, given: Given, continues_fit: bool, classes: Array = None) -> Problem:
        if continues_fit:
            self._network()  # applies any assigned weights, which say how many features there are
        return read_problem(self, given, continues_fit, classes)

    def _begin(self, problem: Problem, is_partial: bool = False, earlier: State | None = None) -> ModelFit:
        self._retrace_functions()
        self.__dict__.pop("_stream", None)
        settings, continues_fit = self._settings(), self._continues_fit(is_partial)
        earlier = earlier or (self._network()._state if continues_fit else None)
        if problem.reader is not self:
            validate_data(self, problem.named_X, reset=not continues_fit, skip_check_array=True)
        head, problem = self._adopt_targets(problem, continues_fit)
        scaling = self.__dict__.pop("_assigned_scaling", None)
        fit = begin_fit(settings, head, problem, self._generator(), earlier, scaling, is_partial)
        fit.model = self
        self._remember_parameters()
        return fit

    def _begin_fits(self, given: Given) -> list[ModelFit]:
        self._settings()
        return [self._begin(self._read(given, self._continues_fit()))]

    def _resume_fits(self, given: Given) -> list[ModelFit]:
        return [self._resumed(self._read(given, continues_fit=True), given)]

    def _resumed(self, problem: Problem, given: Given) -> ModelFit:
        self.__dict__.pop("_stream", None)
        self._refuse_fixed(changes.ON_RESUME, "before resume")
        settings, (_, problem) = self._settings(), self._adopt_targets(problem, True)
        fit = resume_fit(settings, problem, self._network()._state, given.ranks)
        fit.model = self
        changes.follow(settings, fit, warns_if_over=True)
        self._remember_parameters()
        return fit

    def _show(self, fits: Sequence[ModelFit]) -> None:
        (fit,) = fits
        if not (fit.is_continued and self._net):
            self._net, fit.is_continued = Network._around(replace(fit.state), Placement.of(self)), True
        self._publish(replace(fit.state), fit.engine or getattr(self, "engine_", ""))

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        (fit,) = fits
        fit.take_weights(self._network()._state)
        if changes.changed(self._fitted_with, self._watched_parameters()):
            allowed = changes.IN_LBFGS if fit.hyperparameters.lbfgs_evaluations else changes.IN_CALLBACK
            self._refuse_fixed(allowed, "in a callback")
            changes.follow(self._settings(), fit)
            self._remember_parameters()

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        (fit,) = fits
        if warns and not fit.is_partial:
            warn_if_unconverged(fits)
        if not isinstance(self.random_state, int | np.integer):
            randomness.move_on(self._generator(), fit.first_generator, fit.run.generator)
        self._show(fits)

    # The fitted network

    def __sklearn_is_fitted__(self) -> bool:
        return self._net is not None or all(part is not None for part in self._assigned_weights)

    def _network(self) -> Network:
        """The fitted network, after applying any edits to `coefs_`, `intercepts_` or its own `theta`."""
        if self._net is None:
            self._check_fitted()
            self._publish(self._state_from_assigned(), "")
        assert self._net is not None
        self._net._current()
        return self._net

    def _state_from_assigned(self) -> State:
        theta, dtype = theta_of(*self._assigned_weights), weight_type(self.precision)
        if self.encoding is not None:
            raise ValueError(
                "coefs_ and intercepts_ do not hold the table of an encoding, so assigning them cannot make "
                "an unfitted model a fitted one. Copy a fitted model with copy.deepcopy."
            )
        sizes, flat = flatten_theta(theta)
        settings = read_settings(self, hidden=sizes[1:-1])
        architecture = architecture_for(
            settings, sizes[0], vars(self).get("feature_names_in_"), self._head_with(sizes[-1])
        )
        check_only_matrices(architecture, "make an unfitted model a fitted one")
        state = State(architecture, flat, settings.network.dropout)
        scaling = vars(self).get("_assigned_scaling")
        checked = with_theta(state, theta, dtype)
        state = with_scaling(state, scaling, dtype) if scaling else checked
        self.n_features_in_ = sizes[0]
        self.__dict__.pop("_assigned_scaling", None)
        return state

    @property
    def network_(self) -> Network:
        """The fitted `Network`, which shares its weights with this estimator."""
        network = self._network()
        vars(network).update(vars(Placement.of(self)))
        return network

    def _weights(self, name: str) -> list[Array]:
        if self._net:
            return self._net._weights(name)
        if (assigned := self._assigned_weights[name == "intercepts"]) is None:
            self._check_fitted()
        return assigned  # type: ignore[no-any-return]

    def _assign(self, name: str, arrays: list[Array]) -> None:
        if self._net:
            self._net._assign(name, list(arrays))
        elif name == "coefs":
            self._assigned_weights = list(arrays), self._assigned_weights[1]
        else:
            self._assigned_weights = self._assigned_weights[0], list(arrays)

    @property
    def coefs_(self) -> list[Array]:
        """Each layer's weights, (inputs, units), in the data's units. Assigning or editing takes effect."""
        return self._weights("coefs")

    @coefs_.setter
    def coefs_(self, coefs: list[Array]) -> None:
        self._assign("coefs", coefs)

    @property
    def intercepts_(self) -> list[Array]:
        """Each layer's biases. Assigning to them or editing them takes effect."""
        return self._weights("intercepts")

    @intercepts_.setter
    def intercepts_(self, intercepts: list[Array]) -> None:
        self._assign("intercepts", intercepts)

    @property
    def scaling_(self) -> Scaling | None:
        """The means and scales that training uses, or None. Assigning them changes no prediction."""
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
        if self._net:
            vars(self._net).update(vars(Placement.of(self)))
            self._net._hold(state)
        else:
            self._net = Network._around(state, Placement.of(self))
        for name in ("_stream", "_assigned_weights"):
            self.__dict__.pop(name, None)
        architecture = state.architecture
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

    def _ensemble(self) -> Ensemble:
        return ensemble_of(self, [self._network()._state], vars(self).get("classes_"), self._head_type)

    def _placement(self) -> tuple[str, str]:
        return self.device, "compiled" if self.engine_ == "compiled" else self.engine

    def hidden_features(self, X: Any, layer: int = -1) -> Array:
        """The activations of a hidden layer, (rows, units). `layer` indexes `hidden_layer_sizes`."""
        hidden = self._network()._state.architecture.depth - 1
        if not isinstance(layer, int | np.integer) or not -hidden <= layer < hidden:
            way_out = f"Use {-hidden} to {hidden - 1}." if hidden else "Fit a model that has one."
            raise ValueError(f"layer={layer!r} is not one of the {hidden} hidden layers. {way_out}")
        return self._map(
            X, lambda _, h, dtype: h[0].T.astype(dtype, copy=False), steps.HiddenValues(1 + layer % hidden)
        )

    def with_new_head(self, classes_or_outputs: Any) -> Self:
        """A copy with a new last layer, for these classes or this many outputs, and with `warm_start=True`.

        Its `fit` starts from this model's hidden layers and input scaling; `frozen_layers` keeps them fixed.
        """
        state, model = self._network()._state, copy.deepcopy(self)
        model._settings()
        architecture = model._adopt_head(classes_or_outputs).on(state.architecture)
        model._publish(with_new_head(state, architecture, model._generator()), "")
        model.warm_start = True
        return model

    def to_sklearn(self) -> Any:
        """scikit-learn's own estimator with these weights, and any standardisation folded into them."""
        from gpunn.estimators.to_sklearn import to_sklearn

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
        if self.__sklearn_is_fitted__():
            self._network()
        return {name: value for name, value in super().__getstate__().items() if name != "_stream"}

    def __copy__(self) -> Self:
        """With its own `Network`, or assigning to the copy's weights would change the original's."""
        model = type(self).__new__(type(self))
        model.__setstate__(self.__getstate__() | {"_net": copy.copy(self._net)})
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._net:
            settle_here(self)
            if not self._fitted_with:
                self._remember_parameters()
