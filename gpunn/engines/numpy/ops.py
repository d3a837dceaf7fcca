"""A program's ops in NumPy: every call is bound once to preallocated buffers."""

from __future__ import annotations

from functools import cached_property, partial
from typing import Any

import numpy as np

from gpunn.engines.numpy.calls import Calls, Order, aligned_zeros
from gpunn.engines.numpy.feed import HostFeed
from gpunn.engines.numpy.grid import NumpyTable
from gpunn.engines.numpy.sparse import SparseInputs
from gpunn.engines.numpy.update import ModelUpdate
from gpunn.engines.task import Task
from gpunn.program import ops as op_types
from gpunn.program.formulas.tracing import PRIMITIVES
from gpunn.program.layers import dropout
from gpunn.program.ops import (
    Constant,
    DropoutMask,
    Map,
    Op,
    Operand,
    Plan,
    RowSum,
    SoftmaxLoss,
    Style,
    Total,
    TotalSum,
    UnitSum,
    Value,
    Vector,
)
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.program.steps import Step, record

# Each primitive is a pass over memory, so none is worth repeating.
STYLE = Style(keeps=frozenset(PRIMITIVES), hoists=True, mixes_sums=True)


class NumpyOps:
    """The CPU's `Runner`. With a task, it can gather that task's batches."""

    def __init__(self, stack: Stack, batch: int, sparse: bool = False, task: Task | None = None) -> None:
        self.stack, self.batch, self._is_sparse, self._task = stack, batch, sparse, task
        # With the models innermost, a single row's units are contiguous, which is NumPy's quick case.
        is_one_row = batch == 1 and stack.models > 1 and not (task or sparse)
        self.do = Calls(stack.dtype, "F" if is_one_row else "C")
        self.recorded = self.do.recorded
        self._parameters = stack.layout.views(stack.parameters)
        self._now = np.zeros((stack.models, len(Plan)))
        self._sums = np.zeros((stack.models, len(Total)))
        self._running: list[tuple[Total, Array]] = []
        self._operands: dict[Operand, Array] = {}
        self._first_calls: list[int] = []  # of each op
        self._tables: dict[int, NumpyTable] = {}  # by parameter

    def bind(self, step: Step) -> None:
        self.program = program = record(step, self.stack, STYLE)
        # One buffer, so that one copy a step fills it: targets, row weights, and weights in the totals.
        self._truth = self._matrix(program.targets.units + 2)
        self._truth[:, -2:] = 1
        self._row_weights, self._total_weights = self._truth[:, -2:-1], self._truth[:, -1:]
        self.inputs = self._input_buffer(program.buffers[program.inputs.buffer])
        given = {program.inputs.buffer: self.inputs, program.targets.buffer: self._truth[:, :-2]}
        self._buffers = [
            given[number] if number in given else self._buffer(buffer)
            for number, buffer in enumerate(program.buffers)
        ]
        if self._task:
            self.feed = HostFeed(self._task, self.inputs, self._truth, self._now)
        for op in program.ops:
            self._first_calls.append(len(self.recorded))
            self._bind_op(op)

    def _matrix(self, units: int) -> Array:
        return aligned_zeros((self.stack.models, units, self.batch), self.stack.dtype, self.do.order)

    def _buffer(self, buffer: op_types.Buffer) -> Array:
        matrix = self._matrix(buffer.has_ones + buffer.units)
        matrix[:, : int(buffer.has_ones)] = buffer.bias_input
        return matrix

    def _input_buffer(self, buffer: op_types.Buffer) -> Any:
        if self._is_sparse:
            return SparseInputs(self.stack, self.batch)
        if not buffer.has_ones:
            return self._buffer(buffer)
        rows = aligned_zeros((self.stack.models, self.batch, 1 + buffer.units), self.stack.dtype)
        rows[:, :, 0] = 1
        return rows.mT  # stored row by row as the data is, so that the gather transposes nothing

    def array(self, value: Value) -> Array:
        if value not in self._operands:
            start = self.program.buffers[value.buffer].has_ones + value.start
            self._operands[value] = self._buffers[value.buffer][:, start : start + value.units]
        return self._operands[value]

    @cached_property
    def flat_gradient(self) -> Array:
        return aligned_zeros(self.stack.parameters.shape, self.stack.dtype)

    @cached_property
    def _gradients(self) -> list[Array]:
        return self.stack.layout.views(self.flat_gradient)

    def _bind_op(self, op: Op) -> None:
        match op:
            case op_types.Gather():
                self.recorded.append(self.feed.next_batch)
            case op_types.Product(parameter, h, out):
                self._product(self._parameters[parameter], self._buffers[h.buffer], self.array(out))
            case op_types.TransposedProduct(parameter, delta, out):
                self._product(self._parameters[parameter][:, :, 1:].mT, self.array(delta), self.array(out))
            case op_types.OuterProduct(parameter, delta, h, adds=True):
                gradient = self._gradients[parameter]
                term = self.do.scratch(gradient.shape, "gradient")
                self._product(self.array(delta), self._buffers[h.buffer].mT, term)
                self.do.add_to(gradient, term)
            case op_types.OuterProduct(parameter, delta, h):
                self._product(self.array(delta), self._buffers[h.buffer].mT, self._gradients[parameter])
            case op_types.Lookup(parameter, grid, x, out, along):
                table = self._tables.setdefault(parameter, NumpyTable(self.stack, parameter, grid))
                self.recorded.append(partial(table.lookup, self.array(x), self.array(out), along))
            case op_types.ScatterAdd():
                table, rows = self._tables[op.parameter], (self.array(op.error), self._row_weights)
                if self.program.update:
                    self.recorded.append(partial(table.update, *rows, self.program.update, self._now))
                else:
                    self.recorded.append(partial(table.write_gradient, *rows, self.flat_gradient))
            case Map():
                self._map(op)
            case SoftmaxLoss():
                self._softmax_loss(op)
            case op_types.AllReduce():
                assert self.stack.all_reduce is not None
                self.recorded.append(partial(self.stack.all_reduce, self.flat_gradient))
            case op_types.Accumulate():
                self.gradient_sum = np.zeros(self.flat_gradient.shape)
                self.do(np.add, self.gradient_sum, self.flat_gradient, out=self.gradient_sum)
            case op_types.Update():
                for model, arrays in enumerate(zip(self.flat_gradient, self._now, self._sums)):
                    self.recorded.append(ModelUpdate(op, self.stack, model, *arrays).apply)

    def _product(self, a: Array, b: Any, out: Array) -> None:
        if isinstance(b, SparseInputs):
            self.recorded.append(partial(b.forward if b is self.inputs else b.gradient, a, out))
            return
        left, right, result = (a, b, out) if out[0].flags.c_contiguous else (b.mT, a.mT, out.mT)
        if self.stack.models == 1:
            self.recorded.append(partial(left[0].dot, right[0], result[0]))  # half of matmul's overhead
        else:
            self.do(np.matmul if left.shape[2] > 1 else np.multiply, left, right, out=result)

    def _operand(self, operand: Operand) -> Array:
        match operand:
            case Value():
                return self.array(operand)
            case Vector() if self.do.order == "F":  # may copy, which is safe as this order never trains
                return np.asfortranarray(self._parameters[operand.parameter])
            case Vector():
                return self._parameters[operand.parameter]
            case Constant():
                return self.stack.constant(operand.name)[:, :, None].astype(self.stack.dtype)
            case DropoutMask():
                if operand not in self._operands:
                    self._operands[operand] = self._dropout_mask(operand)
                return self._operands[operand]
        return self._row_weights

    def _map(self, op: Map) -> None:
        operands, shape = list(map(self._operand, op.operands)), (self.stack.models, op.units, self.batch)
        outputs = [
            self.array(output) if isinstance(output, Value) else self.do.scratch(shape, f"summed {number}")
            for number, output in enumerate(op.outputs)
        ]
        # A sum of an operand needs no copy of it, unless the map overwrites that.
        for number, (output, node) in enumerate(zip(op.outputs, op.formula.outputs)):
            if isinstance(output, UnitSum | RowSum) and node < len(operands):
                is_intact = op.operands[node] not in op.outputs and operands[node].shape == shape
                outputs[number] = operands[node] if is_intact else outputs[number]
        repeated = min((x.units for x in op.operands if 1 < x.units < op.units), default=0)
        folded = {id(array): _folded(array, repeated, self.do.order) for array in (*operands, *outputs)}
        self.do.formula(
            op.formula,
            [folded[id(array)] for array in operands],
            [folded[id(array)] for array in outputs],
            row_weights=self._row_weights,
        )
        for output, terms in zip(op.outputs, outputs):
            if isinstance(output, UnitSum):
                by_repeat = terms.reshape(len(terms), -1, output.value.units, self.batch)
                self.do(np.add.reduce, by_repeat, out=self.array(output.value), axis=1)
            elif isinstance(output, RowSum):
                self.do(np.add.reduce, terms, out=self._gradients[output.parameter], axis=2, keepdims=True)
            elif isinstance(output, TotalSum):
                self._add_to_total(output.total, terms)

    def _dropout_mask(self, mask: DropoutMask) -> Array:
        do, rates = self.do, self.stack.dropout[:, mask.layer - 1, None, None]
        shape = self.stack.models, mask.units, self.batch
        bits, spare = do.scratch(shape, "bits", np.uint32), do.scratch(shape, "spare", np.uint32)
        keys = np.zeros((*shape[:2], 1), np.uint32)
        do(np.positive, self._now[:, Plan.KEY, None, None], out=keys, casting="unsafe")
        do(np.add, keys, dropout.unit_offsets(mask.layer, mask.units)[:, None], out=keys)
        do.recorded.append(partial(dropout.mix, keys, np.zeros_like(keys)))
        do(np.add, keys, dropout.row_offsets(self.stack.first_row, self.batch), out=bits)
        do.recorded.append(partial(dropout.mix, bits, spare))
        kept = do(np.greater_equal, bits, dropout.thresholds(rates), out=do.scratch(shape, "kept", bool))
        return do(np.multiply, kept, (1 / (1 - rates)).astype(do.dtype), out=self._matrix(mask.units))

    def _softmax_loss(self, op: SoftmaxLoss) -> None:
        do, u, t, delta = self.do, self.array(op.u), self.array(op.targets), self.array(op.delta)
        by_row = self._row_weights.shape
        row, total, terms = do.scratch(by_row, "row"), do.scratch(by_row, "sum"), do.scratch(u.shape, "terms")
        if op.scores:
            chosen, true = (do.scratch(by_row, name, np.intp) for name in ("chosen", "true"))
            do(np.argmax, u, out=chosen, axis=1, keepdims=True)
            do(np.argmax, t, out=true, axis=1, keepdims=True)
            self._add_to_total(Total.SCORE, do(np.equal, chosen, true, out=row))
        shifted = do(np.subtract, u, do(np.maximum.reduce, u, out=row, axis=1, keepdims=True), out=terms)
        do(np.add.reduce, do(np.exp, shifted, out=delta), out=total, axis=1, keepdims=True)
        do(np.subtract, do(np.log, total, out=row), shifted, out=terms)
        self._add_to_total(Total.LOSS, do(np.multiply, terms, t, out=terms))  # −t log y
        do(np.divide, do(np.add.reduce, t, out=row, axis=1, keepdims=True), total, out=row)
        do(np.subtract, do(np.multiply, delta, row, out=delta), t, out=delta)  # y Σt − t
        do.weigh(delta, self._row_weights, out=delta)

    def _add_to_total(self, total: Total, terms: Array) -> None:
        running = self._matrix(terms.shape[1])
        self.do.add_to(running, self.do.weigh(terms, self._total_weights, out=terms))
        self._running.append((total, running))

    def count_first(self, rows: int) -> None:
        self._truth[:, -2:] = np.arange(self.batch) < rows

    def carry_totals(self) -> None:
        """Move the running sums into float64, before float32 would round new terms away."""
        for total, running in self._running:
            self._sums[:, total] += running.sum(axis=(1, 2), dtype=np.float64)
            running.fill(0)

    def take_totals(self) -> Array:
        self.carry_totals()
        totals = self._sums.copy()
        self._sums.fill(0)
        return totals

    def replay(self, first_op: int = 0) -> None:
        """The caller silences NumPy: overflow is caught as divergence, with a better message."""
        for call in self.recorded[self._first_calls[first_op] :] if first_op else self.recorded:
            call()


def _folded(array: Array, units: int, order: Order) -> Array:
    """With an axis for the repeats, so that NumPy's broadcasting repeats an operand that has only `units`."""
    if not units:
        return array
    folded = array.reshape(len(array), -1, min(units, array.shape[1]), array.shape[2])
    return folded if order == "C" else folded.swapaxes(1, 2)  # contiguous again
