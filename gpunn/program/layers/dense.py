"""The two layers of a plain MLP. Their backward passes, one after the other, are the recurrence

δ⁽ˡ⁾ = (Θ⁽ˡ⁺¹⁾ᵀ δ⁽ˡ⁺¹⁾) ⊙ a′(u⁽ˡ⁾)
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.program.formulas.activations import Activation
from gpunn.program.layers.backprop import Backward, Tensor
from gpunn.program.parameters import Array, Parameter, Start
from gpunn.program.recorder import Recorder


class Dense:
    def __init__(self, number: int, inputs: int, units: int, activation: object, rate: float) -> None:
        """`activation` only sets the range of the initial weights. With None, `Start.activation` does."""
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

    def absorb(self, values: dict[Parameter, Array], factor: Array, shift: Array) -> None:
        """Change `values`, so that the layer gives for h what it gave for factor · h + shift."""
        theta = values[self.theta]
        theta[:, 0] += theta[:, 1:] @ shift
        theta[:, 1:] *= factor

    def _initial(self, start: Start) -> Array:
        """Uniform within Glorot's bound, which is narrower for sigmoid units, as scikit-learn draws them."""
        units, inputs = self.theta.units, self.theta.inputs
        is_sigmoid = (self._activation or start.activation) in ("sigmoid", "logistic")
        bound = np.sqrt((2.0 if is_sigmoid else 6.0) / (inputs + units))
        weights = start.generator.uniform(-bound, bound, (inputs, units))
        return np.vstack([start.generator.uniform(-bound, bound, units), weights]).T


class SineDense(Dense):
    """A layer with SIREN's initial weights (V. Sitzmann and others, 2020).

    The paper computes sin(ω u). Here ω is part of the weights, so the activation is a plain sine.
    """

    def __init__(self, *arguments: Any, frequency: float, depth: int) -> None:
        super().__init__(*arguments)
        self._frequency, self._is_last = frequency, self.number == depth

    def _initial(self, start: Start) -> Array:
        units, inputs = self.theta.units, self.theta.inputs
        bound = 1 / inputs if self.number == 1 else np.sqrt(6 / inputs) / self._frequency
        weights = start.generator.uniform(-bound, bound, (inputs, units))
        biases = start.generator.uniform(-1, 1, units) / np.sqrt(inputs)
        return np.vstack([biases, weights]).T * (1.0 if self._is_last else self._frequency)


class Activate:
    parameters = ()

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    def __call__(self, ops: Recorder, u: Tensor) -> tuple[Tensor, Backward]:
        h, slope = self.activation(u)[:2]  # h⁽ˡ⁾ = a(u⁽ˡ⁾)
        return ops.broadcast(h, u.units), lambda error: error * slope  # δ⁽ˡ⁾ = error ⊙ a′(u⁽ˡ⁾)
