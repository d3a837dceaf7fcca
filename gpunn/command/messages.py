"""What the commands say on standard error: one line each time."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from gpunn.columns.errors import WAY_OUT

_MOST_WARNINGS = 10  # a long file may repeat one for each chunk, with other figures
# The library words its advice for Python. These are the same ways out, as flags.
_ADVICE = {
    WAY_OUT["number"]: "Pass --decimal . or --decimal ,",
    WAY_OUT["date"]: "Pass --dates dmy, mdy or ymd",
    "use set_params(on_drift='warn')": "pass --on-drift warn",
    "declare the column categorical": "name the column in --categorical",
    "monotonic_cst": "--increasing or --decreasing",
    "use a classifier": "pass --task classification",
    "device='cuda:N'": "--device cuda:N",
    ", or with X_val and y_val": "",
    "use time=None": "pass --time none",
    "Use loss='tweedie'": "Pass --loss tweedie",
}


def note(message: object) -> None:
    text = " ".join(line.strip() for line in str(message).splitlines())
    for advice, flag in _ADVICE.items():
        text = text.replace(advice, flag)
    print(f"gpunn: {text}", file=sys.stderr)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(names: Sequence[Any], most: int = 12) -> str:
    shown = ", ".join(repr(name)[:60] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@contextlib.contextmanager
def warnings_as_notes() -> Iterator[None]:
    seen: set[str] = set()

    def show(message: Warning | str, *where: Any, **more: Any) -> None:
        if str(message) not in seen and len(seen) <= _MOST_WARNINGS:
            seen.add(str(message))
            note(f"warning: {message}" if len(seen) <= _MOST_WARNINGS else "further warnings are not shown")

    with warnings.catch_warnings():
        warnings.simplefilter("always", UserWarning)
        warnings.showwarning = show
        yield
