"""Training the members of a table model, one stack after another, within the time that is left."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpunn.data.rows import Rows
from gpunn.engines.ops import Dataset
from gpunn.errors import is_watched
from gpunn.layers.architecture import Architecture, Array
from gpunn.optimizers import Adam
from gpunn.state import State
from gpunn.tables.outcome import Outcome
from gpunn.tables.recipe import Design
from gpunn.training import randomness
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters
from gpunn.training.loop import FitHooks, train
from gpunn.training.placement import Placement
from gpunn.training.progress import ProgressBar

_EMBEDDING_RATE, _AVERAGING, _WARMUP_STEPS = 2.0, 0.97, 10


class Examples(NamedTuple):
    inputs: Array
    targets: Array
    weights: Array  # or None

    def take(self, rows: Array) -> Examples:
        return Examples(*(None if part is None else part[rows] for part in self))

    def first_inputs(self, width: int) -> Rows:
        return Rows(Dataset(np.ascontiguousarray(self.inputs[:, :width]), self.targets), self.weights)


class Fold(NamedTuple):
    training: Array  # positions among the training examples, or None for all
    held_out: slice | None  # among the held-out examples; None if they are too few to pick an epoch
    merit: Callable[[Array], float] | None = None  # of the logits for those, in the place of the loss


@dataclass(eq=False)
class Member:
    design: Design
    fold: Fold
    architecture: Architecture
    seed: int
    state: State | None = None  # while it trains and after, unless it diverged

    @property
    def epochs(self) -> int:
        return self.state.progress.epochs if self.state else 0

    def snapshot(self) -> State:
        """With what prediction needs, and safe from further training."""
        assert self.state
        return replace(self.state.copy(), optimizer=None, moments=None, averaging=None, run=None)


def architecture_for(
    design: Design, inputs: int, scores: int, outcome: Outcome, blanks: bool
) -> Architecture:
    """The first `scores` of the inputs get waves."""
    return Architecture(
        (inputs, *[design.width] * design.depth, outcome.outputs),
        (design.activation,) * design.depth,
        outcome.loss,
        outcome.loss_parameter,
        embedding=design.waves,
        embedded_inputs=scores or 1,
        embedding_rate=_EMBEDDING_RATE,
        residual=True,
        ignores_missing=blanks,
    )


class Training:
    def __init__(
        self, members: Sequence[Member], examples: Examples, held_out: Examples, bias: Array, device: str
    ) -> None:
        """`bias` is where the output layer's biases start."""
        self._examples, self._held_out, self._bias = examples, held_out, bias
        self._placement = Placement(device, "float32", "auto")
        stacks: dict[Architecture, list[Member]] = {}
        for member in members:
            stacks.setdefault(member.architecture, []).append(member)
        self._stacks, self._members = list(stacks.values()), members
        self._fits: list[ModelFit] = []
        self.engine, self.progress, self._is_stopped = "", 0.0, False

    @property
    def epochs(self) -> int:
        """So far, over all the stacks."""
        return sum(max(member.epochs for member in stack) for stack in self._stacks)

    def run(self, deadline: float, callback: Callable[[], bool] | None = None, shows: bool = True) -> None:
        """`deadline` is a time of `perf_counter`. Each stack gets a share of what is left, by its work."""
        work = np.array([sum(map(_work, stack)) for stack in self._stacks], float)
        rows = len(self._examples.inputs) * sum(member.design.epochs for member in self._members)
        with contextlib.closing(ProgressBar(rows, shows)) as bar:
            for number, stack in enumerate(self._stacks):
                left = deadline - time.perf_counter()
                if self._is_stopped or (left <= 0 and any(member.state for member in self._members)):
                    break
                # Where time is short, the first stack well trained beats all of them barely begun.
                seconds = left * max(work[number] / work[number:].sum(), 0.5)
                start, share = work[:number].sum() / work.sum(), work[number] / work.sum()

                def after_epoch(
                    stack: list[Member] = stack, start: float = start, share: float = share
                ) -> bool:
                    self._note_results(stack)
                    before, self.progress = self.progress, start + share * min(map(_share_done, self._fits))
                    bar.advance(int(rows * self.progress) - int(rows * before))
                    self._is_stopped = bool(callback and callback())
                    return self._is_stopped

                # A callback makes the device hand over its weights after every epoch.
                self._run_stack(stack, seconds, after_epoch if callback or (shows and is_watched()) else None)
        if not any(member.state for member in self._members):
            raise next(fit.error for fit in self._fits if fit.error)
        self._fits = []

    def _run_stack(self, stack: list[Member], seconds: float, callback: Callable[[], bool] | None) -> None:
        self._fits, width = [], stack[0].architecture.sizes[0]  # lets go of the last stack's inputs
        rows, held_out = self._examples.first_inputs(width), self._held_out.first_inputs(width)
        self._fits = [self._begin(member, rows, held_out, seconds) for member in stack]
        try:
            train(self._fits, FitHooks(callback, shows_progress=False, independent=True))
        finally:
            self._note_results(stack)

    def _note_results(self, stack: list[Member]) -> None:
        for member, fit in zip(stack, self._fits):
            member.state = fit.state if fit.engine and not fit.error else None
            self.engine = self.engine or fit.engine

    def _begin(self, member: Member, rows: Rows, held_out: Rows, seconds: float) -> ModelFit:
        design, fold, architecture = member.design, member.fold, member.architecture
        generator = np.random.RandomState(member.seed)
        parameters = randomness.initial_parameters(
            architecture, design.activation, generator, np.float32, design.wave_scale
        )
        architecture.layout.theta(parameters)[-1][:, 0] = self._bias
        state = State(architecture, parameters, (design.dropout,) * design.depth, weight_averaging=_AVERAGING)
        hyperparameters = Hyperparameters(
            Adam(design.rate, beta_2=0.95, weight_decay=design.decay),
            design.epochs,
            design.batch_size,
            schedule="cosine",
            monitor="training" if fold.held_out is None else "score" if fold.merit else "loss",
            max_time=max(seconds, 1e-9),
            warmup_steps=_WARMUP_STEPS,
            anneals_in_time=math.isfinite(seconds),
        )
        begin_run(state, hyperparameters, self._placement, randomness.state_of(generator))
        validation = fold.held_out and held_out.subset(
            np.arange(len(held_out), dtype=np.int32)[fold.held_out]
        )
        return ModelFit(state, self._placement, rows.subset(fold.training), validation, monitor=fold.merit)


def _work(member: Member) -> int:
    return member.architecture.n_parameters * member.design.epochs


def _share_done(fit: ModelFit) -> float:
    hyperparameters = fit.hyperparameters
    by_epochs = fit.state.progress.epochs / hyperparameters.epochs
    return 1.0 if fit.run.ended else max(by_epochs, fit.run.seconds / hyperparameters.max_time)
