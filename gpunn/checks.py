"""Checks of single arguments, with messages that name the argument, the value and the way out."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of: {', '.join(map(repr, choices))}.")
    return value


def whole_number(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name}={value!r} is not allowed. Use a whole number of at least {least}.")
    return int(value)


def number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, closed: str = "left"
) -> float:
    """`closed` says which ends belong to the range: left, right, both or neither."""
    with_low, with_high = closed in ("left", "both"), closed in ("right", "both")
    if isinstance(value, Real) and not isinstance(value, bool):
        x = float(value)
        if low < x < high or (with_low and x == low) or (with_high and x == high):
            return x
    interval = f"{'[' if with_low else '('}{low:g}, {high:g}{']' if with_high else ')'}"
    raise ValueError(f"{name}={value!r} is not allowed. Use a number in {interval}.")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name}={value!r} is not allowed. Use True or False.")
    return bool(value)


def one_a_layer(name: str, value: object, hidden_layers: int) -> tuple[object, ...]:
    """One value for all hidden layers, or one each."""
    if isinstance(value, str) or not isinstance(value, Collection):
        return (value,) * hidden_layers
    if len(value) != hidden_layers:
        raise ValueError(
            f"{name}={value!r} has {len(value)} entries for {hidden_layers} hidden layers. "
            "Give one value, or one for each hidden layer."
        )
    return tuple(value)


def dropout_rates(value: object, hidden_layers: int) -> tuple[float, ...]:
    return tuple(number("dropout", rate, 0, 1) for rate in one_a_layer("dropout", value, hidden_layers))
