"""What the training loop asks of an engine."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from gpunn.engines.ops import Epoch, Task
from gpunn.layers.architecture import Array


def step_flops(task: Task) -> int:
    """About the arithmetic of one model's step: three products a layer, and the update."""
    return task.stack.architecture.n_parameters * (6 * task.batch + 100)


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

    def wait(self) -> None:  # noqa: B027
        """Until the device has done what it was given."""

    def close(self) -> None:  # noqa: B027
        """Give back what outlives the arrays, such as threads."""
