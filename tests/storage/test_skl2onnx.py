import numpy as np
import pytest
from sklearn import neural_network
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpunn
from tests.support import assert_close, problem, run_python

skl2onnx, onnxruntime = pytest.importorskip("skl2onnx"), pytest.importorskip("onnxruntime")

X, SIGNAL = problem(60, 4, 3, "huber")
ROWS = X.astype(np.float32)
BASE = {"hidden_layer_sizes": (5, 5), "max_iter": 5, "random_state": 0, "learning_rate_init": 0.05}
TARGETS = {
    "binary": SIGNAL[:, 0] > 0,
    "text": np.array(["=a", "né", "c"])[SIGNAL.argmax(axis=1)],
    "numbers": SIGNAL.argmax(axis=1) * 10.0,
    "quantity": SIGNAL[:, 0],
}


def run(model, rows=ROWS, **options):
    graph = skl2onnx.to_onnx(model, rows[:1], **options).SerializeToString()
    session = onnxruntime.InferenceSession(graph)
    return [(out.name, out.type, out.shape) for out in session.get_outputs()], session.run(None, {"X": rows})


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_pipeline_exports_as_with_scikit_learns_mlp(kind, zipmap):
    name = "MLPRegressor" if kind == "quantity" else "MLPClassifier"
    theirs = make_pipeline(StandardScaler(), getattr(neural_network, name)(**BASE)).fit(X, TARGETS[kind])
    ours = make_pipeline(theirs[0], gpunn.from_sklearn(theirs[1]))
    options = None if zipmap or kind == "quantity" else {"zipmap": False}
    (declared, found), (expected_declared, expected) = (run(m, options=options) for m in (ours, theirs))
    assert declared == expected_declared
    if kind != "quantity":
        assert found[0].tolist() == expected[0].tolist()
    if kind != "quantity" and zipmap:
        assert found[1][0].keys() == expected[1][0].keys()
        found[1], expected[1] = ([list(row.values()) for row in rows] for rows in (found[1], expected[1]))
    assert_close(found[-1], expected[-1], 1e-5)


@pytest.mark.parametrize("opset", [12, 17, 21])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_what_scikit_learn_lacks_exports_too(dtype, opset):
    member = gpunn.MLPRegressor(**BASE, activation="gelu", standardize=True, device="cpu")
    model = make_pipeline(StandardScaler(), gpunn.MLPEnsembleRegressor(member, 2)).fit(X, SIGNAL * 5 + 9)
    declared, (found,) = run(model, X.astype(dtype), target_opset=opset)
    assert declared[0][2] == [None, 3]
    assert_close(found, model.predict(X), 1e-5)


def test_a_grid_search_exports_its_best_model():
    model = GridSearchCV(gpunn.MLPClassifier(**BASE, device="cpu"), {"alpha": [0, 1]}, cv=2)
    model.fit(X, TARGETS["text"])
    _, (labels, probabilities) = run(model, options={"zipmap": False})
    assert labels.tolist() == model.predict(X).tolist()
    assert_close(probabilities, model.predict_proba(X), 1e-5)


def test_several_labels_a_row():
    model = gpunn.MLPClassifier(**BASE, device="cpu").fit(X, (SIGNAL > 0).astype(int))
    assert run(model, options={"zipmap": False})[1][0].tolist() == model.predict(X).tolist()


@pytest.mark.parametrize("first", ["import skl2onnx", ""])
def test_either_package_may_be_imported_first(first):
    code = f"""
        import sys, numpy as np
        {first}
        before = "skl2onnx" in sys.modules
        import gpunn
        X = np.eye(3, dtype="float32")
        model = gpunn.MLPRegressor(max_iter=1, device="cpu", engine="eager").fit(X, X[0])
        assert ("skl2onnx" in sys.modules) == before
        import skl2onnx
        print(skl2onnx.to_onnx(model, X).graph.output[0].name)
    """
    assert run_python(code).strip() == "variable"
