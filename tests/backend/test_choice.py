import inspect

import pytest

from gpunn.engines.base import Runner
from tests.support import AUTO_TAKES_THE_GPU, run_python

FIT = f"""
    {AUTO_TAKES_THE_GPU}
    import warnings
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            net = gpunn.Network([1, 2])
            net.fit([[1]], [1], epochs=1)
    print(gpunn.get_backend().name, net.engine_, len(caught), *(w.message for w in caught))
    try:
        gpunn.Network([1, 2], device="cuda").fit([[1]], [1])
    except RuntimeError as error:
        print("raised", error)
"""


@pytest.mark.parametrize("module", ["engines.numpy.ops.NumpyOps", "engines.cuda.ops.CupyOps"])
def test_back_ends_share_one_interface(module):
    module, _, name = module.rpartition(".")
    ops = getattr(pytest.importorskip(f"gpunn.{module}"), name)
    methods = [name for name, _ in inspect.getmembers(Runner, inspect.isfunction) if not name.startswith("_")]
    assert len(methods) == 5
    for method in methods:
        assert list(inspect.signature(getattr(ops, method)).parameters) == list(
            inspect.signature(getattr(Runner, method)).parameters
        )


def test_a_small_network_loads_neither_scikit_learn_nor_numba():
    code = """
        import sys, gpunn
        gpunn.Network([1, 2], device="cpu").fit([[1]], [1])
        print([name for name in ("sklearn", "numba", "pandas") if name in sys.modules])
    """
    assert run_python(code) == "[]\n"


def test_the_environment_can_choose_numpy():
    first, second = run_python(FIT, GPUNN_BACKEND="numpy").splitlines()
    assert first == "numpy eager 0"
    assert "GPUNN_BACKEND=numpy is set. Unset GPUNN_BACKEND" in second


def test_an_unknown_back_end_is_refused():
    with pytest.raises(AssertionError, match="GPUNN_BACKEND='jax' is unknown"):
        run_python("import gpunn", GPUNN_BACKEND="jax")


def test_a_driver_without_cupy_gets_one_warning_that_names_the_extra():
    setup = """
    import sys
    sys.modules["cupy"] = None
    import gpunn.engines.backend
    gpunn.engines.backend.driver_version = lambda: 12040
    """
    warned, _ = run_python(setup + FIT).splitlines()
    assert warned.startswith("numpy eager 1 gpunn cannot use a GPU: CuPy is not installed")
    assert '".[cuda12]"' in warned


@pytest.mark.gpu
def test_a_gpu_that_fails_its_first_use_gives_one_warning_or_the_same_error():
    warned, raised = run_python(FIT, CUDA_VISIBLE_DEVICES="").splitlines()
    assert warned.startswith("numpy eager 1 gpunn cannot use a GPU: the GPU failed its first use")
    assert "Unset CUDA_VISIBLE_DEVICES" in warned
    assert raised.removeprefix("raised ") in warned


@pytest.mark.gpu
def test_forking_is_safe_before_cuda_is_used_and_refused_after():
    code = """
        import os, gpunn
        def in_child():
            if not os.fork():
                try:
                    gpunn.Network([1, 2], device="cuda", engine="eager").fit([[1]], [1], epochs=1)
                    print("trained", flush=True)
                except RuntimeError as error:
                    print(error, flush=True)
                os._exit(0)
            os.wait()
        in_child()
        gpunn.Network([1, 2], device="cuda").predict([[1]])
        in_child()
    """
    before, after = run_python(code).splitlines()
    assert before == "trained"
    assert "forked" in after
    assert "spawn" in after
