"""Numbers and dates in every dtype and spelling."""

import datetime as dt
import io
import math
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from gpunn.columns import parsing
from gpunn.columns.text_targets import is_quantity, read_quantities
from tests.columns.helpers import DAYS, ROWS, WHOLE, X, fit, inputs, one, seconds, values, with_missing
from tests.support import assert_close

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

AMOUNTS = (3000 * X + 0.5).round(1)
MIDNIGHTS = pd.date_range("2022-02-04", periods=ROWS, freq="3D")
MONTHS = pd.date_range("2010-01-01", periods=ROWS, freq="MS")
EUROPEAN = str.maketrans(".,", ",.")
FULL_WIDTH = {code: code + 0xFEE0 for code in range(0x21, 0x7F)}


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-15)


@pytest.mark.parametrize(
    "frame",
    [
        one(pd.array(with_missing(WHOLE), "Int64")),
        one(pd.array(with_missing(WHOLE), "Float32")),
        one(pd.array(with_missing(WHOLE), "int16[pyarrow]")),
        one(pd.arrays.SparseArray(with_missing(WHOLE, np.nan))),
        one(pd.Series(with_missing(WHOLE, pd.NA), dtype=object)),
        one(with_missing(map(Decimal, WHOLE.tolist()))),
        one(pd.to_timedelta(with_missing(WHOLE), "s")),
        one(with_missing(map(str, pd.to_timedelta(WHOLE, "s")))),
        one(with_missing(map(str, WHOLE), "NA")),
        one(with_missing((f" {n}.0 " for n in WHOLE), "")),
        one(with_missing(str(n).encode() for n in WHOLE)),
        one(with_missing(f"0:00:{n:02}" for n in WHOLE)),
        pl.DataFrame({"c": with_missing(WHOLE.tolist())}),
        pl.DataFrame({"c": with_missing(dt.time(second=s) for s in WHOLE)}),
        pa.table({"c": with_missing(WHOLE.tolist())}),
        pa.table({"c": with_missing(map(str, WHOLE))}),
        {"c": with_missing(WHOLE)},
        [{"c": value} for value in with_missing(WHOLE)],
        [[value] for value in with_missing(WHOLE)],
        np.ma.masked_array(WHOLE, np.arange(ROWS) % 9 == 0)[:, None],
    ],
)
def test_every_container_of_numbers_gives_the_same_inputs(frame):
    assert_close(fit(frame)[1], fit(one(with_missing(WHOLE, np.nan)))[1], 0)


@pytest.mark.parametrize(
    "spell",
    [
        "{:,.1f}".format,
        lambda x: f"{x:,.1f}".translate(EUROPEAN),
        lambda x: f"{x:.1f}".translate(EUROPEAN),
        lambda x: f"{x:,.1f}".replace(",", "\u202f").replace(".", ","),
        lambda x: f"{x:,.1f}".replace(",", "’").replace("-", "−"),
        lambda x: f"{x:.6E}".translate(EUROPEAN),
        "${:,.2f}".format,
        lambda x: f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}",
        lambda x: f"{x:,.2f} €".translate(EUROPEAN),
        lambda x: f"{-x:.1f}-" if x < 0 else f"{x:+.1f}",
        "USD {}".format,
        "{}%".format,
        "{} kg".format,
        lambda x: f"${x:,.2f}".translate(FULL_WIDTH),
    ],
)
def test_numbers_are_read_wherever_the_column_has_one_reading(spell):
    texts = [spell(x) for x in AMOUNTS]
    assert_same(values(one(texts)), AMOUNTS)
    assert_same(read_quantities(texts), AMOUNTS)
    encoder, expected = fit(one(texts))
    assert_close(inputs(encoder, one(AMOUNTS)), expected, 0)
    assert_close(np.vstack([inputs(encoder, {"c": text}) for text in texts[:20]]), expected[:20], 0)


