"""The user's cache folder. All that it holds can be made again, so a failure to read or write is no error.

It holds machine code that we run, so we use only files that no other user can change or replace.
"""

from __future__ import annotations

import contextlib
import os
import stat
import sys
import tempfile
from pathlib import Path

import platformdirs

_FAILURES = OSError, RuntimeError  # the latter where the user has no home


def folder() -> Path:
    """Where the system keeps caches, such as ~/.cache/gpunn, unless GPUNN_CACHE_DIR names another place."""
    return Path(os.environ.get("GPUNN_CACHE_DIR") or platformdirs.user_cache_dir("gpunn", appauthor=False))


def _is_private(path: Path) -> bool:
    """Whether only this user and root can change this file, or replace what is theirs in this folder."""
    if sys.platform == "win32":  # modes say nothing there, but a user's profile is private
        return path.is_relative_to(Path.home()) or Path.home().is_relative_to(path)
    status = path.lstat()
    others_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_sticky_folder = stat.S_ISDIR(status.st_mode) and status.st_mode & stat.S_ISVTX  # such as /tmp
    return status.st_uid in (0, os.geteuid()) and bool(is_sticky_folder or not others_write)


def _checked(path: Path, creates_folders: bool = False) -> Path:
    """The path without links. It is checked from the root down, so no part can be swapped after its check."""
    path = path.resolve()
    for part in (*reversed(path.parents), path):
        if creates_folders and not part.exists():
            part.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(part):
            raise PermissionError(f"other users can write to {part}")
    return path


def obstacle(name: str) -> str | None:
    """Why this subfolder cannot be used, or None."""
    try:
        _checked(folder() / name, creates_folders=True)
    except _FAILURES as error:
        return str(error)
    return None


def read(name: str) -> bytes | None:
    """What was written under this relative path, if anything. The caller checks it for damage."""
    try:
        return _checked(folder() / name).read_bytes()
    except _FAILURES:
        return None


def write(name: str, content: bytes) -> bool:
    """Returns whether it could be stored. Other processes see the whole file or none of it."""
    try:
        parent = _checked((folder() / name).parent, creates_folders=True)
        descriptor, draft = tempfile.mkstemp(dir=parent)  # private, whatever the umask
    except _FAILURES:
        return False
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        os.replace(draft, parent / Path(name).name)
    except OSError:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        return False
    return True
