"""What a benchmark runs on. `python -m bench.machine [cpu|cuda]` prints it as JSON.

NumPy is imported late here, so that a benchmark can unset the BLAS overrides first.
"""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent

# These pin OpenBLAS to an older processor's kernels, which would slow only the contenders that use it.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
PACKAGES = (
    "gpunn",
    "numpy",
    "scipy",
    "numba",
    "scikit-learn",
    "torch",
    "jax",
    "cupy-cuda12x",
    "cupy-cuda13x",
)
CACHES = (
    "GPUNN_CACHE_DIR",
    "NUMBA_CACHE_DIR",
    "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "TORCHINDUCTOR_CACHE_DIR",
)


def environment(device: str = "auto", caches: str | None = None) -> dict[str, str]:
    """The environment of a benchmark's child process. `caches` is a folder for all its compiled code."""
    variables = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
    variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the contenders share one GPU
    if device == "cpu":
        variables |= {"JAX_PLATFORMS": "cpu", "GPUNN_BACKEND": "numpy"}
    if caches:
        variables |= {name: os.path.join(caches, name.lower()) for name in CACHES}
    return variables


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def cores() -> int:
    return len(os.sched_getaffinity(0))


def describe(device: str = "auto") -> dict[str, Any]:
    """Hardware, BLAS and versions as this process sees them."""
    import scipy.linalg  # noqa: F401  (loads SciPy's BLAS beside NumPy's)
    from threadpoolctl import threadpool_info

    from bench.workloads import mnist_source

    if device == "auto":
        import gpunn

        device = "cuda" if gpunn.get_backend().name == "cupy" else "cpu"
    gpu = None
    if device == "cuda":
        import cupy

        gpu = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return {
        "device": device,
        "gpu": gpu,
        "cpu": next(models, platform.machine()),
        "cores": cores(),
        "blas": sorted(
            f"{pool['internal_api']} {pool['version']} {pool.get('architecture')} x{pool['num_threads']}"
            for pool in threadpool_info()
            if pool["user_api"] == "blas"
        ),
        "versions": _versions(),
        "mnist": mnist_source(),
    }


def probe(device: str = "auto") -> dict[str, Any]:
    """The machine as a benchmark's child process sees it."""
    command = [sys.executable, "-m", "bench.machine", device]
    output = subprocess.check_output(command, cwd=ROOT, env=environment(device))
    return dict(json.loads(output))


def simulated(machine: dict[str, Any]) -> bool:
    return str(machine["gpu"]).startswith("cudasim")


def refuse_simulated(machine: dict[str, Any]) -> None:
    if simulated(machine):
        raise SystemExit(
            f"{machine['gpu']} is a simulated device, and its times mean nothing. "
            "Use a real GPU, or --rehearse to run everything at toy sizes with no times."
        )


def summary(machine: dict[str, Any]) -> str:
    hardware = f"{machine['cpu']}, {machine['cores']} cores"
    return "\n".join(
        [
            f"Hardware: {machine['gpu']}; {hardware}" if machine["gpu"] else f"Hardware: {hardware}",
            f"BLAS (kernel, threads): {'; '.join(machine['blas'])}",
            "Versions: " + ", ".join(f"{name} {version}" for name, version in machine["versions"].items()),
            f"mnist is {machine['mnist']}",
        ]
    )


if __name__ == "__main__":
    print(json.dumps(describe(*sys.argv[1:])))
