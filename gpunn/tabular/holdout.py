"""Which rows each member of a table model holds out."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from gpunn.columns.columns import FEW_CATEGORIES, Columns, Numbers
from gpunn.data.arrays import to_host
from gpunn.program.parameters import Array
from gpunn.tabular.recipe import LONG_TABLE

FEWEST_ROWS = 30  # with fewer, none can be spared
FEWEST_TO_CHOOSE = 10  # held-out rows, to pick an epoch or a weight by
NEVER = -1  # the fold of a row that every member trains on
FOLDS, _LARGEST_FOLD = 10, 20_000
_DISTINCT_SHARE = 0.9  # of a column's values, for it to be a row's own number
_MOST_DISAGREEMENT = 0.1  # among the targets of rows that differ only in such numbers, over that by chance
_BEYOND_CHANCE = 10  # times as many equal rows as independent columns would give


def read_groups(groups: Any, rows: int) -> Array:
    """Each row's group as a number from 0."""
    values = np.asarray(to_host(groups), object if isinstance(groups, list | tuple) else None)
    if values.shape not in ((rows,), (rows, 1)):
        given = f"is {groups!r}" if values.ndim == 0 else f"has shape {values.shape}"
        raise ValueError(f"groups {given}, but X has {rows} rows. Give one value a row, such as X['shop'].")
    numbers: dict[Any, int] = {}
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values.ravel().tolist()])
    for value, code in numbers.items():
        if value is None or type(value).__name__ == "NAType" or value != value:
            raise ValueError(f"groups is blank at row {np.argmax(codes == code)}. Give every row a group.")
    return codes


def copies(columns: Columns, targets: Array) -> Array:
    """A number for each row, which only its copies share. A copy may have a row number of its own."""
    targets = np.nan_to_num(targets.reshape(columns.rows, -1))
    used = {position: one for position, one in columns.used.items() if not _may_number_rows(one)}
    if 0 < len(used) < len(columns.used):
        others = replace(columns, used=used)
        _, first, ids = np.unique(others.row_ids(), return_index=True, return_inverse=True)
        repeats = np.flatnonzero(first[ids] != np.arange(columns.rows))
        shuffled = np.random.default_rng(0).permutation(columns.rows)
        found, by_chance = (
            (targets != targets[rows]).any(axis=1)[repeats].sum() for rows in (first[ids], shuffled)
        )
        # Unless those rows have the same targets, the numbers may be what tells them apart.
        if found < _MOST_DISAGREEMENT * by_chance:
            columns = others
    return _equal_rows(columns, targets)


def _may_number_rows(column: Any) -> bool:
    if not isinstance(column, Numbers) or (column.values != np.floor(column.values)).any():
        return False
    values, counts = np.unique(column.values, return_counts=True)
    # The numbers may start again with each of the files that a table was joined from.
    restarts = len(values) > FEW_CATEGORIES and (np.diff(values) == 1).all() and (np.diff(counts) <= 0).all()
    return bool(restarts or len(values) >= _DISTINCT_SHARE * len(column.values))


def _equal_rows(columns: Columns, targets: Array) -> Array:
    """Equal rows are no copies if their targets differ, or if the table has so few different values that they
    match by chance: new rows will match them too, and a member that held them all out could not learn them.
    """
    rows = columns.rows
    _, first, ids, counts = np.unique(
        columns.row_ids(), return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == rows:
        return ids
    disagreements = np.bincount(ids, (targets != targets[first[ids]]).any(axis=1))
    by_chance = rows * np.exp(columns.log_chances()[first])
    copied = (disagreements == 0) & (counts > _BEYOND_CHANCE * by_chance)
    return np.where(copied[ids], first[ids], np.arange(rows))


def _joined(first: Array, second: Array) -> Array:
    """A number for each row, which it shares with all that either numbering links it to."""
    second = second + first.max() + 1
    links = sparse.coo_array((np.ones(len(first), bool), (first, second)), (second.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][first]


def assign_folds(copied: Array, groups: Array, classes: Array, generator: np.random.RandomState) -> Array:
    """Each row's fold. A group, or the copies of a row, stay together, and each class is spread evenly."""
    together = copied
    if groups is not None:
        if len(np.unique(groups)) < 2:
            raise ValueError("groups has one group, so none can be held out. Give several, or leave it out.")
        together = _joined(groups, copied)
        if len(np.unique(together)) < min(FOLDS, len(np.unique(groups))):
            together = groups  # copies chain most groups into one
    _, first, units, sizes = np.unique(together, return_index=True, return_inverse=True, return_counts=True)
    # A twentieth of a long table is enough to choose by, and leaves more to learn from. Groups may be few.
    least = 2 * FOLDS if len(units) >= LONG_TABLE and groups is None else FOLDS
    count = min(len(first), max(least, len(units) // _LARGEST_FOLD))
    if len(units) >= FEWEST_ROWS:  # a short table overfits badly unless each fold can pick its epoch
        count = min(count, len(units) // FEWEST_TO_CHOOSE)
    order = generator.permutation(len(first))
    if classes is not None:
        order = order[np.argsort(classes[first[order]], kind="stable")]
    folds = np.empty(len(first), np.intp)
    folds[order] = np.arange(len(first)) % count
    # The members take the first folds, so a fold with most of the rows, which they need, comes last.
    is_huge = np.bincount(folds, sizes) > len(units) / 2
    return np.argsort(np.argsort(is_huge, kind="stable"))[folds[units]]


def held_out_folds(folds: Array, wanted: int, classes: Array) -> Array:
    """`folds`, numbered anew: at most `wanted` of them, and NEVER for the other rows.

    A class that lies in one fold alone is never held out, since that fold's members would not know it.
    """
    if len(folds) < FEWEST_ROWS:
        return np.full(len(folds), NEVER)
    sizes = np.bincount(folds)
    chosen = (folds < wanted) & (sizes[folds] <= len(folds) / 2)
    if classes is not None:
        pairs = np.unique(classes.astype(np.int64) * len(sizes) + folds)
        chosen &= np.bincount(pairs // len(sizes))[classes] > 1
    result = np.full(len(folds), NEVER)
    result[chosen] = np.unique(folds[chosen], return_inverse=True)[1]
    return result
