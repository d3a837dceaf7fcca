"""A shared library under an NVIDIA soname whose routines are Python functions."""

from __future__ import annotations

import ctypes
import functools
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

from . import device, native

ARGUMENTS = {
    "p": (ctypes.c_void_p, "void *"),
    "i": (ctypes.c_int, "int"),
    "l": (ctypes.c_int64, "long"),
    "z": (ctypes.c_size_t, "long"),
    "f": (ctypes.c_float, "float"),
    "d": (ctypes.c_double, "double"),
}


@dataclass(eq=False)
class Library:
    name: str
    invalid: int
    unsupported: int
    extra_source: str = ""
    needs: tuple[str, ...] = ()
    routines: dict[str, tuple[str, object]] = field(default_factory=dict)

    def routine(self, signature: str, name: str):
        """Register a routine; `signature` has one letter of ARGUMENTS for each parameter."""

        def register(function):
            def call(*arguments):
                try:
                    with device.lock:
                        function(*arguments)
                    return 0
                except Exception as error:
                    print(f"cudasim: {name}: {error!r}", file=sys.stderr)
                    return self.unsupported if isinstance(error, NotImplementedError) else self.invalid

            self.routines[name] = (
                signature,
                ctypes.CFUNCTYPE(ctypes.c_int, *(ARGUMENTS[a][0] for a in signature))(call),
            )
            return function

        return register

    @functools.cache  # noqa: B019 (a library lasts as long as the process)
    def load(self, bindings: Path) -> ctypes.CDLL:
        """Define all that CuPy's binding links to; every later lookup of the soname finds this library."""
        binding = next(bindings.glob(f"{self.name}.*.so")).read_bytes()
        named = re.search(rb"lib%s\.so\.\d+" % self.name.encode(), binding)
        major = sys.modules["cupy_backends.cuda.api.driver"].get_build_version() // 1000
        # CuPy 14.3 names no cuBLAS, and finds it only at run time.
        soname = named[0].decode() if named else f"lib{self.name}.so.{major}"
        linked = {
            name.decode() for name in re.findall(rb"\0(%s[A-Z]\w+)(?=\0)" % self.name.encode(), binding)
        }
        source = f"#include <stdio.h>\nint Py_IsInitialized(void);\n{self.extra_source}"
        for name in sorted(linked - {*self.routines, *re.findall(r"\w+", self.extra_source)}):
            source += f'int {name}() {{ fputs("cudasim does not simulate {name}\\n", stderr); '
            source += f"return {self.unsupported}; }}\n"
        for name, (signature, _) in self.routines.items():
            declared = ", ".join(f"{ARGUMENTS[a][1]} a{i}" for i, a in enumerate(signature))
            call = f"to_{name}({', '.join(f'a{i}' for i in range(len(signature)))})"
            source += f"int (*to_{name})({declared}); "
            source += f"int {name}({declared}) {{ return Py_IsInitialized() ? {call} : 0; }}\n"
        for needed in self.needs:
            ctypes.CDLL(
                str(native.build("", f"-Wl,-soname,{soname.replace(self.name, needed)}")), ctypes.RTLD_GLOBAL
            )
        loaded = ctypes.CDLL(
            str(native.build(source, f"-Wl,-soname,{soname}", "-Wl,--default-symver")), ctypes.RTLD_GLOBAL
        )
        for name, (_, callback) in self.routines.items():
            ctypes.c_void_p.in_dll(loaded, f"to_{name}").value = ctypes.cast(callback, ctypes.c_void_p).value
        return loaded
