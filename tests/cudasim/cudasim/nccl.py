"""A libnccl for processes on one machine, each with its own simulated device. They meet in a folder."""

from __future__ import annotations

import atexit
import ctypes
import os
import pickle
import shutil
import tempfile
import time
from ctypes import c_int, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import device
from .library import Library

TYPES = dict(enumerate(["i1", "u1", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]))
REDUCTIONS = dict(enumerate([np.sum, np.prod, np.max, np.min, np.mean]))
PATIENCE_S = 120
IN_C = """
typedef struct { char text[128]; } Id;
int nccl_join(void *, int, void *, int);
int ncclCommInitRankConfig(void *out, int size, Id id, int rank, void *config) {
    return nccl_join(out, size, &id, rank);
}
const char *ncclGetErrorString(int s) { return s ? "see the line that cudasim printed" : "success"; }
"""

library = Library("nccl", invalid=4, unsupported=5, extra_source=IN_C)
routine = library.routine


@dataclass
class Communicator:
    folder: Path
    size: int
    rank: int
    calls: int = 0

    def exchange(self, what: tuple, payload: bytes) -> list[bytes]:
        """Every rank's payload for this call, in rank order."""
        self.calls += 1
        paths = [self.folder / f"{self.calls}-{rank}" for rank in range(self.size)]
        draft = self.folder / f"draft-{self.rank}"
        draft.write_bytes(pickle.dumps((what, payload)))
        draft.replace(paths[self.rank])
        deadline = time.monotonic() + PATIENCE_S
        while not all(path.exists() for path in paths):
            if time.monotonic() > deadline:
                raise device.Fault(f"another rank never made the matching NCCL call {what}: this would hang")
            time.sleep(0.0005)
        whats, payloads = zip(*(pickle.loads(path.read_bytes()) for path in paths))
        if set(whats) != {what}:
            raise device.Fault(f"the ranks made different NCCL calls: {whats}")
        (self.folder / f"{self.calls - 1}-{self.rank}").unlink(missing_ok=True)
        return list(payloads)


_communicators: dict[int, Communicator] = {}


def _remove_later(folder: str) -> None:
    time.sleep(0.5)  # the other ranks may still be reading the last call
    shutil.rmtree(folder, ignore_errors=True)


@routine("p", "ncclGetUniqueId")
def unique_id(out):
    folder = tempfile.mkdtemp(prefix="nccl")
    atexit.register(_remove_later, folder)
    ctypes.memmove(out, os.fsencode(folder).ljust(128, b"\0"), 128)


@routine("pipi", "nccl_join")
def join(out, size, identifier, rank):
    communicator = Communicator(Path(os.fsdecode(ctypes.string_at(identifier))), size, rank)
    communicator.exchange(("join", size), b"")
    if size > 1 and os.environ.get("CUDASIM_SHARED_DEVICE"):
        raise device.Fault("Duplicate GPU detected: NCCL refuses two ranks on one device")
    _communicators[handle := next(device.handles)] = communicator
    c_void_p.from_address(out).value = handle


def _collective(handle, stream, what, source, target, count, type_, combine) -> None:
    if type_ not in TYPES:
        raise NotImplementedError(f"NCCL data type {type_}")
    size = count * np.dtype(TYPES[type_]).itemsize

    def run():
        used = device.checked(source, size, False, "NCCL's input") if source else []
        parts = _communicators[handle].exchange(
            (*what, count, type_), ctypes.string_at(source, size) if source else b""
        )
        result = combine([np.frombuffer(part, TYPES[type_]) for part in parts]).astype(TYPES[type_]).tobytes()
        used += device.checked(target, len(result), True, "NCCL's output")
        ctypes.memmove(target, result, len(result))
        device.counters.update(collectives=1, collective_bytes=size)
        return used

    device.counters["launches"] += 1
    device.submit(device.streams[stream or 0], device.Work(what[0], run, (source or 0, target)))


@routine("ppziipp", "ncclAllReduce")
def all_reduce(source, target, count, type_, op, handle, stream):
    _collective(
        handle,
        stream,
        ("ncclAllReduce", op),
        source,
        target,
        count,
        type_,
        lambda parts: REDUCTIONS[op](parts, axis=0),
    )


@routine("ppziipp", "ncclBroadcast")
def broadcast(source, target, count, type_, root, handle, stream):
    source = source if _communicators[handle].rank == root else None
    _collective(
        handle, stream, ("ncclBroadcast", root), source, target, count, type_, lambda parts: parts[root]
    )


@routine("ppzipp", "ncclAllGather")
def all_gather(source, target, count, type_, handle, stream):
    _collective(handle, stream, ("ncclAllGather",), source, target, count, type_, np.concatenate)


routine("pziipp", "ncclBcast")(lambda buffer, *rest: broadcast(buffer, buffer, *rest))
routine("p", "ncclGetVersion")(lambda out: setattr(c_int.from_address(out), "value", 22800))
routine("pp", "ncclCommCount")(
    lambda h, out: setattr(c_int.from_address(out), "value", _communicators[h].size)
)
routine("pp", "ncclCommUserRank")(
    lambda h, out: setattr(c_int.from_address(out), "value", _communicators[h].rank)
)
for name in ("ncclCommCuDevice", "ncclCommGetAsyncError"):
    routine("pp", name)(lambda handle, out: setattr(c_int.from_address(out), "value", 0))
for name in ("ncclCommDestroy", "ncclCommAbort"):
    routine("p", name)(lambda handle: _communicators.pop(handle))
