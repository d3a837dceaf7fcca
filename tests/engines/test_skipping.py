"""`compiled`'s products that skip zeros. They run here on any CPU."""

import ctypes

import numpy as np
import pytest

import gpunn
from gpunn import MLPClassifier
from gpunn.engines.numba import rules, skipping
from tests.support import assert_close, problem

DENSE, LABELS = problem(401, 203, 5, "cross_entropy")
MOSTLY_ZEROS = DENSE * (DENSE > 0.7)


@pytest.fixture(autouse=True)
def skipped(monkeypatch):
    """For each large layer and thread, whether its last batch took the skipping way."""
    flags, init = [], skipping.Choice.__init__

    def note(self, memory, *arguments):
        init(self, memory, *arguments)
        flags.append((ctypes.c_int64.from_address(self._skips), memory))  # which keeps the flag alive

    monkeypatch.setattr(skipping, "SUITS_CPU", True)
    monkeypatch.setattr(skipping.Choice, "__init__", note)
    return lambda: [bool(flag.value) for flag, _ in flags]


def model(engine, hidden=(197, 256), **options):
    options = {"batch_size": 134, "max_iter": 2, "random_state": 0, "precision": "float64"} | options
    return MLPClassifier(hidden, device="cpu", engine=engine, **options)


@pytest.mark.parametrize(
    ("threads", "options"),
    [
        (1, {}),
        (2, {"dropout": 0.2}),
        (3, {"max_grad_norm": 0.5}),
        (2, {"frozen_layers": 1}),
        (2, {"early_stopping": True, "validation_fraction": 0.33}),
    ],
)
def test_it_agrees_with_eager_and_repeats(threads, options, skipped, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: threads)
    first, second, eager = (
        model(engine, **options).fit(MOSTLY_ZEROS, LABELS) for engine in ("compiled", "compiled", "eager")
    )
    assert set(skipped()) == {True}
    assert_close(first.coefs_, second.coefs_, 0)
    assert_close(first.coefs_ + first.intercepts_, eager.coefs_ + eager.intercepts_)
    assert_close(first.loss_curve_, eager.loss_curve_)


def test_it_agrees_in_float32(skipped):
    options = {"precision": "float32", "solver": "sgd", "learning_rate_init": 0.05, "max_iter": 1}
    compiled, eager = (model(engine, **options).fit(MOSTLY_ZEROS, LABELS) for engine in ("compiled", "eager"))
    assert set(skipped()) == {True}
    assert_close(compiled.coefs_, eager.coefs_, 1e-5)


@pytest.mark.parametrize(
    ("hidden", "activation", "expected"),
    [((197, 256), "relu", [False, True]), ((197, 256), "tanh", [False, False]), ((40, 40), "relu", [])],
)
def test_only_large_layers_with_many_zeros_skip(hidden, activation, expected, skipped, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: 1)
    model("compiled", hidden, activation=activation).fit(DENSE, LABELS)
    assert skipped() == expected


def test_the_two_ways_mix_between_batches_and_threads(skipped, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: 2)
    X = np.where(np.arange(401)[:, None] // 100 % 2, MOSTLY_ZEROS, DENSE)[:400]
    options = {"hidden": (256,), "shuffle": False, "batch_size": 200}
    X[:200] = X[199::-1].copy()  # each thread meets both kinds
    compiled, eager = (model(engine, **options).fit(X, LABELS[:400]) for engine in ("compiled", "eager"))
    assert skipped() == [False, True]
    assert_close(compiled.coefs_, eager.coefs_)


def test_each_model_of_a_stack_reads_its_own_weights(skipped):
    stack = [model("compiled", random_state=seed) for seed in range(3)]
    gpunn.fit_together(stack, MOSTLY_ZEROS, LABELS)
    assert set(skipped()) == {True}
    for seed, member in enumerate(stack):
        assert_close(member.coefs_, model("eager", random_state=seed).fit(MOSTLY_ZEROS, LABELS).coefs_)
