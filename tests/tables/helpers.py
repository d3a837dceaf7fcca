"""Fitting an encoder alone. Nothing in the tests that use this trains a network."""

import numpy as np
import pandas as pd

from gpunn.tables.columns import read_columns
from gpunn.tables.fitting import Targets, fit_encoder
from gpunn.tables.table import Table

ROWS = 200
X = np.random.default_rng(0).normal(size=ROWS).round(3)
WHOLE = np.arange(ROWS) % 40
DAYS = pd.date_range("2023-01-01", periods=ROWS, freq="31h")


def fit(frame, y=None, bins=8, folds=None, teaches=None, **options):
    """The encoder and the training rows' inputs. By default the target is noise."""
    columns = read_columns(Table(frame))
    y = np.random.default_rng(1).normal(size=columns.rows) if y is None else y
    folds = np.random.default_rng(2).integers(5, size=columns.rows) if folds is None else folds
    targets = Targets(y.reshape(columns.rows, -1), np.ones(columns.rows), folds, teaches)
    return fit_encoder(columns, targets, bins, **options)


def inputs(encoder, frame):
    return encoder.transform(frame, "the model")


def one(column):
    return pd.DataFrame({"c": column})


def with_blanks(values, blank=None):
    return [blank if row % 9 == 0 else value for row, value in enumerate(values)]


def shops(rows=1500, seed=0):
    """A column of each kind but text, and a target that gives them every block of inputs."""
    rng, effects = np.random.default_rng(seed), np.random.default_rng(9).normal(size=400)
    shop, route, day = (rng.integers(count, size=rows) for count in (100, 30, 50))
    frame = pd.DataFrame(
        {
            "size": np.where(rng.random(rows) < 0.1, np.nan, rng.lognormal(size=rows)),
            "shop": [f"Shop{code}" for code in shop],
            "sold": pd.Timestamp("1968-02-01") + pd.to_timedelta(day * 24 + shop % 24, "h"),
            "route": route / 10,
            "town": rng.choice(np.array(["Oslo", "Malmö", None]), rows),
            "new": rng.random(rows) < 0.5,
        }
    )
    return frame, (effects[shop] + effects[100 + route] + effects[200 + day]) / 2
