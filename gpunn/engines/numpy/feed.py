"""The gather in NumPy. Small batches are gathered many steps at a time, which spreads the calls' cost."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numpy.calls import aligned_zeros
from gpunn.engines.numpy.sparse import SparseInputs
from gpunn.engines.task import Epoch, Task
from gpunn.program.ops import Plan
from gpunn.program.parameters import Array

_BLOCK_ELEMENTS = 1 << 16


def scale_into(out: Array, values: Array, scaling: Array) -> None:
    """out = (values − shift) · factor along the last axis of (…, M, B, columns). NumPy or CuPy."""
    if scaling is None:
        out[...] = values
    else:  # in float64, so that a column with a large mean keeps its digits
        np.multiply(values - scaling[:, :1], scaling[:, 1:], out=out, casting="same_kind")


def _can_take(array: Array) -> bool:
    """On anything but aligned rows in C order, `take` would first copy the whole array."""
    return bool(array.flags.c_contiguous and array.flags.aligned)


def _bytes_of(array: Array) -> Any:
    """Of an array that is contiguous, or whose transpose is."""
    return (array if array.flags.c_contiguous else array.mT).data.cast("B")


def _cut(whole: memoryview, parts: int) -> list[memoryview]:
    size = len(whole) // parts
    return [whole[start : start + size] for start in range(0, len(whole), size)]


class HostFeed:
    def __init__(self, task: Task, inputs: Array, truth: Array, now: Array) -> None:
        self._task, self._truth, self._now = task, truth, now
        self._sparse = inputs if isinstance(inputs, SparseInputs) else None
        self._inputs: Array = None if self._sparse else inputs.mT
        X, elements = task.data.X, truth.size + (0 if self._sparse else inputs.size)
        self._span = 1 if self._sparse else min(task.steps, max(1, _BLOCK_ELEMENTS // elements))
        self._slots: list[tuple[Any, Any]] = []
        self._input_block: Array = None if self._sparse else inputs.mT[None]
        self._truth_block = truth[None]
        if self._span > 1:
            self._make_slots()
        takes = not self._sparse and _can_take(X)
        shape = self._span, task.stack.models, task.batch, X.shape[1]
        self._taken = np.empty(shape, X.dtype) if takes else None
        self._classes = np.arange(truth.shape[1] - 2, dtype=np.int32)[:, None]

    def _make_slots(self) -> None:
        """Gather into a block that each step copies from."""
        blocks = self._input_block, self._truth_block = self._block(self._inputs), self._block(self._truth)
        # Copying a small buffer takes a third of the time through a memoryview.
        self._input_bytes, self._truth_bytes = _bytes_of(self._inputs), _bytes_of(self._truth)
        self._slots = list(zip(*(_cut(_bytes_of(block), self._span) for block in blocks)))

    def _block(self, buffer: Array) -> Array:
        if not buffer.flags.c_contiguous:  # stored transposed, as its slots then are
            return self._block(buffer.mT).mT
        block = aligned_zeros((self._span, *buffer.shape), buffer.dtype)
        block[...] = buffer
        return block

    def start_epoch(self, epoch: Epoch) -> None:
        self._epoch, self._order = epoch, epoch.order.resolved
        self.step = self._gathered = 0

    def next_batch(self) -> None:
        step = self.step
        self.step = step + 1
        if step == self._gathered:
            self._gather()
        self._now[...] = self._epoch.plan[step]
        if self._slots:
            self._input_bytes[:], self._truth_bytes[:] = self._slots[step % self._span]

    def _gather(self) -> None:
        steps = slice(self._gathered, self._gathered + self._span)
        self._gathered = steps.stop
        rows, targets = self._order[steps], self._task.data.targets
        weights = rows >= 0 if self._epoch.weights is None else self._epoch.weights[steps]
        weightless = None if weights.all() else weights == 0
        self._fill_inputs(rows, weightless)
        truth, scaling = self._truth_block[: len(rows)], self._task.stack.target_scaling
        values = targets.take(rows, 0) if _can_take(targets) else targets[rows]
        values = (values[:, :, None] == self._classes).mT if targets.ndim == 1 else values
        scale_into(truth[:, :, :-2].mT, values, scaling)
        truth[:, :, -2] = weights
        np.multiply(truth[:, :, -2], self._epoch.plan[steps, :, Plan.LOSS_WEIGHT, None], out=truth[:, :, -1])
        if weightless is not None:
            truth.mT[weightless] = 0

    def _fill_inputs(self, rows: Array, weightless: Array) -> None:
        """Rows of weight zero are blanked: whatever they hold must not overflow into the sums."""
        X = self._task.data.X
        if self._sparse:
            for model, own in enumerate(rows[0]):
                self._sparse.hold(model, X[own], None if weightless is None else ~weightless[0, model])
            return
        values = X[rows] if self._taken is None else X.take(rows, 0, self._taken[: len(rows)], "clip")
        inputs = self._input_block[: len(rows), :, :, -X.shape[1] :]  # after the 1, if there is one
        scale_into(inputs, values, self._task.stack.input_scaling)
        if weightless is not None:
            inputs[weightless] = 0
