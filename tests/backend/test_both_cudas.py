"""Beside the wheels of the other major version of CUDA, as a PyTorch built for that brings.

These run where both are installed, which .ci/run arranges. Opening the real libraries needs no driver.
"""

import sys
from pathlib import Path

import pytest

from tests.support import SIMULATED, needs_simulator, run_python

cupy = pytest.importorskip("cupy")
OWN = cupy.cuda.driver.get_build_version() // 1000
OTHER = {12: 13, 13: 12}[OWN]
THEIRS = [
    str(path)
    for folder in sys.path
    for name in ("cublas", "nvrtc")
    for path in Path(folder).glob(f"nvidia/*/lib/lib{name}.so.{OTHER}")
]
pytestmark = pytest.mark.skipif(len(THEIRS) < 2, reason=f"CUDA {OTHER}'s wheels are not installed")

LIKE_TORCH = f"[ctypes.CDLL(path, ctypes.RTLD_GLOBAL) for path in {THEIRS}]"
ORDERS = {
    "installed": "import gpunn",
    "loaded after": f"import gpunn; {LIKE_TORCH}",
    "loaded before": f"{LIKE_TORCH}; import gpunn",
}


@pytest.mark.skipif(SIMULATED, reason="the simulator replaces cuBLAS")
@pytest.mark.parametrize("order", ORDERS)
def test_the_real_libraries_are_those_that_cupy_was_built_for(order):
    code = f"""
        import ctypes; {ORDERS[order]}
        from gpunn.engines import libraries
        major = ctypes.c_int()
        libraries.cublas().cublasGetProperty(0, ctypes.byref(major))
        print(major.value, libraries.nvrtc_major())
    """
    # CuPy always takes the newest NVRTC that was loaded before gpunn could choose.
    nvrtc = max(OWN, OTHER) if order == "loaded before" else OWN
    assert run_python(code, GPUNN_BACKEND="cupy").split() == [str(OWN), str(nvrtc)]


@pytest.mark.gpu
@pytest.mark.parametrize("order", ORDERS)
def test_every_engine_trains(order):
    code = f"""
        import ctypes, warnings; {ORDERS[order]}
        warnings.simplefilter("error")
        for engine, precision in ("eager", "float32"), ("graph", "bfloat16"), ("fused", "float32"):
            net = gpunn.Network([1, 3, 2], device="cuda", engine=engine, precision=precision, random_state=0)
            loss = net.fit([[1], [-1]], [1, 0], epochs=3).loss
            print(net.engine_, loss[-1] < loss[0])
    """
    assert run_python(code).splitlines() == ["eager True", "graph True", "fused True"]


@pytest.mark.gpu
@needs_simulator
@pytest.mark.skipif(OWN != 12, reason="CUDA 13's CuPy always gets its own NVRTC")
def test_a_card_that_needs_cuda_12_trains_or_is_told_of_the_clash():
    fit = '; gpunn.Network([1, 2], device="cuda").fit([[1]], [1], epochs=1)'
    run_python(f"import ctypes; {ORDERS['loaded after']}{fit}", CUDASIM_ARCH="70")
    with pytest.raises(
        AssertionError, match=r"CUDA 13's NVRTC was loaded first.*Import gpunn before PyTorch"
    ):
        run_python(f"import ctypes; {ORDERS['loaded before']}{fit}", CUDASIM_ARCH="70")
