"""Model files: one safetensors file whose metadata holds the model as JSON, as in docs/file-format.md."""

from __future__ import annotations

import contextlib
import hashlib
import io
import json
import math
import os
import re
from decimal import Decimal
from typing import Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from gpunn.storage.migrations import FORMAT_VERSION, check_version
from gpunn.storage.migrations.models import upgrade_model
from gpunn.storage.writing import PathLike as PathLike
from gpunn.storage.writing import PathOrFile as PathOrFile
from gpunn.storage.writing import holds_data, is_stream, obstacle_to_writing, write_atomically

_FORMAT = "gpunn"
_MARK = b'"format":"gpunn"'
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


def _pack(value: Any, name: str, tensors: dict[str, Any]) -> Any:
    """`value` in strict JSON. What JSON lacks becomes an object with one key that starts with $."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "Mm":
        return {"$time": [value.dtype.str, np.asarray(value).astype(np.int64).tolist()]}
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            tensors[name] = np.asarray(value, value.dtype.newbyteorder("<"), order="C")
            return {"$tensor": name}
        return {
            "$array": [
                "T" if value.dtype.kind == "T" else value.dtype.str,
                _pack(value.tolist(), name, tensors),
            ]
        }
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") and "." not in key for key in value):
            return {key: _pack(item, f"{name}.{key}", tensors) for key, item in value.items()}
        return {"$dict": _pack([list(pair) for pair in value.items()], name, tensors)}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}.{number}", tensors) for number, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, Decimal):
        return {"$decimal": str(value)}
    if isinstance(value, bytes):
        return {"$bytes": value.hex()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(
        f"{name} is {value!r}, and a model file cannot hold a {type(value).__name__}. "
        "Use numbers or text there, or pickle the model."
    )


def _array(dtype: str, values: list[Any]) -> Any:
    if np.dtype(dtype).kind not in "USOT" or np.dtype(dtype).itemsize * len(values) > 8 * _LONGEST_HEADER:
        raise ValueError(f"it claims {len(values)} labels of type {dtype}")
    return np.array(values, dtype)


def _unpack(text: str, tensors: dict[str, Any]) -> Any:
    readers: dict[str, Any] = {
        "$tensor": tensors.__getitem__,
        "$array": lambda pair: _array(*pair),
        "$time": lambda pair: np.array(pair[1], np.int64).view(pair[0])[()],
        "$dict": dict,
        "$tuple": tuple,
        "$float": float,
        "$decimal": Decimal,
        "$bytes": bytes.fromhex,
    }

    def read(item: dict[str, Any]) -> Any:
        key = next(iter(item), "")
        return readers[key](item[key]) if key.startswith("$") else item

    return json.loads(text, object_hook=read)


def _checksum(text: str, tensors: dict[str, Any]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"\n{name} {tensor.dtype.name} {list(tensor.shape)}\n".encode())
        digest.update(tensor.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def _as_json(model: dict[str, Any], tensors: dict[str, Any]) -> str:
    return json.dumps(_pack(model, "model", tensors), allow_nan=False, separators=(",", ":"))


def _header(entries: dict[str, Any]) -> bytes:
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)  # so that the tensors are aligned
    if len(header) > _LONGEST_HEADER:
        raise ValueError(
            f"The model's labels, names and curves take {len(header):,} bytes as text, and a model file "
            f"holds {_LONGEST_HEADER:,}. Shorten the labels, or pickle the model."
        )
    return header


def check_storable(model: dict[str, Any]) -> None:
    _header({"model": _as_json(model, {})})


def write(path: PathOrFile, model: dict[str, Any]) -> None:
    tensors: dict[str, Any] = {}
    text = _as_json(model, tensors)
    metadata = {
        "format": _FORMAT,
        "version": str(FORMAT_VERSION),
        "model": text,
        "sha256": _checksum(text, tensors),
    }
    # safetensors would write the metadata in a random order, so it is put into the header here.
    content = memoryview(safetensors.numpy.save(tensors))
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = _header({"__metadata__": metadata, **json.loads(bytes(content[8:data_start]))})
    parts = len(header).to_bytes(8, "little"), header, content[data_start:]
    if not isinstance(path, str | os.PathLike):
        _check_binary(path, "write")
        path.write(b"".join(parts))
        getattr(path, "flush", lambda: None)()
    elif obstacle := obstacle_to_replacing(path):
        raise ValueError(
            f"{name_of(path)} was not written: {obstacle}. Name another file, or delete it first."
        )
    else:
        write_atomically(path, *parts)


def check_writable(name: str, path: Any) -> None:
    """So that a wrong path is told before a long fit, not at its first checkpoint."""
    if not isinstance(path, str | os.PathLike):
        raise ValueError(f"{name}={path!r} is not a path. Give a file's name.")
    if obstacle := obstacle_to_writing(path) or obstacle_to_replacing(path):
        raise ValueError(
            f"{name}={os.fspath(path)!r} cannot be written: {obstacle}. "
            "Name a new file in an existing, writable folder."
        )


def obstacle_to_replacing(path: PathLike) -> str | None:
    """Why a model may not take the place of what is there: a model replaces only a model."""
    target = os.path.realpath(path)
    if not holds_data(path) or is_model(target):
        return None
    with open(target, "rb") as file:
        is_foreign = _read_header(file)[8:9] == b"{"
    if target.endswith(".safetensors") and not is_foreign:  # a model whose header has been destroyed
        return None
    return "it holds something other than a gpunn model"


def is_model(path: PathLike) -> bool:
    """Whether the file starts as a model file does. The rest of it may be damaged."""
    with open(path, "rb") as file:
        return _MARK in _read_header(file)


def name_of(path: object) -> str:
    """For a message."""
    name = path if isinstance(path, str | os.PathLike) else getattr(path, "name", None)
    return repr(os.fspath(name)) if isinstance(name, str | os.PathLike) else "The file"


def _check_binary(file: Any, method: str) -> None:
    if isinstance(file, io.TextIOBase):
        raise ValueError(f"{name_of(file)} is open as text. Open it with the mode '{method[0]}b'.")
    if not hasattr(file, method):
        raise ValueError(
            f"{file!r:.60} is neither a path nor a binary file. For a model in memory, use io.BytesIO."
        )


def _read_exactly(file: BinaryIO, count: int) -> bytes:
    """Less only where the file ends. One read of a pipe or a download may give less at any time."""
    parts = []
    while count and (part := file.read(min(count, 1 << 24))):
        parts.append(part)
        count -= len(part)
    return b"".join(parts)


def _read_header(file: BinaryIO) -> bytes:
    """Its length in 8 bytes, and then its text. Of a file in another format, only the first 9 bytes."""
    start = _read_exactly(file, 9)
    length = min(int.from_bytes(start[:8], "little"), _LONGEST_HEADER)
    return start + _read_exactly(file, length - 1) if start[8:] == b"{" and length else start


def _diagnosis(content: bytes) -> str:
    """Why safetensors refused a file."""
    needed = 8 + int.from_bytes(content[:8], "little")
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        tensors = json.loads(content[8:needed]).items()
        needed += max(
            (entry["data_offsets"][1] for name, entry in tensors if name != "__metadata__"), default=0
        )
    if len(content) < needed:
        return f"is truncated: it has {len(content):,} bytes where its header claims {needed:,}"
    return "has been altered: its header does not describe its contents"


def read(path: PathOrFile) -> dict[str, Any]:
    """A file object is read from where it stands to its end, and is left open."""
    name = name_of(path)
    if not isinstance(path, str | os.PathLike):
        _check_binary(path, "read")
        return _read(path, name)
    if is_stream(path) and not os.path.isfile(path):
        raise ValueError(f"{name} is a pipe or a device. Copy the model into a file, and load that.")
    with open(path, "rb") as file:
        return _read(file, name)


def _read(file: BinaryIO, name: str) -> dict[str, Any]:
    """safetensors checks every size in the header against the content before anything is allocated."""
    header, opening = _read_header(file), b'{"__metadata__":{"'
    # The rest of another kind of file is not read, since it may be a large table.
    if _MARK not in header and not opening.startswith(header[8 : 8 + len(opening)]):
        what = "is a pickle, and" if re.match(rb"\x80[\x02-\x05][^\0]", header) else "is"
        raise ValueError(f"{name} {what} not a gpunn model file. Name a file that gpunn saved.")
    content = header + file.read()
    try:
        tensors = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, TypeError, KeyError) as error:
        raise ValueError(f"{name} {_diagnosis(content)}. Copy or save it again.") from error
    metadata = json.loads(header[8:]).get("__metadata__") or {}
    if metadata.get("format") != _FORMAT:
        raise ValueError(f"{name} is a safetensors file, but not a gpunn model file.")
    text = metadata.get("version", "")
    version = check_version(int(text) if text.isdecimal() else text, name)
    if _checksum(metadata.get("model", ""), tensors) != metadata.get("sha256"):
        raise ValueError(f"{name} has been altered: its checksum does not match. Copy or save it again.")
    return upgrade_model(dict(_unpack(metadata["model"], tensors)), version)
