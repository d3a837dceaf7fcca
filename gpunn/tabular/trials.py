"""Quick fits on some of a table's rows, to see how a model fares on rows of another kind."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import cached_property

import numpy as np

from gpunn.columns.subsets import inputs_for
from gpunn.errors import ignoring_warnings
from gpunn.program.parameters import Array
from gpunn.tabular.learning import Learner, Options, TrainingTable
from gpunn.tabular.recipe import LONG_TABLE


class TrialFit:
    def __init__(
        self, table: TrainingTable, tested: TrainingTable, options: Options, seed: int, share_of_time: float
    ) -> None:
        """Trains on `table`, within that share of the time that is left."""
        now = time.perf_counter()
        seconds = share_of_time * max(options.deadline - now, 0)
        quick = replace(
            options,
            effort="fast",
            members=min(options.members, 2 if len(table) < LONG_TABLE else 1),
            monitor=None,
            deadline=now + seconds,
            device="cpu",
            generator=np.random.RandomState(seed),
        )
        with ignoring_warnings():  # the fit on all the rows gives them
            self.learner = Learner(table, None, quick)
            self.model = self.learner.run(callback=None, keep=lambda: False, shows=False)
        self.tested = tested

    @cached_property
    def inputs(self) -> Array:
        """Of the tested rows."""
        return inputs_for(self.model.encoder, self.tested.columns, np.arange(len(self.tested)))


def can_train_on(table: TrainingTable) -> bool:
    return bool(table.columns.used) and not np.isnan(table.data.targets).all(axis=0).any()
