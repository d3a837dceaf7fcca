import json
from dataclasses import asdict

import numpy as np
import pytest

import gpunn
from gpunn.command import main, measuring
from gpunn.command.measuring import Measured, Shape
from gpunn.command.tune import tune
from gpunn.engines import choice
from gpunn.engines.base import step_flops
from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.fused import rules
from tests.engines.fused_cases import MANY, workload
from tests.support import run_python

SHAPE, STACK = Shape((3, 8, 2), 4, 4), Shape((3, 8, 2), 4, 4, models=2)


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "_FILE", str(tmp_path / "thresholds.json"))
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
            tune([SHAPE, STACK], 1.0, clock=lambda: self.now)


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
    assert auto_s_engine() == engine
    main(["info"])
    assert f"tuned     yes, in {tuning.path()}" in capsys.readouterr().out


def test_the_thresholds_are_where_the_times_cross():
    def measured(task):
        flops, models = step_flops(task), task.stack.models
        steps = {"block": flops / 1e11, "spread": 1e-5 * (flops / 1e6) ** 0.5 * models**0.5, "graph": 1e-3}
        shape = Shape(task.stack.architecture.sizes, task.batch, 1, models)
        compiles = {"graph": 2.0, "block": 1.0, "spread": 1.0}
        return Measured(shape, task, {}, compiles, steps | {"cpu": models * flops / 5e10})

    tasks = [workload((width, width, 1), "huber", 64).task() for width in (8, 64, 512, 4096, 16384)]
    found = measuring.find_thresholds([*map(measured, tasks + [MANY.task(n) for n in (2, 64)])], 0.5)
    assert found.gpu_flops == pytest.approx(5e10 * 2.5)
    assert (found.block_flops, found.spread_flops) == pytest.approx((1e6, 1e10))
    assert found.block_models == pytest.approx(step_flops(MANY.task()) / 1e6)
    assert found.gpu_step_flops < step_flops(tasks[0])  # this GPU always wins
    assert 1000 < found.fused_steps < 1100


def test_the_choice_of_device_follows_the_most_cautious_tuning():
    assert tuning.is_worth_a_gpu(1e13, 1e8)
    stored = {"a": tuning.Thresholds(gpu_flops=1e14), "b": tuning.Thresholds(gpu_flops=1.0)}
    tuning.path().write_text(json.dumps({name: asdict(own) for name, own in stored.items()}))
    tuning._stored.cache_clear()
    assert [tuning.is_worth_a_gpu(flops, 1e8) for flops in (1e13, 1e15)] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("factor", [1.01, np.nan])
def test_a_wrong_result_is_not_timed_or_stored(factor, monkeypatch, capsys):
    fit = measuring.Trial.fit

    def faulty(self, way, *arguments):
        seconds, weights = fit(self, way, *arguments)
        return seconds, weights * (factor if way == "spread" else 1)

    monkeypatch.setattr(measuring.Trial, "fit", faulty)
    with pytest.raises(ValueError, match="'fused, spread' differ from those of 'eager'"):
        tune([SHAPE], 1.0)
    assert capsys.readouterr().out.split()[-5:] == ["right", "WRONG", "right", "right", "right"]
    assert not tuning.path().exists()


@pytest.mark.parametrize(
    "text", ["", "{", "[1]", '{"a": 1}', *(f'{{"a": {{"gpu_flops": {bad}}}}}' for bad in ("NaN", -1, '"x"'))]
)
def test_a_damaged_file_is_ignored(text):
    tuning.path().write_text(text)
    assert not tuning._stored()


def test_with_no_gpu_it_gives_the_cure():
    with pytest.raises(AssertionError, match=r"error: gpunn cannot use a GPU: .* Unset GPUNN_BACKEND\.\n$"):
        run_python("from gpunn.command import main; main(['tune'])", GPUNN_BACKEND="numpy")
