"""Ensembles whose members train and predict as one stack."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import validate_data

from gpunn import checks
from gpunn.data.arrays import namespace
from gpunn.estimators.base import BaseMLP, warn_if_unconverged
from gpunn.estimators.classifier import MLPClassifier
from gpunn.estimators.fitted import Estimator, decode_parameter, encode_parameter
from gpunn.estimators.fitting import Fitting, Given
from gpunn.estimators.inputs import Problem
from gpunn.estimators.predicting import Classifying, Predicting, Regressing, as_targets
from gpunn.estimators.regressor import MLPRegressor
from gpunn.estimators.together import check_ours
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.model import RunOptions
from gpunn.training import randomness
from gpunn.training.job import Job
from gpunn.training.placement import settle_here
from gpunn.training.ranks import Ranks


class _Ensemble(Fitting, Predicting, Estimator):
    _member: ClassVar[Any]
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

    def _fit(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        template, count = self._template(), checks.whole_number("n_estimators", self.n_estimators)
        generator = randomness.generator_for(
            template.random_state if self.random_state is None else self.random_state
        )
        parameters = clone(template).get_params()
        seeds = generator.randint(2**31 - 1, size=count).tolist()
        members = [type(template)(**parameters | {"random_state": seed}) for seed in seeds]
        problem = members[0]._read(training, held_out, ranks, False)
        jobs = [member._begin(problem, ranks, False) for member in members]
        _share_one_shuffle(jobs, generator)
        self._run(members, jobs, problem, ranks, options)

    def _resume(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        self._check_fitted()
        members = [type(member)._decode(member._encode(True)) for member in self.estimators_]
        problem = members[0]._read(training, held_out, ranks, True)
        self._run(members, [member._resumed(problem, ranks) for member in members], problem, ranks, options)

    def _run(
        self, members: list[BaseMLP], jobs: list[Job], problem: Problem, ranks: Ranks, options: RunOptions
    ) -> None:
        def publish() -> None:
            for member, job in zip(members, jobs):
                member._show(job)
            self.estimators_, self.engine_ = members, members[0].engine_
            self.n_iter_ = max(member.n_iter_ for member in members)

        validate_data(self, problem.named_X, skip_check_array=True)
        if problem.classes is not None:
            self.classes_, self._sparse_labels = problem.classes, problem.sparse_labels
        self._train(jobs, ranks, options, publish, lambda: [member._network()._state for member in members])
        if not ranks.rank:
            warn_if_unconverged(jobs)
        publish()

    def _predictor(self) -> tuple[Predictor, str]:
        """Made anew each time, since the members' weights are the user's to edit."""
        self._check_fitted()
        device = self.estimators_[0].device if self.estimator is None else self.estimator.device
        return Predictor([member._network()._state for member in self.estimators_]), device

    def to_sklearn(self) -> Any:
        """Refused: no scikit-learn MLP is a mean of several."""
        raise ValueError(
            f"scikit-learn's MLP cannot express a {self._kind}. Convert each of estimators_, or use to_onnx."
        )

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        own, template = self._encode_own(), None
        if self.estimator is not None:
            names = self._member().get_params()
            template = {name: encode_parameter(getattr(self.estimator, name)) for name in names}
        return own | {
            "estimator": template,
            "members": [member._encode(optimizer) for member in self.estimators_],
        }

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Self:
        model = cls._decode_own(encoded)
        if encoded["estimator"] is not None:
            model.estimator = cls._member(
                **{name: decode_parameter(v) for name, v in encoded["estimator"].items()}
            )
            settle_here(model.estimator)
        model.estimators_ = [cls._member._decode(member) for member in encoded["members"]]
        model.engine_, model.n_iter_ = model.estimators_[0].engine_, max(m.n_iter_ for m in model.estimators_)
        return model

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.__sklearn_is_fitted__() and self.estimator is not None:
            settle_here(self.estimator)


def _share_one_shuffle(jobs: list[Job], generator: np.random.RandomState) -> None:
    """On a GPU a shuffle costs more than a member's epoch, so each walks a shared one in its own stride."""
    shared = randomness.state_of(np.random.RandomState(generator.randint(2**31 - 1)))
    for job in jobs:
        if job.recipe.shuffle:
            count = len(job.rows)
            stride, job.run.shift = generator.randint(count, size=2).tolist()
            while not stride or math.gcd(stride, count) != 1:  # or some rows would never come up
                stride += 1
            job.run.generator, job.run.stride = shared, stride


class MLPEnsembleClassifier(Classifying, _Ensemble):
    """The mean probability of `n_estimators` copies of an `MLPClassifier`, which end in `estimators_`.

    Each has its own seed, and so its own initial weights, validation split and row order.
    """

    _kind = "MLPEnsembleClassifier"
    _member = MLPClassifier


class MLPEnsembleRegressor(Regressing, _Ensemble):
    """The mean prediction of `n_estimators` copies of an `MLPRegressor`, which end in `estimators_`.

    Each has its own seed, and so its own initial weights, validation split and row order.
    """

    _kind = "MLPEnsembleRegressor"
    _member = MLPRegressor

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The members' mean; with `return_std`, also their standard deviation."""
        if not return_std:
            return super().predict(X)

        def both(predictor: Predictor, u: Array, dtype: Any) -> Array:
            y = predictor.outputs(u, dtype)
            return namespace(y).stack([as_targets(y.mean(axis=0)), as_targets(y.std(axis=0))], axis=1)

        result = self._map(X, both)
        return result[:, 0], result[:, 1]
