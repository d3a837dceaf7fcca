"""Stand-ins for `cupy_backends.cuda.api.runtime`: each public name replaces the one there."""

from __future__ import annotations

import atexit
import ctypes
import mmap
import os
import sys
import threading
import time
import zlib
from dataclasses import dataclass, field

from cupy_backends.cuda.api import runtime as _real

from . import device as _device
from .native import engine as _engine

_ARCH = int(os.environ.get("CUDASIM_ARCH", 90))
_COUNT = int(os.environ.get("CUDASIM_DEVICES", 1))
_SHARED_OPT_IN = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}[_ARCH] * 1024
_THREADS, _BLOCKS = {75: (1024, 16), 86: (1536, 16), 89: (1536, 24), 120: (1536, 24)}.get(_ARCH, (2048, 32))
_LIMITS = {
    "MultiProcessorCount": int(os.environ.get("CUDASIM_SMS", 132)),
    "WarpSize": 32,
    "MaxThreadsPerBlock": 1024,
    "MaxThreadsPerMultiProcessor": _THREADS,
    "MaxBlocksPerMultiprocessor": _BLOCKS,
    "MaxBlockDimX": 1024,
    "MaxBlockDimY": 1024,
    "MaxBlockDimZ": 64,
    "MaxGridDimX": 2**31 - 1,
    "MaxGridDimY": 65535,
    "MaxGridDimZ": 65535,
    "MaxSharedMemoryPerBlock": 48 * 1024,
    "MaxSharedMemoryPerBlockOptin": _SHARED_OPT_IN,
    "MaxSharedMemoryPerMultiprocessor": _SHARED_OPT_IN + 1024,
    "TotalConstantMemory": 65536,
    "MaxRegistersPerBlock": 65536,
    "MaxRegistersPerMultiprocessor": 65536,
    "L2CacheSize": 50 * 2**20,
    "CooperativeLaunch": 1,
    "UnifiedAddressing": 1,
    "CanMapHostMemory": 1,
    "ConcurrentKernels": 1,
}
_ATTRIBUTES = {getattr(_real, f"cudaDevAttr{name}"): value for name, value in _LIMITS.items()}
_ATTRIBUTES.update(
    {75: _ARCH // 10, 76: _ARCH % 10}
)  # the compute capability; CuPy exports no names for these
_PROCESS = []
_thread = threading.local()
_pinned: dict[int, mmap.mmap] = {}
_graphs: dict[int, _device.Capture] = {}


@dataclass
class _Event:
    clock: _device.Clock = field(default_factory=dict)
    capture: _device.Capture | None = None
    time: float = 0.0


_events: dict[int, _Event] = {}


def _watch_pool() -> None:
    """Follow CuPy's pool on this thread, so that bounds are each array's and not the pool block's."""
    hooks = sys.modules.get("cupy.cuda.memory_hook")
    if hasattr(_thread, "hook") or not hasattr(hooks, "MemoryHook"):
        return

    class Hook(hooks.MemoryHook):
        name = "cudasim"

        def alloc_postprocess(self, mem_ptr, **_):
            _device.release(mem_ptr)

        def malloc_postprocess(self, size, mem_ptr, **_):
            if mem_ptr:
                _device.counters["arrays"] += 1
                _device.claim(mem_ptr, size)
                for watcher in _device.watchers:
                    watcher["peak_bytes"] = max(watcher["peak_bytes"], _device.live_bytes)

        def free_preprocess(self, mem_ptr, **_):
            _device.release(mem_ptr)

    _thread.hook = Hook().__enter__()
    if threading.current_thread() is threading.main_thread():
        atexit.register(_thread.hook.__exit__)  # arrays can outlive this module


def _initialise():
    if not _PROCESS:
        _PROCESS.append(os.getpid())
    if _PROCESS[0] != os.getpid():  # CUDA does not survive a fork
        raise _real.CUDARuntimeError(3)
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        raise _real.CUDARuntimeError(100)


def driverGetVersion():
    if not _PROCESS:  # the runtime's version of this call runs cuInit; the driver's own does not
        _PROCESS.append(os.getpid())
    return int(os.environ.get("CUDASIM_DRIVER", 13000))


def getDeviceCount():
    _initialise()
    return _COUNT


def getDevice():
    _initialise()
    _watch_pool()
    return getattr(_thread, "device", 0)


def _check_number(number):
    getDevice()
    if not 0 <= number < _COUNT:
        raise _real.CUDARuntimeError(101)


def setDevice(number):
    """As since CUDA 12, this opens a context."""
    _check_number(number)
    if number not in _device.contexts and str(number) in os.environ.get("CUDASIM_FULL", "").split(","):
        raise _real.CUDARuntimeError(2)
    _device.contexts.add(number)
    _thread.device = number


def _ensure_context():
    _initialise()
    if not hasattr(_thread, "device"):
        setDevice(0)


def deviceGetAttribute(attribute, number):
    _check_number(number)
    return _ATTRIBUTES.get(attribute, 0)


def getDeviceProperties(number):
    _check_number(number)
    return {
        "name": f"cudasim (simulated sm_{_ARCH})".encode(),
        "totalGlobalMem": _device.MEMORY,
        "major": _ARCH // 10,
        "minor": _ARCH % 10,
        "multiProcessorCount": _LIMITS["MultiProcessorCount"],
        "warpSize": 32,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerMultiProcessor": _THREADS,
        "regsPerBlock": 65536,
        "sharedMemPerBlock": 48 * 1024,
        "sharedMemPerBlockOptin": _SHARED_OPT_IN,
        "cooperativeLaunch": 1,
        "sharedMemPerMultiprocessor": _SHARED_OPT_IN + 1024,
        "l2CacheSize": _LIMITS["L2CacheSize"],
        "integrated": 0,
    }


def deviceGetPCIBusId(number):
    own = 0 if os.environ.get("CUDASIM_SHARED_DEVICE") else os.getpid()
    return f"{own >> 8:04x}:{own & 255:02x}:{number:02x}.0"


def deviceSynchronize():
    _ensure_context()
    _device.synchronize(list(_device.streams.values()))


def memGetInfo():
    _ensure_context()
    return _device.MEMORY - sum(_device.blocks.values()), _device.MEMORY


def _strict_captures():
    return [s for s in _device.streams.values() if s.capture and s.capture.strict]


def malloc(size):
    _ensure_context()
    _device.forbid_in_capture("cudaMalloc", _strict_captures())
    if (pointer := _device.malloc(size)) is None:
        raise _real.CUDARuntimeError(2)
    return pointer


def free(pointer):
    if pointer:
        _device.free(pointer)


def hostAlloc(size, flags):
    _ensure_context()
    _device.forbid_in_capture("cudaHostAlloc", _strict_captures())
    buffer = mmap.mmap(-1, max(size, 1))
    pointer = ctypes.addressof(ctypes.c_char.from_buffer(buffer))
    _pinned[pointer] = buffer
    _engine().sim_allow(pointer, size)
    return pointer


def freeHost(pointer):
    _land_overlapping(pointer, len(_pinned[pointer]))
    _engine().sim_allow(pointer, 0)
    del _pinned[pointer]


def _is_pinned(pointer):
    return any(0 <= pointer - start < len(buffer) for start, buffer in list(_pinned.items()))


def pointerGetMemoryType(pointer):
    return 2 if _device.is_device(pointer) else int(_is_pinned(pointer))


def pointerGetAttributes(pointer):
    kind = pointerGetMemoryType(pointer)
    return _real.PointerAttributes(
        getDevice() if kind else -2, pointer if kind else 0, 0 if kind == 2 else pointer, kind
    )


def _land_overlapping(pointer, size):
    _device.land(lambda copy, *_: copy.start < pointer + size and pointer < copy.end)


def _keep_in_flight(pointer, size, write, stream):
    """Until the host waits for a copy, a pinned target reads as NaN and a pinned source must not change."""
    buffer = (ctypes.c_char * size).from_address(pointer)
    before = buffer.raw if write else zlib.crc32(buffer)
    if write:
        ctypes.memset(pointer, 0xFF, size)

    def end():
        if write:
            buffer.raw = before
        elif zlib.crc32(buffer) != before:
            raise _device.Fault(
                "a pinned buffer was rewritten before the host had waited for its copy to the device"
            )

    _device.in_flight.append(
        (_device.Access(pointer, pointer + size, write), stream.handle, stream.clock[stream.handle], end)
    )


def memcpy2DAsync(to, to_pitch, source, source_pitch, width, height, kind, stream):
    _ensure_context()
    sides = [(to, to_pitch, True), (source, source_pitch, False)]
    on_device = [side for side in sides if _device.is_device(side[0])]
    direction = "d2d" if len(on_device) == 2 else "h2d" if _device.is_device(to) else "d2h"

    def run():
        used = [
            a
            for p, pitch, write in on_device
            for a in _device.checked(p, pitch * (height - 1) + width, write, "memcpy")
        ]
        for row in range(height):
            ctypes.memmove(to + row * to_pitch, source + row * source_pitch, width)
        _device.counters.update({f"{direction}_copies": 1, f"{direction}_bytes": width * height})
        return used

    host, queue = source if direction == "h2d" else to, _device.streams[stream]
    pageable = direction != "d2d" and not _is_pinned(host)
    watched = direction != "d2d" and not pageable and height == 1 and not queue.capture
    if watched:
        _land_overlapping(host, width)
    if pageable:
        _device.forbid_in_capture("a copy to or from pageable host memory", [queue])
    _device.submit(queue, _device.Work("memcpy", run, (to, source)))
    if watched:
        _keep_in_flight(host, width, direction == "d2h", queue)
    if pageable and direction == "d2h":
        streamSynchronize(stream)


def memcpyAsync(to, source, size, kind, stream):
    memcpy2DAsync(to, 0, source, 0, size, 1, kind, stream)


def memcpy(to, source, size, kind):
    memcpyAsync(to, source, size, kind, 0)
    if _is_pinned(to) or _is_pinned(source):
        streamSynchronize(0)


def memsetAsync(pointer, value, size, stream):
    def run():
        used = _device.checked(pointer, size, True, "memset")
        ctypes.memset(pointer, value, size)
        return used

    _device.submit(_device.streams[stream], _device.Work("memset", run, (pointer,)))


def memset(pointer, value, size):
    memsetAsync(pointer, value, size, 0)


def streamCreateWithFlags(flags):
    _ensure_context()
    stream = _device.Stream(blocking=not flags & 1)
    _device.streams[stream.handle] = stream
    return stream.handle


def streamCreate():
    return streamCreateWithFlags(0)


def streamCreateWithPriority(flags, priority):
    _device.streams[handle := streamCreateWithFlags(flags)].priority = priority
    return handle


def streamGetFlags(stream):
    return int(not _device.streams[stream].blocking)


def streamGetPriority(stream):
    return _device.streams[stream].priority


def streamDestroy(stream):
    # What it had queued still precedes later work on the default stream and device-wide waits.
    gone = _device.streams.pop(stream)
    heir = _device.streams.setdefault(-1 - gone.blocking, _device.Stream(gone.blocking))
    _device.join(heir.clock, gone.clock)


def streamSynchronize(stream):
    _ensure_context()
    _device.synchronize([_device.streams[stream]])


def streamQuery(stream):
    streamSynchronize(stream)
    return 0


def streamBeginCapture(stream, mode=2):
    target = _device.streams[stream]
    if target is _device.default or target.capture:
        raise _real.CUDARuntimeError(900)
    target.capture, target.capture_clock = _device.Capture(target, strict=mode != 2), {}


def streamIsCapturing(stream):
    target = _device.streams[stream]
    if target is _device.default and any(s.capture and s.blocking for s in _device.streams.values()):
        raise _real.CUDARuntimeError(906)
    if target.capture and target.capture.broken:
        raise RuntimeError("the stream was capturing, but an error has invalidated the capture sequence")
    return target.capture is not None


def streamEndCapture(stream):
    target = _device.streams[stream]
    capture = target.capture
    if capture is None or capture.origin is not target:
        raise _real.CUDARuntimeError(401 if capture is None else 903)
    for member in _device.streams.values():
        if member.capture is capture:
            member.capture = None
    if capture.broken:
        raise _real.CUDARuntimeError(901)
    if any(target.capture_clock.get(branch, 0) < clock[branch] for _, branch, clock in capture.nodes):
        raise _real.CUDARuntimeError(904)
    _device.counters["captures"] += 1
    _graphs[handle := next(_device.handles)] = capture
    return handle


def graphInstantiate(graph):
    _graphs[handle := next(_device.handles)] = _graphs[graph]
    return handle


def graphLaunch(graph, stream):
    _ensure_context()
    _device.counters["graph_launches"] += 1
    _device.replay(_graphs[graph], _device.streams[stream])


def graphUpload(graph, stream):
    pass


def graphDestroy(graph):
    del _graphs[graph]


graphExecDestroy = graphDestroy


def eventCreateWithFlags(flags):
    _events[handle := next(_device.handles)] = _Event()
    return handle


def eventCreate():
    return eventCreateWithFlags(0)


def eventDestroy(event):
    del _events[event]


def eventRecord(event, stream):
    target = _device.streams[stream]
    if not target.capture:
        _device.order(target)
    _events[event] = _Event(
        dict(target.capture_clock if target.capture else target.clock), target.capture, time.perf_counter()
    )


def streamWaitEvent(stream, event, flags=0):
    target, mark = _device.streams[stream], _events[event]
    if mark.capture and mark.capture.origin.capture is mark.capture:
        if not target.capture:
            target.capture, target.capture_clock = mark.capture, {}
        _device.join(target.capture_clock, mark.clock)
    elif mark.capture or (target.capture and mark.time):
        raise _real.CUDARuntimeError(907 if mark.capture else 905)
    else:
        _device.join(target.clock, mark.clock)


def eventQuery(event):
    """Always done. That orders later work only if the program asked: CuPy polls for its own buffers too."""
    mark = _events[event]
    if mark.capture:
        raise _real.CUDARuntimeError(907)
    _device.land(lambda copy, handle, when: not copy.write and mark.clock.get(handle, 0) >= when)
    caller = sys._getframe(1).f_back
    if caller and {"done", "eventQuery"} & set(caller.f_code.co_names):
        _device.wait_for(mark.clock)
    return 0


def eventSynchronize(event):
    eventQuery(event)
    _device.counters["syncs"] += 1
    _device.wait_for(_events[event].clock)


def eventElapsedTime(start, end):
    return (_events[end].time - _events[start].time) * 1000
