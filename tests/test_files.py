import io
import json
import os
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import gpunn
from gpunn import MLPClassifier, MLPEnsembleClassifier, MLPEnsembleRegressor, MLPRegressor, Network
from gpunn.storage import files
from tests.support import assert_close, problem, run_python

X, LABELS = problem(40, 3, 3, "cross_entropy")
TABLE = pd.DataFrame(X, columns=["$tensor", "née", "1"])
BASE = {
    "hidden_layer_sizes": (4,),
    "max_iter": 2,
    "batch_size": 16,
    "random_state": 0,
    "dropout": 0.1,
    "standardize": True,
}


def fitted(kind, **placement):
    options = BASE | (placement or {"device": "cpu"})
    if kind == "Network":
        net = Network([3, 4, 3], "gelu", dropout=0.1, random_state=0, **placement)
        net.fit(X, LABELS, 2)
        return net
    model = (
        MLPClassifier(**options, class_weight={0: 2})
        if "Classifier" in kind
        else MLPRegressor("huber", **options)
    )
    return (getattr(gpunn, kind)(model, 2) if "Ensemble" in kind else model).fit(TABLE, LABELS)


def outputs(model):
    return getattr(model, "predict_proba", model.predict)(TABLE)


def train_on(model):
    if isinstance(model, Network):
        model.fit(X, LABELS, 1, 16)
    else:
        for member in getattr(model, "estimators_", [model]):
            member.partial_fit(TABLE, LABELS)
    return model


KINDS = [
    cls.__name__
    for cls in (Network, MLPClassifier, MLPRegressor, MLPEnsembleClassifier, MLPEnsembleRegressor)
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_holds_the_whole_model(kind, path):
    model = fitted(kind)
    model.save(path)
    loaded, size = gpunn.load(path), path.stat().st_size
    assert repr(loaded) == repr(model)
    assert {name for name in vars(model) if name.endswith("_")} == {
        name for name in vars(loaded) if name.endswith("_")
    }
    if kind != "Network":
        assert loaded.feature_names_in_.tolist() == list(TABLE)
    assert_close(outputs(train_on(loaded)), outputs(train_on(model)), 0)
    model.save(path, optimizer=False)
    assert not [
        name for name in safetensors.numpy.load_file(path) if "moments" in name or "generator" in name
    ]
    assert path.stat().st_size < size
    assert_close(outputs(gpunn.load(path)), outputs(model), 0)
    assert (outputs(train_on(gpunn.load(path))) != outputs(model)).any()


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["1", "nan", '"\\\n😀']),
        np.array(["1", "2", "true"], object),
        np.array([1, 2, 2**70], object),
        np.array([Decimal(1), Decimal("2.0"), Decimal(10**20 + 1)]),
        np.array([b"a", b"\xff", b"b"]),
        np.array([-3, 0, 9], np.int8),
        np.array([1, 2, 3], np.float32),
        np.array([False, True]),
        np.array(["a", "né"], "T"),
        np.array(["2020-01-01", "2021-01-01"], "M8[ns]"),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_type(classes, path):
    model = MLPClassifier(**BASE, device="cpu").fit(X, classes[LABELS % len(classes)])
    model.partial_fit(X, classes[LABELS % len(classes)]).save(path)
    predicted = gpunn.load(path).predict(X)
    assert predicted.dtype == classes.dtype
    assert repr(predicted.tolist()) == repr(model.predict(X).tolist())


class Download(io.RawIOBase):
    """As from cloud storage: it cannot seek, has no name, and gives a few bytes at a time."""

    def __init__(self, content):
        self.content = io.BytesIO(content)

    def readinto(self, buffer):
        return self.content.readinto(memoryview(buffer)[:5])


@pytest.mark.parametrize("kind", [*KINDS, "TabularClassifier", "TabularRegressor"])
def test_a_file_object_takes_the_place_of_a_path(kind, path):
    is_table_model = kind.startswith("Tabular")
    model = getattr(gpunn, kind)(1, effort="fast").fit(TABLE, LABELS) if is_table_model else fitted(kind)
    model.save(path)
    model.save(file := io.BytesIO())
    assert file.getvalue() == path.read_bytes()
    file.seek(0)
    for source in (file, Download(path.read_bytes())):
        assert_close(outputs(gpunn.load(source)), outputs(model), 0)
        assert not source.closed


def test_a_checkpoint_resumes_from_a_file_object(path):
    model = MLPClassifier(**BASE, device="cpu").fit(X, LABELS, checkpoint=path)
    assert_close(gpunn.load(io.BytesIO(path.read_bytes())).resume(X, LABELS).coefs_, model.coefs_, 0)


