"""`partial_fit` of the MLPs: which calls take the fast path, and what that needs from the estimator."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable
from functools import cache
from typing import Any, Self

import numpy as np

from gpunn.data.arrays import device_of
from gpunn.data.rows import Rows
from gpunn.estimators import changes
from gpunn.estimators.base import BaseMLP
from gpunn.estimators.estimator import parameter_names
from gpunn.estimators.model import FitOptions, Given, fit_model
from gpunn.estimators.starting import warn_of_clipped_batch
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.training import randomness
from gpunn.training.members import unchanged_on_failure
from gpunn.training.online import Stream
from gpunn.training.standardizing import follow_stream

_NEED_A_WHOLE_FIT = {"early_stopping": True, "learning_rate": "cosine", "class_weight": "balanced"}
_values_of: Callable[[type], Any] = cache(lambda cls: operator.attrgetter(*parameter_names(cls)))


def is_stochastic(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'.")
    return True


class StreamingMLP(BaseMLP):
    _stream: Stream | None = None  # what the fast path keeps between calls

    def _partial_fit(self, training: tuple[Any, Any, Any], classes: Array, **more: Any) -> Self:
        earlier = stream = self._stream
        given = Given(training, **more)
        with unchanged_on_failure(self), device_of(training[0]):
            self._retrace_functions()
            parameters = _values_of(type(self))(self)
            if stream and not changes.are_equal(parameters, stream.settings[0]):
                stream = self._stream = None
            if not stream:
                self._check_partial_settings()
            continues_fit = self._continues_fit(is_partial=True)
            problem, state = self._read(given, continues_fit, classes), None
            if continues_fit:
                assert self._net
                (head, adopted), state = self._adopt_targets(problem, True), self._net._state
                if head.outputs == state.architecture.sizes[-1]:  # or else `_begin` explains the difference
                    state = follow_stream(state, head, adopted.rows) if self.standardize else state
                    if stream and stream.takes(state, adopted.rows):
                        return self._learn(stream, state, adopted.rows)
            fit = self._begin(problem, True, state)
            fit.expected_epochs = earlier.expected_calls if earlier else 1
            fit_model(self, given, lambda _: [fit], FitOptions())
            kept = tuple(
                copy.copy(one) if isinstance(one, list | dict | np.ndarray) else one for one in parameters
            )
            self._stream = Stream(fit, earlier, (kept, self._settings()))
        return self

    def _learn(self, stream: Stream, state: State, rows: Rows) -> Self:
        """`partial_fit` on the stream's fast path."""
        assert self._net
        warn_of_clipped_batch(stream.settings[1], rows)
        # As in scikit-learn, an integer seed restarts at each call, so equal-sized batches get one order.
        is_seeded = isinstance(self.random_state, int | np.integer)
        if not is_seeded or len(stream.order) != len(rows):
            generator = self._generator()
            # Reading its state takes as long as a step, and a failure need not restore the global generator.
            is_needed = self.random_state is not None or any(state.dropout)
            stream.generator = randomness.state_of(generator) if is_needed else None
            stream.order = generator.permutation(len(rows)) if self.shuffle else np.arange(len(rows))
        seed = (
            randomness.dropout_seed(stream.generator, state.progress.rows_seen) if any(state.dropout) else 0
        )
        try:
            state, engine = stream.learn(state, rows, stream.order, seed)
        except BaseException:
            if stream.generator and not is_seeded:
                self._generator().set_state(stream.generator)
            raise
        self._net._hold(state)
        self._show_progress(engine)
        return self

    def _check_partial_settings(self) -> None:
        self._settings()
        for name, value in _NEED_A_WHOLE_FIT.items():
            if getattr(self, name, None) == value:
                raise ValueError(
                    f"partial_fit does not support {name}={value!r}, which needs a whole fit. Use fit."
                )
