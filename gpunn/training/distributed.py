"""Several processes that train one model, each on its own shard of the rows.

They meet in three places: the data's summaries, which `Rows.total` adds up; this wrapper round the loop,
which has them start alike and agree on what to do next; and the step's all-reduce of the gradient.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from gpunn.data.summary import Summary
from gpunn.engines.backend import choose_device
from gpunn.engines.device import Device
from gpunn.program.stack import Stack
from gpunn.training.all_reduce import all_reduce, forgetting_nccl_on_failure, machine
from gpunn.training.fit import ModelFit
from gpunn.training.loop import FitHooks, Loop, Saver
from gpunn.training.ranks import Ranks
from gpunn.training.stacking import Uploads
from gpunn.training.trainer import Trainer


class DistributedLoop(Loop):
    """Only rank 0 prints and writes the checkpoint."""

    def __init__(self, fits: Sequence[ModelFit], hooks: FitHooks, ranks: Ranks) -> None:
        super().__init__(fits, replace(hooks, shows_progress=hooks.shows_progress and not ranks.rank))
        self._ranks = ranks

    def run(self) -> None:
        self._check_alike()
        for fit in self.fits:  # every rank starts from rank 0's model, whatever its own seed drew
            state, run = fit.state, fit.run
            own = replace(state, run=None), run.dropout_seed
            first, run.dropout_seed = self._ranks.gather(None if self._ranks.rank else own)[0]
            state.parameters, state.moments, state.averaging = (
                first.parameters,
                first.moments,
                first.averaging,
            )
            state.steps, state.progress = first.steps, first.progress
        with forgetting_nccl_on_failure(self._ranks):
            super().run()

    def _check_alike(self) -> None:
        fits = self.fits
        agreed = {
            "Whether there is a checkpoint": self.hooks.checkpoint is not None,
            "The network": {(f.state.architecture, f.state.dropout, f.state.weight_averaging) for f in fits},
            "The precision": {fit.placement.precision for fit in fits},
            "The settings": {replace(fit.hyperparameters, verbose=False) for fit in fits},
        }
        self._ranks.sum(Summary(0, agreed))

    def _call_back(self, fits: Sequence[ModelFit]) -> bool:
        if changed := super()._call_back(fits):
            self._check_alike()
        return changed

    def _report(self, fits: Sequence[ModelFit]) -> None:
        if self._ranks.rank:
            for fit in fits:
                fit.lines.clear()
        super()._report(fits)

    def _any(self, flag: bool) -> bool:
        return any(self._ranks.gather(flag))

    def _device(self, fit: ModelFit, is_small: bool) -> Device:
        machines, rank = self._ranks.gather(machine()), self._ranks.rank
        local_rank = machines[:rank].count(machines[rank])
        return choose_device(fit.placement.device, fit.rows.data.X, local_rank, not self._any(not is_small))

    def _stack_size(self, fits: Sequence[ModelFit], device: Device) -> int:
        return int(min(self._ranks.gather(super()._stack_size(fits, device))))

    def _trainer(self, fits: Sequence[ModelFit], uploads: Uploads, reserved: int) -> Trainer:
        return DistributedTrainer(fits, uploads, reserved, self._ranks)

    def _save(self, checkpoint: Saver, is_last: bool) -> None:
        for fit in self.fits:
            fit.run.other_ranks = []
            runs = self._ranks.gather(fit.run)
            fit.run.other_ranks = [] if self._ranks.rank else runs[1:]
        if self._ranks.rank:
            checkpoint.postpone(checkpoint.interval)
        else:
            checkpoint.save(is_last)


class DistributedTrainer(Trainer):
    # Planning and booking both sum over the ranks, which each must do at the same point.
    _overlaps_epochs = False

    def __init__(self, fits: Sequence[ModelFit], uploads: Uploads, reserved: int, ranks: Ranks) -> None:
        self._ranks, self._all_reduce = ranks, all_reduce(ranks, uploads.device)
        super().__init__(fits, uploads, reserved)
        self._longest = max(ranks.gather(self._longest))  # so that all take the same number of steps

    def _stack_of(self, fits: Sequence[ModelFit]) -> Stack:
        stack = super()._stack_of(fits)
        stack.first_row, stack.all_reduce = self._ranks.rank * self._batches.batch, self._all_reduce
        return stack

    def _time_left(self) -> float:
        return math.inf  # the ranks can agree to stop only between epochs

    def _seconds_since(self, started: float) -> float:
        return float(max(self._ranks.gather(time.perf_counter() - started)))
