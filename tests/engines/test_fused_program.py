"""The `fused` engine's generated code, and its rules. Only the trace of addresses needs a device."""

import re
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

from gpunn.engines.cuda.fused.rules import Limits, fused_seconds, pays, refusal, steps_per_launch
from gpunn.engines.cuda.fused.source import KERNEL, STORED_TYPES, THREADS, program_for
from gpunn.engines.ops import Dataset, Setting, Stack, Task
from gpunn.layers.architecture import Architecture, Layout

H100, T4 = Limits(227 * 1024, 132, 2), Limits(64 * 1024, 40, 32)


def task_of(sizes, batch=128, models=1, precision="float32", loss="squared_error", everything=False):
    """A task with no device behind it."""
    layout, dtype = Layout(sizes, 4), "float64" if precision == "float64" else "float32"
    architecture = Architecture(sizes, ("gelu" if everything else "relu",) * (len(sizes) - 2), loss)
    zeros = np.broadcast_to(np.zeros((), dtype), (2, models, layout.size))
    stack = Stack(architecture, layout, zeros[0], precision, "adam", zeros, np.ones((models, len(Setting))))
    if everything:
        stack.dropout = np.full((models, len(sizes) - 2), 0.5)
        stack.input_scaling, stack.target_scaling = (np.ones((models, 2, sizes[i])) for i in (0, -1))
    else:
        stack.settings[:, [Setting.PENALTY, Setting.MAX_NORM]] = 0, np.inf
    data = Dataset(np.zeros((1, sizes[0])), np.zeros((1, sizes[-1])))
    return Task(stack, data, batch, 1, everything, (1, 1, 1))


# A matrix that writes down, for each access, the byte it starts at and its size.
TRACER = """
template <int R, int C, int R_STEP, int C_STEP> struct Traced : Matrix<R, C, R_STEP, C_STEP> {
    int*& log;
    __device__ void note(int row, int column, int n) const {
        *log++ = (long long)this->address(row, column), *log++ = n * sizeof(T);
    }
    template <int N> __device__ Pack<N> load(int row, int column) const {
        return note(row, column, N), Pack<N>();
    }
    template <int N> __device__ void store(int row, int column, Pack<N>, bool) const {
        note(row, column, this->holds(row, column) ? N : 0);
    }
};
extern "C" __global__ void trace(int* logs, int length) {
    int* log = logs + threadIdx.x * length;
    Model model = {};
"""


