"""`fit` and `resume`, whose keywords are the same for one estimator and for an ensemble."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from gpunn.model import RunOptions, Saveable
from gpunn.storage.files import PathLike
from gpunn.training.ranks import Ranks

Given = tuple[Any, Any, Any]  # X, y and sample weights, as the user holds them
NOTHING: Given = None, None, None


class Fitting(Saveable):
    def _fit(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        raise NotImplementedError

    def _resume(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        raise NotImplementedError

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Self], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float = 60.0,
        comm: Any = None,
    ) -> Self:
        """Train on X and y. If that fails, the estimator stays as it was.

        X_val and y_val are scored after each epoch, and with `early_stopping` take the place of the split.
        `callback(estimator)` runs after each epoch and stops the fit by returning True. `checkpoint` names
        a file for `resume`. With `comm`, an MPI communicator, X and y are this process's share.
        """
        with self._fitting(comm, X) as ranks:
            options = RunOptions(callback, checkpoint, checkpoint_interval)
            self._fit((X, y, sample_weight), (X_val, y_val, sample_weight_val), ranks, options)
        return self

    def resume(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Self], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float | None = None,
        comm: Any = None,
    ) -> Self:
        """Finish the fit that a loaded checkpoint was in, given the same data, saving to the same file."""
        with self._fitting(comm, X) as ranks:
            options = self._resuming(callback, checkpoint, checkpoint_interval)
            self._resume((X, y, sample_weight), (X_val, y_val, sample_weight_val), ranks, options)
        return self
