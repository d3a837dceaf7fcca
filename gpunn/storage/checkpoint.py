"""Writing checkpoints, which must never cost the fit in progress nor an earlier one."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable
from typing import Any

from gpunn.errors import warn
from gpunn.storage import files

_RETRY_SECONDS = 5.0


class Checkpoint:
    def __init__(self, path: files.PathLike, interval: float, encode: Callable[[], dict[str, Any]]) -> None:
        self.path, self.interval, self._encode = os.path.abspath(path), interval, encode
        self._spare_name: str | None = None  # where the file that is there now goes, before the first write
        self._is_failing = False
        self.postpone(interval)

    def check(self, resumes: bool) -> None:
        """Before the first epoch: the model can be stored, and no other run's work will be written over."""
        model = self._encode()
        files.check_storable(model)
        held = _held_states(self.path)
        if not held or (resumes and _is_same_run(held[0], _states(model)[0])):
            return
        if resumes or any(state["run"] and not state["run"]["ended"] for state in held):
            stem, extension = os.path.splitext(os.path.realpath(self.path))
            names = (f"{stem}.earlier-{number}{extension}" for number in itertools.count(1))
            self._spare_name = next(name for name in names if not os.path.lexists(name))
            epoch = max(state["progress"]["epochs"] for state in held)
            what = "another run" if resumes else "an unfinished run"
            way_out = (
                "" if resumes else " To go on with that run, call gpunn.load(path).resume(X, y), not fit."
            )
            warn(
                f"checkpoint={self.path!r} holds {what}, at epoch {epoch}. "
                f"It will be moved to {self._spare_name!r} when this fit first saves.{way_out}"
            )

    def postpone(self, seconds: float) -> None:
        self._due = time.perf_counter() + seconds

    def is_due(self) -> bool:
        return time.perf_counter() >= self._due

    def save(self, is_last: bool) -> None:
        model = self._encode() | {"checkpoint_interval": self.interval}
        try:
            if self._spare_name and os.path.exists(self.path):
                os.replace(os.path.realpath(self.path), self._spare_name)
            self._spare_name = None
            files.write(self.path, model)
        except (OSError, ValueError, MemoryError) as error:
            if is_last or not self._is_failing:
                way_on = (
                    "The model is fitted: save it elsewhere"
                    if is_last
                    else "Training goes on, and tries again"
                )
                warn(
                    f"The checkpoint {self.path!r} could not be written ({error}). {way_on}.", RuntimeWarning
                )
            self._is_failing = True
        else:
            self._is_failing = False
        self.postpone(min(self.interval, _RETRY_SECONDS) if self._is_failing else self.interval)


def _states(model: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of an encoded `Network`, estimator or ensemble."""
    return [member.get("network", member)["state"] for member in model.get("members", [model])]


def _held_states(path: str) -> list[dict[str, Any]]:
    try:
        return _states(files.read(path))
    except (OSError, ValueError, LookupError):
        return []


def _is_same_run(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """The same data, and the same losses as far as both have come."""
    losses = [state["progress"]["history"]["loss"] for state in (one, other)]
    same_data = one["run"] and one["run"]["fingerprint"] == other["run"]["fingerprint"]
    return bool(same_data) and all(a == b for a, b in zip(*losses))
