"""A head is everything about a model's outputs: its targets, its loss, its predictions and its score.

No code outside the heads and the losses themselves knows a particular loss. Here u is the last layer's
values, (M, K, B), and `outputs` are what the loss's activation makes of u, in the data's own units.
"""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from gpunn.data import loss_scaling
from gpunn.data.arrays import is_sparse, namespace, to_device_of, to_host
from gpunn.data.reading import as_numbers, check_finite, check_length
from gpunn.data.rows import Rows
from gpunn.data.summary import Moments, column_moments, or_identity
from gpunn.program.architecture import Architecture, target_columns
from gpunn.program.formulas.activations import Activation
from gpunn.program.formulas.losses import Objective, objective_of
from gpunn.program.formulas.outputs import EXP, SIGMOID, SOFTMAX, Output
from gpunn.program.formulas.own_losses import Loss, RowLoss
from gpunn.program.parameters import Array

_TINY = 1e-12
_FEW_ROWS = 10  # too few to show a loss's usual slope
_ROUNDED_SUM = 0.02  # how far a row of rounded probabilities may be from adding up to 1


@dataclass(frozen=True, eq=False)
class Head:
    """The head of a `Network`, which predicts its outputs as they are."""

    loss: str | Loss
    outputs: int
    loss_parameter: float | tuple[float, ...] = 0.0
    output_activation: str | Activation | None = None
    ignores_missing: bool = False

    @classmethod
    def of(cls, architecture: Architecture, **more: Any) -> Self:
        shared = {name: getattr(architecture, name) for name in _SHARED}
        return cls(outputs=architecture.sizes[-1], **shared, **more)

    def on(self, architecture: Architecture) -> Architecture:
        """The architecture with its head replaced by this one."""
        shared = {name: getattr(self, name) for name in _SHARED}
        return replace(architecture, sizes=(*architecture.sizes[:-1], self.outputs), **shared)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.loss)

    @cached_property
    def output(self) -> Output:
        return self.objective.output

    @cached_property
    def targets(self) -> int:
        """The number of target columns, which may differ from the number of outputs."""
        return target_columns(self.loss, self.loss_parameter, self.outputs)

    @cached_property
    def predicted(self) -> int:
        """The columns of a prediction."""
        return link.width(self.outputs) if (link := self.objective.link) else self.outputs

    @property
    def has_spread(self) -> bool:
        """Whether the outputs are the targets' means, and then each target's log σ."""
        return self.loss == "gaussian"

    @cached_property
    def quantile_ranks(self) -> list[int] | None:
        """With a list of quantiles, each one's place in ascending order."""
        quantiles = self.loss_parameter
        return np.argsort(np.argsort(quantiles)).tolist() if isinstance(quantiles, tuple) else None

    # Reading targets

    def read(self, T: Any, rows: int, dtype: np.dtype[Any], name: str) -> tuple[Array, Array]:
        """Returns the targets, and a mask of the rows that have none (None if every row has one).

        Class labels come back as int32, (rows,). Other targets are numbers, (rows, targets).
        """
        T = as_numbers(name, T.toarray() if is_sparse(T) else T)
        check_length(name, T, rows)
        check_targets_finite(name, T, dtype, self.ignores_missing)
        empty = empty_rows(T) if self.ignores_missing else None
        is_column = T.shape[1:] in ((), (1,))
        if self.objective.classifies and is_column and (self.outputs > 1 or self.output is SOFTMAX):
            labels = self._labels(name, known_or_zero(T).reshape(rows))
            if empty is None:
                return labels, None
            one_hot = labels[:, None] == namespace(T).arange(self.outputs)
            return one_hot & ~np.isnan(T).reshape(rows, 1), empty
        if self.quantile_ranks and T.shape[1:] == (self.outputs,):
            T = self._shared_column(name, T)
        if (T.shape[1:] or (1,)) != (self.targets,):
            cause = f"the network has {self.outputs} outputs"
            cause = f"{self.loss!r} has targets={self.targets}" if isinstance(self.loss, RowLoss) else cause
            raise ValueError(f"{name} has shape {T.shape}, but {cause}. Give {(rows, self.targets)}.")
        self.check_range(name, T := T.reshape(rows, -1))
        # Under softmax a target of 0 adds nothing. The other losses look for NaN themselves.
        return known_or_zero(T) if self.output is SOFTMAX else T, empty

    def _labels(self, name: str, labels: Array) -> Array:
        wrong = (labels < 0) | (labels > np.int64(self.outputs - 1))
        wrong = wrong | (labels != namespace(labels).floor(labels)) if labels.dtype.kind == "f" else wrong
        if wrong.any():
            row = int(wrong.argmax())
            two = " For two classes on one unit, use loss='binary_cross_entropy'." * (self.outputs == 1)
            raise ValueError(
                f"{name} holds the label {labels[row].item()!r} at row {row}. With {self.outputs} outputs, "
                f"labels are whole numbers from 0 to {self.outputs - 1}.{two} "
                "For a regression, use loss='squared_error'."
            )
        return labels.astype(np.int32)

    def _shared_column(self, name: str, T: Array) -> Array:
        known = known_or_zero(T)
        if (known != known[:, :1]).any():
            raise ValueError(
                f"{name} has columns that differ, but quantile={list(self.loss_parameter)} estimates "  # type: ignore[arg-type]
                "quantiles of one target. Give one column, or give one quantile for all the columns."
            )
        return T[:, :1].copy()

    def check_range(self, name: str, targets: Array) -> None:
        if self.output not in (EXP, SIGMOID, SOFTMAX):
            return
        known, highest = known_or_zero(targets), np.inf if self.output is EXP else 1
        advice = " For a regression, use loss='squared_error'." * self.objective.classifies
        for value in (float(known.min()), float(known.max())):
            if not 0 <= value <= highest:
                allowed = "from 0 to 1" if highest == 1 else "of 0 or more"
                raise ValueError(
                    f"{name} holds {value:g}, but loss={self.loss!r} needs targets {allowed}.{advice}"
                )
        if self.loss == "gamma" and (targets == 0).any():
            raise ValueError(f"{name} holds 0, but loss='gamma' needs targets above 0. Use loss='tweedie'.")
        if self.output is SOFTMAX:
            sums = known.sum(axis=1, dtype=np.float64)
            is_whole = (sums > 0) & ~np.isnan(targets).any(axis=1)
            if (wrong := (sums > 1 + _ROUNDED_SUM) | (is_whole & (sums < 1 - _ROUNDED_SUM))).any():
                row = int(wrong.argmax())
                raise ValueError(
                    f"Row {row} of {name} adds up to {float(sums[row]):g}, but loss={self.loss!r} needs "
                    f"probabilities that add up to 1. For multilabel targets, use "
                    f"loss='binary_cross_entropy'.{advice}"
                )

    def check_loss(self, targets: Array) -> None:
        """A user's derivative may be right near 0 and wrong at the size of these targets."""
        if isinstance(self.loss, Loss):
            self.loss._check_on(to_host(targets))

    # Scaling the targets

    @cached_property
    def can_scale(self) -> bool:
        """Classes are not scaled, nor are targets that an output activation bounds."""
        return not self.objective.classifies and self.output_activation is None

    @property
    def can_centre(self) -> bool:
        return self.output is not EXP

    @property
    def has_threshold(self) -> bool:
        """Whether the loss has a parameter that is measured in the targets' units."""
        return self.loss == "huber"

    def scaling(self, rows: Rows, otherwise: Array = None) -> Array:
        """The shift and factor, (2, outputs), that bring the last layer's values to a size near 1."""
        if isinstance(self.loss, RowLoss):
            found = loss_scaling.for_row_loss(self.loss, *_sample(rows))
            if count := rows.total(int(found is not None)):
                return rows.total(np.zeros((2, self.outputs)) if found is None else found) / count
            return or_identity(otherwise, self.outputs)
        if isinstance(self.loss, Loss):
            return rows.total(loss_scaling.for_loss(self._terms, *_sample(rows))) / rows.total(1)
        return self.scaling_for(rows.moments(rows.data.targets))

    def scaling_for(self, moments: Moments) -> Array:
        if isinstance(self.loss, Loss):
            return loss_scaling.from_moments(self._terms, moments.mean, np.sqrt(moments.variance))
        scaling = moments.standardising()
        if not self.can_centre:  # counts are only brought to a mean of 1
            scaling = np.stack([np.zeros_like(scaling[0]), 1 / np.where(scaling[0] > 0, scaling[0], 1)])
        return self.for_outputs(scaling)

    def for_outputs(self, scaling: Array) -> Array:
        """The outputs' scaling that goes with this one of the targets, for a built-in loss."""
        if self.has_spread:  # scaling a target shifts its log σ
            return np.hstack([scaling, [-np.log(scaling[1]), np.ones(self.targets)]])
        return scaling.repeat(self.outputs // self.targets, axis=1)

    def for_predictions(self, scaling: Array) -> Array:
        """About the predictions' shift and factor, from the outputs'."""
        if scaling is None or not self.objective.link:
            return scaling
        low, middle, high = self.predict_from(scaling[0] + np.array([[-1], [0], [1]]) / scaling[1])
        spread = np.fmin(np.abs(high - middle), np.abs(middle - low))
        return np.stack([middle, 1 / np.where(spread > 0, spread, 1)])

    def loss_factor(self, rows: Rows, scaling: Array) -> float:
        """For a loss that sees the data's own units: the factor that gives it a slope near 1 in u."""
        targets, _ = _sample(rows)
        u = np.broadcast_to(scaling[0], (len(targets), self.outputs))
        if rows.total(len(targets)) < _FEW_ROWS:  # they may all lie at the shift, where there is no slope
            u, targets = np.vstack([u - 1 / scaling[1], u + 1 / scaling[1]]), np.vstack([targets, targets])
        slopes = np.abs(self._terms(u, targets)[1])
        slopes = np.broadcast_to(slopes / scaling[1], (len(targets), self.outputs))
        known = slopes[np.isfinite(slopes) & (isinstance(self.loss, RowLoss) or ~np.isnan(targets))]
        total, count = rows.total(np.array([known.sum(), len(known)]))
        return float(count / total) if 0 < total < np.inf else 1.0

    @property
    def reported_share(self) -> float:
        """scikit-learn reports its squared error as the mean over the outputs, but trains on the sum."""
        return 1 / self.outputs if self.loss == "half_squared_error" else 1.0

    # Predicting

    def activate(self, u: Array) -> Array:
        """Quantiles that cross are sorted."""
        y = self.output.value(u)
        return y if self.quantile_ranks is None else namespace(y).sort(y, axis=1)[:, self.quantile_ranks]

    def pull_back(self, u: Array, output: Any) -> Array:
        """The gradient with respect to u of one output of `activate`, given by one index or one per row."""
        xp = namespace(u)
        units = xp.arange(u.shape[1])[:, None]
        pick = xp.broadcast_to(units == output, u.shape).astype(u.dtype)
        if self.quantile_ranks is not None:
            sources = xp.argsort(u, axis=1)[:, self.quantile_ranks]
            pick = (units == (sources * pick).sum(axis=1, keepdims=True)).astype(u.dtype)
        return self.output.slope(self.output.value(u), pick)

    def predict_from(self, outputs: Array) -> Array:
        """What a loss's `prediction` makes of outputs in the data's own units, which lie along axis 1."""
        with np.errstate(all="ignore"):
            return link.apply(outputs) if (link := self.objective.link) else outputs

    def predictions(self, outputs: Array) -> Array:
        """What `predict` returns for outputs of shape (K, B)."""
        return outputs.T

    # Scoring

    def score_terms(self, rows: Rows) -> tuple[float, Array]:
        """The score of a perfect model, and what each output's mean squared error or loss takes from it."""
        if self.objective.is_scored_by_loss:
            return 0.0, np.ones(1)
        moments = rows.moments(rows.data.targets[:, : self.predicted])
        scored = moments.weight > 0  # a target may be missing from every row
        if self.quantile_ranks:
            scored = np.arange(self.outputs) == self.middle_quantile
        variance = scored * moments.variance * (moments.weight / rows.total_weight)
        if self.objective.is_for_amounts:
            targets = to_host(rows.data.targets)
            null = self._terms(np.log(moments.mean.clip(_TINY)), targets.astype(np.float64))[0]
            null = rows.moments(to_device_of(null, rows.data.targets)).mean
            variance = (variance > 0) * null * (moments.weight / rows.total_weight)
        # A target that is constant scores 0, as in scikit-learn.
        scale = np.divide(1, scored.sum() * variance, out=np.zeros_like(variance), where=variance > 0)
        return np.count_nonzero(variance) / scored.sum(), scale

    @property
    def score_degree(self) -> float:
        """The error in the score grows as this power of the targets' unit."""
        return {"gamma": 0, "tweedie": 2 - float(np.max(self.loss_parameter))}.get(str(self.loss), 2)

    @property
    def middle_quantile(self) -> int:
        """The output that stands for a list of quantiles in the score: the one nearest to the median."""
        return int(np.argmin(np.abs(np.subtract(self.loss_parameter, 0.5))))

    def mean_loss(self, outputs: Array, targets: Array, weights: Array) -> float:
        """The mean loss of an ensemble's averaged outputs, (rows, K), for which there is no u."""
        if self.output is SOFTMAX:
            losses = -np.log(outputs[np.arange(len(targets)), targets] + _TINY)
        elif self.output is SIGMOID:
            losses = -np.log(np.where(targets, outputs, 1 - outputs).clip(_TINY)).sum(axis=1)
        else:
            u = np.log(outputs.clip(_TINY)) if self.output is EXP else outputs
            u = self.objective.link.inverse(u) if self.objective.link else u
            losses = np.where(np.isnan(targets), 0, self._terms(u, targets)[0]).sum(axis=1)
        return float(np.average(losses, weights=weights))

    def best_constant(self, targets: Array, weights: Array) -> Array:
        """The u, (outputs,), of the constant prediction with the lowest loss."""
        if self.output is SOFTMAX:
            totals = np.bincount(targets, weights, self.outputs)
            return np.log((totals / totals.sum()).clip(1e-6))
        if not self.estimates_mean:
            return np.array(
                [loss_scaling.best_constant(self._terms, column, weights) for column in targets.T]
            )
        mean = column_moments(targets, weights).mean
        if self.output is SIGMOID:
            return np.log(mean.clip(1e-6) / (1 - mean).clip(1e-6))
        return np.log(mean.clip(1e-6)) if self.output is EXP else mean

    @property
    def estimates_mean(self) -> bool:
        return self.output in (EXP, SIGMOID) or self.loss in ("squared_error", "half_squared_error")

    def _terms(self, u: Array, t: Array) -> tuple[Array, ...]:
        terms: Any = self.objective.terms
        if isinstance(terms, RowLoss):
            return loss_scaling.row_terms(terms, u, t)
        with np.errstate(all="ignore"):
            return tuple(terms(u, t, *([self.loss_parameter] if self.loss_parameter else [])))


_SHARED = [item.name for item in fields(Head) if item.name != "outputs"]  # also fields of `Architecture`


class Quantities(Head):
    """The head of a regressor."""

    @property
    def metric(self) -> str:
        """The name of `suited_score`."""
        has_own = self.output is EXP or self.loss in ("absolute_error", "quantile")
        return f"d2_{self.loss}" if has_own else "r2"

    @classmethod
    def named(cls, loss: str | Loss, parameter: Any, columns: int, **options: Any) -> Self:
        """The head for a y with this many columns. As in scikit-learn, the squared error is halved."""
        if isinstance(parameter, tuple) and columns > 1:
            raise ValueError(
                f"quantile={list(parameter)} needs one column of y, not {columns}. "
                "Fit a model for each column, or give one quantile."
            )
        if isinstance(loss, RowLoss) and columns != loss._targets:
            raise ValueError(
                f"y has {columns} columns, but {loss!r} has targets={loss._targets}. Give as many."
            )
        per_block, targets = objective_of(loss).blocks
        outputs = len(parameter) if isinstance(parameter, tuple) else columns // targets * per_block
        return cls("half_squared_error" if loss == "squared_error" else loss, outputs, parameter, **options)

    def predictions(self, outputs: Array) -> Array:
        return outputs[0] if len(outputs) == 1 else outputs.T

    def suited_score(self, truth: Array, guess: Array, sample_weight: Array = None) -> float:
        """D², the share of the best constant's loss that is explained; or R², if `metric` says so."""
        return self.score(truth, guess, sample_weight, self.metric != "r2")

    def _explained(self, t: Array, guess: Array, sample_weight: Array) -> float:
        self.check_range("y", t)
        if self.estimates_mean:
            best = np.average(t, weights=sample_weight)
        else:
            best = np.quantile(t, self.loss_parameter or 0.5, method="inverted_cdf", weights=sample_weight)
        unit = np.abs(t).max() or 1  # D² does not depend on it, and `mean_loss` clips what is tiny
        loss, null = (
            self.mean_loss(y[:, None] / unit, t[:, None] / unit, sample_weight)
            for y in (guess.astype(np.float64), np.full(len(t), best))
        )
        return 1 - loss / null if np.ptp(t) and null > 0 else 0.0

    def score(self, truth: Array, guess: Array, weights: Array, by_loss: bool = False) -> float:
        """R² or D², averaged over the targets, each on the rows that have it; or else minus the mean loss."""
        from sklearn.metrics import r2_score

        by_loss = by_loss or self.objective.is_for_amounts
        function = self._explained if by_loss else r2_score
        guess = guess.reshape(len(guess), -1)
        guess = guess[:, [self.middle_quantile]] if self.quantile_ranks else guess
        truth = truth.reshape(len(truth), -1)
        if isinstance(self.loss, RowLoss):
            self.named(self.loss, 0.0, truth.shape[1])  # which checks the columns
            if self.objective.is_scored_by_loss:
                losses = np.where(np.isnan(truth).any(axis=1), 0, self._terms(guess, truth)[0][:, 0])
                return -float(np.average(losses, weights=weights))
            truth, guess = truth[:, : self.predicted], guess[:, : self.targets]
        if truth.shape != guess.shape:
            raise ValueError(f"y has {truth.shape[1]} columns, but the model predicts {guess.shape[1]}.")
        if not by_loss and not np.isnan(truth).any():
            return float(r2_score(truth, guess, sample_weight=weights))
        scores = [
            function(t[known], g[known], sample_weight=None if weights is None else weights[known])
            for t, g, known in zip(truth.T, guess.T, ~np.isnan(truth.T))
            if known.any()
        ]
        if not scores:
            raise ValueError("Every target of y is missing, so there is nothing to score.")
        return float(np.mean(scores))


def _sample(rows: Rows) -> tuple[Array, Array]:
    """The targets and weights of a sample of the rows with nonzero weight, on the host."""
    some = rows.sample(loss_scaling.SAMPLED_ROWS)
    return to_host(some.targets).astype(np.float64), some.weights


def known_or_zero(targets: Array) -> Array:
    if targets.dtype.kind != "f" or not np.isnan(targets.min()):
        return targets
    return namespace(targets).where(np.isnan(targets), 0, targets)


def check_targets_finite(name: str, targets: Array, dtype: np.dtype[Any], ignores_missing: bool) -> None:
    advice = "Drop such rows, or pass missing_targets='ignore'."
    check_finite(name, known_or_zero(targets) if ignores_missing else targets, dtype, nan_advice=advice)


def empty_rows(targets: Array) -> Array:
    """A host mask of the rows whose targets are all NaN, or None if there are no such rows."""
    if targets.dtype.kind != "f":
        return None
    empty = to_host(np.isnan(targets).reshape(len(targets), -1).all(axis=1))
    return empty if empty.any() else None


def without_weight(weights: Array, empty: Array) -> Array:
    return weights if empty is None else np.where(empty, 0.0, 1.0 if weights is None else weights)
