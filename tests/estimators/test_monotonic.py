"""`monotonic_cst` holds for every input, whatever the data says."""

import io

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.errors import ignoring_warnings
from tests.estimators.small import LABELS, X, classifier, regressor
from tests.support import assert_close

# Rising in column 0 and falling in column 1 on the whole, but not everywhere.
Y = X[:, 0] + np.sin(4 * X[:, 0]) - X[:, 1] - np.cos(4 * X[:, 1]) + X[:, 2] ** 2
SIGNS = {0: 1, 1: -1}
STEPS = np.r_[-1e6, -50, np.linspace(-4, 4, 41), 50, 1e6]


def worst_step(predict, rows=X[:12]):
    """The largest move against a constraint, along lines that reach far beyond the training range."""
    worst = 0.0
    for column, sign in SIGNS.items():
        lines = np.repeat(rows[:, None], len(STEPS), axis=1)
        lines[:, :, column] = STEPS
        y = predict(lines.reshape(-1, rows.shape[1])).reshape(len(rows), len(STEPS), -1)
        assert np.isfinite(y).all() and np.ptp(y, axis=1).max() > 0
        worst = max(worst, (-sign * np.diff(y, axis=1) / (1 + np.abs(y[:, 1:]))).max())
    return worst


def test_every_engine_keeps_the_signs_alike(placement):
    options = {
        "monotonic_cst": SIGNS,
        "learning_rate_init": 0.1,
        "weight_averaging": 0.5,
        "hidden_layer_sizes": (8, 8),
    }
    model = regressor(**options, **placement).fit(X, Y)
    assert_close(model.coefs_, regressor(**options, engine="eager").fit(X, Y).coefs_)
    assert worst_step(model.predict) < 1e-12


@pytest.mark.parametrize(
    "options",
    [
        {"solver": "sgd", "activation": "tanh", "learning_rate_init": 0.02},
        {"solver": "lbfgs"},
        {"embedding": 3, "embedding_scale": 1.0, "residual": True, "dropout": 0.1},
        {"loss": "quantile", "quantile": [0.9, 0.1], "standardize": True},
    ],
    ids=str,
)
def test_it_holds_with_other_options(options):
    usual = {"hidden_layer_sizes": (16, 16), "max_iter": 60, "learning_rate_init": 0.03, "engine": "eager"}
    assert worst_step(regressor(**usual | options, monotonic_cst=SIGNS).fit(X, Y).predict) < 1e-12
    assert worst_step(regressor(**usual | options).fit(X, Y).predict) > 1e-3


def test_it_learns_convex_concave_and_free_parts():
    x = np.random.default_rng(0).uniform(-2, 2, (1000, 3))
    y = x[:, 0] ** 3 / 4 - np.tanh(3 * x[:, 1]) + np.cos(2 * x[:, 2]) + np.minimum(x[:, 0], -x[:, 1])
    options = {
        "hidden_layer_sizes": (32, 32),
        "learning_rate": "cosine",
        "learning_rate_init": 0.03,
        "max_iter": 40,
    }
    assert regressor(**options, monotonic_cst=[1, -1, 0], engine="eager").fit(x, y).score(x, y) > 0.99


def test_it_holds_in_a_stream_that_is_saved_and_for_a_classifiers_named_columns():
    frame, file = pd.DataFrame(1000 * X, columns=list("abcd")), io.BytesIO()
    model = classifier(monotonic_cst={"a": 1, "b": -1}, learning_rate_init=0.1, batch_size="auto")
    model.partial_fit(frame, Y > 1, classes=[False, True]).save(file)
    model = gpunn.load(io.BytesIO(file.getvalue()))
    for _ in range(20):
        model.partial_fit(frame, Y > 1)
    assert (
        worst_step(lambda x: model.predict_proba(pd.DataFrame(1000 * x, columns=list("abcd")))[:, 1]) < 1e-12
    )


@pytest.mark.parametrize("effort", ["fast", "balanced"])
def test_a_table_model_keeps_it(effort):
    x = np.random.default_rng(0).normal(size=(600, 4)).round(1)
    y = x[:, 0] + np.sin(4 * x[:, 0]) - x[:, 1] - np.cos(4 * x[:, 1]) + x[:, 2] ** 2
    model = gpunn.TabularRegressor(
        effort=effort, monotonic_cst=SIGNS, on_drift="warn", random_state=0, device="cpu"
    )
    assert model.fit(x, y).score(x, y) > 0.75
    with ignoring_warnings():
        assert worst_step(model.predict, x[:12]) < 1e-12


def test_a_constrained_date_has_no_weekly_pattern_and_categories_are_refused():
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=200), "town": ["Oslo", "Lima"] * 100})
    y = np.arange(200) + 30.0 * (np.arange(200) % 7)
    model = gpunn.TabularRegressor(effort="fast", monotonic_cst={"day": 1}, random_state=0, device="cpu")
    assert np.diff(model.fit(days, y).predict(days[::2])).min() > -1e-9
    with pytest.raises(ValueError, match="'town', which is read as categories"):
        model.set_params(monotonic_cst={"town": 1}).fit(days, y)


def _assign_wrong_signs():
    model = regressor(monotonic_cst=SIGNS).fit(X, Y)
    model.coefs_[1] *= -1
    model.predict(X)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: regressor(monotonic_cst={"a": 1}).fit(X, Y), "'a', which is no column.*0 to 3"),
        (lambda: regressor(monotonic_cst={0: 2}).fit(X, Y), "has 2 for 0"),
        (lambda: regressor(monotonic_cst=[1]).fit(X, Y), "each of the 4 columns"),
        (lambda: regressor(monotonic_cst=SIGNS, activation="gelu").fit(X, Y), "activation='gelu'"),
        (lambda: regressor(monotonic_cst=SIGNS, layer_norm=True).fit(X, Y), "cannot go with LayerNorm"),
        (lambda: classifier(monotonic_cst=SIGNS).fit(X, LABELS), "more than two classes"),
        (
            lambda: regressor(warm_start=True).fit(X, Y).set_params(monotonic_cst=SIGNS).fit(X, Y),
            "warm_start=False",
        ),
        (_assign_wrong_signs, "lack the signs"),
    ],
)
def test_what_would_break_it_is_refused(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_series_of_signs_is_read_by_its_labels():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 2)), columns=["a", "b"])
    first, second = (
        regressor(monotonic_cst=form({"b": 1, "a": -1})).fit(frame, frame["a"]) for form in (dict, pd.Series)
    )
    assert_close(second.predict(frame), first.predict(frame), 0)
    second.save(file := io.BytesIO())
    assert gpunn.load(io.BytesIO(file.getvalue())).monotonic_cst == {"a": -1, "b": 1}
