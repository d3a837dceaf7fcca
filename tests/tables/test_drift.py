"""A table that changed between fit and prediction is noticed, and one that did not stays quiet."""

import numpy as np
import pandas as pd
import pytest

from tests.support import DATA, needs_data
from tests.tables.helpers import DAYS, WHOLE, X, fit, inputs, one, shops, with_blanks

TOWNS = ["Oslo", "Lima", "Pune", "Bern"] * 50
AREAS = 90 + 20 * X


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (TOWNS, ["NO", "PE", "IN"], "has labels that fit did not see in 3 of 3 rows, such as 'NO'; it knows"),
        (TOWNS, [None] * 30, "is blank in 30 of 30 rows"),
        (with_blanks(TOWNS), [None] * 30, "is blank in 30 of 30 rows"),
        (AREAS, [None] * 20 + [90] * 10, "is blank in 20 of 30 rows, and was in 0% at fit"),
        (AREAS, AREAS * 10.76, "is far out of range, or on another scale, in 200 of 200 rows"),
        (AREAS, AREAS / 1000, "is far out of range"),
        (np.append(AREAS, 1e12), AREAS * 100, "is far out of range"),
        (np.where(WHOLE < 8, AREAS, np.nan), np.where(WHOLE < 8, -AREAS * 9, np.nan), "is far out of range"),
        ([f"{n}%" for n in WHOLE], WHOLE / 100, "is far out of range"),
        (AREAS, [1e9], "is far out of range"),
        (DAYS, pd.to_datetime(WHOLE, unit="s"), "is far out .* from 2023-01-01 to 2023-09-15"),
        (DAYS.tz_localize("Asia/Tokyo"), DAYS, "has lost its time zone"),
        (DAYS.tz_localize("Asia/Tokyo"), ["2023-05-01 08:00"], "has lost its time zone"),
        (DAYS, DAYS.tz_localize("Asia/Tokyo"), "has gained a time zone"),
        (DAYS, ["2023-05-01T08:00+09:00"], "has gained a time zone"),
    ],
)
def test_a_changed_column_is_named(fitted, given, message):
    encoder, _ = fit(one(fitted))
    with pytest.warns(UserWarning, match=f"^Column 'c' {message}"):
        inputs(encoder, one(given))


@pytest.mark.parametrize(
    ("fitted", "given"),
    [
        (TOWNS, ["Rome"]),
        (TOWNS, ["Rome", "Oslo"] * 50),
        (AREAS, [None, None]),
        (AREAS, [400]),
        (AREAS, AREAS + 30),
        (np.where(WHOLE < 8, AREAS, np.nan), [None] * 20),
        (np.arange(1, 5000), np.arange(1, 20)),
        (DAYS, DAYS + pd.Timedelta(days=365)),
        (DAYS.tz_localize("UTC"), pd.to_datetime([None])),
        ([*TOWNS[:40], *(f"u{row}" for row in range(100))], [f"v{row}" for row in range(10)]),
    ],
)
def test_what_is_ordinary_stays_quiet(fitted, given):
    assert np.isfinite(inputs(fit(one(fitted))[0], one(given))).all()


def test_one_warning_names_every_changed_column_over_all_the_chunks():
    frame, y = shops()
    changed = frame.sample(40_000, replace=True, random_state=0).assign(size=None, town="Rome")
    with pytest.warns(UserWarning) as caught:
        inputs(fit(frame, y)[0], changed)
    assert len(caught) == 1
    assert [line.split("'")[1] for line in str(caught[0].message).splitlines()] == ["size", "town"]
    assert str(caught[0].message).count("40,000 of 40,000") == 2


def test_dates_with_and_without_a_zone_are_named_at_fit():
    with pytest.warns(UserWarning, match="'c' has dates with and without a time zone"):
        fit(one(["2023-05-01 08:00", "2023-05-02T08:00Z"]))


@needs_data
@pytest.mark.parametrize("name", ["ames", "bank", "chicago", "flights", "hotel-rates", "credit-scoring"])
def test_real_tables_stay_quiet_and_a_row_alone_gets_the_same_inputs(name):
    frame = pd.read_csv(DATA / "suite" / f"{name}.csv.gz")
    cut = 3 * len(frame) // 4
    encoder, _ = fit(frame[:cut], bins=0)
    alone = [inputs(encoder, row) for row in frame[cut : cut + 200].to_dict("records")]
    assert np.array_equal(np.vstack(alone), inputs(encoder, frame[cut:])[:200])
