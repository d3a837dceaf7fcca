"""The comparison as a chart: a panel for each row and workload, a bar for each contender."""

from itertools import groupby
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from bench.report import Cell, number
from bench.rows import ROWS

COLOURS = {"gpunn": "#d95f02", "baseline": "#f0b98d", "products": "#d0d0d0", "limit": "#d0d0d0"}


def draw(cells: list[Cell], title: str, path: Path) -> None:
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
            axes.barh(place, middle, color=COLOURS.get(cell.contender.partition("-")[0], "#5b7fa6"))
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
