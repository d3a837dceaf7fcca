"""Labels, scalings, schedules and sizes at their edges: each is right, or says what is wrong."""

import contextlib
import itertools
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

import gpunn
from tests.support import REFERENCE, assert_close, problem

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


def test_a_class_wholly_in_the_split_is_named():
    told = set()
    for row in range(20):
        y = np.where(np.arange(20) == row, "rare", np.array(["a", "b", "c"])[np.arange(20) % 3])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            classifier(early_stopping=True, max_iter=1).fit(X[:20], y)
        told |= {row for w in caught if "['rare'] fell into the validation" in str(w.message)}
    assert len(told) == 2  # a tenth of the rows


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, "float32 in float64"])
def test_rounding_noise_is_not_magnified(dtype):
    stored = np.float32 if isinstance(dtype, str) else dtype
    data = X.astype(stored)
    data[:, 2] = np.where(X[:, 2] > 0, stored(0.3), np.nextafter(stored(0.3), stored(1)))
    model = regressor(standardize=True).fit(data.astype(float) if isinstance(dtype, str) else data, Y)
    assert_close(model.scaling_.input_scale, [*data[:, :2].astype(float).std(axis=0), 1])


def test_a_small_spread_that_the_dtype_resolves_is_standardised():
    data = np.column_stack([1.7e9 + 0.1 * X[:, 0], 1e-9 * X[:, 1], 2.0**23 + (X[:, 2] > 0)])
    assert_close(
        regressor(standardize=True).fit(data, Y).scaling_.input_scale / data.std(axis=0), np.ones(3), 1e-5
    )


def test_weights_are_copied_with_their_scaling():
    data, y = 100 * X + 50, 7 * Y + 3
    source = regressor(standardize=True, precision="float64").fit(data, y)
    assert_close(list(source.scaling_), [data.mean(0), data.std(0), y.mean()[None], y.std()[None]])
    for order in itertools.permutations(["coefs_", "intercepts_", "scaling_"]):
        copy = clone(source)
        with quiet():
            for name in order:
                setattr(copy, name, getattr(source, name))
            assert_close(copy.predict(data), source.predict(data))
    copy = clone(source)
    copy.coefs_, copy.intercepts_ = source.coefs_, source.intercepts_
    with pytest.warns(UserWarning, match="scaling_ was not"):
        copy.predict(data)
    copy.scaling_ = source.scaling_
    assert_close(pickle.loads(pickle.dumps(copy)).predict(data), source.predict(data))
    with pytest.raises(ValueError, match="read-only"):
        source.scaling_.input_mean[0] = 0
    with pytest.raises(ValueError, match="has 3 inputs"):
        source.scaling_ = np.zeros(2), np.ones(2)
    assert regressor().fit(X, Y).scaling_ is None
    assert not hasattr(regressor(), "scaling_")


def test_a_first_batch_too_small_to_scale_by_is_remarked():
    with pytest.warns(UserWarning, match="only 1 row.*scaling_"):
        regressor(standardize=True).partial_fit(X[:1], Y[:1])
    with quiet():
        known = regressor(standardize=True).partial_fit(X[:32], Y[:32]).partial_fit(X[:1], Y[:1]).scaling_
        online = regressor(standardize=True)
        online.scaling_ = known
        assert_close(list(online.partial_fit(X[:1], Y[:1]).scaling_), list(known))
    with pytest.warns(UserWarning, match="standardize=True has no effect"):
        regressor().fit(X, Y).set_params(standardize=True).partial_fit(X, Y)


def test_a_cosine_schedule_runs_to_its_end_unless_it_stops_early():
    model = regressor(learning_rate="cosine", tol=1e9, n_iter_no_change=2, max_iter=12)
    assert model.fit(X, Y).n_iter_ == 12
    assert model.set_params(early_stopping=True).fit(X, Y).n_iter_ == 4


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: regressor(hidden_layer_sizes=(10**6, 10**6)).fit(X, Y), "hidden_layer_sizes.*2,147,483,647"),
        (lambda: regressor(hidden_layer_sizes=10**30).fit(X, Y), "hidden_layer_sizes.*narrower"),
        (
            lambda: regressor(hidden_layer_sizes=range(1, 10**12)).fit(X, Y),
            "hidden_layer_sizes.*1,000 layers",
        ),
        (lambda: gpunn.Network([10**6, 10**6]), "layer_sizes.*at most"),
        (lambda: gpunn.Network(range(1, 10**12)), "layer_sizes.*1,000 layers"),
        (lambda: gpunn.MLPEnsembleRegressor(None, 10**9).fit(X, Y), "n_estimators=1000000000.*10,000"),
        (
            lambda: gpunn.MLPEnsembleRegressor(regressor(hidden_layer_sizes=(999, 999)), 9999).fit(X, Y),
            "Lower n_estimators",
        ),
        (lambda: classifier().fit(np.zeros((100_001, 1)), np.arange(100_001)), "y has 100,001 classes"),
        (lambda: classifier().partial_fit(X, LABELS, classes=range(10**6)), "classes has 1,000,000 classes"),
    ],
)
def test_sizes_past_the_limits_are_refused(fit, message):
    with pytest.raises(ValueError, match=message):
        fit()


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


def test_advice_is_only_what_would_help():
    for standardize in (False, True):
        with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
            regressor(standardize=standardize).fit(X, Y)
        assert ("standardize" in str(caught[0].message)) != standardize
    model = classifier(warm_start=True).fit(X, LABELS)
    with pytest.raises(ValueError, match="Use with_new_head"):
        model.fit(X, LABELS + 1)
    with pytest.raises(ValueError, match="Use partial_fit"):
        model.fit(X, LABELS % 2)
    assert model.partial_fit(X, LABELS % 2).t_ == 240


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_rows_predicted_one_at_a_time_are_those_of_a_batch(method):
    predict = getattr(classifier(standardize=True, precision="float64").fit(X, LABELS), method)
    assert_close(np.concatenate([predict(row[None]) for row in X]), predict(X))


@pytest.mark.parametrize("rows", [1, 3])
def test_the_row_that_is_infinite_or_overflows_is_named(rows):
    model, x = classifier(activation="identity", precision="float64").fit(X, LABELS), X[:rows].copy()
    model.coefs_[0] *= 1e10
    x[-1] = 1e305
    with pytest.warns(RuntimeWarning, match=f"row {rows - 1} is not finite"):
        model.predict(x)
    x[-1, 2] = np.inf
    with pytest.raises(ValueError, match=f"row {rows - 1}, column 2"):
        model.predict(x)