def test_a_wrong_file_object_says_what_to_give(path):
    model = fitted("Network")
    model.save(path)
    with pytest.raises(ValueError, match=r"open as text.*'wb'"):
        model.save(io.StringIO())
    with open(path) as text, pytest.raises(ValueError, match=r"model.safetensors' is open as text.*'rb'"):
        gpunn.load(text)
    with pytest.raises(ValueError, match=r"io\.BytesIO"):
        gpunn.load(path.read_bytes())
    with pytest.raises(ValueError, match="The file is truncated"):
        gpunn.load(io.BytesIO(path.read_bytes()[:-1]))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("table.csv", b"a,b\n1,2\n"),
        ("model.pickle", pickle.dumps(list(range(99)))),
        ("model.safetensors", safetensors.numpy.save({"w": np.ones(2)}, {"format": "pt"})),
    ],
    ids=["table", "pickle", "tensors"],
)
def test_a_model_replaces_only_a_model(name, content, tmp_path):
    model, other = fitted("Network"), tmp_path / name
    other.write_bytes(content)
    for spelling in (other, tmp_path / "absent" / ".." / name):
        with pytest.raises(ValueError, match="something other than a gpunn model"):
            model.save(spelling)
        with pytest.raises(ValueError, match=r"checkpoint=.*something other than a gpunn model"):
            model.fit(X, LABELS, 1, checkpoint=spelling)
    assert other.read_bytes() == content


def test_an_empty_file_and_a_damaged_model_are_replaced(tmp_path):
    model, path = fitted("Network"), tmp_path / "model"
    path.touch()
    model.save(path)
    whole = path.read_bytes()
    path.write_bytes(whole[:100])
    model.save(path)
    assert path.read_bytes() == whole


@pytest.mark.skipif(os.name != "posix", reason="sets a file's mode")
def test_a_files_mode_is_kept_and_respected(path):
    model = fitted("Network")
    model.save(path)
    path.chmod(0o600)
    model.save(path)
    assert path.stat().st_mode & 0o777 == 0o600
    with pytest.raises(IsADirectoryError):
        model.save(f"{path}/")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        model.save(path)


def test_parameters_in_any_form_survive(path):
    odd = {
        "hidden_layer_sizes": range(2, 4),
        "dropout": np.array([0.1, 0]),
        "n_iter_no_change": np.inf,
        "alpha": np.float32(1),
    }
    model = MLPClassifier(
        **BASE | odd | {"random_state": np.random.RandomState(0)},
        class_weight={"$tensor": 2, "a.b": 3},
        device="cpu",
    )
    labels = np.array(["$tensor", "a.b", "c"])[LABELS]
    model.fit(X, labels).save(path)
    assert_close(clone(gpunn.load(path)).fit(X, labels).coefs_, clone(model).fit(X, labels).coefs_, 0)
    with safetensors.safe_open(path, "numpy") as file:
        assert json.loads(file.metadata()["model"], parse_constant=pytest.fail)["kind"] == "MLPClassifier"


def test_what_cannot_be_saved_is_named(path):
    with pytest.raises(NotFittedError):
        MLPClassifier().save(path)
    days = np.array([pd.Timestamp(2020, 1, day).date() for day in (1, 2, 3)])
    with pytest.raises(ValueError, match=r"classes_.0 is datetime.date.*cannot hold a date"):
        MLPClassifier(**BASE, device="cpu").fit(X, days[LABELS]).save(path)
    epochs = []
    with pytest.raises(ValueError, match="cannot hold a date"):
        MLPClassifier(**BASE, device="cpu").fit(X, days[LABELS], checkpoint=path, callback=epochs.append)
    assert epochs == []
    with pytest.raises(FileNotFoundError, match="nowhere"):
        fitted("Network").save(path.parent / "nowhere" / "model")
    assert list(path.parent.iterdir()) == []


def test_a_truncated_file_says_so(path):
    fitted("Network").save(path)
    whole = path.read_bytes()
    for length in (0, 5, 8, 20, 200, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match="is truncated"):
            gpunn.load(path)


def test_no_altered_byte_goes_unnoticed(path):
    fitted("MLPClassifier").save(path, optimizer=False)
    whole, messages = path.read_bytes(), []
    for place in range(0, len(whole), 7):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with pytest.raises(ValueError, match=r"model.safetensors") as caught:
            gpunn.load(path)
        messages.append(str(caught.value))
    assert sum("has been altered" in message for message in messages) > 0.95 * len(messages)


@pytest.mark.parametrize(
    "content",
    [pickle.dumps(list(range(99))), b"a,b\n1,2\n3,4\n", safetensors.numpy.save({"w": np.ones(2)})],
    ids=["pickle", "text", "tensors"],
)
def test_a_foreign_file_says_so(content, path):
    path.write_bytes(content)
    with pytest.raises(ValueError, match="not a gpunn model file"):
        gpunn.load(path)


def test_a_newer_file_or_pickle_says_so(path, monkeypatch):
    model = fitted("Network")
    monkeypatch.setattr(files, "FORMAT_VERSION", 99)
    model.save(path)
    with pytest.raises(ValueError, match=r"newer gpunn, in format version 99.*Upgrade"):
        gpunn.load(path)
    with pytest.raises(ValueError, match=r"newer gpunn, in format version 99.*Upgrade"):
        Network.__new__(Network).__setstate__(model.__getstate__() | {"version": 99})


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_model_gives_the_same_bytes(kind, path):
    model, contents = fitted(kind), set()
    for _ in range(5):
        model.save(path)
        contents.add(path.read_bytes())
        model = gpunn.load(path)
    assert len(contents) == 1


