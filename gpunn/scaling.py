"""`scaling_`: how a model standardises its inputs and targets."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.data.reading import as_numbers
from gpunn.formulas.outputs import EXP
from gpunn.layers.architecture import Array
from gpunn.state import State


class Scaling(NamedTuple):
    """The layers see (x − input_mean) / input_scale, and learn (y − target_mean) / target_scale.

    A classifier has None for the targets'. The arrays are read-only: assign a new `scaling_` to change them.
    """

    input_mean: Array
    input_scale: Array
    target_mean: Array = None
    target_scale: Array = None


def scaling_of(state: State) -> Scaling | None:
    parts: list[Array] = []
    for stored in (state.input_scaling, state.target_scaling):
        pair = None if stored is None else np.stack([stored[0], 1 / stored[1]])
        if pair is not None:
            pair.flags.writeable = False
        parts += [None, None] if pair is None else list(pair)
    return None if all(part is None for part in parts) else Scaling(*parts)


def as_scaling(value: object) -> Scaling | None:
    if value is not None and not (isinstance(value, tuple | list) and len(value) in (2, 4)):
        raise ValueError(
            f"scaling_={value!r} is not allowed. Give another model's scaling_, (input_mean, input_scale), "
            "(input_mean, input_scale, target_mean, target_scale) or None."
        )
    return None if value is None else Scaling(*value)


def with_scaling(state: State, scaling: Scaling | None, classifies: bool) -> State:
    given, sizes = scaling or Scaling(None, None), state.architecture.sizes
    inputs, targets = _stored("input", *given[:2], sizes[0]), _stored("target", *given[2:], sizes[-1])
    if targets is not None and classifies:
        raise ValueError("scaling_ has a target_mean, but classes are not scaled. Give scaling_[:2].")
    if targets is not None and state.architecture.objective.output is EXP and targets[0].any():
        raise ValueError("scaling_ has a target_mean, but loss='poisson' needs positive targets. Make it 0.")
    return replace(state, input_scaling=inputs, target_scaling=targets)


def _stored(side: str, mean: Array, scale: Array, columns: int) -> Array:
    if mean is None and scale is None:
        return None
    mean = to_host(as_numbers(f"scaling_.{side}_mean", mean)).astype(np.float64)
    scale = to_host(as_numbers(f"scaling_.{side}_scale", scale)).astype(np.float64)
    if (mean.shape, scale.shape) != ((columns,), (columns,)):
        raise ValueError(
            f"scaling_ has {side}_mean of shape {mean.shape} and {side}_scale of shape {scale.shape}, "
            f"but the model has {columns} {side}s. Give one number for each."
        )
    if not (np.isfinite([mean, scale]).all() and (scale > 0).all()):
        raise ValueError(f"scaling_ needs a finite {side}_mean, and a finite {side}_scale above 0.")
    return np.stack([mean, 1 / scale])
