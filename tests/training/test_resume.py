import os
import signal
import subprocess

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import gpunn
from tests.support import assert_close, environment, problem, python_command

X, LABELS = problem(90, 4, 3, "cross_entropy")
WEIGHTS = 1.0 + np.arange(90) % 3


def model_of(kind, placement):
    if kind == "network":
        return gpunn.Network([4, 6, 3], dropout=0.2, random_state=0, **placement)
    options = {
        "dropout": 0.2,
        "batch_size": 32,
        "max_iter": 9,
        "random_state": 0,
        "standardize": True,
        **placement,
    }
    if kind == "adaptive":
        return gpunn.MLPClassifier(
            6, solver="sgd", learning_rate="adaptive", tol=1, n_iter_no_change=2, **options
        )
    member = gpunn.MLPClassifier(
        6, learning_rate="cosine", learning_rate_init=0.1, early_stopping=True, n_iter_no_change=2, **options
    )
    return member if kind == "early" else gpunn.MLPEnsembleClassifier(member, 3, random_state=0)


def fit(model, **options):
    more = {"epochs": 9, "batch_size": 32} if isinstance(model, gpunn.Network) else {}
    model.fit(X, LABELS, sample_weight=WEIGHTS, **more, **options)
    return model


def everything(model):
    networks = [getattr(member, "network_", member) for member in getattr(model, "estimators_", [model])]
    states = [network._state for network in networks]
    return [np.array(part) for s in states for part in (s.parameters, s.moments, s.progress.history.loss)]


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("kind", ["network", "adaptive", "early", "ensemble"])
def test_a_killed_fit_resumes_to_the_same_bits(kind, placement, tmp_path):
    path = tmp_path / "run.safetensors"
    code = f"""
        import itertools, os, signal
        from tests.training.test_resume import fit, model_of
        epochs = itertools.count(1)
        kill = lambda model: next(epochs) == 4 and os.kill(os.getpid(), signal.SIGKILL)
        fit(model_of({kind!r}, {placement!r}), checkpoint={str(path)!r}, checkpoint_interval=0, callback=kill)
    """
    assert subprocess.run(python_command(code), env=environment()).returncode == -signal.SIGKILL
    resumed, unbroken = gpunn.load(path), everything(fit(model_of(kind, placement)))
    assert len(everything(resumed)[2]) == 3
    resumed.resume(X, LABELS, sample_weight=WEIGHTS)
    assert_close(everything(resumed), unbroken, 0)
    finished = gpunn.load(path)  # the resumed fit went on saving, and a second resume has nothing to do
    finished.resume(X, LABELS, sample_weight=WEIGHTS)
    assert_close(everything(finished), unbroken, 0)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_kills_at_any_moment_leave_a_checkpoint_that_opens(tmp_path):
    path = tmp_path / "run.safetensors"
    code = f"""
        import os, threading, time, numpy as np, gpunn
        X = np.linspace(0, 1, 20)[:, None]
        if os.path.exists({str(path)!r}):
            net, start = gpunn.load({str(path)!r}), lambda **more: net.resume(X, X, **more)
        else:
            net = gpunn.Network([1, 400, 400, 1], "relu", "squared_error", 0, 0, device="cpu", engine="eager")
            saving = dict(checkpoint={str(path)!r}, checkpoint_interval=0)
            start = lambda **more: net.fit(X, X, 10**6, **saving, **more)
        kill = threading.Timer(np.random.rand() / 20, os.kill, (os.getpid(), 9))
        kill.daemon = True  # beside any other thread BLAS keeps its own, and may round differently
        calls = []
        start(callback=lambda net: calls.append(1) or (len(calls) == 2 and kill.start()))
    """
    epochs = 0
    for _ in range(5):
        assert subprocess.run(python_command(code), env=environment()).returncode == -signal.SIGKILL
        before, epochs = epochs, len(gpunn.load(path).history_.loss)
        assert epochs > before
    unbroken = gpunn.Network(
        [1, 400, 400, 1], loss="squared_error", random_state=0, device="cpu", engine="eager"
    )
    unbroken.fit(*[np.linspace(0, 1, 20)[:, None]] * 2, epochs)
    assert_close(gpunn.load(path).theta, unbroken.theta, 0)


def test_other_data_is_refused_but_another_container_is_not(tmp_path):
    model = fit(model_of("early", {"device": "cpu"}), checkpoint=tmp_path / "run")
    loaded = gpunn.load(tmp_path / "run")
    for data in [
        (X[::-1], LABELS[::-1], WEIGHTS),
        (X, LABELS, None),
        (X + 1e-12, LABELS, WEIGHTS),
        (X, np.roll(LABELS, 1), WEIGHTS),
    ]:
        with pytest.raises(ValueError, match="The data differs"):
            loaded.resume(*data)
    assert_close(
        loaded.resume(np.asfortranarray(X), pd.Series(LABELS), list(WEIGHTS)).coefs_, model.coefs_, 0
    )
    with pytest.raises(ValueError, match="no run to resume"):
        fit(clone(model)).resume(X, LABELS, WEIGHTS)


def test_checkpoints_keep_their_interval(tmp_path):
    seen = []
    fit(
        model_of("network", {"device": "cpu"}),
        checkpoint=tmp_path / "run",
        callback=lambda _: seen.extend(tmp_path.iterdir()),
    )
    assert seen == []
    assert [path.name for path in tmp_path.iterdir()] == ["run"]
