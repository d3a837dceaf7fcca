"""`with_new_head` keeps the hidden layers for another task."""

import numpy as np
import pytest

import gpunn
from tests.support import REFERENCE, assert_close, problem

X, LABELS = problem(64, 3, 3, "cross_entropy")
Y = 5 + 2 * X[:, 0] + X[:, 1] * X[:, 2]
BASE = {"hidden_layer_sizes": (5, 5), "max_iter": 4, "batch_size": 16, "learning_rate_init": 0.02}
BASE |= {"precision": "float64", "random_state": 0, **REFERENCE}


def regressor(**changes):
    return gpunn.MLPRegressor(**BASE | changes)


def classifier(**changes):
    return gpunn.MLPClassifier(**BASE | changes)


@pytest.mark.parametrize("classes", [["no", "yes"], ["a", "b", "c", "d"], 5])
def test_a_new_head_keeps_the_hidden_layers(classes, tmp_path):
    source = classifier(standardize=True, **{"embedding": 2, "layer_norm": True, "residual": True}).fit(
        X, LABELS
    )
    before, hidden = source.predict_proba(X), source.hidden_features(X)
    source.with_new_head(classes).save(tmp_path / "model")
    y = np.resize(np.arange(classes) if classes == 5 else classes, 40)
    tuned = gpunn.load(tmp_path / "model").set_params(frozen_layers=2)
    untrained = tuned.predict_proba(X)
    assert tuned.fit(X[:40] + 1, y).classes_.tolist() == np.unique(y).tolist()
    assert_close(tuned.hidden_features(X), hidden, 0)
    assert np.abs(tuned.predict_proba(X) - untrained).max() > 1e-3
    assert_close(source.predict_proba(X), before, 0)


def test_a_regressors_new_head_learns_the_scale_of_its_targets():
    source, y = gpunn.MLPEnsembleRegressor(regressor(standardize=True), 2).fit(X, Y), 1e3 * X[:, :2] + 7e4
    tuned = source.with_new_head(2).set_params(estimator__frozen_layers=2).fit(X, y).fit(X, y + 1)
    for old, new in zip(source.estimators_, tuned.estimators_, strict=True):
        assert_close(new.hidden_features(X), old.hidden_features(X), 0)
        assert_close(new.scaling_.target_mean, y.mean(axis=0))


def test_a_networks_new_head_may_have_another_loss():
    net = gpunn.Network([3, 4, 3], layer_norm=True, random_state=0, **REFERENCE)
    net.fit(X, LABELS, 2)
    tuned = net.with_new_head(1, loss="squared_error", frozen_layers=1)
    losses = tuned.fit(X, Y, 5, optimizer=gpunn.Adam(0.1)).loss
    assert losses[-1] < losses[0]
    assert_close(tuned.forward(X).h[0], net.forward(X).h[0], 0)
    assert net.with_new_head(["a", "b"]).layer_sizes == (3, 4, 2)
