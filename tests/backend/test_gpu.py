import gc
import pickle

import numpy as np
import pytest
from scipy import sparse

import gpunn
from gpunn import SGD, MLPClassifier, MLPRegressor, Network
from tests.support import DATA, SIMULATED, assert_close, needs_data, problem, run_python

pytestmark = pytest.mark.gpu
X, LABELS = problem(40, 5, 3, "cross_entropy")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


class Tensor:
    """Another library's device array, known only through DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def classifier(**options):
    return MLPClassifier(
        6, batch_size=16, max_iter=2, random_state=0, precision="float64", **{"engine": "graph"} | options
    )


@pytest.mark.parametrize("engine", ["eager", "graph", "fused"])
def test_the_callers_stream_is_honoured(cupy, engine):
    expected = classifier(device="cpu", engine="eager").fit(X, LABELS).predict_proba(X)
    with cupy.cuda.Stream(non_blocking=True):
        on_device = cupy.asarray(X) + 0
        result = classifier(engine=engine).fit(on_device, cupy.asarray(LABELS)).predict_proba(on_device)
        assert isinstance(result, cupy.ndarray)
        assert_close(result, expected)


def test_device_data_in_any_form(cupy):
    import cupyx.scipy.sparse

    weights, on_device = np.arange(40.0) % 3, cupy.asarray(X)
    reference = classifier(device="cpu", engine="eager", standardize=True).fit(X, LABELS, weights)
    forms = [cupy.asfortranarray(on_device), cupy.repeat(on_device, 2, 1)[:, ::2], Tensor(on_device)]
    for form in [*forms, cupyx.scipy.sparse.csr_matrix(sparse.csr_matrix(X))]:
        model = classifier(standardize=True).fit(form, LABELS, cupy.asarray(weights))
        assert isinstance(model.predict(form), cupy.ndarray)
        assert_close(model.predict_proba(form), reference.predict_proba(X))
    assert_close(model.input_gradients(on_device), reference.input_gradients(X))
    assert_close(model.predict_log_proba(on_device), reference.predict_log_proba(X))
    assert model.score(on_device, Tensor(cupy.asarray(LABELS))) == reference.score(X, LABELS)
    assert isinstance(reference.predict(on_device), cupy.ndarray)
    assert_close(
        classifier(device="cpu", engine="eager", standardize=True).fit(on_device, LABELS, weights).coefs_,
        reference.coefs_,
    )


def test_sides_may_be_mixed_and_text_labels_come_back_on_the_host(cupy):
    names = np.array(["a", "b", "c"])[LABELS]
    assert classifier().fit(cupy.asarray(X), names).predict(cupy.asarray(X)).dtype == names.dtype
    model = MLPRegressor(hidden_layer_sizes=3, max_iter=1, engine="graph", standardize=True)
    assert type(model.fit(X, cupy.asarray(X[:, 0])).predict(X)) is np.ndarray


def test_bad_device_data_and_a_missing_device_are_named(cupy):
    bad = cupy.asarray(X)
    bad[3, 2] = np.nan
    with pytest.raises(ValueError, match="NaN at row 3, column 2"):
        classifier().fit(bad, LABELS)
    with pytest.raises(ValueError, match="device='cuda:99' does not exist"):
        classifier(device="cuda:99").fit(X, LABELS)


def test_auto_warns_and_trains_with_cupys_product_where_ours_cannot_be_bound(cupy, monkeypatch):
    from gpunn.engines.cuda import cublas

    def fail(*arguments):
        raise OSError("no such library")

    monkeypatch.setattr(cublas.BlasProducts, "__init__", fail)
    data = sparse.csr_array(X)  # which `fused` does not take
    with pytest.warns(RuntimeWarning, match="engine='graph' could not start.*'eager'"):
        model = classifier(engine="auto", device="cuda").fit(data, LABELS)
    assert model.engine_ == "eager"
    assert_close(model.coefs_, classifier(engine="eager", device="cpu").fit(X, LABELS).coefs_)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 2e-3), ("bfloat16", 2e-2)])
@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_low_precision_gives_nearly_the_same_loss_and_gradient(cupy, precision, tolerance, engine):
    """The products are large enough that cuBLAS gives them to the tensor cores."""
    if int(cupy.cuda.Device().compute_capability) < 80:
        pytest.skip("this GPU has neither format, so it trains in float32")
    inputs, labels = problem(128, 64, 40, "cross_entropy")

    def run(precision):
        net = Network([64, 65, 40], "tanh", random_state=0, device="cuda", engine=engine, precision=precision)
        before = np.concatenate([matrix.ravel() for matrix in net.theta])
        losses = net.fit(inputs, labels, 2, 128, SGD(1.0)).loss
        assert net.theta[0].dtype == np.float32
        return np.array(losses), np.concatenate([matrix.ravel() for matrix in net.theta]) - before

    (losses, steps), (exact_losses, exact_steps) = run(precision), run("float32")
    assert_close(losses, exact_losses, tolerance)
    error = np.linalg.norm(steps - exact_steps) / np.linalg.norm(exact_steps)
    assert tolerance / 50 < error < tolerance  # float32's rounding alone would stay far below


@needs_data
def test_low_precision_is_as_accurate_on_digits():
    table = np.loadtxt(DATA / "mnist_5k.csv.gz", delimiter=",")
    images, labels, held_out = table[:, :-1] / 255, table[:, -1].astype(int), np.arange(5000) % 5 == 0
    scores = []
    for precision in ("float32", "tf32", "bfloat16"):
        net = Network([784, 32, 10], random_state=0, device="cuda", precision=precision, engine="graph")
        net.fit(images[~held_out], labels[~held_out], 3, 200, gpunn.Adam(0.005))
        scores.append(np.mean(net.predict(images[held_out]).argmax(1) == labels[held_out]))
    assert scores[0] > 0.88
    assert_close(scores, [scores[0]] * 3, 0.005)


def test_fits_leak_no_device_memory(cupy):
    def used_after(fits):
        for _ in range(fits):
            classifier(device="cuda").fit(X, LABELS).predict(X)
        return cupy.get_default_memory_pool().used_bytes()

    gc.collect()
    gc.disable()  # memory must come back at once, not at the next collection
    try:
        assert used_after(1) == used_after(5)
    finally:
        gc.enable()


def test_running_out_of_memory_says_what_to_lower(cupy):
    pool, model = cupy.get_default_memory_pool(), classifier(device="cuda").fit(X, LABELS)
    before, large = model.predict_proba(X), cupy.zeros((500, 1000), bool)
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + (1 << 20))
    try:
        with pytest.raises(gpunn.DeviceMemoryError, match="Lower batch_size") as caught:
            model.set_params(hidden_layer_sizes=(1000, 1000)).fit(X, LABELS)
        with pytest.raises(gpunn.DeviceMemoryError):
            classifier(standardize=True).fit(large, np.arange(500) % 2)
    finally:
        pool.set_limit(0)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    assert_close(model.predict_proba(X), before, 0)


STREAMED = """
    import numpy as np, cupy, gpunn
    from scipy import sparse
    from gpunn.engines.cuda.feed import StreamedFeed
    if {limit}:
        cupy.get_default_memory_pool().set_limit({limit})
    sends, send = [], StreamedFeed._send
    StreamedFeed._send = lambda *arguments: (sends.append(1), send(*arguments))
    X = np.lib.format.open_memmap("X.npy", "w+", np.float64, (4100, 256))
    X[:] = np.random.default_rng(0).normal(size=X.shape)
    model = gpunn.MLPClassifier(3, batch_size=24, max_iter=2, random_state=0, early_stopping=True)
    model.set_params(device="cuda", engine="graph", precision="float64", dropout=0.1)
    model.fit(X, X[:, :3].argmax(1), np.arange(4100) % 4)
    result = np.concatenate([model.coefs_[0].ravel(), model.loss_curve_, model.validation_scores_])
    print(*result, model.predict(X).sum(), len(sends))
