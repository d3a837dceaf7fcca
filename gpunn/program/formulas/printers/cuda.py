"""A formula as CUDA C++, in the functions of kernels/primitives.cuh."""

from __future__ import annotations

from gpunn.program.formulas.formula import Formula


def device_function(formula: Formula, name: str) -> str:
    """`template <class T> void name(T input, …, T& output, …)`, with a statement for each node."""
    inputs = [f"T v{number}" for number in range(formula.inputs)]
    outputs = [f"T& out{number}" for number in range(len(formula.outputs))]
    lines = [f"template <class T> __device__ __forceinline__ void {name}({', '.join(inputs + outputs)}) {{"]
    for number, (op, args, constant) in enumerate(formula.nodes[formula.inputs :], formula.inputs):
        arguments = ", ".join(f"v{arg}" for arg in args)
        value = f"T({float(constant)!r})" if op == "constant" else f"primitive::{op}({arguments})"
        lines.append(f"    const T v{number} = {value};")
    lines += [f"    out{number} = v{node};" for number, node in enumerate(formula.outputs)]
    return "\n".join([*lines, "}\n"])
