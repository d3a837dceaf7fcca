"""What the GPU's engines share: the feed, and work that the device does while the host goes on."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable

import cupy

from gpunn.engines.base import Engine
from gpunn.engines.cuda.feed import DeviceFeed, StreamedFeed
from gpunn.engines.ops import Epoch, Task
from gpunn.layers.architecture import Array


class GpuEngine(Engine):
    def __init__(self, task: Task) -> None:
        self.feed = StreamedFeed(task) if task.window_bytes else DeviceFeed(task)
        self._host_work: list[Callable[[], object]] = []

    def start_epoch(self, epoch: Epoch) -> None:
        self.feed.start_epoch(epoch)

    def meanwhile(self, plan_next: Callable[[], Epoch | None]) -> None:
        self._host_work.append(plan_next)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def totals(self) -> Array:
        while self._host_work:
            self._host_work.pop()()
        return self._read_totals()

    @abstractmethod
    def _read_totals(self) -> Array: ...

    def close(self) -> None:
        self.feed.close()
