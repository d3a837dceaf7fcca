"""Scores and intervals for rows that are unlike the held-out ones, or too like them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import gpunn
from gpunn import TabularRegressor
from gpunn.columns.columns import read_columns
from gpunn.columns.table import Table
from gpunn.tabular import holdout
from gpunn.tabular.intervals import Intervals
from tests.support import assert_close

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}


def held(model, X, y):
    low, high = model.predict_interval(X).T
    return np.mean((low <= y) & (y <= high))


@pytest.mark.parametrize("as_text", [True, False])
def test_intervals_hold_for_new_patients_and_stay_narrow_for_known_ones(as_text, tmp_path):
    rng = np.random.default_rng(0)
    patient = np.r_[np.repeat(np.arange(100), 10), np.arange(500)]
    ids = rng.permutation(500)[patient]
    X = pd.DataFrame(rng.normal(size=(500, 3))[patient], columns=list("abc"))
    X = X.assign(x=rng.normal(size=1500), patient=[f"p{i}" for i in ids] if as_text else ids)
    y = 3 * rng.normal(size=500)[patient] + X["x"].to_numpy() + 0.3 * rng.normal(size=1500)
    model = TabularRegressor(**QUICK).fit(X[:1000], y[:1000])
    assert 0.75 < held(model, X[1100:], y[1100:]) < 0.99
    widths = np.diff(model.predict_interval(X[1000:]))
    assert widths[:100].mean() < widths[100:].mean() / 2
    model.save(tmp_path / "model")
    assert_close(np.diff(gpunn.load(tmp_path / "model").predict_interval(X[1000:])), widths, 0)


def test_a_new_one_of_few_categories_gets_the_spread_of_the_others():
    rng = np.random.default_rng(0)
    shop = rng.integers(0, 8, 400)
    model = TabularRegressor(**QUICK).fit(
        {"shop": [f"s{i}" for i in shop]}, 10.0 * shop + rng.normal(size=400)
    )
    known, new = np.diff(model.predict_interval({"shop": ["s3", "s9"]}))[:, 0]
    assert known < 6 and 50 < new < 140


def test_intervals_widen_beyond_the_range_of_a_number_that_matters():
    rng = np.random.default_rng(0)
    X = rng.uniform(30, 150, (600, 2))
    model = TabularRegressor(**QUICK).fit(X, 1000 * X[:, 0])
    rows = np.array([[100.0, 100], [100, 200], [200, 100], [250, 100], [10, 100]])
    low, high = model.predict_interval(rows).T
    assert (low[2:] <= 1000 * rows[2:, 0]).all() and (1000 * rows[2:, 0] <= high[2:]).all()
    assert (high - low)[:2].max() < 10_000


@pytest.mark.parametrize(("count", "coverage"), [(3, 0.9), (12, 0.95), (40, 0.99)])
def test_a_few_errors_give_their_coverage_on_average(count, coverage):
    samples = np.sort(np.random.default_rng(0).normal(size=(500, count)))
    ends = Intervals(None, list(samples), None, samples.std(axis=1, ddof=1)).quantiles(coverage)
    assert coverage - 0.01 < np.diff(ndtr(ends)).mean() < 1


def test_three_lucky_validation_rows_give_no_narrow_interval():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = X[:, 0] + rng.normal(size=400)
    model = TabularRegressor(**QUICK).fit(X[:100], y[:100], X_val=X[100:103], y_val=X[100:103, 0])
    assert held(model, X[103:], y[103:]) > 0.85
    with pytest.raises(ValueError, match="known in 1 of the held-out rows"):
        model.fit(X[:40], y[:40], X_val=X[100:101], y_val=y[100:101]).predict_interval(X)


@pytest.mark.parametrize(("originals", "times"), [(200, 4), (12, 60), (400, 2)])
@pytest.mark.parametrize("numbers", ["none", "from 0", "any", "restarting", "dates"])
def test_copies_are_found_whatever_their_count_and_row_numbers(originals, times, numbers):
    rng = np.random.default_rng(0)
    original = rng.permutation(np.repeat(np.arange(originals), times))
    X, rows = pd.DataFrame(rng.normal(size=(originals, 6))[original]), np.arange(len(original))
    X["id"] = {
        "none": 0,
        "from 0": rows,
        "any": rng.integers(0, 10**9, len(rows)),
        "restarting": rows % 300,
        "dates": pd.date_range("2024-01-01", periods=len(rows), freq="min"),
    }[numbers]
    found = holdout.copies(read_columns(Table(X)), (np.arange(originals) % 2)[original])
    assert ((found[:, None] == found) == (original[:, None] == original)).all()


def test_rows_that_a_whole_number_tells_apart_are_no_copies():
    rng = np.random.default_rng(0)
    postcode = rng.integers(0, 200, 1000)
    X = pd.DataFrame(
        {"postcode": postcode * 7, "town": postcode // 4 * 3, "income": rng.permutation(10**5)[:1000]}
    )
    assert len(set(holdout.copies(read_columns(Table(X)), X["income"].to_numpy() > 9e4))) == 1000
