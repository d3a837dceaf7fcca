"""Split conformal intervals, from errors that are scaled by a small network's forecast of their size."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables import recipe
from gpunn.tables.members import Examples, Fold, Member, Training, architecture_for
from gpunn.tables.mixture import Mixture
from gpunn.tables.outcome import Outcome

FEWEST_ROWS = 100  # from which the errors' size is learned; with fewer, all rows get one width
_KEPT_ERRORS = 4000
_LEAST_SIZE = 0.1  # of the mean error: no row is that much surer than the network can know


@dataclass(frozen=True)
class Intervals:
    noise: Mixture | None  # from a row's prediction and inputs to the size of its error
    errors: list[Array]  # for each target, the held-out rows' errors over that size, sorted

    def offsets(self, inputs: Array, outputs: Array, quantiles: Array, device: str) -> Array:
        """From the prediction to the interval's ends, (rows, targets, 2)."""
        return _sizes(self.noise, inputs, outputs, device)[:, :, None] * quantiles

    def quantiles(self, coverage: float) -> Array:
        """(targets, 2). A new row's error is as likely to fall in any gap between the sorted ones."""
        rows, tail = min(map(len, self.errors)), (1 - coverage) / 2
        if not rows:
            raise ValueError(
                "A target was blank in every held-out row. Fit with X_val and y_val that have it."
            )
        if (rows + 1) * tail < 1 - 1e-9:
            warn(
                f"The {rows:,} errors kept from held-out rows can vouch for a coverage of "
                f"{1 - 2 / (rows + 1):.4f} at most, not coverage={coverage}. Lower it, or fit on more rows."
            )
        return np.array([np.quantile(errors, [tail, 1 - tail], method="weibull") for errors in self.errors])

    def encode(self) -> dict[str, Any]:
        return {"noise": self.noise and self.noise.encode(), "errors": self.errors}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        return cls(encoded["noise"] and Mixture.decode(encoded["noise"]), list(encoded["errors"]))


def _noise_inputs(inputs: Array, outputs: Array, width: int) -> Array:
    return np.hstack([np.arcsinh(outputs), inputs[:, : width - outputs.shape[1]]], dtype=np.float32)


def _sizes(noise: Mixture | None, inputs: Array, outputs: Array, device: str) -> Array:
    if noise is None:
        return np.ones(outputs.shape)
    return _LEAST_SIZE + noise.outputs(_noise_inputs(inputs, outputs, noise.architecture.sizes[0]), device)


@dataclass(frozen=True)
class Errors:
    """Rows with the model's outputs for them, and how far their targets lie from those."""

    inputs: Array
    outputs: Array
    errors: Array  # NaN for a blank target

    def for_noise(self, width: int) -> Examples:
        """Errors on rows that were trained on are smaller, so each set's are brought to a mean of 1."""
        sizes = np.abs(self.errors)
        for _ in range(2):  # the first round caps wild errors
            means = np.nansum(sizes, axis=0) / np.isfinite(sizes).sum(axis=0).clip(1)
            sizes = np.minimum(sizes / means.clip(1e-30), 20)
        return Examples(_noise_inputs(self.inputs, self.outputs, width), sizes.astype(np.float32), None)


def fit_intervals(
    trained: Errors | None,
    held_out: Errors,
    blocks: dict[str, slice],
    seed: int,
    deadline: float,
    device: str,
) -> Intervals:
    """The network learns from `trained` rows, so that the held-out ones are still fresh to calibrate it."""
    noise = None
    if trained:
        targets, design = trained.outputs.shape[1], recipe.noise_design(len(trained.inputs))
        width, scores = targets + blocks[design.last_block].stop, targets + blocks["scores"].stop
        blanks = bool(np.isnan(trained.errors).any() or np.isnan(held_out.errors).any())
        architecture = architecture_for(design, width, scores, Outcome("poisson", targets), blanks)
        member = Member(design, Fold(None, slice(None)), architecture, seed)
        training = Training([member], trained.for_noise(width), held_out.for_noise(width), 0.0, device)
        training.run(deadline, shows=False)
        noise = Mixture([member.snapshot()])
    scaled = held_out.errors / _sizes(noise, held_out.inputs, held_out.outputs, device)
    kept = [column[~np.isnan(column)] for column in scaled.T]
    ranks = np.arange(1, _KEPT_ERRORS + 1) / (_KEPT_ERRORS + 1)
    return Intervals(noise, [np.sort(e) if len(e) <= _KEPT_ERRORS else np.quantile(e, ranks) for e in kept])
