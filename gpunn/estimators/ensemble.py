"""Ensembles whose members train and predict as one stack."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import validate_data

from gpunn import checks
from gpunn.estimators import changes
from gpunn.estimators.base import BaseMLP
from gpunn.estimators.classifier import MLPClassifier
from gpunn.estimators.estimator import decode_parameters, encode_parameters, known_to_skl2onnx
from gpunn.estimators.fitting import MLPEstimator, warn_if_unconverged
from gpunn.estimators.inputs import Problem
from gpunn.estimators.model import Given
from gpunn.estimators.network_options import check_size
from gpunn.estimators.predicting import Classifying, Regressing
from gpunn.estimators.regressor import MLPRegressor
from gpunn.estimators.together import check_ours
from gpunn.training import randomness
from gpunn.training.ensemble import Ensemble, ensemble_of
from gpunn.training.fit import ModelFit
from gpunn.training.hyperparameters import settle_here


class BaseEnsemble(MLPEstimator):
    _member: ClassVar[Any]
    _has_new_head = False
    estimators_: list[Any]

    def __init__(self, estimator: Any = None, n_estimators: int = 8, *, random_state: Any = None) -> None:
        self.estimator = estimator
        self.n_estimators = n_estimators
        self.random_state = random_state

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "estimators_")

    def _template(self) -> BaseMLP:
        template = self._member() if self.estimator is None else self.estimator
        check_ours("estimator", template)
        if not isinstance(template, self._member):
            raise ValueError(
                f"estimator is a {type(template).__name__}, but {self._kind} needs a {self._member._kind}."
            )
        template._settings()
        return template  # type: ignore[no-any-return]

    def _watched_parameters(self) -> dict[str, Any]:
        template = self._member() if self.estimator is None else self.estimator
        check_ours("estimator", template)
        return self._parameters() | {f"estimator__{name}": v for name, v in template._parameters().items()}

    def _begin_fits(self, given: Given) -> list[ModelFit]:
        template = self._template()
        template._retrace_functions()
        count = checks.whole_number("n_estimators", self.n_estimators, most=checks.MOST_MEMBERS)
        generator = randomness.generator_for(
            template.random_state if self.random_state is None else self.random_state
        )
        parameters = clone(template).get_params()
        seeds = generator.randint(2**31 - 1, size=count).tolist()
        if self._has_new_head:
            members = self._members_to_go_on(parameters, count)
        else:
            members = [type(template)(**parameters | {"random_state": seed}) for seed in seeds]
        problem = members[0]._read(given, continues_fit=self._has_new_head)
        fits = [members[0]._begin(problem)]
        check_size("hidden_layer_sizes", fits[0].state.architecture, count)
        fits += [member._begin(problem) for member in members[1:]]
        _share_one_shuffle(fits, generator)
        self._adopt(problem)
        return fits

    def _members_to_go_on(self, parameters: dict[str, Any], count: int) -> list[BaseMLP]:
        if count != len(self.estimators_):
            raise ValueError(
                f"n_estimators={count}, but with_new_head gave this ensemble {len(self.estimators_)} members "
                "to go on from. Set it back."
            )
        members = [copy.deepcopy(member) for member in self.estimators_]
        for member in members:
            member.set_params(**parameters | {"random_state": member.random_state, "warm_start": True})
        return members

    def with_new_head(self, classes_or_outputs: Any) -> Self:
        """A copy in which each member has a new last layer. Its `fit` goes on from those members."""
        self._check_fitted()
        model = copy.deepcopy(self)
        model._hold([member.with_new_head(classes_or_outputs) for member in self.estimators_])
        if hasattr(self, "classes_"):
            model.classes_, model._sparse_labels = (
                model.estimators_[0].classes_,
                model.estimators_[0]._sparse_labels,
            )
        model._has_new_head = True
        return model

    def _resume_fits(self, given: Given) -> list[ModelFit]:
        self._check_fitted()
        members = [copy.deepcopy(member) for member in self.estimators_]
        self._pass_on_changes(members, changes.ON_RESUME, "before resume")
        problem = members[0]._read(given, continues_fit=True)
        self._adopt(problem)
        return [member._resumed(problem, given) for member in members]

    def _adopt(self, problem: Problem) -> None:
        validate_data(self, problem.named_X, skip_check_array=True)
        if problem.classes is not None:
            self.classes_, self._sparse_labels = problem.classes, problem.sparse_labels
        self._remember_parameters()

    def _pass_on_changes(self, members: list[BaseMLP], allowed: Sequence[str], when: str) -> None:
        self._refuse_fixed(allowed, when)
        for name, value in changes.changed(self._fitted_with, self._watched_parameters()).items():
            for member in members:
                setattr(member, name.removeprefix("estimator__"), value)
        self._remember_parameters()

    def _show(self, fits: Sequence[ModelFit]) -> None:
        for fit in fits:
            fit.model._show([fit])
        self._hold([fit.model for fit in fits])

    def _hold(self, members: list[BaseMLP]) -> None:
        self.estimators_, self.engine_ = members, members[0].engine_
        self.n_iter_ = max(member.n_iter_ for member in members)

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        self._pass_on_changes([fit.model for fit in fits], changes.IN_CALLBACK, "in a callback")
        for fit in fits:
            fit.model._take_edits([fit])
        if len({fit.hyperparameters.batch_size for fit in fits}) > 1:
            raise ValueError("A callback gave the members different batch_size. Set estimator__batch_size.")

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        if warns:
            warn_if_unconverged(fits)
        self._show(fits)

    def _ensemble(self) -> Ensemble:
        self._check_fitted()
        states = [member._net._current() for member in self.estimators_]
        return ensemble_of(self, states, vars(self).get("classes_"), self._head_type)

    def _placement(self) -> tuple[str, str]:
        source = self.estimators_[0] if self.estimator is None else self.estimator
        return source.device, "compiled" if self.engine_ == "compiled" else source.engine

    def to_sklearn(self) -> Any:
        """Refused: no scikit-learn MLP is a mean of several."""
        raise ValueError(
            f"scikit-learn's MLP cannot express a {self._kind}. Convert each of estimators_, or use to_onnx."
        )

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        own, template = self._encode_own(), None
        if self.estimator is not None:
            template = encode_parameters(self.estimator._parameters())
        return own | {
            "estimator": template,
            "members": [member._encode(optimizer) for member in self.estimators_],
        }

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model = cls._decode_own(encoded)
        if encoded["estimator"] is not None:
            model.estimator = cls._member(**decode_parameters(encoded["estimator"]))
            settle_here(model.estimator)
        model._hold([cls._member._decode(member) for member in encoded["members"]])
        model._remember_parameters()
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__() and self.estimator is not None:
            settle_here(self.estimator)
        if self.__sklearn_is_fitted__() and not self._fitted_with:
            self._remember_parameters()


def _share_one_shuffle(fits: list[ModelFit], generator: np.random.RandomState) -> None:
    """On a GPU a shuffle costs more than a member's epoch, so each walks a shared one in its own stride."""
    shared = randomness.state_of(np.random.RandomState(generator.randint(2**31 - 1)))
    for fit in fits:
        if fit.hyperparameters.shuffle:
            count = len(fit.rows)
            stride, fit.run.shift = generator.randint(count, size=2).tolist()
            while not stride or math.gcd(stride, count) != 1:  # or some rows would never come up
                stride += 1
            fit.run.generator, fit.run.stride = shared, stride


