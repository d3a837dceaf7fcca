"""Text with two readings is settled by other cells, or else refused."""

import pickle

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.errors import AmbiguousColumnError
from gpunn.columns.parsing import conventions
from gpunn.columns.text_targets import read_quantities
from tests.columns.helpers import fit, inputs, one, seconds, values
from tests.support import assert_close

MONTHS = pd.date_range("2010-01-01", periods=30, freq="MS")


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1,234", "987"], "number"),
        (["1.250", "950"], "number"),
        (["1.250 €", "950 €"], "number"),
        (["1.250", 950, None], "number"),
        (["04/02/2022", "05/03/2022"], "date"),
        (MONTHS[:12].strftime("%m/%d/%Y"), "date"),
        (pd.date_range("2022-03-13", periods=9).strftime("%y/%m/%d"), "date"),
        (["12:30", "1:00:01"], "clock"),
        (["59:59", "0:40:00"], "clock"),
        ([f"25/03/{year:02}" for year in range(100)], "century"),
    ],
)
def test_a_column_with_two_readings_is_refused(cells, kind):
    with pytest.raises(AmbiguousColumnError, match=r"^Column 'c' has two readings") as caught:
        fit({"c": list(cells) * 3})
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.column, error.kind) == ("c", kind)
    assert error.cell in list(cells)
    assert str(error).startswith(error.problem)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["$1,234", "$987"], [1234, 987]),
        (["1,234", "2,500", "0"], [1234, 2500, 0]),  # the other reading would give the same inputs
        (["1.234", "2.500"], [1.234, 2.5]),
        (["59:59", "1:00:01", "12:30"], [3599, 3601, 750]),
        (["08:30", "17:45:10"], [30600, 63910]),
        (["08:30", "17:45"], [30600, 63900]),
        (["04.02.2022", "05.03.2022"], seconds(pd.to_datetime(["2022-02-04", "2022-03-05"]))),
        (MONTHS.strftime("%m/%d/%Y"), seconds(MONTHS)),
        (MONTHS.strftime("%d/%m/%y"), seconds(MONTHS)),
    ],
)
def test_the_column_settles_what_it_can(cells, expected):
    assert_close(values(one(cells)), expected, 0)
    encoder, encoded = fit(one(cells))
    assert_close(inputs(encoder, {"c": cells[0]}), encoded[:1], 0)


def test_dates_that_are_the_same_in_both_orders_settle_no_order():
    encoder, _ = fit(one(["01/01/2024", "02/02/2024"]))
    with pytest.raises(AmbiguousColumnError):
        inputs(encoder, {"c": "01/02/2024"})


def test_the_other_columns_settle_it_if_they_agree():
    frame = pd.DataFrame({"a": ["1,234", "2,500"], "b": ["1.234", "987"], "c": ["0,5", "1,25"]})
    assert_close([values(frame, i) for i in range(3)], np.array([[1.234, 2.5], [1234, 987], [0.5, 1.25]]), 0)
    assert_close(values(frame.assign(c=["0.5", "1.25"]), 1), [1.234, 987], 0)
    with pytest.raises(AmbiguousColumnError, match="'b'"):
        values(frame.assign(d=["0.5", "1.25"]))
    dates = {"ordered": ["01/02/2024", "03/04/2024"], "sent": ["01/13/2024", "03/05/2024"]}
    assert_close(values(dates), seconds(pd.to_datetime(["2024-01-02", "2024-03-04"])), 0)


def test_stated_conventions_settle_it_and_the_encoder_remembers_them():
    frame = pd.DataFrame({"a": ["1,234", "2,500"], "b": ["1.234", "987"], "c": ["04/02/2022", "05/03/2022"]})
    typed = pd.DataFrame(
        {"a": [1.234, 2.5], "b": [1234, 987], "c": pd.to_datetime(frame["c"], dayfirst=False)}
    )
    of_typed, expected = fit(typed)
    with conventions(decimal=",", dates="mdy"):
        of_text = fit(frame)[0]
        assert_close(inputs(of_typed, frame), expected, 0)
        assert_close(read_quantities(frame["b"]), [1234, 987], 0)
    assert_close(inputs(of_text, frame), expected, 0)
    with conventions(decimal="."):
        assert_close(values(frame[["b"]]), [1.234, 987], 0)


@pytest.mark.parametrize(
    ("first", "last"), [(1940, 1999), (1925, 2008), (1995, 2024), (2026, 2052), (1960, 1975)]
)
@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y"])
def test_two_digit_years_stay_in_one_run_of_years(first, last, form):
    days = pd.date_range(f"{first}-01-01", f"{last}-12-31", freq="97D")
    assert_close(values(one(days.strftime(form))), seconds(days), 0)
    later = pd.DatetimeIndex([f"{first}-03-25", f"{last + 2}-03-25"])
    for fitted in (days, days.strftime(form)):
        encoder, _ = fit(one(fitted))
        assert_close(inputs(encoder, one(later.strftime(form))), inputs(encoder, one(later)), 0)
