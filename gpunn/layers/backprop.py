"""Backprop: a loop over the layers, and its reverse.

A layer takes its input, and returns its output with a function `backward`. That is given the loss's
derivative by the output, the error, and returns the derivative by the input. All of this runs once,
while a step is recorded: the values are expressions, and what nobody uses is never computed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from gpunn.layers.parameters import Parameter

if TYPE_CHECKING:
    from gpunn.engines.recorder import Recorder

Tensor: TypeAlias = Any  # an `Expression`, which NumPy's functions take and give: (units, rows of the batch)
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
