"""Recording a step, and binding it to an engine, take work in proportion to the layers."""

import sys
from collections import Counter

import numpy as np
import pytest

import gpunn
from gpunn.program import steps
from gpunn.program.architecture import Architecture
from gpunn.program.ops import Style


def lines_run(function):
    """The count of executed lines, for each of the package's files."""
    counts = Counter()

    def trace(frame, event, argument):
        module = frame.f_globals.get("__name__", "")
        if not module.startswith("gpunn."):
            return None
        counts[module] += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(before)
    return counts


def assert_linear(work):
    """Linear work grows by the same amount for each 20 more layers. Any quadratic part makes that rise."""
    work(50)  # what is compiled or cached once is not counted
    steps.record_variant.cache_clear()
    small, medium, large = (lines_run(lambda depth=depth: work(depth)) for depth in (10, 30, 50))
    assert large["gpunn.program.liveness"] > small["gpunn.program.liveness"]
    for module in large:
        assert large[module] - medium[module] <= 1.02 * max(0, medium[module] - small[module]) + 20, module


@pytest.mark.parametrize("step", [steps.gradient_step, steps.layer_errors, steps.input_errors])
@pytest.mark.parametrize(("widens", "options"), [(True, {}), (False, {"residual": True, "layer_norm": True})])
def test_recording(step, widens, options):
    def record(depth):
        sizes = tuple(4 + widens * layer for layer in range(depth + 1))
        architecture = Architecture(sizes, ("tanh",) * (depth - 1), "squared_error", **options)
        steps.record_variant(step, steps.Variant(architecture), Style())

    assert_linear(record)


@pytest.mark.parametrize(
    ("device", "engine"),
    [("cpu", "eager"), ("cpu", "compiled"), pytest.param("cuda", "graph", marks=pytest.mark.gpu)],
)
def test_starting_a_fit(device, engine):
    def fit(depth):
        net = gpunn.Network(
            [4] * (depth + 1), loss="squared_error", device=device, engine=engine, random_state=0
        )
        net.fit(np.eye(4), np.eye(4), epochs=1)

    assert_linear(fit)
