"""A fitted model: a head, and weighted networks whose outputs it averages. One MLP is an ensemble of one."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from gpunn.data.arrays import is_sparse, namespace, on_host, to_device_of, to_host
from gpunn.data.heads import Head
from gpunn.data.labels import Classes
from gpunn.data.reading import check_finite
from gpunn.engines.backend import choose_device, get_backend
from gpunn.engines.cuda import tuning
from gpunn.engines.device import CPU, Device
from gpunn.engines.numba import rules as compiled_rules
from gpunn.engines.threads import spread_chunks
from gpunn.errors import warn
from gpunn.program import steps
from gpunn.program.architecture import Architecture
from gpunn.program.formulas.losses import GAUSSIAN_SD
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.program.steps import Step
from gpunn.training.predictor import Predictor, place_rows
from gpunn.training.stacking import stacked_scalings
from gpunn.training.standardizing import too_coarse_for_float32

Finish = Callable[[Array], Array]  # turns all the networks' values for a chunk, (M, K, B), into its results

_FLOAT64 = np.dtype(np.float64)


class Ensemble:
    """A weighted ensemble of networks. It is immutable, so threads may share it.

    Each network takes as many of X's first columns as it has inputs.
    """

    def __init__(
        self,
        head: Head,
        states: Sequence[State],
        weights: Array = None,
        dtype: Any = None,
    ) -> None:
        """The ensemble computes in `dtype`, by default that of the networks' weights."""
        weights = [1.0] * len(states) if weights is None else np.asarray(weights, float).tolist()
        if len(weights) != len(states) or not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise ValueError(f"{len(states)} members cannot have the weights {weights}.")
        stacks: dict[Architecture, list[tuple[State, float]]] = {}
        for state, weight in zip(states, weights):
            if weight:
                stacks.setdefault(state.architecture, []).append((state, weight))
        self.head, self.given = head, states
        self.states = [state for members in stacks.values() for state, _ in members]
        self.weights = np.array([weight for members in stacks.values() for _, weight in members])
        self.dtype = np.dtype(dtype or np.result_type(*{state.parameters.dtype for state in states}))
        self.predictors = [
            Predictor([state for state, _ in members], self.dtype) for members in stacks.values()
        ]
        self._weights_a_row = sum(state.architecture.weights_a_row for state in self.states)
        self.scaling = stacked_scalings([state.target_scaling for state in self.states], head.outputs)
        self._on_gpus: dict[int, tuple[Array, Array]] = {}

    def following(self, state: State) -> Ensemble | None:
        """The ensemble for a later state of a single network, or None if more than the weights differ.

        In online learning, building a new one would take several times as long as the prediction.
        """
        if len(self.states) > 1 or not (predictor := self.predictors[0].following(state)):
            return None
        result = object.__new__(Ensemble)
        result.__dict__ = vars(self) | {"given": [state], "states": [state], "predictors": [predictor]}
        return result

    @cached_property
    def shares(self) -> Array:
        """The members' weights, normalised to sum to 1, (M, 1, 1)."""
        return (self.weights / self.weights.sum())[:, None, None]

    def stacks(self) -> Iterator[tuple[Predictor, slice]]:
        """The networks of each architecture, and their places among `states`."""
        start = 0
        for predictor in self.predictors:
            yield predictor, slice(start, start := start + len(predictor.states))

    @cached_property
    def gains_and_offset(self) -> tuple[Array, Array]:
        """The mean output is Σ gains · activate(u) + offset; they are (M, K or 1, 1) and (K, 1) or None."""
        if self.scaling is None:
            return self.shares, None
        shifts, factors = self.scaling[:, 0, :, None], self.scaling[:, 1, :, None]
        return self.shares / factors, shifts[0] + (self.shares * (shifts - shifts[0])).sum(axis=0)

    def _gains_and_offset_beside(self, u: Array) -> tuple[Array, Array]:
        if type(u) is np.ndarray:
            return self.gains_and_offset
        if u.device.id not in self._on_gpus:
            gains, offset = self.gains_and_offset
            self._on_gpus[u.device.id] = (
                to_device_of(gains, u),
                None if offset is None else to_device_of(offset, u),
            )
        return self._on_gpus[u.device.id]

    @cached_property
    def _least_type(self) -> np.dtype[Any]:
        is_coarse = len(too_coarse_for_float32(self.states[0].target_scaling))
        return _FLOAT64 if is_coarse else self.dtype

    def output_type(self, X: Any) -> np.dtype[Any]:
        """As NumPy would promote X and the weights; but float64 for targets whose digits need it."""
        return _FLOAT64 if X.dtype.itemsize > (4 if X.dtype.kind == "f" else 2) else self._least_type

    # From the networks' last layers, (M, K, B), to results

    def mean(self, u: Array, dtype: Any) -> Array:
        """The weighted mean of the outputs, (K, B), in the targets' own units."""
        if self.head.objective.link:
            y = self.head.predict_from(self.each(u))
            return (y[0] if len(y) == 1 else (y * to_device_of(self.shares, y)).sum(axis=0)).astype(dtype)
        quick = self.head.output.mean_of_row if self.scaling is None else None
        if quick and u.shape[2] == 1 and type(u) is np.ndarray and (y := quick(u, self.shares)) is not None:
            return y.astype(dtype)
        y = self.head.activate(u.astype(dtype, copy=False))
        if len(y) == 1 and self.scaling is None:
            return y[0]
        gains, offset = self._gains_and_offset_beside(u)
        mean = (y * gains).sum(axis=0) if len(y) > 1 else y[0] * gains[0]
        return (mean if offset is None else mean + offset).astype(dtype, copy=False)

    def each(self, u: Array, members: slice = slice(None)) -> Array:
        """Each network's outputs in the targets' own units, in float64. u is that of `members`."""
        y = self.head.activate(u.astype(np.float64))
        if self.scaling is None:
            return y
        scaling = to_device_of(self.scaling[members, :, :, None], y)
        return y / scaling[:, 1] + scaling[:, 0]

    def spread(self, u: Array, dtype: Any) -> Array:
        """The standard deviation, (K, B): of the networks' predictions, plus any that each one states."""
        y = self.each(u)
        squares = (self.head.predict_from(y) - self.mean(u, np.float64)) ** 2
        if self.head.has_spread:  # the law of total variance
            squares += GAUSSIAN_SD.apply(y) ** 2
        return np.sqrt((to_device_of(self.shares, y) * squares).sum(axis=0)).astype(dtype)

    def with_spread(self, u: Array, dtype: Any) -> Array:
        """The predictions and their standard deviations, along axis 1."""
        parts = self.mean(u, dtype), self.spread(u, dtype)
        return namespace(u).stack(list(map(self.head.predictions, parts)), axis=1)

    def predictions(self, u: Array, dtype: Any) -> Array:
        head = self.head
        if len(u) == 1 and isinstance(head, Classes):
            return head.decide(u[0], 0.0)  # the logits give the same class, with less work
        return head.predictions(self.mean(u, dtype))

    def outputs(self, u: Array, dtype: Any) -> Array:
        return self.mean(u, dtype).T

    def probabilities(self, u: Array, dtype: Any) -> Array:
        return self.mean(Classes.with_both_classes(u), dtype).T

    def log_probabilities(self, u: Array, dtype: Any) -> Array:
        """They come from the logits where a probability underflows, so they are always finite."""
        assert isinstance(self.head, Classes)
        logs = self.head.log_probabilities(u.astype(dtype, copy=False))
        top, chances = logs.max(axis=0), self.probabilities(u, dtype)
        from_logits = top + np.log((np.exp(logs - top) * self._gains_and_offset_beside(u)[0]).sum(axis=0))
        return np.where(chances > 1e-30, np.log(chances), from_logits.T.astype(dtype))

    # Running the networks

    def device_for(self, device: str, X: Any) -> Device:
        is_small = get_backend().name == "numpy" or not tuning.is_worth_a_gpu(
            2 * X.shape[0] * self._weights_a_row
        )
        return choose_device(device, X, is_small=is_small)

    def map(
        self,
        result: Callable[[Ensemble, Array, Any], Array],
        X: Any,
        device: str,
        engine: str = "auto",
        step: Step = steps.prediction,
        first_row: int = 0,
    ) -> Array:
        """Run the networks on chunks of X, and join the rows that `result`, a method above, makes of each."""
        chosen, dtype = self.device_for(device, X), self.output_type(X)

        def finish(u: Array) -> Array:
            return result(self, u, dtype)

        if chosen is CPU and type(X) is np.ndarray and len(X) == 1:
            return self._map_row(X, step, finish, first_row)
        with chosen.active():
            if chosen is not CPU and (rows := self._map_on_gpu(chosen, X, step, finish)) is not None:
                return rows
            return self._map_in_chunks(chosen, X, step, finish, first_row, engine)

    def _map_row(self, row: Array, step: Step, finish: Finish, number: int) -> Array:
        """For one row on the CPU, where splitting into chunks would take a fifth of the time."""
        check_finite("X", row, self.dtype, number)
        with np.errstate(all="ignore"):
            u = _joined([predictor.run_row(row, step) for predictor in self.predictors])
            rows = finish(u)
            overflowed = self._first_not_finite(u, rows) is not None
        if overflowed:
            self._report_overflow(number)
        return rows.copy()

    @contextlib.contextmanager
    def _running(
        self, device: Device, X: Any, step: Step, chunk: int, compiles: bool = False
    ) -> Iterator[Callable[[Any], Array]]:
        """A function from a chunk of X to all the networks' values for it."""
        with contextlib.ExitStack() as borrowed:
            passes = [
                borrowed.enter_context(predictor.borrow(device, X, step, chunk, compiles))
                for predictor in self.predictors
            ]
            yield lambda x: _joined([one.run(x) for one in passes])

    def _chunk_rows(self, device: Device, X: Any, compiles: bool = False) -> int:
        rows = min(predictor.rows_at_once(device, is_sparse(X), compiles) for predictor in self.predictors)
        return int(min(X.shape[0], rows))

    def _map_in_chunks(
        self, device: Device, X: Any, step: Step, finish: Finish, first_row: int, engine: str
    ) -> Array:
        count, result = X.shape[0], None
        compiles = (
            device is CPU
            and type(X) is np.ndarray
            and compiled_rules.predicts(X, engine, self._weights_a_row)
        )
        size = self._chunk_rows(device, X, compiles)
        not_finite: list[int] = []

        def fill(first: int, end: int) -> None:
            nonlocal result
            with np.errstate(all="ignore"), self._running(device, X, step, size, compiles) as run:
                for start in range(first, end, size):
                    chunk = slice(start, min(end, start + size))
                    x = X if size == count else X[chunk]
                    check_finite("X", x, self.dtype, first_row + start)
                    rows = finish(u := run(x))
                    if not not_finite and (row := self._first_not_finite(u, rows)) is not None:
                        not_finite.append(first_row + start + row)
                    result = place_rows(result, chunk, rows, X)

        if device is CPU and not compiles:
            largest = max(predictor.architecture.layout.largest for predictor in self.predictors)
            spread_chunks(fill, count, size, size * largest)
        else:
            fill(0, count)
        if not_finite:
            self._report_overflow(min(not_finite))
        return result

    def _map_on_gpu(self, device: Device, X: Any, step: Step, finish: Finish) -> Array:
        """Synchronises only for the result. Returns None if any number was not finite."""
        from gpunn.engines.cuda.feed import FiniteWatch, read_back

        count, size, watch, result = X.shape[0], self._chunk_rows(device, X), FiniteWatch(), None
        with self._running(device, X, step, size) as run:
            for start in range(0, count, size):
                chunk = slice(start, min(count, start + size))
                x = X if size == count else X[chunk]
                x = x if is_sparse(x) else device.reach(x)
                rows = finish(u := run(x))
                values = device.reach(x.data) if is_sparse(x) else x
                watch.look_at(values.astype(self.dtype, copy=False), u)
                if not self.head.objective.classifies:  # a finite u may still overflow in its activation
                    watch.look_at(rows)
                if on_host(X) and not on_host(rows):
                    rows = read_back(rows)
                result = place_rows(result, chunk, rows, X)
            if not on_host(result):
                device.xp.cuda.get_current_stream().synchronize()
        return result if watch.saw_only_finite() else None

    def _first_not_finite(self, u: Array, rows: Array) -> int | None:
        """A class is chosen even from logits that are NaN, so for classes the logits are looked at."""
        checked = u if self.head.objective.classifies else rows
        if math.isfinite(np.vdot(checked, checked) if checked.size <= 1024 else checked.sum()):
            return None
        is_finite = to_host(np.isfinite(checked))
        by_row = is_finite.all(axis=(0, 1)) if checked is u else is_finite.reshape(len(rows), -1).all(axis=1)
        return None if by_row.all() else int(by_row.argmin())

    def _report_overflow(self, row: int) -> None:
        message = (
            f"The prediction for row {row} is not finite: the network overflowed in {self.dtype}. "
            "Check that row for values far beyond those that it was trained on."
        )
        if isinstance(self.head, Classes):  # unlike a number, a class cannot show that it is NaN
            raise ValueError(message)
        warn(message, RuntimeWarning)

    def encode(self) -> dict[str, Any]:
        return {"members": [state.encode(False) for state in self.states], "weights": self.weights}

    @classmethod
    def decode(cls, encoded: dict[str, Any], head: Callable[[Architecture], Head], dtype: Any) -> Self:
        states = [State.decode(member) for member in encoded["members"]]
        return cls(head(states[0].architecture), states, encoded["weights"], dtype)


def check_has_spread(head: Head, other_way: str = "") -> None:
    if not head.has_spread:
        raise ValueError(f"return_std=True needs a model that was fitted with loss='gaussian'{other_way}.")


def _joined(values: list[Array]) -> Array:
    return values[0] if len(values) == 1 else namespace(values[0]).concatenate(values)


# Kept outside the models, since scikit-learn requires that `predict` changes no attribute.
_latest: WeakKeyDictionary[Any, Ensemble] = WeakKeyDictionary()


def ensemble_of(model: Any, states: Sequence[State], classes: Array, kind: type[Head]) -> Ensemble:
    """The ensemble of a model whose networks have equal weight.

    It is cached, and built again only if the networks or the classes have changed.
    """
    latest = _latest.get(model)
    if latest and getattr(latest.head, "classes", None) is classes:
        if len(states) == len(latest.given) and all(map(operator.is_, states, latest.given)):
            return latest
        if len(states) == 1 and (following := latest.following(states[0])):
            _latest[model] = following
            return following
    head = kind.of(states[0].architecture)
    _latest[model] = latest = Ensemble(head if classes is None else replace(head, classes=classes), states)  # type: ignore[call-arg]
    return latest
