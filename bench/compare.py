"""gpunn beside scikit-learn, PyTorch and JAX, as one table, a JSON file and a chart.

Exits non-zero if a contender failed or did not learn. A missed goal is reported, and is not an error.
"""

import argparse
import importlib.util
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench import machine, report
from bench.report import Cell
from bench.rounds import measure
from bench.rows import ROWS, Row
from bench.trials import Job
from bench.workloads import WORKLOADS


def parse(argv: list[str] | None) -> argparse.Namespace:
    workloads = list(dict.fromkeys(name for row in ROWS.values() for name in row.workloads))
    contenders = sorted({name for row in ROWS.values() for name in row.cpu + row.cuda} | {"gpunn", "torch"})
    parser = argparse.ArgumentParser(prog="python -m bench.compare", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=list(ROWS), default=list(ROWS))
    add("--workloads", nargs="+", choices=workloads, default=workloads)
    add("--contenders", nargs="+", choices=contenders, default=contenders, help="gpunn, torch: all of theirs")
    add("--rounds", type=int, help="samples a contender (default: 3, and fewer on the slow rows)")
    add("--seconds", type=float, default=0.5, help="the least that a timed fit should last (default: 0.5)")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: gpunn's back end")
    add("--data", type=Path, metavar="FOLDER", help="holds sofia-demo.train and letter-recognition.data")
    add("--baseline", type=Path, metavar="FOLDER", help="another checkout of gpunn, to run beside this one")
    add("--out", type=Path, metavar="FOLDER", default=Path("build/bench"), help="default: build/bench")
    add("--rehearse", action="store_true", help="run everything at toy sizes, and report no times")
    options = parser.parse_args(argv)
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds must be at least 1, not {options.rounds}")
    if options.data and not options.data.is_dir():
        parser.error(f"--data must be a folder, and {options.data} is not")
    if options.baseline and not (options.baseline / "gpunn" / "__init__.py").is_file():
        parser.error(
            f"--baseline must be a checkout of gpunn, and {options.baseline} has no gpunn/__init__.py"
        )
    return options


def baseline_of(job: Job, options: argparse.Namespace) -> Job:
    """The same job for the other checkout, which keeps its compiled code apart."""
    caches = (options.out / "baseline-caches").resolve()
    checkout = options.baseline.resolve()
    return replace(job, contender=f"baseline-{job.variant}", checkout=str(checkout), caches=str(caches))


def plan(options: argparse.Namespace, device: str) -> Iterator[tuple[Row, list[Job]]]:
    data = str(options.data.resolve()) if options.data else None
    for row in (ROWS[name] for name in options.rows):
        entrants = row.cuda if device == "cuda" else row.cpu
        names = [name for name in entrants if {name, name.partition("-")[0]} & set(options.contenders)]
        for workload in options.workloads:
            too_large = (
                device == "cpu"
                and row.name == "train"
                and workload in row.workloads
                and WORKLOADS[workload].gpu_only
            )
            if names and workload in row.workloads and not too_large:
                shared = (device, options.seconds, data, options.rehearse)
                jobs = [Job(row.name, workload, name, *shared) for name in names]
                if options.baseline:
                    jobs += [baseline_of(job, options) for job in jobs if job.contender.startswith("gpunn")]
                yield row, jobs


def save(cells: list[Cell], host: dict[str, Any], options: argparse.Namespace) -> str:
    """Write the table and the JSON file, and return the table."""
    text = f"{machine.summary(host)}\n\n{report.table(cells, host['device'], rehearse=options.rehearse)}"
    cells, stem = _without_rehearsed_times(cells, options), _stem(options)
    options.out.mkdir(parents=True, exist_ok=True)
    results = {
        "machine": host,
        "cells": list(map(asdict, cells)),
        "ratios": report.ratios(cells, host["device"]),
    }
    stem.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(results, indent=1) + "\n")
    return text


def _stem(options: argparse.Namespace) -> Path:
    return Path(options.out, "rehearsal" if options.rehearse else "compare")


def _without_rehearsed_times(cells: list[Cell], options: argparse.Namespace) -> list[Cell]:
    if not options.rehearse:
        return cells
    return [Cell(c.row, c.workload, c.contender, "rehearsed" if c.values else c.status) for c in cells]


def draw_charts(cells: list[Cell], host: dict[str, Any], options: argparse.Namespace) -> None:
    from bench.chart import draw, draw_speed_ups

    cells = _without_rehearsed_times(cells, options)
    hardware = host["gpu"] or f"{host['cpu']}, {host['cores']} cores"
    draw(cells, hardware, _stem(options).with_suffix(".png"))
    if any(cell.row == "train" and cell.values for cell in cells):
        draw_speed_ups(cells, f"Training speed on {hardware}", options.out / "speed.png")


def main(argv: list[str] | None = None) -> int:
    options = parse(argv)
    host = machine.probe(options.device)
    if not options.rehearse:
        machine.refuse_simulated(host)
    groups = list(plan(options, host["device"]))
    if not groups:
        raise SystemExit(f"No row has that choice of workloads and contenders on {host['device']}.")
    cells: list[Cell] = []
    try:
        for row, jobs in groups:
            print(f"{row.name}: {jobs[0].workload}", file=sys.stderr, flush=True)
            if row.needs_data and not options.data:
                cells += [Cell(j.row, j.workload, j.contender, "skipped", "needs --data") for j in jobs]
            else:
                rounds = options.rounds or (1 if options.rehearse else row.rounds)
                cells += measure(jobs, rounds, fresh=row.fresh, uncached=row.uncached)
            save(cells, host, options)  # so that even a run that is killed keeps what it has measured
    finally:
        if cells:
            print(save(cells, host, options), flush=True)
            if importlib.util.find_spec("matplotlib"):
                draw_charts(cells, host, options)
    return int(any(cell.broken for cell in cells))


if __name__ == "__main__":
    sys.exit(main())
