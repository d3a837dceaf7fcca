"""From constraints on a table's columns to the signs of the networks' inputs."""

from __future__ import annotations

from dataclasses import replace

from gpunn.columns.encoding import Encoder
from gpunn.columns.fitted import NumberColumn
from gpunn.program.monotonic import INCREASING_ACTIVATIONS, UNUSED, read_constraints
from gpunn.tabular.recipe import Recipe

_RISING_BLOCKS = ("scores", "scaled", "piecewise_linear")  # such an input never falls as its number rises


def input_signs(constraints: object, encoder: Encoder) -> tuple[int, ...]:
    """An input that goes up and down with a constrained column, such as a date's weekday, is not used."""
    if not (signs := read_constraints(constraints, encoder.names, encoder.width)):
        return ()
    for column in encoder.columns:
        if signs[column.position] and not isinstance(column, NumberColumn):
            name = encoder.name(column.position)
            raise ValueError(
                f"monotonic_cst names {name!r}, which is read as categories or text, so it has no order. "
                "Give it as numbers, or leave it out."
            )

    def sign_of(position: int, block: str, part: str) -> int:
        if not signs[position] or block == "missing":
            return 0
        return signs[position] if block in _RISING_BLOCKS and part in ("value", "time") else UNUSED

    return tuple(sign_of(one.position, one.block, one.part) for one in encoder.inputs)


def with_increasing_activation(recipe: Recipe) -> Recipe:
    return recipe if recipe.activation in INCREASING_ACTIVATIONS else replace(recipe, activation="elu")
