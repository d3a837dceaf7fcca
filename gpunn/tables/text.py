"""Free text as a few numbers: hashed words and pairs of words, weighted by rarity, then projected."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpunn.layers.architecture import Array

_BUCKETS, _MOST_TERMS = 1 << 20, 20_000
_SAMPLED_TEXTS = 1000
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


def _count_terms(texts: list[str]) -> Any:
    from sklearn.feature_extraction.text import HashingVectorizer

    vectorizer = HashingVectorizer(
        n_features=_BUCKETS,
        preprocessor=lambda text: unicodedata.normalize("NFKC", text).casefold(),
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
    rarity: Array  # inverse document frequency

    @classmethod
    def fit(cls, texts: list[str]) -> Self:
        buckets, counts = np.unique(_count_terms(texts).indices, return_counts=True)
        commonest = np.argsort(-counts, kind="stable")[: min(_MOST_TERMS, np.count_nonzero(counts > 1))]
        commonest.sort()
        rarity = 1 + np.log(len(texts) / counts[commonest])
        return cls(buckets[commonest].astype(np.int32), rarity.astype(np.float32))

    def weigh(self, texts: list[str]) -> Any:
        """A sparse row of length 1 for each text, or of zeros if it has no known term."""
        from scipy.sparse import csr_array

        found = _count_terms(texts)
        columns = np.searchsorted(self.buckets, found.indices).clip(max=len(self.buckets) - 1)
        known = self.buckets[columns] == found.indices
        rows = np.repeat(np.arange(len(texts), dtype=np.int32), np.diff(found.indptr))[known]
        columns = columns[known].astype(np.int32)
        weights = self.rarity[columns]
        lengths = np.sqrt(np.bincount(rows, weights**2, len(texts))).astype(np.float32)
        return csr_array((weights / lengths[rows], (rows, columns)), (len(texts), len(self.buckets)))


def topics(weighed: Any, count: int, seed: int) -> Array:
    """(terms, topics): the leading singular vectors, on one scale, so that the lesser count for less."""
    from sklearn.utils.extmath import randomized_svd

    count = min(count, *weighed.shape)
    vectors = randomized_svd(weighed, count, n_iter=3, random_state=seed)[2].T
    deviation = float((weighed @ vectors).std(axis=0).max())
    return np.ascontiguousarray(vectors / (2 * deviation or 1.0), np.float32)


def target_weights(weighed: Any, targets: Array, weights: Array) -> Array:
    """(terms, outputs) of a ridge regression. The words that decide a target are seldom a leading topic."""
    from sklearn.linear_model import Ridge

    result = np.zeros((weighed.shape[1], targets.shape[1]), np.float32)
    for output, target in enumerate(targets.T):
        known = ~np.isnan(target)
        if known.sum() > 1:
            ridge = Ridge(solver="lsqr", tol=1e-3)
            result[:, output] = ridge.fit(weighed[known], target[known], weights[known]).coef_
    return result
