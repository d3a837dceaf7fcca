"""A table model's whole fit: hold rows out, encode, train the members, weight them, and judge the result."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpunn.engines.choice import compiling
from gpunn.layers.architecture import Array
from gpunn.tables import explaining, holdout, intervals, recipe
from gpunn.tables.columns import read_columns
from gpunn.tables.fitting import Targets, fit_encoder
from gpunn.tables.members import Examples, Fold, Member, Training, architecture_for
from gpunn.tables.mixture import Mixture, greedy_weights
from gpunn.tables.model import TableModel, Validation
from gpunn.tables.monitor import Monitor
from gpunn.tables.outcome import Outcome
from gpunn.tables.table import Table

_MOST_FOLDS = 5  # held out, of ten or more on most tables; the other rows teach the encoder and the intervals
_EXPLAINED_ROWS, _NOISE_ROWS = 200, 20_000
_TRAINING_SHARE = 0.85  # of the time that the encoding leaves
# Compiled code halves the time of these small networks, but a machine's first fit spends seconds on it.
_WORTH_COMPILING, _SECONDS_TO_COMPILE = 5000, 15  # rows × members, and the least max_time
_TIE_BREAK = 1e-9  # of the loss, since a score such as the accuracy often stands still


class Data(NamedTuple):
    """Some rows of the user's X, with what is known of their targets."""

    X: Any
    rows: Array  # their positions in X
    y: Array  # class numbers, indicators, or quantities in their own units
    targets: Array  # as the members learn them
    sample_weights: Array  # or None
    weights: Array  # in the loss, so with those of the classes; or None

    def take(self, rows: Array) -> Data:
        return Data(self.X, *(None if part is None else part[rows] for part in self[1:]))


@dataclass(frozen=True)
class Options:
    owner: str  # the estimator's name, for messages
    effort: str
    members: int
    monitor: Any
    seconds: float  # max_time
    deadline: float  # a time of `perf_counter`
    device: str
    generator: np.random.RandomState


