"""`fit_together(..., rows=)`: each model ends as if it had been fitted alone on its rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone

from gpunn import MLPClassifier, MLPRegressor, fit_together
from gpunn.training.trainer import Trainer
from tests.support import REFERENCE, assert_close, problem

X, LABELS = problem(70, 4, 3, "cross_entropy")
Y, WEIGHTS = X[:, 0] * X[:, 1], 1.0 + np.arange(70) % 3
BASE = {"hidden_layer_sizes": 4, "batch_size": 8, "max_iter": 3, "precision": "float64", "random_state": 0}
ROWS = [slice(10, 50), X[:, 2] > 0, np.random.default_rng(0).integers(0, 70, 90), np.arange(-1, -30, -1)]


def assert_as_alone(models, rows, data, y, weights):
    for model, own in zip(models, rows, strict=True):
        alone = clone(model).set_params(**REFERENCE).fit(data[own], y[own], weights[own])
        assert_close(model.coefs_, alone.coefs_, 1e-9)
        assert_close(model.loss_curve_, alone.loss_curve_, 1e-9)
        assert_close(getattr(model, "classes_", [0]), getattr(alone, "classes_", [0]))


@pytest.mark.parametrize("early_stopping", [False, True])
def test_models_on_rows_of_their_own_are_one_stack(early_stopping, placement, monkeypatch):
    sizes, load = [], Trainer.load
    monkeypatch.setattr(Trainer, "load", lambda self, fits: (sizes.append(len(fits)), load(self, fits)))
    options = {
        "standardize": True,
        "dropout": 0.2,
        "learning_rate": "cosine",
        "early_stopping": early_stopping,
    }
    models = [MLPRegressor(**BASE, **options, **placement) for _ in ROWS]
    fit_together(models, X, Y, WEIGHTS, rows=ROWS)
    assert sizes == [4]
    assert_as_alone(models, ROWS, X, Y, WEIGHTS)


@pytest.mark.parametrize("container", [np.asarray, sparse.coo_matrix, pd.DataFrame, np.ndarray.tolist])
def test_each_classifier_has_the_classes_of_its_own_rows(container):
    rows = [*ROWS, LABELS != 1]
    models = [MLPClassifier(**BASE, **REFERENCE, class_weight="balanced", early_stopping=True) for _ in rows]
    fit_together(models, container(X), list(LABELS), WEIGHTS, rows=rows)
    assert models[-1].classes_.tolist() == [0, 2]
    assert_as_alone(models, rows, X, LABELS, WEIGHTS)


def test_a_row_that_no_model_takes_may_hold_anything():
    y, rows = np.where(np.arange(70) == 3, np.nan, Y), [slice(4, 30), slice(30, None)]
    models = fit_together([MLPRegressor(**BASE, **REFERENCE) for _ in rows], X, y, WEIGHTS, rows=rows)
    assert_as_alone(models, rows, X, y, WEIGHTS)
    with pytest.raises(ValueError, match="y contains NaN"):
        fit_together(models, X, y, rows=[slice(1, 30), slice(30, None)])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([None], "1 entries for 2 models"),
        ({"a": [0], "b": [1]}, r"values\(\)"),
        ([None, []], r"rows\[1\] is empty"),
        ([None, [0, 70]], r"rows\[1\] holds 70, but X has 70 rows"),
        ([[True, False], None], r"rows\[0\].*mask of all 70"),
        ([[0.0, 1.0], None], r"rows\[0\].*float64"),
        ([None, [0, 3]], r"models\[1\], on its 2 rows: sample_weight is zero"),
    ],
)
def test_bad_rows_are_named_and_change_no_model(rows, message):
    models = [MLPRegressor(**BASE), MLPRegressor(**BASE)]
    with pytest.raises(ValueError, match=message):
        fit_together(models, X, Y, WEIGHTS - 1, rows=rows)
    assert [vars(model) for model in models] == [vars(MLPRegressor(**BASE))] * 2
