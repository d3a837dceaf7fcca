"""What a task fixes in its kernels at compile time, and the kernel that is printed for it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpunn.engines.cuda.fused import tiling
from gpunn.engines.cuda.fused.stages import STYLE
from gpunn.engines.cuda.source import source, template
from gpunn.engines.task import Task
from gpunn.program.ops import Plan, Program
from gpunn.program.parameters import Layout
from gpunn.program.stack import OWN_UNITS
from gpunn.program.steps import record, training_step

STORED_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
}
CONSTANTS = ("loss_parameter", *OWN_UNITS)  # the lines of `Stack.constants`
STACK_FIELDS = 25  # of `Stack` in kernels/fused_block.cuh, 8 bytes each
RESERVED_BYTES = 256  # of shared memory, for `block_reduce`
ROW_FILES = "dropout.cuh", "gather.cuh", "softmax.cuh", "fused_rows.cuh", "fused_gather.cuh"
_HELD_INPUTS, _HELD_TARGETS = 16, 4  # values of a row in each thread's registers


@dataclass(frozen=True)
class Spec:
    """All of a task that is compiled in. Rates, strides and the numbers of rows and models are arguments."""

    program: Program
    layout: Layout
    dtype: str
    stored: tuple[str, str]  # the dtypes of the inputs and of the targets
    scaled: tuple[bool, bool]  # likewise
    labels: bool

    @classmethod
    def of(cls, task: Task) -> Spec:
        stack, data = task.stack, task.data
        return cls(
            record(training_step, stack, STYLE),
            stack.layout,
            stack.dtype.name,
            (data.X.dtype.name, data.targets.dtype.name),
            (stack.input_scaling is not None, stack.target_scaling is not None),
            data.targets.ndim == 1,
        )

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def pack(self) -> int:
        return 16 // self.itemsize

    @property
    def step_bytes(self) -> int:
        """Of a `Step`: the plan's columns and the key, in whole packs."""
        return -(-(len(Plan) + 1) // self.pack) * 16

    def input_reader(self, columns: int | None = None) -> str:
        width, stored = self.program.inputs.units, STORED_TYPES[self.stored[0]]
        return template("Reader", stored, width, columns or width, _HELD_INPUTS, self.scaled[0], False)

    def target_reader(self) -> str:
        width, stored = self.program.targets.units, STORED_TYPES[self.stored[1]]
        return template("Reader", stored, width, width, _HELD_TARGETS, self.scaled[1], self.labels)

    def source(self, tile: int, files: Iterable[str], printed: str, **constants: int) -> str:
        """The last file says where in it the printed code goes."""
        constants |= {"THREADS": tiling.THREADS, "TILE": tile}
        constants |= {"STEP_BYTES": self.step_bytes, "STACK_BYTES": 8 * STACK_FIELDS}
        lines = [f"using T = {STORED_TYPES[self.dtype]};"]
        lines += [f"constexpr int {name} = {value};" for name, value in constants.items()]
        code = source("pack.cuh", "primitives.cuh", "fused_block.cuh", "fused_product.cuh", *files)
        return "\n".join([*lines, code.replace('#include "printed"', printed)])


class PrintedKernel(NamedTuple):
    source: str
    name: str
    shared_bytes: int  # dynamic
