import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network
from sklearn.base import clone
from sklearn.exceptions import FitFailedWarning, NotFittedError

from gpunn import (
    DivergenceError,
    MLPClassifier,
    MLPEnsembleClassifier,
    MLPEnsembleRegressor,
    MLPRegressor,
    fit_together,
)
from gpunn.engines.task import Walk
from gpunn.training import trainer
from tests.support import assert_close, problem

X, SIGNAL = problem(70, 4, 3, "huber")
LABELS, Y, WEIGHTS = np.array(["a", "b", "c"])[SIGNAL.argmax(axis=1)], SIGNAL[:, 0], 1.0 + np.arange(70) % 3
BASE = {
    "hidden_layer_sizes": 5,
    "batch_size": 16,
    "max_iter": 4,
    "random_state": 0,
    "precision": "float64",
    "device": "cpu",
}


@pytest.fixture
def epochs(monkeypatch):
    """The row order of each epoch that any stack runs."""
    seen, build = [], trainer.build_engine

    def build_watched(*arguments):
        name, engine = build(*arguments)
        start = engine.start_epoch

        def watched(epoch):
            order = epoch.order
            seen.append((order.resolved, order.walks.copy(), len(order.shuffles)))
            start(epoch)

        engine.start_epoch = watched
        return name, engine

    monkeypatch.setattr(trainer, "build_engine", build_watched)
    return seen


@pytest.mark.parametrize("early_stopping", [False, True])
def test_each_model_ends_as_if_fitted_alone(early_stopping, placement, epochs):
    own = [
        {},
        {"random_state": 1, "learning_rate_init": 0.1, "alpha": 1, "max_iter": 2},
        {"dropout": 0.3, "weight_decay": 0.5, "beta_2": 0.9, "standardize": True, "learning_rate": "cosine"},
        {
            "validation_fraction": 0.3,
            "n_iter_no_change": 1,
            "tol": 0.2,
            "max_iter": 9,
            "class_weight": "balanced",
        },
        {"max_grad_norm": 0.1, "label_smoothing": 0.2, "shuffle": False},
    ]
    models = [MLPClassifier(**BASE | placement | options, early_stopping=early_stopping) for options in own]
    assert fit_together(models, X, LABELS, WEIGHTS) == models
    assert len(epochs[0][1]) == 5
    for model in models:
        alone = clone(model).set_params(device="cpu", engine="eager").fit(X, LABELS, WEIGHTS)
        assert model.engine_ == placement["engine"]
        assert_close(model.coefs_, alone.coefs_, 1e-9)
        assert_close(
            model.loss_curve_ + (model.validation_scores_ or []),
            alone.loss_curve_ + (alone.validation_scores_ or []),
            1e-9,
        )
        assert_close(model.predict_proba(X), alone.predict_proba(X), 1e-9)


def test_models_that_cannot_stack_are_fitted_all_the_same():
    table = pd.DataFrame(X, columns=list("abcd"))
    own = [
        {},
        {"hidden_layer_sizes": (2, 2)},
        {"solver": "lbfgs"},
        {"solver": "sgd"},
        {"loss": "huber"},
        {"warm_start": True},
    ]
    models, alone = ([MLPRegressor(**BASE | options) for options in own] for _ in "12")
    for _ in range(2):
        for model, other in zip(fit_together(models, table, Y), alone):
            assert_close(model.predict(table), other.fit(table, Y).predict(table), 1e-9)


def test_one_that_diverges_is_reported_and_harms_no_other(placement):
    models = [
        MLPRegressor(**BASE | placement, solver="sgd", learning_rate_init=rate)
        for rate in (0.01, 1e100, 0.02)
    ]
    with pytest.warns(FitFailedWarning, match=r"models\[1\] was left as it was. The loss diverged"):
        fit_together(models, X, Y)
    with pytest.raises(NotFittedError):
        models[1].predict(X)
    for model in models[::2]:
        assert_close(model.coefs_, clone(model).fit(X, Y).coefs_, 1e-9)


