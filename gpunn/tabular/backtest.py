"""Rows in time order: a quick fit on the earlier ones is tested on the latest.

That gives the score and the errors to expect of later rows, and chooses a trend and the weight of old rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.columns.columns import Columns, Numbers
from gpunn.columns.subsets import at_most
from gpunn.columns.table import positions_by_key
from gpunn.program.parameters import Array
from gpunn.tabular import holdout
from gpunn.tabular.learning import Options, TrainingTable
from gpunn.tabular.model import HeldOutScore, TableModel, TimeChoices
from gpunn.tabular.trends import fit_trends, is_plausible
from gpunn.tabular.trials import TrialFit, can_train_on

_FEWEST_ROWS = 50
_FEWEST_DATES, _SORTED_SHARE = 5, 0.95  # for "auto": of the steps between different dates that go one way
_TESTED_SHARE = 0.2
_MOST_TRAINED, _MOST_TESTED = 60_000, 20_000
_PERIODS = 10  # into which the tested rows are split, to see whether a gain is steady
_HALF_LIVES = (1 / 3, 1 / 10)  # of a row's weight, as shares of the rows
_LEAST_GAIN = 0.03  # of the loss. Less may be chance.
_SHARED_DOUBT = 1.6  # with it, one stretch of a random walk gives about the right coverage for the next
_TIME_SHARE = 0.12  # of what is left of max_time, for each trial


class Backtest(NamedTuple):
    choices: TimeChoices
    score: HeldOutScore
    scaled_errors: Array  # to expect of a regressor's later rows, (tested rows, targets)
    ahead: Array  # how far each tested row lay past the trial's last time, in the time's own units


def find_time(columns: Columns, time: Any) -> int | None:
    """The position of the column that `time` stands for."""
    if time is None:
        return None
    if time == "auto":
        return next((position for position in columns.used if _is_sorted_date(columns, position)), None)
    names = columns.names or []
    known = positions_by_key(names, columns.width)
    if isinstance(time, bool) or time not in known:
        choices = f"one of {names[:20]}" if names else f"a position from 0 to {columns.width - 1}"
        raise ValueError(f"time={time!r} is no column of X. Give {choices}; or use time=None.")
    if reason := columns.left_out.get(known[time]):
        raise ValueError(f"time={time!r} cannot order the rows: {reason}. Give a column of dates or numbers.")
    return known[time]


def _is_sorted_date(columns: Columns, position: int) -> bool:
    """Upwards or downwards, and perhaps starting again for each shop or patient."""
    column = columns.used[position]
    if not isinstance(column, Numbers) or column.reader.kind != "date":
        return False
    known = column.values[np.isfinite(column.values)]
    steps = np.diff(known)
    if 2 * len(known) < columns.rows or len(np.unique(known)) < _FEWEST_DATES:
        return False
    return bool(max((steps > 0).sum(), (steps < 0).sum()) >= _SORTED_SHARE * np.count_nonzero(steps))


def _times(columns: Columns, position: int) -> Array:
    """With NaN where it is missing. Words, such as the names of periods, count in the order of the rows."""
    column = columns.used[position]
    if isinstance(column, Numbers):
        return np.where(is_plausible(column.values), column.values, np.nan)
    runs = np.cumsum(np.append(0, column.values[1:] != column.values[:-1]))
    if runs[-1] >= len(np.unique(column.values)):
        raise ValueError(
            f"time={columns.name(position)!r} is read as categories, and the rows are not sorted by it, so "
            "its order is unknown. Sort the rows from the earliest on, or give dates or numbers."
        )
    return runs.astype(float)


def with_recency(table: TrainingTable, position: int, half_life: float | None) -> TrainingTable:
    """Age is counted in rows, so that a gap or a mistyped year does not take the weight from all others."""
    if half_life is None:
        return table
    times = _times(table.columns, position)
    known = np.sort(times[~np.isnan(times)])
    ages = np.where(np.isnan(times), 0.5, 1 - known.searchsorted(times, "right") / len(known))

    def weighted(weights: Array) -> Array:
        weights = 0.5 ** (ages / half_life) * (1 if weights is None else weights)
        return weights / weights.mean()

    data = table.data
    return replace(
        table,
        data=data._replace(sample_weights=weighted(data.sample_weights), weights=weighted(data.weights)),
    )


def _split(
    table: TrainingTable, times: Array, generator: np.random.RandomState
) -> tuple[Array, Array] | None:
    """The earlier rows and the latest ones. Rows of one time, or of one group, are on one side."""
    distinct, counts = np.unique(times[~np.isnan(times)], return_counts=True)
    if len(table) < _FEWEST_ROWS or len(distinct) < 3:
        return None
    later = counts[::-1].cumsum()[::-1][2:]  # two times at least are trained on
    misses = np.abs(np.log(later / (_TESTED_SHARE * counts.sum())))
    is_late = times >= distinct[2 + misses.argmin()]
    early, late = ~is_late, is_late
    if table.groups is not None:
        groups = generator.permutation(np.unique(table.groups[is_late]))
        is_new = ~np.isin(table.groups, table.groups[early])
        if 2 * (is_new & is_late).sum() < is_late.sum():
            is_new |= np.isin(table.groups, groups[: math.ceil(len(groups) / 3)])
        early, late = early & ~is_new, late & is_new
    if early.sum() < holdout.FEWEST_ROWS or late.sum() < holdout.FEWEST_TO_CHOOSE:
        return None
    if table.groups is not None and len(np.unique(table.groups[early])) < 2:
        return None
    return (
        at_most(np.flatnonzero(early), _MOST_TRAINED, generator),
        at_most(np.flatnonzero(late), _MOST_TESTED, generator),
    )


def backtest(table: TrainingTable, position: int, options: Options) -> Backtest | None:
    """None if the rows are too few for it, and the user did not ask for it."""
    times = _times(table.columns, position)
    split = _split(table, times, options.generator)
    early = split and table.subset(split[0])
    if not split or not early or not can_train_on(early) or position not in early.columns.used:
        if options.time == "auto":
            return None
        raise ValueError(
            f"time={options.time!r} leaves too little for a backtest, which needs {_FEWEST_ROWS} rows, three "
            f"different times, and every target among the earlier rows. Give more rows, or use time=None."
        )
    tested = table.rows_of(late := split[1][np.argsort(times[split[1]], kind="stable")])
    seed = options.generator.randint(2**31 - 1)

    def attempt(half_life: float | None) -> _Attempt:
        trial = TrialFit(with_recency(early, position, half_life), tested, options, seed, _TIME_SHARE)
        return _with_best_trend(trial, position, half_life)

    best = attempt(None)
    for half_life in _HALF_LIVES:
        if not (other := attempt(half_life)).beats(best):
            break
        best = other
    trial, model = best.trial, best.model
    score = trial.learner.score(options.monitor, model.outputs(trial.inputs, "cpu"), tested.data)
    errors = model.scaled_errors(trial.inputs, tested.data.targets)
    errors = None if errors is None else errors * _doubt(errors)
    return Backtest(best.choices, score, errors, times[late] - np.nanmax(times[split[0]]))


def _periods(rows: int) -> list[Array]:
    return np.array_split(np.arange(rows), _PERIODS)


def _doubt(errors: Array) -> Array:
    """For each target, the factor by which the next errors may well be larger than these.

    An error that neighbouring rows share, as when the whole market moves, was in effect seen only once.
    """
    errors = np.nan_to_num(errors)
    products = [
        errors[rows].sum(axis=0) ** 2 - np.square(errors[rows]).sum(axis=0) for rows in _periods(len(errors))
    ]
    pairs = len(errors) * max(1, len(errors) / _PERIODS - 1)
    shared = np.sum(products, axis=0) / pairs / np.square(errors).mean(axis=0).clip(1e-300)
    return np.sqrt(1 + shared.clip(0, 1) * (_SHARED_DOUBT**2 - 1))


class _Attempt(NamedTuple):
    trial: TrialFit
    model: TableModel  # the trial's, with a trend
    choices: TimeChoices
    losses: Array  # in each period of the tested rows

    def beats(self, other: _Attempt) -> bool:
        """Clearly, and not only in a period or two, whose rows may all share one accident."""
        gains = other.losses - self.losses
        error = gains.std(ddof=1) / math.sqrt(len(gains))
        return bool(gains.mean() > max(_LEAST_GAIN * abs(other.losses.mean()), 2 * error))


def _with_best_trend(trial: TrialFit, position: int, half_life: float | None) -> _Attempt:
    """Staying level at a typical recent time is kept, unless another way beats it."""
    data = trial.tested.data

    def try_trends(choices: TimeChoices) -> Iterator[_Attempt]:
        for name, trend in fit_trends(trial.model, trial.learner.table, trial.learner.inputs, choices):
            model = replace(trial.model, trend=trend)
            outputs = model.outputs(trial.inputs, "cpu")
            losses = [trial.learner.loss(outputs[rows], data.take(rows)) for rows in _periods(len(outputs))]
            yield _Attempt(trial, model, choices._replace(trend=name), np.array(losses))

    # What looked like seasons may have been the wandering of a few years.
    choices = TimeChoices(position, half_life)
    seasonal, flat = (
        next(try_trends(choices._replace(has_seasons=has))).losses.mean() for has in (True, False)
    )
    choices = choices._replace(has_seasons=not flat < seasonal - _LEAST_GAIN * abs(seasonal))
    attempts = [*try_trends(choices), *try_trends(choices._replace(starts_at_last=True))]
    better = [one for one in attempts if one.beats(attempts[0])]
    return min(better, key=lambda one: one.losses.mean(), default=attempts[0])
