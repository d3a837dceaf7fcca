"""Learning from a table: hold rows out, encode, train the members, weight them, and judge the result."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from gpunn.columns import subsets
from gpunn.columns.columns import Columns
from gpunn.columns.fitting import fit_encoder
from gpunn.columns.target_encoding import Targets
from gpunn.data.heads import Head
from gpunn.data.labels import Classes
from gpunn.data.rows import Dataset, Rows
from gpunn.engines.choice import compiling
from gpunn.engines.device import CPU
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.tabular import explaining, holdout, intervals, recipe
from gpunn.tabular.adjustment import Balance
from gpunn.tabular.members import Fold, Member, Training, architecture_for, device_for
from gpunn.tabular.model import HeldOutScore, TableModel
from gpunn.tabular.monitor import Monitor
from gpunn.tabular.monotonic import input_signs, with_increasing_activation
from gpunn.tabular.targets import TargetScaling, for_encoder
from gpunn.tabular.weighting import greedy_weights, last_as_good, last_stage_paid, shrunk
from gpunn.training.ensemble import Ensemble

_MOST_FOLDS = 5  # held out, of ten or more on most tables; the other rows teach the encoder and the intervals
_EXPLAINED_ROWS, _NOISE_ROWS = 200, 20_000
_TRAINING_SHARE = 0.85  # of the time that the encoding leaves
# Compiled code halves the time of these small networks, but a machine's first fit spends seconds on it.
_WORTH_COMPILING, _SECONDS_TO_COMPILE = 5000, 15  # rows × members, and the least max_time
_SHRINKAGES = (1, 0.85, 0.7, 0.55, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002)
_TIE_BREAK = 1e-9  # of the loss, since a score such as the accuracy often stands still


class TableRows(NamedTuple):
    """Some rows of the user's table, before they are encoded."""

    X: Any
    rows: Array  # their positions in X
    targets: Array
    sample_weights: Array  # or None
    weights: Array  # in the loss, so with those of the classes; or None

    def take(self, rows: Array) -> TableRows:
        return TableRows(self.X, *(None if part is None else part[rows] for part in self[1:]))


@dataclass(frozen=True)
class TrainingTable:
    """Rows to learn from, with their columns read."""

    head: Head
    data: TableRows
    columns: Columns
    groups: Array  # or None

    def __len__(self) -> int:
        return len(self.data.rows)

    def rows_of(self, rows: Array) -> TrainingTable:
        used = {i: replace(one, values=one.values[rows]) for i, one in self.columns.used.items()}
        columns = replace(self.columns, rows=len(rows), used=used)
        groups = None if self.groups is None else self.groups[rows]
        return TrainingTable(self.head, self.data.take(rows), columns, groups)

    def subset(self, rows: Array) -> TrainingTable:
        """To train on: it knows nothing of the other rows' categories."""
        return replace(self.rows_of(rows), columns=subsets.take(self.columns, rows))


@dataclass(frozen=True)
class Options:
    owner: str  # the estimator's name, for messages
    effort: str
    members: int
    monitor: Any
    time: Any
    seconds: float  # max_time
    deadline: float  # a time of `perf_counter`
    device: str
    generator: np.random.RandomState
    on_drift: str = "error"
    monotonic_cst: Any = None
    categorical_features: Any = None


