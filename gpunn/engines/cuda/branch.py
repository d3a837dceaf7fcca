"""In a graph, each gradient product starts as soon as its δ is known, and backprop goes on beside it."""

from __future__ import annotations

from functools import partial

import cupy

from gpunn.engines.cuda.cublas import Products
from gpunn.engines.cuda.kernel import Call
from gpunn.engines.cuda.ops import CupyOps
from gpunn.engines.program import early_outer_products, last_outer_product, last_writer


class _Branch:
    """A second stream while a graph is captured. Direct launches stay in line, which costs the host less."""

    def __init__(self, precision: str) -> None:
        self.products = Products(precision)  # products that overlap must not share a handle or a workspace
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


def calls_with_branch(ops: CupyOps) -> list[list[Call]]:
    """As `ops.calls`. A product whose δ comes last stays where it is, as nothing else is left to do there."""
    program, calls = ops.program, [list(own) for own in ops.calls]
    if early := early_outer_products(program):
        branch = _Branch(ops.stack.precision)
        for index, op in early.items():
            forks = [partial(branch.fork, call) for call in ops.bind_outer_product(op, branch.products)]
            calls[last_writer(program, op.delta)] += forks
            calls[index] = []
        calls[last_outer_product(program)].append(branch.join)
    return calls
