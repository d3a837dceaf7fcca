"""The host state of a network: between calls it is the truth, and every stored form is made from it.

It holds only plain arrays and JSON values. docs/file-format.md describes each field.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.layers.architecture import Architecture, Array

FORMAT_VERSION = 2  # the newest that can be read; a model is written in the oldest that can hold it


@dataclass
class History:
    """Lists with one entry an epoch.

    loss : on the training rows
    validation_loss, validation_score : empty where there was no validation data. The score is accuracy or R².
    seconds : the time that the epoch took
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    validation_score: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)


@dataclass
class Progress:
    """What the stopping rule and the schedules remember, from one call to the next."""

    history: History = field(default_factory=History)
    epochs: int = 0  # of the latest call
    rows_seen: int = 0
    stale_epochs: int = 0
    best_loss: float = math.inf
    best_validation: float = -math.inf  # the score, or minus the validation loss
    initial_rate: float = 0.0
    rate: float = 0.0


@dataclass
class TrainingRun:
    """What a fit needs, besides its data, to go on from the end of an epoch."""

    recipe: dict[str, Any]
    generator: dict[str, Any]
    dropout_seed: int
    rows: Array = None  # where a validation split leaves only some to train on
    validation_rows: Array = None
    shuffle: Array = None  # the latest epoch's
    stride: int = 1  # an ensemble's members walk a shared shuffle each in their own way
    shift: int = 0
    best_parameters: Array = None
    seconds: float = 0.0
    ended: str | None = None  # why: epochs, converged, time, callback, diverged, or for L-BFGS stalled
    fingerprint: str | None = None  # of the data, in a checkpoint
    other_ranks: list[TrainingRun] = field(default_factory=list)


@dataclass
class State:
    architecture: Architecture
    parameters: Array  # flat and unpadded
    dropout: tuple[float, ...]
    input_scaling: Array = None  # (2, inputs): the network sees (x − [0]) · [1]
    target_scaling: Array = None  # (2, outputs), likewise
    optimizer: str | None = None
    moments: Array = None
    steps: int = 0
    generator: dict[str, Any] | None = None
    progress: Progress = field(default_factory=Progress)
    run: TrainingRun | None = None
    weight_averaging: float = 0.0  # the decay of the moving average that `parameters` then are
    averaging: Array = None  # (2, P): the raw weights and their average, as training left them

    def raw_and_average(self) -> tuple[Array, Array]:
        """What training goes on from. A weight that was changed since starts again from its new value."""
        if self.averaging is None:
            return self.parameters, self.parameters
        raw, average = self.averaging.astype(self.parameters.dtype, copy=False)
        return np.where(self.parameters == average, raw, self.parameters), self.parameters

    def copy(self) -> State:
        """One that a fit may change, leaving this as it is."""
        result = copy.copy(self)
        result.parameters, result.moments = self.parameters.copy(), copy.copy(self.moments)
        result.progress, result.run = copy.copy(self.progress), copy.copy(self.run)
        result.progress.history = History(*map(list, vars(self.progress.history).values()))
        return result

    def encode(self, optimizer: bool = True) -> dict[str, Any]:
        """As nested dicts and lists. Without `optimizer`, what only further training needs is left out."""
        encoded: dict[str, Any] = _plain(self)
        if not optimizer:
            encoded.update(optimizer=None, moments=None, steps=0, generator=None, run=None, averaging=None)
        if self.weight_averaging or encoded["averaging"] is not None:
            return encoded | {"format_version": 2}
        del encoded["weight_averaging"], encoded["averaging"]
        return encoded

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> State:
        progress = encoded["progress"]
        parts: dict[str, Any] = {
            "architecture": Architecture.decode(encoded["architecture"]),
            "dropout": tuple(encoded["dropout"]),
            "progress": Progress(**progress | {"history": History(**progress["history"])}),
            "run": encoded["run"] and _decode_run(encoded["run"]),
        }
        stored = {name: value for name, value in encoded.items() if name != "format_version"}
        state = cls(**stored | parts).copy()  # an unpickled array may be a read-only memory map
        state._check()
        return state

    def _check(self) -> None:
        sizes, size = self.architecture.sizes, self.architecture.n_parameters
        moments = 0 if self.moments is None else len(self.moments)
        checks.dropout_rates(self.dropout, len(sizes) - 2)
        checks.number("weight_averaging", self.weight_averaging, 0, 1)
        expected = {"parameters": (size,), "moments": (moments, size), "averaging": (2, size)}
        expected |= {"input_scaling": (2, sizes[0]), "target_scaling": (2, sizes[-1])}
        for name, shape in expected.items():
            if (array := getattr(self, name)) is not None and array.shape != shape:
                raise ValueError(f"{name} has shape {array.shape}, where layers {sizes} need {shape}")


def _decode_run(encoded: dict[str, Any]) -> TrainingRun:
    return replace(TrainingRun(**encoded), other_ranks=[_decode_run(run) for run in encoded["other_ranks"]])


def _plain(value: Any) -> Any:
    if isinstance(value, Architecture):
        return value.encode()
    if is_dataclass(value):
        return {item.name: _plain(getattr(value, item.name)) for item in fields(value)}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def check_version(version: object, what: str) -> None:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{what} has the format version {version!r}, which no gpunn writes.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{what} was saved by a newer gpunn, in format version {version}; "
            f"this one reads up to {FORMAT_VERSION}. Upgrade gpunn."
        )