def test_one_cell_settles_the_marks_of_the_others():
    assert_same(values(one(["1,234", "1,234,567", "12,34,567", "5"])), [1234, 1234567, 1234567, 5])
    assert_same(values(one(["1,234", "0,125", "5"])), [1.234, 0.125, 5])
    assert_same(values(one(["1.234", "2,5", "5"])), [1234, 2.5, 5])
    assert_same(values(one(["1.234", "0.125", "987"])), [1.234, 0.125, 987])


@pytest.mark.parametrize(
    "frame",
    [
        one(with_missing(DAYS.strftime("%Y-%m-%d %H:%M:%S"))),
        one(with_missing(DAYS.strftime("%d/%m/%Y %H:%M"))),
        one(with_missing(DAYS.strftime("%a %b %d %H:%M:%S %Y"))),
        one(with_missing(day.ctime() for day in DAYS)),
        one(with_missing(DAYS.strftime("%m/%d/%y %I:%M:%S %p"))),
        one(pd.Series(with_missing(DAYS)).astype("datetime64[s]")),
        one(pd.Series(with_missing(DAYS)).astype("timestamp[us][pyarrow]")),
        one(with_missing(DAYS.to_period("h"))),
        pl.DataFrame({"c": with_missing(DAYS.to_pydatetime())}),
        pa.table({"c": with_missing(DAYS.to_pydatetime())}),
    ],
)
def test_every_form_of_times_gives_the_same_inputs(frame):
    encoder, expected = fit(one(with_missing(DAYS)))
    assert list(encoder.columns[0].parts) == ["time", "time_of_day", "weekday", "time_of_year"]
    assert_close(fit(frame)[1], expected, 0)
    assert_close(inputs(fit(frame)[0], one(with_missing(DAYS))), expected, 0)


@pytest.mark.parametrize(
    "form",
    [
        *("%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d/%m/%Y", "%m/%d/%Y", "%m-%d-%Y", "%d/%m/%y", "%m/%d/%y"),
        *("%d.%m.%y", "%d %b %Y", "%d-%b-%y", "%d%b%Y", "%B %d, %Y", "%A, %d %B %Y", "%Y-%b-%d"),
    ],
)
def test_dates_are_read_wherever_the_column_has_one_reading(form):
    texts = MIDNIGHTS.strftime(form)
    assert_same(values(one(texts)), seconds(MIDNIGHTS))
    encoder, expected = fit(one(texts))
    assert_close(inputs(encoder, {"c": texts[0]}), expected[:1], 0)  # 4 February, which alone may have two


def test_periods_and_their_text_are_their_first_days():
    for frequency in "MQWY":
        periods = MONTHS.to_period(frequency)
        assert_same(values(one(periods)), seconds(periods.start_time))
        if frequency != "Y":
            assert_same(values(one(periods.astype(str))), seconds(periods.start_time))
    for column in (MONTHS.strftime("%b %Y"), MONTHS.strftime("%m/%Y"), MONTHS.to_numpy("M8[M]")):
        assert_same(values({"c": np.array(column)}), seconds(MONTHS))


@pytest.mark.parametrize(
    ("form", "months"),
    [
        ("%b-%y", MONTHS[:30]),
        ("%b '%y", MONTHS[:90:3]),
        ("%B-%y", pd.date_range("1950-01-01", periods=40, freq="7MS")),
    ],
)
def test_a_spreadsheets_months_are_dates_where_their_numbers_must_be_years(form, months):
    texts = with_missing(months.repeat(4).strftime(form))
    encoder, encoded = fit(one(texts))
    assert_close(encoded, fit(one(with_missing(months.repeat(4))))[1], 0)
    later = months[-1] + pd.DateOffset(months=14)
    assert_close(inputs(encoder, {"c": later.strftime(form)}), inputs(encoder, {"c": later}), 0)


def test_full_width_dates_are_dates_and_a_power_is_not_a_number():
    assert_same(
        values(one([day.translate(FULL_WIDTH) for day in MIDNIGHTS.strftime("%Y/%m/%d")])), seconds(MIDNIGHTS)
    )
    assert parsing.parse("10²").kind == "word"


