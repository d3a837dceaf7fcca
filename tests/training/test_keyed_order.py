"""The row order that is a formula of a key, and the batches' weights that a GPU then works out itself."""

import numpy as np
import pytest
from scipy import stats

from gpunn.engines.shuffling import permutation
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members
from tests.engines.fused_cases import Case, outcome
from tests.support import REFERENCE, assert_close, needs_counters


@pytest.mark.parametrize("count", [0, 1, 2, 3, 4, 5, 63, 64, 65, 1000, 2**17 + 1])
def test_every_row_comes_once(count):
    for key in (0, 1, 2**32 - 1):
        assert np.sort(permutation(key, count)).tolist() == list(range(count))


def test_any_row_is_as_likely_in_any_place_and_beside_any_other():
    count = 37
    orders = np.array([permutation(key, count) for key in range(4000)], int)
    places = np.bincount((orders * count + np.arange(count)).ravel())
    neighbours = np.bincount((orders[:, 1:] * count + orders[:, :-1]).ravel(), minlength=count**2)
    for counts in (places, neighbours[np.arange(count**2) % (count + 1) > 0]):
        assert 0.5 * counts.mean() < counts.min() <= counts.max() < 1.6 * counts.mean()


def test_the_batches_of_a_sorted_table_are_random_samples():
    batches = permutation(5, 256_000).reshape(-1, 256) / 256_000
    assert stats.kstest((batches.mean(axis=1) - 0.5) * np.sqrt(12 * 256), "norm").pvalue > 0.01


CASE = Case((3, 5, 2), "squared_error", rows=70, batch=16, epochs=3, training={"shuffles_by_key": True})


def stack(where, weights):
    """Its models differ in rows and in epochs."""
    X, T = CASE.data()
    own = [(X[:rows], T[:rows], None if weights is None else weights[:rows]) for rows in (70, 33)]
    fits = [CASE.fit(where, n, part[:2], part[2], epochs=3 - n) for n, part in enumerate(own)]
    fit_members(fits, FitHooks(shows_progress=False))
    return [part for fit in fits for part in outcome(fit)]


@pytest.mark.parametrize(
    "weights",
    [None, 0.1 + np.arange(70) % 4, 1.0 * (np.arange(70) < 3)],
    ids=["none", "positive", "mostly 0"],
)
def test_every_engine_takes_the_same_order(placement, weights):
    assert_close(stack(placement, weights), stack(REFERENCE, weights))


def test_each_epoch_and_each_seed_has_an_order_of_its_own(monkeypatch):
    keys = []
    monkeypatch.setattr("gpunn.engines.task.permutation", lambda key, n: keys.append(key) or np.arange(n))
    stack(REFERENCE, None)
    assert len(set(keys)) >= 3 + 2


@pytest.mark.gpu
@needs_counters
def test_an_epoch_uploads_nothing_for_each_row():
    import cudasim

    def uploaded(rows, epochs):
        case = Case((1, 1), "squared_error", rows=rows, batch=rows, epochs=epochs, training=CASE.training)
        with cudasim.count() as counted:
            fit_members(
                [case.fit({"device": "cuda", "engine": "graph"}, weights=np.full(rows, 2.0))], FitHooks()
            )
        return counted["h2d_bytes"]

    uploaded(8, 1)
    assert uploaded(8, 2) - uploaded(8, 1) == uploaded(800, 2) - uploaded(800, 1) > 0
