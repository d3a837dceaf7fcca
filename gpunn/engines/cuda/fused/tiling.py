"""How a warp's lanes share a product, chosen by a count of the cycles that each way would take.

The counts are those of a generic multiprocessor. They only rank the ways.
"""

from __future__ import annotations

import itertools
import math
from functools import cache
from typing import NamedTuple

from gpunn.program.formulas.formula import Formula

THREADS, WARPS = 256, 8
SCHEDULERS = 4  # each issues one warp's instruction a cycle
SHARED_LOAD_CYCLES, GLOBAL_LOAD_CYCLES = 3, 4  # for which a warp's load of packs holds the load unit
SHARED_LATENCY, L2_LATENCY = 30, 250

_POWERS = 1, 2, 4, 8, 16, 32
_LONG_PRIMITIVES = {"divide", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "expit", "ndtr", "sin", "cos"}
_LONG_INSTRUCTIONS = 15


class Tiling(NamedTuple):
    cycles: float
    lanes: tuple[int, ...]  # the arguments of its template in kernels/fused_product.cuh
    parts: int  # a warp takes one at a time


def instructions(formula: Formula) -> int:
    """About as many as one element takes, with its loads and stores."""
    nodes = [node.op for node in formula.nodes if node.op != "constant"]
    return sum(_LONG_INSTRUCTIONS if op in _LONG_PRIMITIVES else 1 for op in nodes)


def _exchange(sums: int, lanes: int) -> tuple[int, int]:
    """The packs that a lane shuffles in `add_across_lanes`, and those that it is left with."""
    kept = max(1, sums // lanes)
    return sums - kept + max(1, lanes // sums).bit_length() - 1, kept


@cache
def product_tiling(
    units: int, terms: int, tile: int, pack: int, transposed: bool, through_l2: bool, epilogue: int
) -> Tiling:
    """Lanes: along the rows, along the units, and each one's rows. `epilogue` is instructions an element."""
    # On chip, eight lanes share each pack of weights. Through L2, no two lanes load the same one.
    row_lanes = 1 if through_l2 else 8

    def tiling(unit_lanes: int, rows: int) -> Tiling:
        sum_lanes = 32 // (row_lanes * unit_lanes)
        parts = tile // (row_lanes * rows) * math.ceil(units / (unit_lanes * pack))
        rounds = math.ceil(terms / (sum_lanes * pack))
        shuffled, kept = _exchange(rows, sum_lanes)
        issued = rounds * (pack + rows + pack * pack * rows) + pack * (4 * shuffled + kept * epilogue)
        across, along = (unit_lanes, sum_lanes) if transposed else (sum_lanes, unit_lanes)
        lines = across * math.ceil(along / 8)  # of 128 bytes, in a warp's load of weights
        weight_load = max(GLOBAL_LOAD_CYCLES, lines) if through_l2 else SHARED_LOAD_CYCLES
        loading = rounds * (pack * weight_load + rows * SHARED_LOAD_CYCLES) + pack * shuffled
        waits = math.ceil(rounds / 4) * L2_LATENCY if through_l2 else math.ceil(rounds / 2) * SHARED_LATENCY
        busy = max(math.ceil(parts / SCHEDULERS) * issued, parts * loading)
        return Tiling(busy + math.ceil(parts / WARPS) * waits, (row_lanes, unit_lanes, rows), parts)

    # Two or four lanes along a transposed sum would end on rows that meet in a bank.
    conflicting = (8, 16) if through_l2 and transposed else ()
    unit_lanes = [lanes for lanes in _POWERS if row_lanes * lanes <= 32 and lanes not in conflicting]
    rows = [count for count in _POWERS[:4] if row_lanes * count <= tile]
    return min(itertools.starmap(tiling, itertools.product(unit_lanes, rows)))


@cache
def outer_product_tiling(inputs: int, units: int, tile: int, pack: int) -> Tiling:
    """Lanes: along the units, and along the inputs."""
    height = 1 if inputs == 1 else pack

    def tiling(unit_lanes: int, input_lanes: int) -> Tiling:
        sum_lanes = 32 // (unit_lanes * input_lanes)
        parts = math.ceil(units / (unit_lanes * pack)) * math.ceil(inputs / (input_lanes * height))
        rounds, (shuffled, kept) = tile // sum_lanes, _exchange(height, sum_lanes)
        issued = rounds * (2 + height * pack) + pack * (4 * shuffled + 2 * kept)
        loading = 2 * (rounds + kept) * SHARED_LOAD_CYCLES + pack * shuffled
        busy = max(math.ceil(parts / SCHEDULERS) * issued, parts * loading)
        waits = math.ceil(rounds / 4) * SHARED_LATENCY
        return Tiling(busy + math.ceil(parts / WARPS) * waits, (unit_lanes, input_lanes), parts)

    # The eight lanes that shared memory serves together stay in one row of the tile, and where the layer
    # is wide enough, in one row of the gradient.
    unit_lanes = next((lanes for lanes in (1, 2, 4) if lanes * pack >= units), 8)
    return min(tiling(unit_lanes, lanes) for lanes in _POWERS if 8 <= unit_lanes * lanes <= 32)
