"""The device memory of one program: its values, the gradient and the running totals."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpunn.program.ops import (
    Map,
    Op,
    Plan,
    Product,
    Program,
    SoftmaxLoss,
    Total,
    TotalSum,
    TransposedProduct,
    Update,
    Value,
)
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack

PACK_BYTES = 16  # the most that a thread moves in one instruction
ROW_GROUP = 8  # a batch is padded to whole groups, which are whole packs in any precision
_UPDATE_THREADS = 1 << 18  # fills the largest device, and bounds the running sums of squared weights


class Strided(NamedTuple):
    """An array as a kernel takes it: flat from its first number on, and the step from model to model."""

    flat: Array
    stride: int

    @classmethod
    def of(cls, array: Array, start: int = 0) -> Strided:
        return cls(array.ravel()[start:], array.size // len(array))


def _operand_type(precision: str, dtype: np.dtype[Any]) -> Any:
    if precision != "bfloat16":
        return dtype
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def _narrow_buffers(program: Program) -> set[int]:
    """What products read or write, but for the logits: the loss needs all their digits."""
    products = [op for op in program.ops if isinstance(op, Product | TransposedProduct)]
    logits = [op.out.buffer for op in products if isinstance(op, Product) and op.biased][-1]
    read = {number for number, buffer in enumerate(program.buffers) if buffer.is_operand}
    return read | ({op.out.buffer for op in products} - {logits})


class Buffers:
    """A value's buffer is (M, lines, B). Its lines are padded as Θ is, with zeros that no map touches."""

    def __init__(self, program: Program, stack: Stack, batch: int, precision: str) -> None:
        self.program, self.stack, self.batch = program, stack, batch
        self.columns = -(-batch // ROW_GROUP) * ROW_GROUP
        self.operand_type = _operand_type(precision, stack.dtype)
        self.pack = PACK_BYTES // self.operand_type.itemsize
        # What the products read: the parameters themselves, or a narrow copy that the update keeps fresh.
        self.operands = stack.parameters.astype(self.operand_type, copy=False)
        narrow, self._values = _narrow_buffers(program), []
        for number, (units, has_ones, _, bias_input) in enumerate(program.buffers):
            lines = stack.layout.with_bias(units) if has_ones else stack.layout.padded(units)
            dtype = self.operand_type if number in narrow else stack.dtype
            self._values.append(cupy.zeros((stack.models, lines, self.columns), dtype))
            if has_ones:
                self._values[-1][:, 0] = bias_input

    def _first_line(self, value: Value) -> int:
        return self.program.buffers[value.buffer].has_ones + value.start

    def view(self, value: Value) -> Array:
        first = self._first_line(value)
        return self._values[value.buffer][:, first : first + value.units]

    def padded(self, value: Value) -> Array:
        """As a product takes it."""
        first = self._first_line(value)
        return self._values[value.buffer][:, first : first + self.stack.layout.padded(value.units)]

    def with_ones(self, h: Value) -> Array:
        """[1; h], padded."""
        return self._values[h.buffer]

    def strided(self, value: Value) -> Strided:
        return Strided.of(self._values[value.buffer], self._first_line(value) * self.columns)

    @cached_property
    def gradient(self) -> Array:
        return cupy.zeros_like(self.stack.parameters)

    @cached_property
    def row_weights(self) -> Array:
        weights = cupy.zeros((self.stack.models, self.columns), self.stack.dtype)
        weights[:, : self.batch] = 1
        return weights

    @cached_property
    def now(self) -> Array:
        """This step's line of the plan. The gather converts it once, as most cards are slow in float64."""
        return cupy.ones((self.stack.models, len(Plan)), self.stack.dtype)

    @cached_property
    def keys(self) -> Array:
        """This step's dropout keys."""
        return cupy.zeros(self.stack.models, np.uint32)

    @property
    def update_threads(self) -> int:
        """For each model."""
        packs = self.stack.layout.dense_size * self.stack.dtype.itemsize // PACK_BYTES
        return min(packs, max(32, _UPDATE_THREADS // self.stack.models // 32 * 32))

    @cached_property
    def running(self) -> dict[Total, Array]:
        """Each total as (M, count) sums in float64. Each thread adds to its own, with no atomic."""
        return {
            total: cupy.zeros((self.stack.models, max(self._adders(op, total) for op in self.program.ops)))
            for total in Total
        }

    def _adders(self, op: Op, total: Total) -> int:
        match op:
            case Map() if TotalSum(total) in op.outputs:
                return int(op.units * self.columns // self.pack)
            case SoftmaxLoss() if total is Total.LOSS or (total is Total.SCORE and op.scores):
                return self.columns
            case Update(penalised=True) if total is Total.SQUARES:
                return self.update_threads
        return 1
