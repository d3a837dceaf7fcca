"""Stacks of different shapes share one GPU, each on its own stream."""

import importlib
import json
import signal
import time

import numpy as np
import pytest

import gpunn
from gpunn.training import trainer
from gpunn.training.progress import ProgressBar
from tests.support import REFERENCE, assert_close, needs_counters, problem, run_python

pytestmark = pytest.mark.gpu
X, Y = problem(60, 4, 1, "huber")
Y = Y[:, 0]


def models(**options):
    shared = {"batch_size": 20, "max_iter": 3, "precision": "float64", "random_state": 0, "device": "cuda"}
    return [gpunn.MLPRegressor(hidden_layer_sizes=units, **shared | options) for units in (3, 3, 4, (2, 2))]


@pytest.fixture
def streams(monkeypatch):
    """The stream of each call of an engine that trains."""
    cupy, graph = (importlib.import_module(name) for name in ("cupy", "gpunn.engines.cuda.graph"))
    seen, run = [], graph.GraphEngine.run

    def note(*arguments):
        seen.append(cupy.cuda.get_current_stream().ptr)
        run(*arguments)

    monkeypatch.setattr(graph.GraphEngine, "run", note)
    return seen


@pytest.mark.parametrize("engine", ["graph", "fused"])
def test_each_model_ends_as_it_would_alone(engine):
    together = gpunn.fit_together(models(engine=engine, early_stopping=True), X, Y)
    for model, alone in zip(together, models(early_stopping=True, **REFERENCE)):
        assert_close(model.coefs_, alone.fit(X, Y).coefs_)
        assert_close(model.validation_scores_, alone.validation_scores_)


def test_they_run_at_once_and_later_fits_use_the_same_streams(streams):
    for _ in range(2):
        gpunn.fit_together(models(engine="graph"), X, Y)
    assert len(set(streams[:3])) == len(set(streams)) == 3


def test_ctrl_c_keeps_every_stack(monkeypatch, streams):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    monkeypatch.setattr(ProgressBar, "advance", lambda *_: len(streams) == 5 and signal.raise_signal(2))
    interrupted = models(engine="graph", max_iter=99)
    try:
        with pytest.raises(KeyboardInterrupt):
            gpunn.fit_together(interrupted, X, Y)
    finally:
        signal.signal(signal.SIGINT, before)
        monkeypatch.undo()
    for model, alone in zip(interrupted, models(**REFERENCE)):
        epochs = model.network_._state.steps // 3
        assert_close(model.coefs_, alone.set_params(max_iter=epochs).fit(X, Y).coefs_)


def test_compiling_counts_towards_max_time_and_leaves_no_network_untrained(monkeypatch):
    clock, build, late = time.perf_counter, trainer.build_engine, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000 * bool(late))
    monkeypatch.setattr(trainer, "build_engine", lambda *given: late.append(1) or build(*given))
    fitted = gpunn.fit_together(models(engine="graph", max_iter=99, max_time=900), X, Y)
    assert [model.n_iter_ for model in fitted] == [1] * 4
    late.clear()
    table, epochs = gpunn.TabularRegressor(8, max_time=900, random_state=0, device="cuda"), []
    table.fit(X[:32, :1], Y[:32], callback=lambda model: epochs.append(len(model._model.ensemble.states)))
    assert epochs[-1] == 8 and len(epochs) <= 4


@needs_counters
@pytest.mark.parametrize("rows", [400, 10_000], ids=["one stage", "several stages"])
def test_a_table_s_inputs_are_uploaded_once_and_few_kernels_are_compiled(rows):
    code = f"import json, bench.gpu_work as w; print(json.dumps(w.table_work({rows}, 2)))"
    fit = json.loads(run_python(code))
    assert fit["uploads of the inputs"] == 1
    assert 0 < fit["kernels compiled"] <= 30


def test_the_next_epoch_is_planned_early_in_this_one(monkeypatch):
    events, build = [], trainer.build_engine

    def in_short_calls(*given):
        name, engine = build(*given)
        engine.steps_per_call, run = 1, engine.run
        engine.run = lambda *steps: (events.append("run"), run(*steps))
        return name, engine

    plan = trainer.Planner.plan_ahead
    monkeypatch.setattr(
        trainer.Planner, "plan_ahead", lambda planner: (events.append("plan"), plan(planner))[1]
    )
    monkeypatch.setattr(trainer, "build_engine", in_short_calls)
    gpunn.Network([4, 2], device="cuda", engine="graph").fit(X, np.arange(60) % 2, 1, 20)
    assert events == ["run", "plan", "run", "run"]
