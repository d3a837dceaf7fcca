"""The benchmarks' charts."""

from itertools import groupby
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure

from bench.report import Cell, number
from bench.rows import ROWS

COLOURS = {"gpunn": "#d95f02", "baseline": "#f0b98d", "products": "#d0d0d0", "limit": "#d0d0d0"}
PEER_COLOUR = "#5b7fa6"
LIBRARIES = {
    "sklearn": ("scikit-learn", "#b8c9dc"),
    "torch": ("PyTorch", PEER_COLOUR),
    "jax": ("JAX", "#27405c"),
}


def draw(cells: list[Cell], title: str, path: Path) -> None:
    """A panel for each row and workload, a bar for each contender."""
    panels = [list(group) for _, group in groupby(cells, lambda cell: (cell.row, cell.workload))]
    columns = min(3, len(panels))
    lines = -(-len(panels) // columns)
    figure = Figure(figsize=(5 * columns, 2.4 * lines + 0.4), layout="constrained")
    figure.suptitle(title)
    for index, panel in enumerate(panels, 1):
        axes = figure.add_subplot(lines, columns, index)
        medians = [median(cell.values or [0.0]) for cell in panel]
        for place, (cell, middle) in enumerate(zip(panel, medians, strict=True)):
            low, high = min(cell.values, default=0.0), max(cell.values, default=0.0)
            axes.barh(place, middle, color=COLOURS.get(cell.contender.partition("-")[0], PEER_COLOUR))
            axes.hlines(place, low, high, color="black", linewidth=1)
            axes.text(high, place, f" {number(middle) if cell.values else cell.status}", va="center", size=8)
        unit = ROWS[panel[0].row].unit
        better = "more" if unit == "rows/s" else "less"
        axes.set_title(f"{panel[0].row}, {panel[0].workload}: {unit} ({better} is better)", size=10)
        axes.set_yticks(range(len(panel)), [cell.contender for cell in panel])
        axes.set(xticks=[], xlim=(0, 1.25 * max(max(cell.values, default=1e-9) for cell in panel)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=110)


def draw_speed_ups(cells: list[Cell], title: str, path: Path) -> None:
    """For each training workload, how many times as fast gpunn's best engine is as each peer's best way."""
    speeds: dict[str, dict[str, float]] = {}
    for cell in cells:
        if cell.row == "train" and cell.values:
            own, library = speeds.setdefault(cell.workload, {}), cell.contender.partition("-")[0]
            own[library] = max(own.get(library, 0), median(cell.values))
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.add_subplot(yscale="log", ylabel="gpunn's rows/s ÷ theirs")
    for offset, (library, (name, colour)) in enumerate(LIBRARIES.items(), -1):
        ratios = {
            place + 0.28 * offset: own["gpunn"] / own[library]
            for place, own in enumerate(speeds.values())
            if {"gpunn", library} <= own.keys()
        }
        bars = axes.bar(list(ratios), [r - 1 for r in ratios.values()], 0.28, 1, color=colour, label=name)
        axes.bar_label(bars, [f"{r:.0f}" if r >= 10 else f"{r:.1f}" for r in ratios.values()], size=8)
    axes.set_xticks(range(len(speeds)), list(speeds))
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.margins(y=0.1)
    axes.legend(frameon=False)
    _finish(axes, title, path)


def draw_error_against_time(points: dict[str, tuple[float, float]], title: str, path: Path) -> None:
    """Each contender's time and error, as ratios to the first one's."""
    figure, first = Figure(figsize=(4.6, 3.4), layout="constrained"), next(iter(points))
    axes = figure.add_subplot(xscale="log", xlabel=f"time ÷ {first}'s", ylabel=f"error ÷ {first}'s")
    for name, point in points.items():
        axes.plot(*point, "o", color=COLOURS["gpunn"] if name.startswith("gpunn") else PEER_COLOUR)
        axes.annotate(name, point, (0, 6), textcoords="offset points", ha="center", size=9)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(0.2)
    _finish(axes, title, path)


def _finish(axes: Any, title: str, path: Path) -> None:
    axes.set_title(title, size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.savefig(path, dpi=110, metadata={"Software": None})
