"""Fitting an encoder to the training rows, and their inputs, in which no row sees its own target."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables import ramps, text
from gpunn.tables.columns import Columns, Labels, Numbers, Texts, is_constant
from gpunn.tables.describing import report
from gpunn.tables.drift import usual_values
from gpunn.tables.encoding import Encoder
from gpunn.tables.fitted import PARTS, Column, LabelColumn, NumberColumn, Quantity, TextColumn
from gpunn.tables.layout import Layout

_SAMPLED_ROWS, _SAMPLED_INPUTS = 50_000, 1 << 23  # for quantiles, trees and linear models
_FILLED_ROWS = 1 << 14  # at a time
_PRIOR_ROWS = 10  # a label's mean target is pulled towards the overall mean, as if by so many rows
_LARGEST = 1e300  # so that a difference cannot overflow
_SCORE_SHARES = ndtr(np.linspace(-3, 3, 25))
_DATE_PARTS = ("time", "time_of_day", "weekday", "time_of_year")


@dataclass(frozen=True)
class Targets:
    """What the encoder may learn from y."""

    values: Array  # (rows, outputs), centred and of a scale near 1. Nothing is learned from a NaN.
    weights: Array  # that average 1
    folds: Array  # a row's inputs draw only on the targets of other folds
    teaches: Array = None  # the rows whose targets may shape the ramps, if not all

    @classmethod
    def none(cls, rows: int) -> Self:
        return cls(np.empty((rows, 0)), np.ones(rows), np.zeros(rows, np.intp))


@dataclass(frozen=True)
class _Limits:
    """The most inputs of each kind that one column may have."""

    bins: int
    one_hot: int = 64
    means: int = 32
    topics: int = 32
    estimates: int = 8

    def halved(self) -> _Limits:
        means, topics, estimates = (max(1, n // 2) for n in (self.means, self.topics, self.estimates))
        return _Limits(self.bins // 2, self.one_hot // 2, means, topics, estimates)

    def inputs(self, column: Numbers | Labels | Texts, outputs: int) -> int:
        if isinstance(column, Numbers):
            return (2 + ramps.most_ramps(self.bins)) * (1 if column.reader.kind == "number" else 4)
        if isinstance(column, Texts):
            return self.topics + min(outputs, self.estimates)
        one_hot = min(self.one_hot, column.common)
        return one_hot + (min(outputs, self.means) if one_hot < len(column.reader.labels) else 0)


def fit_encoder(
    columns: Columns, targets: Targets, bins: int = 0, seed: int = 0, max_values: int = 1 << 27
) -> tuple[Encoder, Array]:
    """Also gives the rows' inputs, about `max_values` at most. One warning names the doubtful readings."""
    generator = np.random.default_rng(seed)
    limits = _limits(columns, targets.values.shape[1], bins, max_values // columns.rows)
    sampled = _sample(np.arange(columns.rows), generator)
    taught = _taught_rows(targets, generator) if limits.bins > 1 else sampled[:0]
    fitted: list[Column] = []
    cross_fitted: dict[int, Array] = {}
    for position, column in list(columns.used.items()):
        if isinstance(column, Numbers):
            fitted.append(_fit_numbers(position, column, sampled, targets, taught, limits.bins))
        elif isinstance(column, Labels):
            labels, cross_fitted[position] = _fit_labels(position, column, targets, limits)
            if labels.one_hot or labels.means.size:
                fitted.append(labels)
            else:
                columns.leave_out(position, "its labels are too rare to use without a target")
        elif result := _fit_text(position, column, sampled, targets, limits, seed):
            fitted.append(result[0])
            cross_fitted[position] = result[1]
        else:
            columns.leave_out(position, "its words seldom repeat")
    notes = report(columns.notes, columns.name)
    if not fitted:
        raise ValueError(
            f"X has no column to learn from in its {columns.rows} sample(s). "
            f"Give one whose numbers, dates or labels vary.\n{notes}".strip()
        )
    if notes:
        warn(notes)
    layout = Layout(fitted)
    inputs = _training_inputs(layout, columns, cross_fitted)
    _weigh_ramps(layout, inputs, targets, taught)
    return Encoder(columns.names, columns.width, fitted, columns.left_out), inputs


def _limits(columns: Columns, outputs: int, bins: int, most_inputs: int) -> _Limits:
    limits, least_one_hot = _Limits(bins), 0 if outputs else 8
    while limits.one_hot > least_one_hot:
        if sum(limits.inputs(column, outputs) for column in columns.used.values()) <= most_inputs:
            break
        limits = limits.halved()
    return limits


def _sample(rows: Array, generator: np.random.Generator) -> Array:
    return (
        rows if len(rows) <= _SAMPLED_ROWS else np.sort(generator.choice(rows, _SAMPLED_ROWS, replace=False))
    )


def _taught_rows(targets: Targets, generator: np.random.Generator) -> Array:
    """In random order, so that the first of them are a sample too."""
    rows = np.arange(len(targets.values))
    rows = rows if targets.teaches is None else rows[targets.teaches]
    if targets.values.shape[1]:
        rows = rows[~np.isnan(targets.values[rows]).all(axis=1)]
    return generator.permutation(_sample(rows, generator))


def _fit_numbers(
    position: int, column: Numbers, sampled: Array, targets: Targets, taught: Array, bins: int
) -> NumberColumn:
    reader, parts = column.reader, {}
    for name in ("value",) if reader.kind == "number" else _DATE_PARTS:
        x = PARTS[name](column.values)
        sample, is_first = _sorted_sample(x, sampled), not parts
        if is_first:
            usual = usual_values(x, sample, reader.kind, reader.unit)
        elif is_constant(sample):
            continue
        rows = taught[np.isfinite(x[taught])]
        edges = np.empty(0)
        if len(rows):
            known = np.nan_to_num(targets.values[rows])
            edges = ramps.edges(x[rows].clip(-_LARGEST, _LARGEST), known, targets.weights[rows], bins)
        marks_blanks = is_first and usual.blank_share > 0
        parts[name] = Quantity(*_centre_and_spread(sample), *_normal_scores(sample), marks_blanks, edges)
    return NumberColumn(position, reader.kind, reader, parts, usual)


def _sorted_sample(x: Array, sampled: Array) -> Array:
    """Of the finite values, with the least and the greatest, which a sample might miss."""
    finite = x[np.isfinite(x)]
    if len(finite) > _SAMPLED_ROWS:
        finite = np.append(x[sampled][np.isfinite(x[sampled])], [finite.min(), finite.max()])
    return np.sort(finite).clip(-_LARGEST, _LARGEST)


def _centre_and_spread(sample: Array) -> tuple[float, float]:
    low, centre, high = np.interp(np.array([0.25, 0.5, 0.75]) * (len(sample) - 1), range(len(sample)), sample)
    if high > low:
        return float(centre), float(high - low)
    away = np.abs(sample[sample != centre] - centre)  # most values are the same
    return float(centre), float(np.median(away)) if len(away) else 1.0


def _normal_scores(sample: Array) -> tuple[Array, Array]:
    """Points of the curve that makes x normal. It turns a skewed size into something like its logarithm."""
    nearest = np.rint(_SCORE_SHARES * (len(sample) - 1)).astype(np.intp)
    quantiles, which = np.unique(sample[nearest], return_inverse=True)
    return quantiles, ndtri(np.bincount(which, _SCORE_SHARES) / np.bincount(which))


def _fit_labels(
    position: int, column: Labels, targets: Targets, limits: _Limits
) -> tuple[LabelColumn, Array]:
    """Also gives each row's mean targets, from the other folds."""
    labels, codes = column.reader.labels, column.values
    one_hot = min(limits.one_hot, column.common)
    outputs = min(limits.means, targets.values.shape[1]) if one_hot < len(labels) else 0
    means = np.empty((len(labels), outputs), np.float32)
    cross_fitted = np.empty((len(codes), outputs), np.float32)
    for output in range(outputs):
        means[:, output], cross_fitted[:, output] = _mean_targets(codes, len(labels), targets, output)
    # The labels seen once tell how many new rows will have a new one (Good and Turing).
    counts = np.bincount(codes, minlength=len(labels) + 2)
    is_odd = counts == 1
    is_odd[[len(labels), column.reader.read_cell(None, {})]] = True
    share = float(counts[is_odd].sum() / len(codes))
    return LabelColumn(position, column.reader, labels, one_hot, means, share), cross_fitted


def _mean_targets(codes: Array, labels: int, targets: Targets, output: int) -> tuple[Array, Array]:
    """For each label, from all rows; and for each row, from the other folds."""
    y = targets.values[:, output]
    weights = np.where(np.isnan(y), 0, targets.weights)
    folds = np.unique(targets.folds, return_inverse=True)[1]
    shape, cells = (folds.max() + 1, labels + 2), folds * (labels + 2) + codes
    counts = np.bincount(cells, weights, shape[0] * shape[1]).reshape(shape)
    sums = np.bincount(cells, weights * np.nan_to_num(y), shape[0] * shape[1]).reshape(shape)

    def shrunken(sums: Array, counts: Array) -> Array:
        """As distances from the overall mean, which is what a new label gets."""
        overall = sums.sum(axis=-1, keepdims=True) / np.maximum(counts.sum(axis=-1, keepdims=True), 1e-9)
        means = (sums - counts * overall) / (counts + _PRIOR_ROWS)
        means[..., labels:] = 0
        return means

    all_sums, all_counts = sums.sum(axis=0), counts.sum(axis=0)
    return shrunken(all_sums, all_counts)[:labels], shrunken(all_sums - sums, all_counts - counts).take(cells)


def _fit_text(
    position: int, column: Texts, sampled: Array, targets: Targets, limits: _Limits, seed: int
) -> tuple[TextColumn, Array] | None:
    """Also gives the rows' inputs, with estimates of their targets from the other folds."""
    codes, folds = column.values, targets.folds
    texts = [column.distinct[code] for code in codes[sampled]]
    terms = text.Terms.fit(texts)
    if len(terms.buckets) < 2:
        return None
    weighed = terms.weigh(texts)
    y, weights = targets.values[sampled, : limits.estimates], targets.weights[sampled]
    topics = text.topics(weighed, limits.topics, seed)
    mean_row = np.asarray(weighed.mean(axis=0)).ravel()
    unknown_share = float(np.mean(np.diff(weighed.indptr) == 0))

    def fitted_on(taught: Array) -> TextColumn:
        projection = np.hstack([topics, text.target_weights(weighed[taught], y[taught], weights[taught])])
        centre = (mean_row @ projection).astype(np.float32)
        return TextColumn(position, terms, projection, centre, topics.shape[1], unknown_share)

    inputs = np.empty((len(codes), topics.shape[1] + y.shape[1]), np.float32)
    for fold in np.unique(folds):
        others, rows = fitted_on(folds[sampled] != fold), np.flatnonzero(folds == fold)
        for chunk in np.array_split(rows, len(rows) // _FILLED_ROWS + 1):
            if len(sampled) == len(codes):
                inputs[chunk] = others.inputs(weighed[chunk])
            else:
                inputs[chunk] = others.inputs(terms.weigh([column.distinct[code] for code in codes[chunk]]))
    return fitted_on(np.ones(len(sampled), bool)), inputs


def _training_inputs(layout: Layout, columns: Columns, cross_fitted: dict[int, Array]) -> Array:
    inputs = np.empty((columns.rows, len(layout.inputs)), np.float32)
    for start in range(0, columns.rows, _FILLED_ROWS):
        rows = slice(start, start + _FILLED_ROWS)
        numbers = np.array([columns.used[column.position].values[rows] for column in layout.numbers])
        codes = np.array([columns.used[column.position].values[rows] for column in layout.labels])
        layout.fill(inputs[rows], numbers, codes)
    start = layout.blocks["means"].start
    for column in (*layout.labels, *layout.texts):
        own = cross_fitted.pop(column.position)
        inputs[:, start : start + own.shape[1]] = own
        start += own.shape[1]
    return inputs


def _weigh_ramps(layout: Layout, inputs: Array, targets: Targets, taught: Array) -> None:
    """Set each quantity's gain, and apply it to `inputs`."""
    quantities = [part for column in layout.numbers for part in column.parts.values() if len(part.edges) > 1]
    if not quantities or not targets.values.shape[1]:
        return
    ends = layout.blocks["ramps"].start + np.cumsum([0, *(len(part.edges) - 1 for part in quantities)])
    rows = taught[: _SAMPLED_INPUTS // ends[0]]
    others, *own = np.split(inputs[rows], ends[:-1], axis=1)
    gains = ramps.gains(others, own, np.nan_to_num(targets.values[rows]), targets.weights[rows])
    for quantity, gain in zip(quantities, gains):
        quantity.gain = gain
    inputs[:, ends[0] :] *= np.repeat(gains, np.diff(ends)).astype(np.float32)
