"""Standardising conditions the training, and the weights that a user sees are in the data's own units."""

import copy
import itertools
import pickle
import sys

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.metrics import r2_score

import gpunn
from gpunn import MLPRegressor
from tests.estimators.small import (
    SIGNAL,
    X,
    Y,
    regressor,
)
from tests.support import DATA, assert_close, needs_data

RAW, PRICES = 500 + X * [100, 10, 1000, 1], 3e5 + 1e4 * Y
relative = gpunn.Loss(lambda u, t: ((u / t - 1) ** 2, 2 * (u / t - 1) / t))


def by_formula(model, x):
    """scikit-learn's, for one hidden layer of ReLU units."""
    (first, last), biases = model.coefs_, model.intercepts_
    return (np.maximum(x @ first + biases[0], 0) @ last + biases[1])[:, 0]


def test_standardize_is_scaling_by_hand(placement):
    raw, dollars = X * [1e6, 1e-6, 1, 0] + [1e9, 0, 5, 0.1], SIGNAL * 1e5 + 2e5
    scaled = np.c_[(raw[:, :3] - raw[:, :3].mean(0)) / raw[:, :3].std(0), np.zeros(80)]
    by_hand = regressor().fit(scaled, (dollars - dollars.mean(0)) / dollars.std(0))
    model = regressor(standardize=True, **placement).fit(raw, dollars)
    assert_close(model.predict(raw), by_hand.predict(scaled) * dollars.std(0) + dollars.mean(0), 1e-9)
    assert_close(model.network_.predict(raw), model.predict(raw))


def test_standardised_counts_stay_positive():
    counts = np.exp(Y + 6).round()
    model = regressor(loss="poisson", standardize=True, max_iter=150, learning_rate_init=0.01).fit(X, counts)
    assert model.predict(X * 5).min() > 0
    assert model.score(X, counts) > 0.95


@needs_data
def test_house_prices_in_dollars():
    sys.path.insert(0, str(DATA))
    import tasks

    train, prices, test, test_prices = tasks.housing(DATA)
    model = MLPRegressor(random_state=0, device="cpu").fit(train, prices)
    assert model.score(test, test_prices) >= 0.76


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_constant_columns_are_not_magnified_however_many_rows(form, weighted):
    rng = np.random.default_rng(0)
    data = np.c_[rng.normal(size=20_000) * 1e-3 + 1e6, np.tile(np.arange(1, 100) / 100, (20_000, 1))]
    weights = rng.random(20_000).round(1) if weighted else None
    model = regressor(standardize=True, batch_size=5000, max_iter=1).fit(form(data), data[:, 0], weights)
    assert_close(model.network_._state.input_scaling[1], np.r_[1000, np.ones(99)], 0.03)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, "float32 in float64"])
def test_rounding_noise_is_not_magnified(dtype):
    stored = np.float32 if isinstance(dtype, str) else dtype
    data = X[:, :3].astype(stored)
    data[:, 2] = np.where(X[:, 2] > 0, stored(0.3), np.nextafter(stored(0.3), stored(1)))
    model = regressor(standardize=True).fit(data.astype(float) if isinstance(dtype, str) else data, Y)
    assert_close(model.scaling_.input_scale, [*data[:, :2].astype(float).std(axis=0), 1])


def test_a_small_spread_that_the_dtype_resolves_is_standardised():
    data = np.column_stack([1.7e9 + 0.1 * X[:, 0], 1e-9 * X[:, 1], 2.0**23 + (X[:, 2] > 0)])
    assert_close(
        regressor(standardize=True).fit(data, Y).scaling_.input_scale / data.std(axis=0), np.ones(3), 1e-5
    )


PIXELS = np.random.default_rng(0).integers(256, size=(80, 4)) / 255
PIXELS[:, 0] = (np.arange(80) % 4 == 0) / 255


@pytest.mark.parametrize(
    ("inputs", "y", "is_bad"),
    [
        (X, Y, False),
        (PIXELS, 100 * Y, False),
        (sparse.csr_array(1e-5 * X), Y, False),
        (RAW, Y, True),
        (50 + X / 2, Y, True),
        (X, PRICES, True),
        (X, 1e-5 * Y, True),
        (X, 0.01 * Y, True),
        (X, 37 + Y / 2, True),
        (X, 10 + 3 * Y, False),
        (X, 150 + 200 * Y, False),
        (X, 0.2 * Y, False),
        (X, SIGNAL * [100, 1, 0.01], True),
        (1e-5 * X, Y, True),
        (X * [30, 1, 1, 0.001], Y, True),
        (sparse.csr_array(RAW), Y, True),
    ],
)
def test_auto_standardises_only_badly_scaled_data(inputs, y, is_bad):
    expected = regressor(standardize=is_bad).fit(inputs, y)
    assert_close(regressor().fit(inputs, y).predict(inputs), expected.predict(inputs), 0)


