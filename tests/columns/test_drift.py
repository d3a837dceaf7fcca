"""A column that changed as a whole since fit is refused. What ordinary new rows bring is not."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut, TimeSeriesSplit

import gpunn
from gpunn.columns.errors import DriftError
from tests.columns.helpers import DAYS, WHOLE, X, fit, inputs, one, shops, with_missing
from tests.support import DATA, assert_close, needs_data

TOWNS = ["Oslo", "Lima", "Pune", "Bern"] * 50
AREAS = 90 + 20 * X
SHUFFLED = np.random.default_rng(0).permutation(200)
SKEWED = np.exp(3 * np.random.default_rng(0).normal(size=5000))
SCALE = "is on another scale"


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (TOWNS, ["NO", "PE", "IN"], r"has categories that fit did not see in 3 of 3 rows, such as \['NO'"),
        (TOWNS, ["NO", "PE", "IN", "CH"] * 20 + ["Oslo", None], "has categories that fit did not see in 80"),
        (["yes", "no"] * 50, [True, False] * 5, "has categories"),
        (["Y", None] * 50, ["yes", None] * 5, "has categories"),
        (TOWNS, [None] * 30, "is missing in 30 of 30 rows"),
        (with_missing(TOWNS), [None] * 30, "is missing in 30 of 30 rows"),
        ([f"shop{n}" for n in WHOLE], [""] * 30, "is missing in 30 of 30 rows"),
        (AREAS, [None] * 29 + [90], "is missing in 29 of 30 rows, and was in 0% at fit"),
        (AREAS, AREAS * 10.76, f"{SCALE} in 200 of 200 rows: 452.35 to 1399.23, and 42 to 130 at fit"),
        (AREAS, AREAS / 1000, SCALE),
        (AREAS, AREAS + 273.15, SCALE),
        (AREAS, [-999] * 20, SCALE),
        (np.sort(AREAS), AREAS * 100, SCALE),
        (np.append(AREAS, 1e12), AREAS * 100, SCALE),
        (np.where(X > 1, AREAS, 0), np.where(X > 1, AREAS * 100, 0), SCALE),
        (np.where(WHOLE < 8, AREAS, np.nan), np.where(WHOLE < 8, -AREAS * 9, np.nan), SCALE),
        (18 + WHOLE[SHUFFLED], 12 * (18 + WHOLE), SCALE),
        (1.7e9 + 3600 * np.arange(200), 1.7e12 + 3.6e6 * np.arange(200), SCALE),
        ([f"{n}%" for n in WHOLE], WHOLE / 100, SCALE),
        (DAYS, pd.to_datetime(WHOLE, unit="s"), f"{SCALE} .* 2023-01-01 to 2023-09-15 at fit"),
        (DAYS.tz_localize("Asia/Tokyo"), DAYS, "has lost its time zone"),
        (DAYS.tz_localize("Asia/Tokyo"), ["2023-05-01 08:00"], "has lost its time zone"),
        (DAYS, DAYS.tz_localize("Asia/Tokyo"), "has a time zone, and had none"),
        (DAYS, ["2023-05-01T08:00+09:00"], "has a time zone, and had none"),
    ],
)
def test_a_changed_column_is_refused_or_let_through_with_a_warning(fitted, given, message):
    encoder, _ = fit(one(fitted))
    with pytest.raises(DriftError, match=f"(?s)^Column 'c' {message}.*on_drift='warn'"):
        inputs(encoder, one(given))
    with pytest.warns(UserWarning, match=f"^Column 'c' {message}"):
        assert np.isfinite(inputs(encoder, one(given), "warn")).all()


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (TOWNS, ["Rome"]),
        (TOWNS, ["Rome"] * 50),
        (TOWNS, ["Rome", "Oslo"] * 50),
        ([f"site{n % 4}" for n in range(200)], [f"site{4 + n % 8}" for n in range(200)]),
        ([f"user{n}" for n in WHOLE], [f"guest{n}" for n in WHOLE]),
        ([*TOWNS[:40], *(f"u{row}" for row in range(100))], [f"v{row}" for row in range(10)]),
        (AREAS, [None, None]),
        (AREAS, [1e9]),
        (AREAS, [*AREAS[:20], 1e9, None, -1e9]),
        (AREAS, AREAS + 30),
        (np.where(WHOLE < 8, AREAS, np.nan), [None] * 200),
        (np.where(np.arange(200) < 30, np.nan, AREAS), [None] * 200),
        (SKEWED, np.sort(SKEWED)[-5:]),
        (SKEWED, np.sort(SKEWED)[:5]),
        (np.arange(1, 5000), np.arange(1, 20)),
        (SHUFFLED, 10**6 + np.arange(5000)),
        (WHOLE[SHUFFLED], 5000 + WHOLE),
        (2015 + WHOLE[SHUFFLED] % 4, [2030, 2031] * 20),
        (1.7e9 + 3600 * SHUFFLED, 1.8e9 + 3600 * SHUFFLED),
        (DAYS, DAYS + pd.Timedelta(days=36500)),
        (DAYS, DAYS - pd.Timedelta(days=3650)),
        (DAYS.tz_localize("UTC"), pd.to_datetime([None])),
    ],
)
def test_what_is_ordinary_passes(fitted, given):
    assert np.isfinite(inputs(fit(one(fitted))[0], one(given))).all()


@pytest.mark.parametrize("splits", [3, 5, 10])
def test_cross_validation_by_time_passes(splits):
    rng, n = np.random.default_rng(0), np.arange(1200)
    days = pd.date_range("2020-01-01", periods=1200)
    columns = {"day": days, "id": n, "year": days.year, "month": days.month_name(), "left": 1200.5 - n}
    columns |= {
        "growth": np.exp(n / 200) * rng.lognormal(0, 0.1, 1200),
        "walk": rng.normal(size=1200).cumsum(),
    }
    columns |= {
        "warmth": 10 - 12 * np.cos(n / 58) + rng.normal(size=1200),
        "total": rng.random(1200).cumsum(),
    }
    frame = pd.DataFrame(columns | {"batch": [chr(65 + row // 50) for row in n]})
    for train, test in TimeSeriesSplit(splits).split(frame):
        assert len(gpunn.TableEncoder().fit(frame.iloc[train]).transform(frame.iloc[test])) == len(test)


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(("groups", "folds"), [(3, 0), (6, 0), (6, 3), (7, 3), (15, 5), (60, 5)])
def test_cross_validation_by_group_passes(groups, folds, is_sorted):
    group = np.random.default_rng(0).permutation(600) % groups
    group = np.sort(group) if is_sorted else group
    columns = {"name": [chr(65 + g % 26) + chr(97 + g // 26) for g in group], "number": 100 + group}
    frame = pd.DataFrame(columns | {"population": np.where(group == 0, 1e9, 1e5 * group)})
    for train, test in (GroupKFold(folds) if folds else LeaveOneGroupOut()).split(frame, groups=group):
        assert len(gpunn.TableEncoder().fit(frame.iloc[train]).transform(frame.iloc[test])) == len(test)


def test_the_column_of_the_groups_that_fit_was_given_may_be_all_new():
    encoder = gpunn.TableEncoder().fit(one(TOWNS), X, groups=TOWNS)
    assert not encoder.transform(one(["NO", "PE", "IN", "CH"] * 10)).any()


def test_one_error_names_every_changed_column_over_all_the_chunks():
    frame, y = shops()
    changed = frame.sample(40_000, replace=True, random_state=0).assign(size=None, town=["a", "b"] * 20_000)
    with pytest.raises(DriftError) as caught:
        inputs(fit(frame, y)[0], changed)
    error = pickle.loads(pickle.dumps(caught.value))  # as from a worker of a search
    assert error.columns == ["size", "town"]
    assert error.problem.count("40,000 of 40,000") == 2
    assert "on_drift" not in error.problem


@pytest.mark.parametrize("kind", [gpunn.TabularRegressor, gpunn.TabularClassifier])
def test_a_table_model_follows_on_drift(kind, tmp_path):
    frame, y = one(AREAS), (X > 0).astype(int)
    model = kind(1, effort="fast", random_state=0).fit(frame, y)
    for method in (model.predict, model.explain):
        with pytest.raises(DriftError):
            method(frame * 100)
    with pytest.raises(DriftError):
        model.fit(frame, y, X_val=frame * 100, y_val=y)
    model.set_params(on_drift="warn").save(tmp_path / "model")
    with pytest.warns(UserWarning, match=SCALE):
        together = gpunn.load(tmp_path / "model").predict(frame * 100)
    assert_close(together[:1], model.predict(frame.iloc[0] * 100))


@needs_data
@pytest.mark.parametrize("name", ["ames", "bank", "chicago", "flights", "hotel-rates", "credit-scoring"])
def test_real_tables_pass_and_a_row_alone_gets_the_same_inputs(name):
    frame = pd.read_csv(DATA / "suite" / f"{name}.csv.gz")
    cut = 3 * len(frame) // 4
    encoder, _ = fit(frame[:cut], bins=0)
    alone = [inputs(encoder, row) for row in frame[cut : cut + 200].to_dict("records")]
    assert np.array_equal(np.vstack(alone), inputs(encoder, frame[cut:])[:200])
