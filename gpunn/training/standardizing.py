"""Standardising makes training better conditioned. It does not change what the user's weights mean.

So a network's scaling can change while its function stays the same (as in PopArt; H. van Hasselt and others,
2016). A scaling is a shift and a factor for each column, (2, columns), and None stands for 0 and 1.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.data.arrays import is_sparse, to_host
from gpunn.data.heads import Head
from gpunn.data.rows import Dataset, Rows
from gpunn.data.summary import Moments, or_identity
from gpunn.program.formulas.own_losses import Loss, RowLoss
from gpunn.program.parameters import Array
from gpunn.program.state import State

# Data is badly scaled if its root mean square is beyond the first three limits, or if one column's is over
# _FAR_APART times another's standard deviation. That ratio is just beyond what 8-bit pixels can reach.
_LARGE_FEATURE, _LARGE_TARGET, _SMALL, _FAR_APART = 100.0, 1000.0, 1e-3, 256
# So is a feature whose mean is over 20, both in its own units and in standard deviations. A bias must climb
# to a target's mean in small steps, so there 20 standard deviations suffice, or 5 if the mean is over 20.
_OFF_CENTRE, _OFF_CENTRE_TARGET = 20, 5
# Targets with a smaller standard deviation drown in the initial outputs, and `tol` stops their fit early.
_NARROW_TARGET = 0.05
_SAMPLED_VALUES = 1 << 17
# Once this many rows differ from a column's usual value, its spread is known and it counts as learned.
_ENOUGH = 10
_SURPRISING, _OUTDATED = 4, 3  # in standard deviations; and the second also as a ratio of two spreads
_LARGE_MEAN = 100  # times the spread: float32 would then keep under five digits of what varies


def too_coarse_for_float32(scaling: Array) -> Array:
    """The columns in which float32's rounding error would be over a thousandth of the standard deviation."""
    mean, factor = np.zeros((2, 0)) if scaling is None else scaling
    with np.errstate(invalid="ignore"):  # a table's constant target has an infinite factor
        return np.flatnonzero(np.abs(mean) * factor * np.finfo(np.float32).eps > 1e-3)


def rescaled(state: State, inputs: Array, targets: Array, dtype: Any = np.float64) -> State:
    """The same function, with these scalings of the inputs and the targets. It is worked out in float64."""
    architecture, head = state.architecture, Head.of(state.architecture)
    layout, sizes = architecture.layout, architecture.sizes
    if architecture.encoding:  # its input scaling is its box, which no weight can make up for
        inputs = state.input_scaling
    flat = np.vstack([state.parameters, *([] if state.averaging is None else state.averaging)], dtype=float)
    for line in flat:
        values = dict(zip(layout.parameters, layout.views(line)))
        if inputs is not state.input_scaling:
            (shift, factor), new = or_identity(state.input_scaling, sizes[0]), or_identity(inputs, sizes[0])
            change = factor / new[1], (new[0] - shift) * factor  # old input = change[0] · new + change[1]
            for layer in architecture.layers:
                if (change := layer.absorb(values, *change)) is None:  # type: ignore[attr-defined]
                    break
        if targets is not state.target_scaling:
            (shift, factor), new = (or_identity(one, sizes[-1]) for one in (state.target_scaling, targets))
            last = layout.theta(line)[-1]
            if head.can_centre:
                last *= (new[1] / factor)[:, None]
                last[:, 0] += (shift - new[0]) * new[1]
            else:  # u is the logarithm of the output
                last[:, 0] += np.log(new[1] / factor)
    with np.errstate(over="ignore"):
        flat = flat.astype(dtype, copy=False)
    averaging = None if state.averaging is None else flat[1:]
    return replace(
        state, parameters=flat[0], averaging=averaging, input_scaling=inputs, target_scaling=targets
    )


def in_own_units(state: State) -> State:
    """The state with its scaling folded into the weights, which is how users see them."""
    if state.input_scaling is None and state.target_scaling is None:
        return state
    is_bounded = state.architecture.output_activation is not None  # only old files scale such targets
    return rescaled(state, None, state.target_scaling if is_bounded else None)