@pytest.mark.parametrize(("mean", "sd"), [(0, 0.01), (0.5, 0.02), (5, 0.1), (37, 0.5), (170, 10), (120, 15)])
def test_the_defaults_learn_a_target_that_varies_little(mean, sd):
    inputs = np.random.default_rng(0).normal(size=(1000, 4))
    y = mean + sd * inputs[:, 0]
    model = gpunn.MLPRegressor(random_state=0).fit(inputs[:500], y[:500])
    assert model.score(inputs[500:], y[500:]) > 0.95


def test_auto_keeps_hubers_threshold_in_the_targets_units():
    y = np.where(np.arange(80) < 8, 1e6, 5e3 + 100 * Y)
    options = {"loss": "huber", "hidden_layer_sizes": (), "solver": "lbfgs", "max_iter": 200, "tol": 1e-9}
    assert abs(regressor(huber_delta=100, **options).fit(0 * X, y).predict(0 * X)[0] - 5e3) < 100


@pytest.mark.parametrize("loss", ["squared_error", "poisson", relative], ids=str)
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_the_weights_alone_give_the_predictions(loss, precision):
    source = regressor(loss=loss, precision=precision).fit(RAW, PRICES)
    expected, tolerance = source.predict(RAW), 1e-5 if precision == "float32" else 1e-10
    assert_close(
        np.exp(by_formula(source, RAW)) if loss == "poisson" else by_formula(source, RAW), expected, tolerance
    )
    copies = [clone(source), clone(source).fit(RAW[:40] + 50, 2 * PRICES[:40])]
    for one in copies:
        one.coefs_, one.intercepts_ = source.coefs_, source.intercepts_
    copies += [
        gpunn.from_sklearn(source.to_sklearn()),
        gpunn.Network.from_theta(source.network_.theta, loss=loss),
    ]
    for one in copies:
        assert_close(one.predict(RAW).ravel(), expected, 1e-5)


def test_the_scaling_may_be_copied_too_in_any_order():
    source = regressor().fit(RAW, PRICES)
    assert_close(list(source.scaling_), [RAW.mean(0), RAW.std(0), PRICES.mean()[None], PRICES.std()[None]])
    for order in itertools.permutations(["coefs_", "intercepts_", "scaling_"]):
        other = clone(source)
        for name in order:
            setattr(other, name, getattr(source, name))
        assert_close(pickle.loads(pickle.dumps(other)).predict(RAW), source.predict(RAW))
        assert_close(list(other.scaling_), list(source.scaling_))
    with pytest.raises(ValueError, match="read-only"):
        source.scaling_.input_mean[0] = 0
    with pytest.raises(ValueError, match="has 4 inputs"):
        source.scaling_ = np.zeros(2), np.ones(2)
    assert not hasattr(regressor(), "scaling_")
    unfitted = regressor(batch_size="auto")
    unfitted.scaling_ = source.scaling_
    assert_close(list(unfitted.partial_fit(RAW[:1], PRICES[:1]).scaling_), list(source.scaling_))


@pytest.mark.parametrize(
    "options", [{}, {"embedding": 2, "layer_norm": True}, {"hidden_layer_sizes": ()}], ids=str
)
def test_another_scaling_changes_neither_the_predictions_nor_the_weights(options):
    model = regressor(weight_averaging=0.5, learning_rate_init=0.1, **options).fit(RAW, PRICES)
    expected, theta = model.predict(RAW), copy.deepcopy(model.network_.theta)
    for scaling in ((RAW[0], np.full(4, 7.0), PRICES[:1], [50.0]), None):
        model.scaling_ = scaling
        assert_close(model.predict(RAW), expected)
        assert_close(model.network_.theta, theta, 1e-9)


def test_an_edit_is_in_the_datas_units_and_lasts():
    model = regressor(batch_size="auto").fit(RAW, PRICES)
    held, before = model.coefs_[0], model.predict(RAW)
    model.intercepts_[-1] += 1000
    assert_close(model.predict(RAW), before + 1000)
    held[2] = 0
    assert_close(model.input_gradients(RAW)[:, 2], np.zeros(80))
    assert_close(by_formula(model.partial_fit(RAW, PRICES), RAW), model.predict(RAW))
    assert held is model.coefs_[0] and held[2].any()


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_an_edit_outlasts_a_fit_that_fails(method):
    model = regressor(warm_start=True).fit(RAW, PRICES)
    model.coefs_[0][1] = 0
    with pytest.raises(ValueError, match="NaN"):
        getattr(model, method)(RAW, PRICES * np.nan)
    assert not model.coefs_[0][1].any()
    assert_close(model.predict(RAW), by_formula(model, RAW))


