"""What a table model does differently from 10,000 rows."""

import numpy as np
import pytest

from gpunn import TabularRegressor
from gpunn.tables import explaining, holdout


@pytest.mark.parametrize(
    ("rows", "grouped", "held_out"),
    [(9_990, False, 999), (10_000, False, 500), (10_000, True, 1_000), (600_000, False, 20_000)],
)
def test_the_rows_that_a_member_holds_out(rows, grouped, held_out):
    groups = np.arange(rows) // 100 if grouped else None
    folds = holdout.assign_folds(np.arange(rows), groups, None, np.random.RandomState(0))
    assert set(np.bincount(folds)) == {held_out}


def test_fine_detail_in_two_columns_is_learned_and_explained():
    rng = np.random.default_rng(0)
    X, centres = rng.uniform(size=(11_000, 2)), rng.uniform(size=(300, 2))
    y = np.exp(-np.square((X[:, None] - centres) / 0.02).sum(axis=2)) @ rng.normal(size=300)
    model = TabularRegressor(8, random_state=0, device="cpu").fit(X[1000:], y[1000:])
    assert model.score(X[:1000], y[:1000]) > 0.97  # 0.96 without the sine networks

    fitted = model._fitted()
    inputs, output = fitted.encoder.transform(X[:50], ""), np.zeros(50, int)
    exact = explaining.shares(fitted.mixture, fitted.encoder, fitted.mean_inputs, inputs, output, "cpu", 512)
    assert np.abs(model.explain(X[:50]) / fitted.scale - exact).sum() < 0.01 * np.abs(exact).sum()
