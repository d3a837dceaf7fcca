"""`device="auto"` keeps small work on the CPU, and does not start CUDA for it."""

import numpy as np
import pytest
from scipy import sparse

import gpunn
from gpunn.engines import backend
from tests.support import needs_simulator, run_python


@pytest.mark.gpu
@needs_simulator
def test_small_work_on_host_data_never_starts_cuda():
    code = """
        import warnings, cudasim, cupy, gpunn
        from sklearn.datasets import load_digits
        warnings.simplefilter("ignore")
        X, y = load_digits(return_X_y=True)
        model = gpunn.MLPClassifier(random_state=0).fit(X, y, callback=lambda model: True)
        for start in range(0, 1700, 50):
            model.partial_fit(X[start : start + 50], y[start : start + 50])
        model.predict(X), model.input_gradients(X[:9])
        gpunn.MLPClassifier(solver="lbfgs", max_iter=2).fit(X, y)
        gpunn.TabularClassifier(effort="fast").fit(X[:300, 20:28], y[:300]).predict(X[:, 20:28])
        print(gpunn.get_backend().name, gpunn.engines.backend._cuda_process, len(cudasim.contexts))
        small = gpunn.Network([64, 10], engine="graph")
        small.fit(cupy.asarray(X[:9]), y[:9], 1)
        with cudasim.count() as counted:
            small.predict(cupy.asarray(X[:1]))
        print(small.engine_, counted["gemms"])
    """
    assert run_python(code).splitlines() == ["cupy None 0", "graph 1"]


class AskedForGpu(Exception):
    pass


@pytest.fixture
def with_gpu(monkeypatch):
    """Ends the call at the moment that it asks for a GPU."""

    def ask(*arguments):
        raise AskedForGpu

    monkeypatch.setattr(backend, "_backend", backend.Backend("cupy", "a test"))
    monkeypatch.setattr(backend, "working_gpu", ask)


X = np.zeros((100_000, 50), np.float32)
X[::2] = 1
Y, STOP = X[:, 0], {"callback": lambda model: True}


def test_large_work_and_a_named_gpu_go_there(with_gpu):
    wide = gpunn.Network([50, 4000, 4000, 1], loss="squared_error")
    for work in (
        lambda: gpunn.MLPRegressor(hidden_layer_sizes=(128, 128)).fit(X, Y),
        lambda: gpunn.MLPEnsembleRegressor(None, 100).fit(X[:2000], Y[:2000]),
        lambda: gpunn.MLPRegressor(hidden_layer_sizes=(999, 999)).partial_fit(X, Y),
        lambda: gpunn.TabularRegressor().fit(np.random.default_rng(0).normal(size=(10_000, 9)), Y[:10_000]),
        lambda: wide.predict(X),
        lambda: gpunn.MLPRegressor(device="cuda").fit(X[:2], Y[:2]),
    ):
        with pytest.raises(AskedForGpu):
            work()


def test_tiny_steps_little_time_and_very_sparse_rows_stay_on_the_cpu(with_gpu):
    text = sparse.eye_array(2000, 5000, format="csr")
    for model, rows in (
        (gpunn.MLPRegressor(hidden_layer_sizes=4, max_iter=10**6), X),
        (gpunn.MLPRegressor(hidden_layer_sizes=(128, 128), max_time=1), X),
        (gpunn.MLPRegressor(max_iter=100), text),
    ):
        assert model.set_params(engine="eager").fit(rows, Y[: rows.shape[0]], **STOP).n_iter_ == 1
