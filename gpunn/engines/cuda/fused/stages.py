"""A program's ops as the stages that a block runs, the barriers between them, and where their values lie."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from gpunn.program.ops import (
    AllReduce,
    Gather,
    Map,
    Op,
    Operand,
    OuterProduct,
    Output,
    Product,
    Program,
    RowSum,
    RowWeights,
    SoftmaxLoss,
    Style,
    TotalSum,
    TransposedProduct,
    UnitSum,
    Update,
    Value,
    Vector,
    reads,
    writes,
)

# Buffers are shared here and not by the recorder, which would not know what a reuse costs in barriers.
STYLE = Style(keeps=frozenset({"tanh", "expit"}), mixes_sums=True, reuses_buffers=False)
PARAMETERS = -1  # as a buffer's number


@dataclass(frozen=True)
class GradientSum:
    """A sum over the batch: of δ hᵀ into Θ's weights, or with no h, of δ into its biases or a vector."""

    parameter: int
    delta: Value
    h: Value | None = None


@dataclass(frozen=True)
class AddSlices:
    """In the place of a `Product` that another kernel has taken in slices."""

    parameter: int
    out: Value


@dataclass(frozen=True, eq=False)
class Stage:
    """An op, and for a product perhaps the map that takes its result while that is still in registers."""

    op: Gather | Product | TransposedProduct | AddSlices | Map | SoftmaxLoss | GradientSum
    reads: frozenset[int]  # buffers
    writes: frozenset[int]
    epilogue: Map | None = None

    @property
    def goes_by_row(self) -> bool:
        """Whether each row is left to its own team of lanes, which is the same in all such stages."""
        return isinstance(self.op, Gather | AddSlices | Map | SoftmaxLoss)

    @property
    def map(self) -> Map | None:
        return self.op if isinstance(self.op, Map) else self.epilogue


def _buffers(values: Iterable[Value | None]) -> frozenset[int]:
    return frozenset(value.buffer for value in values if value)


class Stages:
    """The rows' weights get a buffer. So do the terms of each sum over rows, for a `GradientSum`."""

    def __init__(self, program: Program, pack: int, slices_first_product: bool = False) -> None:
        self.pack, self.units = pack, [buffer.units for buffer in program.buffers]
        self.inputs, self.targets, self.row_weights = program.inputs, program.targets, self._new(1)
        self.stages: list[Stage] = []
        self.sums: list[GradientSum] = []
        self.reduces = AllReduce() in program.ops
        (self.update,) = (op for op in program.ops if isinstance(op, Update))
        for op in program.ops:
            self._add(op)
        if slices_first_product:
            self._slice_first_product()

    def _new(self, units: int) -> Value:
        self.units.append(units)
        return Value(len(self.units) - 1, 0, units)

    def _add(self, op: Op) -> None:
        read, written = _buffers(reads(op)), _buffers(writes(op))
        match op:
            case Gather():
                self.stages.append(Stage(op, read, _buffers([self.inputs, self.targets, self.row_weights])))
            case Product() | TransposedProduct():
                self.stages.append(Stage(op, read | {PARAMETERS}, written))
            case SoftmaxLoss():
                self.stages.append(Stage(op, read | {self.row_weights.buffer}, written))
            case OuterProduct():
                self.sums += [GradientSum(op.parameter, op.delta, op.h), GradientSum(op.parameter, op.delta)]
            case Map():
                self._add_map(op)

    def _operand(self, operand: Operand) -> Operand:
        return self.row_weights if isinstance(operand, RowWeights) else operand

    def _output(self, output: Output, units: int) -> Output:
        if not isinstance(output, RowSum):
            return output
        self.sums.append(GradientSum(output.parameter, self._new(units)))
        return self.sums[-1].delta

    def _add_map(self, op: Map) -> None:
        outputs = tuple(self._output(output, op.units) for output in op.outputs)
        op = replace(op, operands=tuple(map(self._operand, op.operands)), outputs=outputs)
        read, written = _buffers(reads(op)), _buffers(writes(op))
        if any(isinstance(operand, Vector) for operand in op.operands):
            read |= {PARAMETERS}
        if any(isinstance(output, TotalSum) for output in op.outputs):
            read |= {self.row_weights.buffer}
        last = self.stages[-1]
        if self._can_finish(last, op):
            self.stages[-1] = Stage(last.op, last.reads | (read - last.writes), last.writes | written, op)
        else:
            self.stages.append(Stage(op, read, written))

    def _can_finish(self, stage: Stage, op: Map) -> bool:
        """A product's lanes hold packs of many rows, so they cannot sum over a row's units."""
        return (
            isinstance(stage.op, Product | TransposedProduct)
            and not stage.epilogue
            and stage.op.out in op.operands
            and stage.op.out.units == op.units
            and not any(isinstance(output, UnitSum) for output in op.outputs)
            and self.width(op) == self.pack
        )

    def _slice_first_product(self) -> None:
        """What is left of the gather moves to where it is first needed, and so has time to arrive."""
        gather, first, *rest = self.stages
        assert isinstance(first.op, Product)
        gather = replace(gather, writes=gather.writes - {self.inputs.buffer})
        adding = AddSlices(first.op.parameter, first.op.out)
        self.stages = [replace(first, op=adding, reads=first.reads - {self.inputs.buffer}), *rest]
        self.stages.insert(next(n for n, one in enumerate(self.stages) if one.reads & gather.writes), gather)

    def width(self, op: Map) -> int:
        """The units that a lane takes at a time: a pack, unless the values are out of line with packs."""
        repeats = any(operand.units not in (1, op.units) for operand in op.operands)
        stored = [output for output in op.outputs if isinstance(output, Value)]
        unaligned = any(value.start % self.pack for value in reads(op) + stored)
        overruns = any(v.units % self.pack and v.start + v.units < self.units[v.buffer] for v in stored)
        return 1 if repeats or unaligned or overruns else self.pack

    def stride(self, buffer: int) -> int:
        return odd_stride(self.units[buffer], self.pack)

    @cached_property
    def summed(self) -> frozenset[int]:
        """The buffers that the gradient's sums read."""
        return _buffers(value for one in self.sums for value in (one.delta, one.h))

    def phases(self, with_sums: bool) -> list[list[Stage]]:
        """The stages in runs with barriers between. A gradient's sum joins the first run that it can."""
        waiting = [Stage(one, _buffers([one.delta, one.h]), frozenset()) for one in self.sums if with_sums]
        phases: list[list[Stage]] = [[]]
        finished: set[int] = set()

        def begin_phase() -> None:
            finished.update(buffer for stage in phases[-1] for buffer in stage.writes)
            phases.append([one for one in waiting if one.reads <= finished])
            waiting[:] = [one for one in waiting if one not in phases[-1]]

        for stage in self.stages:
            # Where the sums are taken, so is the update, which may still be at work when a tile begins.
            follows_update = with_sums and len(phases) == 1 and PARAMETERS in stage.reads
            writers = [earlier for earlier in phases[-1] if earlier.writes & stage.reads]
            if follows_update or any(not (one.goes_by_row and stage.goes_by_row) for one in writers):
                begin_phase()
            phases[-1].append(stage)
        if waiting:
            begin_phase()
        return phases


