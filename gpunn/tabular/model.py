"""A fitted table model, apart from scikit-learn's conventions. It never changes, so threads may share it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from gpunn.columns.encoding import Encoder
from gpunn.columns.table import Table
from gpunn.data.arrays import on_host, to_device_of
from gpunn.data.heads import Quantities
from gpunn.data.labels import Classes
from gpunn.program.parameters import Array
from gpunn.storage.writing import PathLike
from gpunn.tabular import explaining
from gpunn.tabular.adjustment import Balance, Trend, encoded_fields
from gpunn.tabular.intervals import Intervals
from gpunn.tabular.targets import Clipped
from gpunn.training.ensemble import Ensemble


class HeldOutScore(NamedTuple):
    metric: str
    score: float = math.nan
    constant_score: float = math.nan
    rows: int = 0
    is_backtest: bool = False


class TimeChoices(NamedTuple):
    """What the backtest chose."""

    position: int  # of the time's column
    half_life: float | None  # the share of the rows, back from the latest, over which their weight halves
    trend: str = "level"  # or "linear" or "proportional"
    starts_at_last: bool = False  # else at a typical one of the recent times
    has_seasons: bool = True  # else the time of year stays at that start too


_OPTIONAL_PARTS: dict[str, Any] = {"balance": Balance, "trend": Trend, "time": TimeChoices}


@dataclass(frozen=True)
class TableModel:
    encoder: Encoder
    ensemble: Ensemble  # in float64, where rounding does not make a row's result depend on the rows beside it
    mean_inputs: Array  # of the training rows: where explanations start from
    epochs: int
    engine: str
    # A fit in progress lacks these, and so does a model of format version 1.
    validation: HeldOutScore | None = None
    importances: Array = None
    intervals: Intervals | None = None
    clipped: Sequence[Clipped] = ()
    balance: Balance | None = None
    trend: Trend | None = None
    time: TimeChoices | None = None

    def _level(self, inputs: Array) -> Array:
        """The inputs as the networks see them, where a trend accounts for the time."""
        return self.trend.level(inputs) if self.trend else inputs

    def run(self, result: Callable[[Ensemble, Array, Any], Array], inputs: Array, device: str) -> Array:
        """`result` is a method of `Ensemble`."""
        rows = self.ensemble.map(result, self._level(inputs), device)
        return (
            self.adjusted(rows.reshape(len(rows), -1), inputs).reshape(rows.shape) if self.balance else rows
        )

    def outputs(self, inputs: Array, device: str) -> Array:
        return self.run(Ensemble.outputs, inputs, device)

    def scaled_errors(self, inputs: Array, targets: Array) -> Array:
        """These rows' errors, over the size that is forecast for them; or None without intervals."""
        if not self.intervals:
            return None
        outputs = self.outputs(inputs, "cpu")
        level = self._level(inputs)
        return (targets - outputs) / self.intervals.sizes(level, outputs, "cpu")

    def adjusted(self, outputs: Array, inputs: Array) -> Array:
        """The predictions, (rows, targets), from the networks' mean outputs."""
        if not self.balance:
            return outputs
        return self.balance.apply(self.trend.follow(outputs, inputs) if self.trend else outputs)

    def map(self, X: Any, owner: str, on_drift: str, function: Callable[[Array], Array]) -> Array:
        """`function` turns each chunk of inputs into rows of the result, which ends where X lives."""
        table, result, start = Table(X), None, 0
        for inputs in self.encoder.chunks(table, owner, on_drift):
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
        level = self._level(inputs)
        shares = explaining.shares(self.ensemble, self.encoder, self.mean_inputs, level, chosen, device)
        if not self.balance:
            return shares
        start, picked = self.mean_inputs[None], (np.arange(len(inputs)), chosen)
        outputs = self.ensemble.map(Ensemble.outputs, level, device)
        if self.trend:
            gained = self.trend.follow(outputs, inputs) - outputs
            shares[:, self.encoder.sources[self.trend.place]] += gained[picked]
        # What the balance changes is spread over the columns, by the size of their shares.
        missed = (self.adjusted(outputs, inputs) - self.outputs(start, device))[picked] - shares.sum(axis=1)
        sizes = np.abs(shares)
        return shares + missed[:, None] * sizes / sizes.sum(axis=1, keepdims=True).clip(1e-300)

    def summary(self) -> str:
        lines, validation = [self.encoder.summary()], self.validation
        for column, count, low, high in self.clipped:
            which = "y" if self.ensemble.head.targets == 1 else f"column {column} of y"
            lines.append(f"{count:,} outlier(s) of {which} were clipped to the range {low:.3g} to {high:.3g}")
        if self.time:
            position, half_life, trend, *_ = self.time
            later = "stay level" if trend == "level" else f"follow a {trend} trend"
            lines.append(f"The time is {self.encoder.name(position)!r}. Later predictions {later}")
            if half_life:
                lines.append(f"Older rows weigh less: half as much for each {half_life:.0%} of the rows")
        if validation and validation.rows:
            rows = "of the latest rows, in a backtest" if validation.is_backtest else "held-out rows"
            lines.append(
                f"{validation.metric} on {validation.rows:,} {rows}: {validation.score:.4g} "
                f"(a constant scores {validation.constant_score:.4g})"
            )
        return "\n".join(lines)

    def to_onnx(self, path: PathLike) -> None:
        from gpunn.columns.onnx_nodes import encoder_nodes
        from gpunn.storage.onnx_export import add_outputs, mean_outputs
        from gpunn.storage.onnx_graph import Graph

        g = Graph(np.float64)
        inputs, columns = encoder_nodes(g, self.encoder)
        for name, dtype in columns:
            g.input(name, dtype)
        trend, width = self.trend, self.encoder.n_inputs
        y = mean_outputs(g, self.ensemble, trend.level_in_onnx(g, inputs) if trend else inputs, width)
        if self.balance:
            y = self.balance.apply_in_onnx(g, trend.follow_in_onnx(g, y, inputs) if trend else y)
        add_outputs(g, y, self.ensemble.head)
        g.save(path)

    def encode(self) -> dict[str, Any]:
        """All but the classes, which are among the estimator's attributes."""
        return {
            "table": self.encoder.encode(),
            "ensemble": self.ensemble.encode(),
            "clipped": [list(one) for one in self.clipped],
            "mean_inputs": self.mean_inputs,
            "epochs": self.epochs,
            "engine": self.engine,
            "validation": self.validation and self.validation._asdict(),
            "importances": self.importances,
            "intervals": self.intervals and self.intervals.encode(),
            **{name: encoded_fields(getattr(self, name)) for name in _OPTIONAL_PARTS},
        }

    @classmethod
    def decode(cls, encoded: dict[str, Any], classes: Array) -> Self:
        return cls(
            Encoder.decode(encoded["table"]),
            Ensemble.decode(
                encoded["ensemble"],
                Quantities.of if classes is None else partial(Classes.of, classes=classes),
                np.float64,
            ),
            encoded["mean_inputs"],
            encoded["epochs"],
            encoded["engine"],
            encoded["validation"] and HeldOutScore(**encoded["validation"]),
            encoded["importances"],
            encoded["intervals"] and Intervals.decode(encoded["intervals"]),
            [Clipped(*one) for one in encoded["clipped"]],
            **{name: kind(**encoded[name]) for name, kind in _OPTIONAL_PARTS.items() if encoded.get(name)},
        )
