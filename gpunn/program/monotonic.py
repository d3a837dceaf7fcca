"""Networks that are monotonic in some inputs by construction, because their weights keep their signs.

Each hidden unit either rises with those inputs, falls with them, or does not see them. A weight between two
units that see them has the product of their directions as its sign. Under a convex activation, a rising unit
adds a convex part to the output and a falling unit a concave one, and with both a network can approximate any
monotonic function (D. Runje and S. Shankaranarayana, 2023).
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np

from gpunn.program.parameters import Array

# A sign is 1, −1, or 0 for none. This one marks an input that is not used, or a weight that stays 0.
UNUSED = 2
INCREASING_ACTIVATIONS = ("relu", "leaky_relu", "elu", "softplus", "tanh", "sigmoid", "identity")


def read_constraints(constraints: Any, names: Sequence[Any] | None, columns: int) -> tuple[int, ...]:
    """Each column's sign, from the user's `monotonic_cst`; or () if none has one."""
    if constraints is None:
        return ()
    if not hasattr(constraints, "items"):  # a pandas Series names its columns, as a dict does
        if (
            isinstance(constraints, str)
            or not isinstance(constraints, Collection)
            or len(constraints) != columns
        ):
            raise ValueError(
                f"monotonic_cst={constraints!r} is not allowed. Give a dict from columns to 1 (increasing) "
                f"or -1 (decreasing), or one of 1, -1 and 0 for each of the {columns} columns."
            )
        constraints, names = dict(enumerate(constraints)), None
    signs, listed = [0] * columns, [] if names is None else list(names)
    for column, sign in constraints.items():
        if column not in listed and not (isinstance(column, Integral) and 0 <= int(column) < columns):
            known = f"one of {listed[:20]}, or " * bool(listed)
            raise ValueError(
                f"monotonic_cst names {column!r}, which is no column of X. "
                f"Use {known}a position from 0 to {columns - 1}."
            )
        if isinstance(sign, bool) or not isinstance(sign, Real) or sign not in (1, -1, 0):
            raise ValueError(
                f"monotonic_cst has {sign!r} for {column!r}. Use 1 (increasing), -1 (decreasing) or 0."
            )
        signs[listed.index(column) if column in listed else column] = int(float(sign))
    return tuple(signs) if any(signs) else ()


def read_signs(name: str, signs: Any) -> tuple[int, ...]:
    if not all(sign in (1, -1, 0, UNUSED) for sign in signs):
        raise ValueError(f"{name}={signs!r} holds something other than signs.")
    return tuple(map(int, signs))


def unit_directions(units: int, has_free_inputs: bool) -> Array:
    """Half of a hidden layer is left to the other inputs alone, which may then act in any way."""
    return np.resize([1, -1, 0, 0] if has_free_inputs else [1, -1], units)


def weight_signs(units: Array, inputs: Array) -> Array:
    """From the directions of a layer's units and of its inputs, (units, inputs)."""
    is_cut = (inputs == UNUSED) | ((inputs != 0) & (units[:, None] == 0))
    return np.where(is_cut, UNUSED, units[:, None] * inputs)


def projected(weights: Any, signs: Any) -> Any:
    """The nearest weights that have these signs. It works on arrays, and can be traced."""
    return np.where(signs == UNUSED, 0, np.where(signs * weights < 0, 0, weights))
