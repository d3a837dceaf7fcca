"""In float64, `Network` and the MLPs give the numbers that the release of format version 2 gave.

saved/2/numbers.json holds what that release returned for each case here. It is never written again.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import gpunn
from tests.support import assert_close

rng = np.random.default_rng(0)
X, WEIGHTS = rng.normal(size=(90, 4)), rng.uniform(0.5, 2, 90)
Y = np.c_[np.sin(X[:, 0]) + X[:, 1], X[:, 2] * X[:, 3]]
LABELS, RAW = np.array(["a", "b", "c"])[X[:, :3].argmax(axis=1)], 500 + 100 * X
USUAL = {"precision": "float64", "random_state": 0, "device": "cpu"}
SMALL = USUAL | {"hidden_layer_sizes": (6, 6), "max_iter": 4, "batch_size": 32, "learning_rate_init": 0.01}


def network(T, outputs, optimizer=None, **options):
    net = gpunn.Network([4, 6, 6, outputs], **USUAL | options)
    losses = [net.fit(X, T, 2, 32, optimizer, sample_weight=WEIGHTS).loss for _ in range(2)]
    backward = net.backward(X[:5], T[:5])
    return [losses, net.predict(X[:3]), net.input_gradients(X[:2]), backward.loss, backward.gradients[-1]]


def summary(model, inputs):
    outputs = getattr(model, "predict_proba", model.predict)(inputs[:3])
    members = getattr(model, "estimators_", [model])
    return [outputs, model.input_gradients(inputs[:2]), *(member.loss_ for member in members)]


def regressor(y, inputs=X, **options):
    return summary(gpunn.MLPRegressor(**SMALL | options).fit(inputs, y, WEIGHTS), inputs)


def classifier(y, **options):
    return summary(gpunn.MLPClassifier(**SMALL | options).fit(X, y), X)


def stream(inputs, **options):
    model = gpunn.MLPRegressor(**SMALL | {"batch_size": "auto"} | options)
    for start in range(0, 90, 30):
        model.partial_fit(inputs[start : start + 30], Y[start : start + 30])
    return summary(model, inputs)


def ensemble():
    member = gpunn.MLPRegressor(**SMALL, standardize=True, early_stopping=True)
    model = gpunn.MLPEnsembleRegressor(member, 3, random_state=1).fit(RAW, 50 * Y + 900)
    return [*summary(model, RAW), model.predict(RAW[:3], return_std=True)[1]]


def new_head():
    model = gpunn.MLPRegressor(**SMALL, standardize=True).fit(RAW, Y).with_new_head(1)
    return summary(model.set_params(frozen_layers=1).fit(RAW, 50 * Y[:, 0] + 900), RAW)


def warm_start():
    model = gpunn.MLPClassifier(**SMALL, warm_start=True, early_stopping=True, weight_averaging=0.9)
    return [*summary(model.fit(X, LABELS).fit(X, LABELS), X), model.validation_scores_]


CASES = {
    "softmax": lambda: network(X[:, :3].argmax(axis=1), 3, dropout=0.2),
    "sigmoids": lambda: network(1.0 * (Y > 0), 2, gpunn.SGD(0.1, momentum=0.9), loss="binary_cross_entropy"),
    "layers": lambda: network(Y, 2, loss="huber", embedding=2, layer_norm=True, residual=True),
    "quantiles": lambda: network(Y[:, 0], 3, loss="quantile", quantile=[0.9, 0.1, 0.5]),
    "standardized": lambda: regressor(50 * Y + 900, RAW, standardize=True, learning_rate="cosine"),
    "counts": lambda: regressor(np.exp(Y[:, 0]), RAW, loss="poisson", standardize=True),
    "quantile list": lambda: regressor(
        Y[:, 0], RAW, loss="quantile", quantile=[0.1, 0.6], standardize=True, early_stopping=True
    ),
    "missing": lambda: regressor(np.where(X[:, :2] > 1, np.nan, Y), missing_targets="ignore"),
    "own loss": lambda: regressor(Y, loss=gpunn.Loss(lambda u, t: ((u - t) ** 4, 4 * (u - t) ** 3))),
    "lbfgs": lambda: regressor(Y, solver="lbfgs", activation="tanh"),
    "classes": lambda: classifier(LABELS, class_weight="balanced", label_smoothing=0.1),
    "two classes": lambda: classifier(LABELS == "a", early_stopping=True, solver="sgd"),
    "multilabel": lambda: classifier(Y > 0),
    "stream": lambda: stream(X, dropout=0.1),
    "standardized stream": lambda: stream(RAW, standardize=True),
    "ensemble": ensemble,
    "new head": new_head,
    "warm start": warm_start,
}


@pytest.mark.parametrize("name", CASES)
def test_the_numbers_are_the_release_s(name):
    expected = json.loads((Path(__file__).parent / "saved/2/numbers.json").read_text("utf-8"))[name]
    assert_close(np.concatenate([np.ravel(part) for part in CASES[name]()]), expected, 1e-9)


def test_its_checkpoint_of_a_list_of_quantiles_resumes(tmp_path):
    saved = gpunn.load(Path(__file__).parent / "saved/2/quantiles-checkpoint.safetensors")
    assert saved.n_iter_ == 2
    whole = gpunn.MLPRegressor(**saved.get_params()).fit(RAW, Y[:, 0])
    assert_close(saved.resume(RAW, Y[:, 0], checkpoint=tmp_path / "run").predict(RAW), whole.predict(RAW))
