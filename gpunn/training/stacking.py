"""From host states and their rows to the buffers and tables of one stack on a device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from gpunn.data.arrays import on_host, stored_bytes
from gpunn.data.rows import Rows, join
from gpunn.engines.device import Device, weight_type
from gpunn.engines.ops import Dataset, Order, Setting, Stack, Task, Walk
from gpunn.formulas.outputs import SOFTMAX
from gpunn.layers.architecture import Array
from gpunn.state import State
from gpunn.training.fit import ModelFit


def _scalings(scalings: Sequence[Array], columns: int) -> Array:
    if all(scaling is None for scaling in scalings):
        return None
    unscaled = np.stack([np.zeros(columns), np.ones(columns)])
    return np.stack([unscaled if scaling is None else scaling for scaling in scalings])


def stack_of(states: Sequence[State], device: Device, precision: str, shares: bool = False) -> Stack:
    """Enough for a forward pass. With `shares`, a single state's own buffer is used where it can be."""
    architecture, dtype = states[0].architecture, weight_type(precision)
    sizes = architecture.sizes
    layout = device.layout(architecture.parameters, precision)
    parameters = states[0].parameters[None] if len(states) == 1 else np.stack([s.parameters for s in states])
    parameters = architecture.layout.convert(parameters.astype(dtype, copy=False), layout)
    return Stack(
        architecture,
        layout,
        device.reach(parameters) if shares else device.put(parameters),
        precision,
        input_scaling=_scalings([state.input_scaling for state in states], sizes[0]),
        target_scaling=_scalings([state.target_scaling for state in states], sizes[-1]),
    )


def target_scaling(fit: ModelFit) -> Array:
    """Label smoothing, (1 − ε) t + ε / classes, is a shift and a factor too."""
    smoothing, architecture = fit.hyperparameters.label_smoothing, fit.state.architecture
    if not smoothing:
        return fit.state.target_scaling
    classes = architecture.sizes[-1] if architecture.objective.output is SOFTMAX else 2
    return np.repeat([[-smoothing / classes / (1 - smoothing)], [1 - smoothing]], architecture.sizes[-1], 1)


def training_stack(fits: Sequence[ModelFit], device: Device) -> Stack:
    states = [fit.state for fit in fits]
    if any(state.weight_averaging or state.averaging is not None for state in states):
        states = [_with_average_as_moment(state) for state in states]
    stack = stack_of(states, device, device.precision(fits[0].placement.precision))
    sizes = stack.architecture.sizes
    stack.optimizer = states[0].optimizer
    moments = states[0].moments[:, None] if len(fits) == 1 else np.stack([s.moments for s in states], 1)
    if not any(state.weight_averaging for state in states):
        moments = moments[: fits[0].hyperparameters.optimizer._moments]
    stack.moments = device.put(stack.architecture.layout.convert(moments, stack.layout))
    stack.dropout = np.array([state.dropout for state in states], float)
    stack.target_scaling = _scalings([target_scaling(fit) for fit in fits], sizes[-1])
    stack.settings = np.zeros((len(fits), len(Setting)))
    for settings, fit in zip(stack.settings, fits):
        hyper, optimizer = fit.hyperparameters, fit.hyperparameters.optimizer
        settings[Setting.PENALTY], settings[Setting.MAX_NORM] = hyper.penalty, hyper.max_norm
        settings[Setting.WEIGHT_DECAY] = optimizer.weight_decay
        settings[Setting.AVERAGING] = fit.state.weight_averaging
        for column, value in optimizer._settings().items():
            settings[column] = value
    return stack


def _with_average_as_moment(state: State) -> State:
    raw, average = state.raw_and_average()
    return replace(state, parameters=raw, moments=np.vstack([state.moments, average]))


def copy_into_stack(state: State, stack: Stack, device: Device) -> None:
    """Put a `training_stack` of one model back where its state stands."""
    state, plain = _with_average_as_moment(state) if stack.averages else state, stack.architecture.layout
    stack.parameters[0] = device.reach(plain.convert(state.parameters, stack.layout))
    stack.moments[:, 0] = device.reach(plain.convert(state.moments, stack.layout))


