"""A table model's targets: the outliers among them, their scaling, and what the encoder learns from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpunn.data.heads import Head
from gpunn.data.rows import Dataset, Rows
from gpunn.data.summary import column_moments
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.parameters import Array

_MOST_TAUGHT = 32  # classes or targets that the encoder learns from
_FAR = 20  # times as far from the median as 97% of the targets: such a target must not set a scale
# An outlier is clipped only if it lies so many times as far from the median as any of the others, which a
# heavy tail does not do, and if no more than this share of the targets do so.
_GAP, _MOST_CLIPPED = 10, 0.01
_FEWEST_OTHERS = 10  # that differ from the median


class Clipped(NamedTuple):
    """The outliers of one column of y."""

    column: int
    outliers: int
    low: float
    high: float


def clip_outliers(y: Array, weights: Array) -> tuple[Array, list[Clipped]]:
    """Clip the few values that lie far beyond all the others and hold most of the weighted variance."""
    clipped = []
    for number, column in enumerate(y.T):
        rows = np.flatnonzero(~np.isnan(column))
        distances = np.abs(column[rows] - np.median(column[rows])) if len(rows) else np.empty(0)
        most = min(max(1, int(_MOST_CLIPPED * len(rows))), int(np.count_nonzero(distances)) - _FEWEST_OTHERS)
        if most < 1:
            continue
        farthest = np.sort(np.partition(distances, -most - 1)[-most - 1 :])
        squares = (distances / farthest[-1]) ** 2 * (1 if weights is None else weights[rows])
        for gap in np.flatnonzero(farthest[1:] > _GAP * farthest[:-1])[:1]:
            is_outlier = distances > farthest[gap]
            if squares[is_outlier].sum() > squares.sum() / 2:
                others = column[rows[~is_outlier]]
                clipped.append(
                    Clipped(number, int(is_outlier.sum()), float(others.min()), float(others.max()))
                )
    y = y.copy() if clipped else y
    for one in clipped:
        y[:, one.column] = y[:, one.column].clip(one.low, one.high)
    return y, clipped


def _usual_range(y: Array) -> tuple[Array, Array]:
    low, high = np.full(y.shape[1], -np.inf), np.full(y.shape[1], np.inf)
    for number, column in enumerate(y.T):
        column = column[~np.isnan(column)]
        median = np.median(column)
        if len(distances := np.abs(column[column != median] - median)):
            reach = _FAR * np.quantile(distances, 0.97, method="lower")
            low[number], high[number] = median - reach, median + reach
    return low, high


class TargetScaling(NamedTuple):
    for_training: Array = None  # a `State`'s `target_scaling`
    for_predicting: Array = None  # a constant target has an infinite factor here, so it is predicted exactly
    loss_factor: float | None = None

    @classmethod
    def of(cls, head: Head, y: Array, weights: Array) -> TargetScaling:
        if not head.can_scale:
            return cls()
        if not head.estimates_mean:  # such a loss withstands outliers, and so must its scale
            low, high = _usual_range(y)
            y = np.where((y < low) | (y > high), np.nan, y)
        rows = Rows(Dataset(y, y), weights)
        scaling, moments = head.scaling(rows), rows.moments(y)
        if isinstance(head.loss, Loss):
            return cls(scaling, scaling, head.loss_factor(rows, scaling))
        is_constant = (moments.variance == 0) & (scaling[0] == moments.mean)
        return cls(scaling, np.stack([scaling[0], np.where(is_constant, np.inf, scaling[1])]))

    def seen_by_loss(self, values: Array) -> Array:
        """Targets or outputs, (rows, K), in the units that the loss gets them in."""
        if self.for_training is None or self.loss_factor is not None:
            return values
        return (values - self.for_training[0]) * self.for_training[1]

    def best_constant(self, head: Head, targets: Array, weights: Array) -> tuple[Array, Array]:
        """Its u, from which the networks' biases start, and its outputs."""
        u = head.best_constant(self.seen_by_loss(targets), weights)
        if self.loss_factor is not None:
            return (u - self.for_training[0]) * self.for_training[1], head.predict_from(u[None])[0]
        outputs = head.activate(u[None, :, None])[0, :, 0]
        return u, outputs if self.for_training is None else outputs / self.for_predicting[
            1
        ] + self.for_predicting[0]


def for_encoder(head: Head, targets: Array, weights: Array) -> Array:
    """A few centred columns of a scale near 1, which no outlier sways."""
    if targets.ndim == 1:
        columns = targets[:, None] == np.argsort(-np.bincount(targets), kind="stable")[:_MOST_TAUGHT]
    else:
        columns = targets[:, :_MOST_TAUGHT]
    columns = columns.clip(*_usual_range(columns)) if head.can_scale else columns
    shift, factor = column_moments(columns, weights).standardising()
    return ((columns - shift) * factor).astype(np.float32)
