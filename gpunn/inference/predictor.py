"""Forward and backward passes outside training, a chunk of rows at a time and in scratch of their own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, on_host, to_device_of, to_host
from gpunn.data.reading import check_finite
from gpunn.engines.backend import choose_device, get_backend
from gpunn.engines.device import CPU, Device
from gpunn.engines.numpy.feed import scale_into
from gpunn.engines.ops import Stack
from gpunn.formulas.losses import LOSSES
from gpunn.layers import backprop
from gpunn.layers.architecture import Array
from gpunn.state import State
from gpunn.training.passes import rows_at_once
from gpunn.training.stacking import stack_of

_NOT_WORTH_A_TRIP = 1 << 22  # multiply-adds: the host is done before a GPU's copies would be
_FLOAT64 = np.dtype(np.float64)
_KEPT_ELEMENTS = 1 << 16  # scratch up to this size is kept for the next call


@dataclass
class Program:
    """Recorded ops, and the buffers that `record` returned."""

    ops: Any
    record: Callable[[Any], Any]
    result: Any
    inputs: Array  # (M, B, features), or None where they stay sparse
    input_scaling: Array


class Predictor:
    """Runs the networks of `states`, which share an architecture. Threads may share it."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.architecture, self.dtype = states[0].architecture, states[0].parameters.dtype
        self._output = LOSSES[self.architecture.loss].output
        self._size = len(states) * self.architecture.n_parameters
        self._spare: deque[Program] = deque(maxlen=4)  # on the CPU they read the state's own buffer
        self._copy: tuple[Device, list[Array], Stack] | None = None
        self._on_cpu = stack_of(states, CPU, self.dtype.name, shares=True)

    def device_for(self, device: str, X: Any) -> Device:
        stays = X.shape[0] * self._size < _NOT_WORTH_A_TRIP or get_backend().name == "numpy"
        return CPU if device == "auto" and stays and on_host(X) else choose_device(device, X)

    def _stack(self, device: Device) -> Stack:
        if device is CPU:
            return self._on_cpu
        copy = self._copy
        if (
            not copy
            or copy[0] != device
            or any((s.parameters != p).any() for s, p in zip(self.states, copy[1]))
        ):
            seen = [state.parameters.copy() for state in self.states]
            copy = device, seen, stack_of(self.states, device, self.dtype.name)
            device.xp.cuda.get_current_stream().synchronize()  # the next caller may be on another stream
            self._copy = copy
        return copy[2]

    def _program(self, device: Device, X: Any, record: Callable[[Any], Any]) -> Program:
        stack, sparse = self._stack(device), device is CPU and is_sparse(X)
        ops = device.ops(stack, min(X.shape[0], rows_at_once(stack, device, sparse)), sparse)
        inputs = None if sparse else ops.inputs.mT[:, :, 1 : 1 + X.shape[1]]
        scaling = None if stack.input_scaling is None else device.reach(stack.input_scaling)
        return Program(ops, record, record(ops), inputs, scaling)

    def chunks(
        self, device: Device, X: Any, record: Callable[[Any], Any], first_row: int = 0
    ) -> Iterator[tuple[slice, Program]]:
        """The program with each chunk of X in its inputs, not yet replayed. Use it within `device.active`."""
        rows, small = X.shape[0], device is CPU and type(X) is np.ndarray
        try:
            program = self._spare.pop() if small else None
        except IndexError:
            program = None
        if not program or program.record is not record or program.ops.batch != rows:
            program = self._program(device, X, record)
        for start in range(0, rows, program.ops.batch):
            chunk = slice(start, min(rows, start + program.ops.batch))
            self._load(program, device, X if program.ops.batch == rows else X[chunk], first_row + start)
            yield chunk, program
        if small and (rows == 1 or rows * sum(self.architecture.sizes) <= _KEPT_ELEMENTS):
            self._spare.append(program)

    def _load(self, program: Program, device: Device, x: Any, first_row: int) -> None:
        check_finite("X", x, self.dtype, first_row)
        if program.inputs is None:
            for model in range(len(self.states)):
                program.ops.inputs.hold(model, to_host(x))
            return
        if device is not CPU or type(x) is not np.ndarray:
            x = _dense(device, x) if is_sparse(x) else device.reach(x)
        scale_into(program.inputs[:, : len(x)], x, program.input_scaling)

    def map(
        self, device_name: str, X: Any, finish: Callable[[Array], Array], layer: int = 0, first_row: int = 0
    ) -> Array:
        """`finish` turns each chunk's logits (M, K, B), or hidden layer, into rows of the result."""
        device, result = self.device_for(device_name, X), None
        with device.active(), np.errstate(all="ignore"):
            for chunk, program in self.chunks(device, X, backprop.forward, first_row):
                for call in program.ops.recorded:
                    call()
                (u, h), count, sizes = program.result, chunk.stop - chunk.start, self.architecture.sizes
                values = h[layer][:, 1 : 1 + sizes[layer], :count] if layer else u[-1][:, : sizes[-1], :count]
                result = place_rows(result, chunk, finish(values), X)
        return result

    def outputs(self, u: Array, dtype: Any) -> Array:
        """y from the logits (M, K, B), in the targets' own units."""
        y, scaling = self._output.value(u.astype(dtype, copy=False)), self._on_cpu.target_scaling
        if scaling is None:
            return y
        scaling = to_device_of(scaling[..., None], y)
        return (y / scaling[:, 1] + scaling[:, 0]).astype(dtype, copy=False)

    def output_type(self, X: Any) -> np.dtype[Any]:
        """As NumPy would promote X and the weights."""
        return _FLOAT64 if X.dtype.itemsize > (4 if X.dtype.kind == "f" else 2) else self.dtype


def place_rows(result: Array, chunk: slice, rows: Array, X: Any) -> Array:
    """Put a chunk's rows into the result, which is made on first use where X lives."""
    if type(rows) is not np.ndarray or type(X) is not np.ndarray:
        rows = to_device_of(rows, X) if rows.dtype.kind in "biuf" else rows
    if len(rows) == X.shape[0]:
        return rows.copy()
    if result is None:
        result = namespace(rows).empty((X.shape[0], *rows.shape[1:]), rows.dtype)
    result[chunk] = rows
    return result


def _dense(device: Device, x: Any) -> Array:
    """A chunk of CSR rows made dense on the device, from its three plain arrays."""
    if device is CPU:
        return to_host(x).toarray()
    stored, xp = device.reach(x), device.xp
    dense = xp.zeros(x.shape, stored.data.dtype)
    rows = xp.searchsorted(stored.indptr, xp.arange(len(stored.data), dtype=stored.indptr.dtype), "right") - 1
    dense[rows, stored.indices] = stored.data
    return dense
