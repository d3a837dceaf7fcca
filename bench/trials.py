"""What each row of the comparison measures, inside one contender's process.

A trial is a generator. It yields None once loaded, while other processes may still be busy. Everything
after that runs on a quiet machine: it warms up, then yields one sample each time it is asked.
"""

import math
import resource
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from bench import workloads
from bench.contenders import Contender, build
from bench.contenders.estimators import Gpunn, Sklearn, outcome
from bench.workloads import TOY_EPOCHS, WORKLOADS, Array, Workload, relative_error

CHECKED_ROWS = 1000


@dataclass(frozen=True)
class Job:
    row: str
    workload: str
    contender: str
    device: str = "cpu"
    seconds: float = 0.5
    data: str | None = None
    rehearse: bool = False
    checkout: str | None = None  # where gpunn is imported from, if not from here
    caches: str | None = None  # where compiled code is kept, if not in the usual places
    started: float = 0.0  # time.monotonic() just before the process was started

    @property
    def variant(self) -> str:
        """What follows the library's name, such as an engine."""
        return self.contender.partition("-")[2]

    def shape(self) -> Workload:
        return WORKLOADS[self.workload].toy() if self.rehearse else WORKLOADS[self.workload]

    def epochs(self, full: int) -> int:
        return TOY_EPOCHS if self.rehearse else full


@dataclass(frozen=True)
class Sample:
    value: float
    error: float | None  # relative to a constant guess; None where nothing is trained
    note: str = ""


Trial = Iterator[Sample | None]


def timed(work: Callable[..., object], *arguments: Any) -> float:
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def enough(work: Callable[[int], object], seconds: float, took: float) -> tuple[int, float]:
    """A count for which `work(count)` lasts about `seconds` or more, and its time. `took` is that of 1."""
    count = 1
    while took < 0.9 * seconds:
        count = math.ceil(count * min(1.1 * seconds / took, 50))
        took = timed(work, count)
    return count, took


def _enter(job: Job, workload: Workload) -> tuple[Contender, Array]:
    X, y = workloads.load(workload)
    return build(job.contender, workload, X, y, job.device), y


def _sample(value: float, contender: Contender, y: Array, *notes: str) -> Sample:
    error = relative_error(contender.outcome(CHECKED_ROWS), y[:CHECKED_ROWS])
    return Sample(value, error, ", ".join(filter(None, (contender.note, *notes))))


def train(job: Job) -> Trial:
    if job.contender == "products":
        from bench import products

        yield None
        yield from (Sample(rate, None) for rate in products.rates(job.shape(), job.device, job.rehearse))
    if job.contender == "limit":
        from bench import limit

        yield None
        yield from (Sample(rate, None) for rate in limit.rates(job.shape(), job.rehearse))
    yield from training_speed(job, *_enter(job, job.shape()))


def training_speed(job: Job, contender: Contender, y: Array) -> Trial:
    yield None
    contender.fit(1)
    epochs = job.epochs(1)
    took = timed(contender.fit, epochs)
    if not job.rehearse:
        seconds = job.seconds
        if job.device == "cuda" and isinstance(contender, Gpunn):
            # There one epoch is mostly set-up, which the peers do outside the clock: make it a tenth.
            seconds = min(max(seconds, 10 * took), 8 * seconds)
        epochs, took = enough(contender.fit, seconds, took)
    while True:
        yield _sample(contender.rows * epochs / took, contender, y, f"fit of {epochs}")
        took = timed(contender.fit, epochs)


def cold(job: Job) -> Trial:
    contender, y = _enter(job, job.shape())
    contender.fit(job.epochs(1))
    yield _sample(time.monotonic() - job.started, contender, y)


def memory(job: Job) -> Trial:
    workload = job.shape()
    contender, y = _enter(job, workload)
    contender.fit(job.epochs(2))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    data = workload.rows * workload.layers[0] * 4 + y.nbytes
    yield _sample((peak - data) / 1e6, contender, y, f"peak {peak / 1e6:.0f} MB, data {data / 1e6:.0f} MB")


def predict(job: Job, *, bulk: bool) -> Trial:
    workload = job.shape()
    contender, y = _enter(job, workload)
    yield None
    contender.fit(job.epochs(1))
    X = contender.X if bulk else contender.X[:1]

    def repeat(calls: int) -> None:
        for _ in range(calls):
            contender.predict(X)

    repeat(2)
    calls = 1 if job.rehearse else enough(repeat, job.seconds / 3, timed(repeat, 1))[0]
    while True:
        seconds = timed(repeat, calls) / calls
        yield _sample(workload.rows / seconds if bulk else seconds * 1e6, contender, y)


def ensemble_one(job: Job) -> Trial:
    """One row from an ensemble of 8, in the time that one of its members takes."""
    import gpunn

    workload = job.shape()
    X, y = workloads.load(replace(workload, rows=min(workload.rows, 20_000)))
    member = Gpunn(workload, X, y, job.device, job.variant).estimator(job.epochs(1))
    kind = gpunn.MLPEnsembleRegressor if workload.regression else gpunn.MLPEnsembleClassifier
    ensemble, row, calls = kind(member, 8).fit(X, y), X[:1], 2 if job.rehearse else 1000
    error = relative_error(outcome([ensemble], X[:CHECKED_ROWS], workload.regression), y[:CHECKED_ROWS])

    def seconds(model: Any) -> float:
        return timed(lambda: [model.predict(row) for _ in range(calls)]) / calls

    yield None
    while True:
        eight, one = seconds(ensemble), seconds(ensemble.estimators_[0])
        yield Sample(eight / one, error, f"{1e6 * eight:.0f} µs against {1e6 * one:.0f} µs")


