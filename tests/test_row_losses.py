"""`RowLoss`: its checks, its gradients on every engine, what it learns, and its stored forms."""

import pickle

import numpy as np
import pytest
from scipy import special

import gpunn
from tests.row_losses import ORACLES, data_for, mixture, normal, reinforce, weibull
from tests.support import REFERENCE, assert_close

EACH = pytest.mark.parametrize("loss", ORACLES, ids=lambda loss: loss.name)


def network(loss, **options):
    options = {"precision": "float64", "random_state": 0} | REFERENCE | options
    return gpunn.Network([2, 5, loss._outputs], "tanh", loss, **options)


def regressor(loss, **options):
    settings = {"learning_rate": "cosine", "learning_rate_init": 0.02, "max_iter": 40, "batch_size": 100}
    return gpunn.MLPRegressor(loss, (16,), "tanh", random_state=0, **settings | REFERENCE | options)


def fitted(model, X, T):
    return model.fit(X, T[:, 0] if T.shape[1] == 1 else T)


@EACH
def test_loss_and_gradients(loss):
    net, (X, T) = network(loss), data_for(loss, 20)
    assert_close(net.backward(X, T).loss, ORACLES[loss](net.forward(X).u[-1], T).mean())
    assert gpunn.check_gradients(net, X, T) < 1e-7


@pytest.mark.parametrize("scaled", [False, True])
def test_every_engine_agrees(placement, scaled):
    loss = weibull if scaled else reinforce
    (X, T), nets = data_for(loss, 21), [network(loss, **one) for one in (placement, REFERENCE)]
    for net in nets:
        if scaled:
            net.scaling_ = [0.1, 0.2], [2, 3], [1, -1], [0.5, 2]
        net.fit(X, T, 2, 8, sample_weight=np.arange(21) % 3, X_val=X, y_val=T)
    assert nets[0].engine_ == placement["engine"]
    assert_close(nets[0].theta, nets[1].theta)
    assert_close(nets[0].predict(X), nets[1].predict(X))
    for curve in ("loss", "validation_loss", "validation_score"):
        assert_close(*(getattr(net.history_, curve) for net in nets))


@pytest.mark.parametrize(("shift", "scale"), [(500, 50), (3e6, 1e4), (0, 1e-6)])
def test_a_gaussian_and_a_mixture_are_learned_in_any_units(shift, scale):
    X, T = data_for(normal, 1000)
    model = fitted(regressor(normal), X, shift + scale * T)
    mean, log_sd = model.predict(X).T
    assert np.abs((mean - shift) / scale - 2 * X[:, 0]).mean() < 0.05
    assert np.abs(log_sd - np.log(scale * 0.3) - X[:, 0]).mean() < 0.1
    by_hand = np.tanh(X @ model.coefs_[0] + model.intercepts_[0]) @ model.coefs_[1] + model.intercepts_[1]
    assert_close((by_hand - [shift, 0]) / [scale, 1], np.c_[(mean - shift) / scale, log_sd], 1e-4)

    X, T = data_for(mixture, 1000)
    u = fitted(regressor(mixture), X, shift + scale * T).network_.forward(X).u[-1]
    modes = (np.sort(u[:, 1:3], axis=1) - shift) / scale
    assert np.abs(modes - X[:, :1] - [-2, 2]).mean() < 0.1


@pytest.mark.parametrize("unit", [1, 86_400])
def test_censored_lifetimes_are_not_taken_for_whole_ones(unit):
    X, T = data_for(weibull, 2000)
    model = regressor(weibull, max_iter=20).fit(X, T * [unit, 1])
    assert T[:, 1].mean() < 0.6
    assert np.abs(np.log(model.predict(X) / unit) - X[:, 0]).mean() < 0.06


@pytest.mark.parametrize("unit", [1, 1e4])
def test_a_policy_learns_from_negative_advantages(unit):
    X, T = data_for(reinforce, 600)
    model = regressor(reinforce, max_iter=30).fit(X * unit, T * [1, 1, 1, unit])
    chances = special.softmax(model.predict(X * unit), axis=1)
    assert chances[np.arange(600), (X[:, 0] > 0).astype(int)].mean() > 0.9
    assert not model.scaling_.target_mean.any()  # the loss has no best constant, so no action starts ahead


def test_a_value_beside_a_policy_is_scaled_though_the_logits_are_not():
    @gpunn.RowLoss(outputs=4, targets=5)
    def actor_and_critic(u, t):
        loss, delta = reinforce(u[:3], t[:4])
        return loss + ((u[3] - t[4]) / 1e4) ** 2, [*delta, 2e-8 * (u[3] - t[4])]

    X, T = data_for(reinforce, 600)
    model, returns = regressor(actor_and_critic).set_params(hidden_layer_sizes=()), 5e4 + 1e4 * X[:, 1]
    assert np.abs(model.fit(X, np.c_[T, returns]).predict(X)[:, 3] - returns).mean() < 10
    assert not model.scaling_.target_mean[:3].any()


def test_a_constant_target_is_found():
    X, _ = data_for(normal, 100)
    assert np.abs(regressor(normal).fit(X, np.full(100, 5e4)).predict(X)[:, 0] - 5e4).max() < 1


