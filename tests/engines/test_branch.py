"""The second thread of the CPU's `eager`."""

import itertools
import threading

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import gpunn
from gpunn.engines.numpy import branch, eager, feed
from gpunn.engines.numpy.branch import Branch
from tests.support import assert_close, problem

X, LABELS = problem(203, 6, 3, "cross_entropy")
BASE = {"hidden_layer_sizes": (9, 9), "batch_size": 16, "max_iter": 3, "random_state": 0}
BASE |= {"device": "cpu", "engine": "eager"}
CASES = {
    "plain": {},
    "modern": {"embedding": 2, "layer_norm": True, "residual": True, "activation": "silu", "dropout": 0.2},
    "clipped": {"max_grad_norm": 0.1, "early_stopping": True, "standardize": True},
    "weighted": {},
    "sparse": {},
    "stack": {},
}


@pytest.fixture
def branching(monkeypatch):
    """Small fits then branch too. Its forks wait for the second thread, which so makes every such call."""
    forked, fork = [], Branch.fork

    def fork_and_wait(self, *calls):
        done = threading.Event()
        fork(self, *calls, lambda: forked.append(threading.current_thread()), done.set)
        assert done.wait(60)

    def start(waits=True):
        monkeypatch.setattr(branch, "_WORTH_A_WAKE_UP", 1)
        monkeypatch.setattr(branch, "_SMALLEST_BATCH", 1)
        monkeypatch.setattr(eager, "_STEPS_WORTH_A_THREAD", 4)
        monkeypatch.setattr(eager, "cores_left_by_blas", lambda size: 2)
        monkeypatch.setattr(Branch, "fork", fork_and_wait if waits else fork)
        return forked

    return start


def fitted(case):
    model = gpunn.MLPClassifier(**BASE | CASES[case])
    models = [model, clone(model).set_params(random_state=1, max_iter=2)] if case == "stack" else [model]
    data = sparse.csr_array(X) if case == "sparse" else X
    gpunn.fit_together(models, data, LABELS, np.arange(len(X)) % 3 if case == "weighted" else None)
    return [np.asarray(part) for one in models for part in (*one.coefs_, one.loss_curve_)]


def test_the_branch_may_begin_within_an_epoch(branching, monkeypatch):
    monkeypatch.setattr(eager, "_FLOPS_PER_CALL", 1.6e7)
    expected, forked, cores = fitted("plain"), branching(), itertools.cycle([1, 2])
    monkeypatch.setattr(eager, "cores_left_by_blas", lambda size: next(cores))
    assert_close(fitted("plain"), expected, 0)
    assert forked


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("block", [1, 600])  # elements: one step's rows, or a few steps'
@pytest.mark.parametrize("second_thread", ["early", "late", "free"])
def test_the_bits_are_those_of_one_thread(case, block, second_thread, branching, monkeypatch):
    monkeypatch.setattr(feed, "_BLOCK_ELEMENTS", block)
    monkeypatch.setattr(eager, "_FLOPS_PER_CALL", 3.2e7)  # an epoch ends in a call too short to branch
    expected = fitted(case)
    forked = branching(waits=second_thread == "early")
    if second_thread == "late":
        monkeypatch.setattr(Branch, "_serve", lambda self: None)
    assert_close(fitted(case), expected, 0)
    if second_thread == "early":
        assert forked and threading.current_thread() not in forked


def test_ctrl_c_ends_the_second_thread(branching, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    branching(waits=False)
    monkeypatch.setattr(Branch, "join", interrupt)
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        fitted("plain")
    assert set(threading.enumerate()) <= before


def test_an_error_on_the_second_thread_is_raised():
    begun, helper = threading.Event(), Branch()

    def fail():
        begun.set()
        raise MemoryError("no room")

    with pytest.raises(MemoryError, match="no room"), helper.running():
        helper.fork(fail)
        assert begun.wait(60)
        helper.join()


@pytest.mark.parametrize(
    ("width", "batch", "cores", "branches"),
    [(128, 256, 2, True), (128, 256, 1, False), (32, 256, 2, False), (256, 128, 2, False)],
)
def test_only_large_products_and_batches_branch_onto_a_spare_core(width, batch, cores, branches, monkeypatch):
    started, running = [], Branch.running
    monkeypatch.setattr(Branch, "running", lambda self: started.append(self) or running(self))
    monkeypatch.setattr(eager, "cores_left_by_blas", lambda size: cores)
    network = gpunn.Network([6, width, width, 3], device="cpu", engine="eager")
    network.fit(np.tile(X, (11, 1)), np.tile(LABELS, 11), 1, batch)
    assert bool(started) == branches
