"""The CUDA C++ of kernels/, put together as NVRTC takes it."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from pathlib import Path

from gpunn.engines.task import Walk
from gpunn.program.ops import Plan, Setting, Total

_PACKAGE = Path(__file__).parents[2]
_FOLDER = _PACKAGE / "_kernels" if (_PACKAGE / "_kernels").is_dir() else _PACKAGE.parent / "kernels"

C_TYPES = {"float32": "float", "float64": "double", "bfloat16": "__nv_bfloat16"}


def _columns() -> str:
    """The tables' columns as constants such as PLAN_RATE and PLAN_COLUMNS, so that they are stated once."""
    lines = []
    for table in (Plan, Setting, Total, Walk):
        numbers = {**{column.name: column.value for column in table}, "COLUMNS": len(table)}
        lines += [f"constexpr int {table.__name__.upper()}_{name} = {n};\n" for name, n in numbers.items()]
    return "".join(lines)


@cache
def source(*files: str) -> str:
    """Joined as text rather than included, so that CuPy's cache sees every change."""
    return _columns() + "\n".join((_FOLDER / name).read_text(encoding="utf-8") for name in files)


def template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def struct(name: str, members: Iterable[str]) -> str:
    return "\n".join([f"struct {name} {{", *indented(members), "};\n"])
