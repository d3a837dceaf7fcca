"""From host states and their rows to the buffers and tables of one stack on a device."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from gpunn.data.arrays import on_host, stored_bytes
from gpunn.data.rows import Dataset, Rows, join
from gpunn.data.summary import or_identity
from gpunn.engines.device import Device, weight_type
from gpunn.engines.task import Order, Task, Walk
from gpunn.program.derivatives import goes_by_feature
from gpunn.program.formulas.outputs import SOFTMAX
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.ops import Setting
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.program.state import State
from gpunn.training.fit import ModelFit
from gpunn.training.standardizing import Seen, awaits_spreads


def stacked_scalings(scalings: Sequence[Array], columns: int) -> Array:
    if all(scaling is None for scaling in scalings):
        return None
    return np.stack([or_identity(scaling, columns) for scaling in scalings])


def _sees_own_units(state: State) -> bool:
    """A user's loss always does, even under a `scaling_` that no fit has taken in yet."""
    is_users = isinstance(state.architecture.loss, Loss)
    return state.loss_factor is not None or (is_users and state.target_scaling is not None)


def _own_units(states: Sequence[State], trains: bool) -> Array:
    """`Stack.own_units`. Outside training, δ is the loss's true derivative."""
    if not _sees_own_units(states[0]):
        return None
    scalings = stacked_scalings([state.target_scaling for state in states], states[0].architecture.sizes[-1])
    factors = np.array([[(trains and state.loss_factor) or 1.0] for state in states])
    return np.stack([scalings[:, 0], 1 / scalings[:, 1], factors / scalings[:, 1]], axis=1)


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
        input_scaling=stacked_scalings([state.input_scaling for state in states], sizes[0]),
        target_scaling=stacked_scalings([_gather_scaling(state) for state in states], architecture.targets),
        own_units=_own_units(states, trains=False),
    )


def _gather_scaling(state: State) -> Array:
    if state.target_scaling is None or _sees_own_units(state):
        return None
    return state.target_scaling[:, : state.architecture.targets]


def ready_to_train(stack: Stack, fits: Sequence[ModelFit]) -> Stack:
    """Give it the targets and the δ that these fits train on."""
    for fit in fits:
        fit.check_encoding()  # here, since a callback may have changed the options
    stack.target_scaling = stacked_scalings(
        [_target_scaling(fit) for fit in fits], stack.architecture.targets
    )
    stack.own_units = _own_units([fit.state for fit in fits], trains=True)
    stack.gradient_weight = fits[0].rows.data.gradient_weight
    if stack.gradient_weight:
        stack.target_scaling = np.stack([_with_gradient_scaling(fit.state) for fit in fits])
    return stack


def _with_gradient_scaling(state: State) -> Array:
    """The targets' scaling, and then that of `y_gradients`, which are compared as the network sees them."""
    network = state.architecture
    features, outputs = network.sizes[0], network.predicted
    by_x = np.ones(features) if state.input_scaling is None else 1 / state.input_scaling[1]
    by_y = np.ones(outputs) if state.target_scaling is None else state.target_scaling[1, :outputs]
    if awaits_spreads(state):  # a factor of NaN makes a derivative unknown
        by_x = np.where(Seen(*state.seen).variance[:features] > 0, by_x, np.nan)
    factors = (np.outer(by_x, by_y) if goes_by_feature(outputs, features) else np.outer(by_y, by_x)).ravel()
    targets = or_identity(_gather_scaling(state), network.targets)
    return np.hstack([targets, [np.zeros_like(factors), factors]])


def _target_scaling(fit: ModelFit) -> Array:
    """Label smoothing, (1 − ε) t + ε / classes, is a shift and a factor too."""
    smoothing, architecture = fit.hyperparameters.label_smoothing, fit.state.architecture
    if not smoothing:
        return _gather_scaling(fit.state)
    classes = architecture.sizes[-1] if architecture.objective.output is SOFTMAX else 2
    return np.repeat([[-smoothing / classes / (1 - smoothing)], [1 - smoothing]], architecture.sizes[-1], 1)


