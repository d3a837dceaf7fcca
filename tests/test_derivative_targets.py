"""`y_gradients`: its gradient against central differences and PyTorch, its units, and its refusals."""

import numpy as np
import pytest
from scipy import sparse

import gpunn
from gpunn.program.formulas.activations import ACTIVATIONS
from tests.support import REFERENCE, assert_close

WEIGHT = 0.7


def case(features, outputs, rows=6):
    rng = np.random.default_rng(0)
    X, T = rng.normal(size=(rows, features)), rng.uniform(0.5, 2, (rows, outputs))
    G = rng.normal(size=(rows, outputs, features))
    G[0], G[1, 0, 0] = np.nan, np.nan
    return X, T, G


def network(sizes, activation="tanh", loss="squared_error", **options):
    options = {"precision": "float64", "random_state": 0} | REFERENCE | options
    return gpunn.Network(sizes, activation, loss, **options)


def loss_and_gradient(net, X, T, G):
    """One step of plain descent at the rate 1 shows the gradient."""
    before = [matrix.copy() for matrix in net.theta]
    history = net.fit(X, T, 1, len(X), gpunn.SGD(1.0), y_gradients=G, gradient_weight=WEIGHT)
    after, net.theta = [matrix.copy() for matrix in net.theta], before
    return history.loss[0], [old - new for old, new in zip(before, after)]


def assert_matches_differences(net, X, T, G):
    """Along a random direction, with a loss that is made of `backward` and `input_gradients`."""
    loss, gradient = loss_and_gradient(net, X, T, G)
    theta, rng = [matrix.copy() for matrix in net.theta], np.random.default_rng(1)
    direction = [rng.normal(size=matrix.shape) for matrix in theta]

    def loss_at(step):
        net.theta = [matrix + step * d for matrix, d in zip(theta, direction)]
        return net.backward(X, T).loss + WEIGHT * np.nansum((net.input_gradients(X) - G) ** 2) / len(X)

    assert_close(loss, loss_at(0))
    slope = sum(np.vdot(g, d) for g, d in zip(gradient, direction))
    assert_close(slope, (loss_at(1e-6) - loss_at(-1e-6)) / 2e-6, 1e-7)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_against_central_differences(activation):
    assert_matches_differences(network([3, 4, 4, 2], activation), *case(3, 2))


@pytest.mark.parametrize(("features", "outputs"), [(1, 1), (3, 2), (2, 3)])
@pytest.mark.parametrize(
    "options",
    [{"residual": True}, {"output_activation": "softplus"}, {"loss": "poisson"}, {"loss": "gaussian"}],
    ids=str,
)
def test_each_form_against_central_differences(features, outputs, options):
    units = outputs * (2 if options.get("loss") == "gaussian" else 1)
    assert_matches_differences(network([features, 4, 4, units], **options), *case(features, outputs))


@pytest.mark.parametrize(("features", "outputs"), [(3, 2), (2, 3)])
def test_against_pytorch(features, outputs):
    torch = pytest.importorskip("torch")
    net, (X, T, G) = network([features, 5, 4, outputs], ["silu", "gelu"]), case(features, outputs)
    module = net.to_torch()
    jacobian = torch.vmap(torch.func.jacrev(module))(torch.tensor(X))
    misses = (jacobian - torch.tensor(np.nan_to_num(G)))[torch.tensor(~np.isnan(G))]
    loss = (((module(torch.tensor(X)) - torch.tensor(T)) ** 2).sum() + WEIGHT * (misses**2).sum()) / len(X)
    loss.backward()
    expected = [np.c_[layer.bias.grad, layer.weight.grad] for layer in module[::2]]
    found = loss_and_gradient(net, X, T, G)
    assert_close(found[0], loss.item())
    assert_close(found[1], expected)


@pytest.mark.parametrize(("features", "outputs"), [(3, 2), (2, 3)])
def test_every_engine_agrees(placement, features, outputs):
    (X, T, G), sizes = case(features, outputs, 21), [features, 5, 5, outputs]
    nets = [network(sizes, dropout=0.2, residual=True, **one) for one in (placement, REFERENCE)]
    keywords = {"y_gradients": G, "sample_weight": np.arange(21) % 3, "X_val": X, "y_val": T}
    if placement["engine"] == "fused":
        with pytest.raises(ValueError, match=r"engine='fused' cannot run this model: .*y_gradients"):
            nets[0].fit(X, T, **keywords)
        return
    for net in nets:
        net.scaling_ = np.ones(features), np.arange(features) + 1, np.ones(outputs), np.arange(outputs) + 2
        net.fit(X, T, 2, 8, **keywords)
    assert_close(nets[0].theta, nets[1].theta)
    assert_close(nets[0].history_.loss, nets[1].history_.loss)
    assert_close(nets[0].history_.validation_loss[-1], nets[1].backward(X, T).loss)


