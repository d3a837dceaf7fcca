"""Whether a table model's time grows in proportion to the table: `python -m bench.table_size`.

Each line compares a size with ten times that size, in CPU time on one thread. A ratio near 10 or below is
linear, and one near 100 would be quadratic.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import gpunn

ROWS, COLUMNS, CHARACTERS = 1000, (20, 200), (40_000, 400_000)
CELLS = {"digits, then a letter": "1", "a date's marks": "1/", "a number's marks": "1,", "words": "ab "}


def cpu_seconds(work: Callable[[], object]) -> float:
    """The least of five runs."""
    times = []
    for _ in range(5):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


def fitted(table: Any) -> Any:
    y = np.random.default_rng(0).normal(size=len(table))
    return gpunn.TabularRegressor(1, effort="fast", max_time=1e-3, random_state=0, device="cpu").fit(table, y)


def wide_table(kind: str, columns: int) -> Any:
    codes = pd.DataFrame(np.random.default_rng(0).integers(0, 60, (ROWS, columns)))
    if kind == "labels":
        return codes.astype(str).radd("v")
    return codes.astype("M8[s]") if kind == "dates" else codes / 7


def with_long_cell(piece: str, characters: int) -> Any:
    return pd.DataFrame({"c": ["a", "b", "c"] * 30 + [piece * (characters // len(piece)) + "x"]})


def comparisons() -> Iterator[tuple[str, list[float]]]:
    for kind in ("labels", "numbers", "dates"):
        tables = [wide_table(kind, columns) for columns in COLUMNS]
        models = [fitted(table) for table in tables]
        for rows in (ROWS, 1):
            times = [cpu_seconds(partial(m.predict, table[:rows])) for m, table in zip(models, tables)]
            yield f"predict, {rows:,} × {COLUMNS[0]} {kind}", times
    model = fitted(with_long_cell("a", 1))
    for name, piece in CELLS.items():
        tables = [with_long_cell(piece, characters) for characters in CHARACTERS]
        for step, work in (("read", gpunn.TableEncoder().fit), ("predict", model.predict)):
            times = [cpu_seconds(partial(work, table)) for table in tables]
            yield f"{step}, a cell of {CHARACTERS[0]:,}: {name}", times


def main() -> None:
    print(f"{'':<52}{'ms':>8}{'× 10':>8}{'ratio':>8}")
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, (small, large) in comparisons():
            print(f"{name:<52}{1e3 * small:8.1f}{1e3 * large:8.1f}{large / small:8.1f}", flush=True)


if __name__ == "__main__":
    main()
