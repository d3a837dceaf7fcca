"""How columns are read and encoded. Nothing here trains."""

import datetime as dt
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gpunn.tables.encoder import Encoder
from gpunn.tables.features import EncoderTrainingData
from gpunn.tables.reading import Table
from tests.support import assert_close

ROWS = 200
X = np.random.default_rng(0).normal(size=ROWS).round(3)
WHOLE = np.arange(ROWS) % 40
DAYS = pd.date_range("2023-01-01", periods=ROWS, freq="31h")


def fit(frame, targets=None):
    rng, table = np.random.default_rng(1), Table(frame)
    targets = rng.normal(size=table.rows) if targets is None else targets
    lesson = EncoderTrainingData(targets[:, None], np.ones(table.rows), rng.permutation(table.rows), 8)
    return Encoder.fit(table, slice(None), lesson)


def inputs(encoder, frame):
    table = Table(frame)
    return encoder.inputs(table, encoder.find(table, "the model"), slice(None))


def one(column):
    return pd.DataFrame({"c": column})


def with_blanks(values, blank=None):
    return [blank if row % 9 == 0 else value for row, value in enumerate(values)]


@pytest.mark.parametrize(
    "frame",
    [
        one(pd.array(with_blanks(WHOLE), "Int64")),
        one(pd.array(with_blanks(WHOLE), "Float32")),
        one(pd.Series(with_blanks(WHOLE, pd.NA), dtype=object)),
        one(with_blanks(map(Decimal, WHOLE.tolist()))),
        one(pd.to_timedelta(with_blanks(WHOLE), "s")),
        pl.DataFrame({"c": with_blanks(WHOLE.tolist())}),
        pl.DataFrame({"c": with_blanks(dt.time(second=s) for s in WHOLE)}),
        [[value] for value in with_blanks(WHOLE)],
        np.ma.masked_array(WHOLE, np.arange(ROWS) % 9 == 0)[:, None],
    ],
)
def test_every_form_of_numbers_gives_the_same_inputs(frame):
    assert_close(fit(frame)[1], fit(one(with_blanks(WHOLE, np.nan)))[1])


@pytest.mark.parametrize(
    "frame",
    [
        one(with_blanks(DAYS.strftime("%Y-%m-%d %H:%M:%S"))),
        one(with_blanks(DAYS.tz_localize("UTC").tz_convert("Asia/Tokyo"))),
        one(with_blanks(day.isoformat() for day in DAYS.tz_localize("UTC").tz_convert("Europe/Paris"))),
        one(pd.Series(with_blanks(DAYS)).astype("datetime64[s]")),
        pl.DataFrame({"c": with_blanks(DAYS.to_pydatetime())}),
    ],
)
def test_every_form_of_dates_gives_the_same_inputs(frame):
    encoder, expected = fit(one(with_blanks(DAYS)))
    assert list(encoder.used[0].parts) == ["time", "time_of_day", "weekday", "time_of_year"]
    assert_close(fit(frame)[1], expected)
    assert_close(inputs(encoder, frame), expected)


LABELS = with_blanks(["red", "$x^2$", "NA", "größe"] * (ROWS // 4))


@pytest.mark.parametrize(
    "frame",
    [
        one(pd.Categorical(LABELS)),
        one(pd.array(LABELS, "string")),
        one([f" {label} " if label else "" for label in LABELS]),
        pl.DataFrame({"c": LABELS}),
        pl.DataFrame({"c": pl.Series(LABELS, dtype=pl.Categorical)}),
    ],
)
def test_every_form_of_labels_gives_one_input_a_label(frame):
    encoder, encoded = fit(frame)
    labels = encoder.used[0].labels
    assert set(labels) == set(LABELS)
    assert_close(encoded > 0, [[cell == label for label in labels] for cell in LABELS])


def test_ramps_are_piecewise_linear_and_zero_at_the_median():
    encoder, _ = fit(one([0, 10, 10, 30, 30] * 2 + [10]))
    quantity = encoder.used[0].parts["value"]
    ramps = inputs(encoder, one([-5, 5, 10, 15, 99]))[:, 2:] / quantity.gain
    assert_close(ramps, [[-1, 0], [-0.5, 0], [0, 0], [0, 0.25], [0, 1]], 1e-6)


def test_outliers_neither_squash_the_rest_nor_give_large_inputs():
    wild = X.copy()
    wild[:4] = 1e300, -1e18, np.inf, -np.inf
    encoded = fit(one(wild))[1]
    assert np.abs(encoded).max() < 4
    assert encoded[4:, 0].std() > 0.5


def test_ramps_count_most_where_a_line_fits_worst():
    a, b, c = np.random.default_rng(0).normal(size=(3, 2000))
    encoder, _ = fit(pd.DataFrame({"line": a, "bend": b, "noise": c}), 3 * a + np.abs(b))
    line, bend, noise = (column.parts["value"].gain for column in encoder.used.values())
    assert bend > 10 * max(line, noise)


@pytest.mark.parametrize("unit", [1e-20, 1e20])
@pytest.mark.parametrize("values", [X, np.where(X > 1, X, 0)], ids=["spread", "mostly zeros"])
def test_the_scaled_value_is_near_one_in_any_unit(values, unit):
    assert 0.2 < fit(one(values * unit))[1][:, 0].std() < 2


def test_a_large_offset_keeps_its_detail():
    assert_close(fit(one(WHOLE + 10**12))[1], fit(one(WHOLE))[1], 1e-6)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (with_blanks(X.astype(str), "?"), "'c' holds numbers stored as text, such as '-0.132'"),
        (with_blanks(X.astype(str), "unknown"), r"'c' holds numbers and also \['unknown'\]"),
    ],
)
def test_numbers_as_text_are_read_as_numbers_with_a_warning(texts, message):
    with pytest.warns(UserWarning, match=message):
        encoded = fit(one(texts))[1]
    assert_close(encoded, fit(one(with_blanks(X, np.nan)))[1])


