"""Taking up the run that a checkpoint holds. Engines trust their indices, so all are checked here."""

from __future__ import annotations

import copy
import math

import numpy as np

from gpunn.data.rows import Rows, fingerprint
from gpunn.program.parameters import Array
from gpunn.program.state import State, TrainingRun
from gpunn.training.fit import ModelFit
from gpunn.training.hyperparameters import Hyperparameters, Placement
from gpunn.training.randomness import restored
from gpunn.training.ranks import Ranks


def resumed_fit(
    state: State, placement: Placement, rows: Rows, validation: Rows | None, ranks: Ranks
) -> ModelFit:
    """The fit that a checkpoint's state was taken from, if this is the data that it had."""
    if state.run is None or not state.run.fingerprint:
        raise ValueError("This model holds no run to resume. Load the file that fit(checkpoint=...) wrote.")
    runs = [state.run, *state.run.other_ranks]
    if len(runs) != ranks.size:
        raise ValueError(
            f"The checkpoint was made by {len(runs)} processes, not {ranks.size}. Resume with as many."
        )
    state = state.copy()
    state.run = copy.copy(runs[ranks.rank])
    if state.run.fingerprint != fingerprint(rows, validation, repeats=state.architecture.repeats_of_targets):
        raise ValueError(
            "The data differs from what the checkpoint was trained on. Pass the same X, y, weights and "
            "validation data, in the same order; to train on other data, use fit."
        )
    if fault := _fault(state, state.run, len(rows)):
        raise ValueError(f"The checkpoint has been altered: {fault}. Use another copy of it, or fit anew.")
    return ModelFit(state, placement, rows, validation, is_continued=True)


def _fault(state: State, run: TrainingRun, rows: int) -> str | None:
    optimizer = Hyperparameters.decode(run.recipe).optimizer
    restored(run.generator)
    if not _is_split(run.rows, run.validation_rows, rows):
        return f"its split is not one of {rows} rows"
    count = rows if run.rows is None else len(run.rows)
    if run.shuffle is not None and not (_are_places(run.shuffle, count) and len(run.shuffle) == count):
        return f"its row order is not one of {count} rows"
    counters = (
        run.stride,
        run.shift,
        run.dropout_seed,
        state.steps,
        state.progress.epochs,
        state.progress.rows_seen,
        state.progress.stale_epochs,
    )
    if not all(isinstance(number, int) and 0 <= number < 2**63 for number in counters):
        return "a counter is not a whole number of 0 or more"
    # A finished run may have dropped its split, and takes no further step.
    walks = 0 < run.stride <= count and run.shift < count and math.gcd(run.stride, count) == 1
    if not walks and not (run.ended and run.shuffle is None):
        return f"a stride of {run.stride} from {run.shift} does not visit each of {count} rows"
    if (
        state.optimizer != optimizer._name
        or len(() if state.moments is None else state.moments) != optimizer._moments
    ):
        return f"its moments are not those of {optimizer._name}"
    if run.best_parameters is not None and np.shape(run.best_parameters) != state.parameters.shape:
        return "its best epoch's weights have another shape than the network's"
    return None


def _is_split(kept: Array, held_out: Array, count: int) -> bool:
    if kept is None or held_out is None:
        return kept is held_out
    are_places = _are_places(kept, count) and _are_places(held_out, count)
    return are_places and not np.isin(held_out, kept).any()


def _are_places(index: Array, count: int) -> bool:
    """Whether it is None, or holds distinct whole numbers from 0 up to `count`."""
    if index is None:
        return True
    if not isinstance(index, np.ndarray) or index.dtype.kind != "i" or index.ndim != 1 or not len(index):
        return False
    return bool(index.min() >= 0 and index.max() < count and np.bincount(index).max() == 1)
