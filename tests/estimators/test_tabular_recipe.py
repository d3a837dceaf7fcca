"""Which networks a table model trains."""

import numpy as np
import pytest

import gpunn
from gpunn.tabular import recipe
from gpunn.tabular.members import Training
from gpunn.tabular.weighting import last_stage_paid


@pytest.mark.parametrize(
    ("candidates", "stages", "paid"),
    [
        ([0.0, 0.05, 0.1], [0, 0, 0], False),
        ([0.0, 0.5, 0.6], [0, 0, 0], True),
        ([0.5, 0.6, 0.49], [0, 0, 1], False),
        ([0.5, 0.6, 0.3], [0, 0, 1], True),
        ([0.5, 0.6, -0.5], [0, 0, 1], True),  # no better alone, but its errors cancel the others'
    ],
)
def test_a_stage_pays_if_it_lowers_the_ensembles_loss(candidates, stages, paid):
    assert last_stage_paid(np.array(candidates), stages, lambda error: 1 + error**2) == paid


@pytest.mark.parametrize(("noise", "stages"), [(30, {0}), (0, {0, 1, 2})])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_noise_ends_the_training_early(noise, stages, device, monkeypatch):
    small = [
        recipe.Recipe("text", 8, 2, 0, 0.0, 0.02, 0.0, 0.0, epochs, 0, batch_size=128, stage=stage)
        for epochs, stage in [(1, 0), (1, 0), (3, 0), (10, 1), (10, 2)]
    ]
    monkeypatch.setattr(recipe, "recipes", lambda *_: small)
    trained, train = set(), Training._train

    def recording(self, members, *others):
        trained.update(member.recipe.stage for member in members)
        train(self, members, *others)

    monkeypatch.setattr(Training, "_train", recording)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(4000, 2))
    y = X[:, 0] * X[:, 1] + noise * rng.normal(size=4000)
    gpunn.TabularRegressor(5, random_state=0, device=device).fit(X, y)
    assert trained == stages


@pytest.mark.parametrize("rows", [200, 50_000])
def test_a_wide_table_gets_few_frequencies(rows):
    assert max(one.frequencies for one in recipe.recipes("best", 40, rows, 2000)) == 1
