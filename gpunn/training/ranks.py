"""Several processes that train one model, each on its own rows. With no communicator there is one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from gpunn.engines.device import Device
from gpunn.layers.architecture import Array


class Ranks:
    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "allgather"):
            raise ValueError(f"comm={comm!r} is not a communicator. Pass mpi4py's, such as MPI.COMM_WORLD.")
        self._comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._failure_is_shared = False
        self._nccl: Any = None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. All talk between hosts is this one call, so a failure can answer any of it."""
        if self.size == 1:
            return [value]
        answers = self._comm.allgather((None, value))
        for rank, (failure, _) in enumerate(answers):
            if failure:
                self._failure_is_shared = True
                bad_input, text = failure
                raise (ValueError if bad_input else RuntimeError)(f"Rank {rank} failed: {text}")
        return [value for _, value in answers]

    def sum(self, value: Any) -> Any:
        first, *others = self.gather(value)
        return sum(others, first)

    def check_same(self, what: str, value: Any) -> None:
        first, *others = self.gather(value)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"{what} must be the same on every rank: rank 0 has {first}, rank {rank} has {other}."
                )

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception on one rank is raised on all, rather than leaving the others waiting."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._failure_is_shared:
                self._comm.allgather(
                    ((isinstance(error, ValueError), f"{type(error).__name__}: {error}"), None)
                )
            raise
        self.gather(None)

    def local_rank(self) -> int:
        """The rank among those on this machine, which picks the GPU."""
        if self.size == 1:
            return 0
        from mpi4py import MPI

        machines = self.gather(MPI.Get_processor_name())
        return machines[: self.rank].count(machines[self.rank])

    def all_reduce(self, device: Device) -> Callable[[Array], None] | None:
        """The step's op that sums a buffer over the ranks in place."""
        if self.size == 1:
            return None
        self.check_same("The kind of device", device.kind)
        if device.kind == "cpu":
            from mpi4py import MPI

            return lambda buffer: self._comm.Allreduce(MPI.IN_PLACE, buffer)
        from cupy.cuda import nccl

        if not nccl.available:
            raise RuntimeError("Several GPUs need NCCL: pip install nvidia-nccl-cu13, or nvidia-nccl-cu12.")

        def on_gpus(buffer: Array) -> None:
            kind = nccl.NCCL_FLOAT64 if buffer.itemsize == 8 else nccl.NCCL_FLOAT32
            address, stream = buffer.data.ptr, device.xp.cuda.get_current_stream()
            self._nccl.allReduce(address, address, buffer.size, kind, nccl.NCCL_SUM, stream.ptr)

        if self._nccl is None:
            identifier = self.gather(None if self.rank else nccl.get_unique_id())[0]
            self._nccl = nccl.NcclCommunicator(self.size, identifier, self.rank)
            on_gpus(device.xp.zeros(1))  # NCCL connects at its first call, which a capture must not be
        return on_gpus


ALONE = Ranks()
