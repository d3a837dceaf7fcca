"""Periodic embeddings (after Gorishniy and others): each feature x becomes [s ⊙ x; g ⊙ cos(2π(w x + b))]."""

from __future__ import annotations

import numpy as np

from gpunn.program.layers.backprop import Backward, Tensor
from gpunn.program.parameters import Array, Parameter, Start
from gpunn.program.recorder import Recorder


class Embedding:
    def __init__(self, features: int, frequencies: int, embedded: int, rate: float) -> None:
        """The first `embedded` features are embedded. Frequency j of feature f is number j · embedded + f."""
        count = (frequencies * embedded, 1)

        def initial_frequencies(start: Start) -> Array:
            return start.generator.normal(0, start.embedding_scale, count)

        self.embedded, self.units = embedded, features + frequencies * embedded
        self.scale = Parameter("scale", features, 0, lambda start: 1.0, rate)
        self.amplitude = Parameter("amplitude", count[0], 0, lambda start: 0.0, rate)
        self.frequency = Parameter("frequency", count[0], 0, initial_frequencies, rate)
        self.phase = Parameter("phase", count[0], 0, lambda start: start.generator.uniform(0, 1, count), rate)
        self.parameters = (self.scale, self.amplitude, self.frequency, self.phase)

    def __call__(self, ops: Recorder, x: Tensor) -> tuple[Tensor, Backward]:
        s, g, w, b = map(ops.vector, self.parameters)
        embedded, _ = ops.split(x, self.embedded)
        angle = (w * embedded + b) * (2 * np.pi)
        cosine = np.cos(angle)

        def backward(error: Tensor) -> Tensor:
            scaled_error, cosine_error = ops.split(error, x.units)
            ops.sum_rows(scaled_error * x, out=self.scale)
            ops.sum_rows(cosine_error * cosine, out=self.amplitude)
            by_phase = cosine_error * np.sin(angle) * g * (-2 * np.pi)
            ops.sum_rows(by_phase, out=self.phase)
            ops.sum_rows(by_phase * embedded, out=self.frequency)
            by_embedded, by_others = ops.split(scaled_error * s, self.embedded)
            return ops.join(by_embedded + ops.sum_units(by_phase * w, self.embedded), by_others)

        return ops.join(s * x, g * cosine), backward

    def absorb(self, values: dict[Parameter, Array], factor: Array, shift: Array) -> tuple[Array, Array]:
        """As `Dense.absorb`. The angles are kept, and the scaled features are left to the next layer."""
        scale, _, frequency, phase = (values[parameter][:, 0] for parameter in self.parameters)
        phase += frequency * np.resize(shift[: self.embedded], len(phase))
        frequency *= np.resize(factor[: self.embedded], len(phase))
        return np.r_[factor, np.ones(len(phase))], np.r_[scale * shift, np.zeros(len(phase))]
