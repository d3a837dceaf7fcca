"""What a table model estimates under each loss and weighting, and targets that need a word."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn import TabularClassifier, TabularRegressor
from gpunn.tabular.targets import clip_outliers
from tests.support import DATA, assert_close, needs_data

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}
ROWS = 2000
SIDES = pd.DataFrame({"side": ["left", "right"]})
X = SIDES.iloc[np.arange(ROWS) % 2]
# Evenly spread through an exponential distribution, whose mean is 1 on the left and 3 on the right.
SKEWED = -np.log((np.arange(ROWS) + 0.5) / ROWS) * np.tile([1, 3], ROWS // 2)


def test_each_loss_estimates_its_own_statistic():
    def check(right, **parameters):
        model = TabularRegressor(**QUICK, **parameters).fit(X, SKEWED, X_val=X, y_val=SKEWED)
        assert_close(model.predict(SIDES) / [1, 3], [right, right], 0.05)

    check(1)
    check(1, loss="poisson")
    check(np.log(2), loss="absolute_error")
    check(np.log(10), loss="quantile", quantile=0.9)
    check(np.log(2), loss="huber", huber_delta=0.01)
    check(1, loss="huber", huber_delta=100)


def test_a_users_loss_gets_the_targets_in_their_own_units(tmp_path):
    @gpunn.Loss
    def shortage(u, t):
        """A unit too few costs three times a unit too many, so the best stock is the upper quartile."""
        return np.maximum(3 * (t - u), u - t), np.where(u < t, -3.0, 1.0)

    y = 5000 + 100 * SKEWED
    model = TabularRegressor(**QUICK, loss=shortage).fit(X, y, X_val=X, y_val=y)
    assert_close((model.predict(SIDES) - 5000) / [100, 300], np.log([4, 4]), 0.05)
    model.save(tmp_path / "model")
    for copy in (gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_close(copy.predict(SIDES), model.predict(SIDES), 0)


def test_counts_are_never_predicted_negative():
    rng = np.random.default_rng(0)
    x, grid = rng.uniform(-4, 2, (1000, 1)), np.linspace(-4, 2, 50)[:, None]
    model = TabularRegressor(**QUICK, loss="poisson").fit(x, rng.poisson(np.exp(2 * x[:, 0])))
    assert model.predict(grid).min() > 0 and model.predict_interval(grid).min() >= 0
    assert_close(model.predict([[1.0]]), [np.exp(2)], 0.15)


@pytest.mark.parametrize(
    ("parameters", "y", "message"),
    [
        ({"loss": "poisson"}, SKEWED - 1, "poisson"),
        ({"loss": "mae"}, SKEWED, "loss='mae'"),
        ({"loss": "quantile", "quantile": 90}, SKEWED, "quantile=90"),
        ({"effort": "slow"}, SKEWED, "effort='slow'"),
        ({"n_estimators": 10**9}, SKEWED, "n_estimators=1000000000"),
        ({}, np.c_[SKEWED, np.full(ROWS, np.nan)], "Column 1 of y is missing from every row"),
    ],
)
def test_bad_settings_and_targets_are_named(parameters, y, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**parameters).fit(X, y)


@pytest.mark.parametrize("blank", [np.nan, None, pd.NA], ids=str)
def test_a_blank_among_several_targets_teaches_nothing(blank):
    """Were it taken as 0, or as the mean, the second target would be pulled far from its values."""
    y = pd.DataFrame({"a": np.tile([1.0, 2.0], 200), "b": np.tile([500.0, 100.0], 200)})
    y = y if blank is np.nan else y.astype(object)
    y.loc[100:, "b"] = y.loc[:20, "a"] = y.loc[399, "a"] = blank
    model = TabularRegressor(**QUICK).fit(X[:400], y)
    assert_close(model.predict(SIDES), [[1, 500], [2, 100]], 0.03)
    assert model.score(X[:400], y) > 0.99 and model.validation_score_ > 0.99


@pytest.mark.parametrize(
    ("class_weight", "chances"),
    [(None, [0.1, 0.3]), ({"yes": 9, "no": 1}, [0.5, 27 / 34]), ("balanced", [4 / 13, 12 / 19])],
    ids=str,
)
def test_class_weight_multiplies_the_odds(class_weight, chances):
    y = np.where(np.arange(ROWS) // 2 % 10 < np.tile([1, 3], ROWS // 2), "yes", "no")
    model = TabularClassifier(**QUICK, class_weight=class_weight).fit(X, y, X_val=X, y_val=y)
    assert_close(model.predict_proba(SIDES)[:, 1], chances, 0.02)


@pytest.mark.parametrize(("class_weight", "message"), [("even", "'even'"), ({"maybe": 2}, "maybe")])
def test_a_bad_class_weight_is_named(class_weight, message):
    with pytest.raises(ValueError, match=message):
        TabularClassifier(class_weight=class_weight).fit(X, np.where(SKEWED > 1, "yes", "no"))


@pytest.mark.parametrize("outliers", [[99_999], [-999, 9999, 99_999]])
def test_a_few_outliers_among_the_targets_do_not_ruin_the_model(outliers):
    x = np.random.default_rng(0).normal(size=(600, 2))
    y = 2 * x[:, 0] + x[:, 1]
    spoiled = np.r_[outliers, y[len(outliers) : 400]]
    for loss in ("huber", "absolute_error", "squared_error"):
        model = TabularRegressor(**QUICK, loss=loss).fit(x[:400], spoiled)
        assert model.score(x[400:], y[400:]) > 0.95
    assert f"{len(outliers)} outlier(s) of y were clipped" in pickle.loads(pickle.dumps(model)).summary()


def test_a_heavy_tail_and_a_large_rate_of_small_weight_are_not_clipped():
    rng = np.random.default_rng(0)
    for y in (rng.lognormal(0, 2, 5000), rng.pareto(1.5, 5000) * (rng.random(5000) < 0.1), np.eye(50)[0]):
        assert clip_outliers(y[:, None], None)[1] == []
    rates, exposure = np.r_[365, rng.poisson(0.1, 4000)][:, None] * 1.0, np.r_[1 / 365, np.ones(4000)]
    assert clip_outliers(rates, exposure)[1] == []
    assert len(clip_outliers(rates, None)[1]) == 1


@needs_data
@pytest.mark.parametrize("name", ["belgian-claims", "game-sales"])
def test_real_heavy_tails_keep_their_mean(name):
    y = pd.read_parquet(DATA / "hard" / f"{name}.parquet").iloc[:, [-1]].to_numpy(float)
    for rows in (500, 5000, len(y)):
        assert clip_outliers(y[:rows], None)[0].sum() == y[:rows].sum()


def test_a_class_for_every_row_gets_a_warning():
    x = np.random.default_rng(0).normal(size=(300, 2))
    with pytest.warns(UserWarning, match="300 .*classes"):
        TabularClassifier(1, **QUICK, max_time=1e-9).fit(x, np.arange(300))


@pytest.mark.parametrize(
    "y", [np.array(["2020", "2021", "NaT"], "M8[D]"), ["a", "b", np.nan], ["a", "b", None]], ids=str
)
def test_a_blank_is_no_class(y):
    with pytest.raises(ValueError, match=r"row 2|missing"):
        TabularClassifier(1).fit([[0.0], [1.0], [2.0]], y)
