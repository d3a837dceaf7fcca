import os
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from threadpoolctl import threadpool_info, threadpool_limits

from gpunn import MLPClassifier, MLPRegressor, Network
from gpunn.engines.numba import engine, functions, recorder, rules
from gpunn.engines.numpy.eager import EagerCpu
from gpunn.engines.threads import thread_count
from tests.support import assert_close, problem, run_python

X, LABELS = problem(700, 150, 5, "cross_entropy")


def fitted(engine="compiled", X=X, **options):
    options = {"precision": "float64", "dropout": 0.1, "max_grad_norm": 0.5, "weight_decay": 0.1} | options
    model = MLPClassifier(
        (170, 90), batch_size=250, max_iter=2, random_state=0, device="cpu", engine=engine, **options
    )
    return model.fit(X, LABELS)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_any_number_of_threads_agrees_with_eager_and_repeats(threads, form, monkeypatch):
    monkeypatch.setattr(engine, "thread_count", lambda: threads)
    first, second, eager = fitted(X=form(X)), fitted(X=form(X)), fitted("eager")
    assert_close(first.coefs_, second.coefs_, 0)
    assert_close(first.coefs_, eager.coefs_)
    assert_close(first.loss_curve_, eager.loss_curve_)


def test_tiled_products_agree_with_whole_ones(monkeypatch):
    """Whichever kernels this machine's BLAS has."""
    results = []
    for tiles in (False, True):
        monkeypatch.setattr(
            engine, "Recorder", lambda *given, tiles=tiles: recorder.Recorder(*given[:-1], tiles)
        )
        results.append(fitted().coefs_)
    assert_close(*results)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 4e-7), (np.float64, 1e-15)])
def test_the_series_match_the_c_library(dtype, tolerance):
    import numba

    evaluate = numba.njit(
        lambda x: (functions.exp(x), functions.tanh(x)[0], functions._log1p(x * x / (x * x + x / x)))
    )
    for x in np.r_[np.linspace(-80, 80, 1000), 1e-9, -1e-4].astype(dtype):
        inner = np.longdouble(x * x / (x * x + 1))
        assert_close(
            np.divide(evaluate(x), [np.exp(np.longdouble(x)), np.tanh(np.longdouble(x)), np.log1p(inner)]),
            [1, 1, 1],
            tolerance,
        )
    assert [evaluate(dtype(x))[0] for x in (-1e4, 1e4)] == [0, np.inf]
    assert np.isnan(evaluate(dtype("nan"))).all()


def test_thread_limits_are_honoured_and_put_back():
    fitted()
    before = threadpool_info()
    with threadpool_limits(1):
        assert thread_count() == 1
    fitted()
    assert threadpool_info() == before
    assert (
        run_python(
            "from gpunn.engines.threads import *; print(thread_count())",
            OMP_NUM_THREADS="1",
            OPENBLAS_NUM_THREADS="",
        )
        == "1\n"
    )


def test_the_callers_floating_point_mode_is_put_back():
    fitted()
    assert np.float32(1e-38) / np.float32(100) > 0


def test_auto_goes_by_the_size_of_the_fit(monkeypatch):
    def chosen(epochs):
        net = Network([150, 5], device="cpu")
        net.fit(X, LABELS, epochs, batch_size=8, callback=lambda net: True)
        return net.engine_

    assert (chosen(2), chosen(2000)) == ("eager", "compiled")
    monkeypatch.setattr(rules, "has_numba", lambda: False)
    assert chosen(2000) == "eager"
    with pytest.raises(ValueError, match=r"needs Numba.*\[fast\]"):
        fitted()


def test_the_cached_code_gives_the_bits_of_the_process_that_compiled_it(tmp_path):
    code = """
        import numpy as np, gpunn
        X = np.random.default_rng(0).normal(size=(500, 20))
        for optimizer in (gpunn.Adam(), gpunn.SGD(0.1, momentum=0.9)):
            network = gpunn.Network([20, 50, 3], engine="compiled", device="cpu", random_state=0)
            network.fit(X, X[:, :3].argmax(axis=1), optimizer=optimizer, epochs=3)
            print(network.theta[0].tobytes().hex())
        from gpunn.engines.numba.replay import replay
        print(len(replay.stats.cache_hits), len(replay.stats.cache_misses))
    """
    first, second = (run_python(code, NUMBA_CACHE_DIR=str(tmp_path)).splitlines() for _ in range(2))
    assert (first.pop(), second.pop()) == ("0 1", "1 0")
    assert first == second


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