def test_compiled_adds_no_bias_to_the_tangents_of_a_wide_layer():
    X, T, G = case(3, 1, 64)
    nets = [network([3, 256, 256, 1], "relu", engine=engine) for engine in ("compiled", "eager")]
    assert_close(*(loss_and_gradient(net, X, T, G)[1] for net in nets))


def test_dropout_masks_the_tangents_too():
    (X, T, G), sizes = case(3, 2), [3, 6, 2]
    theta, direction = network(sizes).theta, network(sizes, random_state=1).theta

    def at(step):
        net = network(sizes, dropout=0.4)
        net.theta = [matrix + step * d for matrix, d in zip(theta, direction)]
        return loss_and_gradient(net, X, T, G)

    slope = sum(np.vdot(g, d) for g, d in zip(at(0)[1], direction))
    assert_close(slope, (at(1e-6)[0] - at(-1e-6)[0]) / 2e-6, 1e-7)


def surface(rows, seed=0):
    X = np.random.default_rng(seed).uniform(-2, 2, (rows, 3))
    return X, np.sin(X).sum(axis=1), np.cos(X)


def regressor(**options):
    settings = {"hidden_layer_sizes": (16,), "activation": "tanh", "random_state": 0, "alpha": 0}
    return gpunn.MLPRegressor(**settings | REFERENCE | options)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(("solver", "rate"), [("adam", 0.03), ("sgd", 0.08), ("lbfgs", 1)])
def test_derivatives_lower_the_error_on_few_points(solver, rate):
    (X, y, G), (X_test, y_test, _) = surface(24), surface(300, 1)
    model = regressor(solver=solver, learning_rate_init=rate, max_iter=600, tol=0, n_iter_no_change=600)
    plain, taught = (model.fit(X, y, y_gradients=g).predict(X_test) - y_test for g in (None, G))
    assert np.abs(taught).mean() < np.abs(plain).mean() / 2


squared = gpunn.Loss(lambda u, t: ((u - t) ** 2, 2 * (u - t)))


@pytest.mark.parametrize("loss", ["squared_error", "gaussian"])
def test_the_units_of_the_data_do_not_matter(loss):
    (X, y, G), by_x, by_y = surface(40), np.array([1e4, 1e-3, 1]), 1e5
    options = {"loss": loss, "precision": "float64", "max_iter": 5, "learning_rate": "cosine"}
    plain = regressor(standardize=True, **options).fit(X, y, y_gradients=G)
    scaled = regressor(**options).fit(7 + X * by_x, y * by_y, y_gradients=G * by_y / by_x)
    assert_close(scaled.predict(7 + X * by_x) / by_y, plain.predict(X), 1e-8)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_users_loss_is_minimised_with_derivatives_in_any_units():
    (X, y, G), by_x, by_y = surface(24), np.array([1e4, 1e-3, 1]), 1e5
    model = regressor(loss=squared, solver="lbfgs", max_iter=200)
    model.fit(X * by_x, y * by_y, y_gradients=G * by_y / by_x)
    assert np.abs(model.input_gradients(X * by_x) * by_x / by_y - G).mean() < 0.02


def test_a_stream_trains_as_a_fit_does():
    X, T, G = case(3, 2)
    stream, whole = network([3, 4, 2]), network([3, 4, 2])
    for keywords in [{"y_gradients": G}] * 3 + [{}] * 2 + [{"y_gradients": G, "gradient_weight": 3}] * 2:
        stream.partial_fit(X, T, **keywords)
        whole.fit(X, T, epochs=1, **keywords)
    assert_close(stream.theta, whole.theta)


