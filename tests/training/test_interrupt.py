import os
import signal
import subprocess
import time

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

import gpunn
from gpunn.engines.base import step_flops
from gpunn.training import trainer
from gpunn.training.progress import ProgressBar
from tests.support import environment, problem, python_command

X, Y = problem(60, 4, 1, "huber")
Y = Y[:, 0]


@pytest.fixture(autouse=True)
def listening_for_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def ctrl_c(monkeypatch):
    """After the third call of an engine."""
    calls = []

    def advance(bar, rows):
        calls.append(rows)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(ProgressBar, "advance", advance)


def regressor(**options):
    return gpunn.MLPRegressor(hidden_layer_sizes=4, batch_size=20, random_state=0, **options)


def test_ctrl_c_keeps_what_was_learned_and_is_raised(ctrl_c, placement):
    model = regressor(**placement)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.n_iter_ == 2
    assert (model.predict(X) == regressor(max_iter=3, **placement).fit(X, Y).predict(X)).all()
    assert model.partial_fit(X, Y).network_._state.steps == 12


def test_ctrl_c_before_the_first_step_keeps_the_earlier_model(monkeypatch):
    model = regressor(max_iter=3, device="cpu").fit(X, Y)
    before = model.predict(X)
    monkeypatch.setattr(trainer, "build_engine", lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, -Y)
    assert (model.predict(X) == before).all()


@pytest.mark.parametrize("search", [GridSearchCV, gpunn.MLPSearchCV])
def test_ctrl_c_stops_a_search(ctrl_c, search):
    searching = search(regressor(device="cpu"), {"alpha": [0.1, 1]})
    with pytest.raises(KeyboardInterrupt):
        searching.fit(X, Y)
    assert not hasattr(searching, "cv_results_")


def test_ctrl_c_keeps_every_model_of_a_stack(ctrl_c):
    models = [regressor(alpha=alpha, device="cpu") for alpha in (0, 1)]
    waiting = regressor(solver="lbfgs", max_iter=9, device="cpu").fit(X, Y)
    before = waiting.predict(X)
    with pytest.raises(KeyboardInterrupt):
        gpunn.fit_together([*models, waiting], X, Y)
    assert (waiting.predict(X) == before).all()
    assert [model.n_iter_ for model in models] == [2, 2]


def test_after_ctrl_c_only_the_checkpoint_resumes(ctrl_c, tmp_path):
    model = regressor(early_stopping=True, max_iter=6, device="cpu")
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y, checkpoint=tmp_path / "run", checkpoint_interval=0)
    with pytest.raises(ValueError, match="Load the file"):
        model.resume(X, Y)
    assert (gpunn.load(tmp_path / "run").resume(X, Y).predict(X) == model.fit(X, Y).predict(X)).all()


def test_each_call_of_an_engine_is_bounded(placement, monkeypatch):
    built, build = [], trainer.build_engine
    monkeypatch.setattr(
        trainer, "build_engine", lambda *given: built.append((given[-1], build(*given))) or built[-1][1]
    )
    regressor(max_iter=1, **placement).fit(X, Y)
    ((task, (_, engine)),) = built
    assert 0 < engine.steps_per_call * step_flops(task) <= (1e10 if placement["device"] == "cpu" else 4e11)


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_real_signal_ends_an_epoch_of_hours(engine):
    code = f"""
        import signal, numpy as np, gpunn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.ones((3_000_000, 2), np.float32)
        net = gpunn.Network([2, 2000, 2000, 1], loss="squared_error", device="cpu", engine="{engine}")
        net.fit(X[:1], X[:1, 0], 1)
        before = net.predict(X[:1])
        try:
            print(flush=True)
            net.fit(X, X[:, 0], 1, 2)
        except KeyboardInterrupt:
            print(np.isfinite(net.predict(X[:1])).item(), (net.predict(X[:1]) != before).item())
    """
    with subprocess.Popen(
        python_command(code), env=environment(), stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            child.stdout.readline()
            time.sleep(2.5)
            child.send_signal(signal.SIGINT)
            assert child.communicate(timeout=60)[0] == "True True\n"
        finally:
            child.kill()


def test_time_that_runs_out_cuts_an_epoch_short():
    rows = np.ones((200_000, 2))
    model = gpunn.MLPRegressor(batch_size=1, max_time=1e-9, device="cpu", engine="eager").fit(
        rows, rows[:, 0]
    )
    assert model.n_iter_ == 1
    assert 0 < model.t_ < len(rows)