def training_stack(fits: Sequence[ModelFit], device: Device) -> Stack:
    averages = any(fit.state.weight_averaging for fit in fits)
    states = [_for_update(fit.state, averages) for fit in fits]
    stack = ready_to_train(stack_of(states, device, device.precision(fits[0].placement.precision)), fits)
    stack.optimizer = states[0].optimizer
    moments = states[0].moments[:, None] if len(fits) == 1 else np.stack([s.moments for s in states], 1)
    stack.moments = device.put(stack.architecture.layout.convert(moments, stack.layout))
    stack.dropout = np.array([state.dropout for state in states], float)
    stack.settings = np.zeros((len(fits), len(Setting)))
    for settings, fit in zip(stack.settings, fits):
        hyper, optimizer = fit.hyperparameters, fit.hyperparameters.optimizer
        settings[Setting.PENALTY], settings[Setting.MAX_NORM] = hyper.penalty, hyper.max_norm
        settings[Setting.WEIGHT_DECAY] = optimizer.weight_decay
        settings[Setting.AVERAGING] = fit.state.weight_averaging
        for column, value in optimizer._settings().items():
            settings[column] = value
    return stack


def _for_update(state: State, averages: bool) -> State:
    """With the raw weights, and with all the lines of `Stack.moments`."""
    signs = state.architecture.signs
    if signs is None and not averages and state.averaging is None:
        return state
    raw, average = state.raw_and_average()
    lines = [state.moments, *([] if signs is None else [signs]), *[average] * averages]
    return replace(state, parameters=raw, moments=np.vstack(lines, dtype=raw.dtype))


def copy_into_stack(state: State, stack: Stack, device: Device) -> None:
    """Put a `training_stack` of one model back where its state stands."""
    state, plain = _for_update(state, stack.averages), stack.architecture.layout
    stack.parameters[0] = device.reach(plain.convert(state.parameters, stack.layout))
    stack.moments[:, 0] = device.reach(plain.convert(state.moments, stack.layout))


def copy_into_state(state: State, parameters: Array, moments: Array) -> None:
    """One model's part of a stack, unpadded and on the host. It is shown with its average, if it has one."""
    state.moments = moments[: len(state.moments)].copy()
    state.parameters = (moments[-1] if state.weight_averaging else parameters).copy()
    state.averaging = np.stack([parameters, moments[-1]]) if state.weight_averaging else None


def shown_parameters(stack: Stack) -> Array:
    """Those that are validated and kept. A model that does not average has its own weights in that moment."""
    return stack.moments[-1] if stack.averages else stack.parameters


def without_training(stack: Stack) -> Stack:
    """With no dropout, and products in the weights' own precision."""
    unused: dict[str, Any] = {"optimizer": None, "moments": None, "dropout": None, "all_reduce": None}
    if stack.gradient_weight:
        scaling = np.ascontiguousarray(stack.target_scaling[:, :, : stack.architecture.targets])
        unused |= {"gradient_weight": 0.0, "target_scaling": scaling}
    return replace(stack, parameters=shown_parameters(stack), precision=stack.dtype.name, **unused)


def model_bytes(fit: ModelFit) -> int:
    """About what one model adds to a stack: parameters, moments, gradient and copies, layers, row order."""
    architecture, batch = fit.state.architecture, min(fit.hyperparameters.batch_size, len(fit.rows))
    inputs = architecture.sizes[0] * (1 + 5 * architecture.embedding)
    batch *= architecture.passes(fit.rows.data.gradient_weight)
    inputs += 2 * architecture.grid.units * architecture.grid.corners if architecture.grid else 0
    values = 6 * architecture.n_parameters + batch * (inputs + 5 * sum(architecture.sizes[1:]))
    return int(values * fit.state.parameters.itemsize + 20 * len(fit.rows))