@pytest.mark.parametrize(
    ("texts", "what"),
    [
        ([f"{'$€'[n % 2]}{n}" for n in WHOLE], "numbers"),
        ([f"{n}%" if n % 2 else f"0.{n}1" for n in WHOLE], "numbers"),
        ([f"{n}k" for n in WHOLE], "numbers"),
        ([f"{n:05}" for n in WHOLE], "numbers"),
        (pd.date_range("2021-01-01", periods=ROWS // 2).repeat(2).strftime("%b-%d"), "dates or times"),
        (MONTHS[: ROWS // 4].repeat(4).strftime("%m/%y"), "dates or times"),
        ([day.strftime("%d/%m/%Y" if i % 2 else "%m/%d/%Y") for i, day in enumerate(DAYS)], "dates or times"),
    ],
)
def test_text_with_no_one_reading_is_named_and_not_guessed(texts, what):
    with pytest.warns(UserWarning, match=f"'c' seems to hold {what} as text"):
        encoder, _ = fit(pd.DataFrame({"c": texts, "x": X}))
    assert [column.position for column in encoder.layout.numbers] == [1]


def test_words_among_numbers_are_named_at_fit_and_are_missing_values_from_then_on():
    frame = one(with_missing(X.astype(str), "unknown"))
    with pytest.warns(UserWarning, match=r"'c' holds numbers and also \['unknown'\]"):
        encoder, encoded = fit(frame)
    assert_close(encoded, fit(one(with_missing(X, np.nan)))[1], 0)
    assert_close(inputs(encoder, frame), encoded, 0)
    assert_close(inputs(encoder, {"c": "lost"}), encoded[:1], 0)
    with pytest.raises(ValueError, match=r"holds \['5 kg'\]"):
        inputs(encoder, {"c": "5 kg"})


def test_the_word_none_beside_missing_values_is_not_merged_with_them_in_silence():
    assert set(fit(one(["None", "1", "2", None] * 5))[0].columns[0].categories) == {"None", "1", "2", None}
    with pytest.warns(UserWarning, match=r"also \['None'\]"):
        fit(one([*X.astype(str), "None", None]))


@pytest.mark.parametrize(
    ("fitted", "text", "meant"),
    [
        (X, "1,5", 1.5),
        (X, "1,234", 1.234),
        (WHOLE * 100, "1,234", 1234),
        (WHOLE * 100, "850.000", 850),
        (pd.to_timedelta(WHOLE * 30, "min"), "08:30", 30600),
        (AMOUNTS, "3.475,0", 3475),
        (AMOUNTS, "$3,475.50", 3475.5),
        (WHOLE, "12%", 12),
        (WHOLE / 40, "12%", 0.12),
        (WHOLE > 9, "TRUE", True),
        (DAYS, "04.02.2023", dt.date(2023, 2, 4)),
        (DAYS, "Feb 4th, 2023", dt.date(2023, 2, 4)),
        (DAYS, "2/14/2023", dt.date(2023, 2, 14)),
    ],
)
def test_text_at_prediction_is_read_as_the_typed_column_of_fit_suggests(fitted, text, meant):
    encoder, _ = fit(one(fitted))
    for rows in (1, 20):
        assert_close(inputs(encoder, {"c": [text] * rows}), inputs(encoder, {"c": [meant] * rows}), 0)


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (X, ["1", "many"], r"'c' was fitted as numbers, but holds \['many'\]"),
        (X, ["1", "1_0"], r"holds \['1_0'\]"),
        (X, DAYS[:2], "'c' was fitted as numbers"),
        (AMOUNTS, ["1,234", "2,5"], "two readings, as in '1,234'"),
        (WHOLE * 100, ["950", "1.250"], "two readings, as in '1.250'"),
        (pd.to_timedelta(WHOLE + 40, "min"), ["59:59"], "two readings, as in '59:59'"),
        ([f"{n + 20}:30" for n in WHOLE], ["1:00:01"], "two readings, as in '1:00:01'"),
        ([f"${n}" for n in WHOLE], ["€5"], r"holds \['€5'\]"),
        (DAYS, ["01/02/2024", "13/02/2024"], "two readings, as in '01/02/2024'"),
        (DAYS.strftime("%d/%m/%Y"), ["02/13/2024"], r"the day first, but holds \['02/13/2024'\]"),
        (DAYS, ["Feb-21"], r"'c' was fitted as dates, but holds \['Feb-21'\]"),
        (DAYS, [20240102], "'c' was fitted as dates"),
        (X, [[1], [2]], "'c' has cells that are not one value"),
        (X, [1j], "'c' has cells that are not one value"),
        (X, [10**400], "'c' cannot be read: int too large"),
    ],
)
@pytest.mark.parametrize("copies", [1, 20])
def test_what_would_be_a_guess_at_prediction_is_refused(fitted, given, message, copies):
    encoder, _ = fit(one(fitted))
    with pytest.raises(ValueError, match=message):
        inputs(encoder, {"c": list(given) * copies})


def test_a_changed_decimal_mark_is_refused_where_it_would_mislead():
    encoder, _ = fit(one([f"{x:.2f}".translate(EUROPEAN) for x in AMOUNTS]))
    with pytest.raises(ValueError, match=r"another decimal mark than at fit, as in '3.47', so '3.475'"):
        inputs(encoder, one(["3.47", "3.475"]))


def test_an_overflow_at_fit_names_its_column():
    with pytest.raises(ValueError, match="'c' cannot be read"):
        fit({"c": [1, 2, 10**400]})


def test_a_file_read_as_text_gives_what_its_typed_columns_give():
    columns = {"x": with_missing(X), "flag": X > 0, "day": with_missing(DAYS), "n": WHOLE}
    csv = pd.DataFrame(columns | {"town": with_missing(["Oslo", "Lima"] * 100)}).to_csv(
        index=False, na_rep="NA"
    )
    typed = pd.read_csv(io.StringIO(csv), parse_dates=["day"])
    text = pd.read_csv(io.StringIO(csv), dtype=str, keep_default_na=False)
    for fitted in (typed, text):
        encoder, expected = fit(fitted)
        assert_close(expected, fit(typed)[1], 0)
        assert_close(inputs(encoder, text), inputs(encoder, typed), 0)


@pytest.mark.parametrize("cell", ["1" * 50_000 + "x", "1," * 25_000, " " * 50_000 + "1x", "$" * 50_000])
def test_a_long_cell_meets_no_pattern_that_could_backtrack(cell, monkeypatch):
    lengths = []
    for name in ("_number", "_duration", "_date"):
        read = getattr(parsing, name)
        monkeypatch.setattr(parsing, name, lambda *given, f=read: lengths.append(len(given[0])) or f(*given))
    assert cell in fit(one(["a", "b", cell] * 5))[0].columns[0].categories
    assert 0 < max(lengths) <= parsing.LONGEST


def test_targets_keep_their_shape_and_missing_values():
    assert_same(read_quantities(pd.Series(["$5", None, "$1,200.50", "NA"])), [5, math.nan, 1200.5, math.nan])
    assert_same(read_quantities(np.array(["007", "1e3"])), [7, 1000])
    assert_same(read_quantities(pd.DataFrame({"a": ["1,5", "2"], "b": [3, 4]})), [[1.5, 3], [2, 4]])
    assert_same(read_quantities([["12%", None], ["5%", ""]]), [[12, math.nan], [5, math.nan]])
    assert is_quantity(["$5", "$6"]) and not is_quantity(["a", "6"]) and not is_quantity(DAYS.astype(str))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["1,234", "987"], "price has two readings, as in '1,234'"),
        (["1,234", "2,500"], "price has two readings, as in '1,234'"),
        (["1.250", "987"], "price has two readings, as in '1.250'"),
        ([*map(str, WHOLE), "ask"], r"price should hold numbers, but holds \['ask'\]"),
        (["low", "high"], "use a classifier"),
        (["$5", "€6"], "price fits no single number format"),
        (DAYS, "price should hold numbers"),
        ([1, 10**400], "price cannot be read"),
        (pd.DataFrame({"a": [1], "b": ["x"]}), "Column 'b' of price should hold numbers"),
    ],
)
def test_a_target_is_never_guessed_at(y, message):
    with pytest.raises(ValueError, match=message):
        read_quantities(y, "price")
