"""Fitting an encoder to the training rows, and giving their inputs, in which no row sees its own target."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from gpunn.columns import drift, numeric, pairs, target_encoding, text
from gpunn.columns.columns import Categories, Columns, Numbers, Texts, is_constant
from gpunn.columns.encoding import Encoder
from gpunn.columns.errors import report
from gpunn.columns.fitted import PARTS, CategoryColumn, Column, NumberColumn, TextColumn
from gpunn.columns.inputs import InputLayout
from gpunn.columns.subsets import at_most
from gpunn.columns.target_encoding import Targets
from gpunn.errors import warn
from gpunn.program.parameters import Array

_SAMPLED_ROWS, _SAMPLED_INPUTS = 50_000, 1 << 23  # for quantiles, trees and linear models
_FILLED_ROWS = 1 << 14  # at a time
_TEXT_FOLDS = 5  # each costs a regression
_TEXT_SHARE = 1 / 3  # of the time until the deadline, for all text columns together
_MOST_RESIDUALS = 8  # targets for which the target encoding of exact values is tried
_DATE_PARTS = ("time", "time_of_day", "weekday", "time_of_year")

# The training rows' inputs that come from the other folds, by their block and their column's position.
CrossFitted = dict[tuple[str, int], Array]


@dataclass(frozen=True)
class _Limits:
    """The most inputs of each kind that one column may have, and the most pairs in the whole table."""

    bins: int
    one_hot: int = 64
    targets: int = 32
    topics: int = 32
    estimates: int = 8
    pairs: int = 16

    def halved(self) -> _Limits:
        targets, topics, estimates = (max(1, n // 2) for n in (self.targets, self.topics, self.estimates))
        return _Limits(self.bins // 2, self.one_hot // 2, targets, topics, estimates, self.pairs // 2)

    def inputs(self, column: Numbers | Categories | Texts, outputs: int) -> int:
        if isinstance(column, Numbers):
            return (2 + numeric.most_bins(self.bins)) * (1 if column.reader.kind == "number" else 4)
        if isinstance(column, Texts):
            return self.topics + min(outputs, self.estimates)
        one_hot = min(self.one_hot, column.common)
        is_encoded = outputs and one_hot < len(column.reader.categories)
        return one_hot + (min(outputs, self.targets) + 1 if is_encoded else 0)


def fit_encoder(
    columns: Columns,
    targets: Targets,
    bins: int = 0,
    seed: int = 0,
    deadline: float = math.inf,
    max_values: int = 1 << 27,
) -> tuple[Encoder, Array]:
    """Gives the encoder, and the rows' inputs, which hold about `max_values` numbers at most.

    `deadline` is the time of `perf_counter` at which the whole fit should end. Text is read less fully if it
    would take too much of that. One warning names the columns that may not be read as they were meant.
    """
    generator = np.random.default_rng(seed)
    limits = _limits(columns, targets.values.shape[1], bins, max_values // columns.rows)
    sampled = at_most(np.arange(columns.rows), _SAMPLED_ROWS, generator)
    taught = _taught_rows(targets, generator)
    n_texts = sum(isinstance(column, Texts) for column in columns.used.values())
    seconds_a_text = _TEXT_SHARE * (deadline - time.perf_counter()) / max(1, n_texts)
    fitted: list[Column] = []
    cross_fitted: CrossFitted = {}
    for position, column in list(columns.used.items()):
        if isinstance(column, Numbers):
            fitted.append(_fit_numbers(position, column, sampled, targets, taught, limits.bins))
        elif isinstance(column, Categories):
            categories = _fit_categories(position, column, targets, limits, cross_fitted)
            if categories.one_hot or categories.target_encoding.size:
                fitted.append(categories)
            else:
                columns.leave_out(position, "its categories are too rare to use without a target")
        elif result := _fit_text(position, column, sampled, targets, limits, seed, seconds_a_text):
            fitted.append(result[0])
            cross_fitted["text", position] = result[1]
        else:
            columns.leave_out(position, "its words seldom repeat")
    notes = report({columns.name(position): note for position, note in sorted(columns.notes.items())})
    if not fitted:
        raise ValueError(
            f"X has no column to learn from in its {columns.rows} sample(s). "
            f"Give one whose numbers, dates or categories vary.\n{notes}".strip()
        )
    if notes:
        warn(notes)
    if limits.pairs and targets.values.shape[1] and len(taught) and pairs.candidates(columns):
        _, rows, sample = _linear_inputs(fitted, columns, cross_fitted, taught)
        chosen = pairs.choose(columns, targets, rows, sample, limits.pairs, generator)
        fitted = [_with_pairs(column, chosen, columns, cross_fitted, targets) for column in fitted]
    fitted = _with_value_encodings(fitted, columns, cross_fitted, targets, taught)
    layout = InputLayout(fitted)
    inputs = _inputs(layout, columns, cross_fitted, np.arange(columns.rows))
    _scale_bins(layout, inputs, targets, taught)
    return Encoder(columns.names, columns.width, fitted, columns.left_out), inputs


def _limits(columns: Columns, outputs: int, bins: int, most_inputs: int) -> _Limits:
    limits, least_one_hot = _Limits(bins), 0 if outputs else 8
    n_pairs = len(pairs.candidates(columns)) if outputs else 0
    while limits.one_hot > least_one_hot:
        paired = min(limits.pairs, n_pairs) * (min(outputs, pairs.MOST_OUTPUTS) + 1)
        if paired + sum(limits.inputs(column, outputs) for column in columns.used.values()) <= most_inputs:
            break
        limits = limits.halved()
    return limits


def _taught_rows(targets: Targets, generator: np.random.Generator) -> Array:
    """The rows whose targets may be learned from. They are shuffled, so the first ones are a sample too."""
    rows = np.arange(len(targets.values))
    rows = rows if targets.teaches is None else rows[targets.teaches]
    if targets.values.shape[1]:
        rows = rows[~np.isnan(targets.values[rows]).all(axis=1)]
    return generator.permutation(at_most(rows, _SAMPLED_ROWS, generator))


def _fit_numbers(
    position: int, column: Numbers, sampled: Array, targets: Targets, taught: Array, bins: int
) -> NumberColumn:
    kind, parts = column.reader.kind, {}
    for name in ("value",) if kind == "number" else _DATE_PARTS:
        x = PARTS[name](column.values)
        sample, is_first = _sorted_sample(x, sampled), name in ("value", "time")
        if is_first:
            profile = drift.number_profile(x, sample, kind, getattr(column.reader, "unit", ""))
        elif is_constant(sample):
            continue
        rows = taught[np.isfinite(x[taught])]
        edges = np.empty(0)
        if len(rows) and bins > 1:
            edges = numeric.bin_edges(
                x[rows], np.nan_to_num(targets.values[rows]), targets.weights[rows], bins
            )
        parts[name] = numeric.fit_quantity(sample, is_first and profile.missing_share > 0, edges)
    return NumberColumn(position, kind, column.reader, parts, profile)


def _sorted_sample(x: Array, sampled: Array) -> Array:
    """A sample of the finite values that includes the least and the greatest."""
    finite = x[np.isfinite(x)]
    if len(finite) > _SAMPLED_ROWS:
        finite = np.append(x[sampled][np.isfinite(x[sampled])], [finite.min(), finite.max()])
    return np.sort(finite).clip(-numeric.LARGEST, numeric.LARGEST)


def _fit_categories(
    position: int, column: Categories, targets: Targets, limits: _Limits, cross_fitted: CrossFitted
) -> CategoryColumn:
    """Also adds the training rows' target encodings and counts to `cross_fitted`."""
    categories, codes = column.reader.categories, column.values
    one_hot = min(limits.one_hot, column.common)
    outputs = min(limits.targets, targets.values.shape[1]) if one_hot < len(categories) else 0
    by_category = np.empty((len(categories), outputs), np.float32)
    by_row = np.empty((len(codes), outputs), np.float32)
    for i, y in enumerate(targets.values.T[:outputs]):
        by_category[:, i], by_row[:, i] = target_encoding.shrunken_means(codes, len(categories), y, targets)
    cross_fitted["target_encoding", position], counts = by_row, None
    if outputs:
        counts, by_row = (
            one.astype(np.float32) for one in target_encoding.log_counts(codes, len(categories), targets)
        )
        cross_fitted["counts", position] = by_row[:, None]
    profile = drift.category_profile(column, targets.fold_numbers)
    return CategoryColumn(position, column.reader, categories, one_hot, by_category, profile, counts)


