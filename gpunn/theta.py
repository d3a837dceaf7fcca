"""Weight matrices as the user gives them, checked and put into a state's flat buffer."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.data import reading
from gpunn.data.arrays import to_host
from gpunn.layers.architecture import Array
from gpunn.state import State


def flatten_theta(theta: Any, dtype: np.dtype[Any]) -> tuple[tuple[int, ...], Array]:
    """The layers' sizes and the flat parameters, from matrices that are checked to chain."""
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
        reading.check_finite(f"theta[{i}]", matrix, dtype)
    sizes = (matrices[0].shape[1] - 1, *map(len, matrices))
    return sizes, np.concatenate([matrix.T.ravel() for matrix in matrices], dtype=dtype)


def with_theta(state: State, flat_theta: Array) -> State:
    """In a new buffer, so that arrays taken out earlier keep their values. The vectors stay as they are."""
    return replace(state, parameters=np.concatenate([flat_theta, state.parameters[len(flat_theta) :]]))
