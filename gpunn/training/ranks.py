"""Talking to the other processes of a fit. With no communicator there is one process."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any


class Ranks:
    def __init__(self, comm: Any = None) -> None:
        if comm is not None and not hasattr(comm, "allgather"):
            raise ValueError(f"comm={comm!r} is not a communicator. Pass mpi4py's, such as MPI.COMM_WORLD.")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._failure_is_shared = False

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value. All talk between hosts is this one call, so a failure can answer any of it."""
        if self.size == 1:
            return [value]
        answers = self.comm.allgather((None, value))
        for rank, (failure, _) in enumerate(answers):
            if failure:
                self._failure_is_shared = True
                bad_input, text = failure
                raise (ValueError if bad_input else RuntimeError)(f"Rank {rank} failed: {text}")
        return [value for _, value in answers]

    def sum(self, value: Any) -> Any:
        first, *others = self.gather(value)
        return sum(others, first)

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """An exception on one rank is raised on all, rather than leaving the others waiting."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not self._failure_is_shared:
                self.comm.allgather(
                    ((isinstance(error, ValueError), f"{type(error).__name__}: {error}"), None)
                )
            raise
        self.gather(None)


ALONE = Ranks()
