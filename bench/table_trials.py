"""The comparison's rows on table models: one request's time, a fit's memory, and how both grow."""

import os
import re
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.table_speed import made_up
from bench.trials import Job, Sample, Trial, timed

_LONG_CELLS = {"digits": "1", "slashes": "1/", "commas": "1,", "words": "ab "}


def _regressor(job: Job, **options: Any) -> Any:
    import gpunn

    options |= {"effort": "fast", "n_estimators": 1} if job.rehearse else {}
    return gpunn.TabularRegressor(random_state=0, device="cpu", **options)


def one_row(job: Job) -> Trial:
    """Microseconds to predict one row of 20 columns, from a dict or from a DataFrame."""
    rng, rows, calls = np.random.default_rng(0), 2000, 2 if job.rehearse else 300
    frame = pd.DataFrame({f"number {i}": rng.normal(size=rows) for i in range(14)})
    for i in range(5):
        frame[f"category {i}"] = rng.choice(list("abcdefgh"), rows)
    frame["day"] = rng.permutation(pd.date_range("2020-01-01", periods=rows).astype(str))
    y = frame["number 0"] * frame["number 1"] + 3 * (frame["category 0"] == "a") + rng.normal(size=rows) / 3
    model = _regressor(job).fit(frame, y)
    row, error = frame[:1] if job.workload == "frame" else frame.iloc[0].to_dict(), 1 - model.score(frame, y)
    yield None
    while True:
        yield Sample(1e6 * timed(lambda: [model.predict(row) for _ in range(calls)]) / calls, error)


def _megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))
    return int(kilobytes) / 1024


def fit_memory(job: Job) -> Trial:
    """What a fit of millions of rows of 30 columns takes beyond its frame, on Linux."""
    rows = {"million": 1_000_000, "3-million": 3_000_000}[job.workload]
    (frame, y), model = made_up(rows // 300 if job.rehearse else rows), _regressor(job)
    Path("/proc/self/clear_refs").write_text("5", "utf-8")  # starts the peak anew
    before = _megabytes("VmRSS")
    seconds = timed(model.fit, frame, y)
    yield Sample(_megabytes("VmHWM") - before, 1 - model.validation_score_, f"in {seconds:.0f} s")


def _grown(kind: str, size: int) -> pd.DataFrame:
    if piece := _LONG_CELLS.get(kind):
        return pd.DataFrame({"c": ["a", "b", "c"] * 30 + [piece * (2000 * size // len(piece)) + "x"]})
    codes = pd.DataFrame(np.random.default_rng(0).integers(0, 60, (1000, size)))
    return (
        codes.astype(str).radd("v")
        if kind == "categories"
        else codes.astype("M8[s]")
        if kind == "dates"
        else codes / 7
    )


def _cpu_seconds(work: Callable[[], object]) -> float:
    started = time.process_time()
    work()
    return time.process_time() - started


def growth(job: Job) -> Trial:
    """The time to read a table with ten times the columns, or a cell ten times as long. 100 is quadratic."""
    import gpunn

    warnings.simplefilter("ignore")
    works = [partial(gpunn.TableEncoder().fit_transform, _grown(job.workload, size)) for size in (20, 200)]
    yield None
    while True:
        small, large = (min(_cpu_seconds(work) for _ in range(3)) for work in works)
        yield Sample(large / small, None)


# Each step has a process of its own, since a child's peak starts from its parent's.
_WRITE = """
import sys, numpy as np, pandas as pd
rows, path, generator = int(sys.argv[1]), sys.argv[2], np.random.default_rng(0)
table = pd.DataFrame(generator.random((rows, 3)), columns=["a", "b", "c"])
table["id"] = "r" + table.index.astype(str)
table["town"] = generator.choice([f"town {number}" for number in range(30)], rows)
table["day"] = np.datetime64("2020-01-01") + generator.integers(0, 999, rows)
table["y"] = table["a"] + table["b"] * table["c"]
if path.endswith(".parquet"):
    table.to_parquet(path)
elif path.endswith(".jsonl"):
    table.to_json(path, orient="records", lines=True, date_format="iso")
else:
    table.to_csv(path, index=False)
"""


def _peak(job: Job, *arguments: str) -> float:
    """Python's peak memory in MB with these arguments, on Linux."""
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL, cwd=job.checkout)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise RuntimeError(f"{arguments} failed")
    return usage.ru_maxrss / 1024


def streaming(job: Job) -> Trial:
    """The peak memory of `gpunn predict`, beside that for a third of the rows."""
    rows, peaks, run = 500 if job.rehearse else 250_000, [], partial(_peak, job)
    with tempfile.TemporaryDirectory() as folder:
        train, model, new, out = (f"{folder}/{name}" for name in ("t.csv", "model", "new", "out"))
        run("-c", _WRITE, "2000", train)
        run("-m", "gpunn", "fit", train, "--target", "y", "--drop", "id", "--effort", "fast", "-o", model)
        new, out = f"{new}.{job.workload}", f"{out}.{job.workload}"
        for count in (rows, 3 * rows):
            run("-c", _WRITE, str(count), new)
            peaks.append(run("-m", "gpunn", "predict", model, new, "--keep", "id", "-o", out))
    yield Sample(peaks[1], None, f"for {3 * rows:,} rows; {peaks[0]:.0f} MB for {rows:,}")
