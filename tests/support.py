"""What many tests share."""

import os
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import gpunn
from gpunn.data.arrays import to_host
from gpunn.engines.choice import ENGINES

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("GPUNN_TEST_DATA", ROOT.parent / "shared" / "data"))
SIMULATED = bool(os.environ.get("CUDASIM"))

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="set GPUNN_TEST_DATA to the folder of real tables")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="only the simulator can be set to be that machine")
needs_counters = pytest.mark.skipif(not SIMULATED, reason="only the simulated device counts work")
needs_card = pytest.mark.skipif(SIMULATED, reason="the simulator cannot run this")


def skip_without_nvrtc():
    """CuPy may be installed without the compiler, which comes in a wheel of its own."""
    cupy = pytest.importorskip("cupy")
    try:
        cupy.cuda.nvrtc.getVersion()
    except RuntimeError as error:
        pytest.skip(f"NVRTC does not load: {error}", allow_module_level=True)


def _case(device, engine):
    marks = [pytest.mark.gpu] if device == "cuda" else []
    return pytest.param({"device": device, "engine": engine}, id=f"{device}-{engine}", marks=marks)


PLACEMENTS = [_case(device, name) for name, entry in ENGINES.items() for device in entry.classes]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
# For a program in another process, whose small fits `device="auto"` would otherwise keep on the CPU.
AUTO_TAKES_THE_GPU = "import gpunn; gpunn.engines.cuda.tuning.is_worth_a_gpu = lambda *sizes: True"
REFERENCE = {"device": "cpu", "engine": "eager"}


@cache
def gpu_missing():
    """Why there is no GPU to test on, or None."""
    backend = gpunn.get_backend()
    if backend.name != "cupy":
        return f"no GPU: {backend.reason}"
    import cupy

    return None if cupy.cuda.is_available() else "no GPU: the driver has no device"


def assert_close(actual, expected, tolerance=1e-10):
    """Absolute, or relative for values above 1. Shapes must agree, and NaN fails."""
    if isinstance(expected, list) and expected and isinstance(expected[0], np.ndarray):
        assert len(actual) == len(expected)
        for one, other in zip(actual, expected):
            assert_close(one, other, tolerance)
        return
    actual, expected = np.asarray(to_host(actual), float), np.asarray(to_host(expected), float)
    assert actual.shape == expected.shape
    assert actual.size
    assert np.isfinite(actual).all()
    error = np.max(np.abs(actual - expected) / np.maximum(1, np.abs(expected)))
    assert error <= tolerance, f"off by {error:.3g}"


def problem(rows, features, outputs, loss, seed=0):
    """Learnable inputs and targets of the kind that `loss` takes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, features))
    signal = X @ rng.normal(size=(features, outputs)) / np.sqrt(features)
    if loss == "cross_entropy":
        return X, signal.argmax(axis=1)
    if loss == "binary_cross_entropy":
        return X, (signal > 0).astype(float)
    if loss == "gamma":
        return X, rng.gamma(4, np.exp(signal) / 4)
    return X, rng.poisson(np.exp(signal)).astype(float) if loss in ("poisson", "tweedie") else signal


def python_command(code):
    return [sys.executable, "-c", textwrap.dedent(code)]


def environment(**variables):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    return {**os.environ, "PYTHONPATH": path, **variables}


def run_python(code, launcher=(), cwd=None, **variables):
    """Run code in a new process, which must succeed; returns what it printed."""
    command = [*launcher, *python_command(code)]
    done = subprocess.run(
        command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
