"""Free text is used, and IDs are not."""

import math
import time
import uuid

import numpy as np
import pandas as pd
import pytest

from gpunn.columns import fitting, text
from tests.columns.helpers import ROWS, X, fit, inputs, one
from tests.support import assert_close

WORDS = ["".join(letters) for letters in np.random.default_rng(0).choice(list("abcdefghij"), (300, 6))]


def reviews(rows, seed):
    """One word among a dozen decides the target."""
    rng = np.random.default_rng(seed)
    y = rng.choice([-1.0, 1.0], rows)
    verdicts = np.where(y > 0, "great", "awful")
    return [" ".join(rng.permutation([*rng.choice(WORDS, 11), verdict])) + "." for verdict in verdicts], y


@pytest.fixture(scope="module")
def encoder():
    texts, y = reviews(400, 0)
    return fit(one(texts), y)[0]


def test_the_word_that_matters_is_found(encoder):
    texts, y = reviews(100, 1)
    encoded = inputs(encoder, one(texts))
    assert encoder.input_names()[-2:] == ["c_topic_31", "c_estimate_0"]
    assert (np.sign(encoded[:, -1]) == y).all()
    assert np.abs(np.corrcoef(encoded[:, :-1].T, y)[-1, :-1]).max() > 0.8


@pytest.mark.parametrize("sampled", [50_000, 300])
def test_a_text_is_not_told_its_own_target(sampled, monkeypatch):
    monkeypatch.setattr(fitting, "_SAMPLED_ROWS", sampled)
    texts, noise = reviews(400, 0)[0], np.random.default_rng(5).normal(size=400)
    encoder, encoded = fit(one(texts), noise)
    assert abs(np.corrcoef(encoded[:, -1], noise)[0, 1]) < 0.15
    assert np.corrcoef(inputs(encoder, one(texts))[:, -1], noise)[0, 1] > 0.6
    assert_close(inputs(encoder, one(texts))[:, :-1], encoded[:, :-1], 1e-6)


def test_case_and_the_other_rows_do_not_matter(encoder):
    texts = [*reviews(20, 1)[0], None, "zzz"]
    expected = inputs(encoder, one(texts))
    assert_close(np.vstack([inputs(encoder, {"c": cell and cell.upper()}) for cell in texts]), expected, 0)


def test_text_in_another_language_is_refused(encoder):
    with pytest.raises(ValueError, match="'c' is missing, or has no known word, in 5 of 5 rows"):
        inputs(encoder, one(["ganz furchtbar"] * 5))


def test_a_deadline_shortens_the_reading_of_long_text(monkeypatch):
    """On a clock that only hashing moves, by a second for each character."""
    clock, find_terms = [0], text._find_terms

    def slow(texts, longest):
        clock[0] += sum(len(cell[:longest]) for cell in texts)
        return find_terms(texts, longest)

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(text, "_find_terms", slow)
    texts, y = reviews(3000, 0)
    frame, costs = one([cell * 12 for cell in texts]), []
    for allowed in (math.inf, 1e9, 5e6):
        clock[0] = 0
        encoder, encoded = fit(frame, y, deadline=allowed)
        costs.append(clock[0])
        assert (np.sign(encoded[:, -1]) == y).mean() > 0.99
        assert ("characters" in encoder.summary()) == (allowed == 5e6)
    assert costs[2] < 5e6 / 3 < costs[0]
    assert_close(inputs(encoder, frame)[:, :-1], encoded[:, :-1], 1e-6)  # prediction reads as much as fit


def test_text_without_spaces_is_text():
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("这个产品很好不错太差了质量"), 9)) for _ in range(ROWS)]
    assert fit(one(texts))[0].summary().startswith("c  text:")


@pytest.mark.parametrize(
    "spell",
    [
        lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
        lambda n: f"{WORDS[n]}.{WORDS[n % 7]}@example.org",
        lambda n: f"Order no. {n} of 2024",
        lambda n: f"AB{n:03} {n * 7919:X} {n % 7}",
    ],
)
def test_ids_are_left_out(spell):
    with pytest.warns(UserWarning, match="'id' is left out: .* as in an ID"):
        encoder, _ = fit(pd.DataFrame({"id": [spell(n) for n in range(ROWS)], "x": X}))
    assert set(encoder.sources) == {1}


def test_phrases_that_repeat_are_categories():
    assert len(fit(one(reviews(40, 0)[0] * 5))[0].columns[0].categories) == 40
