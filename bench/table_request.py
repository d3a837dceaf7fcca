"""How long a table model takes to predict one row of 20 columns, alone or beside another checkout."""

import argparse
import json
import timeit
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

ROWS, CALLS = 2000, 100


def measure() -> dict[str, float]:
    """Microseconds a call, for each container that this gpunn takes."""
    import gpunn

    rng = np.random.default_rng(0)
    frame = pd.DataFrame({f"number {i}": rng.normal(size=ROWS) for i in range(14)})
    for i in range(5):
        frame[f"label {i}"] = rng.choice(list("abcdefgh"), ROWS)
    frame["day"] = pd.date_range("2020-01-01", periods=ROWS).astype(str)
    y = frame["number 0"] * frame["number 1"] + (frame["label 0"] == "a") + rng.normal(size=ROWS)
    model = gpunn.TabularRegressor(random_state=0, device="cpu").fit(frame, y)
    times = {}
    for name, row in (("a DataFrame", frame[:1]), ("a dict", frame.iloc[0].to_dict())):
        try:
            model.predict(row)
        except (TypeError, ValueError):  # the first release takes no dict
            continue
        timer = timeit.Timer("predict(row)", globals={"predict": model.predict, "row": row})
        times[name] = 1e6 * median(timer.repeat(5, CALLS)) / CALLS
    return times


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.table_request", description=__doc__)
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="another checkout of gpunn")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--measure", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure()))
        return
    from bench.machine import in_checkout

    checkouts = {"gpunn": Path(__file__).parent.parent}
    checkouts |= {"baseline": options.baseline} if options.baseline else {}
    times: dict[str, list[float]] = {}
    for _ in range(options.rounds):
        for name, path in checkouts.items():
            for container, microseconds in in_checkout(path, __file__, "--measure").items():
                times.setdefault(f"{name}, {container}", []).append(microseconds)
    for name, values in times.items():
        print(f"{name}: {median(values):,.0f} µs, from {min(values):,.0f} to {max(values):,.0f}")


if __name__ == "__main__":
    main()
