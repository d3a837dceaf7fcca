import csv
import gzip
import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gpunn
from gpunn.command import main, reading
from gpunn.command.target import read_target
from tests.command.houses import houses
from tests.support import assert_close

pytest.importorskip("duckdb")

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
    lines = [f"Houses{empty}", empty, *lines[:50], empty, *lines[50:], empty]
    Path(path).write_text("\n".join(lines), "utf-8-sig", newline="\r\n")


@pytest.mark.parametrize("name", ["sheet.csv", "houses.tsv.gz", "houses.parquet"])
def test_each_form_gives_the_clean_files_model_and_predictions(name, command, saved):
    if name == "sheet.csv":
        save_as_a_spreadsheet(name)
    elif name == "houses.parquet":
        pytest.importorskip("pyarrow")
        HOUSES.assign(listed=pd.to_datetime(HOUSES["listed"])).to_parquet(name)
    else:
        HOUSES.assign(town=HOUSES["town"] + ["", " "] * 100).to_csv(name, sep="\t", index=False)
    assert command("fit", name, "--target", "price", "--drop", "band", "id", "-o", "model", *FAST)[0] == 0
    expected = gpunn.load(saved / "price").predict(HOUSES)
    for model in ("model", saved / "price"):
        assert_close(table_in(command("predict", model, name)[1])["prediction"], expected, 1e-9)


def test_predict_keeps_the_order_across_chunks(command, saved, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_CELLS", 1)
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
    pytest.importorskip("pyarrow")
    for name in ("out.tsv.gz", "out.parquet"):
        command(
            "predict", saved / "band", saved / "houses.csv", "--keep", "town", "--probabilities", "-o", name
        )
    assert gzip.decompress(Path("out.tsv.gz").read_bytes()).startswith(b"town\tprediction\t")
    out, model = pd.read_parquet("out.parquet"), gpunn.load(saved / "band")
    assert out["town"].tolist() == HOUSES["town"].tolist()
    assert out["prediction"].tolist() == model.predict(HOUSES).tolist()
    assert_close(out.iloc[:, 2:].to_numpy(), model.predict_proba(HOUSES), 1e-9)


@pytest.mark.parametrize(
    ("cells", "task", "values"),
    [
        (["yes", "no ", "None", "NA", ""] * 3, "classification", ["yes", "no", "None"] * 3),
        (["1", "2.0", "3"] * 5, "classification", [1, 2, 3] * 5),
        (["0.5", "1.5"] * 2, "classification", ["0.5", "1.5"] * 2),
        (["01", "02", "10"] * 5, "classification", ["01", "02", "10"] * 5),
        (["1", "2", "3", "?"], "regression", [1, 2, 3]),
        (["$1,200.50", "$3", "$40"] * 9, "regression", [1200.5, 3, 40] * 9),
        ([0.5, 1.5, None, 2.5] * 9, "regression", [0.5, 1.5, 2.5] * 9),
    ],
)
def test_classes_are_told_from_quantities(cells, task, values, capsys):
    target = read_target("y", np.array(cells, object), None, [], None)
    assert (target.task, target.values.tolist()) == (task, values)
    if blank := len(cells) - len(values):
        assert f"left out {blank} row" in capsys.readouterr().err


def test_a_target_with_two_readings_follows_the_table_or_the_flag():
    cells = np.array(["1.250", "2.500", "3.750"], object)
    for others, flag, first in (
        ([], None, 1.25),
        ([np.array(["1,5"] * 3, object)], None, 1250),
        ([], ",", 1250),
    ):
        assert read_target("y", cells, "regression", others, flag).values[0] == first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit houses.csv -o out", "required: --target"),
        ("fit nowhere.csv --target price -o out", "nowhere.csv: No such file"),
        ("fit . --target price -o out", "Is a directory"),
        ("fit houses.csv --target prise -o out", "Is it 'price'"),
        ("fit houses.csv --target price --drop x -o out", "--drop names 'x'"),
        ("fit houses.csv --target price --drop id,town,area,listed,band -o out", "no column to learn from"),
        ("fit houses.csv --target town --task regression -o out", "'town' should hold numbers"),
        ("fit houses.csv --target listed -o out", "neither numbers nor a few classes.*--task"),
        ("fit houses.csv --target price --max-time 0 -o out", "--max-time=0"),
        ("fit houses.csv --target price --seed -1 -o out", "--seed -1"),
        ("fit houses.csv --target price --device gpu -o out", "device='gpu'"),
        ("fit houses.csv --target price -o ./houses.csv", "would overwrite the input"),
        ("fit houses.csv --target price -o nowhere/out", "cannot be written"),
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
def test_a_mistake_gets_one_line_and_changes_no_file(arguments, message, command, saved, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_CELLS", 1)  # so that part of the output has been written
    for path in saved.iterdir():
        Path(path.name).write_bytes(path.read_bytes())
    gpunn.Network([2, 2]).save("network")
    HOUSES.drop(columns="area").to_csv("narrow.csv", index=False)
    Path("broken.csv").write_text(HOUSES.to_csv(index=False) + "1,2\n", "utf-8")
    Path("out").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, messages = command(*arguments.split())
    assert status in (1, 2)
    assert re.fullmatch(f"gpunn: error: .*{message}.*\n", messages)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
