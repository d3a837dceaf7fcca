"""Split conformal intervals, from errors that are scaled by a small network's forecast of their size."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import stdtrit

from gpunn.data.heads import Head
from gpunn.data.rows import Dataset, Rows
from gpunn.engines.device import CPU
from gpunn.errors import warn
from gpunn.program.parameters import Array
from gpunn.tabular import recipe
from gpunn.tabular.adjustment import Trend, encoded_fields, spreads_from_centre
from gpunn.tabular.holdout import FEWEST_TO_CHOOSE
from gpunn.tabular.members import Fold, Member, Training, architecture_for
from gpunn.tabular.targets import TargetScaling
from gpunn.training.ensemble import Ensemble

FEWEST_ROWS = 100  # from which the errors' size is learned; with fewer, all rows get one width
_KEPT_ERRORS = 4000
_LEAST_SIZE = 0.1  # of the mean error: no row is that much surer than the network can know


def error_growth(ahead: Array) -> Array:
    """How the extra error of later rows grows, as a random walk's does. It is 1 at the backtest's end."""
    return np.sqrt(0.25 + 0.75 * ahead)


class Widening(NamedTuple):
    """How much wider the interval is for a row unlike the held-out ones. situations.py measures it."""

    later: Array  # each target's factor, as far past the last time as the backtest reached
    horizon: float  # how far that is, in spreads of the time
    category_inputs: list[Array]  # for each column, the inputs that are all 0 for a new category
    category_factors: Array  # (those columns, targets)
    number_inputs: Array  # each number's scaled input
    ends: Array  # (2, numbers): the least and the greatest of those in training
    slopes: Array  # (numbers, targets): the margin for each spread beyond them

    def factors(self, inputs: Array, trend: Trend | None) -> Array:
        """(rows, targets). A row in several situations gets the largest factor."""
        factors = np.ones((len(inputs), len(self.later)))
        if trend:
            ahead = np.maximum(trend.since(trend.last, inputs), 0)
            factors += (ahead > 0) * (self.later - 1) * error_growth(ahead / self.horizon)
        for places, own in zip(self.category_inputs, self.category_factors):
            if own.max() > 1:
                factors = np.maximum(factors, ~inputs[:, places].any(axis=1, keepdims=True) * own)
        return factors

    def margins(self, inputs: Array) -> Array:
        """(rows, targets). Beyond its range, a number's effect may go on, stop or turn."""
        scaled = inputs[:, self.number_inputs]
        return (
            np.abs(spreads_from_centre(scaled) - spreads_from_centre(scaled.clip(*self.ends))) @ self.slopes
        )


@dataclass(frozen=True)
class Intervals:
    noise: Ensemble | None  # from a row's prediction and inputs to the size of its error
    errors: list[Array]  # for each target, the held-out rows' errors over that size, sorted
    scaling: Array  # of the predictions, on their way into that network
    # Format version 2 has neither of these.
    deviations: Array = None  # of each target's scaled errors, for tails that they do not reach
    widening: Widening | None = None

    @cached_property
    def middles(self) -> Array:
        return np.array([np.median(errors) for errors in self.errors])

    def sizes(self, inputs: Array, outputs: Array, device: str) -> Array:
        return _sizes(self.noise, inputs, _scaled(outputs, self.scaling), device)

    def offsets(
        self, inputs: Array, outputs: Array, quantiles: Array, trend: Trend | None, device: str
    ) -> Array:
        """From the prediction to the interval's ends, (rows, targets, 2)."""
        sizes = self.sizes(trend.level(inputs) if trend else inputs, outputs, device)[:, :, None]
        if not self.widening:
            return sizes * quantiles
        middles, factors = self.middles[:, None], self.widening.factors(inputs, trend)[:, :, None]
        margins = self.widening.margins(inputs)[:, :, None] * [-1, 1]
        return sizes * (middles + factors * (quantiles - middles)) + margins

    def quantiles(self, coverage: float) -> Array:
        """(targets, 2). A new row's error is as likely to fall in any gap between the sorted ones."""
        rows, tail = min(map(len, self.errors)), (1 - coverage) / 2
        if rows < (1 if self.deviations is None else 2):
            raise ValueError(
                f"A target is known in {rows} of the held-out rows, which is too few for an interval. "
                "Fit on more rows that have it, or with X_val and y_val."
            )
        ends = np.array([np.quantile(errors, [tail, 1 - tail], method="weibull") for errors in self.errors])
        if self.deviations is not None:
            return np.array([_extended(*own, tail) for own in zip(self.errors, self.deviations, ends)])
        if (rows + 1) * tail < 1 - 1e-9:
            warn(
                f"The {rows:,} errors kept from held-out rows can vouch for a coverage of "
                f"{1 - 2 / (rows + 1):.4f} at most, not coverage={coverage}. Lower it, or fit again."
            )
        return ends

    def encode(self) -> dict[str, Any]:
        return {
            "noise": self.noise and self.noise.encode(),
            "errors": self.errors,
            "scaling": self.scaling,
            "widening": encoded_fields(self.widening),
            "deviations": self.deviations,
        }

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        noise = encoded["noise"] and Ensemble.decode(encoded["noise"], Head.of, np.float64)
        widening = encoded["widening"] and Widening(**encoded["widening"])
        return cls(noise, list(encoded["errors"]), encoded["scaling"], encoded["deviations"], widening)


