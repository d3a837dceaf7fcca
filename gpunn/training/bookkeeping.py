"""Giving a stack's fits their epochs' results, without keeping the device waiting.

`ModelFit.end_epoch` decides everything, one model at a time. Most epochs cannot change what a model does
next, so only the others are told at once; the rest catch up when the next epoch has been launched.
If no model need be told at once, even working out the losses waits until then.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gpunn.program.parameters import Array
from gpunn.training.fit import ModelFit


class Results(NamedTuple):
    """Of one epoch, each (M,)."""

    steps: Array
    rows: Array
    loss: Array = None  # or None, if Ctrl-C came before the epoch's end
    validation: tuple[Array, Array] | None = None  # the loss and the score
    seconds: float = 0.0


class Bookkeeper:
    def __init__(self, fits: Sequence[ModelFit]) -> None:
        self._fits, hypers = fits, [fit.hyperparameters for fit in fits]
        self.running = np.array([not fit.run.ended for fit in fits])
        self.rates = np.array([fit.state.progress.rate for fit in fits])
        self.seconds = np.array([fit.run.seconds for fit in fits])
        self.set_up_seconds = 0.0
        self.max_time = np.array([hyper.max_time for hyper in hypers])
        self._has_time_limit = np.isfinite(self.max_time).any()
        self.epoch_seconds = (fits[0].state.progress.history.seconds or [0.0])[-1]
        self._watches_score = np.array([hyper.monitor == "score" for hyper in hypers])
        self._keeps_best = np.array([hyper.monitor != "training" for hyper in hypers])
        self._best = np.array([fit.state.progress.best_validation for fit in fits])
        self._is_urgent = np.array([fit.needs_next_result_at_once() for fit in fits])
        self._results: Results | None = None
        self._waiting: deque[int] = deque()
        self._postponed: Callable[[], Results] | None = None

    def count_set_up(self, seconds: float) -> None:
        """Count the time before the first step towards `max_time`."""
        self.seconds, self.set_up_seconds = self.seconds + seconds, seconds
        for fit in self._fits:
            fit.run.seconds += seconds

    @property
    def has_postponed(self) -> bool:
        return self._postponed is not None

    def can_postpone(self) -> bool:
        """Whether the epoch under way leaves every model running at its rate, if none diverges."""
        return not (self._has_time_limit or np.count_nonzero(self._is_urgent & self.running))

    def postpone(self, results: Callable[[], Results]) -> None:
        """They are worked out and taken in `catch_up`."""
        self._postponed = results

    def take(self, results: Results) -> Array:
        """Returns which models have just had the epoch that they should keep."""
        self.catch_up()
        self._results, ran, is_best = results, self.running.copy(), np.zeros(len(self._fits), bool)
        urgent = ran
        if results.loss is not None:
            self.seconds, self.epoch_seconds = self.seconds + ran * results.seconds, results.seconds
            is_valid = ran & np.isfinite(results.loss)
            urgent = ran & (self._is_urgent | ~is_valid | (self.seconds >= self.max_time))
            if results.validation:
                merit = np.where(self._watches_score, results.validation[1], -results.validation[0])
                is_best = is_valid & self._keeps_best & (merit > self._best)
                self._best[is_best] = merit[is_best]
        self._waiting.extend((ran & ~urgent).nonzero()[0].tolist())
        for model in urgent.nonzero()[0].tolist():
            self._tell(model)
        return is_best

    def catch_up(self) -> None:
        if self._postponed:
            results, self._postponed = self._postponed(), None
            self.take(results)
        while self._waiting:
            self._tell(self._waiting.popleft())

    def _tell(self, model: int) -> None:
        fit, results = self._fits[model], self._results
        assert results is not None
        fit.state.steps += int(results.steps[model])
        if results.loss is None:
            return
        if rows := int(results.rows[model]):
            both = results.validation
            validation = both and (float(both[0][model]), float(both[1][model]))
            fit.end_epoch(float(results.loss[model]), validation, rows, results.seconds)
        else:  # time ran out before its first batch with any weight
            fit.run.ended = "time"
        self.running[model], self.rates[model] = not fit.run.ended, fit.state.progress.rate
        self._is_urgent[model] = fit.needs_next_result_at_once()
