"""Encoders that releases wrote, with the inputs that those releases gave. Never write them again.

version1.safetensors was fitted on `awkward()` and run on `later_tables()`. version2.pickle is the same for
`awkward_2()` and `later_tables_2()`.
"""

import datetime as dt
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.encoding import Encoder
from gpunn.storage import files
from tests.columns.helpers import inputs, run_onnx
from tests.support import assert_close

pl = pytest.importorskip("polars")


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
    with pytest.MonkeyPatch.context() as patch:  # the file holds an encoder, and no model to upgrade
        patch.setattr(files, "upgrade_model", lambda encoded, version: encoded)
        return files.read(Path(__file__).with_name("version1.safetensors"))


@pytest.mark.filterwarnings("ignore:X has no feature names")
def test_version_1_reads_its_columns_as_it_did(saved):
    encoder = pickle.loads(pickle.dumps(Encoder.decode(saved["table"])))
    for table, expected in zip(later_tables(), saved["inputs"], strict=True):
        assert np.array_equal(inputs(encoder, table), expected)
    for rows in (2, 20):
        assert np.array_equal(
            inputs(encoder, later_tables()[2][:rows].to_dict("records")), saved["inputs"][2][:rows]
        )


def test_version_1_refuses_what_it_did(saved):
    with pytest.raises(ValueError, match=r"'x' was fitted as numbers, but holds \['\$5'\]"):
        inputs(Encoder.decode(saved["table"]), awkward()[1:3].assign(x="$5"))


def test_version_1_exports_to_onnx(saved, tmp_path):
    frame, encoder = awkward()[:20], Encoder.decode(saved["table"])
    feed = {name: ["" if pd.isna(cell) else str(cell) for cell in frame[name]] for name in frame}
    feed["x"], feed["words"] = frame["x"], pd.to_numeric(frame["words"], "coerce")
    feed["day"], feed["clock"] = [day.timestamp() for day in frame["day"]], 3600 * np.arange(20)
    feed["third"] = [text.removesuffix(".0") for text in feed["third"]]
    feed["town"] = [text.strip() for text in feed["town"]]
    assert np.array_equal(run_onnx(encoder, feed, tmp_path), saved["inputs"][0])


def awkward_2():
    """Columns that version 2 read by other rules than today's."""
    n = np.arange(240)
    times = pd.date_range("2023-01-01", periods=240, freq="31h", tz="America/New_York")
    return pd.DataFrame(
        {
            "zoned": times,
            "offsets": [time.isoformat() for time in times],
            "either_order": [f"{k % 12 + 1:02}/{k % 11 + 1:02}/2024" for k in n],
            "born": [f"25/03/{40 + k % 60}" for k in n],
            "race": [f"{40 + k % 20}:30" if k % 2 else f"1:{k % 30:02}:00" for k in n],
            "rent": [f"1.{k:03}" if k % 2 else str(700 + k) for k in n],
            "size": [f"{k % 30},5" if k % 40 else "ask Mrs Smith" for k in n],
            "count": np.where(n % 9, n % 30 * 100, np.nan),
            "town": ["york" if k == 5 else ["York", "Bath", None][k % 3] for k in n],
            "shop": [f"s{k % 80}" for k in n],
            "note": [f"the {['red', 'green', 'blue'][k % 3]} one is number {k}" for k in n],
            "email": [f"person{k}@clinic.example" for k in n],
        }
    )


def later_tables_2():
    frame = awkward_2()[:20]
    respelled = frame.assign(zoned=frame["zoned"].dt.tz_convert("Asia/Tokyo"), count="1.250", race="1:00")
    return [frame, frame[5:6], respelled[:2]]


@pytest.fixture(scope="module")
def saved_2():
    return pickle.loads(Path(__file__).with_name("version2.pickle").read_bytes())


def test_version_2_reads_and_names_its_columns_as_it_did(saved_2):
    for encoder in (saved_2["encoder"], pickle.loads(pickle.dumps(saved_2["encoder"]))):
        assert encoder.get_feature_names_out().tolist() == saved_2["names"]
        for table, expected in zip(later_tables_2(), saved_2["inputs"], strict=True):
            assert_close(encoder.transform(table), expected, 1e-6)


def test_version_2_refuses_a_changed_column_and_takes_later_dates(saved_2):
    encoder, frame = saved_2["encoder"], awkward_2()
    assert encoder.get_params()["on_drift"] == "error"
    encoder.transform(frame.assign(zoned=frame["zoned"] + pd.Timedelta(days=5000), shop="new"))
    for name, column in {"count": frame["count"] * 100, "size": None, "town": ["a", "b", "c"] * 80}.items():
        with pytest.raises(ValueError, match=f"^Column '{name}'"):
            encoder.transform(frame.assign(**{name: column}))


@pytest.mark.parametrize("cell", [b"@clinic.example", b"Mrs Smith"])
def test_version_2_forgets_the_cells_that_it_had_no_need_of(saved_2, cell):
    assert cell in Path(__file__).with_name("version2.pickle").read_bytes()
    assert cell not in pickle.dumps(saved_2["encoder"]) + saved_2["encoder"].summary().encode()
