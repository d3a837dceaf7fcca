"""Several stacks on one GPU at once, each on a stream of its own. A small stack leaves most of a GPU idle.

One host thread serves them all, so callbacks and Ctrl-C work as they do with one stack.
"""

from __future__ import annotations

import contextlib
import contextvars
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias

from gpunn.engines.device import Device

MOST_STACKS = 8  # by default, CUDA feeds a GPU through eight queues

Job: TypeAlias = Generator[None, None, None]  # yields whenever it has to wait for the device

# By device. CuPy keeps freed memory for the stream that used it, so new streams would never get it back.
_idle_streams: defaultdict[Device, list[Any]] = defaultdict(list)


def run_side_by_side(device: Device, set_ups: Sequence[Callable[[], object]], jobs: Sequence[Job]) -> None:
    """Run every set-up, which compiles, and then the jobs. Job n uses the stream of set-up n."""
    if len(jobs) == 1:
        set_ups[0]()
        with _ending(jobs, [contextlib.nullcontext()]):
            deque(jobs[0], maxlen=0)
        return
    with _borrowed_streams(device, len(jobs)) as streams:

        def set_up(number: int) -> None:
            with device.active(), streams[number]:
                set_ups[number]()

        with ThreadPoolExecutor(len(jobs), "gpunn") as pool:
            for started in [pool.submit(contextvars.copy_context().run, set_up, n) for n in range(len(jobs))]:
                started.result()
        with _ending(jobs, streams):
            _take_turns(device, jobs, streams)


def _take_turns(device: Device, jobs: Sequence[Job], streams: Sequence[Any]) -> None:
    events = [device.xp.cuda.Event(disable_timing=True) for _ in jobs]
    turns = deque((job, stream, stream.record(event)) for job, stream, event in zip(jobs, streams, events))
    while turns:
        job, stream, waited_for = turns[0]
        turns.rotate(-1)
        if waited_for.done:
            with stream:
                try:
                    next(job)
                except StopIteration:
                    turns.pop()
            stream.record(waited_for)


@contextlib.contextmanager
def _ending(jobs: Sequence[Job], streams: Sequence[Any]) -> Iterator[None]:
    """Ctrl-C reaches one job at most, so pass it on to the others, which then keep what they have learned."""
    try:
        yield
    except KeyboardInterrupt:
        for job, stream in zip(jobs, streams):
            with stream, contextlib.suppress(KeyboardInterrupt):
                job.throw(KeyboardInterrupt())
        raise


@contextlib.contextmanager
def _borrowed_streams(device: Device, count: int) -> Iterator[list[Any]]:
    cuda, idle, streams = device.xp.cuda, _idle_streams[device], []
    uploaded = cuda.get_current_stream().record()
    for _ in range(count):
        try:
            streams.append(idle.pop())
        except IndexError:
            streams.append(cuda.Stream(non_blocking=True))
        streams[-1].wait_event(uploaded)
    try:
        yield streams
    finally:
        for stream in streams:
            stream.synchronize()  # the data that they share is about to be freed
        idle.extend(reversed(streams))
