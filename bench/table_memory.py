"""The memory that a table model's fit takes beyond its frame (Linux): python -m bench.table_memory [ROWS]."""

import re
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import gpunn


def megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))
    return int(kilobytes) / 1024


def main(rows: int) -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"number {i}": rng.normal(size=rows) for i in range(22)})
    for count in (2, 5, 10, 30, 100, 1000, 10_000):
        frame[f"{count} labels"] = pd.Series(rng.integers(count, size=rows)).astype(str).radd("v")
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")
    y = np.sin(2 * frame["number 0"]) * frame["number 1"] + (frame["5 labels"] == "v0")
    y += 0.1 * rng.normal(size=rows)

    Path("/proc/self/clear_refs").write_text("5", "utf-8")  # starts the peak anew
    before, started = megabytes("VmRSS"), time.perf_counter()
    model = gpunn.TabularRegressor(random_state=0, device="cpu").fit(frame, y)
    print(
        f"{rows:,} rows of {frame.shape[1]} columns: {megabytes('VmHWM') - before:,.0f} MB beyond the frame, "
        f"{time.perf_counter() - started:.0f} s, R² {model.validation_score_:.3f}"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000)
