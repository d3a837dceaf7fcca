"""A network's weights as the user reads and assigns them: `theta`, `coefs_`, `intercepts_` and `scaling_`.

They are in the data's own units, so they give the model's predictions with nothing else to copy.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpunn.data import reading
from gpunn.data.arrays import to_host
from gpunn.data.heads import Head
from gpunn.data.reading import as_numbers
from gpunn.program.architecture import Architecture
from gpunn.program.monotonic import projected
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.training.standardizing import in_own_units, needs_float64, rescaled


class Scaling(NamedTuple):
    """The layers see (x − input_mean) / input_scale, and learn (y − target_mean) / target_scale.

    A classifier has None for the targets'. The arrays are read-only: assign a new `scaling_` to change them.
    """

    input_mean: Array
    input_scale: Array
    target_mean: Array = None
    target_scale: Array = None


def scaling_of(state: State) -> Scaling | None:
    parts: list[Array] = []
    head, targets = Head.of(state.architecture), state.target_scaling
    if head.has_spread and targets is not None:  # that of log σ follows from the means'
        targets = targets[:, : head.targets]
    for stored in (state.input_scaling, targets):
        pair = None if stored is None else np.stack([stored[0], 1 / stored[1]])
        if pair is not None:
            pair.flags.writeable = False
        parts += [None, None] if pair is None else list(pair)
    return None if all(part is None for part in parts) else Scaling(*parts)


def as_scaling(value: object) -> Scaling | None:
    if value is not None and not (isinstance(value, tuple | list) and len(value) in (2, 4)):
        raise ValueError(
            f"scaling_={value!r} is not allowed. Give another model's scaling_, (input_mean, input_scale), "
            "(input_mean, input_scale, target_mean, target_scale) or None."
        )
    return None if value is None else Scaling(*value)


def read_scaling(scaling: Scaling | None, head: Head, features: int) -> tuple[Array, Array]:
    """The inputs' and the targets', as a `State` holds them."""
    given = scaling or Scaling(None, None)
    columns = head.targets if head.has_spread else head.outputs
    inputs, targets = _stored("input", *given[:2], features), _stored("target", *given[2:], columns)
    if targets is None:
        return inputs, None
    if not head.can_scale:
        reason = "classes" if head.objective.classifies else "targets that output_activation bounds"
        raise ValueError(f"scaling_ has a target_mean, but {reason} are not scaled. Give scaling_[:2].")
    if not head.can_centre and targets[0].any():
        raise ValueError(
            f"scaling_ has a target_mean, but loss={head.loss!r} needs positive targets. Make it 0."
        )
    if head.quantile_ranks and (targets != targets[:, :1]).any():
        raise ValueError("scaling_ differs between the quantiles, which share one target. Give all the same.")
    return inputs, head.for_outputs(targets) if head.has_spread else targets


def box_or(state: State, inputs: Array) -> Array:
    """The input scaling after `inputs` has been assigned. That of a grid is its box, and stays."""
    if not state.architecture.encoding:
        return inputs
    box = state.input_scaling
    if inputs is not None and (box is None or not np.allclose(inputs, box, rtol=1e-12, atol=0)):
        raise ValueError(
            "scaling_ cannot change how the inputs of encoding=HashGrid(...) are scaled: its bounds decide "
            "that. Give None for input_mean and input_scale."
        )
    return box


def with_scaling(state: State, scaling: Scaling | None, dtype: np.dtype[Any]) -> State:
    """The same function, which further training sees under this scaling."""
    architecture = state.architecture
    scalings = read_scaling(scaling, Head.of(architecture), architecture.sizes[0])
    scalings = box_or(state, scalings[0]), scalings[1]
    factor = None if scalings[1] is None else state.loss_factor
    # Random weights have no function worth keeping, and they suit standardised values as they are.
    if state.random_layers:
        state = replace(state, target_scaling=scalings[1])
    if state.random_layers == architecture.depth:
        state = replace(state, input_scaling=scalings[0])
    return _narrowed(
        replace(rescaled(state, *scalings), optimizer=None, seen=None, loss_factor=factor), dtype
    )


def _narrowed(state: State, dtype: np.dtype[Any]) -> State:
    """In `dtype`, unless the function needs the digits that it has in float64."""
    if state.parameters.dtype != dtype and needs_float64(state):
        return state
    for number, matrix in enumerate(state.architecture.layout.theta(state.parameters)):
        reading.check_finite(f"theta[{number}]", matrix, dtype)
    return replace(state, parameters=state.parameters.astype(dtype, copy=False))


def _stored(side: str, mean: Array, scale: Array, columns: int) -> Array:
    if mean is None and scale is None:
        return None
    mean = to_host(as_numbers(f"scaling_.{side}_mean", mean)).astype(np.float64)
    scale = to_host(as_numbers(f"scaling_.{side}_scale", scale)).astype(np.float64)
    if (mean.shape, scale.shape) != ((columns,), (columns,)):
        raise ValueError(
            f"scaling_ has {side}_mean of shape {mean.shape} and {side}_scale of shape {scale.shape}, "
            f"but the model has {columns} {side}s. Give one number for each."
        )
    if not (np.isfinite([mean, scale]).all() and (scale > 0).all()):
        raise ValueError(f"scaling_ needs a finite {side}_mean, and a finite {side}_scale above 0.")
    return np.stack([mean, 1 / scale])


def flatten_theta(theta: Any) -> tuple[tuple[int, ...], Array]:
    """The layers' sizes and the flat parameters in float64, from matrices that are checked to chain."""
    if not isinstance(theta, list | tuple) or not theta:
        raise ValueError(f"theta={theta!r} is not a list of matrices. Give [Θ1, Θ2, …], even for one layer.")
    matrices = [to_host(reading.as_numbers(f"theta[{i}]", matrix)) for i, matrix in enumerate(theta)]
    for i, matrix in enumerate(matrices):
        if matrix.ndim != 2 or matrix.shape[0] < 1 or matrix.shape[1] < 2:
            raise ValueError(
                f"theta[{i}] has shape {matrix.shape}. Give (units, 1 + inputs), biases in column 0."
            )
        if i and matrix.shape[1] != 1 + (units := len(matrices[i - 1])):
            raise ValueError(
                f"theta[{i}] has shape {matrix.shape}, which does not chain with the {units} units below. "
                f"Give it {1 + units} columns: the bias, then one for each of those units."
            )
        reading.check_finite(f"theta[{i}]", matrix, np.dtype(np.float64), nan_advice="Give finite weights.")
    sizes = (matrices[0].shape[1] - 1, *map(len, matrices))
    return sizes, np.concatenate([matrix.T.ravel() for matrix in matrices], dtype=np.float64)


