"""A recorded step: a list of ops on numbered buffers. This is all that an engine is asked to run.

A buffer is (M, units, B): a column is one row of data. Ops know no architecture and no batch size.
A `parameter` is an index into the parameter table, `Layout.parameters`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gpunn.engines.ops import Plan, Setting, Total
from gpunn.formulas.formula import Formula


class Buffer(NamedTuple):
    units: int
    has_ones: bool  # it is the h of [1; h], and is written once a step; the 1 is no unit of it
    is_operand: bool  # a product reads it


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

    name: Literal["loss_parameter", "score_scale"]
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
    """For each model with a batch, and each number θ of `Layout.segments`:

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
    Gather | Product | TransposedProduct | OuterProduct | Map | SoftmaxLoss | AllReduce | Accumulate | Update
)


@dataclass(frozen=True, eq=False)
class Program:
    """Nothing but the gather writes the buffers of the inputs and the targets."""

    buffers: tuple[Buffer, ...]
    ops: tuple[Op, ...]
    inputs: Value
    targets: Value
    results: tuple[Value, ...]  # what the recorded function returned


def reads(op: Op) -> list[Value]:
    match op:
        case Product():
            return [op.h]
        case TransposedProduct():
            return [op.delta]
        case OuterProduct():
            return [op.delta, op.h]
        case Map():
            return [operand for operand in op.operands if isinstance(operand, Value)]
        case SoftmaxLoss():
            return [op.u, op.targets]
    return []


def writes(op: Op) -> list[Value]:
    """Besides the gather's."""
    match op:
        case Product() | TransposedProduct():
            return [op.out]
        case Map():
            outputs = (output.value if isinstance(output, UnitSum) else output for output in op.outputs)
            return [output for output in outputs if isinstance(output, Value)]
        case SoftmaxLoss():
            return [op.delta]
    return []


def last_writer(program: Program, value: Value) -> int:
    """The index of the last op that writes this value's buffer."""
    written = ({own.buffer for own in writes(op)} for op in program.ops)
    return max(index for index, buffers in enumerate(written) if value.buffer in buffers)


def last_outer_product(program: Program) -> int:
    """The index of the last gradient product. Those that ran beside backprop must have ended by then."""
    return max(index for index, op in enumerate(program.ops) if isinstance(op, OuterProduct))


def early_outer_products(program: Program) -> dict[int, OuterProduct]:
    """By index, those whose δ is known while backprop has more to do: they can run beside it."""
    products = {index: op for index, op in enumerate(program.ops) if isinstance(op, OuterProduct)}
    return {index: op for index, op in products.items() if last_writer(program, op.delta) < min(products) - 1}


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
