"""Every type of column means the same in every container, and in a batch of any size."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from tests.columns.helpers import fit, inputs, one, seconds, values
from tests.support import assert_close, run_python

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

N = np.random.default_rng(0).permutation(60)
TIMES = pd.to_datetime(1_700_000_000 * 10**9 + N * 123_456_789_012_345)
FRAME = pd.DataFrame(
    {
        "decimal": [Decimal(int(n)) / 4 for n in N],
        "unsigned": pd.array([2**63 + 10**15 * int(n) for n in N], "UInt64"),
        "unsigned category": pd.Categorical(np.uint64(2**63) + (N % 3).astype(np.uint64)),
        "date": TIMES.date,
        "timestamp": TIMES,
        "zoned": TIMES.tz_localize("UTC").tz_convert("Europe/Oslo"),
        "time": TIMES.time,
        "boolean": pd.array(N % 2 == 0, "boolean"),
        "duration": pd.to_timedelta(N, "min"),
        "nanoseconds": pd.to_timedelta(N * 37, "ns"),
        "period": TIMES.to_period("M"),
        "digits": pd.Categorical([f"{10115 + n % 4}" for n in N]),
        "bytes": [[b"Oslo", "Malmö".encode(), b"\xff"][n % 3] for n in N],
    }
)
FRAME = FRAME.apply(lambda column: column.where(column.index % 9 != 1))
ARROW = pa.Table.from_pandas(FRAME)
CONTAINERS = {
    "Arrow": lambda rows: ARROW[:rows],
    "batch": lambda rows: ARROW.to_batches()[0][:rows],
    "chunks": lambda rows: pa.Table.from_batches(ARROW[:rows].to_batches(7)),
    "Polars": lambda rows: pl.from_arrow(ARROW[:rows]),
    "pandas on Arrow": lambda rows: ARROW[:rows].to_pandas(types_mapper=pd.ArrowDtype),
    "pandas": lambda rows: FRAME[:rows],
    "Series": lambda rows: dict(FRAME[:rows].items()),
    "dicts": lambda rows: FRAME[:rows].to_dict("records"),
}


@pytest.fixture(scope="module")
def fitted():
    return fit(FRAME)


@pytest.mark.parametrize("rows", [1, 3, 60])
@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_prediction_gives_the_same_bits(fitted, container, rows):
    encoder, expected = fitted
    assert_close(inputs(encoder, container(rows)), expected[:rows], 0)


@pytest.mark.parametrize("name", ["Arrow", "batch", "chunks", "Polars", "pandas on Arrow", "Series"])
def test_fit_gives_the_same_bits(name):
    # Polars has no categories but text.
    columns = [column for column in FRAME if (name, column) != ("Polars", "unsigned category")]
    table = CONTAINERS[name](60)
    encoder, encoded = fit(table[columns] if name == "Polars" else table)
    of_pandas, expected = fit(FRAME[columns])
    assert encoder.summary() == of_pandas.summary()
    assert_close(encoded, expected, 0)


def test_each_type_is_read_as_what_it_is(fitted):
    kinds = [line[19:].partition(":")[0] for line in fitted[0].summary().splitlines()]
    numbers, dates, categories = "numbers", "dates", "categories"
    assert kinds == [numbers, numbers, categories, *[dates] * 3, *[numbers] * 4, dates, *[categories] * 2]
    assert_close(values(one(FRAME["nanoseconds"].dropna())) * 1e9, np.delete(N, slice(1, None, 9)) * 37)


def test_parquet_gives_the_same_without_pandas_or_polars(tmp_path):
    frame = FRAME.drop(columns="unsigned category")  # Parquet keeps only categories of text
    frame.to_parquet(tmp_path / "table.parquet")
    code = """
        import sys
        class Absent:
            def find_spec(name, path=None, target=None):
                if name in ("pandas", "polars"):
                    raise ModuleNotFoundError(name)
        sys.meta_path.insert(0, Absent)
        import gpunn, numpy as np, pyarrow.parquet as pq
        table = pq.ParquetFile("table.parquet").read()
        encoder = gpunn.TableEncoder().fit(table)
        np.save("inputs", np.vstack([encoder.transform(batch) for batch in table.to_batches(57)]))
    """
    run_python(code, cwd=tmp_path)
    assert_close(np.load(tmp_path / "inputs.npy"), fit(frame, bins=0)[1], 0)


@pytest.mark.parametrize(
    "frequency", ["Y", "Y-JUN", "Q", "Q-JAN", "2M", "W", "W-MON", "W-SAT", "D", "h", "min"]
)
def test_arrows_periods_start_when_pandas_says(frequency):
    periods = pd.period_range("1969-03-05", periods=5, freq=frequency)
    assert_close(values(pa.Table.from_pandas(one(periods))), seconds(periods.start_time), 0)


def test_arrows_rarer_types():
    days, noon = [dt.date(2024, 1, day) for day in (1, 2)], [dt.time(12), dt.time(13)]
    columns = {"a": pa.array(days, pa.date64()), "b": pa.array(noon, pa.time32("s"))}
    columns |= {"c": pa.array(["1.5", "2"], pa.string_view()), "d": pa.array(np.float16([1, 2]))}
    encoder, expected = fit({"a": days, "b": noon, "c": [1.5, 2], "d": [1, 2]})
    assert_close(fit(pa.table(columns))[1], expected, 0)
    assert_close(inputs(encoder, pa.table(columns)), expected, 0)
