"""Runs networks of one architecture outside training, on a chunk of rows at a time."""

from __future__ import annotations

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, to_device_of, to_host
from gpunn.data.reading import check_finite
from gpunn.data.rows import Dataset
from gpunn.engines.choice import engine_class
from gpunn.engines.device import CPU, Device
from gpunn.engines.numba import rules as compiled_rules
from gpunn.engines.numpy.feed import scale_into
from gpunn.engines.task import Task
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.program.state import State
from gpunn.program.steps import Step
from gpunn.training.passes import rows_at_once
from gpunn.training.stacking import stack_of

_KEPT_VALUES = 1 << 16  # buffers up to this size are kept for the next call
_COPIED_WEIGHTS = 1 << 18  # up to this many, copying new weights in takes less time than binding a pass
_COMPILED_VALUES = 1 << 20  # of the inputs or the results, in one call of the compiled engine


class Pass:
    """A step bound to buffers for one chunk of rows. Use it within `device.active`."""

    def __init__(self, stack: Stack, device: Device, step: Step, rows: int, sparse: bool) -> None:
        self.device, self.step, self.weights_from = device, step, stack
        self.ops = ops = device.ops(stack, rows, sparse)
        ops.bind(step)
        self.results = list(map(ops.array, ops.program.results))  # each (M, units, B)
        self._inputs = None if sparse else ops.array(ops.program.inputs).mT
        self.input_scaling = None if stack.input_scaling is None else device.reach(stack.input_scaling)
        self._width = stack.architecture.sizes[0]

    def load(self, x: Any) -> None:
        x = x if x.shape[1] == self._width else x[:, : self._width]
        if self._inputs is None:
            for model in range(self.ops.stack.models):
                self.ops.inputs.hold(model, to_host(x))
            return
        if self.device is not CPU or type(x) is not np.ndarray:
            x = _dense(self.device, x) if is_sparse(x) else self.device.reach(x)
        scale_into(self._inputs[:, : len(x)], x, self.input_scaling)

    def run(self, x: Any) -> Array:
        """The step's first result for these rows. The next call overwrites it."""
        self.load(x)
        self.ops.replay()
        return (
            self.results[0] if x.shape[0] == self.results[0].shape[2] else self.results[0][:, :, : x.shape[0]]
        )


class _KeptPasses:
    """The latest few that ran on a GPU. They are large, and a program may hold thousands of models."""

    def __init__(self, most: int) -> None:
        self._passes: WeakKeyDictionary[Predictor, Pass] = WeakKeyDictionary()
        self._most, self._lock = most, threading.Lock()

    def take(self, owner: Predictor) -> Pass | None:
        with self._lock:
            return self._passes.pop(owner, None)

    def keep(self, owner: Predictor, bound: Pass) -> None:
        with self._lock:
            self._passes[owner] = bound
            for oldest in list(self._passes)[: -self._most]:
                del self._passes[oldest]


_gpu_passes = _KeptPasses(8)