class Uploads:
    """Sends each array to the device once, for all the stacks that train on it or on its first columns."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._sent: list[tuple[Any, Any]] = []  # each array, and its copy

    def _find(self, array: Any) -> Any:
        for sent, copy in self._sent:
            if array is sent:
                return copy
            if _is_first_columns(array, sent):
                return copy[:, : array.shape[1]]
        return None

    def holds(self, array: Any) -> bool:
        return self._find(array) is not None

    def reach(self, array: Any) -> Any:
        if self.device.kind == "cpu":
            return self.device.reach(array)
        if not self.holds(array):
            self._sent.append((array, self.device.reach(array)))
        return self._find(array)


def _is_first_columns(part: Any, whole: Any) -> bool:
    if not all(isinstance(array, np.ndarray) and array.ndim == 2 for array in (part, whole)):
        return False
    return bool(part.__array_interface__ == whole[:, : part.shape[1]].__array_interface__)


class Store:
    """The data of a stack on its device. Data that does not fit there stays on the host, to be streamed."""

    def __init__(
        self, shares: Sequence[Rows], uploads: Uploads, reserved: int, like: Store | None = None
    ) -> None:
        """`like` is the store of the training rows, if these are held out. Those need no derivatives."""
        datasets = list(dict.fromkeys(rows.data for rows in shares))
        self.offsets: dict[Dataset, int] = dict(
            zip(datasets, accumulate([0, *(d.X.shape[0] for d in datasets)]))
        )
        if like and self.offsets.keys() <= like.offsets.keys() and not datasets[0].gradient_weight:
            vars(self).update(vars(like))
            return
        datasets = datasets if like else [data.for_training() for data in datasets]
        data, self.window_bytes, device = join(datasets), 0, uploads.device
        if device.kind == "cuda" and on_host(data.X) and not uploads.holds(data.X):
            room = device.free_bytes() - reserved
            if stored_bytes(data.X) + stored_bytes(data.targets) > 0.8 * room:
                self.window_bytes = max(1, room // 4)
        self.is_on_gpu = device.kind == "cuda" and not self.window_bytes
        self.data = data if self.window_bytes else Dataset(uploads.reach(data.X), uploads.reach(data.targets))


def _line_key(rows: Rows) -> Hashable:
    return rows.data, id(rows.index), id(rows.weights)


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
        lines = {_line_key(rows): rows for rows in shares}
        self._lines = list(lines.values())
        self._rows = np.zeros((len(lines), self.length), np.int32)
        for line, rows in zip(self._rows, lines.values()):
            line[: len(rows)] = np.arange(len(rows), dtype=np.int32) if rows.index is None else rows.index
            line += store.offsets[rows.data]
        numbers = {key: number for number, key in enumerate(lines)}
        self.walks = np.zeros((len(shares), len(Walk)), np.int64)
        self.walks[:, Walk.ROWS] = [numbers[_line_key(rows)] for rows in shares]
        self.walks[:, Walk.STRIDE] = 1

    def task(self, stack: Stack, shuffle_lines: int = 1, epochs: int = 1) -> Task:
        store, lines = self._store, (len(self._rows), shuffle_lines, self.length)
        shape = self.batch, self.steps, self.weighted, lines
        return Task(stack, store.data, *shape, store.window_bytes, epochs * self.steps)

    def weights_for_gpu(self, dtype: np.dtype[Any]) -> Array:
        """`Task.row_weights`, or None where the host must plan with the weights: it counts the steps that
        each model takes, and a batch in which all weights are 0 is skipped."""
        if not (self.weighted and self._store.is_on_gpu):
            return None
        weights = np.ones(self._rows.shape, dtype)
        for line, rows in zip(weights, self._lines):
            line[: len(rows)] = 1 if rows.weights is None else rows.weights
        return weights if weights.min() >= np.finfo(dtype).tiny else None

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
