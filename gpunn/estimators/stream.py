"""A run of `partial_fit` calls with nothing changed in between, so that what the first one set up holds."""

from __future__ import annotations

import copy
import operator
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpunn.data.rows import Rows
from gpunn.engines.backend import choose_device
from gpunn.engines.device import Device
from gpunn.engines.ops import Dataset
from gpunn.estimators.changes import are_equal
from gpunn.estimators.inputs import Problem
from gpunn.estimators.starting import generator_of, warn_of_clipped_batch
from gpunn.layers.architecture import Array
from gpunn.training import randomness
from gpunn.training.fit import ModelFit
from gpunn.training.online import OnlineTrainer, is_small

if TYPE_CHECKING:
    from gpunn.estimators.base import BaseMLP

# A stream that has lasted so far is expected to go on much longer. `auto` is asked again as it doubles.
_EXPECTED_GROWTH = 32
_FIRST_REVIEW = 16  # calls


class Draw(NamedTuple):
    order: Array  # of a call's rows
    generator_before: dict[str, Any] | None


class Stream:
    """Takes over the fit of a call that went through the training loop."""

    def __init__(self, model: BaseMLP, fit: ModelFit, earlier_calls: int) -> None:
        self.calls, self._fit = earlier_calls + 1, fit
        # Neither the user's arrays nor the model are kept alive from here.
        fit.given = fit.rows = Rows(Dataset(np.empty((0, 0)), np.empty(0)))
        fit.model = weakref.proxy(model)
        self._parameters_of = operator.attrgetter(*model._parameters())
        self._parameters = tuple(
            copy.copy(value) if isinstance(value, list | np.ndarray) else value
            for value in self._parameters_of(model)
        )
        self._trainer: OnlineTrainer | None = None
        self._next_review = _FIRST_REVIEW
        self._seeded_draw: Draw | None = None

    @property
    def expected_calls(self) -> int:
        return _EXPECTED_GROWTH * self.calls if self.calls >= _FIRST_REVIEW else 1

    def continues(self, model: BaseMLP) -> bool:
        """Edits inside `coefs_` do not end it, as each call reads the weights afresh."""
        is_same_state = model._network()._state is self._fit.state
        return is_same_state and are_equal(self._parameters_of(model), self._parameters)

    def takes(self, problem: Problem) -> bool:
        """What it does not goes to the training loop, which also explains a wrong number of outputs."""
        return problem.outputs == self._fit.state.architecture.sizes[-1] and is_small(self._fit, problem.rows)

    def learn(self, model: BaseMLP, rows: Rows) -> str:
        """One epoch, as the training loop would run it. Returns the engine's name."""
        fit = self._fit
        fit.check_rows("sample_weight", rows)
        warn_of_clipped_batch(model, rows, fit.hyperparameters)
        device = choose_device(fit.placement.device, rows.data.X)
        draw = self._draw(model, len(rows))
        try:
            seed = 0
            if draw.generator_before and any(fit.state.dropout):
                seed = randomness.dropout_seed(draw.generator_before, fit.state.progress.rows_seen)
            with device.active():
                trainer = self._trainer_for(device, rows)
                trainer.run_epoch(rows, draw.order, seed)
        except BaseException:
            if draw.generator_before:
                generator_of(model).set_state(draw.generator_before)
            self._trainer = None  # its buffers may hold NaN
            raise
        self.calls += 1
        fit.print_lines()
        return trainer.engine_name

    def _trainer_for(self, device: Device, rows: Rows) -> OnlineTrainer:
        is_review_due = self.calls >= self._next_review and self._fit.placement.engine == "auto"
        if is_review_due or not self._trainer or not self._trainer.takes(device, rows):
            self._fit.expected_epochs = self.expected_calls
            self._trainer = OnlineTrainer(self._fit, device, rows)
            self._next_review = max(_FIRST_REVIEW, 2 * self.calls)
        return self._trainer

    def _draw(self, model: BaseMLP, count: int) -> Draw:
        """A seed starts each call afresh, as in scikit-learn, so as many rows get the same order again."""
        if self._seeded_draw and len(self._seeded_draw.order) == count:
            return self._seeded_draw
        generator, fit = generator_of(model), self._fit
        # Reading the state takes as long as a step, and NumPy's global generator is not ours to put back.
        is_needed = model.random_state is not None or any(fit.state.dropout)
        before = randomness.state_of(generator) if is_needed else None
        draw = Draw(generator.permutation(count) if fit.hyperparameters.shuffle else np.arange(count), before)
        self._seeded_draw = draw if isinstance(model.random_state, int | np.integer) else None
        return draw
