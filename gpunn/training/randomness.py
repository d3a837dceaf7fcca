"""What the host's generator decides: initial weights and row order, drawn as scikit-learn draws them."""

from __future__ import annotations

import zlib
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data.heads import Head
from gpunn.program.architecture import Architecture
from gpunn.program.monotonic import projected
from gpunn.program.parameters import Array, Start
from gpunn.program.state import TrainingRun

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")

Draw = tuple[Array, dict[str, Any]]  # an epoch's order, and the generator's state after it


def generator_for(random_state: Any) -> np.random.RandomState:
    if isinstance(random_state, np.random.RandomState):
        return random_state
    if isinstance(random_state, np.random.Generator):
        return np.random.RandomState(random_state.bit_generator)
    if random_state is None:
        return np.random.RandomState(np.random.randint(2**32, size=4, dtype=np.uint32))
    checks.number("random_state", checks.whole_number("random_state", random_state, 0), 0, 2**32)
    return np.random.RandomState(random_state)


def state_of(generator: np.random.RandomState) -> dict[str, Any]:
    return dict(generator.get_state(legacy=False))


def restored(state: Any) -> np.random.RandomState:
    kind = checks.one_of("bit_generator", state["bit_generator"], _BIT_GENERATORS)
    # NumPy takes these places in its buffers on trust.
    checks.number("the generator's position", state["state"].get("pos", 0), 0, 624, closed="both")
    checks.number("the generator's position", state.get("buffer_pos", 0), 0, 4, closed="both")
    generator = np.random.RandomState(getattr(np.random, kind)(0))
    generator.set_state(state)
    return generator


def _identity(value: Any) -> Hashable:
    if isinstance(value, dict):
        return tuple(_identity(value[key]) for key in sorted(value))
    return value.tobytes() if isinstance(value, np.ndarray) else value


def move_on(shared: np.random.RandomState, copied: dict[str, Any], reached: dict[str, Any]) -> None:
    """Put a generator where the fit's copy of it ended, unless someone has drawn from it meanwhile."""
    if _identity(state_of(shared)) == _identity(copied):
        shared.set_state(reached)


def dropout_seed(generator_state: dict[str, Any], rows_seen: int) -> int:
    """Read off the generator without drawing from it, so that dropout leaves the row order as it was.

    A warm start begins from the same generator each time, and must not repeat its masks.
    """
    parts: list[Any] = [*(value for _, value in sorted(generator_state["state"].items())), rows_seen]
    return zlib.crc32(b"".join(x.astype("<u8").tobytes() if np.ndim(x) else b"%d" % x for x in parts))


def initial_parameters(
    architecture: Architecture,
    activation: object,
    generator: np.random.RandomState,
    dtype: Any,
    embedding_scale: float = 0.3,
) -> Array:
    parameters = architecture.layout.initial(Start(generator, activation, embedding_scale), dtype)
    if (head := Head.of(architecture)).has_spread:  # a σ that is too small by chance gives a huge gradient
        architecture.layout.theta(parameters)[-1][head.targets :] = 0
    if (signs := architecture.signs) is None:
        return parameters
    return projected(np.where(signs, signs * np.abs(parameters), parameters), signs)


class Shuffler:
    """Each epoch's order is a shuffle of the last one's. Models that would draw the same ones share it."""

    def __init__(self, run: TrainingRun, count: int, shuffles: bool) -> None:
        # In NumPy's own index type, which it shuffles in two thirds of the time.
        self.order = np.arange(count, dtype=np.intp) if run.shuffle is None else run.shuffle
        self._state: dict[str, Any] | None = run.generator
        self._generator = restored(run.generator) if shuffles else None

    @staticmethod
    def key(run: TrainingRun, count: int, shuffles: bool) -> Hashable:
        return count, shuffles, _identity(run.generator), _identity(run.shuffle)

    def advance(self) -> Array:
        """The next epoch's order, as a new array."""
        if self._generator:
            self.order, self._state = self._generator.permutation(self.order), None
        return self.order

    def latest(self) -> Draw:
        """Only on demand: reading a generator's state takes as long as shuffling thousands of rows."""
        if (state := self._state) is None:
            assert self._generator
            state = self._state = state_of(self._generator)
        return self.order, state
