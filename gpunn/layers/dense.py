"""The two layers of a plain MLP. Their backward passes, one after the other, are the recurrence

δ⁽ˡ⁾ = (Θ⁽ˡ⁺¹⁾ᵀ δ⁽ˡ⁺¹⁾) ⊙ a′(u⁽ˡ⁾)
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gpunn.formulas.activations import Activation
from gpunn.layers.backprop import Backward, Tensor
from gpunn.layers.parameters import Array, Parameter, Start

if TYPE_CHECKING:
    from gpunn.engines.recorder import Recorder


class Dense:
    def __init__(self, number: int, inputs: int, units: int, activation: object, rate: float) -> None:
        """`activation` only sets the initial weights' range; with None, that which was asked for does."""
        self.number, self._activation = number, activation
        self.theta = Parameter(f"theta_{number}", units, inputs, self._initial, rate)
        self.parameters = (self.theta,)

    def __call__(self, ops: Recorder, h: Tensor) -> tuple[Tensor, Backward]:
        u = ops.product(self.theta, h)  # u⁽ˡ⁾ = Θ⁽ˡ⁾ [1; h⁽ˡ⁻¹⁾]
        ops.h[self.number - 1], ops.u[self.number] = h, u

        def backward(delta: Tensor) -> Tensor:
            ops.delta[self.number] = delta
            ops.outer_product(delta, h, out=self.theta)  # ∂Loss/∂Θ⁽ˡ⁾ = δ⁽ˡ⁾ [1; h⁽ˡ⁻¹⁾]ᵀ
            return ops.transposed_product(self.theta, delta)  # Θ⁽ˡ⁾ᵀ δ⁽ˡ⁾

        return u, backward

    def _initial(self, start: Start) -> Array:
        """Uniform within Glorot's bound, which is narrower for sigmoid units, as scikit-learn draws them."""
        units, inputs = self.theta.units, self.theta.inputs
        is_sigmoid = (self._activation or start.activation) in ("sigmoid", "logistic")
        bound = np.sqrt((2.0 if is_sigmoid else 6.0) / (inputs + units))
        weights = start.generator.uniform(-bound, bound, (inputs, units))
        return np.vstack([start.generator.uniform(-bound, bound, units), weights]).T


class Activate:
    parameters = ()

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def __call__(self, ops: Recorder, u: Tensor) -> tuple[Tensor, Backward]:
        h, slope = self.activation(u)  # h⁽ˡ⁾ = a(u⁽ˡ⁾)
        return ops.broadcast(h, u.units), lambda error: error * slope  # δ⁽ˡ⁾ = error ⊙ a′(u⁽ˡ⁾)
