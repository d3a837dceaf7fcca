"""`gpunn predict`."""

from __future__ import annotations

import argparse
from typing import Any

import gpunn
from gpunn import checks
from gpunn.command import arguments
from gpunn.command.messages import counted, note


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="what gpunn fit wrote, or a saved TabularClassifier or TabularRegressor")
    add("file", help=f"{arguments.FORMATS}, with the columns that the model was fitted on")
    add("-o", "--output", metavar="FILE", help=".csv, .tsv, .parquet or .jsonl; by default CSV is printed")
    arguments.add_columns(parser, "--keep", "columns to copy into the output")
    add("--probabilities", action="store_true", help="add each class's probability")
    add(
        "--interval",
        nargs="?",
        type=float,
        const=0.9,
        metavar="COVERAGE",
        help="add bounds that hold this share of the true quantities (0.9 if left out)",
    )
    add(
        "--on-drift",
        choices=("error", "warn"),
        help="if a column has changed as a whole since fit; by default error, or as the model was saved",
    )
    arguments.add_reading(parser)


def run(options: argparse.Namespace) -> None:
    """Predict each row of a table, in order. The file may be larger than memory."""
    from gpunn.command.output import check_table_output, write_table
    from gpunn.command.predictions import predict_file

    arguments.check_output(options.output, options.file, options.model)
    check_table_output(options.output)
    model = gpunn.load(options.model)
    _check(model, options)
    if options.on_drift:
        model.set_params(on_drift=options.on_drift)
    with predict_file(model, options) as (chunks, rows):
        write_table(options.output, chunks)
    if options.output is not None:
        note(f"wrote {counted(rows, 'row')} to {options.output}")


def _check(model: Any, options: argparse.Namespace) -> None:
    if not isinstance(model, gpunn.TabularClassifier | gpunn.TabularRegressor):
        raise ValueError(
            f"{options.model} holds a {type(model).__name__}, which takes numbers and not a table. "
            "Make a model with gpunn fit."
        )
    classifies = isinstance(model, gpunn.TabularClassifier)
    if options.probabilities and not classifies:
        raise ValueError(
            f"--probabilities is for classes, and {options.model} gives a quantity. Use --interval."
        )
    if options.interval is not None:
        if classifies:
            raise ValueError(
                f"--interval is for a quantity, and {options.model} gives classes. Use --probabilities."
            )
        checks.number("--interval", options.interval, 0, 1, closed="neither")
