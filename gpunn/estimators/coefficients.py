"""`coefs_` and `intercepts_`: views of a state's flat buffer, and what it means to assign to them."""

from __future__ import annotations

import operator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.data.arrays import to_host
from gpunn.layers.architecture import Architecture, Array
from gpunn.state import State
from gpunn.theta import flatten_theta, with_theta


class Coefficients(NamedTuple):
    coefs: Any = None  # the lists that the user holds; what is not one of `views` has been assigned
    intercepts: Any = None
    views: tuple[Array, ...] = ()
    buffer: Array = None  # that they look into

    def are_assigned(self) -> bool:
        held = (*self.coefs, *self.intercepts)
        return len(held) != len(self.views) or not all(map(operator.is_, held, self.views))

    def viewing(self, state: State) -> Coefficients:
        if self.buffer is state.parameters and not self.are_assigned():
            return self  # lists that the user has taken out stay live
        theta = state.architecture.layout.theta(state.parameters)
        coefs, intercepts = [matrix[:, 1:].T for matrix in theta], [matrix[:, 0] for matrix in theta]
        return Coefficients(coefs, intercepts, (*coefs, *intercepts), state.parameters)

    def flattened(self, dtype: np.dtype[Any]) -> tuple[tuple[int, ...], Array]:
        """The layers' sizes, and a copy of the weights as a flat buffer."""
        coefs = [np.asarray(to_host(array)) for array in self.coefs]
        intercepts = [np.asarray(to_host(array)) for array in self.intercepts]
        shapes, bias_shapes = [array.shape for array in coefs], [array.shape for array in intercepts]
        if [shape[1:] for shape in shapes] != bias_shapes or any(len(shape) != 2 for shape in shapes):
            raise ValueError(
                f"coefs_ has shapes {shapes} and intercepts_ has {bias_shapes}. "
                "Give each layer (inputs, units) and (units,)."
            )
        return flatten_theta([np.column_stack([b, w.T]) for w, b in zip(coefs, intercepts)], dtype)

    def put_into(self, old: State) -> State:
        sizes, parameters = self.flattened(old.parameters.dtype)
        before = old.architecture.layout.sizes
        if sizes == before:
            return with_theta(old, parameters)
        if (len(sizes), sizes[0], sizes[-1]) != (len(before), before[0], before[-1]):
            raise ValueError(
                f"coefs_ has layers of {sizes} units, where the model had {before}. "
                "Keep the number of layers, inputs and outputs, or assign them to a new estimator."
            )
        check_only_matrices(old.architecture, "change their shapes")
        pruned = replace(old.architecture, sizes=sizes)  # or widened
        forgotten: dict[str, Any] = {"optimizer": None, "moments": None, "averaging": None, "run": None}
        return replace(old, architecture=pruned, parameters=parameters, **forgotten)


def check_only_matrices(architecture: Architecture, action: str) -> None:
    if architecture.embedding or architecture.layer_norm:
        option = f"embedding={architecture.embedding}" if architecture.embedding else "layer_norm=True"
        raise ValueError(
            f"With {option} a model has parameters besides coefs_ and intercepts_, so assigning to those "
            f"cannot {action}. Copy a fitted model with copy.deepcopy, and assign arrays of its own shapes."
        )