@pytest.mark.parametrize(("rows", "shift", "scale"), [(1, 3e6, 1e4), (20, 3e6, 1e4), (20, 0, 1e-6)])
def test_a_stream_finds_its_units(rows, shift, scale):
    X, T = data_for(normal, 1500 if rows == 1 else 6000)
    model = regressor(normal, learning_rate="constant", learning_rate_init=0.005, batch_size="auto")
    for start in range(0, len(X), rows):
        model.partial_fit(X[start : start + rows], shift + scale * T[start : start + rows, 0])
    mean, log_sd = model.predict(X).T
    assert np.abs((mean - shift) / scale - 2 * X[:, 0]).mean() < 0.2
    assert np.abs(log_sd - np.log(scale * 0.3) - X[:, 0]).mean() < 0.35


@EACH
def test_the_score_is_the_validation_score(loss):
    X, T = data_for(loss, 60)
    y = T[:, 0] if T.shape[1] == 1 else T
    model = regressor(loss, max_iter=2, batch_size=20, precision="float64", standardize=True)
    model.fit(X, y, X_val=X, y_val=y)
    if loss in (normal, reinforce):
        expected = -ORACLES[loss](model.predict(X), T).mean()
    else:
        expected = 1 - np.mean((model.predict(X) - T[:, 0]) ** 2) / T[:, 0].var()
    assert_close([model.score(X, y), model.validation_scores_[-1]], [expected] * 2)


def test_a_row_with_a_missing_target_adds_nothing():
    (X, T), net = data_for(weibull, 10), network(weibull, missing_targets="ignore")
    T[0, 1] = np.nan
    assert_close(net.backward(X, T).gradients, [0.9 * g for g in net.backward(X[1:], T[1:]).gradients])


def test_stored_forms_and_changed_variables(tmp_path):
    cost = 1

    @gpunn.RowLoss(outputs=2, targets=2, prediction=lambda u: [cost * u[0], u[1]])
    def weighted(u, t):
        a, b = u[0] - t[0], u[1] - t[1]
        return cost * a * a + b * b, [2 * cost * a, 2 * b]

    X, T = data_for(weibull, 100)
    model = regressor(weighted, max_iter=2).fit(X, T)
    model.save(tmp_path / "model")
    for copy in (gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert type(copy.loss) is gpunn.RowLoss
        assert copy.loss == weighted
        assert np.array_equal(copy.predict(X), model.predict(X))
        assert np.array_equal(copy.fit(X, T).predict(X), model.predict(X))
    before, cost = model.predict(X), 5
    assert np.array_equal(model.predict(X), before)
    copy = pickle.loads(pickle.dumps(model))
    assert np.array_equal(copy.fit(X, T).predict(X), model.fit(X, T).predict(X))
    assert_close(model.predict(X), model.network_.forward(X).u[-1] * [5, 1], 1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u, t: (u[0] ** 2 + u[1] ** 2, [2 * u[0], u[1]]), r"by u\[1\] is wrong.*entry 1 of the list"),
        (lambda u, t: (u[0] ** 2, [2 * u[0]]), "a list of 2 derivatives"),
        (lambda u, t: ([u[0], u[1]], [1, 1]), "Add up the row's terms"),
        (lambda u, t: (t[0], [0, 0]), "does not depend on u"),
        (lambda u, t: (u[0] * t[1], [t[1], 0]), "u is a tuple of 2 arrays.*t one of 1"),
        (lambda u, t: (u[:, 0], [1, 0]), "u is a tuple of 2 arrays"),
    ],
)
def test_a_wrong_function_is_refused(function, message):
    with pytest.raises(ValueError, match=message):
        gpunn.RowLoss(function, outputs=2, targets=1)


def test_refusals_that_need_a_model():
    X, T = data_for(reinforce, 100)
    with pytest.raises(ValueError, match=r"derivative by u\[0\] is wrong"):
        network(reinforce).fit(X, T + np.eye(4)[0])  # the actions are no longer one-hot
    with pytest.raises(ValueError, match=r"has outputs=3, and the network has 6"):
        gpunn.Network([2, 6], loss=reinforce)
    with pytest.raises(ValueError, match=r"has targets=4. Give \(100, 4\)"):
        network(reinforce).fit(X, T[:, :3])
    with pytest.raises(ValueError, match=r"y has 3 columns, but RowLoss\(reinforce\) has targets=4"):
        regressor(reinforce).fit(X, T[:, :3])
    with pytest.raises(ValueError, match="not for a table model"):
        gpunn.TabularRegressor(loss=normal).fit(X, T[:, 3])
    with pytest.raises(ValueError, match=r"outputs=65 .* from 1 to 64"):
        gpunn.RowLoss(normal, outputs=65, targets=1)


@pytest.mark.parametrize("function", [lambda u, t: (u[0] - t, 1), lambda u, t: (np.sum(u - t), 1)])
def test_a_loss_that_mixes_outputs_is_pointed_to_it(function):
    with pytest.raises(ValueError, match=r"use gpunn\.RowLoss"):
        gpunn.Loss(function)
