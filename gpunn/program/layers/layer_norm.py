"""Layer normalisation (Ba, Kiros and Hinton): each row is standardised over its units."""

from __future__ import annotations

import numpy as np

from gpunn.program.layers.backprop import Backward, Tensor
from gpunn.program.parameters import Parameter
from gpunn.program.recorder import Recorder

EPSILON = 1e-5


class LayerNorm:
    def __init__(self, number: int, units: int, rate: float) -> None:
        self.gain = Parameter(f"gain_{number}", units, 0, lambda start: 1.0, rate)
        self.shift = Parameter(f"shift_{number}", units, 0, lambda start: 0.0, rate)
        self.parameters = (self.gain, self.shift)

    def __call__(self, ops: Recorder, u: Tensor) -> tuple[Tensor, Backward]:
        def mean(x: Tensor) -> Tensor:
            return ops.sum_units(x) * (1 / u.units)

        gain, shift = ops.vector(self.gain), ops.vector(self.shift)
        centred = u - mean(u)
        inverse_deviation = 1 / np.sqrt(mean(centred * centred) + EPSILON)
        z = centred * inverse_deviation

        def backward(error: Tensor) -> Tensor:
            ops.sum_rows(ops.keep(error) * z, out=self.gain)
            ops.sum_rows(error, out=self.shift)
            by_z = error * gain
            shared = ops.sum_units(by_z) + z * ops.sum_units(by_z * z)  # through the mean and the variance
            return (by_z - shared * (1 / u.units)) * inverse_deviation

        return z * gain + shift, backward
