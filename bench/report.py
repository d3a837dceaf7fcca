"""Samples become medians, ratios and one table."""

from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any

from bench.rows import BEST_GPUNN, BEST_PEER, GOALS, PEERS, ROWS, Goal
from bench.workloads import learned


@dataclass
class Cell:
    """One contender on one row and workload. Only a cell whose status is "ok" has values."""

    row: str
    workload: str
    contender: str
    status: str = "ok"
    note: str = ""
    values: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)

    def record(self, reply: dict[str, Any]) -> None:
        self.status, self.note = reply["status"], reply["note"]
        error = reply.get("error")
        if error is not None and not learned(error):
            self.status, self.note = "did not learn", f"{error:.2f} of a constant guess's error"
        if self.status != "ok":
            self.values.clear()
            return
        self.values.append(reply["value"])
        if error is not None:
            self.errors.append(error)

    @property
    def broken(self) -> bool:
        return self.status in ("failed", "did not learn")

    @property
    def speed(self) -> float:
        return median(self.values) if ROWS[self.row].unit == "rows/s" else 1 / median(self.values)


def _find(cells: list[Cell], goal: Goal, name: str) -> Cell | None:
    def matches(contender: str) -> bool:
        groups = {BEST_PEER: contender in PEERS, BEST_GPUNN: contender.startswith("gpunn-")}
        return groups.get(name, contender == name)

    measured = (
        cell for cell in cells if cell.values and (cell.row, cell.workload) == (goal.row, goal.workload)
    )
    return max((cell for cell in measured if matches(cell.contender)), key=lambda c: c.speed, default=None)


def _against_baseline(cells: list[Cell]) -> list[Goal]:
    return [
        Goal(cell.row, cell.workload, cell.contender.replace("baseline", "gpunn"), cell.contender)
        for cell in cells
        if cell.contender.startswith("baseline-")
    ]


def ratios(cells: list[Cell], device: str) -> list[dict[str, Any]]:
    """Each goal whose subject was measured. Its value and verdict are None where the rival was not."""
    results = []
    seen = set()
    for goal in [*GOALS[device], *_against_baseline(cells)]:
        subject, pair = _find(cells, goal, goal.subject), replace(goal, bound=None)
        if subject is None or pair in seen:
            continue
        seen.add(pair)
        if goal.rival is None:
            value, rival = median(subject.values), None
        elif other := _find(cells, goal, goal.rival):
            value, rival = subject.speed / other.speed, other.contender
        elif goal.bound is None:
            continue
        else:
            value, rival = None, goal.rival
        met = None
        if value is not None and goal.bound is not None:
            met = value >= goal.bound if rival else value <= goal.bound
        where = {"row": goal.row, "workload": goal.workload, "contender": subject.contender}
        results.append(where | {"rival": rival, "value": value, "goal": goal.bound, "met": met})
    return results


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _verdict(ratio: dict[str, Any]) -> str:
    if ratio["value"] is None:
        return f"{ratio['rival']} not measured"
    if ratio["goal"] is None:
        return f"{ratio['value']:.2f}x {ratio['rival']}"
    word = "met" if ratio["met"] else "MISSED"
    if ratio["rival"] is None:
        return f"at most {ratio['goal']:g}: {word}"
    return f"{ratio['value']:.2f}x {ratio['rival']}, goal {ratio['goal']:.3g}: {word}"


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    ruled = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in ruled)


def table(cells: list[Cell], device: str, *, rehearse: bool = False) -> str:
    if rehearse:
        lines = [[c.row, c.workload, c.contender, c.status, "" if c.values else c.note[:90]] for c in cells]
        return markdown([["row", "workload", "contender", "rehearsal", "note"], *lines])
    goals = ratios(cells, device)
    lines = [["row", "workload", "contender", "median", "min to max", "speed ratio and goal", "note"]]
    for cell in cells:
        key = [cell.row, cell.workload, cell.contender]
        verdicts = [_verdict(r) for r in goals if [r["row"], r["workload"], r["contender"]] == key]
        figures = [cell.status, ""]
        if cell.values:
            spread = f"{number(min(cell.values))} to {number(max(cell.values))}" if cell.values[1:] else ""
            figures = [f"{number(median(cell.values))} {ROWS[cell.row].unit}", spread]
        lines.append([*key, *figures, "; ".join(verdicts), " ".join(cell.note.split())[:60]])
    return markdown(lines)
