"""Models that predict something else than their last layer: `prediction=`, and loss="gaussian"."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn.metrics import r2_score

import gpunn
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.links import Link
from gpunn.program.formulas.tracing import PRIMITIVES, primitive
from tests.row_losses import data_for, mixture
from tests.support import REFERENCE, assert_close


@gpunn.Loss(prediction=np.exp)
def gamma(u, t):
    return u + t * np.exp(-u), 1 - t * np.exp(-u)


def regressor(loss, **options):
    settings = {"learning_rate": "cosine", "learning_rate_init": 0.02, "max_iter": 30, "batch_size": 100}
    return gpunn.MLPRegressor(loss, (16,), "tanh", random_state=0, **settings | REFERENCE | options)


def claims(rows=1000):
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (rows, 2))
    return X, (mean := 81 * np.exp(X[:, 0])), rng.gamma(20, mean / 20)


def two_noisy_targets(rows):
    """One is large and one is tiny. Returns X, the means, the standard deviations and y."""
    rng = np.random.default_rng(0)
    X = rng.uniform(-1, 1, (rows, 2))
    mean, sd = [3e6, 0] + X * [2e4, 2e-6], np.exp(X[:, ::-1]) * [3e3, 3e-7]
    return X, mean, sd, rng.normal(mean, sd)


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_has_its_derivative(name):
    link = Link(Formula.trace(lambda *x: [primitive(name)(*x)], PRIMITIVES[name]))
    u = np.random.default_rng(0).uniform(0.1, 2, (9, PRIMITIVES[name]))
    measured = [(link.apply(u + step) - link.apply(u - step)) / 2e-6 for step in 1e-6 * np.eye(u.shape[1])]
    assert_close(link.pull_back(u, np.ones((9, 1))), np.hstack(measured), 1e-7)


@pytest.mark.parametrize("function", [np.exp, np.square, np.reciprocal, special.expit, lambda u: 3 - 2 * u])
def test_a_prediction_is_inverted(function):
    link = Link(Formula.trace(lambda u: [function(u)], 1))
    y = function(np.linspace(-19.3, 21.7, 40)[:, None])
    assert_close(function(link.inverse(y)) / y, np.ones_like(y))


@pytest.mark.parametrize("unit", [1, 1e5])
def test_a_log_link_predicts_the_mean(unit):
    X, mean, y = claims()
    model = regressor(gamma).fit(X, unit * y, X_val=X, y_val=unit * y)
    assert np.abs(model.predict(X) / unit / mean - 1).mean() < 0.03
    assert_close([model.score(X, unit * y), model.validation_scores_[-1]], [r2_score(y, mean)] * 2, 0.01)


def test_a_table_model_follows_the_prediction(tmp_path):
    X, mean, y = claims(500)
    model = gpunn.TabularRegressor(loss=gamma, n_estimators=2, effort="fast", random_state=0, device="cpu")
    predicted, (low, high) = model.fit(X, y).predict(X), model.predict_interval(X).T
    assert np.abs(predicted / mean - 1).mean() < 0.06
    assert ((low < predicted) & (predicted < high)).all()
    assert 0.8 < ((low < y) & (y < high)).mean() < 0.98
    assert model.validation_score_ > 0.7
    assert model.feature_importances_[0] > 0.8
    shares = np.asarray(model.explain(X[:20]))
    assert np.ptp(predicted[:20] - shares.sum(axis=1)) < 1e-6

    runtime = pytest.importorskip("onnxruntime")
    model.to_onnx(tmp_path / "table.onnx")
    session = runtime.InferenceSession(tmp_path / "table.onnx")
    feed = {given.name: column for given, column in zip(session.get_inputs(), X.T)}
    assert_close(session.run(None, feed)[0], predicted, 1e-5)


def small_model(kind, ensemble, **options):
    X, y = {"gamma": claims(100)[::2], "gaussian": two_noisy_targets(100)[::3]}.get(kind) or data_for(
        mixture, 100
    )
    loss = {"gamma": gamma, "mixture": mixture}.get(kind, kind)
    model = regressor(loss, max_iter=2, precision="float64", standardize=True, **options)
    model = gpunn.MLPEnsembleRegressor(model, 2) if ensemble else model
    return model.fit(X, y.squeeze()), X[:7], y.std(axis=0)


@pytest.mark.parametrize("kind", ["gamma", "mixture", "gaussian"])
def test_input_gradients_follow_the_prediction(kind, device):
    model, X, spread = small_model(kind, ensemble=True)
    slopes = [
        (model.predict(X + step) - model.predict(X - step)) / 2e-5 / spread for step in 1e-5 * np.eye(2)
    ]
    on_host = model.predict(X, return_std=True)
    model.set_params(estimator__device=device)
    assert_close(model.input_gradients(X) / np.reshape(spread, (-1, 1)), np.stack(slopes, axis=-1), 1e-7)
    assert_close(np.divide(model.predict(X, return_std=True), spread), np.divide(on_host, spread))


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("kind", ["gamma", "mixture", "gaussian"])
def test_exports_follow_the_prediction(kind, ensemble, tmp_path):
    runtime, torch = pytest.importorskip("onnxruntime"), pytest.importorskip("torch")
    model, X, spread = small_model(kind, ensemble)
    expected = model.predict(X, return_std=True) if kind == "gaussian" else [model.predict(X)]
    model.to_onnx(tmp_path / "model.onnx")
    exported = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    assert_close(np.divide(exported, spread), np.divide(expected, spread), 1e-7)
    assert_close(model.to_torch()(torch.tensor(X)).detach().numpy() / spread, expected[0] / spread)
    model.save(tmp_path / "model")
    assert np.array_equal(gpunn.load(tmp_path / "model").predict(X), expected[0])
    with pytest.raises(ValueError, match="cannot express"):
        model.to_sklearn()


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("exp", "cannot be called"),
        (lambda u: 1.0, "prediction does not depend on u"),
        (lambda u: (np.exp(u), np.exp(u)), "one array, with no derivative"),
        (np.arctan, "in its prediction, it calls arctan"),
        (lambda u: (u > 0) + (u > 1), "its prediction is 1 in NumPy, but would be 2"),
    ],
)
def test_a_wrong_prediction_is_refused(prediction, message):
    with pytest.raises(ValueError, match=message):
        gpunn.Loss(gamma, prediction=prediction)


def test_the_gaussian_loss_is_the_likelihood_on_every_engine(placement):
    X, T = np.random.default_rng(0).normal(size=(2, 21, 3))
    T[0, 1] = np.nan
    options = {"precision": "float64", "random_state": 0, "missing_targets": "ignore"}
    net, reference = (
        gpunn.Network([3, 4, 6], "tanh", "gaussian", **options, **one) for one in (placement, REFERENCE)
    )
    logs = stats.norm.logpdf(T, *reference.predict(X, return_std=True))
    assert_close(reference.backward(X, T).loss, -np.nansum(logs) / 21)
    assert gpunn.check_gradients(reference, X, T) < 1e-7
    for one in (net, reference):
        one.fit(X, T, 2, 8, X_val=X, y_val=T)
    assert_close(net.theta, reference.theta)
    assert_close(net.history_.validation_score, reference.history_.validation_score)


def assert_learned(model, X, mean, sd, tolerance):
    found_mean, found_sd = model.predict(X, return_std=True)
    assert (np.abs((found_mean - mean) / sd).mean(axis=0) < 2 * tolerance).all()
    assert (np.abs(np.log(found_sd / sd)).mean(axis=0) < tolerance).all()


def test_a_gaussian_learns_targets_in_any_units():
    X, mean, sd, y = two_noisy_targets(2000)
    model = regressor("gaussian").fit(X, y, X_val=X, y_val=y)
    assert_learned(model, X, mean, sd, 0.07)
    assert_close(model.validation_scores_[-1], r2_score(y, model.predict(X)), 1e-4)
    assert_close(model.scaling_.target_scale / y.std(axis=0), [1, 1])

    copy = regressor("gaussian")
    copy.coefs_, copy.intercepts_, copy.scaling_ = model.coefs_, model.intercepts_, model.scaling_
    (_, copied), (_, own) = (one.predict(X, return_std=True) for one in (copy, model))
    assert_close(copied / own, np.ones(y.shape), 1e-4)
    one = model.with_new_head(1).fit(X, y[:, 0])
    assert_learned(one, X, mean[:, 0], sd[:, 0], 0.07)


@pytest.mark.parametrize("rows", [1, 20])
def test_a_gaussian_stream_finds_its_units(rows):
    X, mean, sd, y = two_noisy_targets(1500 if rows == 1 else 8000)
    model = regressor("gaussian", learning_rate="constant", learning_rate_init=0.005, batch_size="auto")
    model.set_params(weight_averaging=0.98)  # against the noise of the last steps
    for start in range(0, len(X), rows):
        model.partial_fit(X[start : start + rows], y[start : start + rows])
    assert_learned(model, X, mean, sd, 0.3)


@gpunn.Loss(prediction=special.expit)
def logistic(u, t):
    return np.logaddexp(0, u) - t * u, special.expit(u) - t


@gpunn.RowLoss(outputs=1, targets=1, prediction=lambda u: np.exp(u[0]))
def row_gamma(u, t):
    return u[0] + t[0] * np.exp(-u[0]), [1 - t[0] * np.exp(-u[0])]


@pytest.mark.parametrize(
    ("loss", "rows"),
    [("gamma", 32), ("tweedie", 32), (gamma, 1), (row_gamma, 1), (logistic, 1), (logistic, 32)],
)
def test_a_stream_finds_the_units_of_a_logarithm_or_log_odds(loss, rows):
    scores = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(2000, 2))
        mean = special.expit(2 * X[:, 0]) if loss is logistic else 81 * np.exp(X[:, 0] / 2)
        y = rng.binomial(1, mean) if loss is logistic else rng.gamma(10, mean / 10)
        model = regressor(
            loss, learning_rate="constant", learning_rate_init=0.001 * rows**0.8, batch_size="auto"
        )
        for start in range(0, len(X), rows):
            model.partial_fit(X[start : start + rows], y[start : start + rows])
        scores.append(r2_score(mean, model.predict(X)))
    assert all(score > 0.7 for score in scores), scores


def test_an_ensembles_spread_includes_its_members_disagreement():
    model, X, _ = small_model("gaussian", ensemble=True)
    means, sds = np.array([member.predict(X, return_std=True) for member in model.estimators_]).swapaxes(0, 1)
    ratio = model.predict(X, return_std=True)[1] ** 2 / ((sds**2).mean(axis=0) + means.var(axis=0))
    assert_close(ratio, np.ones((7, 2)))


def test_what_a_gaussian_refuses():
    X, _, y = claims(100)
    with pytest.raises(ValueError, match="two outputs for each target, and the network has 3"):
        gpunn.Network([2, 3], loss="gaussian")
    with pytest.raises(ValueError, match="would bound the standard deviations"):
        regressor("gaussian", output_activation="sigmoid").fit(X, y)
    model = regressor("squared_error", max_iter=1, standardize=True, warm_start=True).fit(X, X)
    with pytest.raises(ValueError, match="fitted with loss='gaussian'"):
        model.predict(X, return_std=True)
    with pytest.raises(ValueError, match="outputs mean something else"):
        model.set_params(loss="gaussian").fit(X, y)


def test_monotonic_cst_holds_for_the_prediction():
    rng, line = np.random.default_rng(0), np.linspace(-1, 1, 50)[:, None]
    X = rng.uniform(-1, 1, (1000, 1))
    y = rng.normal(X[:, 0], np.exp(-X[:, 0]))
    mean, sd = regressor("gaussian", monotonic_cst=[1]).fit(X, y).predict(line, return_std=True)
    assert (np.diff(mean) >= 0).all()
    assert sd[0] > 4 * sd[-1]  # which the constraint leaves free
    assert (
        np.diff(regressor(gamma, monotonic_cst=[-1], max_iter=2).fit(X, np.exp(y)).predict(line)) <= 0
    ).all()
    for loss in (gpunn.Loss(gamma, prediction=np.square), mixture):
        with pytest.raises(ValueError, match="not known to rise with its outputs"):
            regressor(loss, monotonic_cst=[1]).fit(X, np.exp(y))
