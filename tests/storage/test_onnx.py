import numpy as np
import pytest

import gpunn
from tests.storage.models import (
    ALL_LAYERS,
    CLASSES,
    ESTIMATORS,
    NETWORKS,
    SIGNAL,
    X,
    estimator,
    network,
    outputs,
)
from tests.support import assert_close

onnxruntime = pytest.importorskip("onnxruntime")

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}
SMALL = {"hidden_layer_sizes": 4, "max_iter": 3, "random_state": 0, "device": "cpu", "engine": "eager"}


@pytest.fixture
def run(tmp_path, capfd):
    def run(model, rows, **options):
        model.to_onnx(tmp_path / "model.onnx", **options)
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
        assert capfd.readouterr().err == ""  # where the runtime warns, as of an unused constant
        return session.run(None, {"X": rows})

    return run


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_network_runs_on_any_number_of_rows(kind, precision, run):
    net = network(kind, precision)
    for rows in (SIGNAL[:1].astype(precision), SIGNAL.astype(precision)):
        assert_close(run(net, rows), [net.predict(rows)], TOLERANCE[precision])


@pytest.mark.parametrize(
    ("members", "precision", "layers"),
    [(0, "float32", {}), (3, "float32", ALL_LAYERS), (2, "float64", ALL_LAYERS)],
)
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_estimators_and_ensembles(kind, members, precision, layers, run):
    model, rows = estimator(kind, members, precision=precision, **layers), X.astype(precision)
    found = run(model, rows)
    if kind in CLASSES:
        assert found[0].tolist() == model.predict(rows).tolist()
    assert_close(found[-1], outputs(model, rows), TOLERANCE[precision])


@pytest.mark.parametrize("dtype", [np.uint64, object])
def test_large_labels_do_not_wrap(dtype, run):
    rows, labels = SIGNAL.astype(np.float32), np.array([2**63, 2**64 - 1], dtype)[CLASSES["binary"] * 1]
    model = gpunn.MLPClassifier(**SMALL).fit(rows, labels)
    assert run(model, rows)[0].tolist() == model.predict(rows).tolist()


@pytest.mark.parametrize(
    "classes", [np.array([-1, 2**63 + 1], object), np.array([1, 2**70], object), np.array([1, 2], "M8[D]")]
)
def test_labels_that_onnx_lacks_are_refused(classes, tmp_path):
    model = gpunn.MLPClassifier(**SMALL).fit(X, classes[CLASSES["binary"] * 1])
    with pytest.raises(ValueError, match="ONNX cannot express labels"):
        model.to_onnx(tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("where", ["X", "y"])
def test_a_large_mean_with_a_small_spread_needs_float64(where, run):
    shift = {"X": 0, "y": 0} | {where: 1.7e9}
    rows, y = SIGNAL + np.array([0, shift["X"], 0]), SIGNAL[:, 1] + shift["y"]
    model = gpunn.MLPRegressor(**SMALL, standardize=True).fit(rows, y)
    assert_close(run(model, rows)[0] - shift["y"], model.predict(rows) - shift["y"], 1e-5)
    with pytest.raises(ValueError, match=rf"too coarse for columns \[\d\] of {where}.*dtype='float64'"):
        run(model, rows.astype(np.float32), dtype="float32")
    with pytest.raises(ValueError, match="dtype='float16' is not allowed"):
        run(model, rows, dtype="float16")


def test_an_export_replaces_only_an_onnx_file(tmp_path):
    net, table, saved = (
        network(next(iter(NETWORKS)), "float32"),
        tmp_path / "t.csv",
        tmp_path / "m.safetensors",
    )
    table.write_text("a,b\n1,2\n")
    net.save(saved)
    (link := tmp_path / "link.onnx").symlink_to(table)
    for path in (table, saved, link):
        before = path.read_bytes()
        with pytest.raises(ValueError, match="something other than an ONNX model"):
            net.to_onnx(path)
        assert path.read_bytes() == before
    (tmp_path / "other.onnx").write_bytes(b"another exporter's")
    for name in ("other.onnx", "graph", "graph"):
        net.to_onnx(tmp_path / name)
    assert (tmp_path / "other.onnx").read_bytes() == (tmp_path / "graph").read_bytes()
