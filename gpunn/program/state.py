"""A network's state on the host. Between calls it is the master copy, from which every stored form is made.

It holds only plain arrays and JSON values. docs/file-format.md describes each field.
"""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.program.architecture import Architecture
from gpunn.program.parameters import Array


@dataclass
class History:
    """Lists with one entry for each epoch.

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
    rows: Array = None  # the training rows' indices, if there is a validation split
    validation_rows: Array = None
    shuffle: Array = None  # the row order of the latest epoch
    stride: int = 1  # each member of an ensemble reads a shared shuffle with its own stride and shift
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
    weight_averaging: float = 0.0  # the moving average's decay; if it is set, `parameters` hold the average
    averaging: Array = None  # (2, P): the raw weights and their average, as training left them
    # If it is set, the loss sees the data's own units, and training minimises the loss times this.
    loss_factor: float | None = None
    has_new_head: bool = False  # the last layer was replaced, so the next fit chooses the targets' scaling
    random_layers: int = 0  # how many of the last layers still have their random initial weights
    seen: Array = None  # a stream's summary of its columns, by which it revises the scaling
    is_new_in_stream: bool = False  # the network was untrained when that stream began

    def raw_and_average(self) -> tuple[Array, Array]:
        """The raw and averaged weights to continue from. An edited weight restarts from its new value."""
        if self.averaging is None:
            return self.parameters, self.parameters
        raw, average = self.averaging.astype(self.parameters.dtype, copy=False)
        return np.where(self.parameters == average, raw, self.parameters), self.parameters

    def copy(self) -> State:
        """A copy that a fit may change. It shares the arrays, which are replaced and never written to."""
        result = copy.copy(self)
        result.progress, result.run = copy.copy(self.progress), copy.copy(self.run)
        result.progress.history = History(*map(list, vars(self.progress.history).values()))
        return result

    def encode(self, optimizer: bool = True) -> dict[str, Any]:
        """As nested dicts and lists. Without `optimizer`, what only further training needs is left out."""
        encoded: dict[str, Any] = _plain(self)
        if not optimizer:
            encoded.update(
                dict.fromkeys(("optimizer", "moments", "generator", "run", "averaging", "seen")), steps=0
            )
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
        # An unpickled array may be a memory map of a file that is about to go.
        arrays: dict[str, Any] = {
            name: np.array(value) for name, value in encoded.items() if isinstance(value, np.ndarray)
        }
        state = cls(**encoded | parts | arrays)
        state._check()
        return state

    def _check(self) -> None:
        sizes, size = self.architecture.sizes, self.architecture.n_parameters
        moments = 0 if self.moments is None else len(self.moments)
        checks.dropout_rates(self.dropout, len(sizes) - 2)
        checks.number("weight_averaging", self.weight_averaging, 0, 1)
        if self.loss_factor is not None:
            checks.number("loss_factor", self.loss_factor, closed="neither")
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
