"""A recorded step: a list of ops on numbered buffers. This is all that an engine is asked to run.

A buffer is (M, units, B): a column is one row of data. Ops know no architecture and no batch size.
A `parameter` is an index into the parameter table, `Layout.parameters`.

The letters for shapes are the same in Python and CUDA: M models, B rows of a batch, S steps of an epoch,
K outputs, and P parameters of one model.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, TypeAlias

from gpunn.program.formulas.formula import Formula
from gpunn.program.grid import Grid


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


class Buffer(NamedTuple):
    units: int
    has_ones: bool  # it is the h of [1; h], and is written once a step; the 1 is no unit of it
    is_operand: bool  # a product reads it
    bias_input: float = 1.0  # what stands in the place of that 1: 0 for a tangent, which no bias moves


@dataclass(frozen=True)
class Value:
    """Units `start` to `start + units` of a buffer. Products and softmax take only whole buffers."""

    buffer: int
    start: int
    units: int


@dataclass(frozen=True)
class Vector:
    """A parameter with one number a unit."""

    parameter: int
    units: int


@dataclass(frozen=True)
class Constant:
    """One number a model and unit, for a whole fit: `Stack.constant(name)`."""

    name: str
    units: int


@dataclass(frozen=True)
class RowWeights:
    """Each row's weight; 0 for the rows that pad a short batch."""

    units: int = 1


@dataclass(frozen=True)
class DropoutMask:
    """0 for a dropped unit and 1 / (1 − rate) for a kept one, by the hash of layers/dropout.py."""

    layer: int
    units: int


@dataclass(frozen=True)
class UnitSum:
    """Unit i of the map is added into unit i mod `value.units` of this value, which starts from 0."""

    value: Value


@dataclass(frozen=True)
class RowSum:
    """Each unit's sum over the batch becomes the gradient of this vector. Rows of weight 0 hold 0."""

    parameter: int


@dataclass(frozen=True)
class TotalSum:
    """The epoch's total gains each number times its row's weight and `Plan.LOSS_WEIGHT`.

    A row of weight 0 adds nothing, even if it holds NaN.
    """

    total: Total


Operand: TypeAlias = Value | Vector | Constant | RowWeights | DropoutMask
Output: TypeAlias = Value | UnitSum | RowSum | TotalSum


@dataclass(frozen=True)
class Gather:
    """Fill the program's inputs and targets, and the rows' weights, with this step's batch."""


@dataclass(frozen=True)
class Product:
    """out = Θ [1; h]."""

    parameter: int
    h: Value
    out: Value
    biased: bool = True  # or else h's buffer is [0; h]


@dataclass(frozen=True)
class TransposedProduct:
    """out = Θᵀ δ, without Θ's bias column."""

    parameter: int
    delta: Value
    out: Value


@dataclass(frozen=True)
class OuterProduct:
    """The gradient of Θ becomes δ [1; h]ᵀ. These follow every op that writes a buffer."""

    parameter: int
    delta: Value
    h: Value
    adds: bool = False  # the step uses Θ more than once, so this adds to what an earlier one has written
    biased: bool = True  # as for a `Product`


@dataclass(frozen=True)
class Lookup:
    """For each level, out = Σ w · the table's entry, over the corners of the cell that holds x.

    x is clamped to the unit cube, and w are the weights of linear interpolation. With `along`, they are their
    derivatives by that coordinate, which are 0 where it was clamped.
    """

    parameter: int
    grid: Grid
    x: Value
    out: Value
    along: int | None = None


@dataclass(frozen=True)
class ScatterAdd:
    """The transpose of the step's `Lookup`: the gradient of each corner's entry is the sum of w · error.

    A row whose weight is not 0 touches the entries of its corners. Where an `Update` follows, the gradient is
    kept only for those. This follows every op that writes a buffer.
    """

    parameter: int
    grid: Grid
    x: Value
    error: Value


@dataclass(frozen=True)
class Map:
    """The formula, for each of `units` units and each row.

    An operand with fewer units repeats: unit i reads its unit i mod `operand.units`. An output may be the
    very `Value` of an operand, so each element's operands are read before its outputs are written.
    """

    formula: Formula
    units: int
    operands: tuple[Operand, ...]
    outputs: tuple[Output, ...]