def _with_pairs(
    column: Column,
    chosen: list[tuple[int, int]],
    columns: Columns,
    cross_fitted: CrossFitted,
    targets: Targets,
) -> Column:
    """A pair belongs to the first of its columns. Also adds the training rows' inputs to `cross_fitted`."""
    own = [pairs.encode(columns, pair, targets) for pair in sorted(chosen) if pair[0] == column.position]
    if not own or not isinstance(column, CategoryColumn):
        return column
    cross_fitted["pairs", column.position] = np.hstack([inputs for _, inputs in own])
    return replace(column, pairs=tuple(table for table, _ in own))


def _fit_text(
    position: int, column: Texts, sampled: Array, targets: Targets, limits: _Limits, seed: int, seconds: float
) -> tuple[TextColumn, Array] | None:
    """Also gives the rows' inputs, in which the estimates of their targets come from the other folds."""
    codes, folds = column.values, targets.fold_numbers % _TEXT_FOLDS

    def texts(rows: Array) -> list[str]:
        return [column.distinct[code] for code in codes[rows]]

    most_rows, longest = text.affordable(texts(sampled[:: len(sampled) // 200 + 1]), len(codes), seconds)
    sampled = at_most(sampled, most_rows, np.random.default_rng(seed))
    terms, tf_idf = text.Terms.fit(texts(sampled), longest)
    if len(terms.buckets) < 2:
        return None
    y, weights = targets.values[sampled, : limits.estimates], targets.weights[sampled]
    topics = text.topics(tf_idf, limits.topics, seed)
    mean_row = np.asarray(tf_idf.mean(axis=0)).ravel()
    profile = drift.missing_profile(np.diff(tf_idf.indptr) == 0)

    def fitted_on(taught: Array) -> TextColumn:
        projection = np.hstack([topics, text.target_weights(tf_idf[taught], y[taught], weights[taught])])
        centre = (mean_row @ projection).astype(np.float32)
        return TextColumn(position, terms, projection, centre, topics.shape[1], profile)

    inputs = np.empty((len(codes), topics.shape[1] + y.shape[1]), np.float32)
    is_sampled = np.isin(np.arange(len(codes)), sampled)
    for fold in np.unique(folds):
        in_fold, rest = folds[sampled] == fold, np.flatnonzero((folds == fold) & ~is_sampled)
        others = fitted_on(~in_fold)
        inputs[sampled[in_fold]] = others.inputs(tf_idf[in_fold])
        for start in range(0, len(rest), _FILLED_ROWS):
            rows = rest[start : start + _FILLED_ROWS]
            inputs[rows] = others.inputs(terms.tf_idf(texts(rows)))
    return fitted_on(np.ones(len(sampled), bool)), inputs


def _inputs(layout: InputLayout, columns: Columns, cross_fitted: CrossFitted, rows: Array) -> Array:
    """The inputs of these training rows. Those that are learned from targets come from `cross_fitted`."""
    inputs = np.empty((len(rows), len(layout.inputs)), np.float32)
    for start in range(0, len(rows), _FILLED_ROWS):
        some, out = rows[start : start + _FILLED_ROWS], inputs[start : start + _FILLED_ROWS]
        numbers = np.array([columns.used[column.position].values[some] for column in layout.numbers])
        codes = np.array([columns.used[column.position].values[some] for column in layout.categories])
        layout.fill(out, numbers, codes)
        for block, keys in groupby(sorted(cross_fitted), key=lambda key: key[0]):
            out[:, layout.blocks[block]] = np.hstack([cross_fitted[key][some] for key in keys])
    return inputs


def _linear_inputs(
    fitted: list[Column], columns: Columns, cross_fitted: CrossFitted, taught: Array
) -> tuple[InputLayout, Array, Array]:
    """For a linear model of the columns so far: its layout, the rows it learns from, and their inputs."""
    layout = InputLayout([_without_bins(column) for column in fitted])
    rows = taught[: _SAMPLED_INPUTS // len(layout.inputs)]
    return layout, rows, _inputs(layout, columns, cross_fitted, rows)


def _with_value_encodings(
    fitted: list[Column], columns: Columns, cross_fitted: CrossFitted, targets: Targets, taught: Array
) -> list[Column]:
    """Also adds the training rows' values of those inputs to `cross_fitted`."""
    y = targets.values[:, :_MOST_RESIDUALS]
    if not y.size or not len(taught) or not any(target_encoding.candidates(columns)):
        return fitted
    layout, rows, sample = _linear_inputs(fitted, columns, cross_fitted, taught)
    slopes, intercepts = numeric.linear_model(sample, np.nan_to_num(y[rows]), targets.weights[rows])
    residuals = y - intercepts
    for rows in np.array_split(np.arange(columns.rows), columns.rows // _FILLED_ROWS + 1):
        residuals[rows] -= _inputs(layout, columns, cross_fitted, rows) @ slopes
    found, result = target_encoding.value_encodings(columns, residuals, targets), []
    for column in fitted:
        own = [(table, values) for position, table, values in found if position == column.position]
        if own and isinstance(column, NumberColumn):
            cross_fitted["value_encoding", column.position] = np.column_stack([values for _, values in own])
            column = replace(column, value_encodings=tuple(table for table, _ in own))
        result.append(column)
    return result


def _without_bins(column: Column) -> Column:
    if not isinstance(column, NumberColumn):
        return column
    return replace(
        column, parts={name: replace(one, edges=np.empty(0)) for name, one in column.parts.items()}
    )


def _scale_bins(layout: InputLayout, inputs: Array, targets: Targets, taught: Array) -> None:
    """Set the gain of each piecewise-linear encoding, and apply it to `inputs`."""
    quantities = [part for column in layout.numbers for part in column.parts.values() if len(part.edges) > 1]
    if not quantities or not targets.values.shape[1]:
        return
    sizes = [len(part.edges) - 1 for part in quantities]
    ends = layout.blocks["piecewise_linear"].start + np.cumsum([0, *sizes])
    rows = taught[: _SAMPLED_INPUTS // ends[0]]
    others, *own = np.split(inputs[rows], ends[:-1], axis=1)
    gains = numeric.gains(others, own, np.nan_to_num(targets.values[rows]), targets.weights[rows])
    for quantity, gain in zip(quantities, gains):
        quantity.gain = gain
    inputs[:, ends[0] :] *= np.repeat(gains, sizes).astype(np.float32)
