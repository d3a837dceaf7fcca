"""Tables in time order: the backtest, the trend, and the weight of old rows."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn import TabularClassifier, TabularRegressor
from gpunn.columns import subsets
from gpunn.columns.columns import read_columns
from gpunn.columns.fitting import fit_encoder
from gpunn.columns.table import Table
from gpunn.columns.target_encoding import Targets
from gpunn.tabular import backtest
from gpunn.tabular.learning import TableRows, TrainingTable
from tests.support import assert_close

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}
RNG = np.random.default_rng(0)
STEP, NOISE = np.arange(600), RNG.normal(size=600)
X = pd.DataFrame({"day": pd.date_range("2021-01-01", periods=600), "x": RNG.normal(size=600)})
SIGNAL = 3 * X["x"].to_numpy()
RISING = 100 + 0.2 * STEP + SIGNAL + NOISE
PAST, FUTURE = slice(500), slice(500, None)


@pytest.fixture(scope="module")
def rising():
    return TabularRegressor(**QUICK).fit(X[PAST], RISING[PAST])


@pytest.fixture(scope="module")
def growing():
    counts = np.random.default_rng(0).poisson((20 + 0.2 * STEP) * np.exp(SIGNAL / 10))
    return TabularRegressor(**QUICK, loss="poisson").fit(X[PAST], counts[PAST])


def test_a_straight_trend_is_followed(rising):
    assert rising.score(X[FUTURE], RISING[FUTURE]) > 0.8
    assert "The time is 'day'. Later predictions follow" in rising.summary()
    assert "r2 on 100 of the latest rows, in a backtest" in rising.summary()


def test_a_mistyped_year_and_missing_dates_do_not_hide_the_trend():
    days = X["day"].where(STEP % 100 != 7).mask(STEP == 490, pd.Timestamp("2122-05-06"))
    model = TabularRegressor(1, **QUICK).fit(X.assign(day=days)[PAST], RISING[PAST])
    assert np.mean(model.predict(X[580:]) - RISING[580:]) == pytest.approx(0, abs=8)  # a level misses by 18


def test_counts_grow_in_proportion(growing):
    rows = pd.DataFrame({"day": X["day"][599], "x": [-1.0, 1.0]})
    assert_close(growing.predict(rows) / (140 * np.exp([-0.3, 0.3])), [1, 1], 0.12)


def test_seasons_go_on():
    days = pd.DataFrame({"day": pd.date_range("2018-01-01", periods=600, freq="3D")})
    y = 10 * np.sin(2 * np.pi * 3 * STEP / 365.25) + NOISE
    assert TabularRegressor(1, **QUICK).fit(days[PAST], y[PAST]).score(days[FUTURE], y[FUTURE]) > 0.9


def test_a_step_is_learned_from_the_latest_rows_and_is_no_trend():
    """Only the last tenth of the rows has the new level, so the backtest's own fit never sees it."""
    y = SIGNAL + NOISE + 20 * (STEP >= 450)
    table = X.assign(day=pd.date_range("2021-01-01", periods=600, freq="12h"))
    model = TabularRegressor(**QUICK).fit(table[PAST], y[PAST])
    far = table[FUTURE].assign(day=table["day"] + pd.Timedelta(days=500))
    for rows in (table[460:500], table[FUTURE], far):
        assert np.mean(model.predict(rows) - 3 * rows["x"]) == pytest.approx(20, abs=3)
    assert model.validation_score_ < 0.2  # the step was not to be foreseen


def test_the_score_and_the_intervals_are_those_of_later_rows():
    y = np.cumsum(NOISE) + SIGNAL / 3
    timed, random = (TabularRegressor(**QUICK, time=time).fit(X[PAST], y[PAST]) for time in ("auto", None))
    assert timed.validation_score_ < 0.5 < 0.8 < random.validation_score_
    low, high = timed.predict_interval(X).T
    assert np.mean(((low <= y) & (y <= high))[FUTURE]) > 0.75
    widths = high - low
    assert widths[PAST].mean() < widths[500:520].mean() < widths[580:].mean()


def test_old_rows_weigh_less_only_where_that_helps():
    """The encoding of a shop is its mean over all times, which misleads once the shops have changed."""
    shop = np.random.default_rng(0).integers(0, 300, 1500)
    table = pd.DataFrame({"day": np.arange(1500), "shop": pd.Categorical(shop)})
    for has_changed in (False, True):
        y = NOISE[shop + 300 * has_changed * (np.arange(1500) > 600)] + np.resize(SIGNAL, 1500) / 30
        model = TabularRegressor(1, **QUICK, time="day").fit(table, y)
        assert ("Older rows weigh less" in model.summary()) == has_changed


def test_a_rows_weight_halves_with_its_age():
    data = TableRows(X, STEP, RISING[:, None], None, np.tile([1.0, 3.0], 300))
    table = TrainingTable(None, data, read_columns(Table(X[::-1])), None)
    weights = backtest.with_recency(table, 0, 1 / 3).data.weights
    assert_close([weights[200] / weights[0], weights[201] / weights[1], weights.mean()], [0.5, 0.5, 1])
    assert weights[1] / weights[0] == pytest.approx(3, rel=0.01)


