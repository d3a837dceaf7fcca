"""Fitting an encoder to the training rows, and their inputs, in which no row sees its own target."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtr, ndtri

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables import means, ramps, text
from gpunn.tables.columns import Columns, Labels, Numbers, Texts, is_constant
from gpunn.tables.describing import report
from gpunn.tables.drift import usual_values
from gpunn.tables.encoding import Encoder
from gpunn.tables.fitted import PARTS, Column, LabelColumn, NumberColumn, Quantity, TextColumn, without_ramps
from gpunn.tables.layout import Layout
from gpunn.tables.means import Targets as Targets

_SAMPLED_ROWS, _SAMPLED_INPUTS = 50_000, 1 << 23  # for quantiles, trees and linear models
_FILLED_ROWS = 1 << 14  # at a time
_TEXT_FOLDS = 5  # each costs a regression
_MOST_ERRORS = 8  # targets for which exact values are tried
_LARGEST = 1e300  # so that a difference cannot overflow
_SCORE_SHARES = ndtr(np.linspace(-3, 3, 25))
_DATE_PARTS = ("time", "time_of_day", "weekday", "time_of_year")


@dataclass(frozen=True)
class _Limits:
    """The most inputs of each kind that one column may have."""

    bins: int
    one_hot: int = 64
    means: int = 32
    topics: int = 32
    estimates: int = 8

    def halved(self) -> _Limits:
        at_least_one = [max(1, count // 2) for count in (self.means, self.topics, self.estimates)]
        return _Limits(self.bins // 2, self.one_hot // 2, *at_least_one)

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
    taught = _taught_rows(targets, generator)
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
    fitted = _with_value_means(fitted, columns, cross_fitted, targets, taught)
    layout = Layout(fitted)
    inputs = _inputs(layout, columns, cross_fitted, np.arange(columns.rows))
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
    reader = column.reader
    parts: dict[str, Quantity] = {}
    for name in ("value",) if reader.kind == "number" else _DATE_PARTS:
        x = PARTS[name](column.values)
        sample, is_first = _sorted_sample(x, sampled), not parts
        if is_first:
            usual = usual_values(x, sample, reader.kind, reader.unit)
        elif is_constant(sample):
            continue
        rows = taught[np.isfinite(x[taught])]
        edges = np.empty(0)
        if len(rows) and bins > 1:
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
    by_label = np.empty((len(labels), outputs), np.float32)
    cross_fitted = np.empty((len(codes), outputs), np.float32)
    for output in range(outputs):
        y = targets.values[:, output]
        by_label[:, output], cross_fitted[:, output] = means.shrunken_means(codes, len(labels), y, targets)
    # The labels seen once tell how many new rows will have a new one (Good and Turing).
    counts = np.bincount(codes, minlength=len(labels) + 2)
    is_odd = counts == 1
    is_odd[[len(labels), column.reader.read_cell(None, {})]] = True
    share = float(counts[is_odd].sum() / len(codes))
    return LabelColumn(position, column.reader, labels, one_hot, by_label, share), cross_fitted


def _fit_text(
    position: int, column: Texts, sampled: Array, targets: Targets, limits: _Limits, seed: int
) -> tuple[TextColumn, Array] | None:
    """Also gives the rows' inputs, with estimates of their targets from the other folds."""
    codes, folds = column.values, targets.fold_numbers % _TEXT_FOLDS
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


def _inputs(layout: Layout, columns: Columns, cross_fitted: dict[int, Array], rows: Array) -> Array:
    """Of these training rows, with the inputs that come from targets as the other folds give them."""
    inputs = np.empty((len(rows), len(layout.inputs)), np.float32)
    learned = [column.position for column in layout.labels + layout.texts + layout.numbers]
    for start in range(0, len(rows), _FILLED_ROWS):
        some, out = rows[start : start + _FILLED_ROWS], inputs[start : start + _FILLED_ROWS]
        numbers = np.array([columns.used[column.position].values[some] for column in layout.numbers])
        codes = np.array([columns.used[column.position].values[some] for column in layout.labels])
        layout.fill(out, numbers, codes)
        if own := [cross_fitted[position][some] for position in learned if position in cross_fitted]:
            out[:, layout.blocks["means"].start : layout.blocks["value_means"].stop] = np.hstack(own)
    return inputs


def _with_value_means(
    fitted: list[Column], columns: Columns, cross_fitted: dict[int, Array], targets: Targets, taught: Array
) -> list[Column]:
    """Also adds those inputs' values to `cross_fitted`."""
    y = targets.values[:, :_MOST_ERRORS]
    if not y.size or not len(taught) or not any(means.candidates(columns)):
        return fitted
    layout = Layout(without_ramps(fitted))
    rows = taught[: _SAMPLED_INPUTS // len(layout.inputs)]
    sample = _inputs(layout, columns, cross_fitted, rows)
    slopes, intercepts = ramps.linear_model(sample, np.nan_to_num(y[rows]), targets.weights[rows])
    errors = y - intercepts
    for rows in np.array_split(np.arange(columns.rows), columns.rows // _FILLED_ROWS + 1):
        errors[rows] -= _inputs(layout, columns, cross_fitted, rows) @ slopes
    found, result = means.value_means(columns, errors, targets), []
    for column in fitted:
        own = [(table, values) for position, table, values in found if position == column.position]
        if own and isinstance(column, NumberColumn):
            cross_fitted[column.position] = np.column_stack([values for _, values in own])
            column = replace(column, value_means=tuple(table for table, _ in own))
        result.append(column)
    return result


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
