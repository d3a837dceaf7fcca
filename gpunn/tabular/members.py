"""Training the members of a table model, within the time that is left."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from gpunn.data.heads import Head
from gpunn.data.rows import Dataset, Rows
from gpunn.engines.backend import choose_device
from gpunn.engines.base import training_flops
from gpunn.engines.cuda import tuning
from gpunn.engines.device import CPU, Device
from gpunn.errors import is_watched
from gpunn.program.architecture import Architecture
from gpunn.program.optimizers import Adam
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.tabular.recipe import Recipe
from gpunn.tabular.targets import TargetScaling
from gpunn.training import randomness
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters, Placement
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members
from gpunn.training.progress import ProgressBar
from gpunn.training.stacking import Uploads

_EMBEDDING_RATE, _AVERAGING, _WARMUP_STEPS = 2.0, 0.97, 10
_RETRIES, _RETRY_RATE = 2, 0.1  # a member that diverges starts again with this share of its learning rate


def _first_inputs(rows: Rows, width: int, device: Device) -> Rows:
    """A GPU holds all the columns once, and a CPU reads a copy faster than a view."""
    inputs = rows.data.X[:, :width]
    return replace(
        rows, data=Dataset(np.ascontiguousarray(inputs) if device is CPU else inputs, rows.data.targets)
    )


class Fold(NamedTuple):
    training: Array  # positions among the training examples, or None for all
    held_out: slice | None  # among the held-out examples; None if they are too few to pick an epoch
    merit: Callable[[Array], float] | None = None  # of the outputs for those, in the place of the loss


@dataclass(eq=False)
class Member:
    recipe: Recipe
    fold: Fold
    architecture: Architecture
    seed: int
    scaling: TargetScaling
    state: State | None = None  # while it trains and after, unless it diverged

    @property
    def epochs(self) -> int:
        return self.state.progress.epochs if self.state else 0

    def snapshot(self) -> State:
        """With what prediction needs, and safe from further training."""
        assert self.state
        unused: dict[str, Any] = dict.fromkeys(("optimizer", "moments", "averaging", "run"))
        return replace(self.state.copy(), target_scaling=self.scaling.for_predicting, **unused)


def architecture_for(recipe: Recipe, inputs: int, scores: int, head: Head) -> Architecture:
    """The first `scores` of the inputs get a periodic embedding."""
    return Architecture(
        (inputs, *[recipe.width] * recipe.depth, head.outputs),
        (recipe.activation,) * recipe.depth,
        head.loss,
        head.loss_parameter,
        embedding=recipe.frequencies,
        embedded_inputs=scores or 1,
        embedding_rate=_EMBEDDING_RATE,
        residual=True,
        ignores_missing=head.ignores_missing,
    )


def device_for(wanted: str, members: Sequence[Member], rows: int, seconds: float) -> Device:
    """One device for all the members, chosen by their work together."""
    steps = [training_flops(member.architecture.n_parameters, member.recipe.batch_size) for member in members]
    flops = sum(step * m.recipe.epochs * rows / m.recipe.batch_size for step, m in zip(steps, members))
    return choose_device(wanted, is_small=not tuning.is_worth_a_gpu(flops, sum(steps), seconds))


class Training:
    def __init__(
        self, members: Sequence[Member], rows: Rows, held_out: Rows, bias: Array, device: Device
    ) -> None:
        """`bias` is where the output layer's biases start."""
        self._rows, self._held_out, self._bias, self._device = rows, held_out, bias, device
        self._placement = Placement(device.name, "float32", "auto")
        stacks: dict[tuple[int, Architecture], list[Member]] = {}
        for member in sorted(members, key=_stage):
            stacks.setdefault((_stage(member), member.architecture), []).append(member)
        self._stacks, self._members = list(stacks.values()), members
        self._fits: dict[Member, ModelFit] = {}
        self._keep: Callable[[], bool] = bool
        self.engine, self.progress, self._is_stopped = "", 0.0, False

    @property
    def epochs(self) -> int:
        """So far, over all the stacks."""
        return sum(max(member.epochs for member in stack) for stack in self._stacks)

    def run(
        self,
        deadline: float,
        callback: Callable[[], bool] | None = None,
        keep: Callable[[], bool] = bool,
        shows: bool = True,
        earns_next_stage: Callable[[], bool] = lambda: True,
    ) -> None:
        """A GPU trains all the stacks of a stage at once, and a CPU one by one. Each turn gets a share, by
        its work, of the time until `deadline`, a time of `perf_counter`. `keep` is `fit_members`'s."""
        self._keep, uploads = keep, Uploads(self._device)
        stages = [list(stage) for _, stage in groupby(sorted(self._members, key=_stage), _stage)]
        turns = self._stacks if self._device is CPU else stages
        work = np.array([sum(map(_work, members)) for members in turns], float)
        rows = len(self._rows) * sum(member.recipe.epochs for member in self._members)
        with contextlib.closing(ProgressBar(rows, shows)) as bar:

            def after_epoch(earlier_work: float) -> bool:
                self._note_results()
                done = earlier_work + sum(_work(member) * _share_done(f) for member, f in self._fits.items())
                before, self.progress = self.progress, done / work.sum()
                bar.advance(int(rows * self.progress) - int(rows * before))
                self._is_stopped = self._is_stopped or bool(callback and callback())
                return self._is_stopped

            for number, members in enumerate(turns):
                left = deadline - time.perf_counter()
                if self._is_stopped or (left <= 0 and any(member.state for member in self._members)):
                    break
                if number and _stage(members[0]) > _stage(turns[number - 1][0]) and not earns_next_stage():
                    break
                # Where time is short, the first stack well trained beats all of them barely begun.
                seconds = left * max(work[number] / work[number:].sum(), 0.5)
                # A callback makes the device hand over its weights after every epoch.
                is_followed = callback or (shows and is_watched())
                follow = partial(after_epoch, work[:number].sum()) if is_followed else None
                hooks = FitHooks(follow, shows_progress=False, independent=True, uploads=uploads)
                self._train(members, seconds, hooks)
        if not any(member.state for member in self._members):
            raise next(fit.error for fit in self._fits.values() if fit.error)
        self._fits = {}

    def _train(self, members: list[Member], seconds: float, hooks: FitHooks) -> None:
        self._fits = {}  # lets go of the last stack's inputs
        data = {
            width: [_first_inputs(part, width, self._device) for part in (self._rows, self._held_out)]
            for width in {member.architecture.sizes[0] for member in members}
        }
        for member in members:
            rows, held_out = data[member.architecture.sizes[0]]
            self._fits[member] = self._begin(member, rows, held_out, seconds)

        def keep() -> bool:
            self._note_results()
            return self._keep()

        end = time.perf_counter() + seconds
        fit_members(list(self._fits.values()), hooks, keep=keep)
        self._note_results()
        for _ in range(_RETRIES):
            diverged = [member for member, fit in self._fits.items() if fit.error]
            if not diverged or self._is_stopped:
                break
            for member in diverged:
                member.recipe = replace(member.recipe, rate=member.recipe.rate * _RETRY_RATE)
                rows, held_out = data[member.architecture.sizes[0]]
                self._fits[member] = self._begin(member, rows, held_out, end - time.perf_counter())
            fit_members([self._fits[member] for member in diverged], hooks, keep=keep)
            self._note_results()

    def _note_results(self) -> None:
        for member, fit in self._fits.items():
            member.state = fit.state if fit.is_usable else None
            self.engine = self.engine or fit.engine

    def _begin(self, member: Member, rows: Rows, held_out: Rows, seconds: float) -> ModelFit:
        recipe, fold, architecture = member.recipe, member.fold, member.architecture
        generator = np.random.RandomState(member.seed)
        parameters = randomness.initial_parameters(
            architecture, recipe.activation, generator, np.float32, recipe.frequency_scale
        )
        architecture.layout.theta(parameters)[-1][:, 0] = self._bias
        state = State(architecture, parameters, (recipe.dropout,) * recipe.depth, weight_averaging=_AVERAGING)
        state.target_scaling, state.loss_factor = member.scaling.for_training, member.scaling.loss_factor
        hyperparameters = Hyperparameters(
            Adam(recipe.rate, beta_2=0.95, weight_decay=recipe.decay),
            recipe.epochs,
            recipe.batch_size,
            schedule="cosine",
            monitor="training" if fold.held_out is None else "score" if fold.merit else "loss",
            max_time=max(seconds, 1e-9),
            warmup_steps=_WARMUP_STEPS,
            anneals_in_time=math.isfinite(seconds),
            shuffles_by_key=True,
        )
        begin_run(state, hyperparameters, self._placement, randomness.state_of(generator))
        validation = fold.held_out and held_out.subset(
            np.arange(len(held_out), dtype=np.int32)[fold.held_out]
        )
        return ModelFit(state, self._placement, rows.subset(fold.training), validation, monitor=fold.merit)


def _stage(member: Member) -> int:
    return member.recipe.stage


def _work(member: Member) -> int:
    return member.architecture.n_parameters * member.recipe.epochs


def _share_done(fit: ModelFit) -> float:
    hyperparameters = fit.hyperparameters
    by_epochs = fit.state.progress.epochs / hyperparameters.epochs
    return 1.0 if fit.run.ended else max(by_epochs, fit.run.seconds / hyperparameters.max_time)
