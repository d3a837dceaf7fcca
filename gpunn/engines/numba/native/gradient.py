"""What happens to the gradient before the update: the threads' shares are added, and its norm is taken."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native.instructions import pointer, record
from gpunn.engines.numba.native.vectors import (
    REGISTER_LANES,
    in_float64,
    load_first,
    multiply_add,
    store_first,
    sum_lanes,
    zeros,
)
from gpunn.engines.numba.records import ADD, LINE_SUMS, MEASURE, NORM, STEP


def add(dtype: Any) -> Any:
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step: int) -> None:
        a, zero = record(arguments, ADD), zeros(dtype, lanes)
        out, source, count = a.out, a.source, a.count
        for i in range(0, count, lanes):
            total = load_first(out + i * size, zero, count - i) + load_first(
                source + i * size, zero, count - i
            )
            store_first(out + i * size, total, count - i)

    return op


def measure(dtype: Any) -> Any:
    """Adds the squares of the penalised gradient to this thread's part of its norm."""
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step_address: int) -> None:
        m, step, zero = record(arguments, MEASURE), record(step_address, STEP), zeros(dtype, lanes)
        penalty = m.decays * pointer(m.penalty + step.model * m.settings_pitch, np.float64)[0]
        squares = in_float64(zero)  # in which a large gradient's square does not overflow
        for i in range(0, m.count, lanes):
            theta = load_first(m.theta + step.offset + i * size, zero, m.count - i)
            g = in_float64(load_first(m.gradient + i * size, zero, m.count - i) + penalty * theta)
            squares += g * g
        totals = pointer(step.totals, np.float64)
        totals[NORM] = sum_lanes(squares) + (0.0 if m.is_first else totals[NORM])

    return op


def line_sums(dtype: Any) -> Any:
    """The gradient of a layer with one unit: each line of h times δ.

    A product would use one lane of a vector.
    """
    size, lanes = np.dtype(dtype).itemsize, REGISTER_LANES[dtype]

    def op(arguments: int, step: int) -> None:
        s, zero = record(arguments, LINE_SUMS), zeros(dtype, lanes)
        out, count, delta = pointer(s.out, dtype), s.count, s.delta
        for line in range(s.lines):
            h, total = s.h + line * s.pitch, zero
            for i in range(0, count, lanes):
                x = load_first(h + i * size, zero, count - i)
                total = multiply_add(x, load_first(delta + i * size, zero, count - i), total)
            out[line] = sum_lanes(total) + out[line] if s.adds else sum_lanes(total)

    return op
