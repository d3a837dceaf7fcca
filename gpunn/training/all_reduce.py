"""The step's op that sums a buffer over the processes in place: through MPI on CPUs, and NCCL on GPUs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from gpunn.data.summary import Summary
from gpunn.engines.device import Device, Gpu
from gpunn.program.parameters import Array
from gpunn.training.ranks import Ranks


def machine() -> str:
    from mpi4py import MPI

    return MPI.Get_processor_name()


def all_reduce(ranks: Ranks, device: Device) -> Callable[[Array], None]:
    from mpi4py import MPI

    ranks.sum(Summary(0, {"The kind of device": device.kind}))
    if isinstance(device, Gpu):
        return partial(_sum_on_gpus, _nccl_communicator(ranks, device))
    return lambda buffer: ranks.comm.Allreduce(MPI.IN_PLACE, buffer)


def _sum_on_gpus(communicator: Any, buffer: Array) -> None:
    from cupy.cuda import get_current_stream, nccl

    kind, address = nccl.NCCL_FLOAT64 if buffer.itemsize == 8 else nccl.NCCL_FLOAT32, buffer.data.ptr
    communicator.allReduce(address, address, buffer.size, kind, nccl.NCCL_SUM, get_current_stream().ptr)


@cache
def _nccl_key() -> int:
    """NCCL takes seconds to connect, so its communicator is kept as an attribute of MPI's."""
    from mpi4py import MPI

    return MPI.Comm.Create_keyval()


def _nccl_communicator(ranks: Ranks, device: Gpu) -> Any:
    from cupy.cuda import nccl

    if not nccl.available:
        raise RuntimeError("Several GPUs need NCCL: pip install nvidia-nccl-cu13, or nvidia-nccl-cu12.")
    gpus = ranks.gather((machine(), device.xp.cuda.Device(device.index).pci_bus_id))
    _check_one_each(gpus)
    kept_for, communicator = ranks.comm.Get_attr(_nccl_key()) or (None, None)
    if not all(ranks.gather(kept_for == gpus)):
        identifier = ranks.gather(None if ranks.rank else nccl.get_unique_id())[0]
        communicator = nccl.NcclCommunicator(ranks.size, identifier, ranks.rank)
        _sum_on_gpus(
            communicator, device.xp.zeros(1)
        )  # it connects at its first call, which a capture cannot be
        ranks.comm.Set_attr(_nccl_key(), (gpus, communicator))
    return communicator


def _check_one_each(gpus: list[tuple[str, str]]) -> None:
    for rank, (host, address) in enumerate(gpus):
        if (first := gpus.index((host, address))) != rank:
            here = [gpu for gpu in gpus if gpu[0] == host]
            raise ValueError(
                f"Ranks {first} and {rank} would share the GPU at {address} on {host}, which NCCL refuses: "
                f"{len(here)} ranks there use {len(set(here))} of its GPUs. Start one process for each GPU, "
                "give each its own with device='cuda:N', or use device='cpu'."
            )


@contextlib.contextmanager
def forgetting_nccl_on_failure(ranks: Ranks) -> Iterator[None]:
    """After a failure the ranks may have made unequal numbers of calls, so the next fit connects anew."""
    try:
        yield
    except BaseException:
        ranks.comm.Set_attr(_nccl_key(), None)
        raise
