"""Stand-ins for `cupy_backends.cuda.api.driver`: loading modules and launching their kernels."""

from __future__ import annotations

import ctypes
import math
import os
import pickle
import re
import struct
from dataclasses import dataclass

import numpy as np

from . import device as _device
from . import native as _native
from . import ptx as _ptx
from .runtime import _LIMITS, _thread

_REVERSE = os.environ.get("CUDASIM_ORDER") == "reverse"
_REGISTERS, _FRAME = b"\x2f", b"\x11"  # attributes in a cubin's .nv.info
_DYNAMIC_SHARED_LIMIT = 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES


@dataclass
class _Function:
    kernel: _ptx.Kernel
    entry: int
    registers: int
    local_bytes: int
    dynamic_limit: int

    @property
    def warp_registers(self) -> int:
        return -(-max(self.registers, 1) // 8) * 256

    @property
    def max_threads(self) -> int:
        return min(self.kernel.max_threads, 16384 // self.warp_registers * 4 * 32)


_modules: dict[int, tuple[_ptx.Module, ctypes.CDLL, dict[tuple[str, bytes], int]]] = {}
_functions: dict[int, _Function] = {}


def _image(ptx: bytes, cubin: bytes) -> bytes:
    """What CuPy gets in place of a cubin: the PTX, and the registers and local memory that ptxas used."""
    table, (size, count, names_at) = (
        struct.unpack_from("<Q", cubin, 40)[0],
        struct.unpack_from("<HHH", cubin, 58),
    )
    headers = [struct.unpack_from("<IIQQQQ", cubin, table + i * size) for i in range(count)]
    data = [cubin[h[4] : h[4] + h[5]] for h in headers]
    sections = {data[names_at][h[0] :].split(b"\0")[0]: d for h, d in zip(headers, data)}
    usage = {}
    for attribute, record in re.findall(
        rb"\x04([\x2f\x11])\x08\x00(.{8})", sections.get(b".nv.info", b""), re.S
    ):
        symbol, used = struct.unpack("<II", record)
        name_at = struct.unpack_from("<I", sections[b".symtab"], symbol * 24)[0]
        usage[sections[b".strtab"][name_at:].split(b"\0")[0].decode(), attribute] = used
    return pickle.dumps((ptx.decode().rstrip("\0"), usage))


def moduleLoadData(image):
    text, usage = pickle.loads(image)
    module = _ptx.Module(text)
    _native.engine()
    optimize = "-O1" if module.source.count("\n") < 6000 else "-O0"
    library = ctypes.CDLL(str(_native.build(module.source, optimize)))
    _modules[handle := next(_device.handles)] = module, library, usage
    for name, size in module.variables.items():
        _native.engine().sim_allow(ctypes.cast(library[_ptx.c_name(name)], ctypes.c_void_p).value, size)
    _device.counters["modules"] += 1
    return handle


def moduleUnload(module):
    pass


def moduleGetFunction(handle, name):
    module, library, usage = _modules[handle]
    if name not in module.kernels:
        raise _device.Fault(f"CUDA_ERROR_NOT_FOUND: no kernel named {name} among {sorted(module.kernels)}")
    kernel = module.kernels[name]
    entry = ctypes.cast(library[f"entry_{_ptx.c_name(name)}"], ctypes.c_void_p).value
    function = _Function(
        kernel, entry, usage[name, _REGISTERS], usage.get((name, _FRAME), 0), 48 * 1024 - kernel.static_shared
    )
    _functions[handle := next(_device.handles)] = function
    return handle


def moduleGetGlobal(handle, name):
    module, library, _ = _modules[handle]
    if name not in module.variables:
        raise _device.Fault(
            f"CUDA_ERROR_NOT_FOUND: no variable named {name} among {sorted(module.variables)}"
        )
    pointer = ctypes.cast(library[_ptx.c_name(name)], ctypes.c_void_p).value
    _device.variables[pointer] = module.variables[name]
    return pointer


def funcGetAttribute(attribute, handle):
    f = _functions[handle]
    known = {
        0: f.max_threads,
        1: f.kernel.static_shared,
        3: f.local_bytes,
        4: f.registers,
        _DYNAMIC_SHARED_LIMIT: f.dynamic_limit,
    }
    return known.get(attribute, -1)


def funcSetAttribute(handle, attribute, value):
    f = _functions[handle]
    if attribute == _DYNAMIC_SHARED_LIMIT:
        if value + f.kernel.static_shared > _LIMITS["MaxSharedMemoryPerBlockOptin"]:
            raise _device.Fault(
                f"CUDA_ERROR_INVALID_VALUE: this device has no {value} bytes of shared memory for a block"
            )
        f.dynamic_limit = value


def occupancyMaxActiveBlocksPerMultiprocessor(handle, threads, dynamic):
    f, warps = _functions[handle], -(-threads // 32)
    by_shared = _LIMITS["MaxSharedMemoryPerMultiprocessor"] // (f.kernel.static_shared + dynamic + 1024)
    by_threads = _LIMITS["MaxThreadsPerMultiProcessor"] // 32 // warps
    return min(
        _LIMITS["MaxBlocksPerMultiprocessor"], by_threads, 16384 // f.warp_registers * 4 // warps, by_shared
    )


def occupancyMaxPotentialBlockSize(handle, dynamic, limit):
    threads = min(_functions[handle].max_threads, limit or 1024)
    return occupancyMaxActiveBlocksPerMultiprocessor(handle, threads, dynamic) * _LIMITS[
        "MultiProcessorCount"
    ], threads


def _check_arguments(function, positional, keywords) -> None:
    """CuPy passes a raw kernel's arguments unchecked, and a GPU reads garbage from those that do not fit."""
    kernel, arguments = (
        _functions[function.ptr].kernel,
        positional[2] if positional[2:] else (keywords or {}).get("args", ()),
    )
    if len(arguments) < len(kernel.parameters):
        raise _device.Fault(
            f"{kernel.name}: {len(arguments)} arguments for {len(kernel.parameters)} parameters"
        )
    for number, (argument, parameter) in enumerate(zip(arguments, kernel.parameters)):
        if isinstance(argument, (int, float, np.number)):
            given = np.asarray(argument).dtype
            fits = (
                given.itemsize == parameter.size and parameter.type[0] in "fb"
                if given.kind in "fc"
                else given.itemsize >= parameter.size and parameter.type[0] != "f"
            )
            if not fits:
                raise _device.Fault(
                    f"{kernel.name}: argument {number} is {given}, but its parameter is "
                    f"{parameter.size} bytes of {parameter.type}"
                )


def _launch(f: _Function, grid, block, dynamic, stream, parameters, cooperative) -> None:
    name, engine = f.kernel.name, _native.engine()
    if 0 in grid or 0 in block or max(grid[1:]) > 65535 or block[2] > 64:
        raise _device.Fault(f"{name}: CUDA_ERROR_INVALID_VALUE: grid {grid}, block {block}")
    if math.prod(block) > f.max_threads:
        raise _device.Fault(
            f"{name}: CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES: {math.prod(block)} threads a block, "
            f"but {f.registers} registers each and its launch bounds allow {f.max_threads}"
        )
    if dynamic > f.dynamic_limit:
        raise _device.Fault(
            f"{name}: CUDA_ERROR_INVALID_VALUE: {dynamic} bytes of dynamic shared memory, "
            f"but max_dynamic_shared_size_bytes is {f.dynamic_limit}"
        )
    sizes = [parameter.size for parameter in f.kernel.parameters]
    sources = (ctypes.c_void_p * len(sizes)).from_address(parameters) if sizes else []
    values = [ctypes.string_at(source, size) for source, size in zip(sources, sizes)]
    shape = (ctypes.c_uint32 * 3)(*grid), (ctypes.c_uint32 * 3)(*block)

    def run():
        moved = (ctypes.c_uint64 * 2).in_dll(engine, "sim_bytes")
        moved[:] = 0, 0
        if engine.sim_launch(
            f.entry,
            (ctypes.c_char_p * len(values))(*values),
            *shape,
            f.kernel.static_shared,
            dynamic,
            f.kernel.grain,
            f.kernel.waits,
            f.kernel.atomics,
            cooperative,
            _REVERSE,
        ):
            raise _device.Fault(
                f"{name}: {(ctypes.c_char * 1024).in_dll(engine, 'sim_error').value.decode()}"
            )
        _device.counters.update(kernels=1, kernel_bytes_read=moved[0], kernel_bytes_written=moved[1])
        count = ctypes.c_uint32.in_dll(engine, "sim_touched_count").value
        touched = (ctypes.c_uint64 * 6 * count).in_dll(engine, "sim_touched")
        return [_device.marked(t[i], t[i + 1], i == 4) for t in touched for i in (2, 4) if t[i + 1]]

    pointers = (
        word for value in values for (word,) in struct.iter_unpack("<Q", value[: len(value) // 8 * 8])
    )
    _device.counters["launches"] += 1
    _device.submit(_device.streams[stream], _device.Work(name, run, pointers))


def launchKernel(handle, gx, gy, gz, bx, by, bz, dynamic, stream, parameters, extra):
    _launch(_functions[handle], (gx, gy, gz), (bx, by, bz), dynamic, stream, parameters, False)


def launchCooperativeKernel(handle, gx, gy, gz, bx, by, bz, dynamic, stream, parameters):
    _launch(_functions[handle], (gx, gy, gz), (bx, by, bz), dynamic, stream, parameters, True)


def ctxGetCurrent():
    return getattr(_thread, "device", -1) + 1


def ctxGetDevice():
    return getattr(_thread, "device", 0)


def streamGetCtx(stream):
    return 1
