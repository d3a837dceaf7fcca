"""The comparison reports only what it measured, and only from models that learned."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from bench import compare, limit, machine, report
from bench.contenders import decide
from bench.products import products, step_seconds
from bench.report import Cell
from bench.rounds import measure
from bench.trials import Job
from bench.workloads import WORKLOADS, learned, relative_error


def cell(contender: str, *values: float, row: str = "train", error: float = 0.1) -> Cell:
    made = Cell(row, "tiny", contender)
    for value in values:
        made.record({"status": "ok", "value": value, "error": error, "note": ""})
    return made


def test_a_missing_peer_is_shown_and_the_others_run(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "jax.py").write_text("raise ModuleNotFoundError('no jax', name='jax')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    jax, sklearn = measure([Job("train", "tiny", name, rehearse=True) for name in ("jax", "sklearn")], 2)
    assert (jax.status, jax.values, jax.broken) == ("missing", [], False)
    assert (sklearn.status, len(sklearn.values)) == ("ok", 2)
    text = report.table([cell("gpunn-compiled", 9.0), jax], "cpu")
    assert "missing" in text
    assert "jax not measured" in text


@pytest.mark.parametrize("error", [1.0, float("nan")])
def test_one_round_that_did_not_learn_voids_every_time(error: float) -> None:
    fast = cell("gpunn-compiled", 777.0)
    fast.record({"status": "ok", "value": 777.0, "error": error, "note": ""})
    cells = [fast, cell("jax", 1.0)]
    assert fast.broken
    assert report.ratios(cells, "cpu") == []
    assert "did not learn" in report.table(cells, "cpu")
    assert "777" not in report.table(cells, "cpu")


def test_every_model_must_beat_a_constant_and_be_finite() -> None:
    y = np.linspace(-1, 1, 10)
    assert learned(relative_error([y, y + 0.1], y))
    assert not learned(relative_error([y, 0 * y], y))
    labels, outputs = np.array([0, 1, 0, 1]), np.eye(2)[[0, 1, 0, 1]]
    assert learned(relative_error(decide(outputs, regression=False), labels))
    outputs[0, 0] = np.nan  # argmax would still give the right label
    assert not learned(relative_error(decide(outputs, regression=False), labels))


def test_ratios_compare_speeds_by_their_medians() -> None:
    cells = [cell("gpunn-compiled", 8.0, 1.0, 9.0), cell("jax", 2.0)]
    cells += [cell("gpunn-auto", 2.0, row="cold"), cell("sklearn", 1.0, row="cold")]
    assert [(r["value"], r["met"]) for r in report.ratios(cells, "cpu")] == [(4.0, True), (0.5, False)]


def test_a_gpu_goal_is_against_the_fastest_peer() -> None:
    cells = [cell("gpunn-fused", 12.0), cell("jax", 2.0), cell("torch-graph", 3.0), cell("limit", 99.0)]
    (ratio,) = report.ratios(cells, "cuda")
    assert (ratio["rival"], ratio["value"], ratio["met"]) == ("torch-graph", 4.0, False)


def test_a_simulated_device_is_refused(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    host: dict[str, Any] = {"device": "cuda", "gpu": "cudasim (simulated sm_90)"}
    monkeypatch.setattr(machine, "probe", lambda device: host)
    with pytest.raises(SystemExit, match="simulated device"):
        compare.main(["--out", str(tmp_path)])
    assert not list(tmp_path.iterdir())


def test_a_rehearsal_shows_no_times() -> None:
    text = report.table([cell("gpunn-compiled", 777.0), cell("jax", 111.0)], "cpu", rehearse=True)
    assert not any(character.isdigit() for character in text)


def test_blas_overrides_are_unset_for_children_only(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    assert "OPENBLAS_CORETYPE" not in machine.environment()
    assert os.environ["OPENBLAS_CORETYPE"] == "Haswell"


def test_every_product_is_counted_but_the_inputs_delta() -> None:
    multiply_adds = sum(count * m * k * n for (m, k, n), count in products(WORKLOADS["tiny"]).items())
    assert multiply_adds == 32 * (2 * 8 * 32 + 3 * 32 * 32 + 3 * 32 * 1)


def test_thin_products_are_counted_at_the_best_rate() -> None:
    counts = Counter({(64, 64, 64): 2, (64, 1, 64): 1, (64, 16, 64): 1})
    seconds = {(64, 64, 64): 64.0, (64, 16, 64): 20.0}
    assert step_seconds(counts, seconds) == 2 * 64 + 1 + 20


def test_a_baseline_runs_the_other_checkout_with_caches_of_its_own(tmp_path: Path) -> None:
    (tmp_path / "gpunn").mkdir()
    (tmp_path / "gpunn" / "__init__.py").write_text("import os; raise OSError(os.environ['NUMBA_CACHE_DIR'])")
    arguments = (
        f"--rows train --workloads tiny --contenders gpunn-eager --baseline {tmp_path} --out {tmp_path}"
    )
    ((_, jobs),) = compare.plan(compare.parse([*arguments.split(), "--rehearse"]), "cpu")
    ours, theirs = measure(jobs, 1)
    assert (ours.status, theirs.contender, theirs.status) == ("ok", "baseline-eager", "failed")
    assert str(tmp_path / "baseline-caches") in theirs.note
    (emptied,) = measure([replace(jobs[1], row="uncached")], 1, fresh=True, uncached=True)
    assert emptied.note.startswith("OSError: /")
    assert "baseline-caches" not in emptied.note


def test_each_engine_is_compared_with_its_baseline() -> None:
    cells = [cell("gpunn-compiled", 6.0), cell("baseline-compiled", 4.0), cell("baseline-eager", 1.0)]
    assert "1.50x baseline-compiled" in report.table(cells, "cpu")
    assert "x baseline-eager" not in report.table(cells, "cpu")


@pytest.mark.parametrize("lanes", limit.LANES)
def test_the_limit_s_loop_does_the_multiply_adds_that_it_counts(lanes: int) -> None:
    memory = np.full(lanes, 2, np.float32)
    loop = limit.Loop(lanes)  # which owns the machine code
    loop._loop(10, memory.ctypes.data)
    assert memory.tolist() == [2 + 10 * 2 * 2] * lanes
