"""Turns expressions into ops. Elementwise work waits until its result is needed, and then runs as one map."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import accumulate

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.tracing import PRIMITIVES, Expression, ancestors
from gpunn.program.ops import (
    Buffer,
    Lookup,
    Map,
    Op,
    Output,
    Product,
    Program,
    RowSum,
    SoftmaxLoss,
    Style,
    TransposedProduct,
    UnitSum,
    Value,
    reads,
)


@dataclass
class _OpenMap:
    """A map that can still gain outputs."""

    units: int
    outputs: list[tuple[Expression, Output]] = field(default_factory=list)

    def sums(self) -> set[type]:
        return {type(output) for _, output in self.outputs} - {Value}


class Scheduler:
    """Gives each stored value a buffer of its own; liveness.py then lets them share."""

    def __init__(self, style: Style, inputs: Expression, targets: Expression) -> None:
        self.style = style
        self.ops: list[Op | _OpenMap] = []
        self.kept: set[Expression] = set()
        self._units: list[int] = []  # of each buffer
        self._stored = {inputs: self._new(inputs.units), targets: self._new(targets.units)}
        self._inputs, self._targets = self._stored.values()
        self._stored_by = dict.fromkeys(self._stored, -1)  # the index of the op that finishes each
        self._computed_by: dict[Expression, int] = {}  # the first map that computes it as an intermediate
        self._row_sums: dict[RowSum, tuple[Expression, _OpenMap]] = {}  # what is summed, and by which map

    @staticmethod
    def is_elementwise(x: Expression) -> bool:
        return x.op in PRIMITIVES or x.op == "broadcast"

    def _new(self, units: int) -> Value:
        self._units.append(units)
        return Value(len(self._units) - 1, 0, units)

    def store(self, x: Expression) -> Value:
        """Adds the ops that compute x into a buffer, unless that is done, and returns where x lies."""
        if x in self._stored:
            return self._stored[x]
        if self._is_kept(x):
            return self._keep(x)
        if x.op == "part":
            whole = self.store(x.args[0])
            self._stored[x] = Value(whole.buffer, whole.start + x.value, x.units)
            self._stored_by[x] = self._stored_by[x.args[0]]
            return self._stored[x]
        self._store_older_products(x)
        out = self._new(x.units)
        if x.op in ("product", "unbiased_product"):
            self.ops.append(Product(x.value, self.store(x.args[0]), out, x.op == "product"))
        elif x.op == "transposed_product":
            self.ops.append(TransposedProduct(x.value, self.store(x.args[0]), out))
        elif x.op == "lookup":
            parameter, grid, along = x.value
            self.ops.append(Lookup(parameter, grid, self.store(x.args[0]), out, along))
        elif x.op == "softmax_loss":
            self.ops.append(SoftmaxLoss(self.store(x.args[0]), self.store(x.args[1]), out, x.value))
        elif x.op == "sum_units":
            self.compute(x.args[0], UnitSum(out))
        elif x.op == "join":
            for part, start in zip(x.args, accumulate((part.units for part in x.args), initial=0)):
                self.compute(part, Value(out.buffer, start, part.units))
        else:
            self.compute(x, out)
        self._stored[x], self._stored_by[x] = out, len(self.ops) - 1
        return out

    def _store_older_products(self, x: Expression) -> None:
        """Oldest first, so that the recursion is no deeper for a deep network than for one layer."""
        for older in ancestors(list(x.args), self._stored.__contains__):
            if older.op in ("product", "unbiased_product", "transposed_product"):
                self.store(older)

    def compute(self, x: Expression, output: Output) -> _OpenMap:
        """Adds x as an output of the latest map if it fits there, or else of a new one. Returns that map."""
        inner, waits_for = self._store_operands(x)
        latest = self.ops[-1] if self.ops else None
        if not (
            isinstance(latest, _OpenMap)
            and latest.units == x.units
            and waits_for < len(self.ops) - 1
            and (self.style.mixes_sums or len(latest.sums() | {type(output)} - {Value}) <= 1)
        ):
            latest = _OpenMap(x.units)
            self.ops.append(latest)
        latest.outputs.append((x, output))
        for expression in inner:
            self._computed_by.setdefault(expression, len(self.ops) - 1)
        return latest

    def add_to_row_sum(self, x: Expression, output: RowSum) -> None:
        """A `RowSum` overwrites the gradient, so a vector's terms are added up first and then summed once."""
        if output in self._row_sums:
            earlier, earlier_map = self._row_sums[output]
            earlier_map.outputs = [(term, out) for term, out in earlier_map.outputs if out != output]
            self.kept.add(earlier)
            x = earlier + x
        self._row_sums[output] = x, self.compute(x, output)

    def _store_operands(self, x: Expression) -> tuple[list[Expression], int]:
        """Returns the intermediates of a map that computes x, and the last op that it must wait for."""

        def is_inner(one: Expression) -> bool:
            is_hoisted = self.style.hoists and one.units < x.units
            return self.is_elementwise(one) and not (one in self._stored or is_hoisted or self._is_kept(one))

        inner, waits_for = [], -1
        for one in ancestors([x], lambda one: not is_inner(one)):
            if one.op in ("constant", "operand"):
                continue
            if is_inner(one):
                inner += [one] if one.units == x.units else []
                continue
            self.store(one)
            if not self.is_elementwise(one) or one.units < x.units:  # a map cannot read its own sums
                waits_for = max(waits_for, self._stored_by[one])
        return inner, waits_for

    def _is_kept(self, x: Expression) -> bool:
        return x in self._computed_by and (x.op in self.style.keeps or x in self.kept)

    def _keep(self, x: Expression) -> Value:
        """Makes the map that computes x as an intermediate store it too."""
        self._stored_by[x] = self._computed_by[x]
        self._stored[x], earlier = self._new(x.units), self.ops[self._computed_by[x]]
        assert isinstance(earlier, _OpenMap)
        earlier.outputs.append((x, self._stored[x]))
        return self._stored[x]

    def finish(self, results: tuple[Value, ...]) -> Program:
        """Walks the ops backwards, so that it can drop the outputs that no later op reads."""
        read, ops = {value.buffer for value in results}, []
        for index, op in reversed(list(enumerate(self.ops))):
            closed = self._close(op, index, read) if isinstance(op, _OpenMap) else op
            if closed is not None:
                read |= {value.buffer for value in reads(closed)}
                ops.append(closed)
        buffers = tuple(Buffer(units, False, False) for units in self._units)
        return Program(buffers, tuple(reversed(ops)), self._inputs, self._targets, results)

    def _close(self, open_map: _OpenMap, index: int, read: set[int]) -> Map | None:
        def is_operand(x: Expression) -> bool:
            return x.op == "operand" or self._stored_by.get(x, index) < index

        outputs = [
            (x, out) for x, out in open_map.outputs if not isinstance(out, Value) or out.buffer in read
        ]
        if not outputs:
            return None
        results = [x for x, _ in outputs]
        inputs = [x for x in ancestors(results, is_operand) if is_operand(x)]
        operands = tuple(x.value if x.op == "operand" else self._stored[x] for x in inputs)
        return Map(
            Formula.between(inputs, results), open_map.units, operands, tuple(out for _, out in outputs)
        )
