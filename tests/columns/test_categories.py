"""Which values are one category."""

import datetime as dt
import io
import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from tests.columns.helpers import ROWS, X, fit, inputs, one, with_missing
from tests.support import assert_close

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

CATEGORIES = with_missing(["red", "$x^2$", "NA", "größe"] * (ROWS // 4))
THIRDS = [1 / 3, 0.1, 2.5]
DATES = [dt.date(2022, 2, day) for day in (4, 5, 16)]
ACCENTS = ["Malmö", "São Paulo", "Nîmes"]
LARGE = [2**60 + 1, 2**60 + 2, 2**60 + 3]


@pytest.mark.parametrize(
    "frame",
    [
        one(pd.Categorical(CATEGORIES)),
        one(pd.array(CATEGORIES, "string")),
        one([category or " " for category in CATEGORIES]),
        pl.DataFrame({"c": CATEGORIES}),
        pl.DataFrame({"c": pl.Series(CATEGORIES, dtype=pl.Categorical)}),
        pa.table({"c": pa.array(CATEGORIES).dictionary_encode()}),
    ],
)
def test_every_form_of_categories_gives_one_input_a_category(frame):
    encoder, encoded = fit(frame)
    categories = encoder.columns[0].categories
    assert set(categories) == set(CATEGORIES)
    assert_close(encoded > 0, [[cell == category for category in categories] for cell in CATEGORIES])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([10, 20, 30], ["10.0", "20.00", "3e1"]),
        ([10, 20, 30], np.array([10, 20, 30], np.float32)),
        ([10, 20, 30], [Decimal("10.0"), Decimal(20), Decimal("3E+1")]),
        (["007", "012", "100"], [7, 12, 100]),
        (THIRDS, np.array(THIRDS, np.float32)),
        (THIRDS, [repr(x) for x in THIRDS]),
        ([0.5, 1.25], ["0,5", "1,25"]),
        ([True, False], ["true", "FALSE"]),
        ([True, False], [1, 0]),
        (DATES, ["2022-02-04", "5 Feb 2022", "16/02/2022"]),
        (DATES, np.array(DATES, "M8[ns]")),
        (pd.period_range("2022-01", periods=3, freq="M"), ["2022-01", "2022-02", "2022-03"]),
        (ACCENTS, [text.encode() for text in ACCENTS]),
        (ACCENTS, [unicodedata.normalize("NFD", text) for text in ACCENTS]),
        (ACCENTS, [f" {text.upper()}\t" for text in ACCENTS]),
        (LARGE, [str(n) for n in LARGE]),
        (["a", "b", None], ["a", "b", "NA"]),
    ],
)
def test_the_same_value_in_another_dtype_or_spelling_is_the_same_category(first, second):
    for fitted, given in ((first, second), (second, first)):
        encoder, expected = fit(one(pd.Categorical(fitted)))
        assert expected.shape == (len(fitted), len(fitted))
        assert_close(inputs(encoder, one(given)), expected, 0)
        assert_close(inputs(encoder, pd.concat([one(given)] * 10)), np.tile(expected, (10, 1)), 0)


def test_spellings_that_fit_saw_side_by_side_stay_apart():
    categories = ["a", "A", "a ", "1.1", "1.10", "7", "007", "b", "c", "d"]
    encoder, encoded = fit(one(pd.Categorical(categories)))
    assert_close(encoded @ encoded.T, np.eye(len(categories)))
    assert_close(inputs(encoder, one([*categories, " A", 7])), encoded[[*range(10), 1, 5]])
    assert "are kept apart" in encoder.summary()


@pytest.mark.parametrize("dtype", [object, "category"])
@pytest.mark.parametrize("slips", [["york"], ["york", "YORK", "YORK", "York "], ["york"] * 8])
def test_a_rare_spelling_is_the_same_category(slips, dtype):
    towns = ["York", "Bath"] * 100
    encoder, encoded = fit(one(pd.Series(towns + slips, dtype=dtype)))
    assert encoder.columns[0].categories == ["York", "Bath"]
    assert_close(encoded, fit(one(towns + ["York"] * len(slips)))[1], 0)
    assert_close(inputs(encoder, one(slips)), encoded[200:], 0)


def test_one_value_in_two_dtypes_at_fit_is_one_category():
    column = pd.Series([10, "10.0", 10.0, True, "True", "x", b"x", "y", "z", "w"], dtype=object)
    assert fit(one(column))[0].columns[0].categories == ["10", "true", "x", "w", "y", "z"]


@pytest.mark.parametrize(
    "column",
    [
        lambda values: one(pd.Categorical(pd.array(values, "Int64"))),
        lambda values: one(pd.array(values, "Int64")).assign(other=1.5),
        lambda values: pl.DataFrame({"c": values}),
        lambda values: pa.table({"c": values}),
    ],
)
@pytest.mark.parametrize("copies", [1, 10])
def test_a_missing_value_does_not_round_the_large_codes_beside_it(column, copies):
    encoder, expected = fit(one(pd.Categorical(LARGE)))
    assert_close(inputs(encoder, column([*LARGE * copies, None]))[-4:-1], expected)


def test_true_and_one_do_not_change_each_others_category():
    encoder, expected = fit(one(["true", "1", "a", "b", "c"]))
    assert_close(inputs(encoder, {"c": [True, 1] * 10}), expected[[0, 1] * 10])
    assert_close(inputs(encoder, {"c": [1, True] * 10}), expected[[1, 0] * 10])


@pytest.mark.parametrize(
    "categories",
    [["1st", "2nd", "3rd", "4th"], ["2", "3", "4", "5more"], ["May", "June"], ["18-24", "25-34"]],
)
def test_categories_that_resemble_numbers_or_dates_pass_in_silence(categories):
    assert fit(one(categories * 20))[0].columns[0].categories == sorted(categories)


def test_unusable_columns_are_named_and_not_needed_again():
    columns = {"x": X, "id": [f"u{row}" for row in range(ROWS)], "empty": np.nan, "same": 3, "also": "a"}
    columns |= {"rounded": [0.3, 0.1 + 0.2] * 100, "lists": [[1]] * ROWS, "complex": X * 1j}
    columns["nested"] = pd.array([[1]] * ROWS, pd.ArrowDtype(pa.list_(pa.int8())))
    with pytest.warns(UserWarning) as caught:
        encoder, expected = fit(pd.DataFrame(columns))
    named = [line.split("'")[1] for line in str(caught[0].message).splitlines()]
    assert named == ["id", "empty", "lists", "complex", "nested"]
    assert_close(inputs(encoder, pd.DataFrame({"x": X})), expected)


def test_a_file_that_read_csv_types_otherwise_gives_the_same_inputs():
    header = "code,flag,note,size,day\n"
    lines = ["007,true,,1,\n", "12,false,,2,\n", "A1,maybe,late,,2024-01-05\n", "B2,,early,2.5,2024-02-01\n"]
    encoder, expected = fit(pd.read_csv(io.StringIO(header + "".join(lines))))
    for read in (pd.read_csv, pl.read_csv):
        assert_close(inputs(encoder, read(io.StringIO(header + "".join(lines[:2])))), expected[:2])
