"""The limit: a step's multiply-adds at the processor's peak rate, which only skipping some could pass.

The peak is measured on every core at once, by a loop of fused multiply-adds that never leaves the registers.
"""

import ctypes
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding as llvm

from bench.machine import cores
from bench.products import products
from bench.workloads import Workload

CHAINS = 12  # independent sums: enough to hide the instruction's latency, and they fit in the registers
LANES = (4, 8, 16)  # the vector widths to try


def _source(lanes: int) -> str:
    """LLVM's text for `void loop(i64 turns, float* memory)`, in which each turn is CHAINS multiply-adds."""
    vector = f"<{lanes} x float>"
    multiply_add = f"{vector} @llvm.fmuladd.v{lanes}f32"

    def each(line: str) -> str:
        return "\n".join(line.replace("#", str(chain)) for chain in range(CHAINS))

    return f"""
        declare {multiply_add}({vector}, {vector}, {vector})
        define void @loop(i64 %turns, {vector}* %memory) {{
        start:
            %x = load volatile {vector}, {vector}* %memory, align 4
            {each(f"%first# = load volatile {vector}, {vector}* %memory, align 4")}
            br label %turn
        turn:
            %done = phi i64 [0, %start], [%next, %turn]
            {each(f"%sum# = phi {vector} [%first#, %start], [%new#, %turn]")}
            {each(f"%new# = call {multiply_add}({vector} %x, {vector} %x, {vector} %sum#)")}
            %next = add i64 %done, 1
            %more = icmp ult i64 %next, %turns
            br i1 %more, label %turn, label %end
        end:
            {each(f"store volatile {vector} %new#, {vector}* %memory, align 4")}
            ret void
        }}"""


class Loop:
    def __init__(self, lanes: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        processor = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
        target = llvm.Target.from_default_triple().create_target_machine(**processor)
        self._compiled = llvm.create_mcjit_compiler(llvm.parse_assembly(_source(lanes)), target)
        self._compiled.finalize_object()
        address = self._compiled.get_function_address("loop")
        self._loop = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(address)
        self._lanes = lanes

    def rate(self, turns: int) -> float:
        """One core's multiply-adds a second, at their best of five."""
        memory, seconds = (ctypes.c_float * self._lanes)(), math.inf
        for _ in range(5):
            start = time.perf_counter()
            self._loop(turns, memory)
            seconds = min(seconds, time.perf_counter() - start)
        return turns * CHAINS * self._lanes / seconds


def rates(workload: Workload, rehearse: bool) -> Iterator[float]:
    """Rows a second, again and again."""
    loops, turns = [Loop(lanes) for lanes in LANES], 1000 if rehearse else 3_000_000
    per_row = sum(count * math.prod(shape) for shape, count in products(workload).items()) / workload.batch
    with ThreadPoolExecutor(cores()) as pool:
        while True:
            yield max(sum(pool.map(loop.rate, [turns] * cores())) for loop in loops) / per_row
