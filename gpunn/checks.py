"""Checks of single arguments, with messages that name the argument, the value and the way out."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from itertools import islice
from numbers import Integral, Real

import numpy as np

MOST_LAYERS = 1_000
MOST_WEIGHTS = 2**31 - 1  # of one network
MOST_FREQUENCIES = 10_000  # of an embedding, for each feature
MOST_MEMBERS = 10_000
MOST_ENSEMBLE_WEIGHTS = 2**32


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown. Use one of: {', '.join(map(repr, choices))}.")
    return value


def whole_number(name: str, value: object, least: int = 1, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        allowed = f"of at least {least}" if most == math.inf else f"from {least} to {most:,}"
        raise ValueError(f"{name}={value!r} is not allowed. Use a whole number {allowed}.")
    return int(value)


def layer_sizes(name: str, sizes: Iterable[object]) -> tuple[int, ...]:
    listed = list(islice(sizes, MOST_LAYERS + 1))
    if len(listed) > MOST_LAYERS:
        raise ValueError(
            f"{name} has over {MOST_LAYERS:,} layers, the limit. Give each layer's units, as (64, 64)."
        )
    return tuple(whole_number(f"{name}[{i}]", size) for i, size in enumerate(listed))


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
