"""Fitting an encoder alone. Nothing in the tests that use this trains a network."""

import numpy as np
import pandas as pd
import pytest

from gpunn.columns.columns import read_columns
from gpunn.columns.fitting import fit_encoder
from gpunn.columns.table import Table
from gpunn.columns.target_encoding import Targets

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


def inputs(encoder, frame, on_drift="error"):
    return encoder.transform(frame, "the model", on_drift)


def one(column):
    return pd.DataFrame({"c": column})


def values(frame, position=0):
    """A column's numbers, or its dates in seconds, as fit reads them."""
    return read_columns(Table(frame)).used[position].values


def seconds(days):
    return days.to_numpy("M8[s]").astype(float)


def with_missing(values, missing=None):
    return [missing if row % 9 == 0 else value for row, value in enumerate(values)]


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


def run_onnx(encoder, feed, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from gpunn.columns.onnx_nodes import encoder_nodes
    from gpunn.storage.onnx_graph import Graph

    g = Graph(np.float64)
    result, declared = encoder_nodes(g, encoder)
    for name, dtype in declared:
        g.input(name, dtype)
    g.output(result, "inputs", np.float32, encoder.n_inputs)
    g.save(tmp_path / "encoder.onnx")
    feed = {name: np.array(feed[name], dtype) for name, dtype in declared}
    return onnxruntime.InferenceSession(tmp_path / "encoder.onnx").run(None, feed)[0]
