import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from gpunn import MLPClassifier, MLPRegressor
from tests.support import assert_close

RNG = np.random.default_rng(0)
X = RNG.integers(0, 4, (50, 3)).astype(float)
LABELS, NAMES = X.argmax(axis=1), ["a", "b", "c"]


def polars_frame(X):
    return pytest.importorskip("polars").DataFrame(X, schema=NAMES)


def with_duplicates(X):
    half = sparse.csr_matrix(X[:, ::-1] / 2)
    return sparse.csr_matrix((half.data.repeat(2), 2 - half.indices.repeat(2), 2 * half.indptr), X.shape)


FORMS = {
    "list": np.ndarray.tolist,
    "fortran": np.asfortranarray,
    "strided": lambda X: np.repeat(X[::-1], 2, axis=1)[::-1, ::2],
    "pandas": lambda X: pd.DataFrame(X, columns=NAMES, index=np.arange(50)[::-1]),
    "mixed": lambda X: pd.DataFrame(X, columns=NAMES).astype({"a": "Int64", "b": "uint8", "c": "Float32"}),
    "polars": polars_frame,
    "csr": sparse.csr_array,
    "csc": lambda X: sparse.csc_matrix(X.astype(np.int8)),
    "coo": sparse.coo_array,
    "duplicates": with_duplicates,
    **{
        name: lambda X, name=name: X.astype(name)
        for name in ("u1", "i2", "i4", "i8", "u8", "f2", "f4", ">f8", "g", "O")
    },
}


def classifier(**options):
    return MLPClassifier(
        4,
        **{"batch_size": 16, "max_iter": 2, "random_state": 0, "precision": "float64", "device": "cpu"}
        | options,
    )


@pytest.mark.parametrize("form", FORMS)
def test_any_form_of_X_gives_the_same_model(form, placement):
    refused = {"compiled": (">f8", "g"), "fused": ("csr", "csc", "coo", "duplicates")}
    model = classifier(**placement)
    if form in refused.get(placement["engine"], ()):
        with pytest.raises(ValueError, match="Use engine='auto'"):
            model.fit(FORMS[form](X), LABELS)
        model.set_params(engine="auto")
    expected = classifier().fit(X, LABELS).predict_proba(X)
    assert_close(model.fit(FORMS[form](X), LABELS).predict_proba(FORMS[form](X)), expected)


def test_bool_features_and_standardised_sparse_data(device):
    expected = classifier(standardize=True).fit((X > 1) * 1.0, LABELS).predict_proba((X > 1) * 1.0)
    for form in (X > 1, sparse.csr_array(X > 1)):
        assert_close(
            classifier(standardize=True, device=device).fit(form, LABELS).predict_proba(form), expected
        )


@pytest.mark.parametrize(
    "classes",
    [
        np.array(["=1+1", "né", "x y"]),
        np.array(["a", "b", "c"], object),
        np.array([5, 7, 2**70], object),
        np.array([-1.0, 0.0, 3.0]),
        np.array([1, 2, 200], np.uint8),
        np.array(["2020-01-01", "2021-01-01", "2022-01-01"], "M8[D]"),
        np.array([False, True]),
    ],
    ids=lambda classes: str(classes.dtype),
)
def test_labels_keep_their_type(classes):
    codes = LABELS % len(classes)
    model = classifier().fit(X, classes[codes])
    assert model.predict(X).dtype == classes.dtype
    assert (model.predict(X) == classes[classifier().fit(X, codes).predict(X)]).all()
    assert model.score(X, classes[codes]) == np.mean(model.predict(X) == classes[codes])


def test_labels_in_pandas_and_sparse_containers():
    expected = classifier().fit(X, LABELS).predict_proba(X)
    for dtype in ("category", "string", "Int64"):
        assert_close(classifier().fit(X, pd.Series(LABELS).astype(dtype)).predict_proba(X), expected, 0)
    predicted = classifier().fit(X, sparse.csr_matrix(X > 1)).predict(X)
    assert (predicted.toarray() == classifier().fit(X, X > 1).predict(X)).all()


@pytest.mark.parametrize("frame", [FORMS["pandas"], polars_frame])
def test_feature_names_are_checked(frame):
    model = classifier().fit(frame(X), LABELS)
    assert model.feature_names_in_.tolist() == NAMES
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame(X)[NAMES[::-1]])
    with pytest.raises(ValueError, match="same order"):
        model.fit(frame(X), LABELS, X_val=frame(X)[NAMES[::-1]], y_val=LABELS)
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(X)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_output_has_the_inputs_precision(precision):
    model = MLPRegressor(max_iter=1, precision=precision, device="cpu").fit(X, X[:, 0])
    assert [model.predict(X.astype(dtype)).dtype for dtype in "dfeBq"] == list("dfffd")
    assert_close(
        classifier(precision=precision).fit(X, LABELS).predict_proba(X).sum(axis=1), np.ones(50), 1e-15
    )


@pytest.mark.parametrize("form", ["array", "frame", "sparse"])
def test_prediction_takes_little_memory_beyond_input_and_output(form):
    many = np.tile(X.astype(np.float32), (40_000, 1))
    many = {"array": many, "sparse": sparse.csr_array(many), "frame": pd.DataFrame(many).astype({0: int})}[
        form
    ]
    model = MLPClassifier(64, max_iter=1, device="cpu").fit(X, LABELS)
    tracemalloc.start()
    predicted = model.predict(many)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - predicted.nbytes < 30e6
    assert (predicted[-50:] == model.predict(X)).all()


def test_sparse_data_is_never_made_dense():
    wide = sparse.random_array((4000, 50_000), density=1e-4, rng=0, format="csr")
    tracemalloc.start()
    classifier(standardize=True, batch_size=500).fit(wide, np.arange(4000) % 2).predict(wide)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6  # one dense batch would take 200 MB


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((pd.DataFrame({"n": X[:, 0], "city": ["x"] * 50}), LABELS), r"not numbers: \['city'\]"),
        (
            (pd.DataFrame({"n": X[:, 0], "day": pd.date_range("2020", periods=50)}), LABELS),
            r"not numbers: \['day'\]",
        ),
        ((pd.DataFrame({"n": pd.array([None, *range(49)], "Int64")}), LABELS), "NaN at row 0, column 0"),
        ((X * 1e39, LABELS), "too large for float32.*precision='float64'"),
        ((X, ["a", None] * 25), "missing or mixed labels"),
        ((X, pd.Series(["a", np.nan] * 25)), "missing or mixed labels"),
        ((X, LABELS / 2), "continuous.*use a regressor"),
        ((X, X), "3 columns, and values other than 0 and 1"),
        ((X, LABELS[1:]), "inconsistent numbers of samples"),
        ((X, LABELS, -np.ones(50)), "sample_weight is negative"),
    ],
)
def test_bad_data_is_named(data, message):
    with pytest.raises(ValueError, match=message):
        classifier(precision="float32").fit(*data)
