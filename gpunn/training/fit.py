"""One model's fit: its state and rows, and what the end of each epoch does to its schedule and stopping."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse
from gpunn.data.reading import check_some_weight
from gpunn.data.rows import Rows, fingerprint
from gpunn.engines.base import training_flops
from gpunn.engines.device import weight_type
from gpunn.errors import DivergenceError
from gpunn.program.derivatives import check_covered
from gpunn.program.parameters import Array
from gpunn.program.state import State, TrainingRun
from gpunn.training.hyperparameters import Hyperparameters, Placement
from gpunn.training.randomness import dropout_seed

_LOWEST_ADAPTIVE_RATE = 1e-6
# However many such calls of partial_fit follow, none wins back the time that setting up a GPU takes.
_FLOPS_OF_A_SMALL_CALL = 2e9


def begin_run(
    state: State, hyperparameters: Hyperparameters, placement: Placement, generator: dict[str, Any]
) -> TrainingRun:
    """Ready `state`, which the fit owns, for a new run. Moments of the same kind of optimizer are kept."""
    optimizer, progress = hyperparameters.optimizer, state.progress
    if state.optimizer != optimizer._name:
        state.optimizer, state.steps, progress.initial_rate = optimizer._name, 0, 0.0
        state.moments = np.zeros(
            (optimizer._moments, len(state.parameters)), weight_type(placement.precision)
        )
    if progress.initial_rate != optimizer.learning_rate:
        progress.rate = progress.initial_rate = optimizer.learning_rate
    progress.epochs, state.has_new_head, state.random_layers = 0, False, 0
    state.run = TrainingRun(hyperparameters.encode(), generator, dropout_seed(generator, progress.rows_seen))
    return state.run


@dataclass(eq=False)
class ModelFit:
    """Trains `state` in place, from where its run stands."""

    state: State
    placement: Placement
    given: Rows
    given_validation: Rows | None = None
    model: Any = None  # the estimator that will show the result
    is_continued: bool = False  # it goes on from the model's weights
    is_partial: bool = False  # one epoch of partial_fit
    expected_epochs: int = 1  # of partial_fit, over all the calls: `auto` weighs them against a compile
    monitor: Callable[[Array], float] | None = None  # the validation score, from outputs (rows, K)
    options: Collection[str] = ()  # those of the model's that an error may advise
    engine: str = ""  # that ran it
    error: DivergenceError | None = None
    lines: list[str] = field(default_factory=list)  # of a verbose fit, not yet printed

    def __post_init__(self) -> None:
        state, dtype = self.state, weight_type(self.placement.precision)
        assert state.run is not None
        state.parameters = state.parameters.astype(dtype, copy=False)
        state.moments = state.moments.astype(dtype, copy=False)
        self.run = state.run
        self.first_generator = self.run.generator
        self.hyperparameters = Hyperparameters.decode(self.run.recipe)
        self.rows = self.given.subset(self.run.rows)
        split = self.run.validation_rows
        self.validation = self.given_validation if split is None else self.given.subset(split)
        self.check_rows("sample_weight", self.rows)
        if self.rows.data.gradient_weight:
            check_covered(state.architecture)
        if self.validation:
            self.check_rows("the validation rows' weight", self.validation)

    @property
    def is_usable(self) -> bool:
        """Whether it has begun to learn, and has not diverged."""
        return bool(self.engine) and not self.error

    def fingerprint(self) -> str:
        architecture = self.state.architecture
        return fingerprint(self.given, self.given_validation, repeats=architecture.repeats_of_targets)

    def check_rows(self, weights_name: str, rows: Rows) -> None:
        architecture = self.state.architecture
        if architecture.ignores_missing:
            weights_name += ", which a row with only missing targets loses,"
        check_some_weight(weights_name, rows.total_weight)
        if architecture.embedding and is_sparse(rows.data.X):
            raise ValueError(
                f"embedding={architecture.embedding} gives every feature periodic features, even where it "
                "is 0, so X "
                "cannot stay sparse. Pass X.toarray(), or use embedding=0."
            )

    def check_encoding(self) -> None:
        """A step updates only the entries of a grid that its batch touches, which rules some options out."""
        if not self.state.architecture.encoding:
            return
        hyper, averaging = self.hyperparameters, self.state.weight_averaging
        refused = {
            "solver='lbfgs'": hyper.lbfgs_evaluations,
            f"max_grad_norm={hyper.max_norm:g}": hyper.max_norm != math.inf,
            f"weight_averaging={averaging:g}": averaging,
            "comm": self.rows.total(1) > 1,
        }
        if option := next((option for option, is_given in refused.items() if is_given), None):
            raise ValueError(
                f"{option} cannot go with encoding=HashGrid(...), whose entries are updated a few at a time. "
                "Leave it out."
            )

    def stack_key(self) -> Hashable:
        """Fits with equal keys can train as one stack."""
        hyper, data = self.hyperparameters, self.rows.data
        forms = is_sparse(data.X), data.targets.ndim, self.validation and is_sparse(self.validation.data.X)
        if hyper.lbfgs_evaluations:
            return self
        batches = hyper.batch_size, hyper.shuffles_by_key, data.gradient_weight
        state = self.state
        return state.architecture, state.loss_factor is None, self.placement, state.optimizer, batches, forms

    def flops(self) -> tuple[int, int]:
        """About what a CPU would compute in one step, and in all the epochs."""
        hyper, architecture, X = self.hyperparameters, self.state.architecture, self.rows.data.X
        rows = max(1, len(self.rows))
        batch = rows if hyper.lbfgs_evaluations else min(hyper.batch_size, rows)
        step = training_flops(architecture.weights_a_row, batch)
        if is_sparse(X):  # the first product skips the zeros
            step -= int(6 * batch * architecture.sizes[1] * (X.shape[1] - X.nnz / X.shape[0]))
        epoch = step * math.ceil(rows / batch)
        if self.is_partial and epoch < _FLOPS_OF_A_SMALL_CALL:
            return step, epoch
        return step, epoch * max(hyper.epochs, self.expected_epochs)

    def change(self, hyperparameters: Hyperparameters) -> None:
        """Go on under other hyperparameters, between two epochs. They may end or reopen the run."""
        progress, rate = self.state.progress, hyperparameters.optimizer.learning_rate
        if (rate, hyperparameters.schedule) != (progress.initial_rate, self.hyperparameters.schedule):
            progress.rate = progress.initial_rate = rate
        self.hyperparameters, self.run.recipe = hyperparameters, hyperparameters.encode()
        if self.run.ended in (None, "epochs", "time", "converged") and self.state.optimizer:
            self.run.ended = None
            self._plan_next_epoch()
        if not self.run.ended and hyperparameters.monitor != "training":
            if not self.validation:
                raise ValueError(
                    "This run had ended, and no longer holds its validation split. "
                    "To train on from its weights, use warm_start=True and fit."
                )
            if self.run.best_parameters is None:  # a run that had ended holds its best epoch's weights
                self.run.best_parameters = self.state.parameters

    def take_weights(self, shown: State) -> None:
        """Those of the model's state after a callback, which may have assigned to them."""
        state = self.state
        if shown.architecture != state.architecture:
            raise ValueError("A callback changed the layers, which are fixed for the whole run.")
        if shown.input_scaling is not state.input_scaling or shown.target_scaling is not state.target_scaling:
            raise ValueError("A callback assigned to scaling_, which is fixed for the whole run.")
        state.parameters = shown.parameters.astype(state.parameters.dtype, copy=False)
        state.weight_averaging = shown.weight_averaging

    def diverge(self) -> None:
        self.run.ended, self.error = "diverged", self.divergence()

    def divergence(self) -> DivergenceError:
        hyper, state = self.hyperparameters, self.state
        cures = []
        if self.options and not hyper.lbfgs_evaluations:
            cures.append(f"lower the learning rate (now {hyper.optimizer.learning_rate:g})")
        if state.input_scaling is None and self.options:
            how = " (standardize=True does so)" if "standardize" in self.options else ""
            cures.append(f"bring inputs and targets to a scale near 1{how}")
        if "max_grad_norm" in self.options and not (hyper.lbfgs_evaluations or state.architecture.encoding):
            cures.append("set max_grad_norm" if hyper.max_norm == math.inf else "lower max_grad_norm")
        if hyper.lbfgs_evaluations and not cures:
            cures.append("use solver='adam'")
        advice = ", or ".join(cures) or "check the targets for extreme values, and any loss of your own"
        return DivergenceError(
            f"The loss diverged in epoch {max(1, state.progress.epochs)}. {advice[0].upper()}{advice[1:]}."
        )

    def needs_next_result_at_once(self) -> bool:
        """Whether the coming epoch may end the run, change its rate or print; time and divergence aside."""
        progress, hyper = self.state.progress, self.hyperparameters
        may_stall = progress.stale_epochs >= hyper.patience and not hyper.runs_to_end
        return (
            may_stall
            or progress.epochs + 1 >= hyper.epochs
            or hyper.schedule == "invscaling"
            or hyper.verbose
        )

    def end_epoch(
        self, loss: float, validation: tuple[float, float] | None, rows: int, seconds: float
    ) -> None:
        """Record an epoch and decide what follows."""
        progress, history = self.state.progress, self.state.progress.history
        progress.epochs += 1
        if not math.isfinite(loss):
            self.diverge()
            return
        progress.rows_seen += rows
        self.run.seconds += seconds
        history.loss.append(loss)
        history.seconds.append(seconds)
        self.say(f"Iteration {progress.epochs}, loss = {loss:.8f}")
        if validation:
            history.validation_loss.append(validation[0])
            history.validation_score.append(validation[1])
            self.say(f"Validation score: {validation[1]:f}")
        self._count_stale(loss, validation)
        self._plan_next_epoch()

    def _plan_next_epoch(self) -> None:
        progress, hyper = self.state.progress, self.hyperparameters
        if hyper.schedule == "invscaling":
            progress.rate = progress.initial_rate / (progress.rows_seen + 1) ** hyper.power_t
        if progress.stale_epochs > hyper.patience and not hyper.runs_to_end:
            self._stall()
        if not self.run.ended and self.run.seconds >= hyper.max_time:
            self.run.ended = "time"
        if not self.run.ended and progress.epochs >= hyper.epochs:
            self.run.ended = "epochs"

    def _count_stale(self, loss: float, validation: tuple[float, float] | None) -> None:
        progress, hyper = self.state.progress, self.hyperparameters
        has_no_units = hyper.monitor == "score" and not self.state.architecture.objective.is_scored_by_loss
        tol = hyper.tol / (1 if has_no_units else self.state.loss_factor or 1)
        if hyper.monitor == "training" or not validation:
            stale = loss > progress.best_loss - tol
            progress.best_loss = min(progress.best_loss, loss)
        else:
            merit = validation[1] if hyper.monitor == "score" else -validation[0]
            stale = not merit >= progress.best_validation + tol
            progress.best_validation = max(progress.best_validation, merit)
        progress.stale_epochs = progress.stale_epochs + 1 if stale else 0

    def _stall(self) -> None:
        progress, hyper = self.state.progress, self.hyperparameters
        watched = "training loss" if hyper.monitor == "training" else f"validation {hyper.monitor}"
        stalled = (
            f"The {watched} has gained less than tol={hyper.tol:g} in {progress.stale_epochs} epochs running"
        )
        if hyper.schedule == "adaptive" and progress.rate > _LOWEST_ADAPTIVE_RATE:
            progress.rate, progress.stale_epochs = progress.rate / 5, 0
            self.say(f"{stalled}: the learning rate is now {progress.rate:g}.")
        else:
            self.run.ended = "converged"
            self.say(f"{stalled}: stopping.")

    def say(self, line: str) -> None:
        if self.hyperparameters.verbose:
            self.lines.append(line)

    def print_lines(self) -> None:
        if self.lines:
            print(*self.lines, sep="\n")
            self.lines.clear()

    def keep_best(self) -> None:
        if self.run.best_parameters is not None:
            self.state.parameters, self.run.best_parameters = self.run.best_parameters, None

    def finish(self) -> None:
        """Drop what only a run in progress needs, and keep its best epoch."""
        run, state = self.run, self.state
        self.keep_best()
        run.rows = run.validation_rows = run.shuffle = None
        run.other_ranks = []
        state.run = run if run.fingerprint and run.ended else None  # an epoch cut short cannot be resumed
