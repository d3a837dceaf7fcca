"""Learned waves for each feature (after Gorishniy and others): x becomes [s ⊙ x; g ⊙ cos(2π(w x + b))]."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpunn.layers.backprop import Backward, Tensor
from gpunn.layers.parameters import Array, Parameter, Start

if TYPE_CHECKING:
    from gpunn.engines.recorder import Recorder


class Embedding:
    def __init__(self, features: int, waves: int, embedded: int, rate: float) -> None:
        """The first `embedded` features get waves. Wave j of feature f is number j · embedded + f."""
        count = (waves * embedded, 1)

        def frequencies(start: Start) -> Array:
            return start.generator.normal(0, start.embedding_scale, count)

        self.embedded, self.units = embedded, features + waves * embedded
        self.scale = Parameter("scale", features, 0, lambda start: 1.0, rate)
        self.amplitude = Parameter("amplitude", count[0], 0, lambda start: 0.0, rate)
        self.frequency = Parameter("frequency", count[0], 0, frequencies, rate)
        self.phase = Parameter("phase", count[0], 0, lambda start: start.generator.uniform(0, 1, count), rate)
        self.parameters = (self.scale, self.amplitude, self.frequency, self.phase)

    def __call__(self, ops: Recorder, x: Tensor) -> tuple[Tensor, Backward]:
        s, g, w, b = map(ops.vector, self.parameters)
        embedded, _ = ops.split(x, self.embedded)
        angle = (w * embedded + b) * (2 * np.pi)
        wave = np.cos(angle)

        def backward(error: Tensor) -> Tensor:
            scaled_error, wave_error = ops.split(error, x.units)
            ops.sum_rows(scaled_error * x, out=self.scale)
            ops.sum_rows(wave_error * wave, out=self.amplitude)
            by_phase = wave_error * np.sin(angle) * g * (-2 * np.pi)
            ops.sum_rows(by_phase, out=self.phase)
            ops.sum_rows(by_phase * embedded, out=self.frequency)
            by_embedded, by_others = ops.split(scaled_error * s, self.embedded)
            return ops.join(by_embedded + ops.sum_units(by_phase * w, self.embedded), by_others)

        return ops.join(s * x, g * wave), backward
