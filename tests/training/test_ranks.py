import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import environment

MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


@pytest.mark.skipif(not MPIEXEC, reason="no mpiexec")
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
