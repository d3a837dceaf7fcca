"""What `Network` and the estimators share: saving, and the options that belong to one run of `fit`."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpunn import checks
from gpunn.data.arrays import device_of
from gpunn.data.rows import Rows, fingerprint
from gpunn.engines.device import explaining_memory_errors
from gpunn.state import State
from gpunn.storage import files
from gpunn.storage.files import PathLike
from gpunn.training.job import Job
from gpunn.training.loop import FitHooks, train
from gpunn.training.placement import Placement
from gpunn.training.ranks import Ranks


class RunOptions(NamedTuple):
    callback: Any = None
    checkpoint: PathLike | None = None
    interval: float = 60.0


class Saveable:
    _checkpoint: tuple[str, float] | None = None  # the file that it was loaded from, and its interval

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        """The fitted model as JSON values and arrays; `_decode` is the inverse."""
        raise NotImplementedError

    def save(self, path: PathLike, optimizer: bool = True) -> None:
        """Write one safetensors file, atomically. `optimizer=False` keeps only what prediction needs."""
        files.write(path, self._encode(optimizer))

    @contextlib.contextmanager
    def _fitting(self, comm: Any = None, X: Any = None) -> Iterator[Ranks]:
        """A fit builds new state and never changes the old, so a failure has only to put that back."""
        before, ranks = dict(vars(self)), Ranks(comm)
        try:
            with ranks.failing_together(), device_of(X), explaining_memory_errors():
                yield ranks
        except BaseException as error:
            if not getattr(error, "keeps_model", False):
                self._put_back(before)
            raise

    def _put_back(self, attributes: dict[str, Any]) -> None:
        vars(self).clear()
        vars(self).update(attributes)

    def _train(
        self,
        jobs: Sequence[Job],
        ranks: Ranks,
        options: RunOptions,
        publish: Callable[[], None],
        published: Callable[[], Sequence[State]],
        shows_progress: bool = True,
    ) -> None:
        """`publish` shows the jobs' states on the model, and `published` reads them back with any edits."""
        callback, hooks = options.callback, FitHooks(ranks=ranks, shows_progress=shows_progress)
        hooks.save_interval = interval = checks.number("checkpoint_interval", options.interval)

        def call_back() -> object:
            publish()
            answer = callback(self)
            for job, state in zip(jobs, published()):
                job.state.parameters[...] = state.parameters
            # Not any true value: a function that records a score may well return it.
            return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))

        def save() -> None:
            publish()
            files.write(path, self._encode(True) | {"checkpoint_interval": interval})

        if callback is not None:
            if not callable(callback):
                raise ValueError(f"callback={callback!r} cannot be called. Give a function of the model.")
            hooks.callback = call_back
        if options.checkpoint is not None:
            if not ranks.rank:
                files.check_writable("checkpoint", options.checkpoint)
            publish()
            files.check_storable(self._encode(False))
            path, hooks.save = os.path.abspath(options.checkpoint), save
        with keeping_model_on_interrupt(jobs, publish):
            train(jobs, hooks)
        if error := next((job.error for job in jobs if job.error), None):
            raise error

    def _resuming(self, callback: Any, path: PathLike | None, interval: float | None) -> RunOptions:
        own_path, own_interval = self._checkpoint or (None, 60.0)
        return RunOptions(
            callback, own_path if path is None else path, own_interval if interval is None else interval
        )


@contextlib.contextmanager
def keeping_model_on_interrupt(jobs: Sequence[Job], publish: Callable[[], None]) -> Iterator[None]:
    """Around training: Ctrl-C keeps what has been learned, unless that is nothing yet, or has diverged."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        if all(job.engine for job in jobs) and not any(job.error for job in jobs):
            publish()
            interrupt.keeps_model = True  # type: ignore[attr-defined]
        raise


def resumed_job(state: State, placement: Placement, rows: Rows, validation: Rows | None, ranks: Ranks) -> Job:
    """The job that a checkpoint's state was taken from, if this is the data that it had."""
    if state.run is None or not state.run.fingerprint:
        raise ValueError("This model holds no run to resume. Load the file that fit(checkpoint=...) wrote.")
    runs = [state.run, *state.run.other_ranks]
    if len(runs) != ranks.size:
        raise ValueError(
            f"The checkpoint was made by {len(runs)} processes, not {ranks.size}. Resume with as many."
        )
    state = state.copy()
    state.run = copy.copy(runs[ranks.rank])
    if state.run.fingerprint != fingerprint(rows, validation):
        raise ValueError(
            "The data differs from what the checkpoint was trained on. Pass the same X, y, weights and "
            "validation data, in the same order; to train on other data, use fit."
        )
    return Job(state, placement, rows, validation)