@pytest.mark.parametrize(
    ("texts", "what"),
    [
        ([f"{100 * n:,}" for n in WHOLE], "numbers"),
        ([f"{x:.2f}".replace(".", ",") for x in X], "numbers"),
        ([f"${n}.50" for n in WHOLE], "numbers"),
        ([f"{n}%" for n in WHOLE], "numbers"),
        ([f"{n} kg" for n in WHOLE], "numbers"),
        ([f"{n:05}" for n in WHOLE], "numbers"),
        (DAYS.strftime("%d/%m/%Y"), "dates or times"),
        (DAYS.strftime("%d.%m.%y %H:%M"), "dates or times"),
        (DAYS.strftime("%b %d, %Y"), "dates or times"),
        (DAYS.strftime("%d-%b-%y"), "dates or times"),
        (DAYS.strftime("%H:%M"), "dates or times"),
    ],
)
def test_text_with_no_certain_reading_is_named_and_not_guessed(texts, what):
    with pytest.warns(UserWarning, match=f"'c' seems to hold {what} as text"):
        encoder, _ = fit(pd.DataFrame({"c": texts, "x": X}))
    assert 0 not in encoder.used or encoder.used[0].kind == "category"


@pytest.mark.parametrize("labels", [["1st", "2nd", "3rd", "4th"], ["2", "3", "4", "5more"], ["May", "June"]])
def test_labels_that_resemble_numbers_or_dates_pass_in_silence(labels):
    assert fit(one(labels * 20))[0].used[0].labels == sorted(labels)


def test_unusable_columns_are_named_and_not_needed_again():
    columns = {"x": X, "id": [f"u{row}" for row in range(ROWS)], "empty": np.nan, "same": 3, "also": "a"}
    with pytest.warns(UserWarning) as caught:
        encoder, expected = fit(pd.DataFrame(columns | {"lists": [[1]] * ROWS, "complex": X * 1j}))
    named = [line.split("'")[1] for line in str(caught[0].message).splitlines()]
    assert named == ["id", "empty", "lists", "complex"]
    assert_close(inputs(encoder, pd.DataFrame({"x": X})), expected)


def test_many_labels_get_their_mean_target_but_never_a_rows_own():
    rng = np.random.default_rng(0)
    codes, effect = rng.integers(500, size=5000), rng.normal(size=500)
    frame, noise = one([f"shop{code}" for code in codes]), rng.normal(size=5000)
    assert abs(np.corrcoef(fit(frame, noise)[1][:, -1], noise)[0, 1]) < 0.06
    encoder, encoded = fit(frame, effect[codes])
    assert np.corrcoef(encoded[:, -1], effect[codes])[0, 1] > 0.9
    assert encoded.shape[1] == 65
    assert not inputs(encoder, one(["a new shop"])).any()


def test_a_file_that_read_csv_types_otherwise_gives_the_same_inputs():
    header = "code,flag,note,size,day\n"
    lines = ["007,true,,1,\n", "12,false,,2,\n", "A1,maybe,late,,2024-01-05\n", "B2,,early,2.5,2024-02-01\n"]
    encoder, expected = fit(pd.read_csv(io.StringIO(header + "".join(lines))))
    for read in (pd.read_csv, pl.read_csv):
        assert_close(inputs(encoder, read(io.StringIO(header + "".join(lines[:2])))), expected[:2])


def test_a_categorical_dtype_makes_labels_of_numbers():
    encoder, expected = fit(one(pd.Categorical(WHOLE % 3)))
    assert encoder.used[0].labels == ["0", "1", "2"]
    assert_close(inputs(encoder, one(WHOLE % 3 * 1.0)), expected)


@pytest.mark.parametrize(
    ("fitted", "given", "message"),
    [
        (X, ["1", "1,5"], r"'c' was fitted as numbers, but holds \['1,5'\]"),
        (X, DAYS, "'c' was fitted as numbers"),
        (DAYS, ["01/02/2024"], r"'c' was fitted as dates, but holds \['01/02/2024'\]"),
        (DAYS, [20240102], "'c' was fitted as dates"),
        (X, [[1], [2]], "'c' has cells that are not one value"),
    ],
)
def test_another_kind_of_value_at_prediction_is_refused(fitted, given, message):
    encoder, _ = fit(one(fitted))
    with pytest.raises(ValueError, match=message):
        inputs(encoder, one(given))


def test_columns_are_matched_by_name_whatever_its_type():
    frame = pd.DataFrame({0: X, "a.b": WHOLE, ("t", 1): LABELS})
    encoder, expected = fit(frame)
    assert_close(inputs(encoder, frame.iloc[:, ::-1].assign(extra="x")), expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['a.b'\]"):
        inputs(encoder, frame.rename(columns={"a.b": "b"}))
    with pytest.warns(UserWarning, match="matched by position"):
        assert_close(inputs(encoder, frame.to_numpy()), expected)


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "several columns named 'a'"),
        (one([]), r"shape \(0, 1\)"),
        (one([f"u{row}" for row in range(ROWS)]), "(?s)no column to learn from.*'c' is left out"),
    ],
)
def test_a_table_with_nothing_to_read_is_refused(frame, message):
    with pytest.raises(ValueError, match=message):
        fit(frame)