def needs_float64(state: State) -> bool:
    """Whether float32 would lose accuracy, because large biases have to cancel large means."""
    theta = state.architecture.layout.theta(state.parameters)
    spread = np.abs(theta[-1][:, 1:]).sum(axis=1)
    has_large_output = (np.abs(theta[-1][:, 0]) > _LARGE_MEAN * spread) & (spread > 0)
    return bool(np.abs(theta[0][:, 0]).max() > _LARGE_MEAN or has_large_output.any())


class Seen(NamedTuple):
    """Running statistics of the columns of X, followed by the targets'. A stream keeps them in its state."""

    rows: Array
    mean: Array
    variance: Array
    varied: Array  # how many rows have differed from the column's usual value
    # A value outside these bounds triggers a review. Until enough rows have varied, both are the usual value.
    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array, before: Seen | None = None) -> Seen:
        known = ~np.isnan(values)
        rows = known.sum(axis=0)
        with np.errstate(all="ignore"):
            mean = np.where(known, values, 0).sum(axis=0) / rows.clip(1)
            variance = (np.where(known, values - mean, 0) ** 2).sum(axis=0) / rows.clip(1)
        usual = np.sort(values[:31], axis=0)[known[:31].sum(axis=0) // 2 % len(values), np.arange(len(mean))]
        varied = 0
        if before:
            usual, varied = np.where(before.rows > 0, before.low, usual), before.varied
            both = before.moments() + Moments(rows, mean, variance, np.zeros(len(mean)))
            rows, mean, variance = both.weight, both.mean, both.raw_variance
        varied = varied + (known & (values != usual)).sum(axis=0)
        reach = _SURPRISING * np.sqrt(variance)
        low, high = np.where(varied < _ENOUGH, usual, [mean - reach, mean + reach])
        return cls(rows, mean, variance, varied, np.where(rows > 0, low, np.inf), high)

    def moments(self, columns: slice = slice(None), resolution: float = 0.0) -> Moments:
        mean = self.mean[columns]
        return Moments(self.rows[columns], mean, self.variance[columns], np.full(len(mean), resolution))

    def is_badly_scaled(self, features: int, sparse: bool = False) -> bool:
        sizes = np.hypot(self.mean, np.sqrt(self.variance))
        # A column that is mostly one value is measured by the rows in which it is not.
        spreads = np.sqrt(self.variance * self.rows / self.varied.clip(1))
        for part, large in ((slice(features), _LARGE_FEATURE), (slice(features, None), _LARGE_TARGET)):
            largest, known = sizes[part].max(initial=0), spreads[part][self.varied[part] >= _ENOUGH]
            is_far_apart = largest > _FAR_APART * known.min(initial=np.inf)
            is_small = (0 < largest < _SMALL or is_far_apart) and not (sparse and part.start is None)
            if largest > large or is_small:
                return True
        is_known, of_y = self.varied >= _ENOUGH, slice(features, None)
        if is_known[of_y].any() and (spreads[of_y] < _NARROW_TARGET).all():
            return True
        limits = np.full(len(spreads), np.inf) if sparse else _OFF_CENTRE * spreads.clip(1)
        sd = spreads[of_y]
        limits[of_y] = np.minimum(_OFF_CENTRE * sd, np.maximum(_OFF_CENTRE, _OFF_CENTRE_TARGET * sd))
        return bool((is_known & (np.abs(self.mean) > limits)).any())


def _values(rows: Rows, head: Head) -> Array:
    """A sample of X, and of any targets that are scaled, side by side."""
    some = rows.sample(max(16, min(1000, _SAMPLED_VALUES // rows.data.X.shape[1])))
    X = to_host(some.X).toarray() if is_sparse(some.data.X) else to_host(some.X)
    return np.hstack([X, to_host(some.targets)] if head.can_scale else [X], dtype=np.float64)


def is_badly_scaled(rows: Rows, head: Head) -> bool:
    X = rows.data.X
    # The targets' size does not tell how far a logarithm or a σ starts from where it belongs.
    is_indirect = head.objective.link or head.objective.is_for_amounts or isinstance(head.loss, RowLoss)
    if is_indirect and not is_sparse(X):
        return True
    if not is_sparse(X):
        return bool(rows.total(Seen.of(_values(rows, head)).is_badly_scaled(X.shape[1])))
    some = rows.sample(1000)  # only its largest column is checked, so that it need not be made dense
    sample = to_host(some.X)
    squares = np.bincount(sample.indices, sample.data.astype(float) ** 2, X.shape[1])
    column = Rows(Dataset(sample[:, [int(squares.argmax())]], to_host(some.targets)))
    return bool(rows.total(Seen.of(_values(column, head)).is_badly_scaled(1, sparse=True)))


def standardized(state: State, head: Head, inputs: Array, rows: Rows, is_new: bool) -> State:
    """Give the state the scalings that it lacks: `inputs` for X, and one from these rows for the targets.

    Trained layers keep their function.
    """
    inputs = inputs if state.input_scaling is None else state.input_scaling
    targets = head.scaling(rows) if state.target_scaling is None and head.can_scale else state.target_scaling
    if is_new or state.random_layers:
        state = replace(
            state, target_scaling=targets, input_scaling=inputs if is_new else state.input_scaling
        )
    if inputs is state.input_scaling and targets is state.target_scaling:
        return state
    return replace(rescaled(state, inputs, targets), optimizer=None)


def with_loss_factor(state: State, head: Head, rows: Rows, keeps_units: bool = False) -> State:
    """Set the factor of a loss that sees the data's own units: a user's, or any if `keeps_units`."""
    if state.target_scaling is None or not (keeps_units or isinstance(head.loss, Loss)):
        return state if state.loss_factor is None else replace(state, loss_factor=None)
    return replace(state, loss_factor=head.loss_factor(rows, state.target_scaling))


def begin_stream(state: State, head: Head, rows: Rows) -> State:
    """Record the first batch's statistics, so that `follow_stream` can correct them from later batches."""
    if state.input_scaling is None and is_sparse(rows.data.X):
        return state
    return _remembering(state, Seen.of(_values(rows, head)))


def awaits_spreads(state: State) -> bool:
    """Whether a stream is so young that a feature which has not varied may yet turn out to have any scale."""
    return state.seen is not None and state.progress.rows_seen < _ENOUGH


def _remembering(state: State, seen: Seen) -> State:
    if state.input_scaling is None:  # a column that has shown itself well scaled is not looked at again
        if (is_settled := seen.varied >= _ENOUGH).all():
            return replace(state, seen=None)
        seen = seen._replace(
            low=np.where(is_settled, -np.inf, seen.low), high=np.where(is_settled, np.inf, seen.high)
        )
    return replace(state, seen=np.array(seen, float))


def _is_surprising(seen: Array, rows: Rows, head: Head) -> bool:
    X, low, high = rows.data.X, seen[-2], seen[-1]
    if type(X) is not np.ndarray or type(rows.data.targets) is not np.ndarray:
        values = _values(rows, head)
    else:
        values = np.concatenate([X, rows.data.targets], axis=1) if head.can_scale else X
    return bool(np.count_nonzero((values < low) | (values > high)))


def follow_stream(state: State, head: Head, rows: Rows) -> State:
    """Before training on a batch, rescale any column whose scaling the batch shows to be far off."""
    features = state.architecture.sizes[0]
    is_alike = state.seen is not None and state.seen.shape[1] == features + head.can_scale * head.targets
    if not is_alike or not _is_surprising(state.seen, rows, head):
        return state
    before, values = Seen(*state.seen), _values(rows, head)
    # Batches within the bounds were not recorded, so count them as having the earlier statistics.
    # A target that has hardly varied is the exception, since it may have been missing from them.
    was_present = (before.varied >= _ENOUGH) | (np.arange(len(before.rows)) < features)
    before = before._replace(rows=np.maximum(before.rows, state.progress.rows_seen * was_present))
    seen = Seen.of(values, before)
    if state.input_scaling is None and not seen.is_badly_scaled(features):
        return _remembering(state, seen)

    # The function is preserved exactly only when a learned column meets an outlier. A column that has hardly
    # varied, or that drifts, keeps its weights, which suit a spread of 1 better than its old units.
    has_outlier = (np.abs(values - seen.mean) > 2 * _SURPRISING * np.sqrt(seen.variance)).any(axis=0)
    keeps_weights = (before.varied < _ENOUGH) | ~has_outlier & (state.input_scaling is not None)
    keeps_weights &= state.is_new_in_stream
    of_X, of_y = slice(features), slice(features, None)
    resolution = float(np.finfo(np.float32).eps) if rows.data.X.dtype == np.float32 else 0.0
    wanted = seen.moments(of_X, resolution).standardising()
    inputs = _revised(state.input_scaling, wanted, before.moments(of_X), keeps_weights[of_X], centres=True)
    if state.architecture.encoding:
        inputs = [state.input_scaling] * 3
    targets = [state.target_scaling] * 3
    if head.can_scale and isinstance(head.objective.terms, RowLoss):
        targets = _revised_for_rows(state, head, values[:, of_y], before, seen, keeps_weights[of_y])
    elif head.can_scale:
        wanted = head.scaling_for(seen.moments(of_y))
        centres = head.can_centre and not isinstance(head.loss, Loss)
        targets = _revised(state.target_scaling, wanted, before.moments(of_y), keeps_weights[of_y], centres)
    changes_targets, dtype = targets[2] is not state.target_scaling, state.parameters.dtype
    if changes_targets or inputs[2] is not state.input_scaling:
        state = replace(
            rescaled(state, inputs[0], targets[0]), input_scaling=inputs[1], target_scaling=targets[1]
        )
        state = rescaled(state, inputs[2], targets[2], dtype)
    if changes_targets:
        state = with_loss_factor(state, head, rows, state.loss_factor is not None)
    return _remembering(state, seen)


def _revised_for_rows(
    state: State, head: Head, values: Array, before: Seen, seen: Seen, keeps_weights: Array
) -> list[Array]:
    """As `_revised`, for a loss whose outputs are not one for each target."""
    scaling, of_y = state.target_scaling, slice(-head.targets, None)
    if head.has_spread:
        means = None if scaling is None else scaling[:, : head.targets]
        revised = _revised(
            means, seen.moments(of_y).standardising(), before.moments(of_y), keeps_weights, True
        )
        return [scaling if one is means else head.for_outputs(one) for one in revised]
    mean = np.where(seen.rows, seen.mean, np.nan)[of_y]
    sample = np.vstack([values, mean, mean + np.sqrt(seen.variance[of_y])])  # two rows stand for the earlier
    # Together those two weigh as much as the earlier rows, so one surprising row cannot pull the scaling to
    # itself. Most of the weight is on the mean, to keep the shift near it.
    earlier = before.rows[of_y].max()
    counts = np.append(np.ones(len(values)), [1 + 0.8 * earlier, 1 + 0.2 * earlier])
    wanted = head.scaling(Rows(Dataset(sample, sample), counts), otherwise=scaling)
    has_learned = np.array([float(before.varied[of_y].max() >= _ENOUGH)])
    return _revised(scaling, wanted, Moments(has_learned, *np.zeros((3, 1))), keeps_weights.all(), False)


def _revised(
    scaling: Array, wanted: Array, before: Moments, keeps_weights: Array, centres: bool
) -> list[Array]:
    """Three scalings to apply in turn. The first and third changes preserve the network's function.

    The first centres the columns that keep their weights on the earlier rows, the second changes their
    factors, and the third is the one that is wanted.
    """
    now = or_identity(scaling, wanted.shape[1])
    ratio, moved = now[1] / wanted[1], np.abs(wanted[0] - now[0]) * wanted[1]
    is_off = (scaling is None) | (np.maximum(ratio, 1 / ratio) > _OUTDATED) | (moved > _OUTDATED)
    if not is_off.any():
        return [scaling] * 3
    keeps_weights, was_absent = keeps_weights & is_off, before.weight == 0
    shift = np.where(keeps_weights & ~was_absent & centres, before.mean, now[0])
    second = np.where(keeps_weights, [np.where(was_absent, wanted[0], shift), wanted[1]], now)
    return [np.stack([shift, now[1]]), second, np.where(is_off, wanted, now)]
