"""Noticing that a column has changed as a whole since fit. Nothing here alters a prediction.

New IDs, later dates, a new group and a few odd rows are no such change.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import bdtrc

from gpunn.columns.cells import read_cells
from gpunn.columns.columns import FEW_CATEGORIES, Categories
from gpunn.columns.errors import WAY_OUT, AmbiguousColumnError
from gpunn.columns.fitted import YEAR, CategoryColumn, Column, NumberColumn, Profile, TextColumn
from gpunn.columns.inputs import InputLayout
from gpunn.columns.numeric import rounded
from gpunn.columns.parsing import show, stated_convention
from gpunn.columns.readers import Findings, category_of
from gpunn.columns.time_zones import DAY
from gpunn.program.parameters import Array

LEAST_ROWS = 3  # fewer cannot be as unlikely as _CHANCE
_LEAST_SHARE = 0.01  # of odd cells that any column may have, whatever fit saw
_CHANCE = 1e-5  # of saying that a column has changed when it has not
_NEARLY_ALL = 0.9
_SAMPLED_PAIRS = 5000
_ORDERS = {"dmy": "the day first", "mdy": "the month first", "ymd": "the year first"}
_ZONE_CHANGES = {
    "lost zone": "has lost its time zone. Give it the one that it had at fit",
    "gained zone": "has a time zone, and had none at fit. Give local times without one",
    "other zone": "is in another time zone than at fit, so its local times are unknown. Convert it back",
}

Pieces = Callable[[Column], Iterator[Any]]  # gives a column's cells again, for a closer look at a suspect


def missing_profile(is_missing: Array) -> Profile:
    share = float(is_missing.mean())
    return Profile(share, share > 0.5 or _comes_in_runs(is_missing))


def _comes_in_runs(codes: Array) -> bool:
    """Whether neighbouring rows differ far less often than rows that are picked at random."""
    shares = np.bincount(codes) / len(codes)
    return bool(np.count_nonzero(codes[1:] != codes[:-1]) < 0.25 * len(codes) * (1 - shares @ shares))


def number_profile(x: Array, sample: Array, kind: str, unit: str) -> Profile:
    """`sample` is sorted and finite, and includes the extremes of `x`."""
    finite = x[np.isfinite(x)]
    distinct = np.unique(finite).clip(sample[0], sample[-1])
    ends = (len(distinct) + 180) // 200  # are set aside, so that an outlier at fit hides no change
    low, high = float(distinct[ends]), float(distinct[-1 - ends])
    span, size, tiny = high - low, max(abs(low), abs(high)), 0.0
    consecutive = kind == "number" and 20 < span < 2 * len(distinct) and not (distinct % 1).any()
    if kind == "date":  # only a misread date lies this far out, such as 1970 for a number of days
        low, high = low - max(2 * span, 20 * YEAR * DAY), high + max(2 * span, 200 * YEAR * DAY)
    elif consecutive and len(distinct) == len(finite):  # a row's own ID
        low, high = -np.inf, np.inf
    else:
        # A series or a group's level may wander well past the rows of fit. Independent rows do not.
        wanders = _resembles_neighbours(finite, sample)
        margin = (4 * max(span, size) if wanders else max(span, size / 5)) or 1.0
        low, high = rounded(low - margin, margin / 10), rounded(high + margin, margin / 10)
        if sample.any():
            tiny = float(np.abs(finite[finite != 0]).min()) / (20 if wanders else 4)
            tiny = max(rounded(tiny, tiny / 10), 1.0 if unit == "%" and size > 4 else 0.0)  # 0.12 for 12%
    lowest, highest = float(sample[0]), float(sample[-1])
    if kind == "date":
        lowest, highest = lowest // DAY * DAY, highest // DAY * DAY
        low, high = low // DAY * DAY, high // DAY * DAY
    else:
        steps = (min(highest - lowest or np.inf, abs(end)) / 100 for end in (lowest, highest))
        lowest, highest = map(rounded, (lowest, highest), steps)
    counted = finite[finite != 0] if low <= 0 <= high else finite
    outliers = counted[_is_outlier(counted, low, high, tiny)]
    return replace(
        missing_profile(np.isnan(x)),
        lowest=lowest,
        highest=highest,
        low=low,
        high=high,
        tiny=tiny,
        outlier_share=len(outliers) / max(1, len(counted)),
        outliers=len(np.unique(outliers)),
        repeats=3 * len(distinct) <= len(finite),
        consecutive=consecutive,
    )


def _resembles_neighbours(x: Array, sample: Array) -> bool:
    """Whether the rank of a row's value is correlated with that of the next row."""
    first = np.arange(len(x) - 1)[:: len(x) // _SAMPLED_PAIRS + 1]
    if len(first) < LEAST_ROWS:
        return False
    a, b = (ranks - ranks.mean() for ranks in (sample.searchsorted(x[rows]) for rows in (first, first + 1)))
    return bool(a @ b > max(0.3, 3 / len(first) ** 0.5) * np.sqrt((a @ a) * (b @ b)))


def _is_outlier(x: Array, low: Any, high: Any, tiny: Any) -> Array:
    return (x < low) | (x > high) | ((np.abs(x) < tiny) & (x != 0))


def category_profile(column: Categories, folds: Array) -> Profile:
    codes, known = column.values, len(column.reader.categories)
    is_missing = codes == column.reader.read_cell(None, {})
    profile, codes, folds = missing_profile(is_missing), codes[~is_missing], folds[~is_missing]
    if known > FEW_CATEGORIES or not len(codes):
        return profile
    counts = np.bincount(codes, minlength=known + 1)
    # The values that were seen once tell how often a new row has a new one (Good and Turing).
    is_open = counts[known] + np.count_nonzero(counts[:known] == 1) > 0.05 * len(codes)
    # A column that names the groups, or the periods of a sorted table, gets new values with new rows.
    is_group = folds.any() and len(np.unique(folds * (known + 1) + codes)) == np.count_nonzero(counts)
    if is_open or is_group or _comes_in_runs(codes):
        return profile
    return replace(
        profile, category_shares=[round(count / len(codes), 4) for count in counts.tolist() if count]
    )


class Drift:
    """Counts missing and unexpected cells over the chunks of one call."""

    def __init__(self, layout: InputLayout, rows: int) -> None:
        self._layout, self._rows = layout, rows
        self._missing, self._unexpected, self._zeros = np.zeros((3, len(layout.columns)), np.int64)

    def add(self, numbers: Array, codes: Array, unknown_texts: list[int]) -> None:
        layout, low, high = self._layout, *self._layout.bounds[:2]
        missing = np.isnan(numbers).sum(axis=1), (codes == layout.missing_code).sum(axis=1), unknown_texts
        self._missing += np.concatenate(missing).astype(np.int64)
        unexpected = _is_outlier(numbers, *layout.bounds).sum(axis=1), (codes == layout.new_code).sum(axis=1)
        self._unexpected[: len(numbers) + len(codes)] += np.concatenate(unexpected)
        # Zero is the same in every unit, so it is no evidence.
        self._zeros[: len(numbers)] += (numbers == 0).sum(axis=1) * ((low <= 0) & (high >= 0))[:, 0]

    def changes(self, pieces: Pieces) -> dict[int, str]:
        """A description of each change, by the column's position at fit."""
        counts = self._missing.tolist(), self._unexpected.tolist(), self._zeros.tolist()
        return {
            column.position: change
            for column, *own in zip(self._layout.columns, *counts)
            if (change := self._change(column, pieces, *own))
        }

    def _change(self, column: Column, pieces: Pieces, missing: int, unexpected: int, zeros: int) -> str:
        profile, rows, present = column.profile, self._rows, self._rows - missing - zeros
        if profile is None:
            return ""
        is_empty = missing >= _NEARLY_ALL * rows and not profile.may_be_missing
        if is_empty and _is_unlikely(missing, rows, profile.missing_share):
            what = "missing, or has no known word," if isinstance(column, TextColumn) else "missing"
            return (
                f"is {what} in {missing:,} of {rows:,} rows, and was in {profile.missing_share:.0%} at fit. "
                "Check how the table was made"
            )
        if 2 * unexpected <= present or not _is_unlikely(unexpected, present, profile.outlier_share):
            return ""
        if isinstance(column, NumberColumn):
            return _other_unit(column, profile, pieces(column), rows)
        if (
            isinstance(column, CategoryColumn)
            and profile.category_shares
            and unexpected >= _NEARLY_ALL * present
        ):
            return _other_categories(column, profile, pieces(column), rows)
        return ""


def _is_unlikely(odd: int, rows: int, share_at_fit: float) -> bool:
    """Whether the odd cells are well above their share at fit, and too many for chance."""
    if odd <= rows * min(share_at_fit + 0.25, (1 + share_at_fit) / 2):
        return False
    return bool(bdtrc(odd - 1, rows, max(share_at_fit, _LEAST_SHARE)) < _CHANCE)


def _other_unit(column: NumberColumn, profile: Profile, pieces: Iterator[Any], rows: int) -> str:
    chunks = (column.reader.read(piece, {}) for piece in pieces)
    outliers = np.concatenate([x[_is_outlier(x, profile.low, profile.high, profile.tiny)] for x in chunks])
    values, span = np.unique(outliers), profile.highest - profile.lowest
    first, last = float(values[0]), float(values[-1])
    in_range = profile.lowest - span / 100 <= first and last <= profile.highest + span / 100
    is_tail = in_range and len(values) <= profile.outliers  # as in the largest of the training rows
    is_one_group = profile.repeats and len(values) == 1
    are_new_ids = profile.consecutive and last - first <= 2 * span and not (values % 1).any()
    if is_tail or is_one_group or (are_new_ids and first > profile.highest):
        return ""
    now, then = (
        " to ".join(show(end, column.kind) for end in ends)
        for ends in ((first, last), (profile.lowest, profile.highest))
    )
    return (
        f"is on another scale in {len(outliers):,} of {rows:,} rows: {now}, and {then} at fit. Check its unit"
    )


def _other_categories(column: CategoryColumn, profile: Profile, pieces: Iterator[Any], rows: int) -> str:
    new: Counter[str] = Counter()
    for piece in pieces:
        cells = read_cells(piece).coded()
        for value, count in zip(cells.values, np.bincount(cells.codes).tolist()):
            if column.reader.read_cell(value, {}) == len(column.categories):
                new[category_of(value) or ""] += count
    known = [category for category in column.categories if category]
    # Renamed categories are about as many as the old ones. A new group, or a fold of groups, has fewer.
    expected = sum(1 - (1 - share) ** new.total() for share in profile.category_shares)
    if len(new) < min(2, len(known)) or len(new) <= 0.75 * expected:
        return ""
    new_forms, known_forms = ({re.sub(r"\d+", "0", text) for text in texts} for texts in (new, known))
    if new_forms <= known_forms:  # numbered IDs, such as site7 after site3
        return ""
    return (
        f"has categories that fit did not see in {new.total():,} of {rows:,} rows, such as "
        f"{list(new)[:3]!r:.200}; it knows {known[:3]!r:.200}. Spell them as at fit, or fit again"
    )


def judge_findings(name: Any, column: NumberColumn, findings: Findings) -> str:
    """Raises a ValueError for a cell that cannot be read. Describes a change of time zone or of locale."""
    reader: Any = column.reader
    for kind in WAY_OUT:
        if cells := findings.get(f"ambiguous {kind}"):
            raise AmbiguousColumnError(name, kind, cells[0])
    for problem in ("other order", "other unit", "word"):
        if problem in findings and problem not in reader.ignores:
            fitted = f"{column.kind}s"
            way_out = "numbers" if column.kind == "number" else "dates, or to text such as '2024-01-31'"
            if problem == "other order":
                fitted += f" with {_ORDERS[stated_convention('date') or reader.convention]}"
            raise ValueError(
                f"Column {name!r} was fitted as {fitted}, but holds {findings[problem]!r:.300}. "
                f"Convert those to {way_out}, or to missing values."
            )
    if "other mark" in findings and "two marks" in findings:
        return (
            f"has another decimal mark than at fit, as in {findings['other mark'][0]!r}, so "
            f"{findings['two marks'][0]!r} would be misread. {WAY_OUT['number']}"
        )
    return next((change for problem, change in _ZONE_CHANGES.items() if problem in findings), "")
