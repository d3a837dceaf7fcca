"""What a table model does differently from 10,000 rows."""

import numpy as np

from gpunn import TabularRegressor
from gpunn.tabular import explaining


def test_fine_detail_in_two_columns_is_learned_and_explained():
    rng = np.random.default_rng(0)
    X, centres = rng.uniform(size=(11_000, 2)), rng.uniform(size=(300, 2))
    y = np.exp(-np.square((X[:, None] - centres) / 0.02).sum(axis=2)) @ rng.normal(size=300)
    model = TabularRegressor(random_state=0, device="cpu").fit(X[1000:], y[1000:])
    assert model.score(X[:1000], y[:1000]) > 0.97  # 0.96 without the sine networks

    fitted = model._fitted()
    inputs, output = fitted.encoder.transform(X[:50], ""), np.zeros(50, int)
    exact = explaining.shares(fitted.ensemble, fitted.encoder, fitted.mean_inputs, inputs, output, "cpu", 512)
    assert np.abs(model.explain(X[:50]) - exact).sum() < 0.01 * np.abs(exact).sum()