def _extended(errors: Array, deviation: float, ends: Array, tail: float) -> Array:
    """Where the errors are too few to reach into so thin a tail, the wider of two guesses at it.

    One is Student's prediction interval. The other goes on from the last error with an exponential tail.
    """
    count, signs = len(errors), np.array([-1, 1])
    if (count + 1) * tail >= 1 - 1e-9:
        return ends
    student = signs * errors.mean() + deviation * np.sqrt(1 + 1 / count) * stdtrit(count - 1, 1 - tail)
    return signs * np.maximum(student, signs * ends - deviation * np.log((count + 1) * tail))


def _scaled(outputs: Array, scaling: Array) -> Array:
    return (outputs - scaling[0]) * scaling[1]


def _noise_inputs(inputs: Array, outputs: Array, width: int) -> Array:
    return np.hstack([np.arcsinh(outputs), inputs[:, : width - outputs.shape[1]]], dtype=np.float32)


def _sizes(noise: Ensemble | None, inputs: Array, outputs: Array, device: str) -> Array:
    if noise is None:
        return np.ones(outputs.shape)
    own = _noise_inputs(inputs, outputs, noise.states[0].architecture.sizes[0])
    return _LEAST_SIZE + noise.map(Ensemble.outputs, own, device)


@dataclass(frozen=True)
class Errors:
    """Rows with the model's outputs for them, and how far their targets lie from those."""

    inputs: Array
    outputs: Array
    errors: Array  # NaN for a missing target

    def for_noise(self, width: int, scaling: Array) -> Rows:
        """Errors on rows that were trained on are smaller, so each set's are brought to a mean of 1."""
        sizes = np.abs(self.errors)
        for _ in range(2):  # the first round caps outliers
            means = np.nansum(sizes, axis=0) / np.isfinite(sizes).sum(axis=0).clip(1)
            sizes = np.minimum(sizes / means.clip(1e-30), 20)
        return Rows(
            Dataset(
                _noise_inputs(self.inputs, _scaled(self.outputs, scaling), width), sizes.astype(np.float32)
            )
        )


def fit_intervals(
    trained: Errors | None,
    held_out: Errors,
    target_deviations: Array,
    scaling: Array,
    blocks: dict[str, slice],
    seed: int,
    deadline: float,
) -> Intervals:
    """The network learns from `trained` rows, so that the held-out ones are still fresh to calibrate it."""
    noise = None
    if trained and len(held_out.inputs) >= FEWEST_TO_CHOOSE:
        targets, own = trained.outputs.shape[1], recipe.noise_recipe(len(trained.inputs))
        width, scores = targets + blocks[own.last_block].stop, targets + blocks["scores"].stop
        has_missing = bool(np.isnan(trained.errors).any() or np.isnan(held_out.errors).any())
        head = Head("poisson", targets, ignores_missing=has_missing)
        member = Member(
            own, Fold(None, slice(None)), architecture_for(own, width, scores, head), seed, TargetScaling()
        )
        rows = [errors.for_noise(width, scaling) for errors in (trained, held_out)]
        Training([member], rows[0], rows[1], 0.0, CPU).run(deadline, shows=False)
        noise = Ensemble(head, [member.snapshot()], dtype=np.float64)
    scaled = held_out.errors / _sizes(noise, held_out.inputs, _scaled(held_out.outputs, scaling), "cpu")
    kept = [column[~np.isnan(column)] for column in scaled.T]
    deviations = np.array([errors.std(ddof=1) if len(errors) > 1 else 0.0 for errors in kept])
    if (
        len(scaled) < FEWEST_TO_CHOOSE
    ):  # so few may be small by luck, and do not show that a constant is worse
        deviations = np.maximum(deviations, target_deviations)
    ranks = np.arange(1, _KEPT_ERRORS + 1) / (_KEPT_ERRORS + 1)
    errors = [np.sort(e) if len(e) <= _KEPT_ERRORS else np.quantile(e, ranks) for e in kept]
    return Intervals(noise, errors, scaling, deviations)
