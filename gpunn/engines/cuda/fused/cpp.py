"""Pieces of C++ as text."""

from __future__ import annotations

from collections.abc import Iterable


def template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def struct(name: str, members: Iterable[str]) -> str:
    return "\n".join([f"struct {name} {{", *indented(members), "};\n"])
