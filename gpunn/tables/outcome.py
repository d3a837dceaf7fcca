"""What a table model predicts: its loss, and the way between y and what the members learn."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpunn.data.summary import column_moments
from gpunn.errors import warn
from gpunn.formulas.formula import Formula
from gpunn.formulas.losses import Loss, objective_of
from gpunn.layers.architecture import Array

_MOST_TAUGHT = 32  # classes or targets that the encoder learns from
_SAMPLED_ROWS = 2000  # for a best constant that has no closed form
_WILD = 20  # times as far from the median as 97% of the targets
_TINY = 1e-12


@dataclass(frozen=True)
class Outcome:
    """`targets` are class numbers (rows,) for a softmax, else (rows, outputs), with NaN for a blank."""

    loss: str | Loss
    outputs: int
    loss_parameter: float = 0.0
    classes: Array = None
    shift: Array = 0.0  # a regressor predicts shift + scale × the members' output
    scale: Array = 1.0

    @property
    def is_multilabel(self) -> bool:
        return self.loss == "binary_cross_entropy" and self.outputs > 1

    def class_numbers(self, targets: Array) -> Array:
        """None unless each row has one class."""
        return None if self.classes is None or self.is_multilabel else targets.ravel().astype(np.intp)

    def scaled(self, y: Array) -> Array:
        """A regressor's targets. A user's loss gets them in their own units."""
        if isinstance(self.loss, Loss):
            return y.astype(np.float32)
        return ((y - self.shift) / np.where(self.scale > 0, self.scale, 1)).astype(np.float32)

    def activate(self, logits: Array) -> Array:
        """The members' outputs; both are (rows, outputs)."""
        return objective_of(self.loss).output.value(logits.astype(np.float64))

    def mean_loss(self, outputs: Array, targets: Array, weights: Array) -> float:
        if self.loss == "cross_entropy":
            losses = -np.log(outputs[np.arange(len(targets)), targets] + _TINY)
        elif self.loss == "binary_cross_entropy":
            losses = -np.log(np.where(targets, outputs, 1 - outputs).clip(_TINY)).sum(axis=1)
        else:
            u = np.log(outputs.clip(_TINY)) if self.loss == "poisson" else outputs
            losses = np.where(np.isnan(targets), 0, self._terms(u, targets)).sum(axis=1)
        return float(np.average(losses, weights=weights))

    def _terms(self, u: Array, t: Array) -> Array:
        terms: Any = objective_of(self.loss).terms
        with np.errstate(all="ignore"):
            return terms(u, t, *([self.loss_parameter] if self.loss_parameter else []))[0]

    def best_logits(self, targets: Array, weights: Array) -> Array:
        """Of the best constant prediction, (outputs,). The members start from it."""
        if self.loss == "cross_entropy":
            totals = np.bincount(targets, weights, self.outputs)
            return np.log((totals / totals.sum()).clip(1e-6))
        if self.loss not in ("half_squared_error", "poisson", "binary_cross_entropy"):
            return np.array([self._best_constant(column, weights) for column in targets.T])
        mean = column_moments(targets, weights).mean
        if self.loss == "binary_cross_entropy":
            return np.log(mean.clip(1e-6) / (1 - mean).clip(1e-6))
        return np.log(mean.clip(1e-6)) if self.loss == "poisson" else mean

    def _best_constant(self, t: Array, weights: Array = None) -> float:
        """Sought among the targets, and among the logarithms and log odds that u may stand for."""
        rows = np.flatnonzero(~np.isnan(t))
        rows = rows[:: 1 + len(rows) // _SAMPLED_ROWS]
        t, weights = t[rows].astype(np.float64), None if weights is None else weights[rows] + _TINY
        candidates = np.union1d(np.quantile(t, np.linspace(0, 1, 33)), np.arange(-30, 30))
        for _ in range(3):
            losses = np.average(self._terms(candidates[:, None], t), axis=1, weights=weights)
            best = int(np.where(np.isfinite(losses), losses, np.inf).argmin())
            constant, last = candidates[best], len(candidates) - 1
            candidates = np.linspace(candidates[max(0, best - 1)], candidates[min(last, best + 1)], 17)
        return float(constant)

    def for_encoder(self, targets: Array, weights: Array) -> Array:
        """A few centred columns of a scale near 1, which no wild target sways."""
        if self.loss == "cross_entropy":
            columns = targets[:, None] == np.argsort(-np.bincount(targets), kind="stable")[:_MOST_TAUGHT]
        else:
            columns = targets[:, :_MOST_TAUGHT]
        columns = columns.astype(np.float32)
        if self.classes is None:
            columns = columns.clip(*_usual_range(columns))
        shift, factor = column_moments(columns, weights).standardising().astype(np.float32)
        return (columns - shift) * factor


def of_quantities(loss: str | Loss, parameter: float, y: Array, weights: Array) -> Outcome:
    """`y` is (rows, outputs). A constant target gets the scale 0, so it is predicted exactly."""
    if isinstance(loss, Loss):
        return _of_users_loss(loss, y)
    if loss == "poisson":  # counts must stay positive, so they are only brought to a mean of 1
        return Outcome(loss, y.shape[1], shift=np.zeros(y.shape[1]), scale=column_moments(y, weights).mean)
    if loss == "squared_error":
        loss = "half_squared_error"
    else:  # the other losses withstand wild targets, and so must their scale
        y = _without_wild(y)
    moments = column_moments(y, weights)
    return Outcome(loss, y.shape[1], parameter, shift=moments.mean, scale=np.sqrt(moments.variance))


def _of_users_loss(loss: Loss, y: Array) -> Outcome:
    """Its u may be in any units. They are found from how far the best constant moves for the high targets."""
    plain, t = Outcome(loss, y.shape[1]), _without_wild(y).ravel()
    t = t[~np.isnan(t)]
    shift, high = plain._best_constant(t), t[t > t.mean()]
    scale = abs(plain._best_constant(high) - shift) if len(high) else 1.0
    # A scale near 1 needs no change; nor do log odds, whose best value for the high targets is infinite.
    if not scale or 0.25 <= scale <= 4 or np.isin(t, (0, 1)).all():
        return plain
    with np.errstate(all="ignore"):
        slope = float(np.abs(loss(np.full_like(t, shift), t)[1]).mean())
    slope = slope if 0 < slope < np.inf else 1.0

    def rescaled(u: Any, t: Any) -> tuple[Any, Any]:
        term, delta = loss(shift + scale * u, t)
        return term / (scale * slope), delta / slope

    return replace(plain, loss=Loss._around(loss.name, Formula.trace(rescaled, 2)), shift=shift, scale=scale)


def _usual_range(y: Array) -> tuple[Array, Array]:
    """Each column's bounds, beyond which a target is wild."""
    low, high = np.full(y.shape[1], -np.inf), np.full(y.shape[1], np.inf)
    for number, column in enumerate(y.T):
        column = column[~np.isnan(column)]
        median = np.median(column)
        if len(distances := np.abs(column[column != median] - median)):
            reach = _WILD * np.quantile(distances, 0.97, method="lower")
            low[number], high[number] = median - reach, median + reach
    return low.astype(y.dtype), high.astype(y.dtype)


def _without_wild(y: Array) -> Array:
    low, high = _usual_range(y)
    return np.where((y < low) | (y > high), np.nan, y)


def warn_of_wild_targets(y: Array, row_numbers: Array) -> None:
    """Where a few far targets make up most of the squared error."""
    distances = np.nan_to_num(np.abs(y - np.nanmedian(y, axis=0)))
    squares = (distances / distances.max(axis=0).clip(1e-300)) ** 2
    wild = np.isnan(_without_wild(y)) & ~np.isnan(y)
    for column in np.flatnonzero((squares * wild).sum(axis=0) > squares.sum(axis=0) / 2)[:1]:
        row, usual = distances[:, column].argmax(), y[~wild[:, column], column]
        warn(
            f"{'y' if y.shape[1] == 1 else f'Column {column} of y'} has {wild[:, column].sum()} wild "
            f"value(s), such as {y[row, column]:g} at row {row_numbers[row]}, where the others lie from "
            f"{np.nanmin(usual):g} to {np.nanmax(usual):g}. They will outweigh all the other rows. Drop or "
            "mend them if they are mistakes; else use loss='huber' or 'absolute_error', or fit on log(y)."
        )
