"""Every kind of fit runs a user's function as it is now, and a fitted model keeps the one it trained with."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

import gpunn
from tests.support import REFERENCE, assert_close, problem

X, T = problem(60, 2, 1, "squared_error")
Y = T[:, 0]
SMALL = {"hidden_layer_sizes": (4,), "max_iter": 3, "random_state": 0, **REFERENCE}


def functions(variables):
    def shortfall(u, t):
        weight = np.where(u < t, variables["cost"], 1)
        return weight * (u - t) ** 2, 2 * weight * (u - t)

    def leaky(u):
        slope = np.where(u < 0, 1 / variables["cost"], 1)
        return slope * u, slope

    return gpunn.Loss(shortfall), gpunn.Activation(leaky)


def mlp(loss, activation):
    return gpunn.MLPRegressor(loss, activation=[activation], output_activation=activation, **SMALL)


MODELS = {
    "network": lambda loss, activation: gpunn.Network([2, 4, 1], activation, loss, 0.0, 0, **REFERENCE),
    "mlp": mlp,
    "ensemble": lambda *both: gpunn.MLPEnsembleRegressor(mlp(*both), 2),
    "search": lambda *both: gpunn.MLPSearchCV(mlp(*both), {"alpha": [0.1]}, cv=2),
    "table": lambda loss, _: gpunn.TabularRegressor(loss=loss, effort="fast", random_state=0, device="cpu"),
}


def fitted(model):
    model.fit(X, Y)
    return model


@pytest.mark.parametrize("kind", MODELS)
def test_a_fit_follows_a_changed_variable_and_a_fitted_model_does_not(kind):
    variables = {"cost": 2.0}
    both = functions(variables)
    earlier, unfitted = fitted(MODELS[kind](*both)), MODELS[kind](*both)
    before = earlier.predict(X)
    variables["cost"] = 20.0
    expected = fitted(MODELS[kind](*functions({"cost": 20.0}))).predict(X)
    assert np.abs(expected - before).max() > 0.01
    for model in (pickle.loads(pickle.dumps(unfitted)), unfitted):
        assert_close(fitted(model).predict(X), expected, 0)
    for model in (earlier, pickle.loads(pickle.dumps(earlier))):
        assert_close(model.predict(X), before, 0)


@pytest.mark.parametrize("kind", ["mlp", "ensemble"])
def test_a_file_holds_the_functions_that_the_model_was_trained_with(kind, tmp_path):
    variables = {"cost": 2.0}
    model = MODELS[kind](*functions(variables))
    variables["cost"] = 20.0
    fitted(model)
    variables["cost"] = 5.0
    model.save(tmp_path / "model")
    loaded = gpunn.load(tmp_path / "model")
    for twin in (loaded, fitted(clone(loaded))):
        assert_close(twin.predict(X), model.predict(X), 0)


def test_a_stream_follows_a_changed_variable():
    variables = {"cost": 2.0}
    model, twin = mlp(*functions(variables)), mlp(*functions({"cost": 2.0}))
    for _ in range(3):
        model.partial_fit(X, Y), twin.partial_fit(X, Y)
    variables["cost"], (loss, activation) = 20.0, functions({"cost": 20.0})
    twin.set_params(loss=loss, activation=[activation], output_activation=activation)
    assert_close(model.partial_fit(X, Y).predict(X), twin.partial_fit(X, Y).predict(X), 0)


@pytest.mark.parametrize("kind", ["network", "mlp", "ensemble", "table"])
def test_a_derivative_is_checked_on_the_targets_of_the_fit(kind):
    @gpunn.Loss
    def huber(u, t):  # the sign is missing
        error, near = u - t, abs(u - t) < 100
        return np.where(near, error**2 / 2, 100 * (abs(error) - 50)), np.where(near, error, 100)

    with pytest.raises(ValueError, match="'huber' cannot be used: its derivative is wrong"):
        MODELS[kind](huber, "relu").fit(X, 1000 + 300 * Y)
