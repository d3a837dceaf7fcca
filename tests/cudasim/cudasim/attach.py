"""Put the stand-ins under CuPy as it is imported, for its Python and its Cython callers."""

from __future__ import annotations

import ctypes
import functools
import importlib
import os
import re
import sysconfig
from pathlib import Path
from types import ModuleType

from . import device, native

_keep: list[object] = []
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
CHECK_CALLS = """#include <Python.h>
static ternaryfunc real;
static PyObject *check;
static PyObject *call(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *r = PyObject_CallFunctionObjArgs(check, self, arguments, keywords ? keywords : Py_None, NULL);
    Py_XDECREF(r);
    return r ? real(self, arguments, keywords) : NULL;
}
void check_calls(PyTypeObject *type, PyObject *with) {
    real = type->tp_call, type->tp_call = call, Py_INCREF(check = with);
}
"""


def _locked(function):
    @functools.wraps(function)
    def call(*arguments, **keywords):
        with device.lock:
            return function(*arguments, **keywords)

    return call


def _trampoline(name: str, signature: str, failure: int) -> str:
    """A C function with Cython's signature that calls the Python stand-in."""
    returned, listed = re.fullmatch(r"(.*?)\s*\((.*)\)", signature).groups()
    declared, formats, passed, optional = [], "", "", False
    for i, parameter in enumerate(p for p in listed.split(", ") if p != "void"):
        if "optional_args" in parameter:
            declared.append("int *optional")
            optional = True
            continue
        is_object, is_wide = "*" in parameter, re.search(r"intptr_t|size_t", parameter)
        declared.append(f"{'PyObject *' if is_object else 'long' if is_wide else 'int'} a{i}")
        if "skip_dispatch" not in parameter:
            formats += "O" if is_object else "l" if is_wide else "I" if "unsigned" in parameter else "i"
            passed += f", a{i}"
    call = f'PyObject_CallFunction(to_{name}, "({formats})"{passed})'
    if optional:
        with_option = f'PyObject_CallFunction(to_{name}, "({formats}i)"{passed}, optional[1])'
        call = f"optional && optional[0] ? {with_option} : {call}"
    call = f"Py_IsInitialized() ? {call} : PyLong_FromLong(0)"  # CuPy frees things while Python shuts down
    head = f"PyObject *to_{name}; %s sim_{name}({', '.join(declared)}) {{ PyObject *r = {call}; "
    if "*" in returned:
        return head % "PyObject *" + "return r; }\n"
    kind, read = ("float", "PyFloat_AsDouble") if returned == "float" else ("long", "PyLong_AsLong")
    return head % kind + f"if (!r) return {failure}; {kind} v = {read}(r); Py_DECREF(r); return v; }}\n"


def _replace(real: ModuleType, stand_in: ModuleType) -> None:
    functions = {
        n: _locked(f)
        for n, f in vars(stand_in).items()
        if callable(f)
        and hasattr(f, "__code__")
        and (hasattr(real, n) or n in real.__pyx_capi__)
        and f.__module__ == stand_in.__name__
    }
    exported = {n: _capsule_name(real.__pyx_capi__[n]) for n in functions if n in real.__pyx_capi__}
    source = "#include <Python.h>\n"
    for name, signature in exported.items():
        text = ctypes.string_at(signature).decode()
        failure = -2 if name == "funcGetAttribute" else -1 if text.startswith("int (") else 0
        source += _trampoline(name, text, failure)
    library = ctypes.CDLL(str(native.build(source, "-O1", f"-I{sysconfig.get_path('include')}")))
    _keep.extend([functions, dict(real.__pyx_capi__)])
    for name, signature in exported.items():
        ctypes.c_void_p.in_dll(library, f"to_{name}").value = id(functions[name])
        real.__pyx_capi__[name] = _new_capsule(
            ctypes.cast(library[f"sim_{name}"], ctypes.c_void_p), signature, None
        )
    vars(real).update(functions)


def before_cupy() -> None:
    os.environ["CUPY_CACHE_DIR"] = str(native.CACHE / "images")  # its entries are not real cubins
    os.environ["CUPY_ACCELERATORS"] = ""  # CUB is precompiled, with no PTX to run
    from . import cublas, curand, cusparse, driver, nccl, runtime

    _replace(runtime._real, runtime)
    _replace(importlib.import_module("cupy_backends.cuda.api.driver"), driver)
    nvrtc = importlib.import_module("cupy_backends.cuda.libs.nvrtc")
    real_cubin = nvrtc.getCUBIN
    nvrtc.getCUBIN = lambda program: driver._image(nvrtc.getPTX(program), real_cubin(program))

    # As with pip's wheels, a library can be opened by name only once CuPy or the pathfinder has loaded it.
    pathfinder = importlib.import_module("cuda.pathfinder")
    find = pathfinder.load_nvidia_dynamic_lib

    def load(name):
        if stand_in := {
            "cublas": cublas,
            "cublasLt": cublas,
            "curand": curand,
            "cusparse": cusparse,
            "nccl": nccl,
        }.get(name):
            stand_in.library.load(Path(nvrtc.__file__).parent)
        return find(name)

    pathfinder.load_nvidia_dynamic_lib = load

    # The real cuBLAS needs a real driver, so a program that opens a wheel's copy gets the stand-in.
    open_library = ctypes.CDLL.__init__

    def open_stand_in(self, name, *arguments, **keywords):
        if re.search(r"/nvidia/.*/libcublas\.so", str(name)):
            name = cublas.library.load(Path(nvrtc.__file__).parent)._name
        open_library(self, name, *arguments, **keywords)

    ctypes.CDLL.__init__ = open_stand_in


def after_cupy(cupy: ModuleType) -> None:
    """Check raw kernels' arguments. Thrust is precompiled too, so sorting runs in NumPy."""
    import numpy as np

    from . import driver

    checker = ctypes.PyDLL(str(native.build(CHECK_CALLS, "-O1", f"-I{sysconfig.get_path('include')}")))
    checker.check_calls(ctypes.py_object(cupy.cuda.Function), ctypes.py_object(driver._check_arguments))

    def view(pointer, dtype, shape):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        stream, work = (
            cupy.cuda.get_current_stream(),
            device.Work("a sort", lambda: device.checked(pointer, size, True, "sort")),
        )
        device.forbid_in_capture("sorting", [device.streams[stream.ptr]])
        device.submit(device.streams[stream.ptr], work)
        return np.frombuffer((ctypes.c_char * size).from_address(pointer), dtype).reshape(shape)

    def sort(dtype, data, keys, shape):
        view(data, dtype, shape).sort()

    def argsort(dtype, indices, data, keys, shape):
        view(indices, np.int64, shape)[...] = view(data, dtype, shape).argsort(kind="stable")

    def lexsort(dtype, indices, keys, count, length):
        view(indices, np.int64, (length,))[...] = np.lexsort(view(keys, dtype, (count, length)))

    vars(cupy.cuda.thrust).update({f.__name__: _locked(f) for f in (sort, argsort, lexsort)})
