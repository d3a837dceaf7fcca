"""`gpunn tune`."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from gpunn.command import measuring
from gpunn.command.measuring import Clock, Measured, Shape, Trial
from gpunn.engines import backend
from gpunn.engines.cuda import tuning
from gpunn.engines.cuda.fused import rules

# One network of growing size, and then a growing stack.
SHAPES = (
    Shape((8, 32, 32, 1), 32, 1024),
    Shape((16, 64, 64, 1), 64, 1024),
    Shape((54, 128, 128, 7), 256, 512),
    Shape((784, 256, 128, 10), 128, 128),
    Shape((256, 512, 512, 10), 256, 64),
    Shape((256, 512, 512, 10), 2048, 32),
    *(Shape((16, 64, 64, 1), 128, 256, models) for models in (8, 32, 128)),
)
CHECKED_SHAPES = (Shape((5, 17, 9, 3), 12, 4), Shape((5, 17, 9, 3), 12, 4, models=3))

_HEADINGS = {
    "block": "fused, block",
    "spread": "fused, spread",
    "graph": "graph",
    "eager": "eager",
    "cpu": "CPU",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cuda", help="cuda:N chooses one of several GPUs")
    parser.add_argument(
        "--check", action="store_true", help="only check the engines' results, on tiny shapes"
    )


def _print_line(layers: str, batch: object, models: object, cells: Sequence[str]) -> None:
    print(f"{layers:<18}{batch:>6}{models:>7}" + "".join(f"{cell:>15}" for cell in cells), flush=True)


def _cell(result: Measured, way: str) -> str:
    if way in result.step_seconds:
        return f"{result.shape.models * result.shape.batch / result.step_seconds[way]:,.0f}"
    if way in result.wrong():
        return "WRONG"
    return "right" if way in result.errors else "-"


def _measure(shape: Shape, clock: Clock, timed: bool) -> Measured:
    trial = Trial(shape, clock)
    result = trial.check()
    if timed and not result.wrong():
        result.step_seconds = {way: trial.step_seconds(way, result.task) for way in result.errors}
    layers = "-".join(map(str, shape.layers))
    _print_line(layers, shape.batch, shape.models, [_cell(result, way) for way in _HEADINGS])
    for way in result.wrong():
        raise ValueError(
            f"On {layers}, the weights from '{_HEADINGS[way]}' differ from those of 'eager' by "
            f"{result.errors[way]:.2g} of their size, so nothing was stored. "
            "Train with engine='eager' or device='cpu', and report this with what `gpunn info` prints."
        )
    return result


def _slowdown(result: Measured, thresholds: tuning.Thresholds) -> float:
    """The time of what `auto` takes for a long fit, over that of the fastest way."""
    form, task = "graph", replace(result.task, total_steps=10**9)
    if not rules.refusal(task) and (choice := rules.choose(task, rules.current_limits(), thresholds))[1]:
        form = choice[0]
    return result.step_seconds[form] / result.step_seconds[result.fastest()]


def tune(
    shapes: Sequence[Shape], starting_seconds: float, clock: Clock = time.perf_counter, timed: bool = True
) -> None:
    """On the current GPU, whose first use took `starting_seconds`."""
    print(f"{tuning.gpu_name()}: {'training rows/s' if timed else 'each result against that of eager'}")
    _print_line("layers", "batch", "models", list(_HEADINGS.values()))
    if not timed:
        for shape in shapes:
            _measure(shape, clock, timed)
        return
    with measuring.compiling_afresh():
        results = [_measure(shape, clock, timed) for shape in shapes]
    thresholds = measuring.find_thresholds(results, starting_seconds)
    if not tuning.store(thresholds):
        raise OSError(
            f"{tuning.path()} cannot be written. Set GPUNN_CACHE_DIR to a folder that only you can write to."
        )
    worst = max(_slowdown(result, thresholds) for result in results)
    print("Thresholds:", ", ".join(f"{name} {value:.2g}" for name, value in asdict(thresholds).items()))
    print(f"On long fits of these shapes, engine='auto' now takes at most {worst:.2f} times the best time.")
    print(f"The thresholds are stored in {tuning.path()}. Delete that file to go back to the defaults.")


def run(options: argparse.Namespace) -> None:
    """Time the engines on this GPU, in about a minute, so that 'auto' chooses by its own figures."""
    backend.check_device(options.device)
    if options.device == "cpu":
        raise ValueError("--device cpu has nothing to tune. Name a GPU, as cuda or cuda:N.")
    started = time.perf_counter()
    try:
        gpu = backend.working_gpu(options.device)
    except backend.NoGpuError as error:
        raise ValueError(str(error)) from None
    starting_seconds = time.perf_counter() - started
    with gpu.active():
        tune(CHECKED_SHAPES if options.check else SHAPES, starting_seconds, timed=not options.check)
