"""What the training loop asks of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

from gpunn.engines.task import Epoch, Task
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


def training_flops(parameters: float, rows: int) -> int:
    """About the arithmetic of one model's step: three products a layer, and the update."""
    return int(parameters * (6 * rows + 100))


def step_flops(task: Task) -> int:
    network = task.stack.architecture
    return training_flops(network.weights_a_row, task.batch * network.passes(task.stack.gradient_weight))


class Runner(Protocol):
    """A recorded step bound to buffers on a device. `Device.ops` gives one, for passes outside training."""

    stack: Stack
    batch: int
    program: Any
    flat_gradient: Array  # (M, P)

    def bind(self, step: Any) -> None:
        """Record a function of program/steps.py in this device's style, and allocate its buffers."""

    def array(self, value: Any) -> Array:
        """A value of the program as a view (M, units, batch or more), to be read or written."""

    def replay(self, first_op: int = 0) -> None: ...

    def count_first(self, rows: int) -> None:
        """Without a gather: give the batch's first rows a weight of 1, and the others none."""

    def take_totals(self) -> Array:
        """The sums since the last call, (M, `Total`), on the host."""


class Engine(ABC):
    steps_per_call: int  # a fraction of a second of work
    skips_stopped = False  # a model with no rows this epoch costs nothing

    @abstractmethod
    def start_epoch(self, epoch: Epoch) -> None: ...

    @abstractmethod
    def run(self, first_step: int, n_steps: int) -> None:
        """Calls follow each other in the epoch's order. A device may still be at work on return."""

    @abstractmethod
    def totals(self) -> Array:
        """The sums since the epoch began, (M, `Total`), on the host."""

    def meanwhile(self, plan_next: Callable[[], Epoch | None]) -> None:  # noqa: B027
        """Plan the next epoch before `totals` returns, but only if that does not slow this one."""

    def do_host_work(self) -> None:  # noqa: B027
        """The device has enough queued, so now is the time for what `meanwhile` was given."""

    def wait(self) -> None:  # noqa: B027
        """Until the device has done what it was given."""

    def close(self) -> None:  # noqa: B027
        """Give back what outlives the arrays, such as threads."""
