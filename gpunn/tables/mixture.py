"""A weighted mean of networks that differ in shape, and the greedy choice of its weights."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import logsumexp

from gpunn.data.arrays import namespace, to_device_of
from gpunn.estimators import labels
from gpunn.inference.inspection import pull_back
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Architecture, Array
from gpunn.state import State

_LEAST_ROUNDS = 12


class Stack(NamedTuple):
    """The members of one architecture."""

    predictor: Predictor
    weights: Array  # (M, 1, 1)
    width: int  # they take so many of the inputs, from the first


class Mixture:
    """In float64 by default, where rounding does not make a row's result depend on the rows beside it."""

    def __init__(self, states: Sequence[State], weights: Array = None, dtype: Any = np.float64) -> None:
        weights = np.ones(len(states)) if weights is None else np.asarray(weights, float)
        if weights.shape != (len(states),) or not (weights.min() >= 0 and 0 < weights.sum() < np.inf):
            raise ValueError(f"{len(states)} members cannot have the weights {weights}.")
        self.states = [state for state, weight in zip(states, weights) if weight]
        self.weights, self._dtype = weights[weights > 0], dtype
        self.architecture = self.states[0].architecture  # for the loss and the outputs, which all share

    @cached_property
    def stacks(self) -> list[Stack]:
        members: dict[Architecture, list[int]] = {}
        for number, state in enumerate(self.states):
            members.setdefault(state.architecture, []).append(number)
        states = [replace(state, parameters=state.parameters.astype(self._dtype)) for state in self.states]
        shares = (self.weights / self.weights.sum())[:, None, None]
        return [
            Stack(Predictor([states[n] for n in numbers]), shares[numbers], architecture.sizes[0])
            for architecture, numbers in members.items()
        ]

    @cached_property
    def _weights_in_stack_order(self) -> Array:
        return np.concatenate([stack.weights for stack in self.stacks])

    def outputs(self, inputs: Array, device: str, both_classes: bool = False) -> Array:
        """(rows, outputs). With `both_classes`, one sigmoid unit gives two probabilities."""
        if len(inputs) == 1 and device in ("auto", "cpu"):
            y = self._one_row(inputs, both_classes)
            if y is not None:
                return y

        def of(stack: Stack) -> Array:
            def finish(u: Array) -> Array:
                return self._weighted_sum(u, to_device_of(stack.weights, u), both_classes)

            return stack.predictor.map(device, inputs[:, : stack.width], finish)

        return sum(map(of, self.stacks))

    def _one_row(self, row: Array, both_classes: bool) -> Array | None:
        """Checks once, not for each stack. None if a value overflows, so that `Predictor.map` can say why."""
        with np.errstate(all="ignore"):
            u = np.concatenate([stack.predictor.row_logits(row[:, : stack.width]) for stack in self.stacks])
            y = self._weighted_sum(u, self._weights_in_stack_order, both_classes)
            return y if math.isfinite(np.vdot(u, u)) and math.isfinite(np.vdot(y, y)) else None

    def _weighted_sum(self, u: Array, weights: Array, both_classes: bool) -> Array:
        """(rows, outputs) from the members' logits, (M, K, rows)."""
        y = self.architecture.objective.output.value(labels.class_logits(u) if both_classes else u)
        return np.add.reduce(y * weights).T

    def log_probabilities(self, inputs: Array, device: str) -> Array:
        """(rows, classes), from the logits, so finite where a probability itself rounds to 0."""

        def of(stack: Stack) -> Array:
            def finish(u: Array) -> Array:
                logs = labels.log_probabilities(u, self.architecture) + to_device_of(np.log(stack.weights), u)
                top = logs.max(axis=0)
                return (top + np.log(np.exp(logs - top).sum(axis=0))).T

            return stack.predictor.map(device, inputs[:, : stack.width], finish)

        return logsumexp([of(stack) for stack in self.stacks], axis=0)

    def gradients(self, inputs: Array, chosen: Array, device: str) -> Array:
        """The derivative of each row's `chosen` output by its inputs, shaped as those."""
        output, result = self.architecture.objective.output, np.zeros(inputs.shape)
        for predictor, weights, width in self.stacks:

            def seed(u: Array, rows: slice, weights: Array = weights) -> Array:
                pick = namespace(u).arange(u.shape[1])[:, None] == to_device_of(chosen[rows], u)
                return output.slope(output.value(u), pick[None].astype(u.dtype)) * to_device_of(weights, u)

            own = inputs[:, :width]
            result[:, :width] += pull_back(predictor, predictor.device_for(device, own), own, seed)
        return result

    def encode(self) -> dict[str, Any]:
        return {"members": [state.encode(False) for state in self.states], "weights": self.weights}

    @classmethod
    def decode(cls, encoded: dict[str, Any]) -> Self:
        return cls([State.decode(member) for member in encoded["members"]], np.array(encoded["weights"]))


def greedy_weights(candidates: Sequence[Array], merit: Callable[[Array], float]) -> Array:
    """Add the candidate that makes the mean best, over and over (Caruana and others, 2004)."""
    if len(candidates) == 1:
        return np.ones(1)
    counts, total = np.zeros(len(candidates)), 0.0
    for size in range(1, 1 + max(_LEAST_ROUNDS, len(candidates))):
        merits = np.array([merit((total + candidate) / size) for candidate in candidates])
        best = int(np.nan_to_num(merits, nan=-np.inf).argmax())
        counts[best], total = counts[best] + 1, total + candidates[best]
    return counts / counts.sum()
