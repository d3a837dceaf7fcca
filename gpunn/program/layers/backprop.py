"""Backprop: a loop over the layers, and its reverse.

A layer takes its input, and returns its output with a function `backward`. That function takes the error,
which is the loss's derivative by the output, and returns the derivative by the input. This code runs only
once, while a step is recorded. Its values are symbolic expressions, and unused ones are never computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from gpunn.program.parameters import Parameter
from gpunn.program.recorder import Recorder

Tensor: TypeAlias = Any  # an `Expression` of shape (units, rows of the batch); NumPy's functions accept it
Backward: TypeAlias = Callable[[Tensor], Tensor]


class Layer(Protocol):
    @property
    def parameters(self) -> Sequence[Parameter]: ...

    def __call__(self, ops: Recorder, x: Tensor, /) -> tuple[Tensor, Backward]: ...


def forward(ops: Recorder, layers: Sequence[Layer], x: Tensor) -> tuple[Tensor, Backward]:
    backwards = []
    for layer in layers:
        x, layer_backward = layer(ops, x)
        backwards.append(layer_backward)

    def backward(error: Tensor) -> Tensor:
        for layer_backward in reversed(backwards):
            error = layer_backward(error)
        return error

    return x, backward
