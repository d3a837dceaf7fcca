"""The simulated device: its memory, its streams and graphs, and the rules that order them.

Work runs at once, in the order submitted. Vector clocks then say whether CUDA would have
promised that order; where it would not, and the work shares memory, that is a fault.
"""

from __future__ import annotations

import ctypes
import itertools
import mmap
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .native import engine

PAGE = 512
ARENA = 1 << 37  # keep in step with engine.c
MEMORY = int(float(os.environ.get("CUDASIM_MEMORY_MB", 8192)) * 2**20)
MARKED = 16 << 20  # a longer access is taken to use every byte from its start to its end

Clock = dict[int, int]

contexts: set[int] = set()  # the devices on which this process has opened one
counters: Counter[str] = Counter()
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock._at_fork_reinit)
handles = itertools.count(0x1000, 16)
_libc = ctypes.CDLL(None)


class Fault(RuntimeError):
    """Something that fails, or is left to chance, on a real device."""


class Access(NamedTuple):
    """`marks` has a bit for each byte used, from the multiple of 8 below `start`; empty means all."""

    start: int
    end: int
    write: bool
    marks: bytes = b""


@dataclass
class Allocation:
    size: int
    uses: dict[tuple[int, Access], tuple[int, str]] = field(default_factory=dict)


@dataclass
class Work:
    """`run` does the work and returns the memory that it used; `pointers` are its arguments."""

    name: str
    run: Callable[[], Iterable[Access]]
    pointers: Iterable[int] = ()


@dataclass
class Capture:
    origin: Stream
    strict: bool
    nodes: list[tuple[Work, int, Clock]] = field(default_factory=list)
    holds: dict[int, Allocation] = field(default_factory=dict)
    broken: bool = False


@dataclass(eq=False)
class Stream:
    blocking: bool
    handle: int = field(default_factory=lambda: next(handles))
    priority: int = 0
    clock: Clock = field(default_factory=dict)
    capture: Capture | None = None
    capture_clock: Clock = field(default_factory=dict)


def join(clock: Clock, other: Clock) -> None:
    for stream, tick in other.items():
        clock[stream] = max(clock.get(stream, 0), tick)


# ---- memory ----

blocks: dict[int, int] = {}
allocations: dict[int, Allocation] = {}
variables: dict[int, int] = {}  # module variables that the host has asked for
watchers: list[Counter[str]] = []
live_bytes = 0
_next_free = PAGE


