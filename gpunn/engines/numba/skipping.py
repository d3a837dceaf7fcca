"""Products with a layer's h that skip its zeros, in the batches that have enough of them."""

from __future__ import annotations

import numpy as np

from gpunn.engines.numba import machine, records
from gpunn.engines.numba.calls import Call, Matrix, Memory, round_up
from gpunn.engines.numba.sources import hand_written

# The sizes below suit AVX2. With AVX-512 it measured no faster than the plain product, and ARM is untried.
SUITS_CPU = "+avx2" in machine.FEATURES and machine.VECTOR_BYTES == 32
_LEAST_BYTES, _LEAST_ROWS = 1 << 17, 32  # of Θ, and of a thread's batch: with less, the copies cost too much
_MOST_PERCENT = 62  # skipping pays while less than this much of h is nonzero
_PANEL = 256  # bytes: the eight registers that hold a row's sums


def may_pay(theta: Matrix, rows: int) -> bool:
    """`theta` is Θᵀ, as stored."""
    is_large = theta.rows * theta.down >= _LEAST_BYTES and rows >= _LEAST_ROWS
    return SUITS_CPU and is_large and theta.down >= _PANEL


class Choice:
    """Chooses the skipping or the plain product, in each batch, from one thread's rows of a layer's h."""

    def __init__(self, memory: Memory, h: Matrix, theta: Matrix) -> None:
        self._skips = memory.zeros(records.LINE, np.int64)
        self._plain = self._skips + 8
        # A part of a panel is stored through a mask, which makes it dearer than a whole one.
        cost = round_up(theta.down, _PANEL) + (_PANEL // 2 if theta.down % _PANEL else 0)
        self.decide = Call.of(
            hand_written("skipping", "count_zeros", memory.dtype),
            records.COUNT_ZEROS,
            h=h.address,
            rows=h.rows,
            columns=h.columns,
            pitch=h.down,
            most_percent=_MOST_PERCENT * theta.down // cost,
            skips=self._skips,
            plain=self._plain,
        )

    def between(self, skipping: list[Call], plain: list[Call]) -> list[Call]:
        """Both lists of calls, each to run only where `decide` has chosen it."""
        ways = (self._skips, skipping), (self._plain, plain)
        return [call._replace(condition=flag) for flag, calls in ways for call in calls]


def multiply(memory: Memory, scratch: int, a: Matrix, b: Matrix, out: Matrix, start: Matrix | None) -> Call:
    """out = start + a @ b. If b is a parameter, `start` must be one too. `scratch` takes a block of b."""
    return Call.of(
        hand_written("skipping", "skipping_product", memory.dtype, _PANEL // memory.dtype.itemsize),
        records.SKIPPING_PRODUCT,
        rows=out.rows,
        columns=out.columns,
        inner=b.rows,
        a=a.address,
        a_pitch=a.down,
        b=b.address,
        b_is_parameter=b.is_parameter,
        b_pitch=b.down,
        start=start.address if start else 0,
        start_pitch=start.down if start else 0,
        out=out.address,
        pitch=out.down,
        masks=memory.zeros(out.rows, np.int64),
        packed=scratch,
    )
