"""One thread's rows of each batch: its buffers, and its calls for the ops that treat rows apart.

The rows are padded to whole vectors with rows of weight zero. There is no model axis: a thread works on one
model at a time.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba import feed, grid, records, skipping, sources
from gpunn.engines.numba.calls import Call, Matrix, Memory, Products, address, round_up
from gpunn.engines.numba.machine import VECTOR_BYTES
from gpunn.engines.numba.sources import hand_written
from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.task import Task
from gpunn.program import ops as ops
from gpunn.program.ops import Total


class Shard:
    def __init__(
        self, task: Task, program: ops.Program, data: feed.Feed, memory: Memory, rows: range
    ) -> None:
        self._stack, self._batch, self._program = task.stack, task.batch, program
        self._feed, self._memory, self._rows = data, memory, rows
        self._dtype, self._size = memory.dtype, memory.dtype.itemsize
        self._padded = padded = round_up(len(rows), VECTOR_BYTES // self._size)
        self.products = Products(memory)
        self._buffers = [
            memory.matrix(
                0 if self.is_sparse(number) else buffer.units, padded, buffer.has_ones, buffer.bias_input
            )
            for number, buffer in enumerate(program.buffers)
        ]
        self._weights = memory.zeros(padded)
        self._data_rows = memory.hold(np.full(padded, -1, np.int64))
        self.gradient = aligned_zeros((1, task.stack.layout.dense_size), self._dtype)
        memory.hold(self.gradient)
        self._transposed_deltas: dict[ops.OuterProduct, Matrix] = {}
        self._transposed_inputs: dict[Matrix, Matrix] = {}  # as they were read, row by row
        self._choices: dict[tuple[int, ops.Value], skipping.Choice] = {}  # by parameter and h

    def is_sparse(self, buffer: int) -> bool:
        return self._feed.is_sparse and buffer == self._program.inputs.buffer

    def _matrix(self, value: ops.Value) -> Matrix:
        return self._buffers[value.buffer].part(value.start, value.units)

    def _with_ones(self, h: ops.Value) -> Matrix:
        return self._buffers[h.buffer].part(-1, 1 + h.units)

    def _stored(self, flat: Any, parameter: int) -> Matrix:
        """Θᵀ, a vector, or the gradient of either, as it lies in a flat buffer."""
        layout, is_parameter = self._stack.layout, flat is self._stack.parameters
        start, (rows, columns) = (
            address(flat) + layout.offsets[parameter] * self._size,
            layout.shapes[parameter],
        )
        return Matrix(start, rows, columns, columns * self._size, self._size, is_parameter)

    def calls(self, op: ops.Op) -> list[Call]:
        match op:
            case ops.Gather():
                return self._gather()
            case ops.Product() if self.is_sparse(op.h.buffer):
                lines = self._memory.matrix(self._padded, op.out.units)
                theta = self._stored(self._stack.parameters, op.parameter)
                multiply = self._sparse("sparse_product", theta, lines)
                return [multiply, self.products.transpose(lines, self._matrix(op.out))]
            case ops.Product():
                return self._product(op)
            case ops.TransposedProduct():
                weights = self._stored(self._stack.parameters, op.parameter).part(1, op.out.units)
                return [self.products.multiply(weights, self._matrix(op.delta), self._matrix(op.out))]
            case ops.OuterProduct() if op.delta.units == 1 and not self.is_sparse(op.h.buffer):
                return [self._line_sums(op)]
            case ops.OuterProduct():
                turn, gradient = self.turn_delta(op), self._stored(self.gradient, op.parameter)
                if self.is_sparse(op.h.buffer):
                    if op.parameter in self._program.shared_matrices:  # the sparse product clears few lines
                        name = self._stack.layout.parameters[op.parameter].name
                        raise ValueError(
                            f"engine='compiled' cannot train {name}, which takes sparse X and is used "
                            "again in the step. Use engine='eager'."
                        )
                    delta = self._transposed_deltas[op]
                    return [turn, self._sparse("sparse_outer_product", gradient, delta)]
                return [turn, *self.outer_product(op, 0, gradient, self.products, op.adds)]
            case ops.Lookup(along=None):
                table = self._stored(self._stack.parameters, op.parameter)
                return [grid.lookup(op, table, self._matrix(op.x), self._matrix(op.out), self._memory)]
            case ops.Map():
                return [self._map(op)]
            case ops.SoftmaxLoss():
                return [self._softmax_loss(op)]
        raise NotImplementedError(f"engine='compiled' has no {type(op).__name__}")

    def _product(self, op: ops.Product) -> list[Call]:
        theta, rows = self._stored(self._stack.parameters, op.parameter), len(self._rows)
        h, out = self._matrix(op.h), self._matrix(op.out)
        plain = [self.products.multiply(theta.transposed(), self._with_ones(op.h), out)]
        if not (op.biased and skipping.may_pay(theta, rows)):
            return plain
        # The zeros must be in the left factor, so this way works out uᵀ = bias + hᵀ Θᵀ.
        calls, transposed_h = [], self._transposed_inputs.get(h)
        if transposed_h is None:
            transposed_h = self._memory.matrix(self._padded, h.rows)
            calls.append(self.products.transpose(h, transposed_h))
        transposed_out, bias = self._memory.matrix(self._padded, out.rows), theta._replace(down=0)
        calls += [
            skipping.multiply(
                self._memory,
                self.products.packed_b,
                transposed_h,
                theta.part(1, h.rows),
                transposed_out,
                bias,
            ),
            self.products.transpose(transposed_out, out),
        ]
        choice = skipping.Choice(self._memory, h._replace(columns=rows), theta)
        self._choices[op.parameter, op.h] = choice
        return [choice.decide, *choice.between(calls, plain)]

    def errors(self, op: ops.ScatterAdd) -> grid.ShardErrors:
        return grid.ShardErrors(self._matrix(op.x), self._matrix(op.error), self._weights)

    def _line_sums(self, op: ops.OuterProduct) -> Call:
        h = self._with_ones(op.h)
        return Call.of(
            hand_written("gradient", "line_sums", self._dtype),
            records.LINE_SUMS,
            lines=h.rows,
            count=len(self._rows),
            h=h.address,
            pitch=h.down,
            delta=self._matrix(op.delta).address,
            out=self._stored(self.gradient, op.parameter).address,
            adds=op.adds,
        )

    def turn_delta(self, op: ops.OuterProduct) -> Call:
        """The gradient is stored transposed, as [1; h] δᵀ."""
        self._transposed_deltas[op] = transposed = self._memory.matrix(len(self._rows), op.delta.units)
        return self.products.transpose(self._matrix(op.delta), transposed)

    def outer_product(
        self, op: ops.OuterProduct, first_line: int, out: Matrix, products: Products, adds: bool = False
    ) -> list[Call]:
        """Some lines of [1; h] δᵀ over these rows. `products` are those of the thread that will call."""
        h = self._with_ones(op.h)._replace(columns=len(self._rows)).part(first_line, out.rows)
        delta, choice = self._transposed_deltas[op], self._choices.get((op.parameter, op.h))
        plain = [products.multiply(h, delta, out, adds)]
        if choice is None:
            return plain
        call = skipping.multiply(self._memory, products.packed_b, h, delta, out, out if adds else None)
        return choice.between([call], plain)

    def _gather(self) -> list[Call]:
        stack, program = self._stack, self._program
        calls = [
            Call.of(
                hand_written("data", "choose_rows", self._dtype),
                records.CHOOSE_ROWS,
                epoch=self._feed.epoch,
                batch=self._batch,
                first=self._rows.start,
                count=len(self._rows),
                rows=self._data_rows,
                weights=self._weights,
            )
        ]
        if not self._feed.is_sparse:
            calls += self._read(feed.VALUES, stack.input_scaling, self._matrix(program.inputs))
        targets = self._matrix(program.targets)
        if program.results:  # a prediction has no targets
            return calls
        if not self._feed.has_labels:
            return calls + self._read(feed.TARGETS, stack.target_scaling, targets)
        one_hot = Call.of(
            hand_written("data", "one_hot", self._dtype),
            records.ONE_HOT,
            source=self._feed.source(feed.TARGETS),
            scaling=self._memory.hold(stack.target_scaling),
            classes=targets.rows,
            rows=self._data_rows,
            count=self._padded,
            labels=self._memory.zeros(self._padded),
            out=targets.address,
            pitch=targets.down,
        )
        return [*calls, one_hot]

    def write_result(self, out: Any) -> Call:
        """`out` is (M, units, the rows of all the steps)."""
        result = self._matrix(self._program.results[0])
        return Call.of(
            hand_written("data", "write_lines", self._dtype),
            records.WRITE_LINES,
            source=result.address,
            source_pitch=result.down,
            lines=result.rows,
            count=len(self._rows),
            out=address(out) + self._rows.start * self._size,
            line_pitch=out.strides[1],
            model_pitch=out.strides[0],
            step_pitch=self._batch * self._size,
            models=len(out),
        )

    def _read(self, source: int, scaling: Any, out: Matrix) -> list[Call]:
        if out.rows == 1:  # a single column is read straight into its line
            lines = out.transposed()
        else:
            lines = self._transposed_inputs[out] = self._memory.matrix(self._padded, out.rows)
        read = Call.of(
            hand_written("data", "read_rows", self._dtype, *self._feed.storage(source)),
            records.READ_ROWS,
            source=self._feed.source(source),
            scaling=self._memory.hold(scaling),
            columns=out.rows,
            rows=self._data_rows,
            count=len(self._rows),
            out=lines.address,
            pitch=lines.down,
        )
        return [read] if out.rows == 1 else [read, self.products.transpose(lines, out)]

    def _sparse(self, name: str, theta: Matrix, lines: Matrix) -> Call:
        earlier_rows = np.full(self._padded, -1, np.int64)
        return Call.of(
            hand_written("data", name, self._dtype, *self._feed.sparse_storage()),
            records.SPARSE,
            values=self._feed.source(feed.VALUES),
            indices=self._feed.source(feed.INDICES),
            starts=self._feed.source(feed.STARTS),
            rows=self._data_rows,
            earlier_rows=self._memory.hold(earlier_rows),
            count=len(self._rows),
            units=theta.columns,
            theta=theta.address,
            lines=lines.address,
            pitch=lines.down,
        )

    def _softmax_loss(self, op: ops.SoftmaxLoss) -> Call:
        return Call.of(
            hand_written("softmax", "softmax_loss", self._dtype),
            records.SOFTMAX,
            classes=op.u.units,
            u=self._matrix(op.u).address,
            targets=self._matrix(op.targets).address,
            delta=self._matrix(op.delta).address,
            weights=self._weights,
            width=self._padded * self._size,
            pitch=self._buffers[0].down,
            loss_column=Total.LOSS,
            score_column=Total.SCORE if op.scores else -1,
        )

    def _map(self, op: ops.Map) -> Call:
        constants = self._memory.hold(np.array(sources.map_constants(op.formula), self._dtype))
        arguments = [op.units, self._padded * self._size, self._buffers[0].down, constants]
        for part in (*op.operands, *op.outputs):
            arguments += self._map_arguments(part)
        return Call(sources.of_map(op, self._dtype), arguments)

    def _map_arguments(self, part: ops.Operand | ops.Output) -> list[int]:
        """What sources.py takes for an operand or an output."""
        stack = self._stack
        match part:
            case ops.Value():
                return [self._matrix(part).address, part.units]
            case ops.UnitSum():
                return self._map_arguments(part.value)
            case ops.RowWeights() | ops.TotalSum():
                return [self._weights]
            case ops.Vector():
                return [self._stored(stack.parameters, part.parameter).address, part.units]
            case ops.RowSum():
                return [self._stored(self.gradient, part.parameter).address]
            case ops.Constant():
                numbers = np.ascontiguousarray(stack.constant(part.name))
                return [self._memory.hold(numbers), numbers.strides[0], part.units]
            case ops.DropoutMask():
                rates, first_row = stack.dropout[:, part.layer - 1], stack.first_row + self._rows.start
                return [self._memory.hold(rates), rates.strides[0], part.layer, first_row, part.units]
