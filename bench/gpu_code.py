"""What NVRTC makes of a kernel, read from its PTX and machine code. It needs CuPy, and no device."""

from __future__ import annotations

import ctypes
import re
import struct
from typing import NamedTuple

import cupy
import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

_EXIT = 0x94D  # the low 12 of an instruction's 128 bits
_CODE = 4  # the flag of an ELF section that holds instructions


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    log: str

    def instructions(self) -> int:
        """From the kernel's start to its last exit. A thread of a kernel with no branch runs each once."""
        cubin = self.cubin
        (table,), (size, count) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HH", cubin, 58)
        sections = [struct.unpack_from("<IIQQQQ", cubin, table + number * size) for number in range(count)]
        ((start, length),) = [(start, length) for _, _, flags, _, start, length in sections if flags & _CODE]
        opcodes = np.frombuffer(cubin, "<u2", length // 2, start)[::8] & 0xFFF
        return int(np.flatnonzero(opcodes == _EXIT)[-1]) + 1

    def local_bytes(self) -> int:
        """The stack and the spilled registers, by ptxas's report."""
        return max(map(int, re.findall(r"(\d+) bytes (?:stack frame|spill)", self.log)))

    def has_atomics(self) -> bool:
        return bool(re.search(r"\b(atom|red)\.", self.ptx))

    def step_loop(self) -> str:
        """The PTX of the one loop that holds barriers, with the loops inside it."""
        lines = [line.strip() for line in self.ptx.splitlines()]
        edges = [(n, n + 1) for n, line in enumerate(lines[:-1]) if not re.match(r"bra\b|ret\b|exit\b", line)]
        for n, line in enumerate(lines):
            if jump := re.search(r"\bbra\S*\s+(\S+);", line):
                edges.append((n, lines.index(f"{jump[1]}:")))
        flow = coo_array((np.ones(len(edges)), np.transpose(edges)), (len(lines),) * 2)
        _, loop_of = connected_components(flow, connection="strong")
        barriers = [n for n, line in enumerate(lines) if line.startswith("bar.sync")]
        (loop,) = {loop_of[n] for n in barriers if np.count_nonzero(loop_of == loop_of[n]) > 1}
        return "\n".join(line for line, own in zip(lines, loop_of) if own == loop)


class Source(NamedTuple):
    code: str
    options: tuple[str, ...] = ("--std=c++17",)
    templates: tuple[str, ...] = ()  # the instances to compile

    def compiled(self, architecture: int) -> Compiled:
        """The cubin comes from NVRTC itself, since the simulator replaces what CuPy reads."""
        program = cupy.cuda.compiler._NVRTCProgram(self.code, "kernel.cu", name_expressions=self.templates)
        flags = "-ftz=true", f"-arch=sm_{architecture}", "--device-as-default-execution-space"
        ptx, _ = program.compile((*self.options, *flags, "--ptxas-options=-v"))
        nvrtc = ctypes.CDLL(f"libnvrtc.so.{cupy.cuda.nvrtc.getVersion()[0]}")
        handle, size = ctypes.c_void_p(program.ptr), ctypes.c_size_t()
        nvrtc.nvrtcGetCUBINSize(handle, ctypes.byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(handle, cubin)
        return Compiled(ptx.decode(), cubin.raw, cupy.cuda.nvrtc.getProgramLog(program.ptr))