def copy_into_state(state: State, parameters: Array, moments: Array) -> None:
    """One model's part of a stack, unpadded and on the host. It is shown with its average, if it has one."""
    state.moments[...] = moments[: len(state.moments)]
    state.parameters[...] = moments[-1] if state.weight_averaging else parameters
    state.averaging = np.stack([parameters, moments[-1]]) if state.weight_averaging else None


def shown_parameters(stack: Stack) -> Array:
    """Those that are validated and kept. A model that does not average has its own weights in that moment."""
    return stack.moments[-1] if stack.averages else stack.parameters


def without_training(stack: Stack) -> Stack:
    """With no dropout, and products in the weights' own precision."""
    unused: dict[str, Any] = {"optimizer": None, "moments": None, "dropout": None, "all_reduce": None}
    return replace(stack, parameters=shown_parameters(stack), precision=stack.dtype.name, **unused)


def model_bytes(fit: ModelFit) -> int:
    """About what one model adds to a stack: parameters, moments, gradient and copies, layers, row order."""
    architecture, batch = fit.state.architecture, min(fit.hyperparameters.batch_size, len(fit.rows))
    inputs = architecture.sizes[0] * (1 + 5 * architecture.embedding)
    values = 6 * architecture.n_parameters + batch * (inputs + 5 * sum(architecture.sizes[1:]))
    return int(values * fit.state.parameters.itemsize + 20 * len(fit.rows))


class Store:
    """The data of a fit, each set sent to the device once. One that does not fit there stays to stream."""

    def __init__(
        self, shares: Sequence[Rows], device: Device, reserved: int, like: Store | None = None
    ) -> None:
        datasets = list(dict.fromkeys(rows.data for rows in shares))
        self.offsets: dict[Dataset, int] = dict(
            zip(datasets, accumulate([0, *(d.X.shape[0] for d in datasets)]))
        )
        if like and self.offsets.keys() <= like.offsets.keys():
            vars(self).update(vars(like))
            return
        data, self.window_bytes = join(datasets), 0
        if device.kind == "cuda" and on_host(data.X):
            room = device.free_bytes() - reserved
            if stored_bytes(data.X) + stored_bytes(data.targets) > 0.8 * room:
                self.window_bytes = max(1, room // 4)
        self.data = data if self.window_bytes else Dataset(device.reach(data.X), device.reach(data.targets))


class Batches:
    """Cuts each model's rows into batches."""

    def __init__(self, shares: Sequence[Rows], store: Store, batch: int, longest: int = 0) -> None:
        """`longest` is the most rows that another rank has: all take the same number of steps."""
        self.shares, self._store = shares, store
        self.counts = np.array([len(rows) for rows in shares])
        self.length = int(self.counts.max())
        self.batch = min(batch, max(longest, self.length))
        self.steps = math.ceil(max(longest, self.length) / self.batch)
        self.weighted = any(rows.weights is not None for rows in shares)
        lines = {(rows.data, id(rows.index)): rows for rows in shares}
        self._rows = np.zeros((len(lines), self.length), np.int32)
        for line, rows in zip(self._rows, lines.values()):
            line[: len(rows)] = np.arange(len(rows), dtype=np.int32) if rows.index is None else rows.index
            line += store.offsets[rows.data]
        numbers = {key: number for number, key in enumerate(lines)}
        self.walks = np.zeros((len(shares), len(Walk)), np.int64)
        self.walks[:, Walk.ROWS] = [numbers[rows.data, id(rows.index)] for rows in shares]
        self.walks[:, Walk.STRIDE] = 1

    def task(self, stack: Stack, shuffle_lines: int = 1, epochs: int = 1) -> Task:
        store, lines = self._store, (len(self._rows), shuffle_lines, self.length)
        shape = self.batch, self.steps, self.weighted, lines
        return Task(stack, store.data, *shape, store.window_bytes, epochs * self.steps)

    def order_of(self, shuffles: Array, active: Array) -> Order:
        walks = self.walks.copy()  # an engine may still be reading the last epoch's
        walks[:, Walk.COUNT] = self.counts * active
        return Order(self._rows, shuffles, walks, self.steps, self.batch)

    def weights_of(self, order: Order) -> Array:
        """Those of the batches' rows, or None if no model has any."""
        return order.spread(self._weights, 0.0) if self.weighted else None

    def _weights(self, model: int) -> Array:
        rows = self.shares[model]
        return np.ones(len(rows)) if rows.weights is None else rows.weights
