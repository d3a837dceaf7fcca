import os

import numpy as np
import pytest

from gpunn.data.rows import Dataset, Rows
from gpunn.engines.backend import choose_device
from gpunn.program.architecture import Architecture
from gpunn.program.optimizers import SGD
from gpunn.program.state import State
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters, Placement
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members
from gpunn.training.randomness import state_of
from tests.support import assert_close


@pytest.mark.skipif(os.name != "posix", reason="needs a file with holes")
def test_rows_past_two_to_the_31_elements_are_read(placement, tmp_path):
    """Only the last rows are trained on, so the rest of the 2 GB is never touched on the host."""
    rows, features = 2**25 + 4, 64
    device = choose_device(placement["device"])
    if device.kind == "cpu":
        X = np.asarray(np.memmap(tmp_path / "X", np.uint8, "w+", shape=(rows, features)))
    else:
        X = device.xp.empty((rows, features), np.uint8)
    last = np.arange(4 * features, dtype=np.uint8).reshape(4, features)
    X[-4:] = device.xp.asarray(last)
    state = State(Architecture((features, 1), (), "squared_error"), np.zeros(1 + features), ())
    where = Placement(precision="float64", **placement)
    run = begin_run(state, Hyperparameters(SGD(0.5), 1, 4), where, state_of(np.random.RandomState(0)))
    run.rows = np.arange(rows - 4, rows, dtype=np.int32)
    fit_members([ModelFit(state, where, Rows(Dataset(X, np.ones((rows, 1), np.uint8))))], FitHooks())
    assert_close(state.parameters, np.r_[1, last.mean(axis=0)])
