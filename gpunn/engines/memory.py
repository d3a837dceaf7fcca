"""How much of the host's memory this process may use."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

_UNKNOWN = 8 << 30


def _group_limits(root: Path) -> Iterator[int]:
    """The limits on this process's Linux control group, and on each group above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, name = line.split(":", 2)
        if not controllers:  # version 2
            mount, file = "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file = "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        group = PurePosixPath(name.lstrip("/"))
        for folder in (group, *group.parents):  # a container sees its own group as the top one
            with contextlib.suppress(OSError, ValueError):  # absent, or "max"
                yield int((root / mount / folder / file).read_text())


@cache
def host_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's, or less where a container or a job scheduler sets a limit."""
    if sys.platform == "win32":
        return _UNKNOWN
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *_group_limits(root)])
