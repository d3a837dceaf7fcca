"""Translate a PTX module into C: declarations and control flow here, instructions next door."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from .instructions import Instruction, Unsupported, c_name, literal, width

SHARED_FIRST = 1024  # keep in step with engine.c
WAITS = re.compile(r"sim_(barrier|warp|spin|active_lanes|copy_\w+)\(")
ATOMICS = re.compile(r"SIM_(GLOBAL|GENERIC), SIM_ATOMIC|sim_spin\(\);.*SIM_(GLOBAL|GENERIC)")
SHARED_SIZE = re.compile(r", (\d+), SIM_(?:SHARED|GENERIC)|\*\(u(\d+) \*\)sim_shared_store")
FUNCTION = re.compile(r"\.(entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*(?:\((.*?)\))?([^{;]*)([{;])", re.S)
VARIABLE = re.compile(
    r"\.(reg|param|local|shared|global|const)\b((?:\s*\.\w+(?:\s+\d+\b)?)*)\s+([^=]+?)\s*(?:=\s*(.*))?$", re.S
)
BUILT_IN = {
    "vprintf": "sim_printf(*(u64 *)a, *(u64 *)b);",
    "__assertfail": 'sim_fail("assertion failed: %s", *(char **)r);',
}


@dataclass
class Kernel:
    name: str
    parameters: list[Variable]
    max_threads: int
    static_shared: int = 0
    waits: bool = False
    atomics: bool = False  # it may order its own use of global memory, so races there are not looked for
    grain: int = 1  # its narrowest access to shared memory, in bytes


@dataclass
class Variable:
    space: str
    name: str
    type: str
    size: int
    align: int
    values: list[str] = field(default_factory=list)


def _variables(statement: str) -> list[Variable]:
    match = VARIABLE.search(statement)
    if match is None:
        raise Unsupported(statement)
    space, attributes, names, initial = match.groups()
    type_ = re.search(r"\.([busf]\d+(?:x2)?|bf16(?:x2)?|pred)\b", attributes)[1]
    align = re.search(r"\.align\s+(\d+)", attributes.split(".ptr")[0])
    values = re.sub(r"[{}\s]", "", initial).split(",") if initial else []
    item = max(width(type_) // 8, 1)
    found = []
    for name in re.split(r"\s*,\s*", names):
        count = math.prod(int(n) if n else len(values) for n in re.findall(r"\[(\d*)\]", name))
        bare = name.split("[")[0].strip()
        found.append(Variable(space, bare, type_, count * item, int(align[1]) if align else item, values))
    return found


def _statements(text: str, start: int):
    """Yield the braces, labels and statements of the body that opens just before `start`."""
    token = re.compile(r"\s*(?:([{}])|([\w$]+\s*:(?!:)(?!\s*\.branchtargets))|([^;]*);)")
    depth = 1
    while depth:
        match = token.match(text, start)
        start = match.end()
        depth += {"{": 1, "}": -1}.get(match[1], 0)
        yield (match[1] or match[2] or match[3]).strip(), start


class Module:
    """`source` is the C text; `kernels` and `variables` say what it exports."""

    def __init__(self, ptx: str) -> None:
        self.kernels: dict[str, Kernel] = {}
        self.variables: dict[str, int] = {}
        self.addresses: dict[str, str] = {}
        self.targets: dict[str, list[str]] = {}
        self._shared: dict[str, Variable] = {}
        self._bodies: dict[str, str] = {}
        self._out = ['#include "kernel.h"', "static u32 dynamic_shared_at;"]
        text = re.sub(
            r"//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file|version|target|address_size)\b[^\n]*",
            "",
            ptx,
            flags=re.S | re.M,
        )
        text = re.sub(r"\.section\b.*?\}", "", text, flags=re.S)
        position = 0
        while head := re.compile(r"\s*([^;{]+)").match(text, position):
            if not head[1].strip():
                break
            if re.search(r"\.(entry|func)\b", head[1]):
                position = self._function(text, FUNCTION.search(text, position))
            else:
                end = text.index(";", position)
                if ".pragma" not in head[1]:
                    self._out += map(self._declare, _variables(text[position:end]))
                position = end + 1
        for kernel in self.kernels.values():
            self._export(kernel)
        self.source = "\n".join(self._out)

    def _declare(self, variable: Variable) -> str:
        name = c_name(variable.name)
        if variable.space == "reg":
            base, _, count = variable.name.rstrip(">").partition("<")
            names = [f"{c_name(base)}{i}" for i in range(int(count))] if count else [name]
            return f"u{max(width(variable.type), 8)} {', '.join(names)};"
        if variable.space == "shared":
            self._shared[name] = variable
            self.addresses[variable.name] = f"shared_{name}" if variable.size else "dynamic_shared_at"
            return f"static u32 shared_{name};" if variable.size else ""
        self.addresses[variable.name] = f"(u64){name}"
        aligned = f"__attribute__((aligned({max(variable.align, 16)})))"
        if variable.space in ("param", "local"):
            poison = f" __builtin_memset({name}, 0xff, sizeof {name});" if variable.space == "local" else ""
            return f"u8 {name}[{variable.size or 8}] {aligned};{poison}"
        self.variables[variable.name] = variable.size
        bits = width(variable.type)
        values = (re.sub(r"generic\((.*)\)", r"\1", value) for value in variable.values)
        if any(
            c_name(value) in self._bodies or (value.startswith("_Z") and value not in self.addresses)
            for value in variable.values
        ):
            raise Unsupported(f"the function pointers in {variable.name}")
        initial = ",".join(self.addresses.get(v) or literal(v, variable.type) for v in values) or "0"
        return f"u{bits} {name}[{variable.size * 8 // bits}] {aligned} = {{{initial}}};"

    def _function(self, text: str, match: re.Match[str]) -> int:
        kind, returned, name, declared, directives, opener = match.groups()
        parameters = [
            v for p in f"{returned or ''},{declared or ''}".split(",") if p.strip() for v in _variables(p)
        ]
        names = [c_name(p.name) for p in parameters]
        self.addresses.update({p.name: f"(u64){n}" for p, n in zip(parameters, names)})
        if kind == "entry":
            limit = re.search(r"\.(?:maxntid|reqntid)([\d,\s]+)", directives)
            threads = math.prod(map(int, limit[1].split(","))) if limit else 1024
            self.kernels[name] = Kernel(name, parameters, threads)
            head = f"static void {c_name(name)}(SimThread *T, u8 **P)"
            lines = [f"u8 *{n} = P[{i}];" for i, n in enumerate(names)]
        else:
            head = f"static void {c_name(name)}({', '.join(['SimThread *T', *('u8 *' + n for n in names)])})"
            lines = []
        if opener == ";":
            if name in BUILT_IN:
                aliases = "".join(f"u8 *{a} = {n};" for a, n in zip("rab", names))
                head += f"{{ {aliases} {BUILT_IN[name]} }}"
            self._out.append(head + ";")
            return match.end()
        lines.append("u8 carry = 0;")
        frame = ""
        for statement, end in _statements(text, match.end()):  # noqa: B007 (`end` is returned below)
            if statement in ("{", "}"):
                lines.append(statement)
            elif statement.endswith(":"):
                lines.append(f"{c_name(statement[:-1].strip())}:;")
            elif ".branchtargets" in statement:
                label, targets = re.split(r"\s*:\s*\.branchtargets\s*", statement)
                self.targets[label] = re.split(r"\s*,\s*", targets)
            elif statement.startswith((".reg", ".param", ".local", ".shared")):
                for variable in _variables(statement):
                    (self._out if variable.space == "shared" else lines).append(self._declare(variable))
                    if kind == "entry" and variable.name.startswith("__local_depot"):
                        frame = c_name(variable.name)
            elif statement and not statement.startswith(".pragma"):
                lines.append(Instruction(statement, self.addresses, self.targets, frame).translate())
        self._bodies[c_name(name)] = body = "\n".join(lines)
        self._out.append(f"{head} {{\n{body}")
        return end

    def _export(self, kernel: Kernel) -> None:
        """Lay out the shared variables that this kernel reaches, and give it a public entry."""
        reached, words = [c_name(kernel.name)], set()
        for name in reached:
            words |= set(re.findall(r"\w+", self._bodies[name]))
            reached += [callee for callee in self._bodies if callee in words and callee not in reached]
        kernel.waits = any(WAITS.search(self._bodies[name]) for name in reached)
        kernel.atomics = any(ATOMICS.search(self._bodies[name]) for name in reached)
        found = (pair for name in reached for pair in SHARED_SIZE.findall(self._bodies[name]))
        widest = 2 if "W_LDMATRIX" in words else 4 if "sim_copy_async" in words else 8
        kernel.grain = min([widest, *(int(size) if size else int(bits) // 8 for size, bits in found)])
        offset, layout = 0, ""
        for name, variable in self._shared.items():
            if f"shared_{name}" in words:
                offset += -offset % variable.align
                layout += f"shared_{name} = {SHARED_FIRST + offset}; "
                offset += variable.size
        align = max([16, *(v.align for v in self._shared.values() if not v.size)])
        kernel.static_shared = offset + (-offset % align if "dynamic_shared_at" in words else 0)
        self._out.append(
            f"void entry_{reached[0]}(SimThread *T, u8 **P) {{ {layout}"
            f"dynamic_shared_at = {SHARED_FIRST + kernel.static_shared}; {reached[0]}(T, P); }}"
        )
