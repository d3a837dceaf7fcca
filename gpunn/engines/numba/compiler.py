"""Turns the source of an op into machine code, and keeps that in the user's cache folder.

An op's source is a small module that defines `op(arguments, step)`, a function of two addresses. Numba
compiles it as a `cfunc`. We store the machine code ourselves, under a name made from all that it depends on.
A later process then loads it in a millisecond without importing Numba, can tell if it is damaged, and runs
the very bytes that the first process ran.
"""

from __future__ import annotations

import contextlib
import ctypes
import hashlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from gpunn import cache as files
from gpunn.engines.numba import machine
from gpunn.errors import is_watched

_FOLDER = "compiled"  # in the cache
_QUIET_SECONDS = 1.0
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_SETTINGS_THAT_CHANGE_CODE = ("NUMBA_OPT", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_DEBUGINFO")
# Numba passes the places for a result and an exception before a function's own arguments.
_Op = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)

_addresses: dict[str, int] = {}  # by source
_libraries: list[Any] = []  # they own the memory at those addresses
_has_told = False


def load(sources: Iterable[str]) -> dict[str, int]:
    """The address of each source's op. Threads or processes that race here at worst compile it twice."""
    wanted, missing = dict.fromkeys(sources), []
    for source in wanted:
        if source not in _addresses:
            if code := _read(_name(source)):
                _link(source, code)
            else:
                missing.append(source)
    if missing:
        with _notice_if_slow():
            for source in missing:
                code = _compile(source)
                files.write(f"{_FOLDER}/{_name(source)}", _checksum(_name(source), code) + code)
                _link(source, code)
    return {source: _addresses[source] for source in wanted}


def as_function(address: int) -> Callable[[int, int], None]:
    """An op, for Python to call. It releases the GIL while it runs."""
    unused = (ctypes.c_int64 * 2)()
    return partial(_Op(address), unused, unused)


@cache
def _surroundings() -> bytes:
    """A digest of what decides an op's code, besides its own source."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("native/*.py")), here / "records.py", here / "machine.py", Path(__file__)]
    if (numba := importlib.util.find_spec("numba")) and numba.origin:
        paths.append(Path(numba.origin))
    settings = [os.environ.get(name) for name in _SETTINGS_THAT_CHANGE_CODE]
    system = llvmlite.__version__, llvm.get_process_triple(), machine.CPU, machine.FEATURES, settings
    return hashlib.sha256(b"".join([*map(Path.read_bytes, paths), repr(system).encode()])).digest()


def _name(source: str) -> str:
    return "op_" + hashlib.sha256(_surroundings() + source.encode()).hexdigest()[:32]


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _read(name: str) -> bytes | None:
    stored = files.read(f"{_FOLDER}/{name}") or b""
    checksum, code = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return code if checksum == _checksum(name, code) else None


def _compile(source: str) -> bytes:
    try:
        from gpunn.engines.numba.native.instructions import as_cfunc  # importing Numba takes a second
    except Exception as error:
        raise ImportError(
            f"Numba does not import: {error}. Install it again, or use engine='eager'"
        ) from error
    name = _name(source)
    namespace: dict[str, Any] = {"__name__": __name__}
    exec(compile(source, f"<{name}>", "exec"), namespace)
    function = as_cfunc(namespace["op"])
    # Closed in this order: the garbage collector might free the context first, and so the module twice.
    with llvm.create_context() as context, llvm.parse_assembly(function.inspect_llvm(), context) as module:
        return _machine_code(module, function.native_name, name)


def _machine_code(module: Any, wrapper: str, name: str) -> bytes:
    # Leave out the C wrapper, which reports exceptions through Numba's own library. Ops raise none.
    module.get_function(wrapper).linkage = "available_externally"
    op = module.get_function(wrapper.removeprefix("cfunc."))
    op.name = name
    if needs := [
        called
        for called in re.findall(r"call .*@([^(]+)", str(op))
        if not called.startswith(("llvm.", "sqrt"))
    ]:
        raise RuntimeError(f"an op calls {needs[0]}, which a process without Numba would lack")
    return bytes(machine.target_machine().emit_object(module))


def _link(source: str, code: bytes) -> None:
    library = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine.target_machine())
    library.add_object_file(llvm.ObjectFileRef.from_data(code))
    library.finalize_object()
    address = library.get_function_address(_name(source))
    if not address:
        raise RuntimeError("LLVM did not load the compiled code")
    _libraries.append(library)
    _addresses[source] = address


def _tell() -> None:
    global _has_told
    _has_told = True
    outlook = "Later fits reuse them."
    if obstacle := files.obstacle(_FOLDER):
        outlook = f"They cannot be cached ({obstacle}). Set GPUNN_CACHE_DIR to a folder that is yours alone."
    print(f"gpunn is compiling this model's steps for your CPU. {outlook}", file=sys.stderr)


@contextlib.contextmanager
def _notice_if_slow() -> Iterator[None]:
    timer = threading.Timer(_QUIET_SECONDS, _tell)
    if not _has_told and is_watched():
        timer.start()
    try:
        yield
    finally:
        timer.cancel()
