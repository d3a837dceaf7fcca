"""What a network is, apart from its weights, and where those lie in one flat buffer."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array


@dataclass(frozen=True)
class Architecture:
    sizes: tuple[int, ...]
    activations: tuple[str, ...]  # of layers 1 … L − 1
    loss: str
    loss_parameter: float = 0.0  # the quantile, or Huber's threshold

    @property
    def depth(self) -> int:
        """L, the number of weight matrices."""
        return len(self.sizes) - 1

    @cached_property
    def layout(self) -> Layout:
        """That of the host state, with no padding."""
        return Layout(self.sizes)

    @property
    def n_parameters(self) -> int:
        return self.layout.size


@dataclass(frozen=True)
class Layout:
    """Each Θ is stored transposed, biases in row 0, so that the weights proper are one aligned block.

    Extents are rounded up to `alignment` elements. Padding is zero and its gradient is too, so it stays zero.
    """

    sizes: tuple[int, ...]
    alignment: int = 1

    def padded(self, extent: int) -> int:
        return -(-extent // self.alignment) * self.alignment

    def with_bias(self, units: int) -> int:
        """The rows of [1; h] for a layer of this many units."""
        return self.padded(units) + self.alignment

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        return [(self.with_bias(inputs), self.padded(units)) for inputs, units in pairwise(self.sizes)]

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *accumulate(rows * columns for rows, columns in self.shapes)]

    @property
    def size(self) -> int:
        return self.offsets[-1]

    def theta(self, flat: Array) -> list[Array]:
        """Views of `flat` as Θ⁽¹⁾ … Θ⁽ᴸ⁾, padding included. Leading axes are kept."""
        return [
            flat[..., start:end].reshape(*flat.shape[:-1], *shape).swapaxes(-1, -2)
            for (start, end), shape in zip(pairwise(self.offsets), self.shapes)
        ]

    def trimmed_theta(self, flat: Array) -> list[Array]:
        layers = zip(self.theta(flat), pairwise(self.sizes))
        return [theta[..., :units, : 1 + inputs] for theta, (inputs, units) in layers]

    def is_weight(self) -> Array:
        """False where a bias lies: the penalty and weight decay spare those."""
        mask = np.ones(self.size, bool)
        for theta in self.theta(mask):
            theta[:, 0] = False
        return mask

    def convert(self, flat: Array, target: Layout) -> Array:
        """A host buffer of this layout in another; the buffer itself if they are the same."""
        if target == self:
            return flat
        result = np.zeros((*flat.shape[:-1], target.size), flat.dtype)
        for source, destination in zip(self.trimmed_theta(flat), target.trimmed_theta(result)):
            destination[...] = source
        return result
