from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import softmax

from gpunn.data.heads import Head
from gpunn.program.architecture import Architecture
from gpunn.program.state import State
from gpunn.training.ensemble import Ensemble
from tests.support import assert_close

INPUTS = np.random.default_rng(0).normal(size=(40, 5)).astype(np.float32)
WEIGHTS = np.array([0.4, 0.3, 0.2, 0.1])


def members(outputs, loss, scale=1.0):
    """Two shapes, in turn, so that stacking changes the members' order."""
    rng = np.random.default_rng(1)
    shapes = [Architecture(sizes, ("relu",), loss) for sizes in 2 * [(5, 4, outputs), (3, 6, outputs)]]
    return [State(shape, scale * rng.normal(size=shape.n_parameters), (0.0,)) for shape in shapes]


def logits(state):
    first, last = state.architecture.layout.theta(state.parameters)
    hidden = np.maximum(first[:, 0] + INPUTS[:, : first.shape[1] - 1] @ first[:, 1:].T, 0)
    return last[:, 0] + hidden @ last[:, 1:].T


@pytest.mark.parametrize("loss", ["squared_error", "cross_entropy"])
def test_rows_served_one_at_a_time_by_many_threads_get_the_weighted_mean(loss):
    states = members(3, loss)
    outputs = np.array([logits(state) for state in states])
    if loss == "cross_entropy":
        outputs = np.exp(outputs) / np.exp(outputs).sum(axis=2, keepdims=True)
    expected, ensemble = np.tensordot(WEIGHTS, outputs, 1), Ensemble(Head(loss, 3), states, WEIGHTS)
    with ThreadPoolExecutor(4) as pool:
        served = list(pool.map(lambda row: ensemble.map(Ensemble.outputs, row[None], "cpu"), INPUTS))
    assert_close(np.vstack(served), expected, 1e-12)
    assert_close(ensemble.map(Ensemble.outputs, INPUTS, "cpu"), expected, 1e-12)


@pytest.mark.parametrize("scale", [3.0, 7.0, 100.0])
def test_one_rows_smallest_probability_keeps_its_digits_however_large_the_logits(scale):
    states = members(3, "cross_entropy", scale)
    expected = np.tensordot(WEIGHTS, softmax([logits(state) for state in states], axis=2), 1)
    ensemble = Ensemble(Head("cross_entropy", 3), states, WEIGHTS)
    served = np.vstack([ensemble.map(Ensemble.outputs, row[None], "cpu") for row in INPUTS])
    np.testing.assert_allclose(served, expected, rtol=1e-9, atol=1e-300, equal_nan=False)


def test_one_row_that_overflows_gets_a_warning():
    with pytest.warns(RuntimeWarning) as caught:
        Ensemble(Head("squared_error", 1), members(1, "squared_error", scale=1e200)).map(
            Ensemble.outputs, INPUTS[:1], "cpu"
        )
    assert "row 0 is not finite" in str(caught[0].message)
