"""What only a real GPU can run: CuPy's CUB reductions, and the tensors of PyTorch and JAX."""

import numpy as np
import pytest

from gpunn import MLPClassifier, MLPRegressor
from tests.support import REFERENCE, assert_close, needs_card, problem

pytestmark = [pytest.mark.gpu, needs_card]
X, LABELS = problem(5000, 6, 3, "cross_entropy")
OPTIONS = {"hidden_layer_sizes": 8, "max_iter": 2, "random_state": 0, "precision": "float64"}


@pytest.fixture
def cupy():
    """With CUB doing every reduction that it can, whatever CUPY_ACCELERATORS says."""
    cupy = pytest.importorskip("cupy")
    core = cupy._core
    before = core.get_routine_accelerators(), core.get_reduction_accelerators()
    core.set_routine_accelerators(["cub"])
    core.set_reduction_accelerators(["cub"])
    yield cupy
    core.set_routine_accelerators(before[0])
    core.set_reduction_accelerators(before[1])


@pytest.mark.parametrize("order", "CF")
def test_cub_summarises_device_data_as_numpy_does(cupy, order):
    x, y, weights = 1e3 + X * np.arange(1, 7), 50 + X[:, :2], np.arange(len(X)) % 3
    expected = MLPRegressor(standardize=True, **OPTIONS, **REFERENCE).fit(x, y, weights)
    x_there, y_there = (cupy.asarray(array, order=order) for array in (x, y))
    model = MLPRegressor(standardize=True, **OPTIONS).fit(x_there, y_there, cupy.asarray(weights))
    assert_close(model.predict(x_there), expected.predict(x), 1e-9)


def test_cub_picks_the_classes_that_numpy_does(cupy):
    model = MLPClassifier(**OPTIONS).fit(cupy.asarray(X), cupy.asarray(LABELS))
    expected = MLPClassifier(**OPTIONS, **REFERENCE).fit(X, LABELS)
    assert_close(model.predict(cupy.asarray(X)), expected.predict(X), 0)
    assert_close(model.predict_log_proba(cupy.asarray(X)), expected.predict_log_proba(X))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "inf")])
def test_cub_does_not_lose_one_bad_value(cupy, dtype, value, name):
    bad = cupy.asarray(X, dtype)
    bad[4321, 2] = value
    model = MLPClassifier(**OPTIONS, **REFERENCE).fit(X, LABELS).set_params(device="auto", engine="auto")
    for use in (lambda: model.predict(bad), lambda: model.fit(bad, LABELS)):
        with pytest.raises(ValueError, match=f"{name}.* at row 4321, column 2"):
            use()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no GPU back end")
    return torch


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_pytorch_tensors_train_and_predict_where_they_are(torch, cupy, dtype):
    x = torch.as_tensor(X.T, device="cuda").to(getattr(torch, dtype)).requires_grad_().T
    same = x.detach().double().cpu().numpy()
    model = MLPClassifier(**OPTIONS).fit(x, torch.as_tensor(LABELS, device="cuda"))
    result = model.predict_proba(x)
    assert model.engine_ in ("fused", "graph") and isinstance(result, cupy.ndarray)
    expected = MLPClassifier(**OPTIONS, **REFERENCE).fit(same, LABELS).predict_proba(same)
    assert_close(torch.from_dlpack(result).cpu().numpy(), expected)


def test_a_tensor_that_pytorch_is_still_writing_is_waited_for(torch):
    model = MLPClassifier(**OPTIONS, **REFERENCE).fit(X, LABELS).set_params(device="cuda")
    source, x = torch.as_tensor(X, device="cuda"), torch.zeros(X.shape, dtype=torch.float64, device="cuda")
    expected = model.predict_proba(source).get()  # compiles, which would hide a missing wait
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        x.copy_(source)
        assert_close(model.predict_proba(x), expected)


def test_jax_arrays_train_and_predict_where_they_are(cupy, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU back end")
    same = X.astype(np.float32)
    x = jax.numpy.asarray(same)
    result = MLPClassifier(**OPTIONS).fit(x, jax.numpy.asarray(LABELS)).predict_proba(x)
    assert isinstance(result, cupy.ndarray)
    assert_close(result, MLPClassifier(**OPTIONS, **REFERENCE).fit(same, LABELS).predict_proba(same))
    assert_close(np.asarray(x), same, 0)  # JAX's arrays must never be written to
