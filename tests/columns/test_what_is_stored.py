"""A saved model holds only what prediction needs."""

import pickle

import numpy as np
import pandas as pd
import pytest

import gpunn
from tests.columns.helpers import fit, one

pytestmark = pytest.mark.filterwarnings("ignore:Column")

ROWS = 600
RNG = np.random.default_rng(0)
X = RNG.normal(size=ROWS)
CARDS = 4 * 10**15 + RNG.integers(0, 10**11, ROWS)


def numbers_in(encoded):
    if isinstance(encoded, dict | list):
        parts = encoded.values() if isinstance(encoded, dict) else encoded
        return [number for part in parts for number in numbers_in(part)]
    return np.ravel(encoded).tolist() if isinstance(encoded, float | int | np.ndarray) else []


def test_no_stored_form_holds_a_private_cell(tmp_path):
    frame = pd.DataFrame(
        {
            "x": X,
            "email": [f"secret{row}@clinic.example" for row in range(ROWS)],
            "weight": [f"secret remark {row % 2}" if row < 20 else str(x) for row, x in enumerate(X)],
            "rating": ["secret call" if row == 7 else str(row % 5) for row in range(ROWS)],
            "seldom": [f"secret{row}" if row < 9 else None for row in range(ROWS)],
            "lists": [["secret"]] * ROWS,
            "constant": "secret",
            "card": CARDS,
        }
    )
    model = gpunn.TabularRegressor(1, effort="fast", random_state=0).fit(frame, X)
    model.save(tmp_path / "file")
    forms = [pickle.dumps(model), pickle.dumps(gpunn.TableEncoder().fit(frame, X)), model.summary().encode()]
    if pytest.importorskip("onnx"):
        model.to_onnx(tmp_path / "graph")
    for form in (*forms, *(path.read_bytes() for path in tmp_path.iterdir())):
        assert b"secret" not in form
        spellings = [(str(card).encode(), np.float64(card).tobytes()) for card in CARDS]
        assert not any(text in form or little in form or little[::-1] in form for text, little in spellings)


@pytest.mark.parametrize(
    "ids",
    [
        CARDS,
        CARDS[:40].repeat(15),
        RNG.integers(10**8, 10**9, ROWS),
        RNG.lognormal(10, 2, ROWS),
        np.where(np.arange(ROWS) == 5, CARDS, np.nan),
        np.where(np.arange(ROWS) % 9, 0, CARDS),
    ],
    ids=["cards", "repeated cards", "nine digits", "amounts", "one card", "mostly zero"],
)
def test_no_stored_number_gives_a_value_away(ids):
    ranks = np.unique(ids, return_inverse=True)[1]
    stored = np.abs(numbers_in(fit(one(ids), np.sin(7.0 * ranks), bins=16)[0].encode()))
    assert len(stored) > 10
    assert not np.isin(ids[ids > 0], np.concatenate([stored, 4 * stored, 20 * stored])).any()


def test_rounding_keeps_a_step_between_neighbouring_values():
    x = np.sort(CARDS)
    encoder, encoded = fit(one(x), (np.arange(ROWS) >= 277).astype(float))
    bins = encoded[:, encoder.blocks["piecewise_linear"]] / encoder.columns[0].parts["value"].gain
    assert (bins[277] - bins[276]).max() >= 0.9
