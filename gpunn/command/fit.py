"""`gpunn fit`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import time
from typing import Any

import numpy as np

import gpunn
from gpunn import checks
from gpunn.command import arguments
from gpunn.command.messages import counted
from gpunn.storage.files import obstacle_to_replacing
from gpunn.storage.writing import descriptor_of

_SHOWN_COLUMNS = 10
_LOSSES = ("squared_error", "absolute_error", "huber", "poisson", "gamma", "tweedie", "quantile")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help=f"{arguments.FORMATS}, with a header")
    add("--target", required=True, metavar="COLUMN", help="the column to predict")
    add("-o", "--output", required=True, metavar="MODEL", help="the file to write: model.safetensors")
    add("--task", choices=("classification", "regression"), help="by default told from the target")
    add("--effort", choices=("fast", "balanced", "best"), default="balanced", help="default: balanced")
    add("--max-time", type=float, metavar="SECONDS", help="a limit on the time spent training")
    add("--groups", metavar="COLUMN", help="rows with one value here are held out together; it is no input")
    add("--weight", metavar="COLUMN", help="each row's weight, such as its exposure; it is no input")
    add("--time", default="auto", metavar="COLUMN", help="what orders the rows; auto (the default) or none")
    add("--loss", choices=_LOSSES, help="of a regression; default: squared_error")
    add("--tweedie-power", type=float, metavar="P", help="of --loss tweedie, between 1 and 2; default: 1.5")
    add("--quantile", type=float, help="what --loss quantile estimates; default: 0.5")
    arguments.add_columns(parser, "--drop", "columns not to learn from")
    arguments.add_columns(parser, "--categorical", "columns of categories that look like numbers or dates")
    arguments.add_columns(parser, "--increasing", "columns with which the prediction must never fall")
    arguments.add_columns(parser, "--decreasing", "columns with which it must never rise")
    add("--seed", type=int, default=0, help="default: 0")
    add("--device", default="auto", help="auto (the default), cpu, cuda or cuda:N")
    arguments.add_reading(parser)


def run(options: argparse.Namespace) -> None:
    """Train a model that predicts one column of a table from the others."""
    _check(options)
    # The report must not be mixed into a model that goes to standard output.
    with contextlib.redirect_stdout(sys.stderr if descriptor_of(options.output) == 1 else sys.stdout):
        _fit(options)


def _check(options: argparse.Namespace) -> None:
    """What can be refused before the file is read."""
    arguments.check_output(options.output, options.file)
    if obstacle := obstacle_to_replacing(options.output):
        raise ValueError(
            f"-o {options.output} is not replaced, since {obstacle}. Name a new file for the model."
        )
    if options.max_time is not None:
        checks.number("--max-time", options.max_time, closed="right")
    if options.loss and options.task == "classification":
        raise ValueError(f"--loss {options.loss} is for a regression. Leave it out, or leave out --task.")
    for flag, value, loss, ends in (
        ("--tweedie-power", options.tweedie_power, "tweedie", (1, 2)),
        ("--quantile", options.quantile, "quantile", (0, 1)),
    ):
        if value is not None:
            checks.number(flag, value, *ends, closed="neither")
            if options.loss != loss:
                raise ValueError(f"{flag} needs --loss {loss}. Pass that too, or leave it out.")
    if not 0 <= options.seed < 2**32:
        raise ValueError(f"--seed {options.seed} is not allowed. Use 0 to {2**32 - 1}.")


def _fit(options: argparse.Namespace) -> None:
    from gpunn.command.examples import read_examples

    with read_examples(options) as (X, target, groups, weights, time_column, categorical, signs):
        overrides = "" if options.task or options.loss else " (--task overrides)"
        print(f"Task: {target.task} of {target.name!r}, {target.reason}{overrides}.")
        print(f"Training on {counted(len(X), 'row')} of {counted(X.num_columns, 'column')}.", flush=True)
        estimator = gpunn.TabularClassifier if target.task == "classification" else gpunn.TabularRegressor
        model = estimator(
            effort=options.effort, max_time=options.max_time, random_state=options.seed, device=options.device
        )
        own = {name: getattr(options, name) for name in ("loss", "tweedie_power", "quantile")}
        model.set_params(
            time=time_column, **{name: value for name, value in own.items() if value is not None}
        )
        model.set_params(categorical_features=categorical or None, monotonic_cst=signs or None)
        started = time.perf_counter()
        model.fit(X, target.values, sample_weight=weights, groups=groups)
    model.save(options.output)
    print(f"Wrote {options.output} after {time.perf_counter() - started:.1f} s.")
    print(f"\n{model.summary()}\n\n{_most_important(model)}")


def _most_important(model: Any) -> str:
    shares = model.feature_importances_
    places = [place for place in np.argsort(-shares, kind="stable")[:_SHOWN_COLUMNS] if shares[place] > 0]
    lines = [f"  {shares[place]:6.1%}  {model.feature_names_in_[place]}" for place in places]
    return "\n".join(["Columns that matter most:", *(lines or ["  none"])])
