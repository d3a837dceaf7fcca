"""The same seed gives scikit-learn's own run."""

import inspect
import warnings

import numpy as np
import pytest
from scipy import sparse
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning

import gpunn
from tests.support import assert_close, problem

X, SIGNAL = problem(110, 5, 3, "huber")
WEIGHTS = np.random.default_rng(1).uniform(0.2, 2, 110)
TARGETS = {
    "binary": ("MLPClassifier", np.where(SIGNAL[:, 0] > 0.3, "yes", "no"), {}),
    "multiclass": ("MLPClassifier", SIGNAL.argmax(axis=1) * 2 - 1, {}),
    "multilabel": ("MLPClassifier", (SIGNAL > 0).astype(int), {}),
    "regression": ("MLPRegressor", SIGNAL[:, 0], {}),
    "multioutput": ("MLPRegressor", SIGNAL, {}),
    "poisson": ("MLPRegressor", np.exp(SIGNAL[:, :2]).round(), {"loss": "poisson"}),
}
CURVES = (
    "loss_",
    "best_loss_",
    "loss_curve_",
    "validation_scores_",
    "best_validation_score_",
    "t_",
    "n_iter_",
)


def pair(kind, placement=None, precision="float64", **options):
    name, y, own = TARGETS[kind]
    options = (
        {"hidden_layer_sizes": (7, 4), "batch_size": 32, "max_iter": 6, "random_state": 3, "alpha": 0.1}
        | own
        | options
    )
    return (
        getattr(gpunn, name)(**options, **placement or {"device": "cpu"}, precision=precision),
        getattr(neural_network, name)(**options),
        y,
    )


def assert_same(ours, theirs, tolerance=1e-9):
    assert_close(ours.coefs_, theirs.coefs_, tolerance)
    assert_close(ours.intercepts_, theirs.intercepts_, tolerance)
    assert not [name for name in vars(theirs) if name.endswith("_") and not hasattr(ours, name)]
    for name in CURVES:
        if getattr(theirs, name, None) is None:
            assert getattr(ours, name, None) is None
        else:
            assert_close(getattr(ours, name), getattr(theirs, name), tolerance)
    for name in ("n_layers_", "n_outputs_", "out_activation_", "n_features_in_"):
        assert getattr(ours, name) == getattr(theirs, name)
    if hasattr(theirs, "classes_"):
        assert ours.classes_.tolist() == theirs.classes_.tolist()
        assert ours.predict(X).dtype == theirs.predict(X).dtype
        assert (ours.predict(X) == theirs.predict(X)).all()
        assert_close(ours.predict_proba(X), theirs.predict_proba(X), tolerance)
        assert_close(ours.predict_log_proba(X), theirs.predict_log_proba(X), tolerance)
    else:
        assert_close(ours.predict(X), theirs.predict(X), tolerance)


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_every_parameter_has_its_default_and_position(name):
    ours, theirs = getattr(gpunn, name), getattr(neural_network, name)
    assert not [m for m in dir(theirs()) if not m.startswith("_") and not hasattr(ours(), m)]
    for method in ("__init__", "fit", "partial_fit", "predict", "score"):
        mine, expected = (
            [(p.name, p.default, p.kind) for p in inspect.signature(getattr(cls, method)).parameters.values()]
            for cls in (ours, theirs)
        )
        assert mine[: len(expected)] == expected
        assert all(kind is inspect.Parameter.KEYWORD_ONLY for *_, kind in mine[len(expected) :])


@pytest.mark.parametrize("kind", TARGETS)
def test_early_stopping_with_weights_on_every_engine(kind, placement):
    ours, theirs, y = pair(
        kind,
        placement,
        early_stopping=True,
        n_iter_no_change=1,
        tol=0.05,
        learning_rate_init=0.02,
        max_iter=30,
    )
    assert_same(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))
    assert ours.n_iter_ < 30


@pytest.mark.parametrize("kind", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"activation": "logistic", "shuffle": False, "batch_size": "auto", "learning_rate": "adaptive"},
        {"activation": "logistic", "hidden_layer_sizes": ()},
        {
            "activation": "tanh",
            "beta_1": 0.0,
            "epsilon": 0.01,
            "tol": 0.05,
            "n_iter_no_change": 2,
            "max_iter": 50,
        },
        {"solver": "sgd", "activation": "identity", "nesterovs_momentum": False, "hidden_layer_sizes": 3},
        {"solver": "sgd", "learning_rate": "invscaling", "power_t": 0.2, "learning_rate_init": 0.05},
        {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 1, "max_iter": 50},
    ],
)
def test_solvers_and_schedules(kind, options):
    ours, theirs, y = pair(kind, **options)
    assert_same(ours.fit(X, y), theirs.fit(X, y))


