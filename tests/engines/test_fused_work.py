"""The work that `fused` gives the device, from the simulator's counters."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

from gpunn.engines.cuda.fused import rules
from gpunn.engines.cuda.fused.rules import block_design
from gpunn.engines.cuda.fused.tiling import THREADS
from tests.engines.fused_cases import H100, MNIST, MODERN, TABULAR, Case, outcome
from tests.support import assert_close, needs_counters, run_python
from tests.training.test_ranks import MPIEXEC, needs_simulated_ranks

pytestmark = pytest.mark.gpu
work = pytest.importorskip("bench.gpu_work")


def blocks_of_a_step(case, monkeypatch):
    """Of each kernel that a fit of one step puts in its graph. The fit must match NumPy's too."""
    from cudasim import device, driver

    blocks, launch = [], driver._launch

    def watched(function, grid, block, dynamic, stream, *rest):
        if device.streams[stream].capture:
            blocks.append(math.prod(grid))
        launch(function, grid, block, dynamic, stream, *rest)

    monkeypatch.setattr(driver, "_launch", watched)
    case = replace(case, optimizer=replace(case.optimizer, epsilon=1e-3))  # or rounding decides whole steps
    assert_close(outcome(case.trained("spread")), outcome(case.trained(None)), 1e-5)
    return blocks


@needs_counters
@pytest.mark.parametrize("clipped", [False, True], ids=["plain", "clipped"])
@pytest.mark.parametrize(
    ("case", "launches"), [(TABULAR, 2), (MNIST, 3), (MODERN, 2)], ids=["tabular", "mnist", "modern"]
)
def test_a_step_is_a_few_launches_of_many_blocks(case, launches, clipped, monkeypatch):
    blocks = blocks_of_a_step(replace(case, training={"max_norm": 0.1} if clipped else {}), monkeypatch)
    assert len(blocks) == launches + clipped
    assert min(blocks) >= 32


@needs_counters
@pytest.mark.parametrize(("form", "kernels", "graphs"), [("block", 2, 0), ("spread", 1 + 2 * 70, 2)])
def test_an_epoch_is_a_few_submissions_and_one_wait(form, kernels, graphs):
    with rules.forcing(form):
        epoch = work.epoch_counts(70, engine="fused")
    assert (epoch["kernels"], epoch["gemms"], epoch["graph_launches"]) == (kernels, 0, graphs)
    assert epoch["launches"] <= 2
    assert (epoch["syncs"], epoch["d2h_copies"], epoch["arrays"]) == (1, 1, 0)


ON_TWO_RANKS = """
    import cudasim, numpy as np, gpunn
    from mpi4py import MPI

    def counts(engine, steps):
        X = np.ones((4 * steps, 3), np.float32)
        net = gpunn.Network([3, 4, 2], device="cuda", engine=engine)
        with cudasim.count() as counted:
            net.fit(X, np.arange(len(X)) % 2, 1, 4, comm=MPI.COMM_WORLD)
        return counted

    for engine, nodes in ("graph", 10), ("fused", 3):
        _, few, more = (counts(engine, steps) for steps in (1, 2, 3))
        step = [more[name] - few[name] for name in ("graph_launches", "collectives", "launches", "syncs")]
        assert step == [2, 1, 1, 0], step
        assert more["kernels"] + more["gemms"] - few["kernels"] - few["gemms"] == nodes
"""


@needs_simulated_ranks
def test_with_nccl_a_step_is_two_graphs_and_one_all_reduce():
    run_python(ON_TWO_RANKS, [MPIEXEC, "-n", "2"])


# A matrix that holds nothing, and writes down where each load would start and its size, in bytes.
TRACER = """
template <int R, int C, int STRIDE> struct Traced {
    static constexpr int ROWS = R, COLUMNS = C;
    int start;
    int*& log;
    template <int N> __device__ Pack<T, N> load(int row, int column) const {
        *log++ = (start + row * STRIDE + column) * sizeof(T), *log++ = N * sizeof(T);
        return {};
    }
    template <int N> __device__ void store(int, int, Pack<T, N>) const {}
};
extern "C" __global__ void trace(int* logs, int length) {
    int* log = logs + threadIdx.x * length;
"""


def traced_products(source):
    """The values' declarations and the products of a printed step, with every matrix traced."""
    step = source[source.index("void take_tile") :]
    lines = re.findall(r"const Matrix<.*> v\d+\{.*", step)
    lines += [f"{call}[](int, int, FullPack) {{}});" for call in re.findall(r"(Product<.*)\[&\]", step)]
    lines += [f"{call}false);" for call in re.findall(r"(outer_product<.*)tile.first_row", step)]
    return re.sub(r"Matrix(<[^>]*>[ \w]*)\{tile\.\w+ \+ ([^}]*)\}", r"Traced\1{\2, log}", "\n".join(lines))


def worst_conflict(source, products):
    """The most words that one of 32 banks would have to serve at once, 128 bytes being served at a time."""
    kernel = work.cupy.RawKernel(f"{source}{TRACER}{products}}}", "trace", options=("--std=c++17",))
    logs = work.cupy.zeros((THREADS, 2048, 2), np.int32)
    kernel((1,), (THREADS,), (logs, np.int32(logs[0].size)))
    logs = logs.get()
    assert logs[:, 20].any() and not logs[:, -1].any()
    worst = 0
    for starts, sizes in logs.reshape(-1, 32, 2048, 2).transpose(0, 2, 3, 1).reshape(-1, 2, 32):
        if size := sizes.max():
            for together in starts.reshape(-1, 128 // size):
                words = np.unique(together[:, None] // 4 + np.arange(size // 4))
                worst = max(worst, np.bincount(words % 32).max())
    return worst


def test_the_loads_of_one_blocks_products_meet_in_no_bank():
    case = Case((7, 64, 17, 1), "squared_error", precision="float32", batch=32)
    source = block_design(case.task(), H100).kernel.source
    products = traced_products(source)
    assert (products.count("::run("), products.count("outer_product<")) == (5, 6)
    assert worst_conflict(source, products) == 1
    without_padding = re.sub("outer_product.*|Product<true.*", "", products.replace("64, 68>", "64, 64>"))
    assert worst_conflict(source, without_padding) == 8
