"""A random permutation that is a formula of its key, so that a GPU can work out an epoch's order by itself.

The CUDA twin is kernels/shuffle.cuh. Each round scrambles the numbers below a power of two, one to one.
A number that lands at or beyond the count is scrambled again until it is below it ("cycle walking").
"""

from __future__ import annotations

import numpy as np

from gpunn.program.layers.dropout import FIRST, STEP, mix
from gpunn.program.parameters import Array

_ROUNDS = 4
_CACHED = 1 << 16  # numbers at a time, which stay in the CPU's cache


def permutation(key: int, count: int) -> Array:
    bits = max(2, (count - 1).bit_length())
    mask, half = np.uint32((1 << bits) - 1), (bits + 1) // 2
    round_keys = mix((key + STEP * np.arange(_ROUNDS)).astype(np.uint32))
    factors = np.uint32(FIRST) + (round_keys >> 16 << 1)  # odd, or two numbers would land in one place

    def scramble(x: Array) -> Array:
        for round_key, factor in zip(round_keys, factors):
            x += round_key
            x *= factor
            x &= mask
            x ^= x >> half
        return x

    places = np.arange(count, dtype=np.uint32)
    for start in range(0, count, _CACHED):
        part = scramble(places[start : start + _CACHED])
        beyond = np.flatnonzero(part >= count)
        while len(beyond):
            part[beyond] = again = scramble(part.take(beyond))
            beyond = beyond.compress(again >= count)
    return places
