"""What `fused` takes, and where `auto` prefers it. No device is needed."""

from dataclasses import replace

import pytest
import scipy.sparse

from gpunn.data.rows import Dataset
from gpunn.engines.cuda.fused.rules import choose, forcing, refusal, spread_design, steps_per_launch
from gpunn.engines.cuda.tuning import Thresholds
from tests.engines.fused_cases import FORMS, H100, MANY, MNIST, MODERN, T4, TINY


def chosen(task, limits=H100):
    form, beats_graph = choose(task, limits, Thresholds())
    return form if beats_graph else "graph"


def test_refusals_name_their_cause():
    task = TINY.task()
    refused = {
        "X is sparse": replace(task, data=Dataset(scipy.sparse.csr_array(task.data.X), task.data.targets)),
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
    assert chosen(task) == "spread"


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_small_network_stays_fused_when_less_precision_is_allowed(precision):
    task = replace(TINY, precision=precision).task()
    assert refusal(task, H100) is None and chosen(task) == "block"


def test_slow_float64_counts_against_a_single_multiprocessor():
    task = replace(TINY, precision="float64").task()
    assert chosen(task) == "block"
    assert chosen(task, replace(H100, float64_slowdown=64)) == "spread"


def test_a_fit_that_is_short_or_has_little_time_is_not_worth_compiling_for():
    assert chosen(TINY.task(total_steps=100)) == chosen(replace(TINY.task(), max_time=3)) == "graph"


@pytest.mark.parametrize("form", FORMS)
def test_a_forced_form_is_taken(form):
    with forcing(form):
        assert choose(TINY.task(), H100, Thresholds())[0] == form


@pytest.mark.parametrize("form", FORMS)
def test_larger_steps_get_shorter_launches(form):
    steps = [steps_per_launch(replace(MANY, batch=batch).task(1000), form, H100) for batch in (1, 128, 10**5)]
    assert steps[0] > steps[1] > steps[2] == 1
