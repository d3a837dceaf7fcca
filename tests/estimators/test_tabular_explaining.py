"""How sure a table model is, why it predicts as it does, and what it made of the columns."""

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn import TabularClassifier, TabularRegressor
from tests.support import assert_close

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}


def additive(rows, seed):
    """The table, and each column's effect."""
    rng = np.random.default_rng(seed)
    size, town = rng.uniform(-1, 1, rows), rng.choice(["Oslo", "Lima"], rows)
    X = pd.DataFrame({"firm": "Acme", "size": size, "town": town, "noise": rng.normal(size=rows)})
    return X, np.column_stack([0 * size, 60 * size, np.where(town == "Oslo", 10, -10), 0 * size])


X, EFFECTS = additive(1500, 0)
X_NEW, NEW_EFFECTS = additive(200, 1)


@pytest.fixture(scope="module")
def regressor():
    return TabularRegressor(**QUICK).fit(X, 500 + EFFECTS.sum(axis=1))


def test_shares_are_the_columns_effects_and_add_up(regressor):
    shares = regressor.explain(X_NEW)
    assert_close(shares.sum(axis=1), regressor.predict(X_NEW) - regressor.baseline_, 1e-8)
    assert np.abs(shares - NEW_EFFECTS).mean(axis=0).max() < 2.5
    assert not shares[:, 0].any()


def test_shares_follow_the_columns_of_fit(regressor):
    assert_close(regressor.explain(X_NEW[["noise", "town", "size"]]), regressor.explain(X_NEW), 0)


def test_importances_are_the_mean_sizes_of_the_effects(regressor):
    assert_close(regressor.feature_importances_, [0, 0.75, 0.25, 0], 0.04)
    assert regressor.feature_importances_.sum() == pytest.approx(1)


def test_the_plot_has_a_bar_for_each_column_from_the_largest(regressor):
    figure = pytest.importorskip("matplotlib.figure").Figure()
    axes = gpunn.plot.importances(regressor, figure.add_subplot(), max_columns=3)
    assert [label.get_text() for label in axes.get_yticklabels()] == ["size", "town", "noise"]
    assert [bar.get_width() for bar in axes.patches] == regressor.feature_importances_[1:].tolist()


@pytest.mark.parametrize("cuts", [[0], [-20, 20]], ids=["two classes", "three"])
def test_a_classifier_explains_the_predicted_class_or_another(cuts):
    model = TabularClassifier(**QUICK).fit(X, np.array(["a", "b", "c"])[np.digitize(EFFECTS[:, 1], cuts)])
    rows = X_NEW[:40]
    chances = model.predict_proba(rows)
    gains = chances - model.baseline_
    assert_close(model.explain(rows).sum(axis=1), gains[np.arange(40), chances.argmax(axis=1)], 1e-8)
    of_a = model.explain(rows, "a")
    assert_close(of_a.sum(axis=1), gains[:, 0], 1e-8)
    assert (of_a[rows["size"] < -0.5, 1] > 0).all()
    assert model.feature_importances_[1] > 0.8
    with pytest.raises(ValueError, match="target='z' is not a class"):
        model.explain(rows, "z")


def test_each_of_several_targets_has_its_own_shares_and_interval():
    model = TabularRegressor(**QUICK).fit(X, EFFECTS[:, 1:3])
    for target in (0, 1):
        assert np.abs(model.explain(X_NEW[:20], target)).mean(axis=0).argmax() == 1 + target
    assert model.predict_interval(X_NEW).shape == (200, 2, 2)
    with pytest.raises(ValueError, match="target=None"):
        model.explain(X_NEW)


def test_the_summary_says_how_each_column_was_read_and_the_score(regressor):
    firm, size, town, _, score = regressor.summary().splitlines()
    assert firm.startswith("firm   left out")
    assert size.startswith("size   numbers: -1 to 0.999")
    assert town.startswith("town   categories: ") and "'Oslo'" in town
    assert score.startswith(f"r2 on 300 held-out rows: {regressor.validation_score_:.4g} (a constant scores")


def noisy(rows, seed):
    """The noise is four times as large where the second column is positive."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, 2))
    return x, 10 * x[:, 0] + np.where(x[:, 1] > 0, 4, 1) * rng.normal(size=rows)


def test_intervals_cover_what_is_asked_and_widen_with_the_noise(tmp_path):
    model, (x, y) = TabularRegressor(5, **QUICK).fit(*noisy(3000, 0)), noisy(4000, 1)
    for coverage in (0.5, 0.9):
        low, high = model.predict_interval(x, coverage).T
        assert np.mean((low <= y) & (y <= high)) == pytest.approx(coverage, abs=0.03)
    for side, deviation in ((x[:, 1] < -0.3, 1), (x[:, 1] > 0.3, 4)):
        assert np.mean((high - low)[side]) == pytest.approx(2 * 1.645 * deviation, rel=0.25)
    model.save(tmp_path / "model")
    assert_close(gpunn.load(tmp_path / "model").predict_interval(x), np.c_[low, high], 0)


def test_intervals_beyond_what_the_errors_show(regressor):
    with pytest.raises(ValueError, match="coverage=90"):
        regressor.predict_interval(X_NEW, 90)
    widths = [np.diff(regressor.predict_interval(X_NEW, coverage)) for coverage in (0.999, 0.9999)]
    assert (widths[1] > 1.1 * widths[0]).all()  # both lie beyond its 300 errors
    with pytest.raises(ValueError, match="no held-out errors"):
        TabularRegressor(1, **QUICK).fit(X[:20], EFFECTS[:20, 1]).predict_interval(X_NEW)


def reviews(rows, seed):
    """One word in nine decides the class."""
    rng = np.random.default_rng(seed)
    filler = [first + second for first in "bcdfghklmn" for second in ("ar", "el", "ix", "on", "um")]
    is_good = rng.random(rows) < 0.5
    verdicts = np.where(is_good, rng.choice(["great", "lovely"], rows), rng.choice(["awful", "poor"], rows))
    texts = [" ".join(rng.permutation([verdict, *rng.choice(filler, 8)])) for verdict in verdicts]
    orders = [f"ORD-{seed}{number:05}" for number in range(rows)]
    return pd.DataFrame({"order": orders, "review": texts}), is_good


def test_free_text_is_used_and_an_id_is_left_out():
    with pytest.warns(UserWarning, match="Column 'order' is left out"):
        model = TabularClassifier(**QUICK).fit(*reviews(600, 0))
    new, is_good = reviews(200, 1)
    assert model.score(new[["review"]], is_good) > 0.97
    assert model.feature_importances_.tolist() == [0, 1]
