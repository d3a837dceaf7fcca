"""The layers, averaging, missing targets and quantiles that scikit-learn's MLP lacks."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV

import gpunn
from tests.support import REFERENCE, assert_close, problem, run_python

X, LABELS = problem(64, 3, 3, "cross_entropy")
Y = 5 + 2 * X[:, 0] + X[:, 1] * X[:, 2]
BASE = {"hidden_layer_sizes": (5, 5), "max_iter": 4, "batch_size": 16, "learning_rate_init": 0.02}
BASE |= {"precision": "float64", "random_state": 0, **REFERENCE}
softsign = gpunn.Activation(lambda u: (u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2))
log_cosh = gpunn.Loss(lambda u, t: (np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)))
OPTIONS = {
    "formulas": {"activation": [softsign, "mish"], "loss": log_cosh},
    "output": {"output_activation": "softplus", "standardize": True},
    "layers": {"embedding": 2, "embedding_scale": 1.0, "layer_norm": True, "residual": True},
    "frozen": {"frozen_layers": 1},
    "averaging": {"weight_averaging": 0.7, "early_stopping": True},
    "missing": {"missing_targets": "ignore"},
    "quantiles": {"loss": "quantile", "quantile": [0.9, 0.1, 0.5], "standardize": True},
}


def regressor(**changes):
    return gpunn.MLPRegressor(**BASE | changes)


def classifier(**changes):
    return gpunn.MLPClassifier(**BASE | changes)


def crash_in_epoch_3(model):
    if model.n_iter_ == 3:
        raise InterruptedError


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_model_clones_pickles_saves_and_resumes(options, ensemble, tmp_path):
    model = gpunn.MLPEnsembleRegressor(regressor(**options), 2) if ensemble else regressor(**options)
    expected, path = model.fit(X, Y).predict(X), tmp_path / "model"
    model.save(path)
    loaded = gpunn.load(path)
    for other in (loaded, pickle.loads(pickle.dumps(model)), clone(loaded).fit(X, Y)):
        assert_close(other.predict(X), expected, 0)
    with pytest.raises(InterruptedError):
        clone(model).fit(X, Y, checkpoint=path, checkpoint_interval=0, callback=crash_in_epoch_3)
    assert_close(gpunn.load(path).resume(X, Y).predict(X), expected, 0)


def test_own_formulas_load_where_they_are_not_defined(tmp_path):
    model = regressor(**OPTIONS["formulas"]).fit(X, Y)
    model.save(tmp_path / "model")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    code = """
        import pickle, gpunn
        for model in gpunn.load("model"), pickle.load(open("pickle", "rb")):
            print(model.partial_fit([[1.0, 2, 3]] * 16, [4] * 16).predict([[1.0, 2, 3]])[0])
    """
    expected = model.partial_fit([[1.0, 2, 3]] * 16, [4] * 16).predict([[1.0, 2, 3]])[0]
    assert_close(list(map(float, run_python(code, cwd=tmp_path).split())), [expected] * 2)


def test_models_that_differ_in_any_option_fit_together_as_alone(placement):
    own = [OPTIONS["layers"], OPTIONS["layers"] | {"embedding_scale": 0.1, "weight_averaging": 0.6}]
    own += [OPTIONS["quantiles"], OPTIONS["quantiles"] | {"random_state": 1}]
    for model in gpunn.fit_together([regressor(**placement | options, max_iter=2) for options in own], X, Y):
        assert_close(model.predict(X), clone(model).set_params(**REFERENCE).fit(X, Y).predict(X), 1e-9)


def test_a_search_over_the_options_gives_scikit_learns_scores():
    grid = [{name: [value] for name, value in options.items()} for options in OPTIONS.values()]
    scores = [
        search(regressor(), grid, cv=2, error_score="raise").fit(X, Y).cv_results_["mean_test_score"]
        for search in (gpunn.MLPSearchCV, GridSearchCV)
    ]
    assert_close(*scores, 1e-9)


def test_the_average_is_validated_and_shown_but_not_trained_on(placement):
    raw, options = [], {"batch_size": 64, "shuffle": False, "max_iter": 3}
    plain = regressor(**options).fit(X, Y, callback=lambda model: raw.append(model.coefs_[0].copy()))
    model = regressor(**options | placement, weight_averaging=0.5).fit(X, Y, X_val=X[:9], y_val=Y[:9])
    assert_close(model.coefs_[0], np.average(raw, 0, [1, 2, 4]))
    assert_close(model.validation_scores_[-1], model.score(X[:9], Y[:9]))
    raw.append(plain.partial_fit(X, Y).coefs_[0].copy())
    assert_close(model.partial_fit(X, Y).coefs_[0], np.average(raw, 0, [1, 2, 4, 8]))
    model.set_params(weight_averaging=0)
    assert_close(model.partial_fit(X, Y).coefs_, plain.partial_fit(X, Y).coefs_)


def test_an_edit_to_averaged_weights_takes_effect():
    model = regressor(weight_averaging=0.9).fit(X, Y)
    model.intercepts_[-1][0] = 100
    assert_close(
        model.set_params(learning_rate_init=1e-12, weight_averaging=0.1).partial_fit(X, Y).intercepts_[-1],
        [100],
    )


def test_missing_targets_are_left_out_of_scaling_validation_and_score(placement):
    y, weights = np.column_stack([Y, 10 * X[:, 1]]), 1.0 + np.arange(64) % 3
    y[::3, 0] = y[::4, 1] = np.nan
    options = {"missing_targets": "ignore", "standardize": True, "batch_size": 40, "shuffle": False}
    model = regressor(**options | placement).fit(X, y, weights, X_val=X, y_val=y, sample_weight_val=weights)
    known, guess = ~np.isnan(y.T), model.predict(X)
    means = [np.average(t[k], weights=weights[k]) for t, k in zip(y.T, known)]
    score = np.mean([r2_score(t[k], g[k], sample_weight=weights[k]) for t, g, k in zip(y.T, guess.T, known)])
    assert_close(model.scaling_.target_mean, means)
    assert_close([model.score(X, y, weights), model.validation_scores_[-1]], [score, score])
    spoiled = np.where(known.any(axis=0)[:, None], X, 1e6)  # rows with no target count for nothing
    assert_close(regressor(**options).fit(spoiled, y, weights).predict(X), guess, 1e-9)
    with pytest.raises(ValueError, match=r"NaN at row 0.*missing_targets='ignore'"):
        regressor().fit(X, y)


@pytest.mark.parametrize("dtype", [float, "Int64", "string", "category", object])
def test_a_row_with_no_label_has_weight_0(dtype):
    known = np.arange(64) % 5 > 0
    y = pd.Series(LABELS).astype(dtype).where(known)
    model = classifier(missing_targets="ignore").fit(X, y)
    assert len(model.classes_) == 3
    expected = classifier().fit(X, LABELS, known)
    assert_close(model.predict_proba(X), expected.predict_proba(X))
    assert model.score(X, y) == expected.score(X, LABELS, known)


def test_a_missing_one_of_several_labels_teaches_nothing():
    y = (X > 0).astype(float)
    y[:, 2] = y[::2, 0] = np.nan
    model = classifier(missing_targets="ignore", alpha=0, early_stopping=False).fit(X, y, X_val=X, y_val=y)
    untrained = clone(model).set_params(learning_rate_init=1e-300).fit(X, y)
    assert_close(model.coefs_[-1][:, 2], untrained.coefs_[-1][:, 2])
    right = ((model.predict(X) == y) | np.isnan(y)).all(axis=1).mean()
    assert_close([model.score(X, y), model.validation_scores_[-1]], [right, right])


def test_a_networks_missing_labels_count_for_nothing():
    net = gpunn.Network([3, 4, 3], missing_targets="ignore", random_state=0, precision="float64")
    labels, known = np.where(np.arange(64) % 5, LABELS, np.nan), np.arange(64) % 5 > 0
    assert_close(net.backward(X, labels).gradients, net.backward(X[known], LABELS[known]).gradients)
    assert_close(copy.deepcopy(net).fit(X, labels, 2).loss, net.fit(X, LABELS, 2, sample_weight=known).loss)


def test_quantiles_keep_their_order_and_cover_their_share():
    y = np.random.default_rng(0).normal(size=2000)
    model = regressor(**OPTIONS["quantiles"], batch_size=100, learning_rate="cosine", max_iter=10)
    data = np.tile(X, (32, 1))[:2000]
    guess = model.fit(data, y, X_val=data, y_val=y).predict(data)
    assert_close((y[:, None] < guess).mean(axis=0), [0.9, 0.1, 0.5], 0.03)
    assert_close([model.score(data, y), model.validation_scores_[-1]], [r2_score(y, guess[:, 2])] * 2)
    assert (np.diff(model.predict(1e3 * X)[:, [1, 2, 0]]) >= 0).all()
    with pytest.raises(ValueError, match="needs one column of y"):
        model.fit(X, X)


def test_assigning_matrices_keeps_the_other_parameters():
    model = regressor(**OPTIONS["layers"]).fit(X, Y)
    expected = model.predict(X)
    assert model.coefs_[0].shape == (9, 5)
    model.coefs_ = [weights.copy() for weights in model.coefs_]
    model.network_.theta = [theta.copy() for theta in model.network_.theta]
    assert_close(model.predict(X), expected, 0)
    other = clone(model)
    other.coefs_, other.intercepts_ = model.coefs_, model.intercepts_
    with pytest.raises(ValueError, match="parameters besides coefs_"):
        other.predict(X)
    with pytest.raises(ValueError, match="has layer_norm=True"):
        model.set_params(layer_norm=False).partial_fit(X, Y)


@pytest.mark.parametrize("name", ["formulas", "output", "layers", "frozen", "missing"])
def test_lbfgs_trains_what_it_can(name):
    model = regressor(solver="lbfgs", **OPTIONS[name], max_iter=60)
    first = clone(model).set_params(max_iter=1).fit(X, Y)
    assert model.fit(X, Y).loss_ < first.loss_ / 2
    assert (model.coefs_[0] == first.coefs_[0]).all() == (name == "frozen")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "lbfgs", "weight_averaging": 0.9}, "weight_averaging=0.9 needs solver='adam'"),
        ({"weight_averaging": 1}, r"weight_averaging=1 .*\[0, 1\)"),
        ({"frozen_layers": 3}, "frozen_layers=3 .*0 to 2"),
        ({"embedding": -1}, "embedding=-1"),
        ({"missing_targets": "drop"}, "missing_targets='drop'"),
        ({"loss": "poisson", "output_activation": "tanh"}, "output_activation='tanh' cannot go with"),
        ({"loss": np.abs}, "not a gpunn.Loss"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(X, abs(Y))
