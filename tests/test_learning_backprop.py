"""For a reader who derives backprop: every parameter's gradient, and a check of the reader's own."""

import numpy as np
import pytest

import gpunn
from tests.support import REFERENCE, assert_close

X, T = np.random.default_rng(0).normal(size=(2, 7, 2))


def network(**options):
    return gpunn.Network([2, 3, 2], "tanh", "squared_error", 0, 0, precision="float64", **REFERENCE | options)


def test_backward_gives_every_parameters_gradient(device):
    net = network(embedding=2, layer_norm=True, device=device)
    net.fit(X, T, 1, optimizer=gpunn.SGD(0.1))  # so that the embedding's amplitudes are not 0
    before, gradients = net.named_parameters(), net.backward(X, T).named_gradients
    net.fit(X, T, 1, optimizer=gpunn.SGD(1.0))
    assert {"theta_1", "theta_2", "gain_1", "shift_1", "frequency"} < set(before) == set(gradients)
    for name, after in net.named_parameters().items():
        assert_close(gradients[name], before[name] - after)


def test_the_readers_own_gradients_are_checked():
    net, ones = network(), np.ones((7, 1))
    h = np.tanh(np.c_[ones, X] @ net.theta[0].T)
    last = 2 * (np.c_[ones, h] @ net.theta[1].T - T)
    error = last @ net.theta[1][:, 1:]
    right = [(error * (1 - h * h)).T @ np.c_[ones, X] / 7, last.T @ np.c_[ones, h] / 7]
    wrong = [error.T @ np.c_[ones, X] / 7, right[1]]
    assert gpunn.check_gradients(net, X, T, right) < 1e-8
    assert gpunn.check_gradients(net, X, T, wrong) > 0.1
    assert gpunn.check_gradients(net, X, T, {"theta_2": wrong[1]}) < 1e-8
    assert_close(gpunn.check_gradients(net, X, T, [0 * g for g in right]), 1)
    for given, message in [
        (right[:1], "a list of 2 matrices"),
        ({"gain_1": right[0]}, "Use one of: 'theta_1', 'theta_2'"),
        ([right[0][:, 1:], right[1]], r"Give \(3, 3\), with the biases in column 0"),
        ([right[0] * np.nan, right[1]], "contains NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpunn.check_gradients(net, X, T, given)


def test_given_gradients_are_by_the_weights_that_users_see():
    wide, missing = 1e6 + X * [1e4, 1e5], np.r_[[[np.nan] * 2], 1e4 * T[1:]]
    options = {"embedding": 1, "missing_targets": "ignore", "learning_rate": "cosine", "precision": "float64"}
    model = gpunn.MLPRegressor(
        hidden_layer_sizes=3, activation="tanh", random_state=0, **options, **REFERENCE
    )
    net = model.set_params(max_iter=5).fit(wide, missing).network_
    for name, gradient in net.backward(wide, missing).named_gradients.items():
        assert gpunn.check_gradients(net, wide, missing, {name: gradient}) < 1e-6, name
