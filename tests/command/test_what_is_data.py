"""What `gpunn fit` hands to the model: which rows and columns, and the target."""

import datetime as dt
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

pa = pytest.importorskip("pyarrow")

from gpunn.command import _parser  # noqa: E402
from gpunn.command.examples import read_examples  # noqa: E402
from gpunn.command.target import read_target  # noqa: E402
from tests.command.houses import houses  # noqa: E402

HOUSES = houses(60)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def examples(*flags, target="price"):
    options = _parser().parse_args(["fit", "table", "--target", target, "-o", "model", *flags])
    with read_examples(options) as (X, y, *_):
        return X, y.values.to_pylist()


SHUFFLED = HOUSES.sample(frac=0.8, random_state=0)
INDEXED = {
    "csv": lambda: SHUFFLED.to_csv("table"),
    "two levels": lambda: SHUFFLED.set_index([np.arange(48)] * 2).to_csv("table"),
    "saved twice": lambda: SHUFFLED.reset_index(names="Unnamed: 0").to_csv("table"),
    "reset": lambda: SHUFFLED.reset_index().to_csv("table", index=False),
    "parquet": lambda: SHUFFLED.to_parquet("table"),
    "named, in parquet": lambda: SHUFFLED.rename_axis("row").to_parquet("table"),
    "workbook": lambda: SHUFFLED.to_excel("a.xlsx") or Path("a.xlsx").rename("table"),
}


@pytest.mark.parametrize("form", INDEXED)
def test_a_saved_index_is_no_input(form, capsys):
    INDEXED[form]()
    assert examples()[0].column_names == ["id", "town", "area", "listed"]
    assert "left out the saved index" in capsys.readouterr().err


def test_a_measurement_named_index_is_an_input():
    HOUSES.rename(columns={"area": "index"}).to_csv("table", index=False)
    assert "index" in examples()[0].column_names


def sums(rows, label):
    return pd.DataFrame({"town": [label], "area": rows["area"].sum().round(), "price": rows["price"].sum()})


TOWNS = [part for town, rows in HOUSES.groupby("town") for part in (rows, sums(rows, f"{town} Total"))]
TOTALLED = {
    "last": [HOUSES, sums(HOUSES, "TOTAL:")],
    "first": [sums(HOUSES, "Grand total"), HOUSES],
    "with no label": [HOUSES, sums(HOUSES, None)],
    "in another language": [HOUSES, sums(HOUSES, "Yhteensä")],
    "of rows that were filtered": [HOUSES, sums(houses(99), "Total")],
    "and an average": [HOUSES, sums(HOUSES, "Sum"), pd.DataFrame({"id": ["Average"], "price": 2e5})],
    "above empty rows": [HOUSES, sums(HOUSES, None), pd.DataFrame({"id": [None] * 3})],
    "subtotals": [*TOWNS, sums(HOUSES, "Grand Total")],
}


@pytest.mark.parametrize("form", TOTALLED)
@pytest.mark.parametrize("save", ["csv", "semicolons", "parquet"])
def test_totals_are_not_learned_from(form, save, capsys):
    table = pd.concat(TOTALLED[form], ignore_index=True)
    options = {"sep": ";", "decimal": ","} if save == "semicolons" else {}
    table.to_parquet("table") if save == "parquet" else table.to_csv("table", index=False, **options)
    assert sorted(examples()[1]) == sorted(HOUSES["price"])
    assert "of totals: row" in capsys.readouterr().err


@pytest.mark.parametrize("seed", range(20))
def test_ordinary_rows_are_not_taken_for_totals(seed):
    generator = np.random.default_rng(seed)
    table = pd.DataFrame({"brand": [*generator.choice(["Total", "Shell", "BP"], 39), "Total"]})
    table["pumps"], table["side"] = generator.integers(1, 4, 40), generator.choice([-1, 1], 40)
    table["price"] = np.sort(generator.lognormal(0, 2, 40))
    table.to_csv("table", index=False)
    assert len(examples()[1]) == 40


def test_categorical_columns_can_be_named():
    HOUSES.assign(region=["NA", "Asia", ""] * 20).to_csv("table", index=False)
    flags = ["--target", "region", "-o", "model", "--categorical", "AREA", "region"]
    with read_examples(_parser().parse_args(["fit", "table", *flags])) as read:
        assert read.categorical == ["area"]
        assert read.target.values.to_pylist() == ["NA", "Asia"] * 20


@pytest.mark.parametrize(
    ("cells", "task", "values"),
    [
        (["yes", "no ", "None", "NA", None] * 3, "classification", ["yes", "no", "None"] * 3),
        (["YES", "NO", "NA"] * 3, "classification", ["YES", "NO"] * 3),
        (["EU", "NA", "APAC", None] * 3, "classification", ["EU", "NA", "APAC"] * 3),
        (["1", "2.0", "3", "NA"] * 5, "classification", [1, 2, 3] * 5),
        (["-1", "+1"] * 2, "classification", [-1, 1] * 2),
        (["0.5", "1.5"] * 2, "classification", ["0.5", "1.5"] * 2),
        (["01", "02", "10"] * 5, "classification", ["01", "02", "10"] * 5),
        (["1", "2", "3", "?"], "regression", [1.0, 2.0, 3.0]),
        (["$1,200.50", "$3", "$40"] * 9, "regression", [1200.5, 3.0, 40.0] * 9),
    ],
)
def test_a_text_files_classes_are_told_from_quantities(cells, task, values, capsys):
    target = read_target("y", pa.chunked_array([cells]), None, is_text=True)
    assert repr((target.task, target.values.to_pylist())) == repr((task, values))
    if missing := len(cells) - len(values):
        assert f"left out {missing} row" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (["NA", "Asia", "null"], "classification"),
        ([True, False], "classification"),
        ([b"a", b"\xff", b"c"], "classification"),
        ([dt.date(2024, 1, day) for day in (1, 2, 3)], "classification"),
        ([0.5, 1.5, 2.5], "regression"),
        ([Decimal("0.10"), Decimal("0.25"), Decimal("7.00")], "regression"),
    ],
)
def test_a_typed_target_reaches_the_model_as_it_is(cells, task):
    target = read_target("y", pa.chunked_array([[*cells * 5, None]]), None, is_text=False)
    assert repr((target.task, target.values.to_pylist())) == repr((task, cells * 5))


def test_durations_are_predicted_in_seconds():
    waits = pa.chunked_array([[dt.timedelta(minutes=1), None, dt.timedelta(hours=1), dt.timedelta(0)]])
    target = read_target("y", waits, None, is_text=False)
    assert (target.task, target.values.to_pylist()) == ("regression", [60, 3600, 0])


@pytest.mark.parametrize("flag", ["--target", "--groups", "--categorical"])
def test_a_column_of_lists_is_refused_by_its_flag(flag):
    HOUSES.assign(tags=[["a"]] * 60).to_parquet("table")
    with pytest.raises(ValueError, match=f"{flag} 'tags' has several values"):
        examples(flag, "tags")


def test_a_target_with_two_readings_follows_the_file_or_the_flag():
    Path("table").write_text("a;price\n1;1.250\n2;950\n3;3.750\n")
    with pytest.raises(ValueError, match="two readings"):
        examples()
    assert examples("--decimal", ",")[1] == [1250, 950, 3750]
    assert examples("--decimal", ".")[1] == [1.25, 950, 3.75]
    Path("table").write_text("a;price\n1,5;1.250\n2;950\n3;3.750\n")
    assert examples()[1] == [1250, 950, 3750]