def malloc(size: int) -> int | None:
    global _next_free
    rounded = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE + mmap.PAGESIZE
    start = -(-_next_free // mmap.PAGESIZE) * mmap.PAGESIZE
    if sum(blocks.values()) + size > MEMORY or start + rounded > ARENA:
        return None
    _next_free = start + rounded
    pointer = ctypes.c_uint64.in_dll(engine(), "sim_arena").value + start
    blocks[pointer] = size
    counters["mallocs"] += 1
    claim(pointer, size)
    return pointer


def free(pointer: int) -> None:
    size = blocks.pop(pointer)
    release(pointer)
    _libc.madvise(ctypes.c_void_p(pointer), ctypes.c_size_t(size), mmap.MADV_DONTNEED)


def claim(pointer: int, size: int) -> None:
    """Make exactly these bytes usable, filled with NaN so that reading them unwritten shows."""
    global live_bytes
    release(pointer)
    live_bytes += size
    allocations[pointer] = Allocation(size)
    engine().sim_set_valid(pointer, size, 1)
    ctypes.memset(pointer, 0xFF, size)


def release(pointer: int) -> None:
    global live_bytes
    if allocation := allocations.pop(pointer, None):
        live_bytes -= allocation.size
        engine().sim_set_valid(pointer, allocation.size, 0)


def _in_variable(pointer: int, size: int) -> bool:
    return any(start <= pointer <= start + length - size for start, length in variables.items())


def is_device(pointer: int) -> bool:
    return 0 <= pointer - ctypes.c_uint64.in_dll(engine(), "sim_arena").value < ARENA or _in_variable(
        pointer, 1
    )


def marked(start: int, end: int, write: bool) -> Access:
    """The bytes that the last kernel used between `start` and `end`."""
    arena, marks = (ctypes.c_uint64.in_dll(engine(), name).value for name in ("sim_arena", "sim_marks"))
    first, count = marks + (start - arena + write * ARENA) // 8, (end + 7) // 8 - start // 8
    return Access(start, end, write, ctypes.string_at(first, count) if end - start <= MARKED else b"")


def checked(pointer: int, size: int, write: bool, what: str) -> list[Access]:
    if not size or _in_variable(pointer, size):
        return []
    if not engine().sim_allocation_of(pointer, size):
        raise Fault(f"{what}: {size} bytes at {pointer:#x} are not inside one live device allocation")
    return [Access(pointer, pointer + size, write)]


# ---- streams ----

default = Stream(blocking=True, handle=0)
streams: dict[int, Stream] = {0: default, 1: default, 2: Stream(blocking=True, handle=2)}
host_clock: Clock = {}
in_flight: list[
    tuple[Access, int, int, Callable[[], None]]
] = []  # pinned bytes, stream, tick, what ends the copy


def forbid_in_capture(what: str, affected: Iterable[Stream]) -> None:
    for stream in affected:
        if stream.capture:
            stream.capture.broken = True
            raise Fault(f"{what} is not allowed during stream capture (cudaErrorStreamCaptureUnsupported)")


def order(stream: Stream) -> None:
    """Apply the default stream's implicit ordering."""
    if stream is default:
        blocking = [s for s in streams.values() if s.blocking]
        forbid_in_capture("use of the default stream", blocking)
        for other in blocking:
            join(stream.clock, other.clock)
    elif stream.blocking:
        join(stream.clock, default.clock)


def synchronize(affected: list[Stream]) -> None:
    forbid_in_capture("synchronization", affected)
    counters["syncs"] += 1
    for stream in affected:
        order(stream)
        wait_for(stream.clock)


def wait_for(clock: Clock) -> None:
    """The host has seen this work end, so no stream need remember it."""
    join(host_clock, clock)
    for stream in streams.values():
        stream.clock = {
            s: when for s, when in stream.clock.items() if s == stream.handle or when > host_clock.get(s, 0)
        }
    land(lambda _, handle, when: host_clock.get(handle, 0) >= when)


def land(is_due: Callable[[Access, int, int], bool]) -> None:
    """End the copies to and from pinned memory that are due."""
    due = [copy for copy in in_flight if is_due(*copy[:3])]
    in_flight[:] = [copy for copy in in_flight if not is_due(*copy[:3])]
    for *_, end in due:
        end()


def submit(stream: Stream, work: Work) -> None:
    if capture := stream.capture:
        if capture.broken:
            raise Fault("the capture was invalidated by an earlier error")
        tick(stream.capture_clock, stream.handle)
        capture.nodes.append((work, stream.handle, dict(stream.capture_clock)))
        for pointer in work.pointers:
            if start := engine().sim_allocation_of(pointer, 1):
                capture.holds.setdefault(start, allocations[start])
        return
    order(stream)
    tick(stream.clock, stream.handle)
    _record(work.name, work.run(), stream.handle, stream.clock)


def replay(graph: Capture, stream: Stream) -> None:
    forbid_in_capture("launching a graph", [stream])
    if any(allocations.get(start) is not held for start, held in graph.holds.items()):
        raise Fault("this graph uses an array that was freed after it was captured")
    order(stream)
    tick(stream.clock, stream.handle)
    branches = len({branch for _, branch, _ in graph.nodes}) > 1
    earlier: list[tuple[str, int, int, list[Access]]] = []
    for work, branch, clock in graph.nodes:
        counters["graph_nodes"] += 1
        used = list(work.run())
        for name, other, when, other_used in earlier:
            if clock.get(other, 0) < when and any(_conflict(a, b) for a in used for b in other_used):
                raise Fault(f"{work.name} and {name} share memory on unordered branches of a graph")
        if branches:
            earlier.append((work.name, branch, clock[branch], used))
        _record(work.name, used, stream.handle, stream.clock)


def tick(clock: Clock, handle: int) -> None:
    clock[handle] = clock.get(handle, 0) + 1


def _conflict(a: Access, b: Access) -> bool:
    start, end = max(a.start, b.start), min(a.end, b.end)
    if start >= end or not (a.write or b.write):
        return False
    first, second = (
        int.from_bytes(x.marks, "little") >> start - x.start // 8 * 8 if x.marks else -1 for x in (a, b)
    )
    return first == second == -1 or bool(first & second & (1 << end - start) - 1)


def _record(name: str, used: Iterable[Access], handle: int, clock: Clock) -> None:
    for access in used:
        uses = allocations[engine().sim_allocation_of(access.start, 1)].uses
        for key, (when, other_name) in list(uses.items()):
            other, earlier = key
            if host_clock.get(other, 0) >= when:
                del uses[key]
            elif clock.get(other, 0) < when and _conflict(access, earlier):
                raise Fault(f"{name} and {other_name} share memory on two streams with nothing ordering them")
        if len(uses) > 64:
            del uses[next(iter(uses))]
        uses[handle, access] = clock[handle], name
