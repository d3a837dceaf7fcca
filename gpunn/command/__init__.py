"""The `gpunn` command.

Each command is a module here with `run(options)`, whose docstring is its help, and with
`add_arguments(parser)` if it takes any.
"""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

import gpunn
from gpunn.command import demo, fit, info, predict, tune
from gpunn.command.messages import note, warnings_as_notes

COMMANDS = {"fit": fit, "predict": predict, "demo": demo, "info": info, "tune": tune}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _fail(f"{message}. See {self.prog} --help.", 2)


def _fail(message: object, status: int = 1) -> NoReturn:
    note(f"error: {message}")
    sys.exit(status)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="gpunn", description=gpunn.__doc__)
    parser.add_argument("--version", action="version", version=gpunn.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """A user's mistake ends in one line and a status other than 0."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a column's name may not be in the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    options = _parser().parse_args(arguments)
    try:
        with warnings_as_notes():
            options.run(options)
        sys.stdout.flush()
    except KeyboardInterrupt:
        _fail("interrupted.", 130)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        _fail(f"{error.filename}: {error.strerror}." if error.filename else error)
    except ImportError as error:
        is_for_files = error.name in ("pyarrow", "python_calamine")
        _fail(f'reading a file needs {error.name}: pip install ".[files]".' if is_for_files else error)
    except (ValueError, MemoryError) as error:
        _fail(str(error) or "out of memory.")
