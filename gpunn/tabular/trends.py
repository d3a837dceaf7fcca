"""The ways in which a table model could go on after the last time that it was trained on."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpunn.columns.fitted import YEAR
from gpunn.columns.time_zones import DAY
from gpunn.program.parameters import Array
from gpunn.tabular.adjustment import Trend, scaled_inputs, spreads_from_centre
from gpunn.tabular.learning import TrainingTable
from gpunn.tabular.model import TableModel, TimeChoices
from gpunn.training.ensemble import Ensemble

_FITTED_ROWS, _COMPARED_ROWS = 10_000, 500
_RECENT_TIMES = np.linspace(0.88, 0.99, 9)  # quantiles


def is_plausible(times: Array) -> Array:
    """False for a missing time, and for a rare one far from all others, as a mistyped year is."""
    known = times[np.isfinite(times)]
    if not len(known):
        return np.zeros(times.shape, bool)
    low, high = np.quantile(known, 0.01, method="higher"), np.quantile(known, 0.99, method="lower")
    reach = (high - low) or np.finfo(float).max / 4
    return (times >= low - reach) & (times <= high + reach)


def fit_trends(
    model: TableModel, table: TrainingTable, inputs: Array, choices: TimeChoices
) -> Iterator[tuple[str, Trend | None]]:
    """With their names, level first. `inputs` are those of the model's training rows.

    A trend is the line through the targets, less what the model says they would be at the trend's start.
    """
    place, head, y = scaled_inputs(model.encoder).get(choices.position), table.head, table.data.targets
    if place is None:
        yield "level", None
        return
    signs = model.ensemble.states[0].architecture.monotonic
    sign = signs[place] if signs else 0  # a constraint on the time holds after its last value too
    plausible = np.flatnonzero(is_plausible(spreads_from_centre(inputs[:, place])))
    order = plausible[np.argsort(inputs[plausible, place], kind="stable")]
    start = _start(model, inputs, order, place, choices.starts_at_last or sign != 0, choices.has_seasons)
    zeros = np.zeros(head.outputs)
    level = Trend(place, float(inputs[order[-1], place]), start, zeros, zeros)
    yield "level", level
    if not head.can_scale:
        return

    rows = order[_spread_over(len(order), _FITTED_ROWS)]
    outputs, ahead = _outputs_at(start, model, inputs[rows]), level.since(start[place], inputs[rows])
    weights = ~np.isnan(y[rows]) * (1.0 if table.data.weights is None else table.data.weights[rows, None])
    differences = np.nan_to_num(y[rows] - outputs)

    def slopes(base: Array) -> Array:
        found = _slopes(base, ahead, differences, weights)
        return np.where(found * sign < 0, 0.0, found)

    if head.can_centre:  # a line could reach 0, which the other losses cannot score
        yield "linear", level._replace(slope=slopes(np.ones(outputs.shape)))
    if not head.can_centre or not (sign or (y < 0).any()):
        yield "proportional", level._replace(growth=slopes(outputs))


def _spread_over(rows: int, most: int) -> Array:
    return np.unique(np.linspace(0, rows - 1, most).astype(np.intp))


def _outputs_at(start: Array, model: TableModel, inputs: Array) -> Array:
    inputs = np.where(np.isnan(start), inputs, start)
    return model.ensemble.map(Ensemble.outputs, inputs, "cpu").astype(np.float64)


def _start(
    model: TableModel, inputs: Array, order: Array, place: int, is_last: bool, has_seasons: bool
) -> Array:
    """The last time has quirks that may not last. A typical one predicts most like all the recent ones."""
    position = model.encoder.sources[place]
    (column,) = (one for one in model.encoder.layout.numbers if one.position == position)
    parts = {"value", "time", "day"}
    # Until a season has come round again, it only tells the time.
    if not has_seasons or (column.profile and column.profile.highest - column.profile.lowest < YEAR * DAY):
        parts |= {"time_of_year", "day_of_year"}
    own = [one.position == position and one.part in parts for one in model.encoder.inputs]
    rows = order[-1:] if is_last else order[(_RECENT_TIMES * len(order)).astype(np.intp)]
    starts = inputs[rows]
    starts[:, model.encoder.blocks["value_encoding"]] = 0  # as for any new value
    starts = np.where(own, starts, np.nan).astype(np.float32)
    sample = inputs[order[_spread_over(len(order), _COMPARED_ROWS)]]
    outputs = np.array([_outputs_at(start, model, sample) for start in starts])
    return starts[np.abs(outputs - np.median(outputs, axis=0)).sum(axis=(1, 2)).argmin()]


def _slopes(base: Array, ahead: Array, differences: Array, weights: Array) -> Array:
    """For each target, the b of differences ≈ base × (a + b × ahead), by least squares."""
    slopes = []
    for own, difference, root in zip(base.T, differences.T, np.sqrt(weights).T):
        terms = (root * own)[:, None] * np.column_stack([np.ones(len(own)), ahead])
        slopes.append(np.linalg.lstsq(terms, root * difference)[0][1])
    return np.array(slopes)
