"""The forward pass and backprop, an equation a statement. Every engine records these functions.

The lists u, h and δ are indexed by layer, and theta[l − 1] is Θ⁽ˡ⁾. Each h carries its leading 1.
"""

from __future__ import annotations

from gpunn.engines.ops import Ops
from gpunn.layers.architecture import Array


def forward(ops: Ops) -> tuple[list[Array], list[Array]]:
    """u⁽ˡ⁾ for l = 1 … L and h⁽ˡ⁾ for l = 0 … L − 1. The output's activation belongs to the loss."""
    u, h = [None], [ops.inputs]
    for layer, theta in enumerate(ops.theta, 1):
        u.append(ops.product(theta, h[layer - 1]))  # u⁽ˡ⁾ = Θ⁽ˡ⁾ [1; h⁽ˡ⁻¹⁾]
        if layer < len(ops.theta):
            h.append(ops.activate(layer, u[layer]))  # h⁽ˡ⁾ = a(u⁽ˡ⁾)
    return u, h


def error_below(ops: Ops, layer: int, delta: Array, units: int) -> Array:
    """Θ⁽ˡ⁾ᵀ δ⁽ˡ⁾ without the bias column: the derivative by the `units` values of h⁽ˡ⁻¹⁾."""
    return ops.product(ops.theta[layer - 1][:, :, 1 : 1 + units].mT, delta)


def backward(ops: Ops, u: list[Array], h: list[Array], last_delta: Array) -> list[Array]:
    """δ⁽ˡ⁾ for l = 1 … L, from δ⁽ᴸ⁾."""
    delta = [None] * len(ops.theta) + [last_delta]
    for layer in range(len(ops.theta) - 1, 0, -1):
        error = error_below(ops, layer + 1, delta[layer + 1], len(u[layer][0]))
        delta[layer] = ops.times_slope(layer, error, u[layer], h[layer])  # δ⁽ˡ⁾ = (Θ⁽ˡ⁺¹⁾ᵀ δ⁽ˡ⁺¹⁾) ⊙ a′(u⁽ˡ⁾)
    return delta


def gradients(ops: Ops) -> list[Array]:
    """Fill `ops.gradient` from the batch that the inputs and targets hold; returns δ."""
    u, h = forward(ops)
    delta = backward(ops, u, h, ops.loss(u[-1]))
    for layer, gradient in enumerate(ops.gradient, 1):
        ops.product(delta[layer], h[layer - 1].mT, out=gradient)  # ∂Loss/∂Θ⁽ˡ⁾ = δ⁽ˡ⁾ [1; h⁽ˡ⁻¹⁾]ᵀ
    return delta


def training_step(ops: Ops) -> None:
    ops.gather()
    gradients(ops)
    ops.update()  # Θ⁽ˡ⁾ ← Θ⁽ˡ⁾ − r ∂Loss/∂Θ⁽ˡ⁾, or the optimizer's refinement of it
