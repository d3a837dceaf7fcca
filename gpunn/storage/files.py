"""Model files: one safetensors file whose metadata holds the model as JSON, as in docs/file-format.md."""

from __future__ import annotations

import hashlib
import json
import math
import os
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gpunn.state import check_version
from gpunn.storage.writing import PathLike as PathLike
from gpunn.storage.writing import check_writable as check_writable
from gpunn.storage.writing import is_stream, write_atomically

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


def version_needed(value: Any) -> int:
    """1, unless a part of the encoded model, at any depth, asks for more by the key "format_version"."""
    if isinstance(value, list | tuple):
        return max(map(version_needed, value), default=1)
    if not isinstance(value, dict):
        return 1
    # A "mapping" is the user's own, such as class_weight, and may have any keys.
    parts = [part for key, part in value.items() if key != "mapping"]
    return max(int(value.get("format_version", 1)), version_needed(parts))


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


def write(path: PathLike, model: dict[str, Any]) -> None:
    tensors: dict[str, Any] = {}
    text = _as_json(model, tensors)
    metadata = {
        "format": _FORMAT,
        "version": str(version_needed(model)),
        "model": text,
        "sha256": _checksum(text, tensors),
    }
    # safetensors would write the metadata in a random order, so it is put into the header here.
    content = memoryview(safetensors.numpy.save(tensors))
    data_start = 8 + int.from_bytes(content[:8], "little")
    header = _header({"__metadata__": metadata, **json.loads(bytes(content[8:data_start]))})
    write_atomically(path, len(header).to_bytes(8, "little"), header, content[data_start:])


def _diagnosis(path: PathLike) -> str:
    """Why safetensors refused a file."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        claimed = int.from_bytes(file.read(8), "little")
        header = file.read(min(claimed, _LONGEST_HEADER, size))
    opening = b'{"__metadata__":{"'
    if not (_MARK in header or opening.startswith(header[: len(opening)])) or (size > 8 and not header):
        return "is not a gpunn model file. A pickle is opened with pickle or joblib"
    try:
        ends = [
            entry["data_offsets"][1] for name, entry in json.loads(header).items() if name != "__metadata__"
        ]
        needed = 8 + claimed + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        needed = 8 + claimed
    if size < needed:
        return (
            f"is truncated: it has {size:,} bytes where its header claims {needed:,}. Copy or save it again"
        )
    return "has been altered: its header does not describe its contents. Copy or save it again"


def read(path: PathLike) -> dict[str, Any]:
    """safetensors checks every size in the header against the file before anything is allocated."""
    name = repr(os.fspath(path))
    if is_stream(path):
        raise ValueError(f"{name} is a pipe or a device. Copy the model into a file, and load that.")
    with open(path, "rb"):  # for the usual errors of a missing file or a folder
        pass
    try:
        with safetensors.safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != _FORMAT:
                raise ValueError(f"{name} is a safetensors file, but not a gpunn model file.")
            version = metadata.get("version", "")
            check_version(int(version) if version.isdecimal() else version, name)
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{name} {_diagnosis(path)}.") from error
    if _checksum(metadata.get("model", ""), tensors) != metadata.get("sha256"):
        raise ValueError(f"{name} has been altered: its checksum does not match. Copy or save it again.")
    return dict(_unpack(metadata["model"], tensors))