def test_a_badly_scaled_stream_learns_the_derivatives():
    (X, y, G), by_x, by_y = surface(3000), np.array([1e4, 1e-3, 1]), 1e5
    model = regressor(hidden_layer_sizes=32, learning_rate_init=0.02, weight_averaging=0.9)
    for rows in np.split(np.arange(3000), [1, 2, *range(3, 3000, 10)]):
        model.partial_fit(X[rows] * by_x, y[rows] * by_y, y_gradients=G[rows] * by_y / by_x)
    assert np.abs(model.input_gradients(X * by_x) * by_x / by_y - G).mean() < 0.08


def test_rows_with_only_derivatives_count_in_an_ensemble_that_stops_early():
    X, y, G = surface(300)
    member = regressor(
        hidden_layer_sizes=32,
        missing_targets="ignore",
        early_stopping=True,
        validation_fraction=0.3,
        batch_size=30,
    )
    member.set_params(learning_rate_init=0.02, learning_rate="cosine", max_iter=50, n_iter_no_change=50)
    y[np.arange(300) % 10 > 0], G[::10] = np.nan, np.nan
    model = gpunn.MLPEnsembleRegressor(member, 2).fit(X, y, y_gradients=G)
    assert np.nanmean(np.abs(model.input_gradients(X) - G)) < 0.08


def test_a_checkpoint_resumes_only_with_the_same_derivatives(tmp_path):
    (X, T, G), path = case(3, 2), tmp_path / "run"
    whole, cut = network([3, 4, 2]), network([3, 4, 2])
    whole.fit(X, T, 4, y_gradients=G)

    def interrupt(net):
        if len(net.history_.loss) == 3:
            raise RuntimeError

    with pytest.raises(RuntimeError):
        cut.fit(X, T, 4, y_gradients=G, callback=interrupt, checkpoint=path, checkpoint_interval=0)
    for wrong in ({}, {"y_gradients": 2 * G}, {"y_gradients": G, "gradient_weight": 2}):
        with pytest.raises(ValueError, match="The data differs"):
            gpunn.load(path).resume(X, T, **wrong)
    (resumed := gpunn.load(path)).resume(X, T, y_gradients=G)
    assert_close(resumed.theta, whole.theta)


def test_a_users_activation_states_its_second_derivative(tmp_path):
    snake = gpunn.Activation(lambda u: (u + np.sin(u) ** 2, 1 + np.sin(2 * u), 2 * np.cos(2 * u)))
    network([3, 4, 2], snake).save(tmp_path / "net")
    assert_matches_differences(gpunn.load(tmp_path / "net"), *case(3, 2))
    with pytest.raises(ValueError, match=r"second derivative is wrong.*the third thing"):
        gpunn.Activation(lambda u: (np.sin(u), np.cos(u), np.sin(u)))


@gpunn.Activation
def wave(u):
    return np.sin(u), np.cos(u)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": wave}, "second derivative of the activation 'wave'"),
        ({"layer_norm": True, "residual": True}, r"LayerNorm layer \(layer_norm\)"),
        ({"embedding": 2}, r"Embedding layer \(embedding\)"),
        ({"loss": "cross_entropy"}, "not loss='cross_entropy'"),
        ({"loss": "quantile", "quantile": [0.1, 0.9]}, "outputs are sorted"),
        ({"loss": gpunn.Loss(squared, prediction=np.exp)}, "the prediction= of"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(options, message):
    X, _, G = case(3, 2)
    with pytest.raises(ValueError, match=message):
        network([3, 4, 4, 2], **options).fit(X, np.full((6, 2), 0.5), y_gradients=G)


def test_bad_arguments_are_refused():
    (X, T, G), net = case(3, 2), network([3, 2])
    for arguments, message in [
        ({"y_gradients": G.swapaxes(1, 2)}, r"Give \(6, 2, 3\)"),
        ({"y_gradients": G + np.inf}, "y_gradients contains infinity"),
        ({"y_gradients": G, "gradient_weight": -1}, "gradient_weight=-1"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.fit(X, T, **arguments)
    with pytest.raises(ValueError, match="needs dense X"):
        net.fit(sparse.csr_array(X), T, y_gradients=G)
    with pytest.raises(ValueError, match=r"2,049 features × 2 outputs .* limit is 4,096"):
        network([2049, 2]).fit(np.zeros((6, 2049)), T, y_gradients=G)
    with pytest.raises(ValueError, match="needs a regressor"):
        gpunn.MLPClassifier().fit(X, [0, 1] * 3, y_gradients=G)
