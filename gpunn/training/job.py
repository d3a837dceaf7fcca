"""One model's fit: its recipe, and what the end of each epoch does to its schedule and its stopping."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse
from gpunn.data.rows import Rows
from gpunn.engines.device import weight_type
from gpunn.errors import DivergenceError
from gpunn.optimizers import OPTIMIZERS, Optimizer
from gpunn.state import Run, State
from gpunn.training.placement import Placement
from gpunn.training.randomness import dropout_seed

_LOWEST_ADAPTIVE_RATE = 1e-6


@dataclass(frozen=True)
class Recipe:
    optimizer: Optimizer
    epochs: int
    batch_size: int
    shuffle: bool = True
    penalty: float = 0.0  # α of ½ α ‖weights‖², which each batch divides by its weight
    max_norm: float = math.inf
    label_smoothing: float = 0.0
    loss_scale: float = 1.0  # of the loss as reported, not of its gradient
    schedule: str = "constant"  # or invscaling, adaptive, cosine
    power_t: float = 0.5
    monitor: str = "training"  # or the validation's score or loss, whose best epoch is then kept
    tol: float = 0.0
    patience: float = math.inf  # stale epochs that are put up with
    max_time: float = math.inf
    verbose: bool = False
    lbfgs_evaluations: int = 0  # if any, L-BFGS takes the optimizer's place, and an epoch is its iteration

    def encode(self) -> dict[str, Any]:
        return vars(self) | {"optimizer": {"name": self.optimizer._name, **vars(self.optimizer)}}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Recipe:
        settings = dict(encoded["optimizer"])
        return replace(cls(**encoded), optimizer=OPTIMIZERS[settings.pop("name")](**settings))


def begin_run(state: State, recipe: Recipe, placement: Placement, generator: dict[str, Any]) -> Run:
    """Ready `state`, which the fit owns, for `recipe`. Moments of the same kind of optimizer are kept."""
    optimizer, progress, dtype = recipe.optimizer, state.progress, weight_type(placement.precision)
    state.parameters = state.parameters.astype(dtype, copy=False)
    if state.optimizer != optimizer._name:
        state.optimizer, state.steps, progress.initial_rate = optimizer._name, 0, 0.0
        state.moments = np.zeros((optimizer._moments, len(state.parameters)), dtype)
    state.moments = state.moments.astype(dtype, copy=False)
    if progress.initial_rate != optimizer.learning_rate:
        progress.rate = progress.initial_rate = optimizer.learning_rate
    progress.epochs = 0
    state.run = Run(recipe.encode(), generator, dropout_seed(generator, progress.rows_seen))
    return state.run


@dataclass(eq=False)
class Job:
    """Trains `state` in place, from where its run stands."""

    state: State
    placement: Placement
    given: Rows
    given_validation: Rows | None = None
    engine: str = ""  # that ran it
    error: DivergenceError | None = None
    lines: list[str] = field(default_factory=list)  # of a verbose fit, not yet printed

    def __post_init__(self) -> None:
        assert self.state.run is not None
        self.run = self.state.run
        self.first_generator = self.run.generator
        self.recipe = Recipe.decode(self.run.recipe)
        self.rows = self.given.subset(self.run.rows)
        split = self.run.validation_rows
        self.validation = self.given_validation if split is None else self.given.subset(split)

    def stack_key(self) -> Hashable:
        """Jobs with equal keys can train as one stack."""
        recipe, data = self.recipe, self.rows.data
        forms = is_sparse(data.X), data.targets.ndim, self.validation and is_sparse(self.validation.data.X)
        if recipe.lbfgs_evaluations:
            return self
        return self.state.architecture, self.placement, self.state.optimizer, recipe.batch_size, forms

    def diverge(self) -> None:
        self.run.ended = "diverged"
        self.error = DivergenceError(
            f"The loss diverged in epoch {max(1, self.state.progress.epochs)}. Lower the learning rate (now "
            f"{self.recipe.optimizer.learning_rate:g}), or bring inputs and targets to a scale near 1; "
            "the estimators also offer standardize=True and max_grad_norm."
        )

    def end_epoch(
        self, loss: float, validation: tuple[float, float] | None, rows: int, seconds: float
    ) -> bool:
        """Record an epoch and decide what follows. Returns whether its weights are the ones to keep."""
        progress, history, recipe = self.state.progress, self.state.progress.history, self.recipe
        progress.epochs += 1
        if not math.isfinite(loss):
            self.diverge()
            return False
        progress.rows_seen += rows
        self.run.seconds += seconds
        history.loss.append(loss)
        history.seconds.append(seconds)
        self._say(f"Iteration {progress.epochs}, loss = {loss:.8f}")
        if validation:
            history.validation_loss.append(validation[0])
            history.validation_score.append(validation[1])
            self._say(f"Validation score: {validation[1]:f}")
        is_best = self._count_stale(loss, validation)
        if recipe.schedule == "invscaling":
            progress.rate = progress.initial_rate / (progress.rows_seen + 1) ** recipe.power_t
        if progress.stale_epochs > recipe.patience:
            self._stall()
        if not self.run.ended and self.run.seconds >= recipe.max_time:
            self.run.ended = "time"
        if not self.run.ended and progress.epochs >= recipe.epochs:
            self.run.ended = "epochs"
        return is_best

    def _count_stale(self, loss: float, validation: tuple[float, float] | None) -> bool:
        progress, recipe = self.state.progress, self.recipe
        if recipe.monitor == "training" or not validation:
            stale, is_best = loss > progress.best_loss - recipe.tol, False
            progress.best_loss = min(progress.best_loss, loss)
        else:
            merit = validation[1] if recipe.monitor == "score" else -validation[0]
            stale, is_best = (
                not merit >= progress.best_validation + recipe.tol,
                merit > progress.best_validation,
            )
            progress.best_validation = max(progress.best_validation, merit)
        progress.stale_epochs = progress.stale_epochs + 1 if stale else 0
        return is_best

    def _stall(self) -> None:
        progress, recipe = self.state.progress, self.recipe
        watched = "training loss" if recipe.monitor == "training" else f"validation {recipe.monitor}"
        stalled = (
            f"The {watched} has gained less than tol={recipe.tol:g} in {progress.stale_epochs} epochs running"
        )
        if recipe.schedule == "adaptive" and progress.rate > _LOWEST_ADAPTIVE_RATE:
            progress.rate, progress.stale_epochs = progress.rate / 5, 0
            self._say(f"{stalled}: the learning rate is now {progress.rate:g}.")
        else:
            self.run.ended = "converged"
            self._say(f"{stalled}: stopping.")

    def _say(self, line: str) -> None:
        if self.recipe.verbose:
            self.lines.append(line)

    def finish(self) -> None:
        """Keep the best epoch, and drop what only a run in progress needs."""
        run, state = self.run, self.state
        if run.best_parameters is not None:
            state.parameters[...] = run.best_parameters
        run.rows = run.validation_rows = run.shuffle = run.best_parameters = None
        state.run = run if run.fingerprint and run.ended else None  # an epoch cut short cannot be resumed
