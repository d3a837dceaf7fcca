"""The GPU path starts, or says why not, on the machines that people have."""

import re

import pytest

from tests.support import AUTO_TAKES_THE_GPU, needs_simulator, run_python

pytestmark = [pytest.mark.gpu, needs_simulator]

HELPERS = f"""
    {AUTO_TAKES_THE_GPU}
    import os, sys, warnings, cudasim
    def attempt(device):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                gpunn.Network([1, 2], device=device, engine="eager").fit([[1]], [1], epochs=1)
                print("trained", *(w.message for w in caught))
            except (RuntimeError, MemoryError) as error:
                print(type(error).__name__, *str(error).split())
"""


def printed_by(code, before="", **variables):
    # The back end is gpunn's to choose here, though the GPU report forces one on the other tests.
    return run_python(f"\n    {before}{HELPERS}    {code}", GPUNN_BACKEND="", **variables).splitlines()


def cuda_major():
    import cupy

    return cupy.cuda.driver.get_build_version() // 1000


def test_the_import_never_calls_cuinit():
    """With the real CUDA runtime and libraries: only the driver, which counts the calls, is a stand-in."""
    code = """
        import ctypes, sys
        del sys.meta_path[[type(finder).__name__ for finder in sys.meta_path].index("AttachToCupy")]
        inits = ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "cudasim_inits")
        import gpunn, cupy
        gpunn.Network([1, 2], device="cpu").fit([[1]], [1], epochs=1)
        print(gpunn.get_backend().name, inits.value)
        cupy.cuda.is_available()
        print(inits.value > 0)
    """
    assert run_python(code).splitlines() == ["cupy 0", "True"]


def test_gpus_can_be_hidden_after_the_import():
    (raised,) = printed_by('os.environ["CUDA_VISIBLE_DEVICES"] = ""; attempt("cuda")')
    assert "Unset CUDA_VISIBLE_DEVICES" in raised


def test_a_lack_of_memory_is_not_remembered():
    code = """attempt("cuda"); attempt("auto"); del os.environ["CUDASIM_FULL"]
    with cudasim.count() as counted:
        attempt("auto")
    print(gpunn.get_backend().name, counted["gemms"] > 1)"""
    raised, warned, *later = printed_by(code, CUDASIM_FULL="0")
    assert raised.startswith("DeviceMemoryError GPU 0 has no free memory")
    assert re.fullmatch(r"trained GPU 0 has no free memory.* Running on the CPU this time\.", warned)
    assert "install" not in raised + warned
    assert later == ["trained", "cupy True"]


def test_nor_is_a_lack_of_room_in_the_pool():
    code = """import cupy; pool = cupy.get_default_memory_pool()
    pool.set_limit(512); attempt("cuda"); pool.set_limit(0); attempt("cuda")"""
    raised, later = printed_by(code)
    assert raised.startswith("DeviceMemoryError GPU 0 has no free memory")
    assert later == "trained"


def test_a_full_gpu_does_not_block_another():
    code = 'attempt("cuda:0"); attempt("cuda:1"); attempt("cuda:1"); print(cudasim.contexts)'
    raised, *rest = printed_by(code, CUDASIM_DEVICES="2", CUDASIM_FULL="0")
    assert "cuda:N" in raised
    assert rest == ["trained", "trained", "{1}"]


def test_a_rank_opens_only_its_own_gpu():
    code = """from gpunn.engines.backend import choose_device
    print(choose_device("auto", local_rank=2).index); attempt("auto"); print(cudasim.contexts)"""
    assert printed_by(code, CUDASIM_DEVICES="4") == ["2", "trained", "{2}"]


def test_the_gpu_that_the_program_was_using_stays_current():
    code = 'import cupy; cupy.zeros(1); attempt("cuda:1"); print(cupy.cuda.Device().id)'
    assert printed_by(code, CUDASIM_DEVICES="2") == ["trained", "0"]


@pytest.mark.parametrize(("architecture", "extra"), [("70", "cuda12"), ("75", "cuda13")])
def test_the_extra_that_is_advised_fits_the_card(architecture, extra):
    before = 'import sys; sys.modules["cupy"] = None'
    (raised,) = printed_by('attempt("cuda")', before, CUDASIM_ARCH=architecture)
    assert f'pip install ".[{extra}]"' in raised


def test_an_old_card_trains_with_cuda_12_and_is_sent_there_from_13():
    (outcome,) = printed_by('attempt("cuda")', CUDASIM_ARCH="70")
    if cuda_major() == 12:
        assert outcome == "trained"
    else:
        assert "compute capability 7.0" in outcome
        assert 'pip uninstall -y cupy-cuda13x && pip install ".[cuda12]"' in outcome


def test_an_old_cupy_is_named():
    before = 'import cupy; cupy.__version__ = "13.6.0"'
    (warned,) = printed_by('attempt("auto")', before)
    assert warned.startswith("trained gpunn cannot use a GPU: CuPy 13.6.0 is installed, and gpunn needs 14")
    assert re.search(r'pip uninstall -y cupy\S* && pip install "\.\[cuda13\]"', warned)


@pytest.mark.parametrize("lack", ['sys.modules["ml_dtypes"] = None', 'numpy.__version__ = "2.1.1"'])
def test_bfloat16_falls_back_to_float32_without_its_type(lack):
    code = f"""import numpy; {lack}
    def fit(precision):
        net = gpunn.Network([1, 2], device="cuda", engine="eager", precision=precision, random_state=0)
        return net.fit([[1]], [1], epochs=2).loss
    with warnings.catch_warnings(record=True) as caught:
        print(fit("bfloat16") == fit("float32"), caught[0].message)"""
    (line,) = printed_by(code)
    assert line.startswith("True precision='bfloat16' needs ml_dtypes and NumPy 2.1.2")