def test_a_failed_fit_restores_the_arrays_that_the_user_holds():
    def edit_and_fail(model):
        model.coefs_[0][1] = 0
        raise KeyError

    model = regressor(warm_start=True).fit(RAW, PRICES)
    held, before, expected = model.coefs_, copy.deepcopy(model.coefs_), model.predict(RAW)
    with pytest.raises(KeyError):
        model.fit(RAW, PRICES, callback=edit_and_fail)
    assert_close(held[0], before[0], 0)
    assert_close(model.predict(RAW), expected, 0)


def test_an_edit_that_is_refused_can_be_undone():
    model = regressor().fit(RAW, PRICES)
    weight, expected = model.coefs_[0][0, 0], model.predict(RAW)
    model.coefs_[0][0, 0] = np.nan
    with pytest.raises(ValueError, match="Give finite weights"):
        model.predict(RAW)
    model.coefs_[0][0, 0] = weight
    assert_close(model.predict(RAW), expected)


def test_a_scaling_assigned_to_a_new_network_is_scaling_by_hand():
    net, by_hand, given = (
        gpunn.Network([4, 6, 1], loss="squared_error", random_state=seed, precision="float64", device="cpu")
        for seed in (0, 0, 1)
    )
    given.theta = by_hand.theta
    net.scaling_ = given.scaling_ = np.full(4, 500), [100, 10, 1000, 1], [3e5], [1e4]
    assert_close(given.predict(RAW), by_hand.predict(RAW))
    net.fit(RAW, PRICES, epochs=3)
    by_hand.fit(X, Y, epochs=3)
    assert_close(net.predict(RAW), 3e5 + 1e4 * by_hand.predict(X), 1e-9)


def test_a_new_head_adopts_a_scaling_only_while_its_weights_are_random():
    source = regressor(learning_rate_init=1e-300).fit(RAW, PRICES)
    given, scaled = source.with_new_head(1), source.with_new_head(1)
    given.coefs_, given.intercepts_ = source.coefs_, source.intercepts_
    assert_close(given.fit(RAW, PRICES).predict(RAW), source.predict(RAW), 1e-9)
    scaled.scaling_ = source.scaling_
    assert_close(scaled.predict(RAW), source.with_new_head(1).fit(RAW, PRICES).predict(RAW), 1e-9)


def test_an_output_activation_bounds_a_warm_start_from_scaled_targets():
    model = regressor(warm_start=True).fit(RAW, Y > 0)
    logits = model.predict(RAW)
    model.set_params(output_activation="sigmoid", learning_rate_init=1e-300).fit(RAW, Y > 0)
    assert_close(model.predict(RAW), 1 / (1 + np.exp(-logits)), 1e-9)


@pytest.mark.parametrize("seed", range(8, 12))
def test_a_users_loss_learns_from_single_rows(seed):
    squared = gpunn.Loss(lambda u, t: ((u - t) ** 2 / 2, u - t))
    model = regressor(loss=squared, batch_size="auto", learning_rate_init=0.02, engine="eager")
    for row in np.random.default_rng(seed).integers(80, size=(100, 1)):
        model.partial_fit(RAW[row], PRICES[row])
    assert model.score(RAW, PRICES) > 0.6


def test_copied_weights_train_on():
    source, other = (
        regressor(max_iter=60, learning_rate_init=0.02).fit(RAW, PRICES),
        regressor(warm_start=True),
    )
    other.coefs_, other.intercepts_ = source.coefs_, source.intercepts_
    for one in (other, gpunn.from_sklearn(source.to_sklearn()).set_params(learning_rate_init=0.001)):
        assert one.scaling_ is None
        assert copy.deepcopy(one).partial_fit(RAW, PRICES).score(RAW, PRICES) > 0.95
        assert one.set_params(warm_start=True).fit(RAW, PRICES).score(RAW, PRICES) > 0.95


def test_large_means_keep_their_digits():
    inputs, y = X + np.array([1.7e9, 0, 0, 0]), Y + 1.7e9
    source = regressor(precision="float32").fit(inputs, y)
    expected, other = by_formula(source, inputs) - 1.7e9, clone(source)
    other.coefs_, other.intercepts_ = source.coefs_, source.intercepts_
    for one in (source, other, gpunn.Network.from_theta(source.network_.theta, loss="huber")):
        assert_close(one.predict(inputs).ravel() - 1.7e9, expected, 1e-5)
    narrow = regressor(precision="float32").fit(X.astype(np.float32), y)
    assert_close(narrow.predict(X.astype(np.float32)) - 1.7e9, by_formula(narrow, X) - 1.7e9, 1e-5)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", relative], ids=str)
