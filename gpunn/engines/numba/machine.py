"""The processor that we compile for."""

from __future__ import annotations

import contextlib
from functools import cache
from typing import Any

import llvmlite.binding as llvm

CPU = llvm.get_host_cpu_name()
FEATURES = ""
with contextlib.suppress(RuntimeError):  # on some systems LLVM knows only the name
    FEATURES = llvm.get_host_cpu_features().flatten()

# Where registers are narrower, as on ARM, LLVM takes two for a vector.
VECTOR_BYTES = 64 if "+avx512f" in FEATURES else 32
# The bytes across the part of `b` that a product works on at a time. CPUs with AVX-512 have larger caches.
BLOCK_WIDTH = 2048 if VECTOR_BYTES == 64 else 1024


@cache
def _target() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple())


def target_machine() -> Any:
    """With the options that Numba itself uses for code that runs in this process."""
    target = _target()
    relocation = {"x86": "static", "ppc": "pic"}.get(target.name[:3], "default")
    return target.create_target_machine(
        CPU, FEATURES, opt=3, reloc=relocation, codemodel="jitdefault", jit=True
    )
