"""An epoch is planned during the one before, and the plan still follows what that one decided."""

import numpy as np
import pytest
from sklearn.base import clone

import gpunn
from gpunn.engines.numba.engine import Compiled
from gpunn.engines.numpy.eager import EagerCpu
from gpunn.training.bookkeeping import Bookkeeper
from gpunn.training.fit import ModelFit
from gpunn.training.plan import Planner
from tests.support import REFERENCE, assert_close, problem

X, Y = problem(50, 3, 1, "huber")
Y = Y[:, 0]
BASE = {"hidden_layer_sizes": 4, "batch_size": 16, "max_iter": 7, "precision": "float64", "random_state": 0}


@pytest.fixture
def planning_ahead(monkeypatch):
    """The CPU's `eager` then does the host's work as a GPU's engines do."""
    return lambda: monkeypatch.setattr(EagerCpu, "meanwhile", lambda engine, work: work())


@pytest.mark.parametrize("weights", [None, np.arange(50) % 3])
def test_stops_and_new_rates_reach_a_plan_that_was_made_ahead(weights, planning_ahead):
    own = [
        {"learning_rate": "adaptive", "tol": 9, "n_iter_no_change": 1},
        {"learning_rate": "invscaling", "random_state": 1},
        {"tol": 9, "n_iter_no_change": 2},
        {"learning_rate": "cosine", "dropout": 0.2, "weight_averaging": 0.5},
        {"max_iter": 2},
    ] * 2  # ten, so that a model can stop without being dropped from the stack
    own[-1] = own[-3] = {}
    models = [gpunn.MLPRegressor(**BASE | REFERENCE | options, solver="sgd") for options in own]
    alone = [clone(model).fit(X, Y, weights) for model in models]
    planning_ahead()
    for model, expected in zip(gpunn.fit_together(models, X, Y, weights), alone):
        assert_close(model.coefs_, expected.coefs_)
        assert_close(model.loss_curve_, expected.loss_curve_)
        assert model.network_._state.steps == expected.network_._state.steps


def test_a_spare_core_prepares_the_rows_of_a_stack_in_which_a_model_stops(monkeypatch):
    monkeypatch.setattr("gpunn.engines.numba.engine.thread_count", lambda: 64)
    monkeypatch.setattr("gpunn.engines.numba.engine._ROWS_WORTH_A_THREAD", 1)
    arrived, start = [], Compiled.start_epoch

    def note(engine, epoch):
        was_ready = "resolved" in vars(epoch.order)
        arrived.append((was_ready, (epoch.order.resolved >= 0).sum(axis=(0, 2)).tolist()))
        start(engine, epoch)

    monkeypatch.setattr(Compiled, "start_epoch", note)
    models = [gpunn.MLPRegressor(**BASE | REFERENCE | {"max_iter": epochs}) for epochs in (2, 4)]
    alone = [clone(model).fit(X, Y) for model in models]
    stack = gpunn.fit_together([model.set_params(engine="compiled") for model in models], X, Y)
    assert arrived == [(False, [50, 50]), (True, [50, 50]), (False, [0, 50]), (True, [0, 50])]
    for model, expected in zip(stack, alone):
        assert_close(model.coefs_, expected.coefs_)


def test_between_two_epochs_nothing_is_planned_and_no_model_is_visited(planning_ahead, monkeypatch):
    events = []

    def note(cls, name):
        method = getattr(cls, name)
        monkeypatch.setattr(
            cls, name, lambda *given, **more: (events.append(name), method(*given, **more))[1]
        )

    planning_ahead()
    for watched in [
        (EagerCpu, "totals"),
        (EagerCpu, "start_epoch"),
        (Planner, "_plan"),
        (ModelFit, "end_epoch"),
    ]:
        note(*watched)
    gpunn.MLPEnsembleRegressor(gpunn.MLPRegressor(**BASE, **REFERENCE), 9).fit(X, Y)
    gaps = [events[place + 1] for place, name in enumerate(events) if name == "totals"]
    assert gaps == ["start_epoch"] * 6 + ["end_epoch"]
    assert (events.count("_plan"), events.count("end_epoch")) == (7, 63)


@pytest.mark.parametrize("options", [{}, {"learning_rate": "cosine"}, {"tol": 9, "n_iter_no_change": 3}])
def test_results_that_were_postponed_end_as_those_taken_at_once(options, placement, monkeypatch):
    def fit():
        model = gpunn.MLPRegressor(**BASE | placement | options).fit(X, Y)
        return model.loss_curve_, model.t_, model.network_._state.steps, model.predict(X).tolist()

    postponed, postpone = [], Bookkeeper.postpone
    monkeypatch.setattr(Bookkeeper, "postpone", lambda *given: postponed.append(postpone(*given)))
    result = fit()
    assert len(postponed) == len(result[0]) - 1
    monkeypatch.setattr(Bookkeeper, "can_postpone", lambda books: False)
    assert fit() == result


def test_a_loss_that_diverges_is_not_postponed(monkeypatch):
    started, start = [], EagerCpu.start_epoch
    monkeypatch.setattr(EagerCpu, "start_epoch", lambda *given: started.append(start(*given)))
    wild = {"solver": "sgd", "learning_rate_init": 3.0, "activation": "identity", "max_iter": 9}
    with pytest.raises(gpunn.DivergenceError) as caught:
        gpunn.MLPRegressor(**BASE | REFERENCE | wild).fit(X, Y)
    assert 1 < len(started) < 9
    assert f"in epoch {len(started)}." in str(caught.value)
