import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import gpunn
from tests.columns.helpers import shops
from tests.support import assert_close

pl = pytest.importorskip("polars")

TableEncoder = gpunn.TableEncoder
X, Y = shops()


@pytest.mark.filterwarnings("ignore:Column .* is left out")
@estimator_checks.parametrize_with_checks([TableEncoder()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore:X has .*feature names")
@pytest.mark.parametrize(
    "name",
    [
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_global_output_transform_pandas",
        "check_set_output_transform_polars",
    ],
)
def test_scikit_learns_checks_of_names_and_containers(name):
    getattr(estimator_checks, name)("TableEncoder", TableEncoder())


def test_a_linear_model_learns_from_a_raw_table():
    assert cross_val_score(make_pipeline(TableEncoder(), Ridge()), X, Y, cv=2).min() > 0.85
    classes = np.where(Y > 0, "high", "low")
    assert cross_val_score(make_pipeline(TableEncoder(), LogisticRegression()), X, classes, cv=2).min() > 0.8


def test_outputs_are_named_for_their_columns():
    frame = pd.DataFrame({"a": [1, 2, None], "town": ["x", "y", None], "town_x": [1, 2, 3]}, index=[7, 8, 9])
    result = TableEncoder().set_output(transform="pandas").fit_transform(frame)
    assert list(result) == [
        *("town_x_score", "a", "town_x", "a_missing"),
        *("town_missing", "town_x_2", "town_y"),
    ]
    assert result["town_y"].to_dict() == {7: 0, 8: 1, 9: 0}


def test_it_takes_dicts_and_gives_polars_and_survives_a_pickle():
    encoder = TableEncoder(bins=4).fit(X, Y)
    copy = pickle.loads(pickle.dumps(encoder)).set_output(transform="polars")
    result = copy.transform(X[:3].to_dict("records"))
    assert isinstance(result, pl.DataFrame) and "size_bin0" in result.columns
    assert_close(result.to_numpy(), encoder.transform(X)[:3], 0)
    assert copy.summary().startswith("size   numbers")


def test_it_works_on_some_columns_of_a_column_transformer():
    transformer = make_column_transformer((TableEncoder(), ["town"])).fit(X)
    assert "tableencoder__town_Oslo" in transformer.get_feature_names_out()


def test_fit_transform_shows_no_row_its_own_target():
    noise, encoder = np.random.default_rng(0).normal(size=len(X)), TableEncoder()
    assert abs(np.corrcoef(encoder.fit_transform(X[["shop"]], noise)[:, 0], noise)[0, 1]) < 0.07
    assert np.corrcoef(encoder.transform(X[["shop"]])[:, 0], noise)[0, 1] > 0.2
    assert np.abs(encoder.fit_transform(X[["shop"]], Y, groups=X["shop"])[:, 0]).max() < 1e-6


def test_the_copies_of_a_row_do_not_show_it_its_own_target():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": [f"s{i}" for i in rng.integers(0, 400, 500)], "x": rng.normal(size=500)})
    rows, noise = np.repeat(np.arange(500), 3), rng.normal(size=500)
    encoded = TableEncoder().fit_transform(frame.iloc[rows], noise[rows])
    assert abs(np.corrcoef(encoded[:, 0], noise[rows])[0, 1]) < 0.15


@pytest.mark.parametrize("name", ["TableEncoder", "TabularRegressor", "TabularClassifier"])
def test_too_many_rows_are_refused_before_any_is_read(name):
    ones = np.broadcast_to(np.float32(1), (2**31, 1))
    for table in (ones, {"a": ones[:, 0]}):
        with pytest.raises(ValueError, match=r"2,147,483,648 rows\. Give at most 2,147,483,647"):
            getattr(gpunn, name)().fit(table, ones[:, 0])


@pytest.mark.parametrize(
    ("y", "target_type", "means"),
    [
        (None, "auto", 0),
        (Y, "auto", 1),
        ([f"${value:.2f}" for value in Y], "auto", 1),
        (Y > 0, "auto", 1),
        (np.arange(1500) % 4, "auto", 4),
        (np.arange(1500) % 4, "quantities", 1),
        (np.arange(1500) % 25, "classes", 25),
        (pd.Categorical(np.arange(1500) % 25), "auto", 25),
        (["a", "b", "c", None] * 375, "auto", 3),
        (np.column_stack([Y, np.where(Y > 0, Y, np.nan)]), "auto", 2),
    ],
)
def test_there_is_a_mean_for_each_quantity_or_class(y, target_type, means):
    outputs = TableEncoder(target_type=target_type).fit_transform(X[["shop"]], y)
    assert outputs.shape == (1500, 64 + means + bool(means))  # and a count
    assert np.isfinite(outputs).all()


@pytest.mark.parametrize(
    ("parameters", "given", "message"),
    [
        ({"bins": -1}, {}, "bins=-1"),
        ({"on_drift": "ignore"}, {}, "on_drift='ignore'"),
        ({"target_type": "class"}, {}, "target_type='class'"),
        ({}, {"y": Y[1:]}, "y has 1499 values, but X has 1500 rows"),
        ({}, {"y": Y, "groups": "shop"}, "groups cannot be read"),
    ],
)
def test_a_mistake_is_named_and_leaves_it_unfitted(parameters, given, message):
    encoder = TableEncoder(**parameters)
    with pytest.raises(ValueError, match=message):
        encoder.fit(X, **given)
    with pytest.raises(NotFittedError):
        encoder.transform(X)
