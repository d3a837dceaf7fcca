"""A table model's whole fit: read the columns, backtest, train on all the rows, and adjust the result."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpunn.columns.columns import read_columns
from gpunn.columns.subsets import input_chunks
from gpunn.columns.table import Table
from gpunn.data.heads import Head
from gpunn.data.summary import column_moments
from gpunn.program.parameters import Array
from gpunn.tabular.backtest import backtest, find_time, with_recency
from gpunn.tabular.learning import Learner, Options, TableRows, TrainingTable
from gpunn.tabular.model import TableModel
from gpunn.tabular.situations import measure_widening
from gpunn.tabular.targets import Clipped, clip_outliers
from gpunn.tabular.trends import fit_trends
from gpunn.training.ensemble import Ensemble

_FEWEST_TO_ADD_UP = 20_000  # rows; their mean prediction is then known to under 1% of the predictions' spread


class TableFit:
    def __init__(
        self, head: Head, data: TableRows, given: TableRows | None, groups: Array, options: Options
    ) -> None:
        """Does all that comes before training. `given` are the user's own validation rows."""
        head.check_loss(data.targets)
        self._options, self._has_given = options, given is not None
        self._clipped: list[Clipped] = []
        self._to_add_up = data.targets
        if head.can_scale and head.estimates_mean:
            targets, self._clipped = clip_outliers(data.targets, data.weights)
            data = data._replace(targets=targets)
            given = given and given._replace(targets=clip_outliers(given.targets, given.weights)[0])
            # A huge claim is no error. It must not sway the networks, but all rows share its cost.
            self._to_add_up = self._to_add_up if head.objective.is_for_amounts else targets
        has_missing = any(np.isnan(part.targets).any() for part in (data, given) if part)
        source = Table(data.X)
        columns = read_columns(
            source, slice(None) if len(data.rows) == source.rows else data.rows, options.categorical_features
        )
        self._table = table = TrainingTable(replace(head, ignores_missing=has_missing), data, columns, groups)

        position = None if given and options.time == "auto" else find_time(columns, options.time)
        self._backtest = None if position is None else backtest(table, position, options)
        if self._backtest:
            table = with_recency(table, self._backtest.choices.position, self._backtest.choices.half_life)
        self.learner = Learner(table, given, options)

    def run(self, callback: Callable[[], bool] | None, keep: Callable[[], bool]) -> TableModel:
        return self.learner.run(callback, keep, self._adjusted, self._judged)

    def _adjusted(self, model: TableModel) -> TableModel:
        table, choices = self._table, self._backtest and self._backtest.choices
        if choices:
            trends = dict(fit_trends(model, self.learner.table, self.learner.inputs, choices))
            # The earlier rows may have had no negative target, and so allowed a proportional trend.
            choices = choices if choices.trend in trends else choices._replace(trend="linear")
            model = replace(model, trend=trends[choices.trend], time=choices)
        if model.balance and table.head.estimates_mean:
            balance = model.balance.adding_up(
                *self._totals_to_match(model), by_factor=not table.head.can_centre
            )
            model = replace(model, balance=balance)
        return replace(model, clipped=self._clipped)

    def _totals_to_match(self, model: TableModel) -> tuple[Array, Array, Array]:
        """The outputs, targets and weights of all the rows, or of a random sample if time is short."""
        table, targets, weights = self._table, self._to_add_up, self._table.data.weights
        end = (time.perf_counter() + self._options.deadline) / 2  # the intervals need the other half
        rows = np.random.default_rng(0).permutation(len(table)) if end < math.inf else np.arange(len(table))
        outputs, done = np.empty(targets.shape), 0
        for inputs in input_chunks(model.encoder, table.columns, rows):
            outputs[rows[done : done + len(inputs)]] = model.ensemble.map(Ensemble.outputs, inputs, "cpu")
            done += len(inputs)
            if _FEWEST_TO_ADD_UP <= done < len(rows) and time.perf_counter() > end:
                # The sample may lack the few huge targets, so it is held to the mean of all the rows.
                sample, mean = rows[:done], column_moments(targets, weights).mean
                wanted = np.where(np.isnan(targets[sample]), np.nan, mean)
                return outputs[sample], wanted, None if weights is None else weights[sample]
        return outputs, targets, weights

    def _judged(self, model: TableModel) -> TableModel:
        # The latest rows may lack a class that the score needs.
        if self._backtest and not self._has_given and not np.isnan(self._backtest.score.score):
            model = replace(model, validation=self._backtest.score._replace(is_backtest=True))
        if not model.intervals:
            return model
        widening = measure_widening(model, self._table, self.learner.inputs, self._backtest, self._options)
        return replace(model, intervals=replace(model.intervals, widening=widening))
