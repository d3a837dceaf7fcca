"""What `fused` takes, and what `auto` makes of its estimates. No device is needed."""

from dataclasses import fields, replace

import pytest
import scipy.sparse

from gpunn.engines.cuda.fused import rules
from gpunn.engines.cuda.fused.estimate import Costs, spread_design
from gpunn.engines.cuda.fused.rules import choose, estimates, forcing, refusal, steps_per_launch
from gpunn.engines.ops import Dataset
from tests.engines.fused_cases import FORMS, H100, MANY, MNIST, MODERN, T4, TABULAR, TINY


def chosen(task, limits=H100, measured=None):
    form, beats_graph = choose(task, limits, measured)
    return form if beats_graph else "graph"


def test_refusals_name_their_cause():
    task = TINY.task()
    refused = {
        "X is sparse": replace(task, data=Dataset(scipy.sparse.csr_array(task.data.X), task.data.targets)),
        "precision='tf32'": replace(TINY, precision="tf32").task(),
        "precision='bfloat16'": replace(TINY, precision="bfloat16").task(),
        "X in complex128": replace(task, data=Dataset(task.data.X.astype(complex), task.data.targets)),
        "at most 65,535 models of this size, not 70,000": MNIST.task(70_000),
        "batches of 1000000000 rows": replace(task, batch=10**9),
    }
    for cause, task in refused.items():
        assert cause in refusal(task, H100)


@pytest.mark.parametrize("case", [MANY, MNIST, MODERN, replace(MANY, sizes=(16, 9000, 9000, 1), batch=8)])
def test_no_network_is_too_large_for_a_t4s_shared_memory(case):
    assert refusal(case.task(), T4) is None
    launches = spread_design(case.task(), T4).row_launches(case.batch, 1)
    assert all(kernel.shared_bytes < T4.shared_bytes for kernel, _ in launches)


def test_several_processes_get_the_spread_form():
    task = TINY.task()
    task.stack.all_reduce = print
    assert estimates(task, Costs(), H100).keys() == {"spread", "graph"}


def test_the_choice_follows_size_batch_and_models():
    assert chosen(TINY.task()) == chosen(TINY.task(), T4) == chosen(MANY.task(1024)) == "block"
    assert {chosen(case.task(), measured=Costs()) for case in (TABULAR, MNIST, MODERN)} == {"spread"}
    wide = replace(TABULAR, sizes=(1024, 1024, 1024, 1024, 10), batch=1024)
    assert chosen(wide.task()) == chosen(MNIST.task(64)) == "graph"


def test_slow_float64_counts_against_a_single_multiprocessor():
    task = replace(TINY, precision="float64").task()
    assert chosen(task) == "block"
    assert chosen(task, replace(H100, float64_slowdown=64)) == "spread"


def test_unmeasured_the_spread_form_must_seem_twice_as_fast_as_graph():
    outcomes = set()
    for width in range(128, 1024, 32):
        task = replace(TABULAR, sizes=(54, width, width, 7)).task()
        steps = estimates(task, Costs(), H100)
        ratio = steps["graph"] / steps["spread"]
        outcomes.add(pair := (chosen(task), chosen(task, measured=Costs())))
        assert pair == ("spread" if ratio >= 2 else "graph", "spread" if ratio > 1 else "graph")
    assert len(outcomes) == 3


def test_a_fit_must_be_long_enough_to_win_back_the_compile_time():
    costs = Costs(compile_graph=1, compile_spread=3)
    steps = estimates(TABULAR.task(), costs, H100)
    even = 2 / (steps["graph"] - steps["spread"])
    assert (
        chosen(TABULAR.task(total_steps=int(0.9 * even)), measured=replace(costs, compile_block=9)) == "graph"
    )
    assert chosen(TABULAR.task(total_steps=int(1.1 * even)), measured=costs) == "spread"


def test_each_cost_bears_on_its_own_form_alone():
    before = estimates(MANY.task(32), Costs(), H100)
    for field in fields(Costs):
        after = estimates(MANY.task(32), Costs(**{field.name: 4 * field.default}), H100)
        slower = {form for form in before if after[form] > before[form]}
        assert slower == {field.name.split("_")[0]} - {"compile"}


def test_stored_costs_are_read_and_unknown_ones_ignored(monkeypatch):
    monkeypatch.setattr(rules.tuning, "stored_costs", lambda: {"graph_node": 1e-9, "other": 1.0})
    monkeypatch.setattr(rules, "current_limits", lambda: H100)
    assert rules.measured_costs() == Costs(graph_node=1e-9)
    assert not rules.pays(TABULAR.task())
    monkeypatch.setattr(rules.tuning, "stored_costs", lambda: None)
    assert rules.pays(TABULAR.task())


@pytest.mark.parametrize("form", FORMS)
def test_a_forced_form_is_taken(form):
    with forcing(form):
        assert choose(TINY.task(), H100, None)[0] == form


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("models", [1, 1000])
@pytest.mark.parametrize("batch", [1, 128, 10_000])
def test_a_launch_is_a_fraction_of_a_second_by_the_estimate(batch, models, form):
    task = replace(MANY, batch=batch).task(models)
    assert 0.005 < steps_per_launch(task, form, H100) * estimates(task, Costs(), H100)[form] < 0.1