def with_theta(state: State, theta: Any, dtype: np.dtype[Any]) -> State:
    """With these matrices, under the state's own scaling. Hidden layers may have been pruned or widened."""
    (sizes, flat), before = flatten_theta(theta), state.architecture.layout.sizes
    if sizes != before:
        if (len(sizes), sizes[0], sizes[-1]) != (len(before), before[0], before[-1]):
            raise ValueError(
                f"coefs_ has layers of {sizes} units, where the model had {before}. "
                "Keep the number of layers, inputs and outputs, or assign them to a new estimator."
            )
        check_only_matrices(state.architecture, "change their shapes")
        forgotten: dict[str, Any] = {"optimizer": None, "moments": None, "averaging": None, "run": None}
        state = replace(
            state, architecture=replace(state.architecture, sizes=sizes), parameters=flat, **forgotten
        )
    signs = state.architecture.signs
    if signs is not None and (projected(flat, signs[: len(flat)]) != flat).any():
        raise ValueError(
            "These weights lack the signs that monotonic_cst needs. Assign those of a model with the same "
            "constraints, or assign them to a model without any."
        )
    visible = in_own_units(replace(state, averaging=None))
    if state.random_layers:
        old = state.architecture.layout.theta(visible.parameters)
        is_kept = [sizes == before and np.array_equal(a, to_host(b)) for a, b in zip(old, theta)]
        state = replace(state, random_layers=min(state.random_layers, [*is_kept[::-1], False].index(False)))
    visible = replace(visible, parameters=np.concatenate([flat, visible.parameters[len(flat) :]]))
    parameters = rescaled(visible, state.input_scaling, state.target_scaling).parameters
    is_exact = all(getattr(matrix, "dtype", None) == dtype for matrix in theta)
    if is_exact and state.input_scaling is None and state.target_scaling is None:
        return replace(state, parameters=parameters.astype(dtype))
    return _narrowed(replace(state, parameters=parameters), dtype)


def theta_of(coefs: Any, intercepts: Any) -> list[Array]:
    coefs, intercepts = ([np.asarray(to_host(array)) for array in arrays] for arrays in (coefs, intercepts))
    shapes, bias_shapes = [array.shape for array in coefs], [array.shape for array in intercepts]
    if [shape[1:] for shape in shapes] != bias_shapes or any(len(shape) != 2 for shape in shapes):
        raise ValueError(
            f"coefs_ has shapes {shapes} and intercepts_ has {bias_shapes}. "
            "Give each layer (inputs, units) and (units,)."
        )
    return [np.column_stack([b, w.T]) for w, b in zip(coefs, intercepts)]


def check_only_matrices(architecture: Architecture, action: str) -> None:
    if vectors := [parameter.name for parameter in architecture.parameters if not parameter.inputs]:
        raise ValueError(
            f"This model has parameters besides coefs_ and intercepts_, such as {vectors[0]!r}, so assigning "
            f"cannot {action}. Copy a fitted model with copy.deepcopy, and assign arrays of its own shapes."
        )
