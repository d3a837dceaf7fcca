"""The ONNX graph gives the inputs that the encoder gives."""

import unicodedata

import numpy as np
import pandas as pd
import pytest

from tests.columns.helpers import ROWS, X, fit, inputs, one, run_onnx, seconds, shops
from tests.support import assert_close

NOTES = [f"the {['red', 'green', 'blue'][n % 3]} one is number {n}" for n in range(ROWS)]


@pytest.mark.parametrize("names", [list(shops()[0]), ["sold"], ["town"], ["new"]])
def test_every_block_of_inputs(names, tmp_path):
    frame, y = shops()
    encoder, given = fit(frame[names], y)[0], shops(300, 1)[0]
    given.loc[:3, "size"] = np.inf, -np.inf, 1e300, 0
    given.loc[:3, "sold"] = pd.to_datetime([None, "1968-02-29", "1972-02-29", "2024-03-01"])
    given.loc[:3, "route"] = np.nan, 0.15, -0.0, 99
    given.loc[:1, "shop"] = "new", None
    feed = given.fillna({"town": "", "shop": ""})
    feed["sold"] = (given["sold"] - pd.Timestamp(0)).dt.total_seconds()
    assert_close(run_onnx(encoder, feed, tmp_path), inputs(encoder, given), 1e-7)


def respellings(text):
    mixed = "".join(letter.upper() if i % 2 else letter.lower() for i, letter in enumerate(text))
    forms = [text, text.upper(), text.lower(), mixed, unicodedata.normalize("NFD", text), text + "x"]
    return [*forms, f"  {text}", f"{mixed}\t\r\n", f"\xa0{text} ", text.replace(" ", "  ")]


@pytest.mark.parametrize(
    ("categories", "others"),
    [
        (["Oslo", "São Paulo", "Malmö", "Москва", "Straße", "Οδός", "東京", "İzmir", None], []),
        (["a", "A", "a ", "b", "NA", "None"], []),
        (["a.c", "(x|y)", "C++", "1-2", r"\d", "[", "$^", "a\nb", "x*", "nul\0l"], ["abc", "x", "7", "xx"]),
        (["10", "007", "-3", "0", "1"], ["10.0", "+10.00", "010", "7", "-3.0", "3", "-0", "TRUE", "false"]),
        ([True, False, None], ["1", "0", "1.0"]),
        ([0.5, 1 / 3, 1.25], ["0.50", "0,5", "0.33333334", "1.250", "1,250"]),
        (["1.1", "1.10", "2.0.1"], ["1.100"]),
        (["2024-01-31", "5 Feb 2022"], ["2024-01-31 00:00:00", "2024-01-31T00:00:00", "2022-02-05"]),
    ],
)
def test_categories_are_read_as_predict_reads_them(categories, others, tmp_path):
    encoder, _ = fit(one(pd.Categorical(categories * 2)))
    texts = [*(str(category) for category in categories), *others, "", " ", "NA", "n/a", "null", "?", "new"]
    cells = [form for text in texts for form in respellings(text)]
    exported, expected = run_onnx(encoder, {"c": cells}, tmp_path), inputs(encoder, {"c": cells})
    assert [cell for cell, a, b in zip(cells, exported, expected) if not np.array_equal(a, b)] == []


def test_thousands_of_categories(tmp_path):
    names = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefgö "), (3000, 20))]
    encoder, _ = fit(one(pd.Categorical(names * 2)))
    cells = [f" {name.upper()}" for name in names[::10]]
    exported = run_onnx(encoder, {"c": cells}, tmp_path)
    assert exported.all()
    assert_close(exported, inputs(encoder, {"c": names[::10]}), 0)


@pytest.mark.parametrize("zone", ["America/New_York", "Asia/Kolkata", "UTC", "+02:00", "offsets"])
def test_a_zoned_time_is_given_in_utc_and_read_on_the_local_clock(zone, tmp_path):
    utc = pd.date_range("2023-01-01", periods=24 * 400, freq="h", tz="UTC").insert(0, pd.NaT)
    local = utc.tz_convert("Europe/Oslo" if zone == "offsets" else zone)
    frame = one([time.isoformat() for time in local] if zone == "offsets" else local)
    encoder, _ = fit(frame)
    feed = {"c": np.where(utc.isna(), np.nan, seconds(utc))}
    feed["c.utc_offset"] = (local.tz_localize(None) - utc.tz_localize(None)).total_seconds()
    assert_close(run_onnx(encoder, feed, tmp_path), inputs(encoder, frame), 1e-7)


def test_every_constant_is_used(tmp_path):
    frame, y = shops()
    frame = frame.assign(sold=frame["sold"].dt.tz_localize("Asia/Tokyo"))
    run_onnx(fit(frame, y)[0], {name: ["1"] for name in frame}, tmp_path)
    graph = pytest.importorskip("onnx").load(tmp_path / "encoder.onnx").graph
    assert {one.name for one in graph.initializer} <= {name for node in graph.node for name in node.input}


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"x": X, "note": NOTES}, r"free text in \['note'\]"),
        ({"": X}, "'' is not"),
        ({1: X, "1": X}, "'1' is not"),
    ],
)
def test_a_refusal_names_the_column(frame, message):
    with pytest.raises(ValueError, match=message):
        run_onnx(fit(frame)[0], {}, None)
