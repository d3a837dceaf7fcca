"""Neural fields as a user meets them: a hash grid's box, its stored forms and limits, and SIREN."""

import io
import pickle

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

import gpunn
from gpunn import Adam, HashGrid, MLPClassifier, MLPRegressor, Network
from tests.support import REFERENCE, assert_close

GRID = HashGrid(levels=4, table_size=256, coarsest=4, finest=32)
QUICK = {"hidden_layer_sizes": 16, "learning_rate": "cosine", "learning_rate_init": 0.02, "max_iter": 15}
QUICK |= {"batch_size": 128, "random_state": 0, **REFERENCE}
PIXELS = np.indices((32, 32)).reshape(2, -1).T
IMAGE = 128 + 100 * np.sin(PIXELS[:, 0] / 1.5) * np.cos(PIXELS[:, 1] / 2)


def regressor(**options):
    return MLPRegressor(**QUICK | {"encoding": GRID} | options)


def siren(**options):
    own = {"activation": "sine", "sine_frequency": 30, "hidden_layer_sizes": (32, 32), "encoding": None}
    return regressor(**own | {"learning_rate_init": 0.005} | options)


@pytest.fixture(scope="module")
def fitted():
    return regressor().fit(PIXELS, IMAGE)


def test_a_grid_learns_detail_that_a_plain_network_misses(fitted):
    assert fitted.score(PIXELS, IMAGE) > 0.97
    assert regressor(encoding=None, standardize=True).fit(PIXELS, IMAGE).score(PIXELS, IMAGE) < 0.2
    assert MLPClassifier(encoding=GRID, **QUICK).fit(PIXELS, IMAGE > 128).score(PIXELS, IMAGE > 128) > 0.95


@pytest.mark.parametrize("model", [regressor, siren])
@pytest.mark.parametrize("standardize", ["auto", True])
def test_the_units_of_the_data_do_not_matter(model, standardize):
    options = {"standardize": standardize, "precision": "float64", "max_iter": 2}
    X = np.random.default_rng(0).uniform(0, 31, PIXELS.shape)
    expected = model(**options).fit(X, IMAGE).predict(X)
    for other in (X / 31, X * [1000, 0.01] + [5e6, -3]):
        assert_close(model(**options).fit(other, IMAGE / 255).predict(other) * 255, expected, 1e-7)


def test_the_box_is_that_of_the_rows_with_weight_and_clamps(fitted):
    X, weights = np.vstack([PIXELS, [[500, -500]]]), np.r_[np.ones(len(PIXELS)), 0]
    scaling = regressor(max_iter=1).fit(X, np.r_[IMAGE, 0], sample_weight=weights).scaling_
    assert_close(np.array(scaling[:2]), [[0, 0], [31, 31]])
    assert np.array_equal(fitted.predict([[-5, 7.5], [1e30, 40]]), fitted.predict([[0, 7.5], [31, 31]]))
    slopes = fitted.input_gradients([[-5, 7.5], [31, 31]])
    assert slopes[0, 0] == 0
    assert slopes.ravel()[1:].all()


@pytest.mark.parametrize("standardize", ["auto", True, False])
def test_bounds_are_in_the_units_of_the_data(standardize):
    grid = HashGrid(2, coarsest=2, finest=4, bounds=(-10, np.array([40, 90])))
    model = regressor(encoding=grid, standardize=standardize, max_iter=1).fit(PIXELS, IMAGE)
    assert_close(np.array(model.scaling_[:2]), [[-10, -10], [50, 100]])
    assert (model.scaling_.target_mean is not None) == bool(standardize)


def test_a_constant_coordinate_and_sparse_rows_to_predict(fitted):
    line = PIXELS[:, 0] == 3
    model = regressor(batch_size=8).fit(PIXELS[line], IMAGE[line])
    assert model.score(PIXELS[line], IMAGE[line]) > 0.9
    assert_close(fitted.predict(sparse.csr_matrix(PIXELS)), fitted.predict(PIXELS), 1e-5)


def test_a_stream_keeps_its_box():
    rng, model = np.random.default_rng(0), regressor(learning_rate="constant", batch_size="auto")
    net = Network([2, 16, 1], loss="squared_error", encoding=GRID, random_state=0, **REFERENCE)
    for rows in rng.integers(len(PIXELS), size=(150, 64)):
        model.partial_fit(PIXELS[rows] * 100, IMAGE[rows])
        net.partial_fit(PIXELS[rows] * 100, IMAGE[rows] / 255, optimizer=Adam(0.02))
    assert model.score(PIXELS * 100, IMAGE) > 0.9
    assert np.var(net.predict(PIXELS * 100)[:, 0] * 255 - IMAGE) < 0.1 * IMAGE.var()


