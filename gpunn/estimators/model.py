"""What a call of `fit` or `resume` does on any model, round the training loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpunn import checks
from gpunn.data.arrays import device_of
from gpunn.storage import files
from gpunn.storage.checkpoint import Checkpoint
from gpunn.training.fit import ModelFit
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members, unchanged_on_failure
from gpunn.training.ranks import ALONE, Ranks

_SAVED_EPOCHS = 1000


class Given(NamedTuple):
    """The data as the user holds it: X, y and sample weights, to train on and to validate on."""

    training: tuple[Any, Any, Any]
    held_out: tuple[Any, Any, Any] = (None, None, None)
    ranks: Ranks = ALONE
    derivatives: tuple[Any, float] = (None, 1.0)  # y_gradients and gradient_weight


class FitOptions(NamedTuple):
    callback: Any = None
    checkpoint: files.PathLike | None = None
    interval: float | None = 60.0
    resumes: bool = False


class Trainable(Protocol):
    _checkpoint: tuple[str, float] | None  # the file that it was loaded from, and its interval

    def _show(self, fits: Sequence[ModelFit]) -> None:
        """Hold the fits' states as they stand, and show them in the public attributes."""

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        """Carry what a callback did to the weights and the parameters back into the fits."""

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        """Show fits that have ended well."""

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """The fitted model as JSON values and arrays."""


def fit_model(
    model: Trainable, given: Given, prepare: Callable[[Given], Sequence[ModelFit]], options: FitOptions
) -> None:
    """Train the fits that `prepare` makes of the data. If anything fails, the model stays as it was."""
    ranks = given.ranks
    with unchanged_on_failure(model), ranks.failing_together(), device_of(given.training[0]):
        fits = prepare(given)
        callback, checkpoint = (
            _callback(model, fits, options.callback),
            _checkpoint(model, fits, options, ranks),
        )
        hooks = FitHooks(callback, checkpoint, shows_progress=not fits[0].is_partial)

        def keep() -> bool:
            """Ctrl-C keeps what has been learned, unless that is nothing yet, or has diverged."""
            if is_usable := all(fit.is_usable for fit in fits):
                model._show(fits)
            return is_usable

        fit_members(fits, hooks, ranks, keep)
        model._conclude(fits, warns=not ranks.rank)


def asks_to_stop(answer: object) -> bool:
    """Of a callback's result. Not any true value: a function that records a score may well return it."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))


def _callback(model: Trainable, fits: Sequence[ModelFit], callback: Any) -> Callable[[], bool] | None:
    if callback is None:
        return None
    if not callable(callback):
        raise ValueError(f"callback={callback!r} cannot be called. Give a function of the model.")

    def call_back() -> bool:
        model._show(fits)
        answer = callback(model)
        model._take_edits(fits)
        return asks_to_stop(answer)

    return call_back


def _checkpoint(
    model: Trainable, fits: Sequence[ModelFit], options: FitOptions, ranks: Ranks
) -> Checkpoint | None:
    """`resume` goes on saving to the file that it came from. A new fit has no claim on that file."""
    path, interval = options.checkpoint, options.interval
    loaded_from = vars(model).pop("_checkpoint", None)
    if options.resumes:
        own_path, own_interval = loaded_from or (None, 60.0)
        path, interval = own_path if path is None else path, own_interval if interval is None else interval
    interval = checks.number("checkpoint_interval", interval)
    if path is None:
        return None
    if fits[0].hyperparameters.lbfgs_evaluations:
        raise ValueError("checkpoint needs solver='adam' or 'sgd', not 'lbfgs'.")
    if not ranks.rank:
        files.check_writable("checkpoint", path)

    def encode() -> dict[str, Any]:
        model._show(fits)
        return model._encode(True)

    checkpoint = Checkpoint(path, interval, encode)
    if options.resumes:
        model._checkpoint = checkpoint.path, interval
    else:
        digest = fits[0].fingerprint()  # an ensemble's members share the data
        for fit in fits:
            fit.run.fingerprint = digest
    if not ranks.rank:
        checkpoint.check(options.resumes)
    return checkpoint


def without_early_history(encoded: Any) -> Any:
    """For a file.

    Each call of `partial_fit` adds to the history, so of earlier calls only the latest are kept.
    """
    if isinstance(encoded, list):
        return list(map(without_early_history, encoded))
    if not isinstance(encoded, dict):
        return encoded
    if "progress" not in encoded or "architecture" not in encoded:
        return {key: without_early_history(value) for key, value in encoded.items()}
    progress = encoded["progress"]
    history, kept = progress["history"], max(_SAVED_EPOCHS, progress["epochs"])
    if history["validation_loss"]:  # its best epoch may be an early one
        return encoded
    return encoded | {
        "progress": progress | {"history": {name: line[-kept:] for name, line in history.items()}}
    }
