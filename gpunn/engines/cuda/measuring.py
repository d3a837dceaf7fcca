"""For `gpunn tune`: check and time each way to train a shape, and fit the costs that `auto` goes by."""

from __future__ import annotations

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median

import numpy as np

import gpunn
from gpunn.engines import choice
from gpunn.engines.base import step_flops
from gpunn.engines.cuda.fused import estimate, rules
from gpunn.engines.cuda.fused.estimate import Costs
from gpunn.engines.numba.rules import has_numba
from gpunn.engines.ops import Task
from gpunn.layers.architecture import Array

Clock = Callable[[], float]

# Each way to train, and its engine. `graph` comes first, so that it is the one to compile what they share.
ENGINE_OF = {"graph": "graph", "block": "fused", "spread": "fused", "eager": "eager", "cpu": "compiled"}
FORMS = ("block", "spread", "graph")  # those that `auto` chooses between

_CHECKED_STEPS, _TOLERANCE = 4, 1e-3
_TIMED_SECONDS, _MOST_EPOCHS = 0.1, 1000
_CPU_EPOCH_FLOPS = 4e9
_PULL_TO_ASSUMED = 0.02  # settles a cost that the timings leave open, and hardly moves the others
_SHORTEST_COMPILE = 0.01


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
                engine="eager" if way == "cpu" and not has_numba() else ENGINE_OF[way],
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


def fit_costs(results: Sequence[Measured]) -> Costs:
    """The costs whose estimates are nearest to the timings, as ratios."""
    from scipy.optimize import least_squares

    assumed = Costs()
    fitted = {name: cost for name, cost in asdict(assumed).items() if not name.startswith("compile_")}

    def costs_at(logarithms: Array) -> Costs:
        return Costs(**{name: fitted[name] * math.exp(x) for name, x in zip(fitted, logarithms)})

    def misses(logarithms: Array) -> list[float]:
        found = list(_PULL_TO_ASSUMED * logarithms)
        for result in results:
            estimates = rules.estimates(result.task, costs_at(logarithms))
            timed = [form for form in FORMS if form in result.step_seconds]
            found += [math.log(estimates[form] / result.step_seconds[form]) for form in timed]
        return found

    best = least_squares(misses, np.zeros(len(fitted)), bounds=(-15, 15), loss="soft_l1", f_scale=0.2)
    return replace(costs_at(best.x), **_compile_costs(results))


def _compile_costs(results: Sequence[Measured]) -> dict[str, float]:
    costs, assumed = {}, Costs()
    for form in FORMS:
        ratios = [
            result.compile_seconds[form] / estimate.compile_seconds(result.task, assumed)[form]
            for result in results
            if form in result.compile_seconds
        ]
        if ratios:
            # Shapes share the kernels of `graph`, so only the first compiles them all.
            ratio = ratios[0] if form == "graph" else median(ratios)
            name = f"compile_{form}"
            costs[name] = max(ratio * getattr(assumed, name), _SHORTEST_COMPILE)
    return costs