"""


def test_data_four_times_the_devices_memory_streams_to_the_same_result(tmp_path):
    *resident, sends = run_python(STREAMED.format(limit=0), cwd=tmp_path).split()
    assert sends == "0"
    small = {"CUDASIM_MEMORY_MB": "2"} if SIMULATED else {}
    *streamed, sends = run_python(
        STREAMED.format(limit=0 if SIMULATED else 2 << 20), cwd=tmp_path, **small
    ).split()
    # cuBLAS gets a smaller workspace there, and promises equal bits only with equal workspaces.
    assert_close(np.array(streamed, float), np.array(resident, float))
    assert int(sends) > 8


def test_a_stack_too_large_for_the_device_is_split(cupy, monkeypatch):
    from gpunn.training.trainer import Trainer

    sizes, load, pool = [], Trainer.load, cupy.get_default_memory_pool()
    monkeypatch.setattr(Trainer, "load", lambda self, jobs: (sizes.append(len(jobs)), load(self, jobs)))
    options = {"hidden_layer_sizes": (100, 100), "max_iter": 1, "batch_size": 40}
    models = [classifier(device="cuda").set_params(random_state=seed, **options) for seed in range(8)]
    pool.free_all_blocks()
    pool.set_limit(pool.used_bytes() + (5 << 20))
    try:
        gpunn.fit_together(models, X, LABELS)
    finally:
        pool.set_limit(0)
    assert sum(sizes) == 8
    assert 1 < max(sizes) < 8
    alone = classifier(device="cpu", engine="eager").set_params(random_state=7, **options).fit(X, LABELS)
    assert_close(models[7].coefs_, alone.coefs_)