def test_stopped_models_leave_the_stack_or_get_no_rows(placement, epochs):
    fit_together([MLPRegressor(**BASE | placement | {"max_iter": n}) for n in (1, 3, 2)], X, Y)
    assert [np.count_nonzero(walks[:, Walk.COUNT]) for _, walks, _ in epochs] == [3, 2, 1]
    if placement["engine"] in ("eager", "graph"):  # their products cannot skip a model
        assert [len(walks) for _, walks, _ in epochs] == [3, 2, 1]


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ([], "models is empty"),
        (MLPRegressor(), "Give a list"),
        ([MLPRegressor(), MLPClassifier()], "mix classifiers and regressors"),
        ([MLPRegressor(), neural_network.MLPRegressor()], r"models\[1\] is a sklearn"),
        ([MLPRegressor(), MLPRegressor(alpha=-1)], "alpha=-1"),
        ([MLPRegressor()] * 2, "same estimator twice"),
        ([MLPRegressor(), MLPRegressor(loss="poisson")], "needs targets of 0 or more"),
    ],
)
def test_bad_lists_are_refused_before_any_training(models, message, epochs):
    with pytest.raises(ValueError, match=message):
        fit_together(models, X, Y)
    assert epochs == []
    assert not any(hasattr(model, "n_features_in_") for model in (models if isinstance(models, list) else []))


def test_an_ensemble_is_the_mean_of_members_that_differ(placement, epochs):
    ensemble = MLPEnsembleClassifier(MLPClassifier(**BASE | placement), 3, random_state=0).fit(X, LABELS)
    each = np.array([member.predict_proba(X) for member in ensemble.estimators_])
    assert each.std(axis=0).min() > 1e-4
    assert_close(ensemble.predict_proba(X), each.mean(axis=0))
    assert_close(ensemble.predict_log_proba(X), np.log(each.mean(axis=0)))
    assert (ensemble.predict(X) == ensemble.classes_[each.mean(axis=0).argmax(axis=1)]).all()
    orders = [rows[:, member].ravel()[:70] for rows, _, _ in epochs for member in range(3)]
    assert all(sorted(order) == list(range(70)) for order in orders)
    assert len({frozenset(order[:16]) for order in orders}) == 12
    assert {shuffles for _, _, shuffles in epochs} == {1}
    reference = MLPEnsembleClassifier(MLPClassifier(**BASE, engine="eager"), 3, random_state=0).fit(X, LABELS)
    assert_close(ensemble.predict_proba(X), reference.predict_proba(X))


@pytest.mark.parametrize("y", [Y, SIGNAL])
def test_an_ensemble_gives_its_members_spread(y, device):
    member = MLPRegressor(**BASE | {"device": device}, standardize=True, early_stopping=True)
    ensemble = MLPEnsembleRegressor(member, 4).fit(X, y * 100)
    ensemble.estimators_[0].coefs_[0][:] = 0
    each = np.array([member.predict(X) for member in ensemble.estimators_])
    assert_close(list(ensemble.predict(X, return_std=True)), [each.mean(axis=0), each.std(axis=0)])


def test_an_ensemble_fails_whole():
    with pytest.raises(ValueError, match="MLPEnsembleRegressor needs a MLPRegressor"):
        MLPEnsembleRegressor(MLPClassifier()).fit(X, Y)
    with pytest.raises(ValueError, match="n_estimators=0"):
        MLPEnsembleRegressor(n_estimators=0).fit(X, Y)
    ensemble = MLPEnsembleRegressor(MLPRegressor(**BASE, solver="sgd", learning_rate_init=1e100))
    with pytest.raises(DivergenceError):
        ensemble.fit(X, Y)
    assert not hasattr(ensemble, "estimators_")


def test_a_stack_warns_once():
    with warnings.catch_warnings(record=True, action="always") as caught:
        MLPEnsembleRegressor(MLPRegressor(**BASE)).fit(X * 1e4, Y)
    assert [warning.category.__name__ for warning in caught] == ["ConvergenceWarning"]
    assert {warning.filename for warning in caught} == {__file__}
