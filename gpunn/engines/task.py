"""What an engine is built for, and what it is given for each epoch: the order of the rows, and the plan."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np

from gpunn.data.rows import Dataset
from gpunn.engines.shuffling import permutation
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


class Walk(IntEnum):
    """The columns of `Order.walks`, (M, columns)."""

    ROWS = 0  # which line of `rows`
    SHUFFLE = 1  # which line of `shuffles`
    COUNT = 2  # how many rows the model takes this epoch
    STRIDE = 3
    SHIFT = 4
    KEY = 5  # of the permutation that takes the shuffle's place, where there are no shuffles


@dataclass
class Order:
    """A model's p-th row is rows[shuffle[(stride · p + shift) mod count]]; models share lines of both.

    With no lines of shuffles, it is rows[permutation(key, count)[p]].
    """

    rows: Array
    shuffles: Array
    walks: Array
    steps: int
    batch: int

    def positions(self, model: int) -> Array:
        """Where in its line of `rows` each of a model's rows stands, in this epoch's order."""
        _, line, count, stride, shift, key = self.walks[model].tolist()
        if not len(self.shuffles):
            return permutation(key, count)
        if not count or (stride, shift) == (1, 0):
            return self.shuffles[line, :count]
        places = np.arange(shift, shift + stride * count, stride)
        places -= places // count * count  # NumPy vectorises this division, but not %
        return self.shuffles[line].take(places)

    def spread(self, values: Callable[[int], Array], padding: Any) -> Array:
        """Each model's `values`, which stand as its rows do, cut into this epoch's batches: (S, M, B)."""
        result = np.full((len(self.walks), self.steps * self.batch), padding)
        for model, line in enumerate(result):
            positions = self.positions(model)
            line[: len(positions)] = values(model).take(positions)
        return np.ascontiguousarray(result.reshape(-1, self.steps, self.batch).swapaxes(0, 1))

    @cached_property
    def resolved(self) -> Array:
        """The row of the data at each place, −1 for padding."""
        return self.spread(lambda model: self.rows[self.walks[model, Walk.ROWS]], np.int32(-1))

    def leave_out(self, models: Array) -> None:
        """Give these models no rows, and forget any that were looked up ahead."""
        self.walks[models, Walk.COUNT] = 0
        vars(self).pop("resolved", None)


@dataclass
class Epoch:
    order: Order
    plan: Array
    weights: Array = None  # (S, M, B), where any model weighs its rows


@dataclass
class Task:
    """What an engine is built for."""

    stack: Stack
    data: Dataset
    batch: int
    steps: int
    weighted: bool
    order_lines: tuple[int, int, int]  # the lines of `Order.rows` and of `Order.shuffles`, and their length
    window_bytes: int = 0  # where the data stays on the host: the device memory that it streams through
    total_steps: int = 0  # of the whole fit, at most
    max_time: float = math.inf
    # The weight of each of `Order.rows`, if the engine is to work out the batches' weights by itself.
    # An `Epoch` then comes with no weights, and with the plan that it would have without any.
    row_weights: Array = None
