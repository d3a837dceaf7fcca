"""The peak memory of `gpunn predict` as its file grows threefold: python -m bench.streaming [ROWS]."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

# Each step has a process of its own, since a child's peak starts from its parent's.
_WRITE = """
import duckdb, sys
duckdb.execute('''COPY (
    SELECT 'r' || i AS id, 'town ' || hash(i) % 30 AS town, DATE '2020-01-01' + (i % 999)::INT AS day,
        a, b, c, a + b * c AS y
    FROM (SELECT range AS i, random() AS a, random() AS b, random() AS c FROM range($rows))
) TO $path''', {"rows": int(sys.argv[1]), "path": sys.argv[2]})
"""


def run(*arguments: str) -> tuple[float, float]:
    """Python's peak memory in MB with these arguments, on Linux, and its CPU seconds."""
    child = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{arguments} failed.")
    return usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime


def main(rows: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        train, model = os.path.join(folder, "train.csv"), os.path.join(folder, "model")
        run("-c", _WRITE, "2000", train)
        run("-m", "gpunn", "fit", train, "--target", "y", "--drop", "id", "--effort", "fast", "-o", model)
        for suffix in (".csv", ".csv.gz", ".parquet"):
            path, output = (os.path.join(folder, name + suffix) for name in ("new", "predictions"))
            for count in (rows, 3 * rows):
                run("-c", _WRITE, str(count), path)
                peak, seconds = run("-m", "gpunn", "predict", model, path, "--keep", "id", "-o", output)
                size = os.path.getsize(path) / 2**20
                print(f"{suffix:9}{count:12,} rows {size:7.0f} MB file {peak:6.0f} MB peak {seconds:6.1f} s")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2_000_000)