def test_backward_gives_the_gradient_by_the_visible_weights(loss):
    net = regressor(loss=loss, activation="tanh").fit(RAW, PRICES).network_
    result, theta = net.backward(RAW, PRICES), copy.deepcopy(net.theta)
    assert_close(net.forward(RAW).u[-1], net.forward(RAW).h[0] @ theta[1][:, 1:].T + theta[1][:, 0])
    assert_close(result.delta[-1].mean(axis=0) / result.gradients[-1][:, 0], [1])
    assert gpunn.check_gradients(net, RAW, PRICES) < 1e-6
    for layer, place in ((0, (1, 3)), (0, (2, 0)), (1, (0, 2))):
        step, losses = 1e-6 * abs(theta[layer][place]), []
        for sign in (1, -1):
            net.theta = theta
            net.theta[layer][place] += sign * step
            losses.append(net.backward(RAW, PRICES).loss)
        assert_close((losses[0] - losses[1]) / (2 * step) / result.gradients[layer][place], 1, 1e-4)


def test_a_networks_new_head_scales_its_targets():
    net = regressor().fit(RAW, PRICES).network_.with_new_head(1)
    net.fit(RAW, -PRICES, 100, 32, gpunn.Adam(0.02))
    assert r2_score(-PRICES, net.predict(RAW)) > 0.9


def test_a_users_loss_sees_the_datas_own_units_on_every_engine(placement):
    options = {"loss": relative, "max_iter": 1, "batch_size": 40, "learning_rate_init": 1e-12, "alpha": 0}
    model = regressor(**options, **placement).fit(RAW, PRICES, X_val=RAW, y_val=PRICES)
    expected = np.mean((model.predict(RAW) / PRICES - 1) ** 2)
    assert_close(np.array([model.loss_, *model.validation_loss_curve_]) / expected, [1, 1], 1e-6)
    assert_close(model.validation_scores_, [model.score(RAW, PRICES)])
    stacks = [
        gpunn.MLPEnsembleRegressor(regressor(loss=relative, early_stopping=True, **where), 2).fit(RAW, PRICES)
        for where in (placement, {"engine": "eager"})
    ]
    assert_close(stacks[0].predict(RAW), stacks[1].predict(RAW))


@pytest.mark.parametrize("solver", ["adam", "sgd", "lbfgs"])
@pytest.mark.parametrize("unit", [1e-9, 1e5])
def test_a_users_loss_learns_targets_of_any_size(solver, unit):
    squares = gpunn.Loss(lambda u, t: ((u - t) ** 2, 2 * (u - t)))
    model = regressor(loss=squares, solver=solver, max_iter=100, learning_rate_init=0.02, engine="eager")
    assert model.fit(X, unit * (Y + 9)).score(X, unit * (Y + 9)) > 0.98


def _stream(fault):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 3)) * [1000, 1, 0.001] + [5000, 0, 0]
    if fault in ("constant column", "well scaled until a column varies", "nearly constant column"):
        x = np.c_[rng.normal(size=(3000, 2)), (rng.random(3000) < 0.1) * rng.uniform(0, 5e4, 3000)]
        x[:200, 2], x[5, 2] = 0, 5 * (fault == "nearly constant column")
    if fault == "clock":
        x[:, 0] = 1.7e9 + np.arange(3000) ** 2
    signal = (x / x.std(axis=0))[:, 1:].sum(axis=1)
    y = np.c_[signal, signal if fault.startswith("well") else 1e5 + 1e4 * signal]
    if fault in ("no target", "constant target"):
        y[:100, 1] = np.nan if fault == "no target" else 0
    return x, y


FAULTS = ["one row", "no target", "constant target", "clock", "constant column", "nearly constant column"]


@pytest.mark.parametrize("fault", [*FAULTS, "well scaled until a column varies"])
def test_a_stream_makes_up_for_what_its_first_batch_lacks(fault):
    x, y = _stream(fault)
    model = regressor(
        hidden_layer_sizes=32,
        batch_size="auto",
        learning_rate_init=0.01,
        missing_targets="ignore",
        engine="eager",
    )
    cuts = [*range(0, 40 if fault == "one row" else 1), *range(40, 2801, 20)]
    for start, stop in itertools.pairwise(cuts):
        model = pickle.loads(pickle.dumps(model)) if start == 60 else model
        model.partial_fit(x[start:stop], y[start:stop])
    assert model.score(x[2800:], y[2800:]) > 0.9


def test_a_streams_column_keeps_what_was_learned_when_an_outlier_rescales_it():
    model = regressor(batch_size="auto", learning_rate_init=1e-12).partial_fit(
        np.tile(RAW, (3, 1)), np.tile(PRICES, 3)
    )
    before, scale = model.predict(RAW), model.scaling_.input_scale
    model.partial_fit(RAW[:1] * [1e4, 1, 1, 1], PRICES[:1])
    assert model.scaling_.input_scale[0] > 100 * scale[0]
    assert_close(model.predict(RAW), before, 1e-8)
