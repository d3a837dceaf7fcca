"""Noticing that a table has changed since fit. Nothing here alters a prediction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import bdtrc

from gpunn.layers.architecture import Array
from gpunn.tables.fitted import DAY, LabelColumn, NumberColumn, TextColumn, Usual
from gpunn.tables.guessing import CONVENTIONS, WAY_OUT
from gpunn.tables.layout import Layout
from gpunn.tables.parsing import show
from gpunn.tables.readers import Findings

_LEAST_SHARE = 0.01  # of odd cells that any column may have, whatever fit saw
_CHANCE = 1e-5  # that a column which has not changed is said to have
_LEAST_ROWS = 3  # fewer can never be that unlikely
_WILD = 1000  # times the range at fit: so far out that one row is enough


def usual_values(x: Array, sample: Array, kind: str, unit: str) -> Usual:
    """`sample` is sorted, finite, and includes the extremes."""
    distinct = np.unique(sample)
    ends = (len(distinct) + 180) // 200  # are set aside, so that a wild value at fit hides no change
    low, high = float(distinct[ends]), float(distinct[-1 - ends])
    margin, tiny = high - low or abs(high) or 1.0, 0.0
    if kind == "date":  # to predict the time that follows is ordinary
        margin = max(2 * margin, 366 * DAY)
    elif sample.any():
        tiny = float(np.abs(x[(x != 0) & ~np.isnan(x)]).min()) / 4
        tiny = max(tiny, 1.0) if unit == "%" else tiny  # 0.12 for 12%
    low, high = low - margin, high + margin
    far_share = float(_is_far(sample, low, high, tiny).mean())
    return Usual(float(sample[0]), float(sample[-1]), low, high, tiny, far_share, float(np.isnan(x).mean()))


def _is_far(x: Array, low: Any, high: Any, tiny: Any) -> Array:
    return (x < low) | (x > high) | ((np.abs(x) < tiny) & (x != 0))


class Bounds:
    """Of all the columns together, with a line for each."""

    def __init__(self, layout: Layout) -> None:
        usual = [column.usual for column in layout.numbers if column.usual]
        fields = [(one.low, one.high, one.tiny, one.lowest, one.highest) for one in usual]
        self.low, self.high, self.tiny, lowest, highest = np.reshape(fields, (-1, 5)).T[:, :, None]
        with np.errstate(over="ignore"):
            reach = _WILD * np.maximum(highest - lowest, self.high - self.low)
            self.wild_low, self.wild_high = lowest - reach, highest + reach
        self.unknown = np.array([len(column.labels) for column in layout.labels])[:, None]
        blank = [column.reader.read_cell(None, {}) for column in layout.labels]
        self.blank = np.array(blank)[:, None]


class Drift:
    """Counts odd cells over the chunks of one call."""

    def __init__(self, layout: Layout, bounds: Bounds, rows: int) -> None:
        self._layout, self._bounds, self._rows = layout, bounds, rows
        self._counts: dict[str, Array] = {}

    def add(self, numbers: Array, codes: Array, unknown_texts: list[int]) -> None:
        bounds = self._bounds
        is_wild = (numbers < bounds.wild_low) | (numbers > bounds.wild_high)
        if self._rows < _LEAST_ROWS and not np.count_nonzero(is_wild):
            return
        counts = {
            "wild": is_wild.sum(axis=1),
            "far": _is_far(numbers, bounds.low, bounds.high, bounds.tiny).sum(axis=1),
            "blank": np.isnan(numbers).sum(axis=1),
            "blank label": (codes == bounds.blank).sum(axis=1),
            "unknown": ((codes == bounds.unknown) | (codes == bounds.blank)).sum(axis=1),
            "unknown text": np.array(unknown_texts),
        }
        self._counts = {name: self._counts.get(name, 0) + count for name, count in counts.items()}

    def changes(self, example: Callable[[int, Callable[[Any], bool]], Any]) -> dict[int, str]:
        """By position at fit. `example(position, test)` finds a cell that passes the test."""
        if not self._counts:
            return {}
        counts = {name: count.tolist() for name, count in self._counts.items()}
        changes = {}
        for column, wild, far, blank in zip(
            self._layout.numbers, counts["wild"], counts["far"], counts["blank"]
        ):
            changes[column.position] = self._of_numbers(column, wild, far, blank)
        for labels, unknown, blank in zip(self._layout.labels, counts["unknown"], counts["blank label"]):
            if _is_sudden(unknown, self._rows, labels.unknown_share):
                changes[labels.position] = self._of_labels(labels, unknown, blank, example)
        for texts, unknown in zip(self._layout.texts, counts["unknown text"]):
            changes[texts.position] = self._of_texts(texts, unknown)
        return {position: change for position, change in changes.items() if change}

    def _of_numbers(self, column: NumberColumn, wild: int, far: int, blank: int) -> str:
        usual, filled = column.usual, self._rows - blank
        if usual is None:
            return ""
        if _is_sudden(blank, self._rows, usual.blank_share):
            return f"is blank in {blank:,} of {self._rows:,} rows, and was in {usual.blank_share:.0%} at fit"
        if 2 * wild > filled or _is_sudden(far, filled, usual.far_share):
            lowest, highest = show(usual.lowest, column.kind), show(usual.highest, column.kind)
            return (
                f"is far out of range, or on another scale, in {far:,} of {self._rows:,} rows: "
                f"at fit it ran from {lowest} to {highest}. Check its unit"
            )
        return ""

    def _of_labels(self, column: LabelColumn, unknown: int, blank: int, example: Any) -> str:
        if 2 * blank > unknown:
            return f"is blank in {blank:,} of {self._rows:,} rows, far more often than at fit"
        new = example(column.position, lambda cell: column.reader.read_cell(cell, {}) == len(column.labels))
        known = [label for label in column.labels[:4] if label][:3]
        return (
            f"has labels that fit did not see in {unknown - blank:,} of {self._rows:,} rows, "
            f"such as {new!r:.60}; it knows {known!r:.200}. Spell them as at fit, or fit again"
        )

    def _of_texts(self, column: TextColumn, unknown: int) -> str:
        if _is_sudden(unknown, self._rows, column.unknown_share):
            return f"is blank, or has no word that fit saw, in {unknown:,} of {self._rows:,} rows"
        return ""


def _is_sudden(odd: int, rows: int, share_at_fit: float) -> bool:
    """Most cells are odd, well above their share at fit, and too many for chance."""
    if 2 * odd <= rows or odd <= rows * min(share_at_fit + 0.25, (1 + share_at_fit) / 2):
        return False
    return bool(bdtrc(odd - 1, rows, max(share_at_fit, _LEAST_SHARE)) < _CHANCE)


def judge_findings(name: Any, column: NumberColumn, findings: Findings) -> str:
    """What a reader met, as a remark; or a ValueError, if a prediction would rest on a guess."""
    reader: Any = column.reader
    kind, remarks = column.kind, []
    if cells := findings.get("ambiguous"):
        raise ValueError(
            f"Column {name!r} was fitted as {kind}s, but holds {cells}, which can be read in two ways. "
            f"{WAY_OUT[kind]}."
        )
    if cells := findings.get("other order"):
        raise ValueError(
            f"Column {name!r} was fitted as dates with {CONVENTIONS[reader.convention]}, but holds {cells}. "
            f"{WAY_OUT[kind]}."
        )
    if cells := findings.get("strays"):
        finding = f"was fitted as {kind}s, but holds {cells!r:.300}"
        if not reader.strays:
            way_out = "numbers" if kind == "number" else "dates, or to text such as '2024-01-31'"
            raise ValueError(f"Column {name!r} {finding}. Convert those to {way_out}, or make them blank.")
        remarks.append(f"{finding}, which count as blanks")
    if "other mark" in findings and "two marks" in findings:
        remarks.append(
            f"holds {findings['other mark'][0]!r}, but {findings['two marks'][0]!r} is read as at fit, with "
            f"{CONVENTIONS[reader.convention or '.']}. Convert it to numbers"
        )
    if "zone" in findings:
        change = (
            "has lost its time zone, so its" if reader.zoned else "has gained a time zone, while at fit its"
        )
        verb = "are" if reader.zoned else "were"
        remarks.append(f"{change} times {verb} taken to be in UTC. Give it the same zone, or none, in both")
    return ". It also ".join(remarks)
