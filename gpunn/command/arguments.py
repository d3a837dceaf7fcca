"""The arguments that `gpunn fit` and `gpunn predict` share. They are defined without importing PyArrow."""

from __future__ import annotations

import argparse
import os
import stat
import sys

from gpunn.storage.writing import descriptor_of, is_stream, obstacle_to_writing

FORMATS = "CSV, TSV, Parquet, JSON lines or a workbook"


def add_columns(parser: argparse.ArgumentParser, flag: str, purpose: str) -> None:
    parser.add_argument(flag, nargs="+", action="extend", default=[], metavar="COLUMN", help=purpose)


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("if the file could be read in more than one way").add_argument
    add("--sheet", metavar="NAME", help="of a workbook")
    add("--separator", help="between a row's cells, such as ';' or tab")
    add("--encoding", help="of a text file that is not UTF-8, such as cp1252 or utf-16")
    add("--header", action=argparse.BooleanOptionalAction, help="whether the first row names the columns")
    add("--decimal", choices=(".", ","), metavar="MARK", help=". or , if 1,234 could be either")
    add("--dates", choices=("dmy", "mdy", "ymd"), help="if 01/02/2024 could be either")


def check_output(path: str | None, *inputs: str) -> None:
    """Before any work is done. No `path` means standard output."""
    name = "Standard output" if path is None else f"-o {path}"
    for source in inputs:
        if _is_same_file(path, source):
            raise ValueError(f"{name} would overwrite the input {source}. Name another file.")
        if path and os.path.realpath(path).startswith(os.path.join(os.path.realpath(source), "")):
            raise ValueError(f"{name} is inside the input {source}. Name a file elsewhere.")
    if path is not None and not is_stream(path) and (obstacle := obstacle_to_writing(path)):
        raise ValueError(f"{name} cannot be written: {obstacle}. Name a writable file in an existing folder.")


def _is_same_file(path: str | None, source: str) -> bool:
    """However the two are spelled or linked. A terminal or a socket may well be both input and output."""
    try:
        descriptor = sys.stdout.fileno() if path is None else descriptor_of(path)
        output = os.stat(os.path.realpath(path or "") if descriptor is None else descriptor)
        return stat.S_ISREG(output.st_mode) and os.path.samestat(output, os.stat(source))
    except OSError:
        return False
