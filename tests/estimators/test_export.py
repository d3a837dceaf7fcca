import numpy as np
import pandas as pd
import pytest
from sklearn import neural_network

import gpunn
from gpunn import MLPClassifier, MLPEnsembleClassifier, MLPEnsembleRegressor, MLPRegressor
from gpunn.formulas.activations import ACTIVATIONS
from tests.support import assert_close, problem

X, SIGNAL = problem(60, 4, 3, "huber")
X = X * [1, 10, 0.1, 1] + [0, 50, 0, -3]
BASE = {"hidden_layer_sizes": (5, 4), "max_iter": 5, "random_state": 0, "learning_rate_init": 0.05}
OURS = BASE | {"standardize": True, "device": "cpu"}
CLASSES = {
    "binary": SIGNAL[:, 0] > 0,
    "text": np.array(["=a", "né", "c"], object)[SIGNAL.argmax(axis=1)],
    "numbers": SIGNAL.argmax(axis=1) * 10,
    "multilabel": (SIGNAL > 0).astype(int),
}
TARGETS = {"squared_error": SIGNAL * 30 + 7, "poisson": np.exp(SIGNAL[:, 0] + 3), "quantile": SIGNAL[:, 0]}


@pytest.mark.parametrize("kind", [*CLASSES, *TARGETS])
def test_to_sklearn_and_back(kind):
    table, y = pd.DataFrame(X, columns=list("abcd")), (CLASSES | TARGETS)[kind]
    ours = MLPClassifier(**OURS) if kind in CLASSES else MLPRegressor(kind, **OURS)
    theirs = ours.set_params(precision="float64", activation="sigmoid").fit(table, y).to_sklearn()
    assert type(theirs) is getattr(neural_network, type(ours).__name__)
    for model in (theirs, gpunn.from_sklearn(theirs)):
        assert model.loss_curve_ == ours.loss_curve_
        if kind in CLASSES:
            assert (model.predict(table) == ours.predict(table)).all()
            assert_close(model.predict_proba(table), ours.predict_proba(table))
        else:
            assert_close(model.predict(table), ours.predict(table))
        assert len(model.partial_fit(table, y).loss_curve_) == 6


@pytest.mark.parametrize("options", [{"solver": "lbfgs"}, {"early_stopping": True}])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_from_sklearn_copies_the_model(dtype, options, tmp_path):
    theirs = neural_network.MLPClassifier(**BASE, **options).fit(X.astype(dtype), CLASSES["text"])
    gpunn.from_sklearn(theirs).save(tmp_path / "model")
    ours = gpunn.load(tmp_path / "model")
    assert (ours.precision, ours.n_iter_, ours.loss_) == (
        theirs.coefs_[0].dtype,
        theirs.n_iter_,
        theirs.loss_,
    )
    assert_close(ours.coefs_, theirs.coefs_, 0)
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-5)


def test_what_cannot_be_expressed_is_refused_by_name(tmp_path):
    for activation in ("gelu", ["relu", "tanh"]):
        with pytest.raises(ValueError, match=r"cannot express activation=.*(gelu|tanh)"):
            MLPClassifier(**OURS, activation=activation).fit(X, CLASSES["binary"]).to_sklearn()
    with pytest.raises(ValueError, match="cannot express a MLPEnsembleRegressor"):
        MLPEnsembleRegressor().to_sklearn()
    with pytest.raises(ValueError, match=r"fitted is a MLPRegressor. Give scikit-learn's"):
        gpunn.from_sklearn(MLPRegressor())
    with pytest.raises(ValueError, match="ONNX cannot express labels"):
        MLPClassifier(**OURS).fit(X, CLASSES["numbers"].astype("M8[D]")).to_onnx(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


def run_onnx(model, rows, folder):
    model.to_onnx(folder / "model.onnx")
    return pytest.importorskip("onnxruntime").InferenceSession(folder / "model.onnx").run(None, {"X": rows})


@pytest.mark.parametrize("precision", ["float32", "float64"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_onnx_runs_a_network_on_any_number_of_rows(activation, precision, tmp_path):
    net = gpunn.Network([3, 5, 2], activation, random_state=0, precision=precision)
    for rows in (SIGNAL[:1].astype(precision), SIGNAL.astype(precision)):
        assert_close(run_onnx(net, rows, tmp_path), [net.predict(rows)], 1e-6)


@pytest.mark.parametrize("members", [0, 3])
@pytest.mark.parametrize("kind", [*CLASSES, *TARGETS])
def test_onnx_runs_estimators_and_ensembles(kind, members, tmp_path):
    rows, classifies = X.astype(np.float32), kind in CLASSES
    model = MLPClassifier(**OURS) if classifies else MLPRegressor(kind, **OURS)
    if members:
        model = (MLPEnsembleClassifier if classifies else MLPEnsembleRegressor)(
            model.set_params(early_stopping=True), members
        )
    outputs = run_onnx(model.fit(rows, (CLASSES | TARGETS)[kind]), rows, tmp_path)
    if classifies:
        assert outputs[0].tolist() == model.predict(rows).tolist()
    assert_close(outputs[-1], model.predict_proba(rows) if classifies else model.predict(rows), 1e-5)
