"""Wide layers get their biases' gradients outside the product.

cuBLAS cuts a product's result into tiles of up to 128. Above 1024 inputs, the row of ones in [1; h] would
take a ninth tile for itself. The biases' gradient is δ's sum over the rows, which a map adds up on its way.
"""

from __future__ import annotations

from dataclasses import replace

from gpunn.engines.cuda.maps import ZeroExtended
from gpunn.program.formulas.formula import Formula
from gpunn.program.ops import Map, Op, OuterProduct, Program, RowSum, UnitSum, Value
from gpunn.program.parameters import Layout

_TILE = 128
_FEWEST_INPUTS = 512  # a smaller product leaves most of a GPU idle, so one more tile costs no time


def sum_biases_in_maps(program: Program, layout: Layout) -> tuple[Program, set[int]]:
    """Returns the program with as many ops, and the parameters whose `OuterProduct` must skip the bias."""
    ops, summed = list(program.ops), set()
    for product in program.ops:
        if not isinstance(product, OuterProduct) or not _ones_take_a_tile(product.h.units, layout):
            continue
        if product.parameter in program.shared_matrices:  # a map's sum would overwrite the other uses'
            continue
        for index in range(program.last_writers[product.delta.buffer], len(ops)):
            if extended := _with_row_sum(ops[index], product.delta, product.parameter):
                ops[index] = extended
                summed.add(product.parameter)
                break
    return replace(program, ops=tuple(ops)), summed


def _ones_take_a_tile(inputs: int, layout: Layout) -> bool:
    return inputs >= _FEWEST_INPUTS and layout.padded(inputs) % _TILE == 0


def _with_row_sum(op: Op, delta: Value, parameter: int) -> Map | None:
    """The map that writes δ can sum it. Softmax's δ is summed by a later map, which reads it for that."""
    if not isinstance(op, Map) or op.units < delta.units or any(isinstance(x, UnitSum) for x in op.outputs):
        return None
    formula, outputs = op.formula, (*op.outputs, RowSum(parameter))
    if delta in op.outputs:
        node = formula.outputs[op.outputs.index(delta)]
        return replace(op, formula=replace(formula, outputs=(*formula.outputs, node)), outputs=outputs)
    passing_on = Formula.trace(lambda *inputs: [*formula(*inputs[:-1]), inputs[-1]], formula.inputs + 1)
    return Map(passing_on, op.units, (*op.operands, ZeroExtended(**vars(delta))), outputs)
