"""Passes over a whole data set that change no weight: validation, and the full gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.rows import Rows
from gpunn.engines.choice import engine_class
from gpunn.engines.device import Device
from gpunn.engines.ops import Epoch, Plan, Stack, Total
from gpunn.engines.recorder import Step
from gpunn.layers import steps
from gpunn.layers.architecture import Array
from gpunn.training.stacking import Batches, Store


def rows_at_once(stack: Stack, device: Device, sparse: bool) -> int:
    """On a CPU as many as stay in cache, yet enough for efficient products; on a GPU, what fills it."""
    sizes = stack.architecture.sizes
    per_row = stack.models * (sum(sizes[1:]) + (0 if sparse and device.kind == "cpu" else sizes[0]))
    if device.kind == "cpu":
        return max(1, min(max(512, min(4096, (1 << 17) // per_row)), (1 << 21) // per_row))
    return max(1, min(1 << 16, min(1 << 24, device.free_bytes() // 128) // per_row))


class _Pass:
    _step: Step

    def __init__(self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store) -> None:
        self._total = shares[0].total
        self._weight = np.array([rows.total_weight for rows in shares])
        batches = Batches(shares, store, rows_at_once(stack, device, is_sparse(shares[0].data.X)))
        self._engine = engine_class("eager", device)(batches.task(stack), self._step)
        order, weights = batches.order(np.arange(batches.length, dtype=np.int32)[None], True)
        self._epoch = Epoch(order, np.ones((batches.steps, stack.models, len(Plan))), weights)

    def _run(self) -> Array:
        self._engine.start_epoch(self._epoch)
        self._engine.run(0, self._epoch.order.steps)
        return self._total(self._engine.totals())

    def close(self) -> None:
        self._engine.close()


class Validation(_Pass):
    """The loss and the score (accuracy, or R² averaged over the outputs), summed where the model is."""

    _step = staticmethod(steps.validation_step)

    def __init__(self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store) -> None:
        self._classifies = stack.architecture.objective.classifies
        outputs = stack.architecture.sizes[-1]
        variance = np.ones((stack.models, outputs))
        if not self._classifies:
            known = {rows: rows.moments(rows.data.targets) for rows in dict.fromkeys(shares)}
            variance = np.array([known[rows].variance for rows in shares])
            if stack.target_scaling is not None:
                variance *= stack.target_scaling[:, 1] ** 2
        # An output that is constant scores 0, as in scikit-learn.
        self._perfect = (variance > 0).mean(axis=1)
        scale = np.divide(1, outputs * variance, out=np.zeros_like(variance), where=variance > 0)
        super().__init__(replace(stack, score_scale=scale), device, shares, store)

    def __call__(self) -> tuple[Array, Array]:
        means = self._run() / self._weight[:, None]
        score = means[:, Total.SCORE]
        return means[:, Total.LOSS], score if self._classifies else self._perfect - score


class FullGradient(_Pass):
    """One model's summed loss and gradient at any parameters, a chunk of rows at a time."""

    _step = staticmethod(steps.gradient_step)

    def __init__(self, stack: Stack, device: Device, rows: Rows) -> None:
        self._stack, self._device = stack, device
        store = Store([rows], device, 4 * stack.parameters.nbytes)
        super().__init__(stack, device, [rows], store)
        self._sum = self._engine.ops.gradient_sum
        self.weight = float(self._weight[0])

    def __call__(self, parameters: Array) -> tuple[float, Array]:
        stack, plain = self._stack, self._stack.architecture.layout
        stack.parameters[0] = self._device.reach(plain.convert(parameters.astype(stack.dtype), stack.layout))
        self._sum.fill(0)
        loss = self._run()[0, Total.LOSS]
        return float(loss), self._total(stack.layout.convert(to_host(self._sum[0]), plain))
