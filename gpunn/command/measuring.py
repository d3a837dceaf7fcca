"""For `gpunn tune`: check and time each way to train a shape, and find where each is the fastest."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import median

import numpy as np

import gpunn
from gpunn.engines import choice
from gpunn.engines.base import step_flops
from gpunn.engines.cuda.fused import rules
from gpunn.engines.cuda.tuning import Thresholds
from gpunn.engines.task import Task
from gpunn.program.parameters import Array

Clock = Callable[[], float]

# Each way to train, and its engine. `graph` comes first, so that it is the one to compile what they share.
ENGINE_OF = {"graph": "graph", "block": "fused", "spread": "fused", "eager": "eager", "cpu": "compiled"}
FORMS = ("graph", "block", "spread")  # those that `auto` chooses between

_CHECKED_STEPS, _TOLERANCE = 4, 1e-3
_TIMED_SECONDS, _MOST_EPOCHS = 0.1, 1000
_CPU_EPOCH_FLOPS = 4e9
_NEVER = 1e18  # steps, or seconds


@dataclass(frozen=True)
class Shape:
    layers: tuple[int, ...]
    batch: int
    steps: int  # in an epoch
    models: int = 1


@dataclass
class Measured:
    """By way of training. A way that cannot run the shape is in none of these."""

    shape: Shape
    task: Task
    errors: dict[str, float] = field(default_factory=dict)  # of the weights, relative to those of `eager`
    compile_seconds: dict[str, float] = field(default_factory=dict)
    step_seconds: dict[str, float] = field(default_factory=dict)

    def wrong(self) -> list[str]:
        return [way for way, error in self.errors.items() if not error <= _TOLERANCE]

    def flops(self) -> float:
        return self.shape.models * step_flops(self.task)

    def fastest(self) -> str:
        return min(FORMS, key=lambda form: self.step_seconds.get(form, math.inf))


def _forcing(way: str) -> contextlib.AbstractContextManager[None]:
    return rules.forcing(way) if ENGINE_OF[way] == "fused" else contextlib.nullcontext()


@contextlib.contextmanager
def compiling_afresh() -> Iterator[None]:
    """CuPy reads no kernel from its disk cache within this."""
    before = os.environ.get("CUPY_CACHE_IN_MEMORY")
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ["CUPY_CACHE_IN_MEMORY"]
        else:
            os.environ["CUPY_CACHE_IN_MEMORY"] = before


class Trial:
    """Fits of one shape on made-up data, through the public estimators."""

    def __init__(self, shape: Shape, clock: Clock) -> None:
        self._shape, self._clock = shape, clock
        rng = np.random.default_rng(0)
        inputs, outputs = shape.layers[0], shape.layers[-1]
        rows = max(shape.steps, _CHECKED_STEPS) * shape.batch
        self._X = rng.standard_normal((rows, inputs), np.float32)
        self._y = np.tanh(self._X @ rng.standard_normal((inputs, outputs), np.float32)).squeeze()

    def fit(self, way: str, steps: int, epochs: int = 1) -> tuple[float, Array]:
        """The seconds that it took, and the weights of the first and last models."""
        from sklearn.exceptions import ConvergenceWarning

        shape, rows = self._shape, steps * self._shape.batch
        models = [
            gpunn.MLPRegressor(
                hidden_layer_sizes=shape.layers[1:-1],
                batch_size=shape.batch,
                learning_rate_init=0.01,
                epsilon=1e-3,  # or Adam would turn the rounding of a tiny gradient into a whole step
                max_iter=epochs,
                n_iter_no_change=math.inf,
                random_state=seed,
                device="cpu" if way == "cpu" else "cuda",
                engine=ENGINE_OF[way],
            )
            for seed in range(shape.models)
        ]
        with _forcing(way), warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            started = self._clock()
            gpunn.fit_together(models, self._X[:rows], self._y[:rows])
            seconds = self._clock() - started
        ends = models[0], models[-1]
        return seconds, np.concatenate([matrix.ravel() for model in ends for matrix in model.coefs_])

    def check(self) -> Measured:
        """Run each way briefly, twice. The first time it is compiled."""
        tasks: list[Task] = []
        weights, compile_seconds = {}, {}
        for way, engine in ENGINE_OF.items():
            with _forcing(way):
                if engine == "fused" and rules.refusal(tasks[0]):
                    continue
            with choice.watching(lambda _, task: tasks.append(task)):
                first, weights[way] = self.fit(way, _CHECKED_STEPS)
            if way in FORMS:
                compile_seconds[way] = first - self.fit(way, _CHECKED_STEPS)[0]
        expected = weights["eager"]
        errors = {
            way: np.linalg.norm(found - expected) / np.linalg.norm(expected) for way, found in weights.items()
        }
        return Measured(self._shape, tasks[0], {way: float(e) for way, e in errors.items()}, compile_seconds)

    def step_seconds(self, way: str, task: Task) -> float:
        """From a long fit less a short one, which takes out the set-up."""
        steps = self._shape.steps
        if way == "cpu":
            steps = min(steps, math.ceil(_CPU_EPOCH_FLOPS / (self._shape.models * step_flops(task))))
        short = min(self.fit(way, steps)[0] for _ in range(2))
        epochs = 2
        while (extra := self.fit(way, steps, epochs)[0] - short) < _TIMED_SECONDS and epochs < _MOST_EPOCHS:
            epochs *= 3
        extra = min(extra, self.fit(way, steps, epochs)[0] - short)
        if extra <= 0:
            raise ValueError("The timings are too uneven to use. Try again when nothing else uses the GPU.")
        return extra / ((epochs - 1) * steps)


def crossover(sizes: Sequence[float], ratios: Sequence[float]) -> float:
    """The size at which a ratio of two times, which grows with the size, passes 1.

    It is interpolated between the last size with a ratio under 1 and the next, in logarithms.
    """
    points = sorted(zip(sizes, ratios))
    under = [place for place, (_, ratio) in enumerate(points) if ratio < 1]
    if not under:
        return points[0][0] / 2
    if under[-1] == len(points) - 1:
        return points[-1][0] * 2
    (size, ratio), (next_size, next_ratio) = points[under[-1] : under[-1] + 2]
    return float(size * (next_size / size) ** (math.log(ratio) / math.log(ratio / next_ratio)))


def _against(results: Sequence[Measured], way: str, *rivals: str) -> list[float]:
    """Each shape's time in this way over the best of the rivals'. A way that refuses counts as very slow."""
    times = [dict.fromkeys(FORMS, _NEVER) | result.step_seconds for result in results]
    return [own[way] / min(own[rival] for rival in rivals) for own in times]


def find_thresholds(results: Sequence[Measured], starting_seconds: float) -> Thresholds:
    """`starting_seconds` is what the first use of the GPU took."""
    alone = [result for result in results if result.shape.models == 1]
    stacks = [result for result in results if result.shape.models > 1]
    cpu_speed = median(result.flops() / result.step_seconds["cpu"] for result in alone)
    flops, models = [result.flops() for result in alone], [result.shape.models for result in stacks]
    steps_to_win_back = [
        max(0, result.compile_seconds[form]) / (result.step_seconds["graph"] - result.step_seconds[form])
        for result in results
        if (form := result.fastest()) != "graph"
    ]
    return Thresholds(
        # The shapes share the kernels of `graph`, so only the first compiles them all.
        gpu_flops=cpu_speed * (starting_seconds + max(0, results[0].compile_seconds["graph"])),
        gpu_step_flops=crossover(flops, _against(alone, "cpu", *FORMS)),
        fused_steps=median(steps_to_win_back or [_NEVER]),
        block_flops=crossover(flops, _against(alone, "block", "spread", "graph")),
        block_models=crossover(models, [1 / ratio for ratio in _against(stacks, "block", "spread", "graph")]),
        spread_flops=crossover(flops, _against(alone, "spread", "graph")),
    )
