"""Measuring how much larger the errors are for a later row, a new category, or a number out of range."""

from __future__ import annotations

import time
from dataclasses import replace

import numpy as np

from gpunn.columns.columns import FEW_CATEGORIES, Categories, Numbers
from gpunn.columns.subsets import at_most, inputs_for
from gpunn.program.parameters import Array
from gpunn.tabular import explaining, holdout
from gpunn.tabular.adjustment import scaled_inputs, spreads_from_centre
from gpunn.tabular.backtest import Backtest
from gpunn.tabular.intervals import Intervals, Widening, error_growth
from gpunn.tabular.learning import Options, TrainingTable
from gpunn.tabular.model import TableModel
from gpunn.tabular.trials import TrialFit, can_train_on

_MEASURED_COVERAGE = 0.9
_SAMPLED_ROWS, _EXPLAINED_ROWS = 500, 100
_MOST_TRIALS, _LEAST_IMPORTANCE = 2, 0.02  # of the ID columns that get a trial of their own
_TRIAL_ROWS, _TESTED_SHARE, _TIME_SHARE = 12_000, 1 / 3, 0.5


def measure_widening(
    model: TableModel, table: TrainingTable, inputs: Array, backtest: Backtest | None, options: Options
) -> Widening:
    """`inputs` are those of the training rows."""
    intervals, rows = model.intervals, at_most(np.arange(len(table)), _SAMPLED_ROWS, options.generator)
    assert intervals
    sample = table.rows_of(rows)
    places, time_position = scaled_inputs(model.encoder), backtest and backtest.choices.position
    places.pop(time_position, None)  # type: ignore[arg-type]
    new_inputs = _inputs_of_known_values(model, table)
    factors = {
        position: _factors(intervals, _errors_without_category(model, sample, inputs[rows], position))
        for position in new_inputs
    }
    ids = [p for p in new_inputs if p != time_position and _is_id(model, table, p)]
    for position in sorted(ids, key=lambda p: -model.importances[p])[:_MOST_TRIALS]:
        found = _factors(intervals, _errors_of_new_ids(table, position, options))
        factors[position] = np.maximum(factors[position], found)

    later, horizon = np.ones(table.head.targets), 1.0
    if backtest and model.trend:
        (column,) = (one for one in model.encoder.layout.numbers if one.position == time_position)
        horizon = backtest.ahead.max() / next(iter(column.parts.values())).spread
        growth = error_growth(backtest.ahead / backtest.ahead.max())[:, None]
        later = _factors(intervals, backtest.scaled_errors, growth)
    elif backtest and (position := backtest.choices.position) in factors:  # a later period is a new category
        factors[position] = np.maximum(factors[position], _factors(intervals, backtest.scaled_errors))

    ends = [(inputs[:, place].min(), inputs[:, place].max()) for place in places.values()]
    return Widening(
        later,
        float(horizon),
        [new_inputs[position] for position in factors],
        np.reshape(list(factors.values()), (-1, len(later))),
        np.array(list(places.values()), np.int64),
        np.reshape(ends, (-1, 2)).T.astype(np.float32),
        _slopes(model, inputs[rows[:: 1 + len(rows) // _EXPLAINED_ROWS]], places),
    )


def _factors(intervals: Intervals, scaled_errors: Array, growth: Array = 1.0) -> Array:
    """For each target, the f for which an interval 1 + (f − 1) × growth times as wide holds these errors."""
    factors = np.ones(len(intervals.errors))
    if scaled_errors is None or min(map(len, intervals.errors)) < 2:
        return factors
    middle = intervals.middles
    below, above = (intervals.quantiles(_MEASURED_COVERAGE) - middle[:, None]).T
    away = scaled_errors - middle
    reach = np.where(away < 0, below, above)
    with np.errstate(divide="ignore", invalid="ignore"):
        needed = 1 + (np.abs(away / reach) - 1) / growth
    for target, own in enumerate(needed.T):
        if len(own := own[np.isfinite(own)]):
            factors[target] = max(1, np.quantile(own, _MEASURED_COVERAGE, method="weibull"))
    return factors


def _inputs_of_known_values(model: TableModel, table: TrainingTable) -> dict[int, Array]:
    """For each column of categories or of numeric codes, the inputs that are all 0 for a new value."""
    found: dict[int, list[int]] = {}
    for place, one in enumerate(model.encoder.inputs):
        is_code = one.block == "value_encoding" and one.part == "value"
        is_code = is_code and not (np.modf(table.columns.used[one.position].values)[0] > 0).any()
        if is_code or one.block in ("one_hot", "target_encoding"):
            found.setdefault(one.position, []).append(place)
    return {position: np.array(places, np.int64) for position, places in found.items()}


def _errors_without_category(model: TableModel, table: TrainingTable, inputs: Array, position: int) -> Array:
    """The scaled errors of these rows if their category were new. That takes no training."""
    column, rows = table.columns.used[position], np.arange(len(table))
    if not isinstance(column, Categories) or model.importances[position] < _LEAST_IMPORTANCE / 4:
        return None
    new = replace(column, values=np.full_like(column.values, len(column.reader.categories)))
    changed = inputs_for(
        model.encoder, replace(table.columns, used=table.columns.used | {position: new}), rows
    )
    # The other inputs stay cross-fitted, so that no row sees its own target.
    inputs = np.where(changed == inputs_for(model.encoder, table.columns, rows), inputs, changed)
    return model.scaled_errors(inputs, table.data.targets)


def _is_id(model: TableModel, table: TrainingTable, position: int) -> bool:
    column = table.columns.used[position]
    has_many = isinstance(column, Numbers) or len(column.reader.categories) > FEW_CATEGORIES  # type: ignore[union-attr]
    return has_many and model.importances[position] >= _LEAST_IMPORTANCE


def _errors_of_new_ids(table: TrainingTable, position: int, options: Options) -> Array:
    """Other columns may tell who a row is about as well, so only a fit without those IDs shows the errors."""
    if time.perf_counter() >= options.deadline:
        return None
    generator = options.generator
    distinct, ids = np.unique(table.columns.used[position].values, return_inverse=True)
    ranks = generator.permutation(len(distinct))[ids] / len(distinct)
    # A long table loses whole IDs, so that each of the others keeps its rows. It keeps enough of them, too.
    kept = max(_TRIAL_ROWS / len(table), 5 * FEW_CATEGORIES / len(distinct))
    trained = np.flatnonzero((ranks >= _TESTED_SHARE) & (ranks < _TESTED_SHARE + kept))
    tested = np.flatnonzero(ranks < _TESTED_SHARE)
    if len(trained) < holdout.FEWEST_ROWS or len(tested) < holdout.FEWEST_TO_CHOOSE:
        return None
    subset = replace(table.subset(at_most(trained, _TRIAL_ROWS, generator)), groups=None)
    if not can_train_on(subset):
        return None
    others = table.rows_of(at_most(tested, _TRIAL_ROWS // 3, generator))
    trial = TrialFit(subset, others, options, generator.randint(2**31 - 1), _TIME_SHARE)
    return trial.model.scaled_errors(trial.inputs, others.data.targets)


def _slopes(model: TableModel, inputs: Array, places: dict[int, int]) -> Array:
    """How much each number moves each target for one spread of its own, on average: (numbers, targets)."""
    outputs = model.ensemble.head.outputs
    inputs = np.resize(inputs, (max(len(inputs), 4 * outputs), inputs.shape[1]))
    chosen = np.arange(len(inputs)) % outputs
    shares = explaining.shares(model.ensemble, model.encoder, model.mean_inputs, inputs, chosen, "cpu", 4)
    own = list(places.values())
    moves = np.abs(spreads_from_centre(inputs[:, own]) - spreads_from_centre(model.mean_inputs[own]))
    by_target = chosen[:, None] == np.arange(outputs)
    return np.abs(shares[:, list(places)]).T @ by_target / (moves.T @ by_target).clip(1e-6)
