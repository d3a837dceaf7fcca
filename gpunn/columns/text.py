"""Free text as a few numbers: hashed words and pairs of words, weighted by TF-IDF, then projected."""

from __future__ import annotations

import math
import re
import time
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpunn.program.parameters import Array

_BUCKETS, _MOST_TERMS = 1 << 20, 20_000
_SAMPLED_TEXTS = 1000
_LEAST_ROWS, _LEAST_CHARACTERS = 2000, 200  # that are read, however short the time is
_FITTING_COST = 3  # of the SVD and the regressions for a row, as a multiple of hashing its text
# Chinese and Japanese have no spaces, so each character counts as a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_SPACED_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def is_free_text(distinct: list[str]) -> bool:
    """Several words a cell, some of which recur. An ID has one word, or only its digits vary."""
    sample = distinct[:: max(1, len(distinct) // _SAMPLED_TEXTS)]
    cells = [_SPACED_WORD.findall(text[:1000].casefold()) for text in sample]
    words = [{word for word in cell if not any(map(str.isdigit, word))} for cell in cells]
    counts = Counter(word for cell in words for word in cell)
    recurring = {word for word, count in counts.items() if 1 < count < len(sample)}
    rows_with_one = sum(not recurring.isdisjoint(cell) for cell in words)
    return sum(len(cell) > 1 for cell in cells) > len(sample) / 2 and rows_with_one > len(sample) / 2


def affordable(sample: list[str], rows: int, seconds: float) -> tuple[int, int | None]:
    """How many rows to learn the terms from, and how many characters of each text to read, in that time.

    Half of the time goes to each. `sample` holds a few of the `rows` texts, and is hashed to time the work.
    """
    if seconds == math.inf:
        return rows, None
    _find_terms([""], None)  # the first call imports the vectorizer
    started = time.perf_counter()
    _find_terms(sample, None)
    a_row = max(time.perf_counter() - started, 1e-9) / len(sample)
    share, longest = seconds / 2 / (a_row * rows), None
    if share < 1:
        lengths = np.array(list(map(len, sample)))
        if (cut := max(_LEAST_CHARACTERS, int(share * lengths.mean()))) < lengths.max():
            longest, a_row = cut, a_row * lengths.clip(max=cut).sum() / lengths.sum()
    return max(_LEAST_ROWS, int(seconds / 2 / (_FITTING_COST * a_row))), longest


def _find_terms(texts: list[str], longest: int | None) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=_BUCKETS,
        preprocessor=lambda text: unicodedata.normalize("NFKC", text[:longest]).casefold(),
        token_pattern=_WORD.pattern,
        ngram_range=(1, 2),
        alternate_sign=False,
        binary=True,
        norm=None,
        dtype=np.float32,
    )
    return vectorizer.transform(texts)


@dataclass(frozen=True)
class Terms:
    """The hashed terms that recur in the training rows."""

    buckets: Array  # sorted
    idf: Array  # inverse document frequency
    longest: int | None = None  # characters that are read of each text; None for all

    @classmethod
    def fit(cls, texts: list[str], longest: int | None) -> tuple[Self, Any]:
        """Also gives `tf_idf` of these texts."""
        found = _find_terms(texts, longest)
        buckets, counts = np.unique(found.indices, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, np.count_nonzero(counts > 1))]
        commonest.sort()
        idf = 1 + np.log(len(texts) / counts[commonest])
        terms = cls(buckets[commonest].astype(np.int32), idf.astype(np.float32), longest)
        return terms, terms._weigh(found) if len(commonest) else None

    def tf_idf(self, texts: list[str]) -> Any:
        """A sparse row of length 1 for each text, or of zeros if it has no known term."""
        return self._weigh(_find_terms(texts, self.longest))

    def _weigh(self, found: Any) -> Any:
        from scipy.sparse import csr_array

        texts = found.shape[0]
        columns = np.searchsorted(self.buckets, found.indices).clip(max=len(self.buckets) - 1)
        known = self.buckets[columns] == found.indices
        rows = np.repeat(np.arange(texts, dtype=np.int32), np.diff(found.indptr))[known]
        columns = columns[known].astype(np.int32)
        weights = self.idf[columns]
        lengths = np.sqrt(np.bincount(rows, weights**2, texts)).astype(np.float32)
        return csr_array((weights / lengths[rows], (rows, columns)), (texts, len(self.buckets)))


def topics(tf_idf: Any, count: int, seed: int) -> Array:
    """(terms, topics): the leading singular vectors, on one scale, so that minor topics count for less."""
    from sklearn.utils.extmath import randomized_svd

    count = min(count, *tf_idf.shape)
    vectors = randomized_svd(tf_idf, count, n_iter=3, random_state=seed)[2].T
    deviation = float((tf_idf @ vectors).std(axis=0).max())
    return np.ascontiguousarray(vectors / (2 * deviation or 1.0), np.float32)


def target_weights(tf_idf: Any, targets: Array, weights: Array) -> Array:
    """(terms, outputs) of a ridge regression. The words that decide a target are seldom a leading topic."""
    from sklearn.linear_model import Ridge

    result = np.zeros((tf_idf.shape[1], targets.shape[1]), np.float32)
    for output, target in enumerate(targets.T):
        known = ~np.isnan(target)
        if known.sum() > 1:
            ridge = Ridge(solver="lsqr", tol=1e-3)
            result[:, output] = ridge.fit(tf_idf[known], target[known], weights[known]).coef_
    return result