@dataclass(frozen=True)
class SoftmaxLoss:
    """Adds −Σ t log y to `Total.LOSS`, as a `TotalSum` would, and writes δ = (y Σt − t) · the row's weight.

    With `scores`, a row whose largest u is at its largest t adds 1 to `Total.SCORE`, weighed likewise.
    """

    u: Value
    targets: Value
    delta: Value
    scores: bool


@dataclass(frozen=True)
class AllReduce:
    """Sum the gradient over the processes: `Stack.all_reduce`."""


@dataclass(frozen=True)
class Accumulate:
    """Add the gradient to the engine's `gradient_sum`, which is (M, P) in float64."""


@dataclass(frozen=True)
class Update:
    """For each model with a batch, and each number θ of `Layout.segments` or of a touched entry:

        weight = θ where the segment decays, else 0
        g = (gradient + `Setting.PENALTY` · weight) · `Plan.INVERSE_BATCH_WEIGHT`
        θ, *moments = formula(θ, weight, g, the segment's rate, *moments, *columns)

    With `clipped`, a model's g is first scaled down to a norm of at most `Setting.MAX_NORM`.
    With `penalised`, `Total.SQUARES` gains Σ weight² times `Plan.LOSS_WEIGHT`; without, the penalty is 0.
    """

    formula: Formula
    moments: int  # all of `Stack.moments`
    columns: tuple[Plan | Setting, ...]  # of this step's plan and of the model's settings; tell by isinstance
    penalised: bool
    clipped: bool


Op: TypeAlias = (
    Gather
    | Product
    | TransposedProduct
    | OuterProduct
    | Lookup
    | ScatterAdd
    | Map
    | SoftmaxLoss
    | AllReduce
    | Accumulate
    | Update
)


@dataclass(frozen=True, eq=False)
class Program:
    """Nothing but the gather writes the buffers of the inputs and the targets."""

    buffers: tuple[Buffer, ...]
    ops: tuple[Op, ...]
    inputs: Value
    targets: Value
    results: tuple[Value, ...]  # what the recorded function returned

    @cached_property
    def last_writers(self) -> dict[int, int]:
        """For each buffer, the index of the last op that writes it."""
        return {value.buffer: index for index, op in enumerate(self.ops) for value in writes(op)}

    @cached_property
    def update(self) -> Update | None:
        return next((op for op in self.ops if isinstance(op, Update)), None)

    @cached_property
    def shared_matrices(self) -> set[int]:
        """The parameters whose gradient is the sum of several outer products."""
        return {op.parameter for op in self.ops if isinstance(op, OuterProduct) and op.adds}


def reads(op: Op) -> list[Value]:
    match op:
        case Product():
            return [op.h]
        case TransposedProduct():
            return [op.delta]
        case OuterProduct():
            return [op.delta, op.h]
        case Lookup():
            return [op.x]
        case ScatterAdd():
            return [op.x, op.error]
        case Map():
            return [operand for operand in op.operands if isinstance(operand, Value)]
        case SoftmaxLoss():
            return [op.u, op.targets]
    return []


def writes(op: Op) -> list[Value]:
    """Besides the gather's."""
    match op:
        case Product() | TransposedProduct() | Lookup():
            return [op.out]
        case Map():
            outputs = (output.value if isinstance(output, UnitSum) else output for output in op.outputs)
            return [output for output in outputs if isinstance(output, Value)]
        case SoftmaxLoss():
            return [op.delta]
    return []


@dataclass(frozen=True)
class Style:
    """How an engine likes its maps. Whatever is chosen, the results are the same."""

    # Primitives whose results are stored for a later map, which would otherwise work them out again.
    keeps: frozenset[str] = frozenset()
    # What is the same for every unit, such as 1 / √variance, gets a map of its own.
    hoists: bool = False
    # One map may sum over units, over rows and into totals; else it has one kind of sum at most.
    mixes_sums: bool = False
    # A buffer is used again once nobody reads it, and a map may write over an operand.
    reuses_buffers: bool = True
    # Never one that a product reads for one that none does, as where those have another dtype.
    separates_operands: bool = False
