"""The user's cache folder. All that it holds can be made again, so a failure to read or write is no error."""

from __future__ import annotations

import contextlib
import os
import uuid
from pathlib import Path

import platformdirs


def folder() -> Path:
    """Where the system keeps caches, such as ~/.cache/gpunn, unless GPUNN_CACHE_DIR names another place."""
    return Path(os.environ.get("GPUNN_CACHE_DIR") or platformdirs.user_cache_dir("gpunn", appauthor=False))


def read(name: str) -> bytes | None:
    """What was written under this relative path, if anything. The caller checks it for damage."""
    try:
        return (folder() / name).read_bytes()
    except (OSError, RuntimeError):  # the latter where the user has no home
        return None


def write(name: str, content: bytes) -> bool:
    """Whether it could be stored. Other processes see the whole file or none of it."""
    try:
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds code that we run
        path = folder() / name
        path.parent.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return False
    draft = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return False
    return True
