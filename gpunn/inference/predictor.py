"""Forward and backward passes outside training, a chunk of rows at a time and in scratch of their own."""

from __future__ import annotations

import math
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
from gpunn.engines.ops import Runner, Stack
from gpunn.engines.recorder import Step
from gpunn.engines.threads import spread_chunks
from gpunn.errors import warn
from gpunn.layers import steps
from gpunn.layers.architecture import Array
from gpunn.state import State
from gpunn.training.passes import rows_at_once
from gpunn.training.stacking import stack_of

_NOT_WORTH_A_TRIP = 1 << 22  # multiply-adds: the host is done before a GPU's copies would be
_FLOAT64 = np.dtype(np.float64)
_KEPT_ELEMENTS = 1 << 16  # scratch up to this size is kept for the next call


@dataclass
class Pass:
    """A step bound to buffers for one chunk of rows."""

    ops: Runner
    step: Step
    results: list[Array]  # what the step returns, each (M, units, B)
    inputs: Array  # (M, B, features), or None where they stay sparse
    input_scaling: Array


class Predictor:
    """Runs the networks of `states`, which share an architecture. Threads may share it."""

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.architecture, self.dtype = states[0].architecture, states[0].parameters.dtype
        objective = self.architecture.objective
        self._output, self._classifies = objective.output, objective.classifies
        quantiles = self.architecture.loss_parameter
        self._quantile_ranks = (
            np.argsort(np.argsort(quantiles)).tolist() if isinstance(quantiles, tuple) else None
        )
        self._size = len(states) * self.architecture.n_parameters
        self._spare: deque[Pass] = deque(maxlen=4)  # on the CPU they read the state's own buffer
        self._copy: tuple[Device, list[Array], Stack] | None = None
        self._on_cpu = self._stack_on(CPU)

    def _stack_on(self, device: Device) -> Stack:
        """Frozen layers have derivatives like any others, for whoever looks inside."""
        stack = stack_of(self.states, device, self.dtype.name, shares=device is CPU)
        stack.architecture = self.architecture.unfrozen()
        return stack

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
            copy = device, seen, self._stack_on(device)
            device.xp.cuda.get_current_stream().synchronize()  # the next caller may be on another stream
            self._copy = copy
        return copy[2]

    def _bind(self, device: Device, X: Any, step: Step) -> Pass:
        stack, sparse = (
            self._stack(device),
            device is CPU and is_sparse(X) and not self.architecture.embedding,
        )
        ops = device.ops(stack, min(X.shape[0], rows_at_once(stack, device, sparse)), sparse)
        ops.bind(step)
        inputs = None if sparse else ops.array(ops.program.inputs).mT
        scaling = None if stack.input_scaling is None else device.reach(stack.input_scaling)
        return Pass(ops, step, list(map(ops.array, ops.program.results)), inputs, scaling)

    def _reuse_or_bind(self, X: Array, step: Step) -> Pass:
        try:
            bound = self._spare.pop()
        except IndexError:
            return self._bind(CPU, X, step)
        return bound if bound.step == step and bound.ops.batch == len(X) else self._bind(CPU, X, step)

    def row_logits(self, row: Array) -> Array:
        """(M, K, 1) for one NumPy row, on the CPU and without the cost of `map` and its checks."""
        bound = self._reuse_or_bind(row, steps.prediction)
        scale_into(bound.inputs, row, bound.input_scaling)
        bound.ops.replay()
        logits = bound.results[0].copy(order="K")
        self._spare.append(bound)
        return logits

    def chunks(self, device: Device, X: Any, step: Step, first_row: int = 0) -> Iterator[tuple[slice, Pass]]:
        """The pass with each chunk of X in its inputs, not yet replayed. Use it within `device.active`."""
        rows, small = X.shape[0], device is CPU and type(X) is np.ndarray
        bound = self._reuse_or_bind(X, step) if small else self._bind(device, X, step)
        for start in range(0, rows, bound.ops.batch):
            chunk = slice(start, min(rows, start + bound.ops.batch))
            self._load(bound, device, X if bound.ops.batch == rows else X[chunk], first_row + start)
            yield chunk, bound
        if small and (rows == 1 or rows * sum(self.architecture.sizes) <= _KEPT_ELEMENTS):
            self._spare.append(bound)

    def _load(self, bound: Pass, device: Device, x: Any, first_row: int) -> None:
        check_finite("X", x, self.dtype, first_row)
        if bound.inputs is None:
            for model in range(len(self.states)):
                bound.ops.inputs.hold(model, to_host(x))  # type: ignore[attr-defined]
            return
        if device is not CPU or type(x) is not np.ndarray:
            x = _dense(device, x) if is_sparse(x) else device.reach(x)
        scale_into(bound.inputs[:, : len(x)], x, bound.input_scaling)

    def map(
        self, device_name: str, X: Any, finish: Callable[[Array], Array], layer: int = 0, first_row: int = 0
    ) -> Array:
        """`finish` turns each chunk's logits (M, K, B), or hidden layer, into rows of the result."""
        device, count = self.device_for(device_name, X), X.shape[0]
        if count == 1 and device is CPU and type(X) is np.ndarray and not layer:
            return self._map_row(X, finish, first_row)
        step: Any = steps.HiddenValues(layer) if layer else steps.prediction
        result: Array = None
        not_finite: list[int] = []

        def fill(start: int, stop: int) -> None:
            nonlocal result
            part = X if stop - start == count else X[start:stop]
            with np.errstate(all="ignore"):
                for chunk, bound in self.chunks(device, part, step, first_row + start):
                    bound.ops.replay()
                    values = bound.results[0][:, :, : chunk.stop - chunk.start]
                    rows, place = finish(values), slice(start + chunk.start, start + chunk.stop)
                    if not not_finite and (row := self._first_not_finite(values, rows)) is not None:
                        not_finite.append(first_row + place.start + row)
                    result = place_rows(result, place, rows, X)

        with device.active():
            if device is CPU and count > 1:
                at_once = min(count, rows_at_once(self._on_cpu, CPU, is_sparse(X)))
                spread_chunks(fill, count, at_once, at_once * self.architecture.layout.largest)
            else:
                fill(0, count)
        if not_finite:
            self._warn_of_overflow(min(not_finite))
        return result

    def _map_row(self, row: Array, finish: Callable[[Array], Array], number: int) -> Array:
        """`map` for one NumPy row on the CPU, where splitting into chunks would be a fifth of the time."""
        check_finite("X", row, self.dtype, number)
        with np.errstate(all="ignore"):
            logits = self.row_logits(row)
            result = finish(logits)
            overflowed = self._first_not_finite(logits, result) is not None
        if overflowed:
            self._warn_of_overflow(number)
        return result.copy()

    def _warn_of_overflow(self, row: int) -> None:
        warn(
            f"The prediction for row {row} is not finite: the network overflowed in "
            f"{self.dtype}. Check that row for values far beyond those that it was trained on.",
            RuntimeWarning,
        )

    def _first_not_finite(self, values: Array, rows: Array) -> int | None:
        """A class is chosen even from logits that are NaN, so those are looked at too."""
        checked = values if self._classifies else rows
        if math.isfinite(np.vdot(checked, checked) if checked.size <= 1024 else checked.sum()):
            return None
        is_finite = to_host(np.isfinite(checked))
        by_row = (
            is_finite.all(axis=(0, 1)) if checked is values else is_finite.reshape(len(rows), -1).all(axis=1)
        )
        return None if by_row.all() else int(by_row.argmin())

    def outputs(self, u: Array, dtype: Any) -> Array:
        """y from the logits (M, K, B), in the targets' own units."""
        y, scaling = self._output.value(u.astype(dtype, copy=False)), self._on_cpu.target_scaling
        if scaling is not None:
            scaling = to_device_of(scaling[..., None], y)
            y = (y / scaling[:, 1] + scaling[:, 0]).astype(dtype, copy=False)
        return y if self._quantile_ranks is None else namespace(y).sort(y, axis=1)[:, self._quantile_ranks]

    def sources(self, u: Array) -> Array:
        """For each output, (M, K, B), the unit that it comes from, since quantiles that cross are sorted."""
        xp = namespace(u)
        if self._quantile_ranks is None:
            return xp.broadcast_to(xp.arange(u.shape[1])[:, None], u.shape)
        return xp.argsort(u, axis=1)[:, self._quantile_ranks]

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