@known_to_skl2onnx
class MLPEnsembleClassifier(Classifying, BaseEnsemble):
    """The mean probability of `n_estimators` copies of an `MLPClassifier`, which end in `estimators_`.

    estimator : MLPClassifier or None
        The members' parameters; by default that class's own.
    n_estimators : int
        At most 10,000. They train as one stack.
    random_state : int, a NumPy generator or None
        Gives each member a seed, and so its own initial weights, validation split and row order.
        With None, the estimator's `random_state` does.
    """

    _kind = "MLPEnsembleClassifier"
    _member = MLPClassifier


@known_to_skl2onnx
class MLPEnsembleRegressor(Regressing, BaseEnsemble):
    """The mean prediction of `n_estimators` copies of an `MLPRegressor`, which end in `estimators_`.

    estimator : MLPRegressor or None
        The members' parameters; by default that class's own.
    n_estimators : int
        At most 10,000. They train as one stack.
    random_state : int, a NumPy generator or None
        Gives each member a seed, and so its own initial weights, validation split and row order.
        With None, the estimator's `random_state` does.
    """

    _kind = "MLPEnsembleRegressor"
    _member = MLPRegressor

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The members' mean; with `return_std`, also their standard deviation.

        With loss="gaussian", that is the square root of their variance plus the mean of those they state.
        """
        if not return_std:
            return super().predict(X)
        return tuple(self._map(X, Ensemble.with_spread).swapaxes(0, 1))
