import os
import tracemalloc

import numpy as np
import pytest
from scipy import sparse

from gpunn import MLPClassifier, MLPRegressor, Network
from gpunn.engines.numba import rules
from gpunn.engines.numpy.eager import EagerCpu
from tests.support import assert_close, problem

X, LABELS = problem(700, 150, 5, "cross_entropy")


def fitted(engine="compiled", X=X, hidden=(170, 90), **options):
    options = {"batch_size": 250, "dropout": 0.1, "max_grad_norm": 0.5, "weight_decay": 0.1} | options
    placement = {"device": "cpu", "engine": engine, "precision": "float64"}
    model = MLPClassifier(hidden, max_iter=2, random_state=0, **placement, **options)
    return model.fit(X, LABELS[: X.shape[0]])


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_any_number_of_threads_agrees_with_eager_and_repeats(threads, form, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: threads)
    first, second, eager = fitted(X=form(X)), fitted(X=form(X)), fitted("eager")
    assert_close(first.coefs_, second.coefs_, 0)
    assert_close(first.coefs_, eager.coefs_)
    assert_close(first.loss_curve_, eager.loss_curve_)


@pytest.mark.parametrize(
    ("threads", "batch", "options"),
    [
        (1, 3, {}),
        (2, 100, {"frozen_layers": 1, "weight_averaging": 0.9}),
        (3, 333, {"max_grad_norm": 0.5}),
        (2, 70, {"embedding": 2, "layer_norm": True, "residual": True, "activation": "silu"}),
    ],
)
def test_large_layers_agree_with_eager(threads, batch, options, monkeypatch):
    """Their operands are packed, and threads own lines of their gradients. No extent is a whole tile."""
    monkeypatch.setattr(rules, "thread_count", lambda: threads)
    rows, options = slice(2 * batch + 1), {"batch_size": batch, "max_grad_norm": None} | options
    compiled, eager = (fitted(name, X[rows], (301, 301), **options) for name in ("compiled", "eager"))
    assert_close(compiled.coefs_, eager.coefs_)
    assert_close(compiled.loss_curve_, eager.loss_curve_)


@pytest.mark.parametrize("threads", [1, 3])
def test_validation_agrees_with_eager(threads, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: threads)
    options = {"early_stopping": True, "validation_fraction": 0.45, "learning_rate_init": 0.01}
    eager = fitted("eager", **options)
    monkeypatch.delattr(EagerCpu, "run")
    assert_close(fitted(**options).validation_scores_, eager.validation_scores_)


def test_the_callers_floating_point_mode_is_put_back():
    fitted()
    assert np.float32(1e-38) / np.float32(100) > 0


def test_auto_goes_by_the_size_of_the_fit(monkeypatch):
    def chosen(epochs):
        net = Network([150, 5], device="cpu")
        net.fit(X, LABELS, epochs, batch_size=8, callback=lambda net: True)
        return net.engine_

    assert (chosen(2), chosen(2000)) == ("eager", "compiled")


@pytest.mark.parametrize("name", ["eager", "compiled"])
def test_dead_units_leave_no_denormal_numbers(name):
    data, y = problem(400, 4, 1, "huber")
    model = MLPRegressor(
        hidden_layer_sizes=8, batch_size=1, max_iter=1, alpha=0, device="cpu", engine=name, random_state=0
    )
    model.partial_fit(data, y[:, 0])
    model.intercepts_[0][:4] = -100
    for _ in range(5):
        moments = model.partial_fit(data, y[:, 0]).network_._state.moments
        assert not ((moments != 0) & (np.abs(moments) < np.finfo(np.float32).tiny)).any()
    assert (moments[0] == 0).sum() >= 20


def test_an_eager_step_allocates_no_buffer(monkeypatch):
    peaks, run = [], EagerCpu.run

    def measured(self, first_step, n_steps):
        tracemalloc.start()
        run(self, first_step, n_steps)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(EagerCpu, "run", measured)
    Network([150, 1024, 5], "gelu", dropout=0.1, device="cpu", engine="eager").fit(
        X[:512], LABELS[:512], 2, 256
    )
    assert 0 < max(peaks) < 1024 * 256 * 4 / 4  # NumPy's own casting buffers, far below one layer


@pytest.mark.skipif(os.name != "posix", reason="needs a file with holes")
@pytest.mark.parametrize("name", ["eager", "compiled"])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_memory_map_is_never_copied_whole(name, order, tmp_path):
    mapped = np.memmap(tmp_path / "X", np.float16, "w+", shape=(20_000, 1000), order=order)
    mapped[::50] = 1
    model = MLPRegressor(hidden_layer_sizes=2, max_iter=1, standardize=True, device="cpu", engine=name)
    model.fit(mapped[:9], np.ones(9))
    tracemalloc.start()
    model.fit(mapped, mapped[:, 0]).predict(mapped)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < mapped.nbytes / 2
