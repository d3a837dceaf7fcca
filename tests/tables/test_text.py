"""Free text is used, and IDs are not."""

import uuid

import numpy as np
import pandas as pd
import pytest

from gpunn.tables import fitting
from tests.support import assert_close
from tests.tables.helpers import ROWS, X, fit, inputs, one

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
    assert_close(np.vstack([inputs(encoder, {"c": text and text.upper()}) for text in texts]), expected, 0)


def test_text_in_another_language_is_named(encoder):
    with pytest.warns(UserWarning, match="'c' is blank, or has no word that fit saw, in 5 of 5 rows"):
        inputs(encoder, one(["ganz furchtbar"] * 5))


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


def test_phrases_that_repeat_are_labels():
    assert len(fit(one(reviews(40, 0)[0] * 5))[0].columns[0].labels) == 40