def odd_stride(units: int, pack: int) -> int:
    """Rows an odd number of packs apart start in different banks of shared memory."""
    return (math.ceil(units / pack) | 1) * pack


def _overwritable(stage: Stage, phase: Sequence[Stage], buffer: int, stages: Stages) -> list[int]:
    """What only this stage's map reads in the phase, and number by number as it writes `buffer`."""
    op, units = stage.map, stages.units[buffer]
    if not op or op.units != units or Value(buffer, 0, units) not in op.outputs:
        return []
    others = {b for one in phase if one is not stage for b in one.reads | one.writes}
    if isinstance(stage.op, Product | TransposedProduct):
        others |= _buffers(reads(stage.op) + writes(stage.op))
    others |= _buffers(value for value in reads(op) if value.units != units)
    return [v.buffer for v in reads(op) if v.buffer not in others and stages.units[v.buffer] == units]


def allocate(stages: Stages, phases: list[list[Stage]], room: float = math.inf) -> tuple[dict[int, int], int]:
    """Where in shared memory each buffer that is read starts, and where the last ends, for a tile of one row.

    Memory is used again only after a barrier, or by a map in place. A buffer with no `room` gets no place.
    """
    last_read = {buffer: n for n, phase in enumerate(phases) for stage in phase for buffer in stage.reads}
    starts: dict[int, int] = {}
    live: set[int] = set()
    seen: set[int] = set()

    def first_gap(size: int) -> int:
        start = 0
        for buffer in sorted(live, key=starts.__getitem__):
            if starts[buffer] - start >= size:
                break
            start = starts[buffer] + stages.stride(buffer)
        return start

    for number, phase in enumerate(phases):
        live = {buffer for buffer in live if last_read[buffer] >= number}
        for stage in phase:
            for buffer in sorted(stage.writes & last_read.keys() - seen):
                seen.add(buffer)
                candidates = _overwritable(stage, phase, buffer, stages)
                old = next((b for b in candidates if b in live and last_read[b] == number), None)
                start = first_gap(stages.stride(buffer)) if old is None else starts[old]
                if start + stages.stride(buffer) <= room:
                    starts[buffer], live = start, {b for b in live if b != old} | {buffer}
    return starts, max((start + stages.stride(buffer) for buffer, start in starts.items()), default=0)
