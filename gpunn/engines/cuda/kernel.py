"""A kernel bound to its arguments. Its parameters are declared from those, so the two cannot disagree."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache, partial
from typing import Any, TypeAlias

import cupy
import numpy as np

from gpunn.engines.cuda.source import C_TYPES, source
from gpunn.program.parameters import Array

Call: TypeAlias = Callable[[], object]

_RAW_TYPES = {**C_TYPES, "bool": "bool", "int32": "int", "uint32": "unsigned"}
_RAW_TYPES |= {"int64": "long long", "uint64": "unsigned long long"}


def call_each(calls: Iterable[Call]) -> None:
    for call in calls:
        call()


class Launch(partial[object]):
    """A kernel with its arguments."""

    key: Hashable  # of its machine code
    compile: Call


def launch_compilers(calls: Iterable[Call]) -> dict[Hashable, Call]:
    """For `compile_all`."""
    return {call.key: call.compile for call in calls if isinstance(call, Launch)}


class Kernel:
    """Gathers a kernel's arguments and preamble. In its body each array is indexed flat, under its name.

    T is the type that numbers are worked on in. It is compiled by `compile_all`, or at its first call.
    """

    def __init__(self, name: str, dtype: np.dtype[Any], *files: str) -> None:
        self._name = f"gpunn_{name}"
        self.preamble = f"using T = {C_TYPES[dtype.name]};\n" + source(*files)
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Array] = {}

    def compiles_in(self, **constants: int) -> None:
        """Each set of values is compiled anew, so sizes belong among the arguments."""
        for name, value in constants.items():
            self.preamble += f"constexpr int {name} = {int(value)};\n"

    def reads(self, **arguments: Any) -> None:
        """Arrays or numbers. A Python int is 64 bits wide."""
        for name, value in arguments.items():
            self._inputs[name] = np.int64(value) if isinstance(value, int) else value

    def writes(self, **arrays: Array) -> None:
        self._outputs |= arrays

    def divides_by(self, **divisors: int) -> None:
        """Pass each with its `name_reciprocal`, for `quotient` of kernels/pack.cuh."""
        for name, divisor in divisors.items():
            self.reads(**{name: divisor, f"{name}_reciprocal": np.uint64((2**64 - 1) // divisor)})

    def elementwise(self, body: str, size: int) -> Call:
        """An ElementwiseKernel, whose body runs for each `i` below `size`."""
        inputs, outputs = (
            ", ".join(f"{'raw ' * _is_array(value)}{value.dtype.name} {name}" for name, value in side.items())
            for side in (self._inputs, self._outputs)
        )
        kernel = _elementwise_kernel(inputs, outputs, body, self._name, self.preamble)
        arguments = *self._inputs.values(), *self._outputs.values()
        launch = Launch(kernel, np.False_, *arguments, size=size)
        launch.key = kernel, *((array.ndim, array.flags.c_contiguous) for array in arguments)
        # CuPy compiles such a kernel only when it is launched, so it is launched with nothing to do.
        launch.compile = partial(kernel, np.True_, *arguments, size=1)
        return launch

    def raw(self, body: str, grid: tuple[int, int], threads: int) -> Call:
        """A RawKernel, whose body sees its block: for sums that a block's threads share."""
        arguments = self._inputs | self._outputs
        parameters = ", ".join(
            f"{_RAW_TYPES[value.dtype.name]}{'*' * _is_array(value)} {name}"
            for name, value in arguments.items()
        )
        header = "#include <cuda_bf16.h>\n" if C_TYPES["bfloat16"] in parameters else ""
        signature = f'extern "C" __global__ void __launch_bounds__({threads}) {self._name}({parameters})'
        kernel = _raw_kernel(f"{header}{self.preamble}{signature} {{{body}}}\n", self._name)
        launch = Launch(kernel, grid, (threads,), tuple(arguments.values()))
        launch.key, launch.compile = kernel, kernel.compile
        return launch


def _is_array(value: Any) -> bool:
    return not isinstance(value, np.generic)


@lru_cache(maxsize=1024)
def _elementwise_kernel(inputs: str, outputs: str, body: str, name: str, preamble: str) -> Any:
    options = {"preamble": preamble, "loop_prep": "if (is_idle) return"}
    return cupy.ElementwiseKernel(f"bool is_idle, {inputs}", outputs, body, name, **options)


@lru_cache(maxsize=1024)
def _raw_kernel(code: str, name: str) -> Any:
    return cupy.RawKernel(code, name, options=("--std=c++17",))
