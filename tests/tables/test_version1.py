"""version1.safetensors holds an encoder of format version 1, fitted on `awkward()`, and the inputs that the
release which wrote it gave for each of `later_tables()`. Never write it again."""

import datetime as dt
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from gpunn.storage import files
from gpunn.tables.encoding import Encoder
from tests.tables.helpers import inputs
from tests.tables.test_encoder import run_onnx


def awkward():
    n = np.arange(240)
    days = pd.Timestamp("2023-01-01") + pd.to_timedelta(31 * n, "h")
    return pd.DataFrame(
        {
            "x": np.where(n % 9, np.sin(n) * 1000, np.nan),
            "words": [f"{k}.5" if k % 11 else "lost" for k in n],
            "price": [f"${k % 4},000" for k in n],
            "day": days.tz_localize("Asia/Tokyo"),
            "written": (days[:5].strftime("%d/%m/%Y"))[n % 5],
            "month": pd.period_range("2020-01", periods=3, freq="M")[n % 3],
            "town": np.array([" Oslo", "oslo", "Malmö", "NA", None])[n % 5],
            "code": np.array(["007", "12", "true", "A1"])[n % 4],
            "third": pd.Categorical(np.float32(n % 3) / 3),
            "bytes": [b"ab"[k % 2 :] for k in n],
            "shop": [f"s{k % 80}" for k in n],
            "clock": [dt.time(k % 24, 0, 0, 500_000) for k in n],
        }
    )


def later_tables():
    frame = awkward()[:20]
    respelled = frame.assign(
        x=frame["x"].astype(str),
        words="1,5",
        price=1000,
        day=frame["day"].dt.tz_localize(None),
        written="2023-01-01",
        town=["OSLO", "Oslo ", "Malmo\u0308", "null"] * 5,
        code=[7, 12.0, True, "7"] * 5,
        third=np.arange(20) % 3 / 3,
        bytes="ab",
    )
    polars = pl.from_pandas(frame.astype({"month": str, "third": "float32"}))
    return [frame, frame[:1], respelled, respelled[:2], polars, frame.to_numpy()]


@pytest.fixture(scope="module")
def saved():
    return files.read(Path(__file__).with_name("version1.safetensors"))


@pytest.mark.filterwarnings("ignore:Column 'words' was fitted", "ignore:X has no feature names")
def test_it_reads_its_columns_as_it_did(saved):
    encoder = pickle.loads(pickle.dumps(Encoder.decode(saved["table"])))
    for table, expected in zip(later_tables(), saved["inputs"], strict=True):
        assert np.array_equal(inputs(encoder, table), expected)
    for rows in (2, 20):
        assert np.array_equal(
            inputs(encoder, later_tables()[2][:rows].to_dict("records")), saved["inputs"][2][:rows]
        )


def test_it_refuses_what_it_did(saved):
    with pytest.raises(ValueError, match=r"'x' was fitted as numbers, but holds \['\$5'\]"):
        inputs(Encoder.decode(saved["table"]), awkward()[1:3].assign(x="$5"))


def test_it_is_stored_as_it_was(saved):
    assert Encoder.decode(saved["table"]).encode() is saved["table"]


def test_it_exports_to_onnx(saved, tmp_path):
    frame, encoder = awkward()[:20], Encoder.decode(saved["table"])
    feed = {name: ["" if pd.isna(cell) else str(cell) for cell in frame[name]] for name in frame}
    feed["x"], feed["words"] = frame["x"], pd.to_numeric(frame["words"], "coerce")
    feed["day"], feed["clock"] = [day.timestamp() for day in frame["day"]], 3600 * np.arange(20)
    feed["third"] = [text.removesuffix(".0") for text in feed["third"]]
    feed["town"] = [text.strip() for text in feed["town"]]
    assert np.array_equal(run_onnx(encoder, feed, tmp_path), saved["inputs"][0])