def test_a_header_that_could_not_be_read_is_not_written(path):
    fitted("Network").save(path)
    before, model = path.read_bytes(), {"labels": "é" * 15_000_000}  # 7 bytes each, escaped twice
    for action in (files.check_storable, lambda model: files.write(path, model)):
        with pytest.raises(ValueError, match=r"take 105,000,\d+ bytes.*holds 100,000,000.*pickle"):
            action(model)
    assert path.read_bytes() == before


@pytest.mark.skipif(os.name != "posix", reason="makes a named pipe")
def test_a_pipe_is_written_to_and_stays_a_pipe(path):
    model, pipe = fitted("Network"), path.with_name("pipe")
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        model.save(pipe, optimizer=False)
        model.save(path, optimizer=False)
        assert reader.read() == path.read_bytes()
    assert pipe.is_fifo()
    with pytest.raises(ValueError, match="is a pipe or a device"):
        gpunn.load(pipe)
    with pytest.raises(ValueError, match="cannot be written: it is a pipe or a device"):
        model.fit(X, LABELS, 1, checkpoint=pipe)


@pytest.mark.skipif(os.name != "posix", reason="Windows limits the whole path")
def test_any_legal_name_will_do(tmp_path):
    model, longest = fitted("Network"), tmp_path / ("模" * 85)
    model.save(longest)
    assert_close(outputs(gpunn.load(longest)), outputs(model), 0)
    with pytest.raises(ValueError, match="cannot be written: file name too long"):
        model.fit(X, LABELS, 1, checkpoint=tmp_path / ("m" * 256))
    assert list(tmp_path.iterdir()) == [longest]


@pytest.mark.parametrize("refusals", [3, 99])
def test_a_file_that_another_process_holds_open_is_waited_for(refusals, path, monkeypatch):
    path.write_bytes(b"old")
    model, pauses, replace = fitted("Network"), [], os.replace

    def as_on_windows(draft, target):
        if len(pauses) < refusals:
            raise PermissionError(13, "Access is denied", os.fspath(draft))
        replace(draft, target)

    monkeypatch.setattr(os, "replace", as_on_windows)
    monkeypatch.setattr("time.sleep", pauses.append)
    if refusals == 3:
        model.save(path)
        assert_close(outputs(gpunn.load(path)), outputs(model), 0)
    else:
        with pytest.raises(PermissionError, match=path.name):
            model.save(path)
        assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_claimed_sizes_are_checked_before_allocating(path):
    tensor = {"dtype": "F32", "shape": [2**40], "data_offsets": [0, 2**42]}
    header = json.dumps({"__metadata__": {"format": "gpunn"}, "w": tensor}, separators=(",", ":")).encode()
    for claimed in (len(header), 2**60):
        path.write_bytes(claimed.to_bytes(8, "little") + header)
        with pytest.raises(ValueError, match=r"is truncated.*header claims"):
            gpunn.load(path)
    encoded = fitted("Network")._encode(True)
    encoded["state"]["architecture"]["sizes"] = [3, 2**40, 3]
    files.write(path, encoded)
    with pytest.raises(ValueError, match="parameters has shape"):
        gpunn.load(path)


@pytest.mark.skipif(os.name != "posix", reason="limits the size of files")
def test_a_full_disk_leaves_the_old_file_whole(path):
    fitted("Network").save(path)
    before = path.read_bytes()
    code = f"""
        import resource, gpunn
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
        try:
            gpunn.Network([500, 500]).save({str(path)!r})
        except OSError as error:
            print(error)
    """
    assert path.name in run_python(code)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.gpu
def test_models_cross_between_a_gpu_and_a_process_with_no_cupy(tmp_path):
    models = {kind: fitted(kind, device="cuda", engine="graph", precision="float64") for kind in KINDS}
    for kind, model in models.items():
        model.save(tmp_path / kind)
    (tmp_path / "all.pickle").write_bytes(pickle.dumps(models))
    code = """
        import sys, pickle
        sys.modules["cupy"] = None
        import gpunn.engines.backend
        gpunn.engines.backend.driver_version = lambda: 0
        from tests.test_files import KINDS, assert_close, outputs, train_on
        with open("all.pickle", "rb") as file:
            unpickled = pickle.load(file)
        for kind in KINDS:
            model = train_on(gpunn.load(kind))
            assert_close(outputs(train_on(unpickled[kind])), outputs(model), 0)
            model.save(kind)
    """
    run_python(code, cwd=tmp_path, GPUNN_BACKEND="")
    for kind, model in models.items():
        returned = gpunn.load(tmp_path / kind)
        assert_close(outputs(train_on(returned)), outputs(train_on(train_on(model))))
        assert getattr(returned, "estimators_", [returned])[0].engine_ in ("graph", "fused")
