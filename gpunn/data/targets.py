"""Targets that are numbers: their range, their shape, and those that are missing."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, to_host
from gpunn.data.reading import as_numbers, check_finite, check_length
from gpunn.formulas.losses import Loss, objective_of
from gpunn.formulas.outputs import EXP, SIGMOID, SOFTMAX
from gpunn.layers.architecture import Architecture, Array


def known_or_zero(targets: Array) -> Array:
    if targets.dtype.kind != "f" or not np.isnan(targets.min()):
        return targets
    return namespace(targets).where(np.isnan(targets), 0, targets)


def check_targets_finite(name: str, targets: Array, dtype: np.dtype[Any], ignores_missing: bool) -> None:
    advice = "Drop such rows, or pass missing_targets='ignore'."
    check_finite(name, known_or_zero(targets) if ignores_missing else targets, dtype, nan_advice=advice)


def empty_rows(targets: Array) -> Array:
    """Which rows have no target but NaN, on the host; or None if each has one."""
    if targets.dtype.kind != "f":
        return None
    empty = to_host(np.isnan(targets).reshape(len(targets), -1).all(axis=1))
    return empty if empty.any() else None


def without_weight(weights: Array, empty: Array) -> Array:
    return weights if empty is None else np.where(empty, 0.0, 1.0 if weights is None else weights)


def check_target_range(name: str, targets: Array, loss: str | Loss) -> None:
    output = objective_of(loss).output
    if output in (EXP, SIGMOID, SOFTMAX):
        known, highest = known_or_zero(targets), 1 if output is SIGMOID else np.inf
        for value in (float(known.min()), float(known.max())):
            if not 0 <= value <= highest:
                allowed = "from 0 to 1" if highest == 1 else "of 0 or more"
                raise ValueError(f"{name} holds {value:g}, but loss={loss!r} needs targets {allowed}.")


def read_targets(
    T: Any, rows: int, architecture: Architecture, dtype: np.dtype[Any], name: str = "T"
) -> tuple[Array, Array]:
    """A `Network`'s targets, as int32 labels (rows,) or numbers (rows, outputs); and their `empty_rows`."""
    T = as_numbers(name, T.toarray() if is_sparse(T) else T)
    outputs, objective = architecture.sizes[-1], architecture.objective
    check_length(name, T, rows)
    check_targets_finite(name, T, dtype, architecture.ignores_missing)
    empty = empty_rows(T) if architecture.ignores_missing else None
    is_column = T.shape[1:] in ((), (1,))
    if objective.classifies and is_column and (outputs > 1 or objective.output is SOFTMAX):
        labels = _labels(name, known_or_zero(T).reshape(rows), outputs)
        if empty is None:
            return labels, None
        return (labels[:, None] == namespace(T).arange(outputs)) & ~np.isnan(T).reshape(rows, 1), empty
    if is_column and isinstance(architecture.loss_parameter, tuple):  # every quantile has the same target
        T = T.reshape(rows, 1).repeat(outputs, axis=1)
    if (T.shape[1:] or (1,)) != (outputs,):
        raise ValueError(
            f"{name} has shape {T.shape}, but the network has {outputs} outputs. Give {(rows, outputs)}."
        )
    check_target_range(name, T, architecture.loss)
    # Under softmax a target of 0 adds nothing. The other losses look for NaN themselves.
    return (known_or_zero(T) if objective.output is SOFTMAX else T).reshape(rows, outputs), empty


def _labels(name: str, labels: Array, outputs: int) -> Array:
    wrong = (labels < 0) | (labels > np.int64(outputs - 1))
    wrong = wrong | (labels != namespace(labels).floor(labels)) if labels.dtype.kind == "f" else wrong
    if wrong.any():
        row = int(wrong.argmax())
        advice = " For two classes on one unit, use loss='binary_cross_entropy'." if outputs == 1 else ""
        raise ValueError(
            f"{name} holds the label {labels[row].item()!r} at row {row}. "
            f"With {outputs} outputs, labels are whole numbers from 0 to {outputs - 1}.{advice}"
        )
    return labels.astype(np.int32)
