"""A residual connection (He and others): a hidden layer's input is added to its output."""

from __future__ import annotations

from gpunn.program.layers.backprop import Backward, Layer, Tensor, forward
from gpunn.program.recorder import Recorder


class Residual:
    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.parameters = [parameter for layer in layers for parameter in layer.parameters]

    def __call__(self, ops: Recorder, h: Tensor) -> tuple[Tensor, Backward]:
        change, change_backward = forward(ops, self.layers, h)

        def backward(error: Tensor) -> Tensor:
            return ops.keep(change_backward(error) + error)

        return change + h, backward