class Learner:
    def __init__(self, table: TrainingTable, given: TableRows | None, options: Options) -> None:
        """Does all that comes before training. `given` are the user's own validation rows."""
        head, data, groups = table.head, table.data, table.groups
        self.table, self._head, self._options, self._data, self._given = table, head, options, data, given
        self._scaling = TargetScaling.of(head, data.targets, data.weights)
        self._bias, self._constant = self._scaling.best_constant(head, data.targets, data.weights)
        self._recipes = recipe.recipes(
            options.effort, options.members, len(data.rows), max(1, len(table.columns.used))
        )
        self._encode(groups, 0 if given else min(_MOST_FOLDS, options.members // len(self._recipes)))
        self._hold_out(given)
        self._monitor = self._monitor_of(options.monitor, self._held_data)
        self._members = self._plan_members([self._watched(fold) for fold in self._folds], options.members)
        self._device = device_for(options.device, self._members, len(data.rows), options.seconds)
        self.training = Training(self._members, self._rows, self._held_out, self._bias, self._device)

    @property
    def inputs(self) -> Array:
        """Of the training rows. None of them sees its own target."""
        return self._rows.X

    def _monitor_of(self, monitor: Any, data: TableRows) -> Monitor | None:
        if len(data.rows) < 2:
            return None
        return Monitor(
            monitor, self._head, data.targets, data.sample_weights, data.X, data.rows, self._constant
        )

    def _encode(self, groups: Array, wanted_folds: int) -> None:
        """The folds come first, since what the encoder learns from y must respect them."""
        data, options, head = self._data, self._options, self._head
        columns = self.table.columns
        columns = replace(columns, used=dict(columns.used))  # the encoder may leave some out
        classes = head.numbers(data.targets) if isinstance(head, Classes) else None
        copies = holdout.copies(columns, data.targets)
        self._all_folds = folds = holdout.assign_folds(copies, groups, classes, options.generator)
        self._fold_of_row = holdout.held_out_folds(folds, wanted_folds, classes)
        self._never_held_out = np.flatnonzero(self._fold_of_row == holdout.NEVER)

        weights = np.ones(len(folds)) if data.sample_weights is None else data.sample_weights
        values = for_encoder(head, data.targets, weights)
        targets = Targets(values, weights, folds % holdout.FOLDS, self._fold_of_row == holdout.NEVER)
        has_bins = any(one.last_block == "piecewise_linear" for one in self._recipes)
        bins = recipe.bins(len(folds), max(1, len(columns.used))) if has_bins else 0
        seed = options.generator.randint(2**31 - 1)
        self._encoder, inputs = fit_encoder(columns, targets, bins, seed, options.deadline)
        self._rows = Rows(Dataset(inputs, data.targets), data.weights)
        self._mean_inputs = inputs.mean(axis=0, dtype=np.float64)

    def _hold_out(self, given: TableRows | None) -> None:
        """Gather all held-out rows, fold by fold."""
        if given:
            inputs = self._encoder.transform(given.X, self._options.owner, self._options.on_drift)[given.rows]
            self._held_data, self._folds = given, [Fold(None, slice(None))]
        else:
            rows, self._folds = _by_fold(self._fold_of_row)
            self._held_data, inputs = self._data.take(rows), self._rows.X[rows]
        self._held_out = Rows(Dataset(inputs, self._held_data.targets), self._held_data.weights)

    def _plan_members(self, folds: list[Fold], count: int) -> list[Member]:
        """Each recipe meets each fold, so that the recipes can be compared on the same rows."""
        folds, blocks, members = folds or [Fold(None, None)], self._encoder.blocks, []
        signs = input_signs(self._options.monotonic_cst, self._encoder)
        for number, seed in enumerate(self._options.generator.randint(2**31 - 1, size=count).tolist()):
            turn, kind = divmod(number, len(self._recipes))
            own = with_increasing_activation(self._recipes[kind]) if signs else self._recipes[kind]
            architecture = architecture_for(
                own, blocks[own.last_block].stop, blocks["scores"].stop, self._head
            )
            architecture = replace(architecture, monotonic=signs[: architecture.sizes[0]])
            members.append(Member(own, folds[turn % len(folds)], architecture, seed, self._scaling))
        return members

    def _watched(self, fold: Fold) -> Fold:
        """With the rows that pick its members' epoch, and the way to judge those."""
        rows = fold.held_out or slice(0)
        sizes = [len(self._held_data.rows[one.held_out]) for one in self._folds]
        if min(sizes) < holdout.FEWEST_TO_CHOOSE:
            return Fold(fold.training, None)
        if not self._monitor or self._monitor.is_default or not self._monitor.can_score(rows):
            return fold
        return fold._replace(merit=partial(self._merit, rows=rows))

    def loss(self, outputs: Array, data: TableRows) -> float:
        seen = self._scaling.seen_by_loss
        return self._head.mean_loss(seen(outputs), seen(data.targets), data.weights)

    def _merit(self, outputs: Array, rows: slice = slice(None)) -> float:
        loss = self.loss(outputs, self._held_data.take(rows)) * (self._scaling.loss_factor or 1)
        if not self._monitor or self._monitor.is_default:
            return -loss
        merit = self._monitor.merit(outputs, rows)
        return -np.inf if np.isnan(merit) else float(np.nan_to_num(merit)) - _TIE_BREAK * loss

    def so_far(self) -> TableModel | None:
        """The members that have begun, weighted alike."""
        states = [member.snapshot() for member in self._members if member.state]
        return self._model(states) if states else None

    def _model(self, states: list[State], weights: Array = None) -> TableModel:
        ensemble, training = Ensemble(self._head, states, weights, np.float64), self.training
        balance = Balance.keeping_sign(self._data.targets) if self._head.can_scale else None
        return TableModel(
            self._encoder, ensemble, self._mean_inputs, training.epochs, training.engine, balance=balance
        )

    def run(
        self,
        callback: Callable[[], bool] | None,
        keep: Callable[[], bool],
        before_judging: Callable[[TableModel], TableModel] = lambda model: model,
        after_judging: Callable[[TableModel], TableModel] = lambda model: model,
        shows: bool = True,
    ) -> TableModel:
        rows_trained = len(self._data.rows) * len(self._members)
        is_long = rows_trained >= _WORTH_COMPILING and self._options.seconds >= _SECONDS_TO_COMPILE
        with compiling(is_long and self._device.kind == "cpu"):
            now = time.perf_counter()
            end = now + _TRAINING_SHARE * (self._options.deadline - now)
            self.training.run(end, callback, keep, shows, self._earns_next_stage)
            try:
                return after_judging(self._finish(before_judging))
            except KeyboardInterrupt as interrupt:
                interrupt.keeps_model = keep()  # type: ignore[attr-defined]
                raise

    def _teams(self) -> list[list[Member]]:
        """The trained members of each recipe that has any."""
        count = len(self._recipes)
        return [team for kind in range(count) if (team := [m for m in self._members[kind::count] if m.state])]

    def _earns_next_stage(self) -> bool:
        teams = self._teams()
        if not teams or len(self._held_out) < recipe.FEWEST_TO_JUDGE:
            return True
        stages = [team[0].recipe.stage for team in teams]
        return last_stage_paid(
            self._held_out_outputs(teams), stages, partial(self.loss, data=self._held_data)
        )

    def _finish(self, adjust: Callable[[TableModel], TableModel]) -> TableModel:
        """It runs on the CPU: apart from `adjust`, it looks at too few rows to pay for a GPU's kernels."""
        if len(self._data.rows) < holdout.FEWEST_ROWS and len(self._held_out) < holdout.FEWEST_TO_CHOOSE:
            self._shrink_by_cross_validation()
        teams = self._teams()
        weights, outputs = self._weigh(teams)
        states = [member.snapshot() for team in teams for member in team]
        shares = np.concatenate([[weight / len(team)] * len(team) for weight, team in zip(weights, teams)])
        # One member of each recipe is enough to say what matters, and how the errors vary.
        quick = Ensemble(self._head, [team[0].snapshot() for team in teams], weights)
        sample = self._rows.X[self._options.generator.permutation(len(self._rows))[:_EXPLAINED_ROWS]]
        model = adjust(self._model(states, shares))
        if outputs is not None:
            inputs = self._held_out.X
            outputs = model.outputs(inputs, "cpu") if self._given else model.adjusted(outputs, inputs)
        return replace(
            model,
            validation=self.score(self._options.monitor, outputs, self._held_data),
            importances=explaining.importances(quick, self._encoder, self._mean_inputs, sample, "cpu"),
            intervals=self._intervals(quick, outputs),
        )

    def _shrink_by_cross_validation(self) -> None:
        """With no rows to spare, nothing stops the networks from learning noise by heart.

        So others are trained fold by fold, and show how far towards the best constant all should be drawn.
        """
        rows, folds = _by_fold(self._all_folds % _MOST_FOLDS)
        if len(folds) < 2:
            return
        trials = self._plan_members(
            [Fold(fold.training, None) for fold in folds], len(folds) * len(self._recipes)
        )
        Training(trials, self._rows, self._held_out, self._bias, CPU).run(self._options.deadline, shows=False)
        data, losses = self._data.take(rows), []
        for share in _SHRINKAGES:
            states = {m: shrunk(m.snapshot(), self._bias, share) for m in trials if m.state}
            outputs = self._out_of_fold(states, folds, self._rows.X[rows])
            losses.append([self.loss(outputs[[row]], data.take([row])) for row in range(len(rows))])
        share = _SHRINKAGES[last_as_good(np.array(losses))]
        for member in self._members:
            if member.state:
                member.state = shrunk(member.state, self._bias, share)

    def _weigh(self, teams: list[list[Member]]) -> tuple[Array, Array]:
        """Each team's weight, and the outputs for the held-out rows from members that never saw them."""
        weights, rows = np.full(len(teams), 1 / len(teams)), len(self._held_out)
        if not rows:
            return weights, None
        candidates = self._held_out_outputs(teams)
        if rows >= holdout.FEWEST_TO_CHOOSE * len(teams):
            weights = greedy_weights(candidates, self._merit)
        return weights, sum(weight * outputs for weight, outputs in zip(weights, candidates))

    def _held_out_outputs(self, teams: list[list[Member]]) -> list[Array]:
        inputs = self._held_out.X
        return [self._out_of_fold({m: m.snapshot() for m in team}, self._folds, inputs) for team in teams]

    def _out_of_fold(self, members: dict[Member, State], folds: list[Fold], inputs: Array) -> Array:
        """A fold whose members diverged gets the constant, which counts against their recipe."""
        result = np.tile(self._constant, (len(inputs), 1))
        for fold in folds:
            if states := [
                state for member, state in members.items() if member.fold.training is fold.training
            ]:
                result[fold.held_out] = _outputs(Ensemble(self._head, states), inputs[fold.held_out])
        return result

    def score(self, monitor: Any, outputs: Array, data: TableRows) -> HeldOutScore:
        scoring = self._monitor if data is self._held_data else self._monitor_of(monitor, data)
        if not scoring:
            return HeldOutScore(Monitor.name_of(monitor, self._head))
        return HeldOutScore(scoring.name, *scoring.scores(outputs), len(outputs))

    def _intervals(self, ensemble: Ensemble, outputs: Array) -> intervals.Intervals | None:
        if not self._head.can_scale or outputs is None:
            return None
        options, trained = self._options, None
        held_out = intervals.Errors(self._held_out.X, outputs, self._held_data.targets - outputs)
        rows = options.generator.permutation(self._never_held_out)[:_NOISE_ROWS]
        if len(rows) >= intervals.FEWEST_ROWS and time.perf_counter() < options.deadline:
            own = _outputs(ensemble, inputs := self._rows.X[rows])
            trained = intervals.Errors(inputs, own, self._data.targets[rows] - own)
        deviations = np.nanstd(self._data.targets, axis=0)
        seed, scaling = (
            options.generator.randint(2**31 - 1),
            self._head.for_predictions(self._scaling.for_training),
        )
        return intervals.fit_intervals(
            trained, held_out, deviations, scaling, self._encoder.blocks, seed, options.deadline
        )


def _outputs(ensemble: Ensemble, inputs: Array) -> Array:
    """In float64, so that a target with a large mean keeps its digits."""
    return ensemble.map(lambda own, u, _: own.outputs(u, np.float64), inputs, "cpu", "eager")


def _by_fold(fold_of_row: Array) -> tuple[Array, list[Fold]]:
    """The rows that are in any fold, in the folds' order; and the folds."""
    sizes = np.bincount(fold_of_row + 1)
    ends = pairwise(np.cumsum([0, *sizes[1:]]).tolist())
    folds = [
        Fold(np.flatnonzero(fold_of_row != fold).astype(np.int32), slice(*own))
        for fold, own in enumerate(ends)
    ]
    return np.argsort(fold_of_row, kind="stable")[sizes[0] :], folds