def scaling(job: Job) -> Trial:
    workload, epochs = job.shape(), job.epochs(2)
    small, _ = _enter(job, workload)
    large, y = _enter(job, replace(workload, rows=10 * workload.rows))
    yield None
    small.fit(1)
    while True:
        usual = median(timed(small.fit, epochs) for _ in range(3))
        yield _sample(timed(large.fit, epochs) / usual, large, y)


def late(job: Job) -> Trial:
    """Moments of a dead unit turn denormal after some 800 steps; under a penalty its weights do, later."""
    X, y = workloads.load(job.shape())
    workload = replace(job.shape(), rows=min(len(y), 20_000))
    X, y = X[: workload.rows], y[: workload.rows]
    contender = Gpunn(workload, X, y, job.device, job.variant)
    yield None
    contender.fit(1)

    def slowdown(**penalty: float) -> tuple[float, float]:
        ends: list[float] = []
        model = contender.estimator(job.epochs(30)).set_params(**penalty)
        model.fit(X, y, callback=lambda *_: ends.append(time.perf_counter()))
        seconds = np.diff(ends)
        error = relative_error(outcome([model], X[:CHECKED_ROWS], False), y[:CHECKED_ROWS])
        return float(np.median(seconds[-5:]) / np.median(seconds[:3])), error

    while True:
        value, error = np.max([slowdown(), slowdown(alpha=0.0)], axis=0)
        yield Sample(float(value), float(error), "the worse of alpha on and off")


def _table(job: Job, loader: Callable[[Path], tuple[Array, Array]]) -> tuple[Workload, Array, Array]:
    """A real table under scikit-learn's default network."""
    X, y = loader(Path(job.data or ""))
    if job.rehearse:
        rows = np.flatnonzero(y < 3)[:150]
        X, y = X[rows][:, :300], y[rows]
    layers = (X.shape[1], 16 if job.rehearse else 100, int(y.max()) + 1)
    workload = Workload(job.workload, layers, 200, len(y))
    return (replace(workload, batch=16, learning_rate=0.02) if job.rehearse else workload), X, y


def sparse(job: Job) -> Trial:
    workload, X, y = _table(job, workloads.sofia)
    contender, epochs = build(job.contender, workload, X, y, job.device), job.epochs(10)
    yield None
    contender.fit(epochs)
    while True:
        yield _sample(contender.rows * epochs / timed(contender.fit, epochs), contender, y)


def _searches(make: Callable[[int], Any], epochs: int, X: Array, y: Array) -> Trial:
    yield None
    make(max(1, epochs // 4)).fit(X, y)  # starts joblib's workers and fills their caches
    while True:
        finder = make(epochs)
        seconds = timed(finder.fit, X, y)
        best = finder.best_estimator_
        error = relative_error(outcome([best], X[:CHECKED_ROWS], False), y[:CHECKED_ROWS])
        sound = np.isfinite(finder.cv_results_["mean_test_score"]).all()  # a failed fit scores NaN
        yield Sample(seconds, error if sound else math.nan, f"best score {finder.best_score_:.3f}")


def grid(job: Job) -> Trial:
    from sklearn.model_selection import GridSearchCV

    workload, n_jobs = job.shape(), int(job.variant.removeprefix("jobs"))
    X, y = workloads.load(workload)
    estimator = Gpunn(workload, X, y, job.device, "auto").estimator
    settings = {"alpha": [1e-5, 1e-4, 1e-3, 1e-2]}
    yield from _searches(
        lambda n: GridSearchCV(estimator(n), settings, cv=3, n_jobs=n_jobs), job.epochs(4), X, y
    )


def search(job: Job) -> Trial:
    workload, X, y = _table(job, workloads.letter)
    rates = [workload.learning_rate * factor for factor in (0.3, 1, 3, 10)]
    settings = {"alpha": [1e-5, 1e-3, 1e-1], "learning_rate_init": rates}
    finder: Any
    if job.contender == "sklearn":
        from sklearn.model_selection import GridSearchCV

        estimator, finder = Sklearn(workload, X, y).estimator, partial(GridSearchCV, n_jobs=2)
    else:
        import gpunn

        estimator, finder = Gpunn(workload, X, y, job.device, "auto").estimator, gpunn.MLPSearchCV
    yield from _searches(lambda n: finder(estimator(n), settings, cv=5), job.epochs(10), X, y)


TRIALS: dict[str, Callable[[Job], Trial]] = {
    "train": train,
    "cold": cold,
    "uncached": cold,
    "predict-one": partial(predict, bulk=False),
    "predict-bulk": partial(predict, bulk=True),
    "ensemble-one": ensemble_one,
    "memory": memory,
    "scaling": scaling,
    "late": late,
    "sparse": sparse,
    "grid": grid,
    "search": search,
}
