"""What a program's ops work on: a stack of models, their data, and the tables that plan an epoch.

Shape letters, in Python and CUDA alike: M models, B rows of a batch, S steps of an epoch,
K outputs, P parameters of one model. A layer's values are (M, units, B): a column is one row of data.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, Protocol, cast

import numpy as np

from gpunn.layers.architecture import Architecture, Array, Layout


class Runner(Protocol):
    """A recorded step bound to buffers on a device. `Device.ops` gives one, for passes outside training."""

    stack: Stack
    batch: int
    program: Any
    flat_gradient: Array  # (M, P)

    def bind(self, step: Any) -> None:
        """Record a function of layers/steps.py in this device's style, and allocate its buffers."""

    def array(self, value: Any) -> Array:
        """A value of the program as a view (M, units, batch or more), to be read or written."""

    def replay(self, first_op: int = 0) -> None: ...

    def count_first(self, rows: int) -> None:
        """Without a gather: give the batch's first rows a weight of 1, and the others none."""

    def take_totals(self) -> Array:
        """The sums since the last call, (M, `Total`), on the host."""


class Plan(IntEnum):
    """The columns of an epoch's plan, (S, M, columns): all that changes from one step to the next."""

    INVERSE_BATCH_WEIGHT = 0  # 1 / the batch's weight; 0 makes the model skip this step
    LOSS_WEIGHT = 1  # the batch's rows / its weight: what its loss counts for in the epoch's
    RATE = 2  # the learning rate
    STEP_SIZE = 3  # the learning rate with Adam's bias correction
    KEY = 4  # the 32-bit dropout key
    AVERAGE_WEIGHT = 5  # what this step's weights count for in their moving average


class Setting(IntEnum):
    """The columns of a stack's settings, (M, columns): what a model keeps for a whole fit."""

    PENALTY = 0
    WEIGHT_DECAY = 1
    MAX_NORM = 2  # infinite for none
    MOMENTUM = 3  # SGD's momentum, or Adam's β₁
    NESTEROV = 4
    BETA_2 = 5
    EPSILON = 6
    FORGET_1 = 7  # 1 − β₁, worked out in float64
    FORGET_2 = 8
    LOOKAHEAD = 9  # the momentum for Nesterov's step, else 1
    AVERAGING = 10  # the decay of the weights' moving average; 0 for none


class Total(IntEnum):
    """The columns of an epoch's totals, (M, columns). Each batch counts with its `Plan.LOSS_WEIGHT`."""

    LOSS = 0
    SQUARES = 1  # of the weights before each update; need only be summed where there is a penalty
    SCORE = 2


@dataclass
class Stack:
    """M models of one architecture. `parameters` and `moments` are on the device, all else on the host."""

    architecture: Architecture
    layout: Layout
    parameters: Array  # (M, P)
    precision: str = "float32"  # of the products' operands
    optimizer: str | None = None
    moments: Array = None  # (moments, M, P): the optimizer's, and last, if it `averages`, the moving average
    settings: Array = None
    dropout: Array = None  # (M, L − 1) rates
    input_scaling: Array = None  # (M, 2, inputs): the gather gives (x − [0]) · [1]
    target_scaling: Array = None  # (M, 2, K), likewise
    first_row: int = 0  # where this process's rows start in a batch that several share
    all_reduce: Callable[[Array], None] | None = None  # sums a buffer over the processes, in place
    score_scale: Array = None  # (M, K): what each output's squared error counts for in the score

    @property
    def models(self) -> int:
        return len(self.parameters)

    @property
    def dtype(self) -> np.dtype[Any]:
        return cast("np.dtype[Any]", self.parameters.dtype)

    @property
    def penalised(self) -> bool:
        return bool(self.settings[:, Setting.PENALTY].any())

    @property
    def clipped(self) -> bool:
        return bool(np.isfinite(self.settings[:, Setting.MAX_NORM]).any())

    @property
    def averages(self) -> bool:
        return bool(np.count_nonzero(self.settings[:, Setting.AVERAGING]))

    def constant(self, name: str) -> Array:
        """A map's `Constant`, (M, K) in float64 on the host."""
        values = self.architecture.loss_parameter if name == "loss_parameter" else self.score_scale
        return np.full((self.models, self.architecture.sizes[-1]), values, np.float64)

    def drops(self, layer: int) -> bool:
        return self.dropout is not None and bool(self.dropout[:, layer - 1].any())


@dataclass(eq=False)
class Dataset:
    X: Any  # dense in any dtype and order, or CSR with sorted indices; on the host or a device
    targets: Array  # int32 labels (rows,), or numbers (rows, K)


class Walk(IntEnum):
    """The columns of `Order.walks`, (M, columns)."""

    ROWS = 0  # which line of `rows`
    SHUFFLE = 1  # which line of `shuffles`
    COUNT = 2  # how many rows the model takes this epoch
    STRIDE = 3
    SHIFT = 4


@dataclass
class Order:
    """A model's p-th row is rows[shuffle[(stride · p + shift) mod count]]; models share lines of both."""

    rows: Array
    shuffles: Array
    walks: Array
    steps: int
    batch: int

    def positions(self, model: int) -> Array:
        """Where in its line of `rows` each of a model's rows stands, in this epoch's order."""
        _, line, count, stride, shift = self.walks[model].tolist()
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
