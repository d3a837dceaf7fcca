"""The table of a network's parameters, and where each lies in one flat buffer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array


class Start(NamedTuple):
    """What initial values depend on, besides the architecture."""

    generator: np.random.RandomState
    activation: object  # as it was asked for, which counts even with no hidden layer
    embedding_scale: float


@dataclass(frozen=True)
class Parameter:
    """A matrix Θ, (units, 1 + inputs) with the bias in column 0; or with no inputs a vector, (units, 1).

    The penalty and weight decay act on all but column 0, so they spare biases and vectors alike.
    """

    name: str
    units: int
    inputs: int
    initial: Callable[[Start], Array] = field(compare=False, repr=False)
    rate: float = 1.0  # the factor on its learning rate; 0 freezes it
    is_table: bool = False  # a grid's vector, of which a step updates only the entries that it touches


class Segment(NamedTuple):
    """A run of the flat buffer that the update treats alike."""

    start: int
    stop: int
    decays: bool
    rate: float


@dataclass(frozen=True)
class Layout:
    """Each parameter is stored transposed, biases in row 0, so that the weights proper are one aligned block.

    Extents are rounded up to `alignment` elements. Padding is zero and its gradient is too, so it stays zero.
    """

    parameters: tuple[Parameter, ...]  # Θ⁽¹⁾ … Θ⁽ᴸ⁾, then the vectors, and last any table
    alignment: int = 1

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.parameters[0].inputs, *(p.units for p in self.parameters if p.inputs))

    def padded(self, extent: int) -> int:
        return -(-extent // self.alignment) * self.alignment

    def with_bias(self, units: int) -> int:
        """The rows of [1; h] for a layer of this many units."""
        return self.padded(units) + self.alignment

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.with_bias(p.inputs) if p.inputs else 1, self.padded(p.units)) for p in self.parameters]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(rows * columns for rows, columns in self.shapes)]

    @property
    def size(self) -> int:
        return self.offsets[-1]

    @cached_property
    def dense_size(self) -> int:
        """Of all that comes before the table."""
        return self.offsets[sum(not parameter.is_table for parameter in self.parameters)]

    @cached_property
    def largest(self) -> int:
        """The size of the largest parameter that is no table."""
        return max(math.prod(shape) for shape, p in zip(self.shapes, self.parameters) if not p.is_table)

    @cached_property
    def segments(self) -> list[Segment]:
        """What every step trains, in order. Frozen parameters leave gaps."""
        segments = []
        for parameter, (start, stop), (_, biases) in zip(
            self.parameters, pairwise(self.offsets), self.shapes
        ):
            if parameter.rate and not parameter.is_table:
                segments.append(Segment(start, start + biases, False, parameter.rate))
            if parameter.rate and parameter.inputs:
                segments.append(Segment(start + biases, stop, True, parameter.rate))
        return segments

    def views(self, flat: Array) -> list[Array]:
        """Views of `flat` as each parameter, padding included. Leading axes are kept."""
        return [
            flat[..., start:end].reshape(*flat.shape[:-1], *shape).swapaxes(-1, -2)
            for (start, end), shape in zip(pairwise(self.offsets), self.shapes)
        ]

    def trimmed_views(self, flat: Array) -> list[Array]:
        return [view[..., : p.units, : 1 + p.inputs] for view, p in zip(self.views(flat), self.parameters)]

    def theta(self, flat: Array) -> list[Array]:
        """Θ⁽¹⁾ … Θ⁽ᴸ⁾ alone."""
        return [view for view, p in zip(self.views(flat), self.parameters) if p.inputs]

    def is_weight(self) -> Array:
        """True where the penalty and weight decay act."""
        mask = np.zeros(self.size, bool)
        for segment in self.segments:
            mask[segment.start : segment.stop] = segment.decays
        return mask

    def convert(self, flat: Array, target: Layout) -> Array:
        """A host buffer of this layout in another; the buffer itself if they are the same."""
        if target.alignment == self.alignment:
            return flat
        result = np.zeros((*flat.shape[:-1], target.size), flat.dtype)
        for source, destination in zip(self.trimmed_views(flat), target.trimmed_views(result)):
            destination[...] = source
        return result

    def initial(self, start: Start, dtype: Any) -> Array:
        flat = np.zeros(self.size, dtype)
        for parameter, view in zip(self.parameters, self.trimmed_views(flat)):
            view[...] = parameter.initial(start)
        return flat
