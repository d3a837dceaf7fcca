"""The `gpunn` command.

Each command is a module here with `run(options)`, whose docstring is its help, and with
`add_arguments(parser)` if it takes any.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import gpunn
from gpunn.command import demo, info

COMMANDS = {"demo": demo, "info": info}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="gpunn", description=gpunn.__doc__)
    parser.add_argument("--version", action="version", version=gpunn.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.run.__doc__, description=module.run.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
    options = parser.parse_args(arguments)
    options.run(options)
