import json
from dataclasses import asdict, replace

import numpy as np
import pytest

import gpunn
from gpunn.command import main
from gpunn.command.tune import tune
from gpunn.engines import choice
from gpunn.engines.cuda import measuring, tuning
from gpunn.engines.cuda.fused import estimate, rules
from gpunn.engines.cuda.measuring import Measured, Shape
from tests.support import run_python

SHAPE = Shape((3, 8, 2), 4, 4)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_file_name", lambda: str(tmp_path / "costs.json"))
    tuning._stored.cache_clear()
    yield
    tuning._stored.cache_clear()


class Card:
    """A clock that runs as it would on a GPU whose steps and compiles take these seconds."""

    def __init__(self, steps, compiles):
        self.steps, self.compiles, self.now = steps, dict(compiles), 0.0

    def fit(self, engine, task):
        way = rules._forced.get() or engine
        self.now += 0.5 + self.compiles.pop(way, 0) + task.total_steps * self.steps[way]

    def tune(self):
        with choice.watching(self.fit):
            tune([SHAPE], clock=lambda: self.now)


def auto_s_engine():
    net = gpunn.Network(SHAPE.layers, loss="squared_error", device="cuda")
    net.fit(np.ones((4, 3)), np.ones((4, 2)), epochs=50, callback=lambda net: True)
    return net.engine_


@pytest.mark.gpu
@pytest.mark.parametrize(("block", "graph", "engine"), [(0.04, 0.5, "fused"), (0.5, 0.04, "graph")])
def test_auto_goes_by_what_the_card_measured(block, graph, engine, capsys):
    main(["info"])
    assert "tuned     no" in capsys.readouterr().out
    steps = {"block": block, "spread": 0.8, "graph": graph, "eager": 1.0, "compiled": 2.0}
    Card(steps, {"graph": 3.0, "block": 2.0, "spread": 1.0}).tune()
    printed = capsys.readouterr().out
    assert f"3-8-2 4 1 {4 / block:.0f} 5 {4 / graph:.0f} 4 2" in " ".join(printed.split())
    assert "at most 1.00 times" in printed
    assert tuning.stored_costs()["compile_graph"] == pytest.approx(3)
    assert auto_s_engine() == engine
    main(["info"])
    assert f"tuned     yes, in {tuning.path()}" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_fit_finds_a_card_s_costs():
    tasks = []
    with choice.watching(lambda _, task: tasks.append(task)):
        measuring.Trial(SHAPE, float).fit("eager", 1)
    tasks = [replace(tasks[0], batch=batch) for batch in (4, 64, 1024, 100_000)]
    factors = np.random.default_rng(0).uniform(0.3, 6, 99)
    true = estimate.Costs(
        **{name: cost * x for (name, cost), x in zip(asdict(estimate.Costs()).items(), factors)}
    )
    fitted = measuring.fit_costs([Measured(SHAPE, t, step_seconds=rules.estimates(t, true)) for t in tasks])
    unseen = replace(tasks[0], batch=300)
    assert rules.estimates(unseen, fitted) == pytest.approx(rules.estimates(unseen, true), rel=0.03)
    assert rules.estimates(unseen, estimate.Costs()) != pytest.approx(rules.estimates(unseen, true), rel=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_is_not_timed_or_stored(factor, monkeypatch, capsys):
    fit = measuring.Trial.fit

    def faulty(self, way, *arguments):
        seconds, weights = fit(self, way, *arguments)
        return seconds, weights * (factor if way == "spread" else 1)

    monkeypatch.setattr(measuring.Trial, "fit", faulty)
    with pytest.raises(ValueError, match="'fused, spread' differ from those of 'eager'"):
        tune([SHAPE])
    assert capsys.readouterr().out.split()[-5:] == ["right", "WRONG", "right", "right", "right"]
    assert not tuning.path().exists()


@pytest.mark.gpu
@pytest.mark.parametrize("text", ["", "{", "[1]", '{"graph_node": NaN}', json.dumps({"graph_node": -1.0})])
def test_damaged_costs_are_ignored(text):
    tuning.path().write_text(text)
    assert tuning.stored_costs() is None


def test_with_no_gpu_it_gives_the_cure():
    with pytest.raises(AssertionError, match=r"error: gpunn cannot use a GPU: .* Unset GPUNN_BACKEND\.\n$"):
        run_python("from gpunn.command import main; main(['tune'])", GPUNN_BACKEND="numpy")
