"""What a table model does around its networks: it follows a trend, balances the total, and keeps the sign."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpunn.columns.encoding import Encoder
from gpunn.program.parameters import Array

if TYPE_CHECKING:
    from gpunn.storage.onnx_graph import Graph

_LEAST_ROOM = 1e-7  # between a scaled input and its bound, which is as near as float32 can tell
_NEWTON_STEPS = 30


def spreads_from_centre(scaled: Array) -> Array:
    """Undoes the soft clipping of the encoder's "scaled" inputs."""
    scaled = np.asarray(scaled, np.float64)
    return scaled / np.sqrt(np.maximum(1 - scaled**2 / 9, _LEAST_ROOM))


def scaled_inputs(encoder: Encoder) -> dict[int, int]:
    """For the position of each number or date, the input that holds its scaled value."""
    return {
        one.position: place
        for place, one in enumerate(encoder.inputs)
        if one.block == "scaled" and one.part in ("value", "time")
    }


class Trend(NamedTuple):
    """The networks see a row after the last time as if it were at `start`. A line goes on from there."""

    place: int  # of the time's scaled input
    last: float  # that input's largest value in training
    start: Array  # (inputs,): those that tell the time, and NaN for all others
    # For each target, and each spread of time:
    slope: Array  # what is added
    growth: Array  # the share by which it grows, or if negative by which its inverse does

    def is_later(self, inputs: Array) -> Array:
        return inputs[:, self.place, None] > self.last

    def level(self, inputs: Array) -> Array:
        return np.where(self.is_later(inputs) & ~np.isnan(self.start), self.start, inputs)

    def since(self, scaled: float, inputs: Array) -> Array:
        """How far each row lies past that time, in spreads: (rows, 1)."""
        return spreads_from_centre(inputs[:, self.place, None]) - spreads_from_centre(scaled)

    def follow(self, outputs: Array, inputs: Array) -> Array:
        if not (self.slope.any() or self.growth.any()):
            return outputs
        ahead = self.is_later(inputs) * self.since(self.start[self.place], inputs)
        return outputs * (1 + np.abs(self.growth) * ahead) ** np.sign(self.growth) + self.slope * ahead

    def _time_in_onnx(self, g: Graph, inputs: str) -> tuple[str, str]:
        scaled = g("Gather", inputs, np.array([self.place], np.int64), axis=1)
        return g.cast(scaled), g("Greater", scaled, np.array(self.last, np.float32))

    def level_in_onnx(self, g: Graph, inputs: str) -> str:
        is_replaced = g("And", self._time_in_onnx(g, inputs)[1], ~np.isnan(self.start))
        return g("Where", is_replaced, np.nan_to_num(self.start), inputs)

    def follow_in_onnx(self, g: Graph, outputs: str, inputs: str) -> str:
        scaled, is_later = self._time_in_onnx(g, inputs)
        room = g("Max", g("Sub", 1.0, g("Div", g("Mul", scaled, scaled), 9.0)), _LEAST_ROOM)
        start = float(spreads_from_centre(self.start[self.place]))
        ahead = g("Mul", g.cast(is_later), g("Sub", g("Div", scaled, g("Sqrt", room)), start))
        factor = g("Pow", g("Add", 1.0, g("Mul", ahead, np.abs(self.growth))), np.sign(self.growth))
        return g("Add", g("Mul", outputs, factor), g("Mul", ahead, self.slope))


class Balance(NamedTuple):
    """A regressor predicts the larger of `floor` and outputs × `factor` + `shift`. Each is (targets,)."""

    floor: Array
    factor: Array
    shift: Array

    @classmethod
    def keeping_sign(cls, targets: Array) -> Balance:
        """A target that is never negative is never predicted so."""
        floor = np.where((targets < 0).any(axis=0), -np.inf, 0.0)
        return cls(floor, np.ones(len(floor)), np.zeros(len(floor)))

    def adding_up(self, outputs: Array, targets: Array, weights: Array, by_factor: bool) -> Balance:
        """With which the weighted predictions of these rows add up to their weighted targets."""
        weights = ~np.isnan(targets) * (1.0 if weights is None else weights[:, None])
        if by_factor:
            total, wanted = (np.nansum(weights * y, axis=0) for y in (outputs, targets))
            is_usable = (total > 0) & (wanted > 0) & np.isfinite(total)
            return self._replace(factor=np.divide(wanted, total, out=self.factor.copy(), where=is_usable))
        shift = np.nansum(weights * (targets - outputs), axis=0) / weights.sum(axis=0)
        for _ in range(_NEWTON_STEPS):  # since rows at the floor do not move with the shift
            is_free = outputs + shift > self.floor
            excess = np.nansum(weights * (np.maximum(outputs + shift, self.floor) - targets), axis=0)
            shift = shift - excess / np.maximum((weights * is_free).sum(axis=0), weights.max(axis=0))
            if ((outputs + shift > self.floor) == is_free).all():
                break
        return self._replace(shift=shift)

    def apply(self, outputs: Array) -> Array:
        return np.maximum(outputs * self.factor + self.shift, self.floor)

    def apply_in_onnx(self, g: Graph, outputs: str) -> str:
        return g("Max", g("Add", g("Mul", outputs, self.factor), self.shift), self.floor)


def encoded_fields(part: Any) -> dict[str, Any] | None:
    return None if part is None else dict(part._asdict())
