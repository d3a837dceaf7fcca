"""Dropout. Masks are a hash of seed, step, layer, unit and row, so that every engine drops the same units.

The CUDA twin is kernels/dropout.cuh. A unit is kept where mix(unit_key + ROW · row) ≥ rate · 2³².
"""

from __future__ import annotations

import numpy as np

from gpunn.program.layers.backprop import Backward, Tensor
from gpunn.program.parameters import Array
from gpunn.program.recorder import Recorder

STEP, LAYER, UNIT, ROW = 0x9E3779B9, 0x7FEB352D, 0x846CA68B, 0x9E3779B1
FIRST, SECOND = 0x85EBCA6B, 0xC2B2AE35  # the multipliers of MurmurHash3's finaliser


class Dropout:
    parameters = ()

    def __init__(self, number: int) -> None:
        self.number = number

    def __call__(self, ops: Recorder, h: Tensor) -> tuple[Tensor, Backward]:
        if self.number not in ops.dropping_layers:
            return h, lambda error: error
        mask = ops.dropout_mask(self.number, h.units)  # 0 for a dropped unit, 1 / (1 − rate) for a kept one
        return h * mask, lambda error: error * mask


def mix(x: Array, spare: Array = None) -> Array:
    """Scramble a uint32 array in place."""
    x ^= np.right_shift(x, 16, out=spare)
    x *= np.uint32(FIRST)
    x ^= np.right_shift(x, 13, out=spare)
    x *= np.uint32(SECOND)
    x ^= np.right_shift(x, 16, out=spare)
    return x


def step_keys(seeds: Array, steps: Array) -> Array:
    return mix((seeds + steps * STEP).astype(np.uint32))


def unit_offsets(layer: int, units: int) -> Array:
    """unit_key = mix(step_key + these)."""
    return (layer * LAYER + np.arange(units, dtype=np.int64) * UNIT).astype(np.uint32)


def row_offsets(first_row: int, rows: int) -> Array:
    return (np.arange(first_row, first_row + rows, dtype=np.int64) * ROW).astype(np.uint32)


def thresholds(rates: Array) -> Array:
    return (rates * 2**32).astype(np.uint32)
