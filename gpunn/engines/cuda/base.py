"""What the GPU's engines share: the feed, and work that the device does while the host goes on."""

from __future__ import annotations

from collections.abc import Callable

import cupy

from gpunn.engines.base import Engine
from gpunn.engines.cuda.feed import DeviceFeed, StreamedFeed
from gpunn.engines.task import Epoch, Task


class GpuEngine(Engine):
    def __init__(self, task: Task) -> None:
        self.feed = StreamedFeed(task) if task.window_bytes else DeviceFeed(task)
        self._host_work: list[Callable[[], object]] = []

    def start_epoch(self, epoch: Epoch) -> None:
        self.feed.start_epoch(epoch)

    def meanwhile(self, plan_next: Callable[[], Epoch | None]) -> None:
        self._host_work.append(plan_next)

    def do_host_work(self) -> None:
        while self._host_work:
            self._host_work.pop()()

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def close(self) -> None:
        self.feed.close()