class Predictor:
    """Lends passes over the networks of `states`, each to one caller at a time, so threads may share it."""

    def __init__(self, states: Sequence[State], dtype: Any = None) -> None:
        self.states, self.architecture = states, states[0].architecture
        self.dtype = np.dtype(dtype or states[0].parameters.dtype)
        self._takes_sparse = not (self.architecture.embedding or self.architecture.encoding)
        self._copies_weights = len(states) == 1 and len(states[0].parameters) <= _COPIED_WEIGHTS
        self._spare: deque[Pass] = deque(maxlen=4)
        self._on_gpu: tuple[Device, Stack] | None = None

    def following(self, state: State) -> Predictor | None:
        """For a state that differs only in its weights. The two share their small passes."""
        own = self.states[0]
        is_scaled_alike = (
            own.input_scaling is state.input_scaling and own.target_scaling is state.target_scaling
        )
        is_alike = own.architecture is state.architecture and own.loss_factor == state.loss_factor
        if not (
            self._copies_weights and is_alike and is_scaled_alike and state.parameters.dtype == self.dtype
        ):
            return None
        stack, result = (
            Stack(**vars(self._on_cpu) | {"parameters": state.parameters[None]}),
            object.__new__(Predictor),
        )
        result.__dict__ = vars(self) | {"states": [state], "_on_cpu": stack, "_on_gpu": None}
        return result

    def _stack_on(self, device: Device) -> Stack:
        """Frozen layers have derivatives like any others, for whoever looks inside."""
        stack = stack_of(self.states, device, self.dtype.name, shares=device is CPU)
        stack.architecture = self.architecture.unfrozen()
        return stack

    @cached_property
    def _on_cpu(self) -> Stack:
        return self._stack_on(CPU)

    def _stack(self, device: Device) -> Stack:
        if device is CPU:
            return self._on_cpu
        if not (copy := self._on_gpu) or copy[0] != device:
            copy = device, self._stack_on(device)
            device.xp.cuda.get_current_stream().synchronize()  # the next caller may be on another stream
            self._on_gpu = copy
        return copy[1]

    def rows_at_once(self, device: Device, sparse: bool, compiles: bool = False) -> int:
        if not compiles:
            return rows_at_once(self._stack(device), device, sparse and self._takes_sparse)
        widest = max(self.architecture.sizes[0], len(self.states) * max(self.architecture.sizes[-1], 8))
        return max(1, _COMPILED_VALUES // widest // compiled_rules.PASS_ROWS) * compiled_rules.PASS_ROWS

    def _small_pass(self, rows: int, step: Step) -> Pass:
        """One for NumPy rows on the CPU, which `_spare` may keep."""
        stack = self._on_cpu
        try:
            bound = self._spare.pop()
        except IndexError:
            bound = None
        if bound is None or bound.step != step or bound.ops.batch != rows:
            own = replace(stack, parameters=CPU.put(stack.parameters)) if self._copies_weights else stack
            bound = Pass(own, CPU, step, rows, False)
        elif bound.weights_from is not stack:
            bound.ops.stack.parameters[...] = stack.parameters
        bound.weights_from = stack
        return bound

    def run_row(self, row: Array, step: Step) -> Array:
        bound = self._small_pass(1, step)
        values = bound.run(row).copy()
        self._spare.append(bound)
        return values

    @contextlib.contextmanager
    def borrow(self, device: Device, X: Any, step: Step, rows: int, compiles: bool = False) -> Iterator[Any]:
        """A pass for chunks of X with up to so many rows."""
        if compiles:
            with contextlib.closing(self._compiled_pass(X, step, rows)) as engine:
                yield engine
        elif device is not CPU:
            stack, bound = self._stack(device), _gpu_passes.take(self)
            is_alike = bound and bound.ops.stack is stack and bound.step == step
            if not (bound and is_alike and rows <= bound.ops.batch <= max(256, 4 * rows)):
                bound = Pass(stack, device, step, rows, False)
            yield bound
            _gpu_passes.keep(self, bound)
        elif type(X) is np.ndarray and (rows == 1 or rows * sum(self.architecture.sizes) <= _KEPT_VALUES):
            yield (bound := self._small_pass(rows, step))
            self._spare.append(bound)
        else:
            yield Pass(self._on_cpu, CPU, step, rows, is_sparse(X) and self._takes_sparse)

    def _compiled_pass(self, X: Array, step: Step, rows: int) -> Any:
        batch, data = compiled_rules.PASS_ROWS, Dataset(X, np.empty((len(X), 0), np.float32))
        task = Task(self._on_cpu, data, batch, math.ceil(rows / batch), False, (1, 1, rows))
        return engine_class("compiled", CPU).for_prediction(task, step)

    def chunks(self, device: Device, X: Any, step: Step) -> Iterator[tuple[slice, Pass]]:
        """The pass with each chunk of X in its inputs, not yet replayed. Use it within `device.active`."""
        count = X.shape[0]
        size = min(count, self.rows_at_once(device, is_sparse(X)))
        with self.borrow(device, X, step, size) as bound:
            for start in range(0, count, size):
                chunk = slice(start, min(count, start + size))
                x = X if size == count else X[chunk]
                check_finite("X", x, self.dtype, start)
                bound.load(x)
                yield chunk, bound
            if device is not CPU:  # the pass's next user may be on another stream
                device.xp.cuda.get_current_stream().synchronize()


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
