"""What NVRTC makes of the kernels of `fused`. It needs CuPy, and no device."""

import re
from dataclasses import replace

import pytest

from gpunn.engines.cuda.fused.rules import Limits, block_design, spread_design
from gpunn.engines.cuda.fused.spec import STORED_TYPES
from gpunn.engines.cuda.fused.tiling import THREADS
from tests.engines.fused_cases import H100, MANY, MNIST, MODERN, T4, TABULAR, TINY
from tests.support import skip_without_nvrtc

Source = pytest.importorskip("bench.gpu_code").Source
skip_without_nvrtc()

CARDS = {75: T4, 89: Limits(99 * 1024, 128, 64), 90: H100}


def compiled(kernel, architecture, more=""):
    return Source(kernel.source + more, templates=(kernel.name,)).compiled(architecture)


def assert_in_registers_with_no_atomics(kernel, architecture):
    result = compiled(kernel, architecture)
    assert kernel.shared_bytes < CARDS[architecture].shared_bytes
    assert result.local_bytes() == 0, kernel.name
    assert not result.has_atomics()


@pytest.mark.parametrize("architecture", CARDS)
@pytest.mark.parametrize(
    ("case", "models"),
    [(TABULAR, 1), (MNIST, 1), (MODERN, 1), (replace(MANY, everything=True), 32)],
    ids=["tabular", "mnist", "modern", "a clipped stack"],
)
def test_the_spread_form_spills_nothing_and_has_no_atomics(case, models, architecture):
    design = spread_design(case.task(models), CARDS[architecture])
    for kernel, _ in design.row_launches(case.batch, models) + design.update_launches(models):
        assert_in_registers_with_no_atomics(kernel, architecture)


@pytest.mark.parametrize(
    ("case", "architecture"),
    [(TINY, 75), (replace(MANY, everything=True), 89), (replace(MANY, precision="float64"), 90)],
    ids=["tiny", "with everything", "float64"],
)
def test_nor_does_the_one_block_form(case, architecture):
    assert_in_registers_with_no_atomics(block_design(case.task(), CARDS[architecture]).kernel, architecture)


def test_a_spill_and_an_atomic_would_be_seen():
    code = """extern "C" __global__ void kernel(float* x, int n) {
        float kept[99];
        for (int i = 0; i < n; ++i) kept[int(x[i])] = i;  // no compiler can keep this in registers
        for (int i = 0; i < n; ++i) atomicAdd(x + i, kept[i]);
    }"""
    result = Source(code).compiled(90)
    assert result.local_bytes() >= 4 * 99
    assert result.has_atomics()


def test_a_step_in_one_block_has_7_barriers_and_nothing_in_float64():
    """One follows the gather, one each product but the gradients', and one those."""
    kernel = block_design(TINY.task(), H100).kernel
    result = compiled(kernel, 90)
    loop = result.step_loop()
    assert loop.count("bar.sync") == 7
    assert "fma." in loop and "sqrt." in loop  # the products and Adam
    assert ".f64" in result.ptx and ".f64" not in loop


def test_every_type_of_data_can_be_read():
    readers = "".join(
        f"__global__ void read_{name}(Reader<{stored}, 99, 99, 4, true, false> reader,"
        "Matrix<TILE, 99, 99> out) { reader.request(0), reader.deliver(out, true); }\n"
        for name, stored in STORED_TYPES.items()
    )
    ptx = compiled(spread_design(TINY.task(), H100).rows_kernel, 120, readers).ptx
    assert len(re.findall(r"\.entry _Z\d+read_", ptx)) == len(STORED_TYPES)


def test_two_blocks_of_a_crowded_grid_fit_on_a_multiprocessor():
    result = compiled(spread_design(MANY.task(32), H100).rows_kernel, 90)
    assert int(re.search(r"Used (\d+) registers", result.log)[1]) <= 65536 // (2 * THREADS)
    assert result.local_bytes() == 0
