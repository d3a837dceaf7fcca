"""Writing a file so that it is the old one or the new one, whole, whenever the process dies."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

_RETRY_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # seconds


def is_stream(path: PathLike) -> bool:
    """Whether it is a pipe or a device, which can be written to but must never be replaced."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    if is_stream(path):
        with open(path, "wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    draft = _draft_beside(target)
    try:
        with open(draft, "xb") as file:
            with contextlib.suppress(OSError):  # there is no old file, or its file system has no modes
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, os.fspath(draft)):
            raise  # it is about another file, which the block was reading
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def write_atomically(path: PathLike, *parts: bytes | memoryview) -> None:
    with replacing(path) as file:
        file.writelines(parts)


def _draft_beside(target: Path) -> Path:
    """Not named after the target, whose name may be as long as the file system allows."""
    return target.with_name(f".gpunn-{secrets.token_hex(6)}.tmp")


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses while another process, such as a reader or a virus scanner, has either file open."""
    for pause in _RETRY_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(draft, target)
        time.sleep(pause)
    return os.replace(draft, target)


def check_writable(name: str, path: Any) -> None:
    """So that a wrong path is told before a long fit, not at its first checkpoint."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name}={path!r} is not a path. Give a file's name.")
    if obstacle := obstacle_to_writing(path):
        raise ValueError(
            f"{name}={os.fspath(path)!r} cannot be written: {obstacle}. "
            "Name a file in an existing, writable folder."
        )


def obstacle_to_writing(path: PathLike) -> str | None:
    """Why no file can be put there. It is tried, since permissions alone do not tell."""
    target = Path(os.path.realpath(path))
    if os.path.isdir(target):
        return "it is a folder"
    if is_stream(path):
        return "it is a pipe or a device"
    try:
        with contextlib.suppress(FileNotFoundError):
            target.stat()  # fails for a name that is too long
        draft = _draft_beside(target)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        return str(error.strerror).lower()
    return None
