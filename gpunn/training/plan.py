"""An epoch's plan: the host works out every step's numbers ahead, so that engines only look them up.

The next epoch is planned while this one runs, as if no model stopped and no learning rate changed.
Everything here is an array over the models, so a stack of a thousand takes no more calls than one.
"""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunn.engines.task import Epoch, Order, Walk
from gpunn.program.layers import dropout
from gpunn.program.ops import Plan, Setting
from gpunn.program.optimizers import OPTIMIZERS
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.training.bookkeeping import Bookkeeper
from gpunn.training.fit import ModelFit
from gpunn.training.randomness import Draw, Shuffler
from gpunn.training.stacking import Batches


class BatchSizes(NamedTuple):
    """(S, M), over all the shards."""

    rows: Array  # that the model trains on: 0 where it skips the step
    inverse_weight: Array
    loss_weight: Array
    steps_taken: Array  # up to and with this one
    batches: Array  # (M,): those with any rows, whatever their weight


class Counts(NamedTuple):
    """What each model has behind it, (M,)."""

    epochs: Array
    steps: Array


@dataclass
class PlannedEpoch:
    epoch: Epoch
    sizes: BatchSizes
    before: Counts
    running: Array  # (M,)
    rates: Array  # (M,): those that it was planned for
    rows: Array  # (M,): in the whole epoch
    rows_by_step: Array  # (S,): of all the models
    draws: list[Draw] | None = None  # for each line of shuffles, if the shufflers have moved on since


