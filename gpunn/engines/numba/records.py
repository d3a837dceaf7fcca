"""The arguments of the compiled ops. Addresses, offsets and strides are in bytes.

A `pitch` is the stride from one line of a matrix to the next, and a `width` the bytes of a line in use.
"""

from __future__ import annotations

import numpy as np


def _record(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields: list[tuple[str, type]] = [(name, np.int64) for name in integers.split()]
    return np.dtype(fields + [(name, np.float64) for name in floats.split()], align=True)


# What the walker is given. A turn is one phase of one step. `lists` holds the address of a list of calls for
# each worker and phase. The `parts` workers that share a model each have a line of `totals` for it.
WALK = _record(
    "first_turn end_turn phases models parts lists steps totals counters yield_cpu model_bytes "
    "plan plan_pitch skip_column loss_weight_column"
)
# Every op's second argument: whose turn it is. `batch` counts the epoch's batches, of all models, and
# `offset` leads from the first model's parameters or moments to this one's.
STEP = _record("model batch offset plan totals", "loss_weight")
LINE = 16  # 8-byte values that one thread's step, totals or counter take, so that none share a cache line
NORM = LINE - 1  # where in its line of the totals a thread leaves its part of the gradient's squared norm

# Records that change between epochs or fits, so that ops are given their address.
EPOCH = _record("order weights")  # each (S, M, B); the second may be 0
SOURCE = _record("address down across table")  # a user's array; `table` holds each bit pattern's value

CHOOSE_ROWS = _record("epoch batch first count rows weights")
READ_ROWS = _record("source scaling columns rows count out pitch")
ONE_HOT = _record("source scaling classes rows count labels out pitch")
SPARSE = _record("values indices starts rows earlier_rows count units theta lines pitch")
TRANSPOSE = _record("rows columns source source_pitch out pitch")  # `rows` and `columns` are those of `out`
PRODUCT = _record(
    "rows columns inner a a_is_parameter a_down a_across b b_pitch out pitch adds "
    "block_inner packed_a packed_b"
)
SKIPPING_PRODUCT = _record(
    "rows columns inner a a_pitch b b_is_parameter b_pitch start start_pitch out pitch masks packed"
)
COUNT_ZEROS = _record("h rows columns pitch most_percent skips plain")
SOFTMAX = _record("classes u targets delta weights width pitch loss_column score_column")
LINE_SUMS = _record("lines count h pitch delta out adds")
WRITE_LINES = _record("source source_pitch lines count out line_pitch model_pitch step_pitch models")
ADD = _record("out source count")
RECLAIM = _record("start stop")
MEASURE = _record("theta gradient count decays penalty settings_pitch is_first")
UPDATE = _record(
    "theta gradient moments moments_pitch count decays rate settings settings_pitch totals parts"
)
# `level` is a line of `Grid.level_table`. grid.py describes a level's gradient.
LOOKUP = _record("x pitch rows level entries weights levels sizes table out")
SCATTER_ADD = _record("x pitch rows level entries weights error row_weights sums keys slots touched found")
MARK_UNTOUCHED = _record("sums count")
UPDATE_ENTRIES = _record("theta moments moments_pitch update block sums keys touched found")

GRID_BLOCK = 64  # rows whose corners are found at a time
UPDATED_BLOCK = 64  # entries of a table that are updated at a time
CACHE_LINE = 64
TILE = 8  # the side of the squares in which matrices are transposed
TILE_ROWS = 6  # of the part of a product that is summed in registers
MASK_BITS = 64  # the lines of `b` that a skipping product works on at a time
PACKED_ROWS = 48  # of `a`, that a product copies at a time
