"""Files and pickles of earlier releases. They are written once, and never again."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from tests.support import ROOT, assert_close

FOLDER = ROOT / "tests" / "saved" / "1"
EXPECTED = json.loads((FOLDER / "expected.json").read_text("utf-8"))
TABLE, LABELS = pd.DataFrame(EXPECTED["table"]), np.array(EXPECTED["labels"])
NUMBERS = TABLE[["a", "b"]]


def inputs(kind):
    return TABLE if kind.startswith("Tabular") else NUMBERS


def outputs(kind, model):
    return getattr(model, "predict_proba", model.predict)(inputs(kind))


def test_every_kind_that_can_be_saved_has_a_sample():
    assert {name for name in gpunn.__all__ if hasattr(getattr(gpunn, name), "save")} == set(
        EXPECTED["outputs"]
    )


@pytest.mark.parametrize("path", sorted(FOLDER.glob("[A-Z]*")), ids=lambda path: path.name)
def test_version_1_opens_whole(path):
    kind = path.stem
    model = pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else gpunn.load(path)
    assert type(model).__name__ == kind
    assert_close(outputs(kind, model), EXPECTED["outputs"][kind], 1e-5)
    if "Classifier" in kind:
        assert model.classes_.tolist() == ["high", "low", "mid"]
    if kind != "Network":
        assert model.feature_names_in_.tolist() == list(inputs(kind))
    if kind == "MLPClassifier":  # the optimizer is there too
        assert_close(model.partial_fit(NUMBERS, LABELS).loss_curve_, EXPECTED["loss_curve"], 1e-5)


def test_a_version_1_checkpoint_resumes(tmp_path):
    model = gpunn.load(FOLDER / "checkpoint.safetensors")
    assert model.n_iter_ == 2
    model.resume(NUMBERS, LABELS, checkpoint=tmp_path / "run")
    assert_close(model.predict_proba(NUMBERS), EXPECTED["resumed"], 1e-9)