class Learner:
    def __init__(
        self, outcome: Outcome, data: Data, given: Data | None, groups: Array, options: Options
    ) -> None:
        """Does all that comes before training. `given` are the user's own validation rows."""
        self._outcome, self._options, self._data = outcome, options, data
        self._designs = recipe.designs(options.effort, options.members, len(data.rows))
        self._encode(groups, 0 if given else min(_MOST_FOLDS, options.members // len(self._designs)))
        self._hold_out(given)
        self._bias = outcome.best_logits(data.targets, data.weights)
        held, constant = self._held_data, outcome.activate(self._bias[None])
        self._monitor = None
        if len(held.rows) > 1:
            self._monitor = Monitor(
                options.monitor, outcome, held.y, held.sample_weights, held.X, held.rows, constant
            )
        self._members = self._plan_members()
        self.training = Training(self._members, self._examples, self._held_out, self._bias, options.device)

    def _encode(self, groups: Array, wanted_folds: int) -> None:
        """The folds come first, since what the encoder learns from y must respect them."""
        data, options, table = self._data, self._options, Table(self._data.X)
        columns = read_columns(table, slice(None) if len(data.rows) == table.rows else data.rows)
        classes = self._outcome.class_numbers(data.targets)
        copies = holdout.copies(columns.row_ids(), data.y, columns.log_chances)
        folds = holdout.assign_folds(copies, groups, classes, options.generator)
        self._fold_of_row = holdout.held_out_folds(folds, wanted_folds, classes)
        self._never_held_out = np.flatnonzero(self._fold_of_row == holdout.NEVER)

        weights = np.ones(len(folds)) if data.sample_weights is None else data.sample_weights
        values = self._outcome.for_encoder(data.targets, weights)
        targets = Targets(values, weights, folds % holdout.FOLDS, self._fold_of_row == holdout.NEVER)
        has_ramps = any(design.last_block == "ramps" for design in self._designs)
        bins = recipe.ramp_bins(len(folds), max(1, len(columns.used))) if has_ramps else 0
        self._encoder, inputs = fit_encoder(columns, targets, bins, options.generator.randint(2**31 - 1))
        self._examples = Examples(inputs, data.targets, data.weights)
        self._mean_inputs = inputs.mean(axis=0, dtype=np.float64)

    def _hold_out(self, given: Data | None) -> None:
        """Gather all held-out rows, fold by fold."""
        if given:
            self._held_data, inputs = given, self._encoder.transform(given.X, self._options.owner)[given.rows]
            self._folds = [Fold(None, slice(None))]
        else:
            sizes = np.bincount(self._fold_of_row + 1)
            rows = np.argsort(self._fold_of_row, kind="stable")[sizes[0] :]
            self._held_data, inputs = self._data.take(rows), self._examples.inputs[rows]
            self._folds = [
                Fold(np.flatnonzero(self._fold_of_row != fold).astype(np.int32), slice(*ends))
                for fold, ends in enumerate(pairwise(np.cumsum([0, *sizes[1:]]).tolist()))
            ]
        self._held_out = Examples(inputs, self._held_data.targets, self._held_data.weights)

    def _plan_members(self) -> list[Member]:
        """Each design meets each fold, so that the designs can be compared on the same rows."""
        folds, blocks = (
            [self._watched(fold) for fold in self._folds] or [Fold(None, None)],
            self._encoder.blocks,
        )
        blanks = bool(np.isnan(self._examples.targets).any() or np.isnan(self._held_out.targets).any())
        seeds, members = self._options.generator.randint(2**31 - 1, size=self._options.members), []
        for number, seed in enumerate(seeds.tolist()):
            turn, kind = divmod(number, len(self._designs))
            design = self._designs[kind]
            inputs, scores = blocks[design.last_block].stop, blocks["scores"].stop
            architecture = architecture_for(design, inputs, scores, self._outcome, blanks)
            members.append(Member(design, folds[turn % len(folds)], architecture, seed))
        return members

    def _watched(self, fold: Fold) -> Fold:
        """With the rows that pick its members' epoch, and the way to judge those."""
        rows = fold.held_out or slice(0)
        sizes = [len(self._held_data.rows[one.held_out]) for one in self._folds]
        if min(sizes) < holdout.FEWEST_TO_CHOOSE:
            return Fold(fold.training, None)
        if not self._monitor or self._monitor.is_default or not self._monitor.can_score(rows):
            return fold
        return fold._replace(merit=lambda logits: self._merit(self._outcome.activate(logits), rows))

    def _merit(self, outputs: Array, rows: slice = slice(None)) -> float:
        held = self._held_data.take(rows)
        loss = self._outcome.mean_loss(outputs, held.targets, held.weights)
        if not self._monitor or self._monitor.is_default:
            return -loss
        return float(np.nan_to_num(self._monitor.merit(outputs, rows))) - _TIE_BREAK * loss

    def so_far(self) -> TableModel | None:
        """The members that have begun, weighted alike."""
        states = [member.snapshot() for member in self._members if member.state]
        return self._model(Mixture(states)) if states else None

    def _model(self, mixture: Mixture) -> TableModel:
        outcome, training = self._outcome, self.training
        parts = outcome.classes, outcome.shift, outcome.scale, self._mean_inputs
        return TableModel(self._encoder, mixture, *parts, training.epochs, training.engine)

    def run(self, callback: Callable[[], bool] | None) -> TableModel:
        rows_trained = len(self._data.rows) * len(self._members)
        with compiling(rows_trained >= _WORTH_COMPILING and self._options.seconds >= _SECONDS_TO_COMPILE):
            return self._run(callback)

    def _run(self, callback: Callable[[], bool] | None) -> TableModel:
        options, now = self._options, time.perf_counter()
        self.training.run(now + _TRAINING_SHARE * (options.deadline - now), callback)
        count = len(self._designs)
        teams = [
            team for kind in range(count) if (team := [m for m in self._members[kind::count] if m.state])
        ]
        weights, outputs = self._weigh(teams)
        members = [member for team in teams for member in team]
        shares = np.concatenate([[weight / len(team)] * len(team) for weight, team in zip(weights, teams)])
        mixture = Mixture([member.snapshot() for member in members], shares)
        # One member of each design is enough to say what matters, and how the errors vary.
        quick = Mixture([team[0].snapshot() for team in teams], weights, np.float32)
        sample = self._examples.inputs[options.generator.permutation(len(self._data.rows))[:_EXPLAINED_ROWS]]
        return replace(
            self._model(mixture),
            validation=self._validation(outputs),
            importances=explaining.importances(
                quick, self._encoder, self._mean_inputs, sample, options.device
            ),
            intervals=self._intervals(quick, outputs),
        )

    def _weigh(self, teams: list[list[Member]]) -> tuple[Array, Array]:
        """Each team's weight, and the outputs for the held-out rows from members that never saw them."""
        weights, rows = np.full(len(teams), 1 / len(teams)), len(self._held_data.rows)
        if not rows:
            return weights, None
        candidates = [self._held_out_outputs(team) for team in teams]
        if rows >= holdout.FEWEST_TO_CHOOSE * len(teams):
            weights = greedy_weights(candidates, self._merit)
        return weights, sum(weight * outputs for weight, outputs in zip(weights, candidates))

    def _held_out_outputs(self, team: list[Member]) -> Array:
        """A fold whose members diverged gets the constant, which counts against their design."""
        result = np.tile(self._outcome.activate(self._bias[None]), (len(self._held_data.rows), 1))
        for fold in self._folds:
            if states := [member.snapshot() for member in team if member.fold.training is fold.training]:
                inputs = self._held_out.inputs[fold.held_out]
                result[fold.held_out] = Mixture(states, dtype=np.float32).outputs(
                    inputs, self._options.device
                )
        return result

    def _validation(self, outputs: Array) -> Validation:
        monitor = self._monitor
        if not monitor:
            return Validation(Monitor.name_of(self._options.monitor, self._outcome))
        return Validation(monitor.name, *monitor.scores(outputs), len(outputs))

    def _intervals(self, mixture: Mixture, outputs: Array) -> intervals.Intervals | None:
        if self._outcome.classes is not None or outputs is None:
            return None
        options, errors = self._options, partial(_errors, self._outcome)
        held_out, trained = errors(self._held_out.inputs, outputs, self._held_data.y), None
        rows = options.generator.permutation(self._never_held_out)[:_NOISE_ROWS]
        if len(rows) >= intervals.FEWEST_ROWS and time.perf_counter() < options.deadline:
            inputs = self._examples.inputs[rows]
            trained = errors(inputs, mixture.outputs(inputs, options.device), self._data.y[rows])
        seed = options.generator.randint(2**31 - 1)
        return intervals.fit_intervals(
            trained, held_out, self._encoder.blocks, seed, options.deadline, options.device
        )


def _errors(outcome: Outcome, inputs: Array, outputs: Array, y: Array) -> intervals.Errors:
    return intervals.Errors(inputs, outputs, y - (outcome.shift + outcome.scale * outputs))