class Planner:
    def __init__(self, fits: Sequence[ModelFit], stack: Stack, batches: Batches, weighs: bool) -> None:
        """With `weighs` false, the engine works out the batches' weights."""
        self._stack, self._batches, self._total = stack, batches, fits[0].rows.total
        self._runs, hypers = [fit.run for fit in fits], [fit.hyperparameters for fit in fits]
        self._last_epochs = np.array([hyper.epochs for hyper in hypers])
        self._is_cosine = np.array([hyper.schedule == "cosine" for hyper in hypers])
        self._warmup_steps = np.array([hyper.warmup_steps or 1 for hyper in hypers])
        self._has_cosine, self._has_warmup = self._is_cosine.any(), (self._warmup_steps > 1).any()
        self._time_to_anneal = np.array(
            [hyper.max_time if hyper.anneals_in_time else np.inf for hyper in hypers]
        )
        self._dropout_seeds = np.array([fit.run.dropout_seed for fit in fits])
        self._is_weighted = weighs and bool(self._total(batches.weighted))
        self.shufflers: list[Shuffler] = []
        if not hypers[0].shuffles_by_key:
            self._share_shufflers(fits)
        self.seconds = 0.0  # that the latest plan took
        self._at_start = Counts(*np.array([(fit.state.progress.epochs, fit.state.steps) for fit in fits]).T)
        self._latest: PlannedEpoch | None = None
        self._ahead: PlannedEpoch | None = None
        self._unweighted_sizes: BatchSizes | None = None

    def _share_shufflers(self, fits: Sequence[ModelFit]) -> None:
        lines: dict[Hashable, int] = {}
        for walk, fit in zip(self._batches.walks, fits):
            arguments = fit.run, len(fit.rows), fit.hyperparameters.shuffle
            walk[Walk.SHUFFLE] = line = lines.setdefault(Shuffler.key(*arguments), len(lines))
            walk[Walk.STRIDE], walk[Walk.SHIFT] = fit.run.stride, fit.run.shift
            if line == len(self.shufflers):
                self.shufflers.append(Shuffler(*arguments))

    def next_epoch(self, books: Bookkeeper) -> PlannedEpoch:
        planned = self._ahead or self._plan(books.running, books.rates, self._after_latest())
        self._latest, self._ahead = planned, None
        if not books.has_postponed:  # postponed results stop no model and change no rate
            self._revise(planned, books)
        return planned

    def _revise(self, planned: PlannedEpoch, books: Bookkeeper) -> None:
        """Allow for what has happened since it was planned."""
        running, rates = books.running, books.rates
        if (stopped := planned.running & ~running).any():
            _leave_out(planned, np.flatnonzero(stopped))
        if np.isfinite(self._time_to_anneal).any() or (planned.rates != rates)[running].any():
            planned.rates = rates.copy()
            self._fill_rates(planned, clock=books)

    def plan_ahead(self) -> Epoch | None:
        """It touches no fit and nothing that the engine reads, so another thread may run it."""
        assert self._latest is not None
        before = self._after_latest()
        if (before.epochs < self._last_epochs)[self._latest.running].any():
            self._latest.draws = [shuffler.latest() for shuffler in self.shufflers]
            self._ahead = self._plan(self._latest.running, self._latest.rates, before)
        return self._ahead.epoch if self._ahead else None

    def record_draws(self, among: Array = True) -> None:
        """Leave the latest epoch's order and generator with the fits that ran it, or those `among` them."""
        if self.shufflers and (latest := self._latest):
            for model in (latest.running & among).nonzero()[0].tolist():
                run, line = self._runs[model], self._batches.walks[model, Walk.SHUFFLE]
                draw = latest.draws[line] if latest.draws else self.shufflers[line].latest()
                run.shuffle, run.generator = draw

    def _after_latest(self) -> Counts:
        """Where the models will stand when the latest epoch that was handed out has ended."""
        if self._latest is None:
            return self._at_start
        (epochs, steps), running = self._latest.before, self._latest.running
        return Counts(epochs + running, steps + running * self._latest.sizes.steps_taken[-1])

    def _plan(self, running: Array, rates: Array, before: Counts) -> PlannedEpoch:
        started = time.perf_counter()
        order = self._next_order(running, before.epochs)
        weights = self._batches.weights_of(order) if self._is_weighted else None
        sizes = self._batch_sizes(order, weights)
        epoch = Epoch(order, np.zeros((*sizes.rows.shape, len(Plan))), weights)
        np.multiply(sizes.inverse_weight, running, out=epoch.plan[..., Plan.INVERSE_BATCH_WEIGHT])
        np.multiply(sizes.loss_weight, running, out=epoch.plan[..., Plan.LOSS_WEIGHT])
        rows = sizes.rows.sum(axis=0) * running, sizes.rows.sum(axis=1, where=running)
        planned = PlannedEpoch(epoch, sizes, before, running.copy(), rates.copy(), *rows)
        self._fill_rates(planned, clock=None)
        self.seconds = time.perf_counter() - started
        return planned

    def _next_order(self, running: Array, epochs: Array) -> Order:
        shuffles = np.zeros((len(self.shufflers), self._batches.length), np.int32)
        order = self._batches.order_of(shuffles, running)
        if not self.shufflers:
            order.walks[:, Walk.KEY] = dropout.step_keys(~self._dropout_seeds, epochs)
            return order
        for line in set(order.walks[:, Walk.SHUFFLE][running].tolist()):
            drawn = self.shufflers[line].advance()
            shuffles[line, : len(drawn)] = drawn
        return order

    def _batch_sizes(self, order: Order, weights: Array) -> BatchSizes:
        if self._unweighted_sizes:
            return self._unweighted_sizes
        rows = np.clip(self._batches.counts - np.arange(order.steps)[:, None] * order.batch, 0, order.batch)
        rows, weight = self._total(np.array([rows, rows if weights is None else weights.sum(axis=2)], float))
        taken = weight > 0
        sizes = BatchSizes(
            rows * taken,
            np.divide(1, weight, out=np.zeros_like(weight), where=taken),
            np.divide(rows, weight, out=np.zeros_like(weight), where=taken),
            taken.cumsum(axis=0),
            np.count_nonzero(rows, axis=0),
        )
        self._unweighted_sizes = None if self._is_weighted else sizes
        return sizes

    def _fill_rates(self, planned: PlannedEpoch, clock: Bookkeeper | None) -> None:
        """The columns that follow from the learning rates, and from how many steps each model has taken."""
        plan, rate, before = planned.epoch.plan, planned.rates, planned.before
        count = np.maximum(planned.sizes.steps_taken + before.steps, 1)
        if self._has_cosine:
            share = np.arange(len(plan))[:, None] / planned.sizes.batches
            position = (before.epochs + share) / self._last_epochs
            if clock:
                trained = clock.seconds - clock.set_up_seconds + share * clock.epoch_seconds
                allowed = np.maximum(self._time_to_anneal - clock.set_up_seconds, 1e-9)
                position = np.maximum(position, np.minimum(1, trained / allowed))
            rate = np.where(self._is_cosine, rate * ((1 + np.cos(np.pi * position)) / 2), rate)
        if self._has_warmup:
            rate = rate * np.minimum(1, count / self._warmup_steps)
        fill_step_columns(plan, self._stack, rate, count, self._dropout_seeds)


def fill_step_columns(plan: Array, stack: Stack, rate: Array, step: Array, dropout_seeds: Array) -> None:
    """Those that follow from each step's rate, and from its number in the model's life, (S, M)."""
    assert stack.optimizer is not None
    plan[..., Plan.RATE] = rate
    plan[..., Plan.STEP_SIZE] = rate * OPTIMIZERS[stack.optimizer]._correction(stack.settings, step)
    if stack.averages:  # corrected as Adam's moments are, so that the initial weights do not linger
        decay = stack.settings[:, Setting.AVERAGING]
        plan[..., Plan.AVERAGE_WEIGHT] = (1 - decay) / (1 - decay**step)
    if np.count_nonzero(stack.dropout):
        plan[..., Plan.KEY] = dropout.step_keys(dropout_seeds, step)


def _leave_out(planned: PlannedEpoch, models: Array) -> None:
    epoch = planned.epoch
    epoch.order.leave_out(models)
    epoch.plan[:, models, Plan.INVERSE_BATCH_WEIGHT] = epoch.plan[:, models, Plan.LOSS_WEIGHT] = 0
    if epoch.weights is not None:
        epoch.weights[:, models] = 0
    planned.running[models], planned.rows[models] = False, 0
    planned.rows_by_step -= planned.sizes.rows[:, models].sum(axis=1)
