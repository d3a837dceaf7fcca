"""Passes over a whole data set that change no weight: validation, and the full gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.heads import Head
from gpunn.data.rows import Rows
from gpunn.engines.choice import engine_class, refusal
from gpunn.engines.device import Device
from gpunn.engines.numba.rules import PASS_ROWS
from gpunn.engines.task import Epoch
from gpunn.program import steps
from gpunn.program.ops import Plan, Total
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack
from gpunn.program.steps import Step
from gpunn.training.stacking import Batches, Store, Uploads


def rows_at_once(stack: Stack, device: Device, sparse: bool) -> int:
    """On a CPU as many as stay in cache, yet enough for efficient products; on a GPU, what fills it."""
    sizes = stack.layout.sizes
    per_row = stack.models * (sum(sizes[1:]) + (0 if sparse and device.kind == "cpu" else sizes[0]))
    if device.kind == "cpu":
        return max(1, min(max(512, min(4096, (1 << 17) // per_row)), (1 << 21) // per_row))
    return max(1, min(1 << 16, min(1 << 24, device.free_bytes() // 128) // per_row))


class _WholePass:
    _step: Step

    def __init__(
        self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store, engine: str = "eager"
    ) -> None:
        """`engine` is the one that trains. Of the faster ones, only `compiled` runs other steps too."""
        self._total = shares[0].total
        self._weight = np.array([rows.total_weight for rows in shares])
        batches = Batches(shares, store, PASS_ROWS) if engine == "compiled" else None
        if batches is None or refusal(engine, device, batches.task(stack)):
            engine = "eager"
            batches = Batches(shares, store, rows_at_once(stack, device, is_sparse(shares[0].data.X)))
        self._engine = engine_class(engine, device)(batches.task(stack), self._step)
        order = batches.order_of(np.arange(batches.length, dtype=np.int32)[None], True)
        self._epoch = Epoch(
            order, np.ones((batches.steps, stack.models, len(Plan))), batches.weights_of(order)
        )

    def launch(self) -> None:
        self._engine.start_epoch(self._epoch)
        self._engine.run(0, self._epoch.order.steps)

    def _totals(self) -> Array:
        return self._total(self._engine.totals())

    def close(self) -> None:
        self._engine.close()


class Validation(_WholePass):
    """The loss and the score (accuracy, or R² averaged over the outputs), summed where the model is."""

    _step = staticmethod(steps.validation_step)

    def __init__(
        self, stack: Stack, device: Device, shares: Sequence[Rows], store: Store, engine: str = "eager"
    ) -> None:
        self._classifies = stack.architecture.objective.classifies
        self._perfect, scale = np.ones(stack.models), np.ones((stack.models, stack.architecture.sizes[-1]))
        if not self._classifies:
            known = {rows: Head.of(stack.architecture).score_terms(rows) for rows in dict.fromkeys(shares)}
            self._perfect, scale = map(np.array, zip(*(known[rows] for rows in shares)))
            if stack.target_scaling is not None:
                scale /= (
                    stack.target_scaling[:, 1, : scale.shape[1]] ** Head.of(stack.architecture).score_degree
                )
        super().__init__(replace(stack, score_scale=scale), device, shares, store, engine)

    def results(self) -> tuple[Array, Array]:
        """Of the latest `launch`."""
        means = self._totals() / self._weight[:, None]
        score = means[:, Total.SCORE]
        return means[:, Total.LOSS], score if self._classifies else self._perfect - score


class FullGradient(_WholePass):
    """One model's summed loss and gradient at any parameters, a chunk of rows at a time."""

    _step = staticmethod(steps.gradient_step)

    def __init__(self, stack: Stack, device: Device, rows: Rows) -> None:
        self._stack, self._device = stack, device
        store = Store([rows], Uploads(device), 4 * stack.parameters.nbytes)
        super().__init__(stack, device, [rows], store)
        self._sum = self._engine.ops.gradient_sum
        self.weight = float(self._weight[0])

    def __call__(self, parameters: Array) -> tuple[float, Array]:
        stack, plain = self._stack, self._stack.architecture.layout
        stack.parameters[0] = self._device.reach(plain.convert(parameters.astype(stack.dtype), stack.layout))
        self._sum.fill(0)
        self.launch()
        loss = self._totals()[0, Total.LOSS]
        return float(loss), self._total(stack.layout.convert(to_host(self._sum[0]), plain))
