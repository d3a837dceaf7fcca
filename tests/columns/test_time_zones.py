"""A time with a zone is read on its local clock."""

import datetime as dt

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.errors import DriftError
from tests.columns.helpers import fit, inputs, one, seconds, values
from tests.support import assert_close

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

# With the hours around both of the year's changes of the clocks.
UTC = pd.date_range("2023-01-01", periods=200, freq="43h", tz="UTC")
UTC = UTC.union(pd.date_range("2023-03-12 05:30", periods=4, freq="h", tz="UTC"))
UTC = UTC.union(pd.date_range("2023-11-05 04:30", periods=4, freq="h", tz="UTC"))
NEW_YORK = UTC.tz_convert("America/New_York")
FORMS = {
    "pandas": one,
    "pandas on Arrow": lambda times: pa.table({"c": times}).to_pandas(types_mapper=pd.ArrowDtype),
    "Polars": lambda times: pl.from_pandas(one(times)),
    "Arrow": lambda times: pa.table({"c": times}),
    "dicts": lambda times: [{"c": time} for time in times.to_pydatetime()],
    "ISO text": lambda times: one([time.isoformat() for time in times]),
    "e-mail text": lambda times: one(times.strftime("%a, %d %b %Y %H:%M:%S %z")),
    "C text": lambda times: one(times.strftime("%a %b %d %H:%M:%S %z %Y")),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_local_clock(form):
    assert_close(values(form(NEW_YORK)), seconds(NEW_YORK.tz_localize(None)), 0)
    encoder, expected = fit(form(NEW_YORK))
    for rows in (2, len(UTC)):
        assert_close(inputs(encoder, one(NEW_YORK[:rows])), expected[:rows], 0)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
@pytest.mark.parametrize("zone", ["America/New_York", "UTC", dt.timezone(dt.timedelta(hours=5.5))])
def test_another_zone_is_converted_to_that_of_fit(form, zone):
    encoder, expected = fit(one(UTC.tz_convert(zone)))
    for rows in (2, len(UTC)):
        for other in ("UTC", "Asia/Tokyo"):
            assert_close(inputs(encoder, form(UTC[:rows].tz_convert(other))), expected[:rows], 0)


def test_offsets_alone_cannot_convert_another_zone():
    encoder, _ = fit(FORMS["ISO text"](NEW_YORK))
    for given in (one(UTC), {"c": "2023-05-01T12:00Z"}):
        with pytest.raises(DriftError, match="another time zone"):
            inputs(encoder, given)


def test_summer_time_after_a_winter_of_offsets_keeps_its_clock():
    encoder, _ = fit(FORMS["ISO text"](NEW_YORK[:30]))
    assert_close(*(inputs(encoder, {"c": f"2023-06-01T08:00{offset}"}) for offset in ("-04:00", "-05:00")), 0)


def test_each_place_keeps_its_own_clock_even_at_one_moment():
    cells = [
        pd.Timestamp(text) for text in ("2023-05-01 08:00+09:00", "2023-04-30 19:00-04:00", "2023-05-02")
    ]
    assert_close(values({"c": cells}) % 86_400 / 3600, [8, 19, 0], 0)


def test_a_lost_zone_that_is_let_through_keeps_its_clock():
    encoder, expected = fit(one(NEW_YORK))
    with pytest.warns(UserWarning, match="lost its time zone"):
        assert np.array_equal(inputs(encoder, one(NEW_YORK.tz_localize(None)), "warn"), expected)
