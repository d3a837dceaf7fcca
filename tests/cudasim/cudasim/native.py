"""Compile C once, keep the result in a cache folder, and load it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("CUDASIM_CACHE") or Path.home() / ".cache" / "cudasim")
FLAGS = [
    "-shared",
    "-fPIC",
    "-w",
    "-fwrapv",
    "-fno-strict-aliasing",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-U_FORTIFY_SOURCE",
    f"-I{HERE}",
    *(["-mfma"] if platform.machine() == "x86_64" else []),
]


def build(source: str, *flags: str) -> Path:
    key = hashlib.sha256(repr((source, flags, (HERE / "kernel.h").read_text())).encode()).hexdigest()[:24]
    library = CACHE / f"{key}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            built = Path(folder, "built.so")
            command = ["gcc", *FLAGS, *flags, "-x", "c", "-", "-o", str(built), "-lm"]
            done = subprocess.run(command, input=source, text=True, capture_output=True)
            if done.returncode:
                raise NotImplementedError(f"cudasim could not build this module:\n{done.stderr[:2000]}")
            built.replace(library)
    return library


@functools.cache
def engine() -> ctypes.CDLL:
    path = build((HERE / "engine.c").read_text(), "-O2", "-frounding-math")
    library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
    library.sim_set_valid.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_int]
    library.sim_allow.argtypes = library.sim_allocation_of.argtypes = [ctypes.c_uint64] * 2
    library.sim_allocation_of.restype = ctypes.c_uint64
    library.sim_launch.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_uint32] * 2 + [ctypes.c_int] * 5
    return library
