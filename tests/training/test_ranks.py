import importlib.util
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.support import SIMULATED, environment, run_python

MPIEXEC = importlib.util.find_spec("mpi4py") and (
    shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
)


@pytest.mark.skipif(not MPIEXEC, reason="needs mpi4py and mpiexec")
@pytest.mark.parametrize("ranks", [2, 3])
def test_several_processes_train_one_model(ranks, device, tmp_path):
    if device == "cuda":
        import cupy

        simulated = cupy.cuda.runtime.getDeviceProperties(0)["name"].startswith(b"cudasim")
        if cupy.cuda.runtime.getDeviceCount() < ranks and not simulated:
            pytest.skip(f"NCCL needs a GPU for each of {ranks} processes")
    program = [
        sys.executable,
        "-m",
        "mpi4py",
        str(Path(__file__).with_name("ranks_program.py")),
        device,
        str(tmp_path),
    ]
    done = subprocess.run(
        [MPIEXEC, "-n", str(ranks), *program],
        env=environment(OMP_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("done") == ranks
    assert [path.name for path in tmp_path.iterdir()] == ["run-0"]


def on_two_simulated_gpus(code, **variables):
    setup = """
        import numpy as np, pytest, gpunn
        from cupy.cuda import nccl
        from mpi4py import MPI
        X = np.eye(4)
        def fit(**options):
            net = gpunn.Network([4, 4], device="cuda", engine="eager")
            net.fit(X, X, 1, comm=MPI.COMM_WORLD, **options)
    """
    return run_python(textwrap.dedent(setup) + textwrap.dedent(code), [MPIEXEC, "-n", "2"], **variables)


needs_simulated_ranks = pytest.mark.skipif(
    not (MPIEXEC and SIMULATED), reason="needs mpiexec and the simulator"
)


@pytest.mark.gpu
@needs_simulated_ranks
def test_ranks_that_share_a_gpu_are_told_so():
    code = """
        with pytest.raises(ValueError, match="Ranks 0 and 1 would share the GPU.*2 ranks there use 1"):
            fit()
    """
    on_two_simulated_gpus(code, CUDASIM_SHARED_DEVICE="1")


@pytest.mark.gpu
@needs_simulated_ranks
def test_nccl_connects_once_and_again_after_a_failure():
    on_two_simulated_gpus("""
        made, connect = [], nccl.NcclCommunicator
        nccl.NcclCommunicator = lambda *arguments: made.append(1) or connect(*arguments)
        fit()
        fit()
        assert len(made) == 1
        with pytest.raises(ZeroDivisionError):
            fit(callback=lambda net: 1 / 0)
        fit()
        assert len(made) == 2
    """)
