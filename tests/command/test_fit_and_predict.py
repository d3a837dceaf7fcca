import csv
import gzip
import io
import json
import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.command import main
from tests.command.houses import houses
from tests.support import assert_close

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

HOUSES = houses(200).assign(band=lambda table: np.where(table["area"] > 100, "=big", "-small"))
FAST = ("--effort", "fast", "--device", "cpu")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with the table, a model of its price, and one of its band."""
    folder = tmp_path_factory.mktemp("saved")
    HOUSES.to_csv(folder / "houses.csv", index=False)
    for target, other in (("price", "band"), ("band", "price")):
        options = ["--target", target, "--drop", other, "id", "-o", str(folder / target), *FAST]
        main(["fit", str(folder / "houses.csv"), *options])
    return folder


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("gpunn.command.arrow_formats._CHUNK_CELLS", 1)


def table_in(text):
    return pd.read_csv(io.StringIO(text))


def test_fit_reports_what_it_did(command, saved):
    status, report, _ = command(
        "fit", saved / "houses.csv", "--target", "Price", "--drop", "band,id", "-o", "model", *FAST
    )
    model = gpunn.load("model")
    assert status == 0
    assert "regression of 'price'" in report
    assert model.summary() in report
    assert re.search(r"matter most:\n +[\d.]+%  area\n", report)
    assert model.feature_names_in_.tolist() == ["town", "area", "listed"]
    assert model.score(HOUSES, HOUSES["price"]) > 0.9


def test_the_flags_reach_the_model(command, saved, monkeypatch):
    seen, fit = {}, gpunn.TabularClassifier.fit
    monkeypatch.setattr(
        gpunn.TabularClassifier,
        "fit",
        lambda self, X, y, **more: seen.update(more) or fit(self, X, y, **more),
    )
    flags = ("--groups", "listed", "--seed", 7, "--max-time", 30, *FAST)
    assert command("fit", saved / "houses.csv", "--target", "town", "-o", "model", *flags)[0] == 0
    model = gpunn.load("model")
    assert (model.effort, model.random_state, model.max_time, model.device) == ("fast", 7, 30, "cpu")
    assert seen["groups"] == HOUSES["listed"].tolist()
    assert "listed" not in model.feature_names_in_


def save_as_a_spreadsheet(path):
    lines = HOUSES.to_csv(index=False, sep=";", decimal=",").splitlines()
    empty = ";" * (HOUSES.shape[1] - 1)
    lines = [f"Houses{empty}", empty, *lines[:50], "", *lines[50:], ""]
    Path(path).write_text("\n".join(lines), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("name", ["sheet.csv", "houses.tsv.gz", "houses.parquet", "a.jsonl", "a.xlsx"])
def test_each_form_gives_the_clean_files_model_and_predictions(name, command, saved):
    if name == "sheet.csv":
        save_as_a_spreadsheet(name)
    elif name == "houses.parquet":
        HOUSES.assign(listed=pd.to_datetime(HOUSES["listed"])).to_parquet(name)
    elif name == "a.jsonl":
        HOUSES.to_json(name, orient="records", lines=True)
    elif name == "a.xlsx":
        HOUSES.assign(listed=pd.to_datetime(HOUSES["listed"])).to_excel(name, startrow=2, startcol=1)
    else:
        HOUSES.assign(town=HOUSES["town"] + ["", " "] * 100).to_csv(name, sep="\t", index=False)
    assert command("fit", name, "--target", "price", "--drop", "band", "id", "-o", "model", *FAST)[0] == 0
    expected = gpunn.load(saved / "price").predict(HOUSES)
    for model in ("model", saved / "price"):
        assert_close(table_in(command("predict", model, name)[1])["prediction"], expected, 1e-9)


def test_predict_keeps_the_order_across_chunks(command, saved, small_chunks, monkeypatch):
    rows, predict = [], gpunn.TabularRegressor.predict
    monkeypatch.setattr(
        gpunn.TabularRegressor, "predict", lambda self, X: rows.append(len(X["area"])) or predict(self, X)
    )
    HOUSES.iloc[::-1, ::-1].rename(columns=str.upper).to_csv("new.csv", index=False)
    assert (
        command("predict", saved / "price", "new.csv", "--keep", "id", "--interval", 0.8, "-o", "out.csv")[0]
        == 0
    )
    assert max(rows) < len(HOUSES)
    out, model = pd.read_csv("out.csv"), gpunn.load(saved / "price")
    assert list(out) == ["ID", "prediction", "lower", "upper"]
    assert out["ID"].tolist() == HOUSES["id"].tolist()[::-1]
    assert_close(out["prediction"], model.predict(HOUSES)[::-1], 1e-9)
    assert_close(out[["lower", "upper"]].to_numpy(), model.predict_interval(HOUSES, 0.8)[::-1], 1e-9)


def test_text_stays_text_in_a_spreadsheet(command, saved):
    notes = ["=1+1", "+49 30", "@me", "-x", " =1", "-2.5", "007", 'a,"b"\nc']
    HOUSES[:8].assign(**{"=note": notes}).to_csv("new.csv", index=False)
    _, out, _ = command("predict", saved / "band", "new.csv", "--keep", "=note", "--probabilities")
    header, *rows = csv.reader(io.StringIO(out))
    model = gpunn.load(saved / "band")
    assert header == ["'=note", "prediction", "probability_-small", "probability_=big"]
    assert [row[0] for row in rows] == [*(f"'{note}" for note in notes[:5]), *notes[5:]]
    assert [row[1] for row in rows] == [f"'{label}" for label in model.predict(HOUSES[:8])]
    assert_close(np.array([row[2:] for row in rows], float), model.predict_proba(HOUSES[:8]), 1e-9)


def test_the_outputs_form_follows_its_name(command, saved):
    for name in ("out.tsv.gz", "out.parquet"):
        command(
            "predict", saved / "band", saved / "houses.csv", "--keep", "town", "--probabilities", "-o", name
        )
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).startswith(b"town\tprediction\t")
    out, model = pd.read_parquet("out.parquet"), gpunn.load(saved / "band")
    assert out["town"].tolist() == HOUSES["town"].tolist()
    assert out["prediction"].tolist() == model.predict(HOUSES).tolist()
    assert_close(out.iloc[:, 2:].to_numpy(), model.predict_proba(HOUSES), 1e-9)


def predictions(command, *arguments):
    status, out, messages = command("predict", *arguments)
    assert status == 0, messages
    return table_in(out)["prediction"].to_numpy()


def test_empty_rows_and_totals_keep_their_places(command, saved):
    rows = HOUSES[:5].reindex([0, 1, 9, 2, 3, 4, *[9] * 50])
    totals = pd.DataFrame({"listed": ["Total"], "area": rows["area"].sum()})
    pd.concat([rows, totals]).to_csv("new.csv", index=False)
    found, model = predictions(command, saved / "price", "new.csv"), gpunn.load(saved / "price")
    assert_close(found[:-1], model.predict(rows[:6])[[*range(6), *[2] * 50]], 1e-9)
    assert np.isnan(found[-1])


@pytest.mark.parametrize("options", [{"header": False, "index": False}, {"index": False}, {}])
def test_a_model_of_an_array_reads_a_file_with_or_without_a_header(options, command):
    X = np.random.default_rng(0).normal(size=(60, 3)).round(4)
    model = gpunn.TabularRegressor(1, effort="fast", random_state=0).fit(X, X[:, 0])
    model.save("model")
    pd.DataFrame(X[:5]).to_csv("new.csv", **options)
    assert_close(predictions(command, "model", "new.csv"), model.predict(X[:5]), 1e-9)


def test_numbers_and_dates_are_read_as_the_whole_file_shows(command, small_chunks):
    table = HOUSES.assign(area=(HOUSES["area"] * 20).astype(int), rooms=[1] * 199 + [1.5])
    table.drop(columns=["id", "band"]).to_csv("train.csv", index=False)
    command("fit", "train.csv", "--target", "price", "-o", "model", *FAST)
    table["rooms"] = [1] * 130 + [1.5] * 70
    expected = gpunn.load("model").set_params(on_drift="warn").predict(table)
    table["area"] = [f"{area:,}".replace(",", ".") for area in table["area"]]
    table["listed"] = pd.to_datetime(table["listed"]).dt.strftime("%m/%d/%Y")
    table.to_csv("new.csv", sep=";", decimal=",", index=False)
    assert_close(predictions(command, "model", "new.csv"), expected, 1e-9)


@pytest.mark.parametrize(
    ("column", "cells", "values", "flags"),
    [
        ("rent", ["950", "1.250", "2.100"], [950, 1250, 2100], ["--decimal", ","]),
        (
            "day",
            ["01/02/2024", "03/01/2024", "05/06/2024"],
            ["2024-01-02", "2024-03-01", "2024-05-06"],
            ["--dates", "mdy"],
        ),
    ],
)
def test_a_column_with_two_readings_has_a_flag(column, cells, values, flags, command):
    pd.DataFrame({column: cells * 20, "y": range(60)}).to_csv("a.csv", index=False)
    pd.DataFrame({column: values * 20, "y": range(60)}).to_csv("plain.csv", index=False)
    assert command("fit", "plain.csv", "--target", "y", "-o", "plain", *FAST)[0] == 0
    expected = predictions(command, "plain", "plain.csv")
    for arguments in (["fit", "a.csv", "--target", "y", "-o", "model", *FAST], ["predict", "plain", "a.csv"]):
        status, _, messages = command(*arguments)
        assert status == 1
        assert re.fullmatch(f"gpunn: error: Column '{column}' .* Pass {flags[0]} .*\n", messages)
        assert command(*arguments, *flags)[0] == 0
    assert_close(predictions(command, "plain", "a.csv", *flags), expected, 1e-9)
    assert_close(predictions(command, "model", "a.csv"), expected, 1e-9)


@pytest.mark.parametrize("rows", [50, 1000])  # one chunk, and several
def test_a_column_that_changed_as_a_whole_needs_a_flag(rows, command, saved, small_chunks):
    houses(rows).assign(area=lambda table: 100 * table["area"]).to_csv("new.csv", index=False)
    status, out, messages = command("predict", saved / "price", "new.csv")
    assert (status, out) == (1, "")
    assert re.fullmatch("gpunn: error: .*Column 'area' .* pass --on-drift warn.\n", messages)
    status, out, messages = command("predict", saved / "price", "new.csv", "--on-drift", "warn")
    assert (status, len(table_in(out))) == (0, rows)
    assert "warning: Column 'area'" in messages


def test_one_odd_chunk_is_no_change_in_the_column(command, saved, small_chunks):
    table = houses(1000)
    table.loc[:150, "area"] = None
    table.to_csv("new.csv", index=False)
    expected = gpunn.load(saved / "price").predict(table)
    assert_close(predictions(command, saved / "price", "new.csv"), expected, 1e-9)


TYPED = pd.DataFrame(
    {
        "decimal": [Decimal(1234567890123456789 + i) / 100 for i in range(60)],
        "unsigned": np.arange(60, dtype=np.uint64) * 2**50 + 2**63 + 1,
        "whole": pd.array([None, *range(2**60, 2**60 + 59)], "Int64"),
        "single": np.arange(60, dtype=np.float32) / 10 + np.float32(0.1),
        "date": pd.date_range("2024-01-01", periods=60).date,
        "moment": pd.date_range("2024-01-01 09:00", periods=60, freq="5h", tz="Asia/Tokyo"),
        "truth": [True, False] * 30,
        "wait": pd.to_timedelta(np.arange(1, 61), "min"),
        "month": pd.period_range("2015-01", periods=60, freq="M"),
        "code": pd.Categorical(["10115", "50667", "80331"] * 20),
        "shop": pd.Categorical([7, 11, 9] * 20),
        "bytes": [b"=a", b"\xff"] * 30,
    }
)


def test_typed_columns_mean_what_they_do_in_python(command):
    y = np.arange(60.0)
    TYPED.assign(y=y).to_parquet("table")
    assert command("fit", "table", "--target", "y", "-o", "model", *FAST)[0] == 0
    own = gpunn.TabularRegressor(effort="fast", random_state=0, device="cpu").fit(TYPED, y)
    own.save("own")
    assert gpunn.load("model").summary() == own.summary()
    for model in ("model", "own"):
        assert_close(predictions(command, model, "table"), own.predict(TYPED), 1e-9)


@pytest.mark.parametrize(
    "name", ["decimal", "unsigned", "date", "moment", "truth", "wait", "month", "code", "shop", "bytes"]
)
def test_a_typed_target_is_predicted_in_its_own_values(name, command):
    x, step = np.arange(60) % 2, 30 if name == "decimal" else 1
    y = TYPED[name].iloc[step * x].reset_index(drop=True)
    pd.DataFrame({"x": x, "y": y}).to_parquet("table")
    status, _, messages = command("fit", "table", "--target", "y", "-o", "model", *FAST)
    assert status == 0, messages
    out = pd.read_csv(io.StringIO(command("predict", "model", "table", "--keep", "y")[1]), dtype=str)
    assert out["prediction"].tolist() == out["y"].tolist()


def test_kept_columns_are_untouched(command, saved):
    kept = TYPED.assign(Prediction="two\nlines", tags=[["a", "b"]] * 60)
    pd.concat([HOUSES[:60], kept], axis=1).to_parquet("table")
    for name in ("out.parquet", "out.csv", "out.jsonl"):
        assert command("predict", saved / "price", "table", "--keep", *kept, "-o", name)[0] == 0
    out = pd.read_parquet("out.parquet").drop(columns="prediction")
    pd.testing.assert_frame_equal(out, pd.read_parquet("table")[list(kept)])
    with open("out.csv", newline="") as file:
        assert list(csv.reader(file))[1][:-1] == [
            *("12345678901234567.89", str(2**63 + 1), "", "0.1", "2024-01-01", "2024-01-01 09:00:00+09:00"),
            *("True", "0:01:00", "2015-01", "10115", "7", "'=a", "two\nlines", '["a", "b"]'),
        ]
    assert list(json.loads(Path("out.jsonl").read_text().splitlines()[0], parse_float=Decimal).values())[
        :-1
    ] == [
        *(Decimal("12345678901234567.89"), 2**63 + 1, None, Decimal("0.1"), "2024-01-01"),
        *(
            "2024-01-01T09:00:00+09:00",
            True,
            "0:01:00",
            "2015-01",
            "10115",
            7,
            "=a",
            "two\nlines",
            ["a", "b"],
        ),
    ]


def test_json_lines_go_in_and_out(command, saved):
    records = [row | {"more": {"tags": [1, "a"]}} for row in HOUSES[:3].to_dict("records")]
    Path("new").write_text("".join(json.dumps(row) + "\n" for row in records))
    command("predict", saved / "band", "new", "--keep", "id", "more", "-o", "out.jsonl")
    assert [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()] == [
        {"id": row["id"], "more": row["more"], "prediction": band}
        for row, band in zip(records, gpunn.load(saved / "band").predict(HOUSES[:3]))
    ]


def test_advice_names_flags_and_not_python(command):
    Path("a.csv").write_text("zip,size,y\n" + "".join(f"0{i % 3}1,{i},{i * i}\n" for i in range(40)))
    status, _, messages = command("fit", "a.csv", "--target", "y", "-o", "model", *FAST)
    assert status == 0
    assert re.fullmatch("gpunn: warning: Column 'zip' .* --categorical.\n", messages)
    assert command("fit", "a.csv", "--target", "y", "--categorical", "zip", "-o", "model", *FAST)[2] == ""


def test_negative_classes_are_written_as_numbers(command):
    Path("a.csv").write_text("x,side\n" + "".join(f"{x},{'+1' if x > 0 else '-1'}\n" for x in range(-30, 30)))
    command("fit", "a.csv", "--target", "side", "-o", "model", *FAST)
    assert set(command("predict", "model", "a.csv")[1].split()) == {"prediction", "-1", "1"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit houses.csv -o out", "required: --target"),
        ("fit nowhere.csv --target price -o out", "nowhere.csv: No such file"),
        ("fit . --target price -o ../out", "is a folder, and .* is not Parquet"),
        ("fit houses.csv --target prise -o out", "Is it 'price'"),
        ("fit houses.csv --target price --drop x -o out", "--drop names 'x'"),
        ("fit houses.csv --target price --drop id,town,area,listed,band -o out", "no column to learn from"),
        (
            "fit houses.csv --target town --task regression -o out",
            "'town' should hold numbers.*--task classification",
        ),
        ("fit houses.csv --target listed -o out", "neither numbers nor a few classes.*--task"),
        ("fit houses.csv --target price --max-time 0 -o out", "--max-time=0"),
        ("fit houses.csv --target price --seed -1 -o out", "--seed -1"),
        ("fit houses.csv --target price --device gpu -o out", "device='gpu'"),
        ("fit houses.csv --target price -o ./houses.csv", "would overwrite the input"),
        ("fit houses.csv --target price -o nowhere/out", "cannot be written"),
        ("fit houses.csv --target price -o narrow.csv", "something other than a gpunn model"),
        ("fit houses.csv --target price -o absent/../narrow.csv", "something other than a gpunn model"),
        ("fit price --target price -o out", "price is a model"),
        ("fit . --target price -o out", "is inside the input"),
        ("predict price houses.csv -o houses.csv/", "would overwrite the input"),
        ("predict price houses.csv -o absent/../houses.csv", "would overwrite the input"),
        ("predict price houses.csv -o narrow.csv/", "names a folder"),
        ("predict price houses.csv -o band", "holds a model"),
        ("predict price houses.csv -o out.json", "writes .csv"),
        ("predict price words.csv -o out", "In rows 1,921 to 2,000: Column 'area'.*'large'"),
        ("predict houses.csv houses.csv -o out", "not a gpunn model file"),
        ("predict network houses.csv -o out", "holds a Network"),
        ("predict price houses.csv -o price", "would overwrite the input"),
        ("predict price houses.csv --probabilities -o out", "Use --interval"),
        ("predict band houses.csv --interval -o out", "Use --probabilities"),
        ("predict price houses.csv --interval 90 -o out", "--interval=90"),
        ("predict price houses.csv --keep x -o out", "--keep names 'x'"),
        ("predict price houses.csv -o out.xlsx", "writes .csv"),
        ("predict price narrow.csv -o out", "needs the column 'area'"),
        ("predict price broken.csv -o out", "Row 201 below the header"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_no_file(arguments, message, command, saved, small_chunks):
    for path in saved.iterdir():
        Path(path.name).write_bytes(path.read_bytes())
    gpunn.Network([2, 2]).save("network")
    HOUSES.drop(columns="area").to_csv("narrow.csv", index=False)
    Path("broken.csv").write_text(HOUSES.to_csv(index=False) + "1,2\n", "utf-8")
    houses(2000).assign(area=[100] * 1999 + ["large"]).to_csv("words.csv", index=False)
    Path("out").write_bytes(Path("network").read_bytes() if arguments.startswith("fit") else b"earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, messages = command(*arguments.split())
    assert status in (1, 2)
    assert re.fullmatch(f"gpunn: error: .*{message}.*\n", messages)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_column_can_be_held_to_one_direction(command):
    Path("a.csv").write_text("x,z,y\n" + "".join(f"{x},{x % 7},{abs(x - 20)}\n" for x in range(60)))
    fit = ("fit", "a.csv", "--target", "y", "--task", "regression", "-o", "model", *FAST)
    assert command(*fit, "--increasing", "x")[0] == 0
    predictions = gpunn.load("model").predict({"x": np.arange(60), "z": np.ones(60)})
    assert np.diff(predictions).min() > -1e-9 and np.ptp(predictions) > 10
    assert command(*fit, "--increasing", "X,Z")[0] == 0
    assert gpunn.load("model").monotonic_cst == {"x": 1, "z": 1}
    assert "--decreasing names 'y'" in command(*fit, "--decreasing", "y")[2]
