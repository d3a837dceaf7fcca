"""Passes over a whole data set that change no weight: validation, and the full gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.rows import Rows
from gpunn.engines.choice import engine_class, refusal
from gpunn.engines.device import Device
from gpunn.engines.numba.rules import VALIDATION_ROWS
from gpunn.engines.ops import Epoch, Plan, Stack, Total
from gpunn.engines.recorder import Step
from gpunn.layers import steps
from gpunn.layers.architecture import Architecture, Array
from gpunn.training.stacking import Batches, Store


def rows_at_once(stack: Stack, device: Device, sparse: bool) -> int:
    """On a CPU as many as stay in cache, yet enough for efficient products; on a GPU, what fills it."""
    sizes = stack.layout.sizes
    per_row = stack.models * (sum(sizes[1:]) + (0 if sparse and device.kind == "cpu" else sizes[0]))
    if device.kind == "cpu":
        return max(1, min(max(512, min(4096, (1 << 17) // per_row)), (1 << 21) // per_row))
    return max(1, min(1 << 16, min(1 << 24, device.free_bytes() // 128) // per_row))


class _Pass:
    _step: Step

    def __init__(
        self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store, engine: str = "eager"
    ) -> None:
        """`engine` is the one that trains. Of the faster ones, only `compiled` runs other steps too."""
        self._total = shares[0].total
        self._weight = np.array([rows.total_weight for rows in shares])
        batches = Batches(shares, store, VALIDATION_ROWS) if engine == "compiled" else None
        if batches is None or refusal(engine, device, batches.task(stack)):
            engine = "eager"
            batches = Batches(shares, store, rows_at_once(stack, device, is_sparse(shares[0].data.X)))
        self._engine = engine_class(engine, device)(batches.task(stack), self._step)
        order = batches.order_of(np.arange(batches.length, dtype=np.int32)[None], True)
        self._epoch = Epoch(
            order, np.ones((batches.steps, stack.models, len(Plan))), batches.weights_of(order)
        )

    def _run(self) -> Array:
        self._engine.start_epoch(self._epoch)
        self._engine.run(0, self._epoch.order.steps)
        return self._total(self._engine.totals())

    def close(self) -> None:
        self._engine.close()


class Validation(_Pass):
    """The loss and the score (accuracy, or R² averaged over the outputs), summed where the model is."""

    _step = staticmethod(steps.validation_step)

    def __init__(
        self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store, engine: str = "eager"
    ) -> None:
        self._classifies = stack.architecture.objective.classifies
        self._perfect, scale = np.ones(stack.models), np.ones((stack.models, stack.architecture.sizes[-1]))
        if not self._classifies:
            known = {rows: _r2_terms(rows, stack.architecture) for rows in dict.fromkeys(shares)}
            self._perfect, scale = map(np.array, zip(*(known[rows] for rows in shares)))
            if stack.target_scaling is not None:
                scale /= stack.target_scaling[:, 1] ** 2
        super().__init__(replace(stack, score_scale=scale), device, shares, store, engine)

    def __call__(self) -> tuple[Array, Array]:
        means = self._run() / self._weight[:, None]
        score = means[:, Total.SCORE]
        return means[:, Total.LOSS], score if self._classifies else self._perfect - score


def _r2_terms(rows: Rows, architecture: Architecture) -> tuple[float, Array]:
    """The R² of a perfect model, and what each output's mean squared error takes away from it."""
    moments = rows.moments(rows.data.targets)
    scored = moments.weight > 0  # an output may be missing from every row
    if isinstance(architecture.loss_parameter, tuple):
        scored = np.arange(len(scored)) == middle_quantile(architecture.loss_parameter)
    variance = scored * moments.variance * (moments.weight / rows.total_weight)
    # An output that is constant scores 0, as in scikit-learn.
    scale = np.divide(1, scored.sum() * variance, out=np.zeros_like(variance), where=variance > 0)
    return np.count_nonzero(variance) / scored.sum(), scale


def middle_quantile(quantiles: tuple[float, ...]) -> int:
    """The output that stands for a list of quantiles in the score: that nearest to the median."""
    return int(np.argmin(np.abs(np.subtract(quantiles, 0.5))))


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
