"""A fitted table model, apart from scikit-learn's conventions. It never changes, so threads may share it."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from gpunn.data.arrays import on_host, to_device_of
from gpunn.layers.architecture import Array
from gpunn.storage.files import PathLike
from gpunn.tables import explaining
from gpunn.tables.encoding import Encoder
from gpunn.tables.intervals import Intervals
from gpunn.tables.mixture import Mixture
from gpunn.tables.table import Table


class Validation(NamedTuple):
    metric: str
    score: float = math.nan
    constant_score: float = math.nan
    rows: int = 0


@dataclass(frozen=True)
class TableModel:
    encoder: Encoder
    mixture: Mixture
    classes: Array
    shift: Array  # a regressor predicts shift + scale × the mixture's output
    scale: Array
    mean_inputs: Array  # of the training rows: where explanations start from
    epochs: int
    engine: str
    # A fit in progress lacks these, and so does a model of format version 1.
    validation: Validation | None = None
    importances: Array = None
    intervals: Intervals | None = None
    version1_form: dict[str, Any] | None = None

    def map(self, X: Any, owner: str, function: Callable[[Array], Array]) -> Array:
        """`function` turns each chunk of inputs into rows of the result, which ends where X lives."""
        table, result, start = Table(X), None, 0
        for inputs in self.encoder.chunks(table, owner):
            rows = function(inputs)
            if len(rows) == table.rows:
                result = rows
                continue
            if result is None:
                result = np.empty((table.rows, *rows.shape[1:]), rows.dtype)
            result[start : start + len(rows)] = rows
            start += len(rows)
        assert result is not None
        return result if on_host(X) or result.dtype.kind not in "biuf" else to_device_of(result, X)

    def shares(self, inputs: Array, chosen: Array, device: str) -> Array:
        """Each column's share of each row's `chosen` output, in the target's units."""
        shares = explaining.shares(self.mixture, self.encoder, self.mean_inputs, inputs, chosen, device)
        return shares * np.broadcast_to(self.scale, self.mixture.architecture.sizes[-1])[chosen, None]

    def to_onnx(self, path: PathLike) -> None:
        from gpunn.storage.onnx_export import add_outputs, stack_outputs
        from gpunn.storage.onnx_graph import Graph
        from gpunn.tables.onnx_nodes import encoder_nodes

        g = Graph(np.float64)
        inputs, columns = encoder_nodes(g, self.encoder)
        for name, dtype in columns:
            g.input(name, dtype)
        y = None
        for predictor, weights, width in self.mixture.stacks:
            own = g("Slice", inputs, *(np.array([n], np.int64) for n in (0, width, 1)))
            part = g.sum(g("Mul", stack_outputs(g, predictor.states, own), weights), axis=0)
            y = part if y is None else g("Add", y, part)
        assert y is not None
        if self.classes is None:
            y = g("Add", g("Mul", y, np.asarray(self.scale, float)), np.asarray(self.shift, float))
        add_outputs(g, y, self.mixture.architecture, self.classes)
        g.save(path)

    def encode(self) -> dict[str, Any]:
        """All but the classes, which are among the estimator's attributes."""
        if self.version1_form is not None:
            return self.version1_form
        return {
            "format_version": 2,
            "table": self.encoder.encode(),
            "mixture": self.mixture.encode(),
            "target": {"shift": self.shift, "scale": self.scale},
            "mean_inputs": self.mean_inputs,
            "epochs": self.epochs,
            "engine": self.engine,
            "validation": self.validation and self.validation._asdict(),
            "importances": self.importances,
            "intervals": self.intervals and self.intervals.encode(),
        }

    @classmethod
    def decode(cls, encoded: dict[str, Any], classes: Array) -> Self:
        if "ensemble" in encoded:
            return cls._decode_version1(encoded, classes)
        return cls(
            Encoder.decode(encoded["table"]),
            Mixture.decode(encoded["mixture"]),
            classes,
            encoded["target"]["shift"],
            encoded["target"]["scale"],
            encoded["mean_inputs"],
            encoded["epochs"],
            encoded["engine"],
            encoded["validation"] and Validation(**encoded["validation"]),
            encoded["importances"],
            encoded["intervals"] and Intervals.decode(encoded["intervals"]),
        )

    @classmethod
    def _decode_version1(cls, encoded: dict[str, Any], classes: Array) -> Self:
        """That holds a whole `MLPEnsembleClassifier` or `MLPEnsembleRegressor`, whose members count alike."""
        networks = [member["network"] for member in encoded["ensemble"]["members"]]
        members = [network["state"] for network in networks]
        mixture = Mixture.decode({"members": members, "weights": np.ones(len(members))})
        encoder, target = Encoder.decode(encoded["table"]), encoded.get("target", {"mean": 0, "deviation": 1})
        return cls(
            encoder,
            mixture,
            classes,
            target["mean"],
            target["deviation"],
            np.zeros(encoder.n_inputs),  # each number at its median, and no label
            max(state.progress.epochs for state in mixture.states),
            networks[0]["engine_"] or "",
            version1_form={key: encoded[key] for key in ("table", "ensemble", "target") if key in encoded},
        )