def test_a_stream_in_order_needs_bounds():
    lines, options = np.arange(len(PIXELS)).reshape(32, 32), {"learning_rate": "constant", "batch_size": 32}
    model = regressor(**options).partial_fit(PIXELS[lines[0]], IMAGE[lines[0]])
    with pytest.raises(ValueError, match=r"32 of these 32 rows lie outside the grid.*HashGrid\(bounds="):
        model.partial_fit(PIXELS[lines[2]], IMAGE[lines[2]])
    model = regressor(encoding=HashGrid(4, coarsest=4, finest=31, bounds=(0, 31)), **options)
    for rows in np.tile(lines, (20, 1)):
        model.partial_fit(PIXELS[rows], IMAGE[rows])
    assert_close(np.array(model.scaling_[:2]), [[0, 0], [31, 31]])
    assert model.score(PIXELS, IMAGE) > 0.9


def test_the_visible_weights_act_on_the_grids_features(fitted):
    model, expected = pickle.loads(pickle.dumps(fitted)), fitted.predict(PIXELS)
    assert [matrix.shape for matrix in model.coefs_] == [(8, 16), (16, 1)]
    assert_close(model.hidden_features(PIXELS) @ model.coefs_[1][:, 0] + model.intercepts_[1], expected, 1e-5)
    assert_close(model.network_.forward(PIXELS).h[-1][:, 0], expected, 1e-5)
    model.intercepts_[1] += 10
    model.scaling_ = fitted.scaling_
    model.scaling_ = None
    assert_close(model.predict(PIXELS), expected + 10, 1e-5)
    with pytest.raises(ValueError, match="its bounds decide"):
        model.scaling_ = [0, 0], [1, 1]


def test_a_new_head_keeps_a_frozen_grid(fitted):
    model = fitted.with_new_head(2).set_params(frozen_layers=1)
    model.fit(PIXELS, np.c_[IMAGE, -IMAGE])
    assert np.array_equal(model.hidden_features(PIXELS), fitted.hidden_features(PIXELS))
    assert model.score(PIXELS, np.c_[IMAGE, -IMAGE]) > 0.9


@pytest.mark.parametrize("model", [regressor(encoding=HashGrid(2, 2, 64, 4, 16, ([0, 0], 31))), siren()])
def test_saving_and_resuming(model, tmp_path):
    model, path, copies = clone(model).set_params(max_iter=4), tmp_path / "run.safetensors", []
    model.fit(PIXELS, IMAGE, checkpoint=path, checkpoint_interval=0, callback=lambda _: keep(path, copies))
    file = io.BytesIO()
    model.save(file)
    path.write_bytes(copies[1])
    halfway = gpunn.load(path)
    assert halfway.n_iter_ == 2
    for other in (gpunn.load(io.BytesIO(file.getvalue())), halfway.resume(PIXELS, IMAGE)):
        assert other.get_params()["encoding"] == model.encoding
        assert np.array_equal(other.predict(PIXELS), model.predict(PIXELS))


def keep(path, copies):
    if path.exists():
        copies.append(path.read_bytes())