def worst_conflict(source, products):
    """The most words that one bank would have to serve at once, and how many requests were looked at."""
    import cupy

    calls = re.sub(r"Matrix(<.*?>)\{(.*?)\}", r"Traced\1{{\2}, log}", "\n".join(products))
    kernel = cupy.RawKernel(source + TRACER + calls + "}", "trace", options=("--std=c++17",))
    logs = cupy.zeros((THREADS, 1024, 2), np.int32)
    kernel((1,), (THREADS,), (logs, np.int32(logs[0].size)))
    assert not logs[:, -1].any()
    worst = requests = 0
    for warp in logs.get().reshape(-1, 32, 1024, 2):
        for starts, sizes in warp.transpose(1, 2, 0):
            if size := sizes.max():
                requests += 1
                assert not (starts % size)[sizes > 0].any()
                for lanes in np.arange(32).reshape(-1, 128 // size):  # those served together
                    words = np.unique(starts[lanes][sizes[lanes] > 0, None] // 4 + np.arange(size // 4))
                    worst = max(worst, np.bincount(words % 32, minlength=1).max())
    return worst, requests


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["float32", "float64"])
def test_products_meet_in_no_bank(precision):
    source = program_for(task_of((7, 64, 17, 1), 64, precision=precision), H100.shared_bytes).source
    products = re.findall(r"product<\d.*", source)
    assert len(products) == 8
    worst, requests = worst_conflict(source, products)
    assert worst == 1 and requests > 500
    unpadded = re.sub(r", 6[68]\b", ", 64", products[-2])
    assert worst_conflict(source, [unpadded])[0] == 8


@pytest.mark.parametrize(
    ("architecture", "limits", "task"),
    [
        (75, T4, task_of((8, 32, 32, 1), 32)),
        (75, T4, task_of((40, 17, 5), precision="float64", everything=True)),
        (80, H100, task_of((784, 16, 10), loss="cross_entropy")),
        (80, H100, task_of((1, 129, 1), precision="float64", everything=True)),
        (90, H100, task_of((54, 128, 128, 7), 256, loss="cross_entropy")),
        (90, H100, task_of((200, 17, 9, 100), precision="float64", loss="cross_entropy", everything=True)),
        (120, H100, task_of((16, 64, 64, 1))),
        (120, H100, task_of((100, 64, 64, 70), loss="poisson", everything=True)),
    ],
)
def test_compiles_with_no_device_and_no_spills(architecture, limits, task):
    cupy = pytest.importorskip("cupy")
    program = program_for(task, limits.shared_bytes)
    assert program.shared_bytes <= limits.shared_bytes
    readers = "".join(  # every dtype that the data may have
        f"__global__ void read_{name}(Table<{stored}, 99, 16, true, false> table,"
        "Matrix<99, TILE, TILE, 1> out) { table.request(0), table.deliver(out, true); }\n"
        for name, stored in STORED_TYPES.items()
        if task.batch == 32
    )
    nvrtc = cupy.cuda.compiler._NVRTCProgram(
        program.source + readers, name_expressions=[KERNEL], method="cubin"
    )
    options = "--std=c++17", "-ftz=true", "--device-as-default-execution-space", "--ptxas-options=-v"
    nvrtc.compile((*options, f"-arch=sm_{architecture}"))
    report = re.findall(r"(\d+) bytes (?:stack frame|spill)", cupy.cuda.nvrtc.getProgramLog(nvrtc.ptr))
    assert set(report) == {"0"}


def test_refusals_name_their_cause():
    task = task_of((8, 32, 1))
    assert refusal(task, H100) is None
    refused = {
        "X is sparse": replace(task, data=Dataset(scipy.sparse.csr_array(task.data.X), task.data.targets)),
        "precision='tf32'": task_of((8, 32, 1), precision="tf32"),
        "precision='bfloat16'": task_of((8, 32, 1), precision="bfloat16"),
        "several processes": replace(task, stack=replace(task.stack, all_reduce=print)),
        "X in complex128": replace(task, data=Dataset(task.data.X.astype(complex), task.data.targets)),
        "shared memory, and this GPU gives a block 227 KB": task_of((8, 1000, 1)),
        "the network needs at least": task_of((16, 4096, 4096, 1)),
        "batches of 100000000 rows": replace(task, batch=10**8),
    }
    for cause, task in refused.items():
        assert cause in refusal(task, H100)


def test_the_estimate_weighs_size_precision_and_models():
    many, tabular = (16, 64, 64, 1), (54, 128, 128, 7)
    assert pays(task_of((8, 32, 32, 1), 32), T4) and pays(task_of(many), H100)
    assert not pays(task_of(many, 512), H100) and not pays(task_of(tabular, 256), H100)
    assert pays(task_of(many, 512, models=132), H100)
    assert not pays(task_of(many, 512, models=133), H100)  # the last model would have a turn to itself
    in_float64 = task_of((8, 32, 32, 1), 64, precision="float64")
    assert pays(in_float64, H100) and not pays(in_float64, replace(H100, float64_slowdown=64))


@pytest.mark.parametrize("models", [1, 1000])
@pytest.mark.parametrize("batch", [1, 128, 20_000])
def test_a_launch_is_a_fraction_of_a_second_by_the_estimate(batch, models):
    task = task_of((16, 64, 64, 1), batch, models)
    program = program_for(task, H100.shared_bytes)
    assert 0.005 < steps_per_launch(task, program, H100) * fused_seconds(task, program, H100) < 0.1
