"""What a fitted MLP gives besides `predict`, and how it predicts one row, in bulk and in threads."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpunn
from gpunn.engines.numba import rules
from gpunn.engines.numba.engine import CompiledPass
from tests.estimators.small import (
    LABELS,
    SIGNAL,
    X,
    Y,
    classifier,
    regressor,
)
from tests.support import assert_close


def test_hidden_features(device):
    model = classifier(hidden_layer_sizes=(5, 3), activation=["tanh", "relu"], device=device).fit(X, LABELS)
    first = np.tanh(X @ model.coefs_[0] + model.intercepts_[0])
    assert_close(model.hidden_features(X, layer=0), first)
    assert_close(model.hidden_features(X), np.maximum(first @ model.coefs_[1] + model.intercepts_[1], 0))
    with pytest.raises(ValueError, match="layer=2 is not one of the 2 hidden layers"):
        model.hidden_features(X, 2)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression", "poisson"])
def test_input_gradients_match_central_differences(kind, device):
    options, raw = {"activation": "silu", "standardize": True, "device": device}, X * [1, 2, 3, 4]
    if kind in ("regression", "poisson"):
        model = regressor(loss="poisson" if kind == "poisson" else "huber", **options)
        output = model.fit(raw, 3 * np.exp(SIGNAL if kind == "poisson" else Y)).predict
    else:
        model = classifier(**options).fit(
            raw, {"binary": LABELS > 0, "multiclass": LABELS, "multilabel": SIGNAL > 0}[kind]
        )
        output = (lambda x: model.predict_proba(x)[:, 1]) if kind == "binary" else model.predict_proba
    slopes = [(output(raw[:5] + step) - output(raw[:5] - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    assert_close(model.input_gradients(raw[:5]), np.stack(slopes, axis=-1), 1e-8)


def test_log_probabilities_stay_finite():
    for labels in (LABELS, LABELS > 0):
        logs = classifier(precision="float32").fit(X, labels).predict_log_proba(X * 1e5)
        assert np.isfinite(logs).all()
        assert logs.min() < -1000


def test_threads_predict_with_one_model():
    model = classifier().fit(X, LABELS)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(model.predict_proba, X[:, None].repeat(20, axis=0)))
    assert_close(np.concatenate(rows)[::20], model.predict_proba(X))


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_rows_predicted_one_at_a_time_are_those_of_a_batch(method):
    predict = getattr(classifier(standardize=True, precision="float64").fit(X, LABELS), method)
    assert_close(np.concatenate([predict(row[None]) for row in X]), predict(X))


@pytest.mark.parametrize("rows", [1, 3])
def test_the_row_that_is_infinite_or_overflows_is_named(rows):
    model, x = classifier(activation="identity", precision="float64").fit(X, LABELS), X[:rows].copy()
    model.coefs_[0] *= 1e10
    x[-1] = 1e305
    with pytest.raises(ValueError, match=f"row {rows - 1} is not finite"):
        model.predict(x)
    x[-1, 2] = np.inf
    with pytest.raises(ValueError, match=f"row {rows - 1}, column 2"):
        model.predict(x)


def test_a_prediction_beside_partial_fit_sees_whole_weights():
    model = regressor(hidden_layer_sizes=(100, 100), batch_size="auto", engine="eager").partial_fit(X, Y)
    held = model.coefs_  # the arrays that the user holds are updated too
    whole, seen, stop = {model.predict(X[:2]).tobytes()}, set(), threading.Event()

    def serve():
        while not stop.is_set():
            seen.add(model.predict(X[:2]).tobytes())

    with ThreadPoolExecutor(1) as pool:
        serving = pool.submit(serve)
        try:
            whole |= {model.partial_fit(X, Y).predict(X[:2]).tobytes() for _ in range(150)}
        finally:
            stop.set()
        serving.result()
    assert len(seen) > 1 and seen <= whole
    assert held is model.coefs_


@pytest.mark.parametrize("members", [1, 3])
@pytest.mark.parametrize(
    "form", [np.ascontiguousarray, np.asfortranarray, lambda x: x[::-1]], ids=["C", "F", "reversed"]
)
def test_a_large_prediction_runs_on_the_compiled_engine_with_the_same_results(members, form, monkeypatch):
    member = classifier(standardize=True, engine="eager", layer_norm=True)
    model = gpunn.MLPEnsembleClassifier(member, members).fit(X, LABELS)
    rows = form(np.random.default_rng(0).normal(size=(1300, 4)))
    expected, chunks, run = model.predict_proba(rows), [], CompiledPass.run
    monkeypatch.setattr(CompiledPass, "run", lambda self, x: chunks.append(len(x)) or run(self, x))
    monkeypatch.setattr("gpunn.engines.numba.rules._LOADING_FLOPS", 1e6)
    monkeypatch.setattr("gpunn.training.predictor._COMPILED_VALUES", 4096 * members)
    model.set_params(estimator__engine="auto")
    assert_close(model.predict_proba(rows), expected, 1e-12)
    model.predict(rows[:100])
    assert chunks == [512, 512, 276]


def test_an_ensemble_follows_an_edit_to_one_member():
    model = gpunn.MLPEnsembleRegressor(regressor(standardize=True), 4).fit(X, Y)
    before = model.predict(X[:1])
    model.estimators_[2].intercepts_[-1] += 8
    assert_close(model.predict(X[:1]), before + 2)


def test_a_shallow_copys_weights_are_its_own():
    rows = np.random.default_rng(0).normal(size=(40, 3))
    model = gpunn.MLPRegressor(hidden_layer_sizes=(4,), random_state=0).partial_fit(rows, rows[:, 0])
    before, edited, trained = model.predict(rows), copy.copy(model), copy.copy(model)
    edited.coefs_ = [0 * weights for weights in model.coefs_]
    trained.partial_fit(rows, rows[:, 0])
    assert np.ptp(edited.predict(rows)) == 0 and (trained.predict(rows) != before).any()
    assert (model.predict(rows) == before).all() and len(model.loss_curve_) == 1


def test_a_networks_engine_is_obeyed_with_return_std(monkeypatch):
    asked = []
    monkeypatch.setattr(rules, "predicts", lambda X, engine, weights: asked.append(engine))
    net = gpunn.Network([2, 2], loss="gaussian", engine="eager", device="cpu")
    net.predict(np.ones((5, 2)), return_std=True)
    assert asked == ["eager"]