def test_a_changing_learning_rate_on_every_engine(placement):
    ours, theirs, y = pair(
        "multiclass", placement, solver="sgd", learning_rate="invscaling", learning_rate_init=0.1
    )
    assert_same(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize(("epochs", "tolerance"), [(1, 1e-5), (20, 5e-3)])
def test_float32_agrees_to_rounding(epochs, tolerance, placement):
    ours, theirs, y = pair("multiclass", placement, "float32", max_iter=epochs)
    assert_close(ours.fit(X, y).loss_, theirs.fit(X, y).loss_, tolerance)


@pytest.mark.parametrize(
    "options", [{}, {"solver": "sgd", "learning_rate": "invscaling"}, {"early_stopping": True}]
)
@pytest.mark.parametrize("kind", ["binary", "multioutput"])
def test_warm_starts(kind, options):
    ours, theirs, y = pair(kind, warm_start=True, max_iter=4, **options)
    for _ in range(3):
        assert_same(ours.fit(X, y), theirs.fit(X, y))


@pytest.mark.parametrize("solver", ["adam", "sgd"])
@pytest.mark.parametrize("kind", TARGETS)
def test_partial_fits(kind, solver):
    ours, theirs, y = pair(kind, solver=solver, batch_size="auto", learning_rate="invscaling")
    classes = (
        {"classes": np.arange(3) if y.ndim == 2 else np.unique(y)} if hasattr(ours, "predict_proba") else {}
    )
    for rows in (slice(2), slice(2, 60), slice(60, None)):
        for model in (ours, theirs):
            model.partial_fit(X[rows], y[rows], WEIGHTS[rows], **classes)
        assert_same(ours, theirs)


def test_partial_fit_after_fit_and_sparse_data(device):
    ours, theirs, y = pair("multiclass", {"device": device})
    data = sparse.csc_matrix(X * (X > 0.5))
    assert_same(ours.fit(data, y).partial_fit(data, y), theirs.fit(data, y).partial_fit(data, y))


def test_a_shared_generator_moves_on_as_it_does_there(device):
    results = []
    for model in pair("regression", {"device": device}, random_state=None)[:2]:
        np.random.seed(5)
        results.append([*model.fit(X, SIGNAL[:, 0]).coefs_, np.random.rand(3)])
        generator = np.random.RandomState(6)
        results[-1] += [
            *model.set_params(random_state=generator).fit(X, SIGNAL[:, 0]).coefs_,
            generator.rand(3),
        ]
    assert_close(*results)


@pytest.mark.parametrize("kind", TARGETS)
def test_lbfgs_starts_alike(kind, device):
    ours, theirs, y = pair(kind, {"device": device}, solver="lbfgs", activation="tanh", max_iter=4)
    assert_same(ours.fit(X, y, WEIGHTS), theirs.fit(X, y, WEIGHTS))


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("kind", ["binary", "multiclass", "regression", "poisson"])
def test_lbfgs_ends_as_low(kind, precision):
    ours, theirs, y = pair(
        kind, None, precision, solver="lbfgs", activation="tanh", hidden_layer_sizes=4, alpha=1, max_iter=1000
    )
    assert ours.fit(X, y).loss_ <= theirs.fit(X, y).loss_ * 1.001


@pytest.mark.parametrize(
    "options",
    [
        {"max_iter": 2},
        {"max_iter": 40, "tol": 10},
        {"solver": "lbfgs", "max_iter": 2},
        {"batch_size": 500, "tol": 10, "max_iter": 40},
    ],
)
def test_the_same_warnings(options):
    categories = []
    for model in pair("binary", **options)[:2]:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.fit(X, TARGETS["binary"][1])
        categories.append([warning.category for warning in caught])
    assert categories[0] == categories[1]
    assert (ConvergenceWarning in categories[0]) == (options["max_iter"] == 2)


def test_verbose_prints_the_same_lines_for_each_epoch(capsys):
    printed = []
    for model in pair("binary", verbose=True, early_stopping=True)[:2]:
        model.fit(X, TARGETS["binary"][1])
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] != ""


def test_changes_to_the_weights_take_effect(device):
    ours, theirs, y = pair("multiclass", {"device": device}, warm_start=True)
    for model in (ours, theirs):
        model.fit(X, y).predict_proba(X)
        model.coefs_[0][1] *= 0
        model.intercepts_[-1] += [1, 2, 3]
        model.coefs_[1] = np.full((7, 4), 0.25)
    assert_same(ours, theirs)
    kept = ours.coefs_
    ours.coefs_ = [np.zeros_like(matrix) for matrix in kept]
    assert ours.predict_proba(X).std(axis=0).max() < 1e-12
    ours.coefs_ = kept
    assert_same(ours.fit(X, y), theirs.fit(X, y))
    for model in (ours, theirs):  # pruning a hidden unit
        model.coefs_[0], model.coefs_[1] = model.coefs_[0][:, 1:], model.coefs_[1][1:]
        model.intercepts_[0] = model.intercepts_[0][1:]
    assert_same(ours, theirs)
    ours.network_.theta[-1] = np.zeros((3, 5))
    assert not ours.coefs_[-1].any()
    ours.intercepts_[0] = np.zeros(9)
    with pytest.raises(ValueError, match="coefs_ has shapes"):
        ours.predict(X)
