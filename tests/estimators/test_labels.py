"""Labels and tensors in the forms that people hold them, missing values included."""

import contextlib
import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning

import gpunn
from tests.support import REFERENCE, assert_close, problem

pl = pytest.importorskip("polars")
pa = pytest.importorskip("pyarrow")

X, LABELS = problem(60, 3, 3, "cross_entropy")
Y = 2 * X[:, 0] + X[:, 1]
SMALL = {"hidden_layer_sizes": 6, "max_iter": 3, "random_state": 0, **REFERENCE}


def classifier(**changes):
    return gpunn.MLPClassifier(**SMALL | changes)


def regressor(**changes):
    return gpunn.MLPRegressor(**SMALL | changes)


@contextlib.contextmanager
def quiet():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


DAYS = np.array(["2020-01-01", "2021-01-01", "NaT"], "M8[s]")
MISSING = {
    "datetime64": DAYS[LABELS],
    "timedelta64": (DAYS - DAYS[0])[LABELS],
    "time zone": pd.Series(DAYS[LABELS]).dt.tz_localize("UTC"),
    "list of text": [["a", "b", np.nan][k] for k in LABELS],
    "tuple of bytes": tuple([b"a", b"b", np.float32("nan")][k] for k in LABELS),
    "list of dates": [[pd.Timestamp(DAYS[0]), pd.Timestamp(DAYS[1]), pd.NaT][k] for k in LABELS],
    "category": pd.Series(["a", "b", None], dtype="category")[LABELS],
    "Arrow dictionary": pa.chunked_array(
        [pa.array([["a", "b", None][k] for k in LABELS]).dictionary_encode()]
    ),
    "Polars": pl.Series([["a", "b", None][k] for k in LABELS], dtype=pl.Categorical),
    "booleans": pd.Series([False, True, None], dtype="boolean")[LABELS],
    "nullable": pd.Series([1, 2, None], dtype="Int64")[LABELS],
    "strings": np.array(["a", "b", np.nan], np.dtypes.StringDType(na_object=np.nan))[LABELS],
}


@pytest.mark.parametrize("y", MISSING.values(), ids=MISSING)
def test_a_missing_label_is_no_class(y):
    for model in (classifier(), gpunn.MLPEnsembleClassifier(classifier(), 2)):
        with pytest.raises(ValueError, match=r"NaT|NaN|missing"):
            model.fit(X, y)
    with pytest.raises(ValueError, match=r"NaT|NaN|missing"):
        classifier().partial_fit(X, LABELS, classes=y)


@pytest.mark.parametrize("y", MISSING.values(), ids=MISSING)
def test_an_ignored_label_counts_in_neither_the_fit_nor_the_score(y):
    model, known = classifier(missing_targets="ignore").fit(X, y), LABELS != 2
    expected = classifier().fit(X, LABELS % 2, sample_weight=known)
    assert_close(model.predict_proba(X), expected.predict_proba(X), 0)
    assert model.score(X, y) == expected.score(X[known], LABELS[known])


def test_a_null_among_arrows_dictionary_codes_is_no_number():
    column = pa.chunked_array([pa.array([1.0, 2.0, None] * 20).dictionary_encode()])
    for arguments in ((pa.table({"a": column}), Y), (X, column), (X, Y, column)):
        with pytest.raises(ValueError, match="contains NaN at row 2"):
            regressor().fit(*arguments)


def test_what_is_no_number_is_named():
    with pytest.raises(ValueError, match=r"too large for float64 in the columns \['b'\]"):
        regressor().fit(pd.DataFrame({"a": Y, "b": [10**400] * 60}), Y)
    with pytest.raises(ValueError, match=r"not numbers: \['b'\]"):
        regressor().fit(pa.table({"a": Y, "b": ["x"] * 60}), Y)
    for y in (["$5"] * 60, [10**400] * 60):
        with pytest.raises(ValueError, match=r"^y .*(TabularRegressor|too large)"):
            regressor().fit(X, y)
    with pytest.raises(ValueError, match="X is not an array of numbers"):
        gpunn.Network([1, 2]).predict([[10**400]])


def test_millions_of_classes_are_refused_from_a_sample():
    with pytest.raises(ValueError, match="classes has at least 200,000 classes"):
        classifier().partial_fit(X, LABELS, classes=np.arange(4_000_000))


def test_the_word_nan_is_a_class():
    assert classifier().fit(X, ["nan", "yue"] * 30).classes_.tolist() == ["nan", "yue"]


def test_a_class_for_every_row_is_remarked():
    with pytest.warns(UserWarning, match="60 classes in 60 rows.*regressor"):
        classifier().fit(X, np.arange(60))
    with quiet():
        classifier().fit(X, np.arange(60) % 30)
        classifier().partial_fit(X[:30], np.arange(30), classes=np.arange(100))


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float32"])
def test_tensors_of_any_float_type_are_read(dtype):
    torch = pytest.importorskip("torch")
    tensors = [torch.tensor(a).to(getattr(torch, dtype)).requires_grad_() for a in (X, Y, 1 + LABELS * 1.0)]
    data, y, weights = (tensor.detach().float().numpy() for tensor in tensors)
    model, expected = regressor().fit(*tensors), regressor().fit(data, y, weights)
    assert_close(model.predict(tensors[0]), expected.predict(data), 0)
    assert model.score(*tensors) == expected.score(data, y, weights)
    assert_close(model.network_.predict(tensors[0]), expected.network_.predict(data), 0)
    assert classifier().fit(tensors[0], tensors[2]).classes_.tolist() == [1, 2, 3]
