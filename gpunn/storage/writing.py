"""Writing a file so that it is the old one or the new one, whole, whenever the process dies."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]
PathOrFile: TypeAlias = PathLike | BinaryIO

_MOST_LINKS = 40  # Linux's own limit
_RETRY_PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)  # seconds


def is_stream(path: PathLike) -> bool:
    """Whether it can be written to but must never be replaced: a pipe, a device or an open descriptor."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or descriptor_of(path) is not None


def holds_data(path: PathLike) -> bool:
    """Whether writing to the path would replace a file that is not empty."""
    target = os.path.realpath(path)
    return not is_stream(path) and os.path.isfile(target) and os.path.getsize(target) > 0


def descriptor_of(path: PathLike) -> int | None:
    """The open descriptor that a name such as /dev/stdout stands for."""
    name = os.path.abspath(path)
    for _ in range(_MOST_LINKS):  # realpath would go on to the file that the descriptor has open
        folder, last = os.path.split(name)
        if last.isdecimal() and os.path.realpath(folder) == os.path.realpath("/dev/fd"):
            return int(last)
        if not os.path.islink(name):
            break
        name = os.path.join(folder, os.readlink(name))
    return None


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    if is_stream(path):
        descriptor = descriptor_of(path)  # opening its name again would empty a file that is appended to
        with open(path, "wb") if descriptor is None else open(descriptor, "wb", closefd=False) as file:
            yield file
        return
    target = _resolved(path)
    draft = _draft_beside(target)
    try:
        with _drafting(draft) as file:
            with contextlib.suppress(OSError):  # there is no old file, or its file system has no modes
                os.chmod(draft if draft.exists() else file.fileno(), stat.S_IMODE(target.stat().st_mode))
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


def _resolved(path: PathLike) -> Path:
    """The file that is to be replaced. A rename would succeed where `open` refuses, so this refuses too."""
    name, target = os.fspath(path), Path(os.path.realpath(path))
    if os.path.basename(name) in ("", ".", "..") or os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "It names a folder", name)
    if os.path.exists(target) and not (os.access(target, os.W_OK) and target.stat().st_mode & 0o222):
        raise PermissionError(errno.EACCES, "It is read-only", name)
    return target


@contextlib.contextmanager
def _drafting(draft: Path) -> Iterator[BinaryIO]:
    """On Linux the file gets its name only when it is whole, so a killed process leaves nothing behind."""
    unnamed = None
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not every file system has such files
            unnamed = os.open(draft.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
    with open(draft, "xb") if unnamed is None else open(unnamed, "wb") as file:
        yield file
        if unnamed is not None:  # Python follows the link in /proc only if it is given a descriptor too
            os.link(f"/proc/self/fd/{unnamed}", draft, src_dir_fd=unnamed)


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


def obstacle_to_writing(path: PathLike) -> str | None:
    """Why no file can be put there. It is tried, since permissions alone do not tell."""
    if is_stream(path):
        return "it is a pipe or a device"
    try:
        target = _resolved(path)
        with contextlib.suppress(FileNotFoundError):
            target.stat()  # fails for a name that is too long
        draft = _draft_beside(target)
        draft.touch(exist_ok=False)
        draft.unlink()
    except OSError as error:
        return str(error.strerror).lower()
    return None
