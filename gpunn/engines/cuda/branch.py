"""In a graph, each gradient product starts as soon as its δ is known, and backprop goes on beside it."""

from __future__ import annotations

from functools import partial

import cupy

from gpunn.engines.cuda.cublas import BlasProducts
from gpunn.engines.cuda.kernel import Call
from gpunn.engines.cuda.ops import CupyOps
from gpunn.program.ops import OuterProduct, Program


class _Branch:
    """A second stream while a graph is captured. Direct launches stay in line, which costs the host less."""

    def __init__(self, precision: str) -> None:
        self.products = BlasProducts(
            precision
        )  # products that overlap must not share a handle or a workspace
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._event = cupy.cuda.Event(disable_timing=True)

    def fork(self, call: Call) -> None:
        stream = cupy.cuda.get_current_stream()
        if stream.is_capturing():
            self._stream.wait_event(stream.record(self._event))
            stream = self._stream
        with stream:
            call()

    def join(self) -> None:
        stream = cupy.cuda.get_current_stream()
        if stream.is_capturing():
            stream.wait_event(self._stream.record(self._event))


def last_outer_product(program: Program) -> int:
    """The index of the last gradient product. Those that ran beside backprop must have ended by then."""
    return max(index for index, op in enumerate(program.ops) if isinstance(op, OuterProduct))


def early_outer_products(program: Program) -> dict[int, OuterProduct]:
    """By index, those whose δ is known while backprop has more to do: they can run beside it."""
    products = {index: op for index, op in enumerate(program.ops) if isinstance(op, OuterProduct)}
    end = min(products, default=0) - 1  # backprop's last op
    return {
        index: op
        for index, op in products.items()
        if program.last_writers[op.delta.buffer] < end
        if op.parameter
        not in program.shared_matrices  # products that add to one gradient must keep their order
    }


def calls_with_branch(ops: CupyOps) -> list[list[Call]]:
    """As `ops.calls`. A product whose δ comes last stays where it is, as nothing else is left to do there."""
    program, calls = ops.program, [list(own) for own in ops.calls]
    if early := early_outer_products(program):
        branch = _Branch(ops.stack.precision)
        for index, op in early.items():
            forks = [partial(branch.fork, call) for call in ops.bind_outer_product(op, branch.products)]
            calls[program.last_writers[op.delta.buffer]] += forks
            calls[index] = []
        calls[last_outer_product(program)].append(branch.join)
    return calls
