"""Files and pickles of each format version. They are written once, and never again."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open

import gpunn
from tests.support import ROOT, assert_close


class Samples:
    """One version's folder, with the data that its models were fitted on and what they gave."""

    def __init__(self, version):
        self.folder = ROOT / "tests" / "saved" / version
        self.expected = json.loads((self.folder / "expected.json").read_text("utf-8"))
        self.table, self.labels = pd.DataFrame(self.expected["table"]), np.array(self.expected["labels"])
        self.numbers = self.table[["a", "b"]]


VERSIONS = {version: Samples(version) for version in ("1", "2", "3")}
MODELS = [path for samples in VERSIONS.values() for path in sorted(samples.folder.glob("[A-Z]*"))]


def opened(path):
    return pickle.loads(path.read_bytes()) if path.suffix == ".pickle" else gpunn.load(path)


@pytest.mark.parametrize("version", VERSIONS)
def test_every_kind_that_can_be_saved_has_a_sample(version):
    kinds = {name for name in gpunn.__all__ if hasattr(getattr(gpunn, name), "save")}
    assert kinds == set(VERSIONS[version].expected["outputs"])
    for kind in kinds:
        with safe_open(VERSIONS[version].folder / f"{kind}.safetensors", "np") as file:
            assert file.metadata()["version"] == version


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_model_opens_whole(path):
    kind, samples, model = path.stem, VERSIONS[path.parent.name], opened(path)
    assert type(model).__name__ == kind
    X, outputs = samples.table if "Tabular" in kind else samples.numbers, samples.expected["outputs"][kind]
    assert_close(getattr(model, "predict_proba", model.predict)(X[: len(outputs)]), outputs, 1e-5)
    if "Classifier" in kind:
        assert model.classes_.tolist() == ["high", "low", "mid"]
    if kind != "Network":
        assert model.feature_names_in_.tolist() == list(X)[: model.n_features_in_]
    if kind == "MLPClassifier":  # the optimizer is there too
        assert_close(model.partial_fit(X, samples.labels).loss_curve_, samples.expected["loss_curve"], 1e-5)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_checkpoint_resumes(version, tmp_path):
    samples = VERSIONS[version]
    model, expected = gpunn.load(samples.folder / "checkpoint.safetensors"), samples.expected["resumed"]
    assert model.n_iter_ == 2
    model.resume(samples.numbers, samples.labels, checkpoint=tmp_path / "run")
    assert_close(model.predict_proba(samples.numbers[: len(expected)]), expected, 1e-9)


@pytest.mark.parametrize("version", ["2", "3"])
@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_a_table_model_keeps_its_intervals_and_explanations(suffix, version):
    samples = VERSIONS[version]
    model = opened(samples.folder / f"TabularRegressor.{suffix}")
    assert_close(model.predict_interval(samples.table[:10], 0.8), samples.expected["intervals"], 1e-5)
    assert_close(model.explain(samples.table[:10]), samples.expected["shares"], 1e-5)


@pytest.mark.parametrize("version", ["2", "3"])
def test_a_pickled_encoder_opens(version):
    samples = VERSIONS[version]
    encoder = opened(samples.folder / "encoder.pickle")
    assert_close(encoder.transform(samples.table[:2]), samples.expected["encoded"], 1e-5)


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
@pytest.mark.parametrize("name", VERSIONS["3"].expected["options"])
def test_the_options_of_version_3_predict_and_train_on(name, suffix):
    samples = VERSIONS["3"]
    model, expected = opened(samples.folder / f"{name}.{suffix}"), samples.expected["options"][name]
    assert_close(model.predict(samples.numbers[:5]), expected[0], 1e-9)
    assert_close(
        model.partial_fit(samples.numbers, 1e4 * samples.table["a"]).predict(samples.numbers[:5]),
        expected[1],
        1e-9,
    )
