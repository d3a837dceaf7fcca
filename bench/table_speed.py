"""Default table fits on a GPU beside the CPU. Each device has its own process and empty caches.

So the first fit on a device includes compiling and starting CUDA. Exits non-zero if a fit did not learn.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

from bench import machine
from bench.accuracy_tables import LONG, Split

_TEST_ROWS = 2000


def made_up(rows: int) -> tuple[pd.DataFrame, pd.Series]:
    """22 columns of numbers, 7 of categories and a date."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"number {i}": rng.normal(size=rows) for i in range(22)})
    for count in (2, 5, 10, 30, 100, 1000, 10_000):
        frame[f"{count} labels"] = pd.Series(rng.integers(count, size=rows)).astype(str).radd("v")
    frame["day"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(10**8, size=rows), "s")
    y = np.sin(2 * frame["number 0"]) * frame["number 1"] + (frame["5 labels"] == "v0")
    return frame, y + 0.1 * rng.normal(size=rows)


def _table(name: str, options: argparse.Namespace) -> Split:
    if name == "housing":
        split = LONG[name](options.data)
    else:
        X, y = made_up(int(name) + _TEST_ROWS)
        split = Split("Regressor", X[_TEST_ROWS:], X[:_TEST_ROWS], y[_TEST_ROWS:], y[:_TEST_ROWS])
    if not options.rehearse:
        return split
    columns = ["median_income" if name == "housing" else "5 labels"]
    return Split(
        split.task, split.X[columns][:64], split.X_test[columns][:64], split.y[:64], split.y_test[:64]
    )


def _fit_each(options: argparse.Namespace) -> int:
    import gpunn

    failed = False
    for name in options.tables:
        split = _table(name, options)
        model = gpunn.TabularRegressor(random_state=0, device=options.only)
        if options.rehearse:
            model.set_params(effort="fast", n_estimators=1)
        started = time.perf_counter()
        model.fit(split.X, split.y)
        seconds = "" if options.rehearse else f"{time.perf_counter() - started:7.2f} s, "
        score = model.score(split.X_test, split.y_test)
        print(f"{options.only:<5}{name:>8}: {seconds}{model.engine_}, R² {score:.3f} on new rows", flush=True)
        failed |= not score > 0.1
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.table_speed", description=__doc__)
    add = parser.add_argument
    add("--tables", nargs="+", help="numbers of made-up rows, or housing (default: 10000 twice, 1000000)")
    add("--devices", nargs="+", choices=["auto", "cpu", "cuda"], default=["cuda", "cpu"])
    add("--data", type=Path, metavar="FOLDER", help="holds housing.csv, which is then fitted twice too")
    add("--rehearse", action="store_true", help="fit a slice of each table, and report no times")
    add("--only", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.tables:
        small = ["10000", *["housing"] * bool(options.data)]
        options.tables = small if options.rehearse else [*sorted(2 * small), "1000000"]
    if options.only:
        return _fit_each(options)
    host = machine.probe()
    if not options.rehearse:
        machine.refuse_simulated(host)
    print(machine.summary(host), flush=True)
    failed = False
    for device in options.devices:
        with tempfile.TemporaryDirectory() as caches:
            command = [sys.executable, "-m", "bench.table_speed", *sys.argv[1:], "--only", device]
            variables = os.environ if options.rehearse else machine.environment(device, caches)
            failed |= bool(subprocess.run(command, env=variables).returncode)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