@pytest.mark.parametrize(("dimensions", "members"), [(1, 1), (2, 2), (3, 1), (4, 1)])
def test_onnx_and_pytorch(dimensions, members, tmp_path):
    runtime, torch = pytest.importorskip("onnxruntime"), pytest.importorskip("torch")
    X = np.random.default_rng(0).uniform(-20, 50, (200, dimensions))
    model = regressor(encoding=HashGrid(3, 2, 4**dimensions, 2, 9), max_iter=3, precision="float64")
    model = gpunn.MLPEnsembleRegressor(model, members) if members > 1 else model
    model.fit(X[:150], np.sin(X[:150].sum(axis=1) / 9))
    X[-2:] = [[-100], [100]]
    model.to_onnx(tmp_path / "field.onnx")
    assert_close(runtime.InferenceSession(tmp_path / "field.onnx").run(None, {"X": X})[0], model.predict(X))
    module, x = model.to_torch(), torch.tensor(X[150:], requires_grad=True)
    module(x).sum().backward()
    assert_close(module(x).detach().numpy(), model.predict(X[150:]))
    assert_close(x.grad.numpy(), model.input_gradients(X[150:]))
    assert sum("table" in name and one.grad.any() for name, one in module.named_parameters()) == members


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"levels": 33}, "levels=33 .* 1 to 32"),
        ({"features": 3}, "features=3 is not a power of two. Use 2 or 4"),
        ({"table_size": 1000}, "Use 512 or 1024"),
        ({"table_size": 2**40}, "table_size=1099511627776 .* 16,777,216"),
        ({"finest": 2**21}, "finest=2097152"),
        ({"finest": 8}, "below coarsest=16"),
        *(
            ({"bounds": b}, "is not a box")
            for b in (1, "ab", (1, 0), (0, np.inf), (-1e308, 1e308), [(0, 9)] * 2, [(0, 1)] * 3)
        ),
    ],
)
def test_a_grid_refuses_bad_sizes(options, message):
    with pytest.raises(ValueError, match=message):
        HashGrid(**options)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, np.tile(PIXELS, 3), "1 to 4 coordinates, not 6"),
        ({}, sparse.csr_matrix(PIXELS), "X is sparse"),
        ({"encoding": HashGrid(32, 8, 2**24, 4096, 8192)}, PIXELS, "the limit is 268,435,456"),
        ({"encoding": HashGrid(bounds=(0, [1, 1, 1]))}, PIXELS, "has 3 coordinates, and there are 2"),
        ({"encoding": "hash"}, PIXELS, "encoding='hash' is unknown"),
        ({"embedding": 2}, PIXELS, "embedding=2 cannot go with encoding"),
        ({"monotonic_cst": {0: 1}}, PIXELS, "monotonic_cst cannot go with encoding"),
        ({"max_grad_norm": 1}, PIXELS, "max_grad_norm=1 cannot go with encoding"),
        ({"weight_averaging": 0.9}, PIXELS, "weight_averaging=0.9 cannot go with encoding"),
        ({"solver": "lbfgs", "learning_rate": "constant"}, PIXELS, "'lbfgs' cannot go with encoding"),
        ({"sine_frequency": 30}, PIXELS, "Use activation='sine'"),
        ({"sine_frequency": 0, "activation": "sine"}, PIXELS, "sine_frequency=0 is not allowed"),
    ],
)
def test_a_fit_refuses_by_name(options, X, message):
    with pytest.raises(ValueError, match=message):
        regressor(**options).fit(X, IMAGE)


def test_later_changes_are_refused_too(fitted):
    with pytest.raises(ValueError, match="max_grad_norm=1 cannot go with encoding"):
        regressor().fit(PIXELS, IMAGE, callback=lambda model: model.set_params(max_grad_norm=1))
    with pytest.raises(ValueError, match="The fitted model has encoding=HashGrid"):
        pickle.loads(pickle.dumps(fitted)).set_params(warm_start=True, encoding=None).fit(PIXELS, IMAGE)
    with pytest.raises(ValueError, match="cannot express encoding=HashGrid"):
        fitted.to_sklearn()
    with pytest.raises(ValueError, match="does not hold the table"):
        Network.from_theta(fitted.network_.theta, encoding=GRID)
    model = regressor()
    model.coefs_, model.intercepts_ = fitted.coefs_, fitted.intercepts_
    with pytest.raises(ValueError, match="do not hold the table"):
        model.predict(PIXELS)


def test_sirens_initial_weights():
    net = Network([2, 256, 256, 8], "sine", "squared_error", sine_frequency=30, random_state=0)
    bounds = [(30 / 2**0.5, 30 / 2), (30 / 16, 6**0.5 / 16), (1 / 16, 6**0.5 / 16 / 30)]
    for matrix, (of_biases, of_weights) in zip(net.theta, bounds, strict=True):
        assert 0.98 * of_weights < np.abs(matrix[:, 1:]).max() <= of_weights
        assert 0.5 * of_biases < np.abs(matrix[:, 0]).max() <= of_biases


def test_sirens_frequency_is_for_coordinates_between_minus_one_and_one():
    still = {"learning_rate_init": 1e-12, "max_iter": 1}
    plain = siren(standardize=False, **still).fit(PIXELS / 15.5 - 1, IMAGE).coefs_[0]
    assert_close(siren(**still).fit(PIXELS / 16 - 1, IMAGE).coefs_[0], plain, 1e-6)
    assert_close(siren(**still).fit(PIXELS, IMAGE).coefs_[0] * 15.5, plain, 1e-6)
    assert siren(max_iter=40).fit(PIXELS, IMAGE).score(PIXELS, IMAGE) > 0.9
    assert (
        siren(max_iter=40, sine_frequency=None, standardize=True).fit(PIXELS, IMAGE).score(PIXELS, IMAGE)
        < 0.2
    )
