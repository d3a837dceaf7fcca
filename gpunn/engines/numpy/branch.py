"""A second thread for `eager`, which makes gradient products and gathers rows while backprop goes on.

Unlike BLAS's threads it sleeps when idle, and what it has not begun in time the first thread does itself.
So busy cores cost little, and the result is the same whoever made a call.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import numpy as np

from gpunn.engines.numpy.ops import NumpyOps
from gpunn.engines.program import early_outer_products, last_outer_product, last_writer

Call = Callable[[], object]

_WORTH_A_WAKE_UP = 1 << 22  # multiply-adds
_SMALLEST_BATCH = 200  # with fewer rows, fetching a gradient from another core takes longer than making it


class Branch:
    def __init__(self) -> None:
        self._waiting: deque[Call] = deque()
        self._wake_ups: SimpleQueue[bool] = SimpleQueue()  # False ends the thread
        self._at_work = threading.Lock()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with ThreadPoolExecutor(1, "gpunn") as pool:
            try:
                serving = pool.submit(self._serve)
                yield
            finally:
                self._waiting.clear()  # Ctrl-C may have come within a step
                self._wake_ups.put(False)
        serving.result()

    def fork(self, *calls: Call) -> None:
        self._waiting.extend(calls)
        self._wake_ups.put(True)

    def join(self) -> None:
        self._call_waiting()
        with self._at_work:
            pass

    def _serve(self) -> None:
        with np.errstate(all="ignore"):
            while self._wake_ups.get():
                with self._at_work:
                    self._call_waiting()

    def _call_waiting(self) -> None:
        while True:
            try:
                call = self._waiting.popleft()
            except IndexError:
                return
            call()


def find_forks(ops: NumpyOps) -> dict[int, list[int]]:
    """The gradient products that go to the branch after each op, all by their index in the program.

    One that is too small to wake the branch for goes with the next that is not.
    """
    rows, forks = ops.stack.models * ops.batch, dict[int, list[int]]()
    if ops.batch < _SMALLEST_BATCH or rows * ops.stack.layout.largest < _WORTH_A_WAKE_UP:
        return forks
    early = early_outer_products(ops.program)
    waiting: list[int] = []
    for ready, index in sorted((last_writer(ops.program, op.delta), index) for index, op in early.items()):
        waiting.insert(0, index)
        if rows * early[index].h.units * early[index].delta.units >= _WORTH_A_WAKE_UP:
            forks[ready], waiting = forks.get(ready, []) + waiting, []
    return forks


def calls_with_branch(ops: NumpyOps, forks: dict[int, list[int]], branch: Branch) -> list[Call]:
    """`ops.recorded`, with these products and the next step's gather handed to the branch."""
    calls = ops.calls_by_op()
    for after, products in forks.items():
        calls[after].append(partial(branch.fork, *(call for index in products for call in calls[index])))
        for index in products:
            calls[index] = []
    calls[0].append(partial(ops.feed.gather_ahead, branch.fork))
    calls[last_outer_product(ops.program)].append(branch.join)
    return [call for own in calls for call in own]
