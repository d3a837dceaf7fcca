"""The gamma and Tweedie losses, their scores, and totals that add up."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import TweedieRegressor

import gpunn
from gpunn import MLPRegressor, Network, TabularRegressor
from gpunn.columns import subsets
from gpunn.tabular import fitting, recipe
from tests.support import assert_close

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}
RNG = np.random.default_rng(0)
X, EXPOSURE = RNG.normal(size=(800, 2)), RNG.uniform(0.1, 1, 800)
MEAN = 500 * np.exp(X @ [1.0, -0.5])
AMOUNTS = RNG.gamma(3, MEAN / 3)
RATES = AMOUNTS * RNG.poisson(EXPOSURE) / EXPOSURE
POWERS = [("gamma", 2, AMOUNTS), ("tweedie", 1.3, RATES)]


@pytest.mark.parametrize(("loss", "power", "y"), POWERS, ids=["gamma", "tweedie"])
def test_no_hidden_layer_gives_the_generalised_linear_model(loss, power, y, tmp_path):
    options = {"solver": "lbfgs", "alpha": 0, "precision": "float64", "tol": 1e-9, "random_state": 0}
    model = MLPRegressor(loss, (), tweedie_power=1.3, engine="eager", **options).fit(X, y, EXPOSURE)
    theirs = TweedieRegressor(power=power, alpha=0, tol=1e-9).fit(X, y, EXPOSURE)
    assert_close(model.predict(X), theirs.predict(X), 1e-3)
    assert model.score(X, y, EXPOSURE) == pytest.approx(theirs.score(X, y, EXPOSURE), abs=1e-6)
    model.save(tmp_path / "model")
    assert gpunn.load(tmp_path / "model").score(X, y) == model.score(X, y)


@pytest.mark.parametrize(("loss", "power", "y"), POWERS, ids=["gamma", "tweedie"])
def test_early_stopping_watches_the_deviance_explained(loss, power, y):
    model = MLPRegressor(loss, (4,), tweedie_power=1.3, standardize=True, early_stopping=True, engine="eager")
    model.set_params(learning_rate_init=0.03, max_iter=100, random_state=0)
    model.fit(X[:600], y[:600], X_val=X[600:], y_val=y[600:], sample_weight_val=EXPOSURE[600:])
    right = metrics.d2_tweedie_score(
        y[600:], model.predict(X[600:]), power=power, sample_weight=EXPOSURE[600:]
    )
    assert right > 0.2 and model.best_validation_score_ == pytest.approx(right, abs=1e-4)


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: Network([2, 1], loss="gamma").fit(X, RATES), "needs targets above 0. Use loss='tweedie'"),
        (lambda: MLPRegressor("tweedie").fit(X, -RATES), "loss='tweedie' needs targets of 0 or more"),
        (lambda: Network([2, 1], loss="tweedie", tweedie_power=2), "tweedie_power=2"),
        (lambda: TabularRegressor(loss="tweedie", tweedie_power=1).fit(X, RATES), "tweedie_power=1"),
        (lambda: TabularRegressor().fit(X, RATES, sample_weight_val=EXPOSURE), "sample_weight_val needs"),
        (
            lambda: TabularRegressor().fit(X, RATES, X_val=X, y_val=RATES, sample_weight_val=-EXPOSURE),
            "sample_weight_val is negative",
        ),
    ],
)
def test_what_a_loss_cannot_take_is_named(fit, message):
    with pytest.raises(ValueError, match=message):
        fit()


@pytest.mark.parametrize(
    ("loss", "y", "name", "metric", "options"),
    [
        ("squared_error", RATES, "r2", metrics.r2_score, {}),
        ("poisson", RATES, "d2_poisson", metrics.d2_tweedie_score, {"power": 1}),
        ("tweedie", RATES, "d2_tweedie", metrics.d2_tweedie_score, {"power": 1.5}),
        ("gamma", AMOUNTS, "d2_gamma", metrics.d2_tweedie_score, {"power": 2}),
        ("absolute_error", AMOUNTS, "d2_absolute_error", metrics.d2_absolute_error_score, {}),
        ("quantile", AMOUNTS, "d2_quantile", metrics.d2_pinball_score, {"alpha": 0.8}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_score_suits_the_loss_and_the_total_adds_up(loss, y, name, metric, options):
    model, val = TabularRegressor(1, **QUICK, loss=loss, quantile=0.8), (X[600:], y[600:], EXPOSURE[600:])
    model.fit(X[:600], y[:600], EXPOSURE[:600], X_val=val[0], y_val=val[1], sample_weight_val=val[2])
    right = metric(val[1], model.predict(val[0]), sample_weight=val[2], **options)
    assert right > 0.1 and model.validation_metric_ == name
    assert_close([model.validation_score_, model.score(*val)], [right, right], 1e-4)
    total = model.predict(X[:600]) @ EXPOSURE[:600] / (y[:600] @ EXPOSURE[:600])
    assert (abs(total - 1) < 1e-5) == (loss not in ("absolute_error", "quantile"))


@pytest.mark.parametrize("loss", ["squared_error", "tweedie"])
def test_with_no_time_left_a_sample_of_the_rows_sets_the_total(loss, monkeypatch):
    rng, predicted, chunks = np.random.default_rng(0), [], fitting.input_chunks
    table, exposure = rng.normal(size=(40_000, 2)), rng.uniform(0.1, 1, 40_000)
    y = np.exp(table[:, 0] / 2) * rng.gamma(0.3, size=len(table))
    monkeypatch.setattr(subsets, "_CHUNK_INPUTS", 1 << 16)
    monkeypatch.setattr(
        fitting, "input_chunks", lambda *a: (predicted.append(len(c)) or c for c in chunks(*a))
    )
    model = TabularRegressor(1, **QUICK, loss=loss, max_time=1e-9).fit(table, y, exposure)
    assert 20_000 <= sum(predicted) < len(table)
    assert abs(model.predict(table) @ exposure / (y @ exposure) - 1) < 0.01


def test_a_huge_claim_is_clipped_but_still_paid_for():
    y = np.r_[1e7, RATES[1:]]
    table = pd.DataFrame({"x": X[:, 0], "postcode": [f"p{i % 90}" for i in range(800)]})
    model = TabularRegressor(**QUICK, loss="tweedie").fit(table, y, EXPOSURE)
    assert "1 outlier(s)" in model.summary()
    assert model.predict(table) @ EXPOSURE == pytest.approx(y @ EXPOSURE, rel=1e-5)


def test_a_positive_target_is_never_predicted_negative(tmp_path):
    skewed = np.exp(2 * X[:, 0] + 0.3 * X[:, 1])
    model = TabularRegressor(**QUICK).fit(X, np.c_[skewed, X[:, 1]])
    predicted = pickle.loads(pickle.dumps(model)).predict(X)
    assert predicted[:, 0].min() == 0 and predicted[:, 1].min() < -1
    assert model.predict_interval(X)[:, 0].min() == 0
    assert_close(predicted.mean(axis=0), [skewed.mean(), X[:, 1].mean()], 1e-5)
    assert_close(model.baseline_[0] + model.explain(X[:50], 0).sum(axis=1), predicted[:50, 0], 1e-4)
    onnxruntime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {"x0": X[:, 0].copy(), "x1": X[:, 1].copy()}
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0], predicted, 1e-4)


def test_a_network_that_diverges_starts_again_more_slowly(monkeypatch):
    recipes = recipe.recipes

    def fit(rate):
        monkeypatch.setattr(recipe, "recipes", lambda *a: [replace(one, rate=rate) for one in recipes(*a)])
        return TabularRegressor(**QUICK, loss="poisson").fit(X, AMOUNTS)

    model = fit(10.0)
    assert len(model._model.ensemble.states) == 2 and model.score(X, AMOUNTS) > 0.6
    with pytest.raises(gpunn.DivergenceError, match="Check the targets"):
        fit(1e6)