@pytest.mark.parametrize(
    ("order", "found"),
    [(STEP, 0), (STEP[::-1], 0), (STEP % 100, 0), (STEP // 30, 0), (RNG.permutation(600), None)],
    ids=["up", "down", "for each shop", "by month", "shuffled"],
)
def test_auto_takes_a_date_by_which_the_rows_are_sorted(order, found):
    table = X.iloc[order].assign(number=STEP)
    for form in (table, table.assign(day=table["day"].dt.strftime("%d %b %Y"))):
        assert backtest.find_time(read_columns(Table(form)), "auto") == found


def test_a_name_takes_numbers_in_any_order():
    rows = RNG.permutation(500)
    table = X.assign(day=STEP)
    model = TabularRegressor(**QUICK, time="day").fit(table.iloc[rows], RISING[rows])
    assert model.score(table[FUTURE], RISING[FUTURE]) > 0.8


def test_named_periods_count_in_the_order_of_the_rows():
    table = X.assign(day=np.array(list("qwertyuiopas"))[STEP // 50])
    y = SIGNAL + NOISE + 10 * np.random.default_rng(1).normal(size=12)[STEP // 50]
    model = TabularRegressor(**QUICK, time="day").fit(table[PAST], y[PAST])
    widths = np.diff(model.predict_interval(table))
    assert "100 of the latest rows" in model.summary()
    assert widths[FUTURE].mean() > 2 * widths[PAST].mean()


def test_a_classifier_is_scored_on_the_latest_rows():
    y = (SIGNAL > 0) ^ (STEP >= 480)
    model = TabularClassifier(**QUICK).fit(X, y)
    assert model.validation_score_ < 0.1
    assert model.score(X[FUTURE], y[FUTURE]) > 0.9


def test_the_backtest_tests_new_groups_where_there_are_groups():
    shop = STEP % 30
    table = X.assign(shop=[f"s{number}" for number in shop])
    y = NOISE[shop] + SIGNAL / 30
    known, new = (TabularRegressor(**QUICK).fit(table, y, groups=g).validation_score_ for g in (None, shop))
    assert new < 0.2 < 0.8 < known


def test_given_validation_rows_give_the_score():
    for time, has_time in (("auto", False), ("day", True)):
        model = TabularRegressor(1, **QUICK, time=time)
        model.fit(X[PAST], RISING[PAST], X_val=X[FUTURE], y_val=RISING[FUTURE])
        assert model.validation_score_ == pytest.approx(model.score(X[FUTURE], RISING[FUTURE]), abs=1e-5)
        assert ("The time is" in model.summary()) == has_time


@pytest.mark.parametrize("sign", [1, -1])
def test_a_constraint_on_the_time_holds_after_its_last_value(sign):
    model = TabularRegressor(1, **QUICK, monotonic_cst={"day": sign}).fit(X[PAST], RISING[PAST])
    assert (sign * np.diff(model.predict(X.assign(x=0.0))) >= -1e-9).all()


@pytest.mark.parametrize(
    ("time", "table", "message"),
    [
        ("date", X, r"time='date' is no column of X. Give one of \['day', 'x'\]"),
        (True, X, "time=True is no column"),
        (["day"], X, "is not one column"),
        ("day", X[:40], "leaves too little for a backtest"),
        ("day", X.assign(day=STEP // 300), "three different times"),
        ("day", X.assign(day=1), "cannot order the rows: it is constant"),
        ("day", X.assign(day=np.tile(["May", "June", "July"], 200)), "its order is unknown"),
    ],
)
def test_a_time_that_cannot_be_used_is_named(time, table, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**QUICK, time=time).fit(table, RISING[: len(table)])


@pytest.mark.parametrize("name", ["rising", "growing"])
def test_the_trend_is_explained_saved_and_exported(name, request, tmp_path):
    model, rows = request.getfixturevalue(name), X[::20]
    expected = model.predict(rows)
    assert_close(model.baseline_ + model.explain(rows).sum(axis=1), expected, 1e-5)
    assert_close(model.predict(rows[-1:]), expected[-1:], 1e-9)
    model.save(tmp_path / "model")
    for copy in (gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_close(copy.predict(rows), expected, 0)
        assert_close(copy.predict_interval(rows), model.predict_interval(rows), 0)
        assert copy.summary() == model.summary()
    onnxruntime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "model.onnx")
    inputs = {"day": rows["day"].to_numpy("M8[s]").astype(float), "x": rows["x"].to_numpy()}
    assert_close(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, inputs)[0], expected, 1e-5)


def test_an_encoder_of_the_earlier_rows_reads_the_others_as_new_ones():
    words = np.array(["red", "green", "blue", "old", "new", "big", "small"])[RNG.integers(0, 7, (600, 6))]
    table = X.assign(
        shop=[None if i % 7 == 0 else f"s{i // 5}" for i in STEP],
        note=[" ".join(row) for row in words],
        late=np.where(STEP < 400, np.nan, NOISE),
    )
    columns = read_columns(Table(table))
    targets = Targets(NOISE[:400, None], np.ones(400), STEP[:400] % 10)
    encoder, _ = fit_encoder(subsets.take(columns, STEP[:400]), targets)
    assert [column.position for column in encoder.columns] == [0, 1, 2, 3]
    assert "s90" not in encoder.layout.categories[0].categories
    assert_close(subsets.inputs_for(encoder, columns, STEP), encoder.transform(table, ""), 1e-6)
