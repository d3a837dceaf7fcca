"""The `gpunn` command."""

from __future__ import annotations

import argparse
import platform
import warnings
from collections.abc import Sequence
from importlib import metadata

import gpunn
from gpunn.engines import backend as choice
from gpunn.engines.threads import blas_libraries, thread_count

_PACKAGES = ("numpy", "scipy", "scikit-learn", "numba", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def demo() -> None:
    """Train on scikit-learn's bundled digits, and print the speed and the accuracy."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=0.25, random_state=0, stratify=y)
    net = gpunn.Network([64, 128, 10], random_state=0)
    history = net.fit(X, y, epochs=60, batch_size=64, optimizer=gpunn.Adam(3e-3))
    accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"back end  {gpunn.get_backend().name}, engine {net.engine_}")
    print(f"trained   a 64-128-10 network on {len(X):,} digits for {len(history.loss)} epochs")
    print(f"speed     {len(X) * len(history.loss) / sum(history.seconds):,.0f} rows/s")
    print(f"accuracy  {accuracy:.1%} on {len(X_test)} held-out digits")


def info() -> None:
    """Print the back end, the device and the versions, and what to do if no GPU is used."""
    with warnings.catch_warnings(action="ignore"):  # it would say what is printed below
        device = choice.choose_device("auto")
    backend = gpunn.get_backend()
    print(f"back end  {backend.name}\nreason    {backend.reason}")
    if device.kind == "cuda":
        runtime = device.xp.cuda.runtime
        gpu = runtime.getDeviceProperties(runtime.getDevice())
        memory = gpu["totalGlobalMem"] / 2**30
        print(f"device    {gpu['name'].decode()}, sm_{gpu['major']}{gpu['minor']}, {memory:.0f} GiB")
    else:
        blas = ", ".join(f"{lib.internal_api} {lib.version}" for lib in blas_libraries().lib_controllers)
        print(f"device    CPU ({platform.machine()}), {thread_count()} threads, {blas or 'built-in BLAS'}")
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    versions = [f"gpunn {gpunn.__version__}", f"Python {platform.python_version()}"]
    versions += [f"{name} {installed[name]}" for name in _PACKAGES if name in installed]
    if driver := choice.driver_version():
        versions.append(f"driver for CUDA {driver // 1000}.{driver % 1000 // 10}")
    print(f"versions  {', '.join(versions)}")
    if device.kind != "cuda":
        print(f"for a GPU {choice.cure()}")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gpunn", description=gpunn.__doc__)
    parser.add_argument("--version", action="version", version=gpunn.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (demo, info):
        commands.add_parser(command.__name__, help=command.__doc__).set_defaults(run=command)
    parser.parse_args(arguments).run()
