"""Every layer and option at once on a GPU: in stacks, streamed, in low precision and with NCCL."""

import numpy as np
import pytest

import gpunn
from gpunn import SGD, MLPRegressor, Network
from gpunn.data.arrays import to_host
from gpunn.training.stacking import Store
from tests.support import REFERENCE, assert_close, problem, run_python
from tests.training.test_ranks import MPIEXEC, needs_simulated_ranks

pytestmark = pytest.mark.gpu
softsign = gpunn.Activation(lambda u: (u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2))
log_cosh = gpunn.Loss(lambda u, t: (np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)))
LAYERS = {"activation": softsign, "loss": log_cosh, "embedding": 2, "layer_norm": True, "residual": True}
EVERYTHING = LAYERS | {"weight_averaging": 0.8, "missing_targets": "ignore"}


def data(rows):
    X, T = problem(rows, 3, 2, "huber")
    T[::3, 0] = T[1::3, 1] = np.nan
    return X, T


def fitted_stack(where, **options):
    X, T = data(45)
    shared = {"hidden_layer_sizes": (5, 5), "batch_size": 13, "max_iter": 2, "precision": "float64"}
    shared |= {"early_stopping": True, "validation_fraction": 0.25, "standardize": True, "max_grad_norm": 0.5}
    models = [
        MLPRegressor(
            **shared, **EVERYTHING, **where, **options, random_state=seed, alpha=seed, dropout=seed / 9
        )
        for seed in range(3)
    ]
    gpunn.fit_together(models, X, T)
    return [
        np.concatenate([model.predict(X).ravel(), model.loss_curve_, model.validation_scores_])
        for model in models
    ]


@pytest.mark.parametrize(("engine", "frozen_layers"), [("graph", 0), ("eager", 1)])
def test_a_stack(engine, frozen_layers):
    on_gpu = fitted_stack({"device": "cuda", "engine": engine}, frozen_layers=frozen_layers)
    assert_close(on_gpu, fitted_stack(REFERENCE, frozen_layers=frozen_layers))


def test_a_streamed_stack(monkeypatch):
    from gpunn.engines.cuda.feed import StreamedFeed

    def with_a_small_window(store, *arguments):
        sent(store, *arguments)
        store.window_bytes = 4096
        store.data.X, store.data.targets = map(to_host, (store.data.X, store.data.targets))

    expected, sent, send, halves = fitted_stack(REFERENCE), Store.__init__, StreamedFeed._send, []
    monkeypatch.setattr(Store, "__init__", with_a_small_window)
    monkeypatch.setattr(StreamedFeed, "_send", lambda *a: (halves.append(a[1]), send(*a)))
    assert_close(fitted_stack({"device": "cuda", "engine": "graph"}), expected)
    assert set(halves) == {0, 1}


def trained(sizes, rows, **options):
    """The losses, and how far each parameter moved."""
    net, (X, T) = Network(sizes, random_state=0, **EVERYTHING, **options), data(rows)
    before = net._state.parameters.copy()
    losses = net.fit(X, T, 3, rows, SGD(0.1)).loss
    return np.array(losses), net._state.parameters - before


def test_sums_that_each_thread_of_a_team_adds_several_numbers_to():
    options = {"sizes": [3, 35, 2], "rows": 523, "precision": "float64"}
    assert_close(
        list(trained(**options, device="cuda", engine="graph")), list(trained(**options, **REFERENCE))
    )


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("bfloat16", 2e-2)])
def test_low_precision(precision, tolerance):
    exact_losses, exact_steps = trained([3, 9, 9, 2], 43, precision="float64", **REFERENCE)
    losses, steps = trained([3, 9, 9, 2], 43, precision=precision, device="cuda", engine="graph")
    assert_close(losses, exact_losses, tolerance)
    assert np.linalg.norm(steps - exact_steps) < tolerance * np.linalg.norm(exact_steps)


ON_TWO_RANKS = """
    import cupy
    from cupy.cuda import nccl
    from mpi4py import MPI
    from gpunn.engines.cuda.capture import Graphs
    from tests.backend.test_gpu_layers import *

    def broken(*arguments):
        raise RuntimeError("the capture was broken")

    def outside_captures(communicator, *arguments):
        calls.append(cupy.cuda.get_current_stream().is_capturing())
        all_reduce(communicator, *arguments)

    calls, all_reduce, comm = [], nccl.NcclCommunicator.allReduce, MPI.COMM_WORLD
    nccl.NcclCommunicator = type("Watched", (nccl.NcclCommunicator,), {"allReduce": outside_captures})
    if comm.rank:
        Graphs._capture = broken
    (X, T), own = data(32), np.arange(32) // 8 % 2 == comm.rank
    options = {"random_state": 0, "precision": "float64", "dropout": 0.2, **EVERYTHING}
    shared = Network([3, 5, 5, 2], device="cuda", engine="graph", **options)
    alone = Network([3, 5, 5, 2], **REFERENCE, **options)
    losses = shared.fit(X[own], T[own], 2, 8, shuffle=False, comm=comm).loss
    assert_close(losses, alone.fit(X, T, 2, 16, shuffle=False).loss)
    assert_close(shared._state.parameters, alone._state.parameters)
    assert len(calls) >= 4 and not any(calls)
"""


@needs_simulated_ranks
def test_two_ranks_agree_with_one_even_if_only_one_of_them_can_capture():
    run_python(ON_TWO_RANKS, [MPIEXEC, "-n", "2"])
