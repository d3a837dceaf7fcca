"""The tables that the compiled function walks. Addresses and strides are in bytes."""

from __future__ import annotations

from enum import IntEnum

import numpy as np


def _record(names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names.split()], align=True)


class Code(IntEnum):
    END = 0
    GATHER = 1
    PRODUCT = 2
    TRANSPOSE = 3
    ACTIVATE = 4
    MULTIPLY = 5
    LOSS = 6
    SPARSE_FORWARD = 7
    SPARSE_GRADIENT = 8


# out (rows × columns) from a and b. `a_model` is added to `a` for each model: 0 for a thread's own scratch.
OP = _record(
    "code variant layer rows columns inner a a_model a_turned a_pitch b b_turned b_pitch out "
    "tile_rows tile_columns tile_inner"
)

# One thread's scratch, for rows `first` to `first + rows` of each batch.
SHARD = _record("first rows inputs targets weights data_rows earlier_rows spare gradient")

# An array of the user's. `kind` indexes WIDE_TYPES; past those, `table` holds each bit pattern's value.
SOURCE = _record("address kind columns down across table scaling")
BYTE, SHORT, PLAIN_BYTE = 4, 5, 6

# All that the threads share. `loss_parameter` and the others from `order` on are addresses.
JOB = _record(
    "models batch size depth optimizer clipped labels sparse workers shards gemm yield_cpu loss_parameter "
    "order row_weights plan settings dropout parameters moments second_moments segments sums counters"
)
LINE = 16  # 8-byte values that one thread's sums or counters take, so that none share a cache line
NORM = 8  # where in its line of the sums a thread leaves its part of the gradient's squared norm
