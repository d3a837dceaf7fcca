"""The arrays of weights that a user holds, and how edits to them reach the network."""

from __future__ import annotations

import operator
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn.engines.device import weight_type
from gpunn.estimators.weights import flatten_theta, theta_of, with_theta
from gpunn.program.parameters import Array
from gpunn.program.state import State
from gpunn.training.standardizing import in_own_units

visible_lock = threading.RLock()  # a prediction in one thread must not take another's update for an edit


class VisibleWeights:
    """The arrays that the user has been given.

    They are a copy, so a state never changes under a prediction.
    """

    def __init__(self, state: State) -> None:
        self.state, self._shown = state, _visible_parameters(state)
        self._flat = self._shown.copy()
        self.theta = state.architecture.layout.theta(self._flat)
        self.coefs, self.intercepts = [m[:, 1:].T for m in self.theta], [m[:, 0] for m in self.theta]
        self._views = (*self.theta, *self.coefs, *self.intercepts)
        self._own_references = self._references()

    def _references(self) -> int:
        return sum(map(sys.getrefcount, (self._flat, self.theta, self.coefs, self.intercepts, *self._views)))

    def is_held(self) -> bool:
        """Whether the user still has any of the arrays or lists. If not, no edit need be looked for again."""
        return self._references() > self._own_references

    def assigned(self) -> list[Array] | None:
        """The matrices, if one of the lists has been given other arrays."""
        depth = len(self._views) // 3
        if not _are_same(self.theta, self._views[:depth]):
            return self.theta
        return theta_of(self.coefs, self.intercepts) if self.has_new_coefs() else None

    def has_new_coefs(self) -> bool:
        return not _are_same([*self.coefs, *self.intercepts], self._views[len(self._views) // 3 :])

    def are_edited(self) -> bool:
        return bool((self._flat != self._shown).any())

    def take_edits(self, state: State, dtype: np.dtype[Any]) -> State:
        self.state, self._shown = with_theta(state, self.theta, dtype), self._flat.copy()
        return self.state

    def snapshot(self) -> Callable[[], None]:
        """Returns a function that restores these arrays and lists, with any edits that are still pending."""
        with visible_lock:
            attributes, values = dict(vars(self)), self._flat.copy()
        lists = [(arrays, list(arrays)) for arrays in (self.theta, self.coefs, self.intercepts)]

        def put_back() -> None:
            with visible_lock:
                vars(self).update(attributes)
                self._flat[...] = values
                for arrays, items in lists:
                    arrays[:] = items

        return put_back

    def follow(self, state: State) -> bool:
        """Show a later state in the same arrays, as scikit-learn does.

        Returns False if it does not fit them.
        """
        shown = _visible_parameters(state)
        shapes = [one.architecture.layout.shapes for one in (state, self.state)]
        if fits := shown.dtype == self._flat.dtype and shapes[0] == shapes[1]:
            self.state, self._shown, self._flat[...] = state, shown, shown
        return fits


def _visible_parameters(state: State) -> Array:
    return in_own_units(replace(state, averaging=None)).parameters


def _are_same(arrays: Sequence[Array], others: Sequence[Array]) -> bool:
    return len(arrays) == len(others) and all(map(operator.is_, arrays, others))


class WeightHolder:
    """The part of `Network` that holds its state, and keeps that and the visible weights in step."""

    _state: State
    _visible: VisibleWeights | None = None
    precision: str

    def _hold(self, state: State) -> None:
        if not self._visible:
            self._state = state
            return
        with visible_lock:
            self._state = state
            if self._visible and not self._visible.follow(state):
                self._visible = None

    def _current(self) -> State:
        """The state, after applying any edits that the user has made to the weights."""
        if self._visible:
            with visible_lock:
                self._take_in_visible()
        return self._state

    def _take_in_visible(self) -> None:
        visible, dtype = self._visible, weight_type(self.precision)
        if visible is None:
            return
        if (assigned := visible.assigned()) is not None:
            if assigned is visible.theta:
                self._visible = None  # a refused matrix is dropped. `coefs_` may await its `intercepts_`.
                self._check_shapes(assigned)
            self._state, self._visible = with_theta(self._state, assigned, dtype), None
            return
        if visible.are_edited():
            self._state = visible.take_edits(self._state, dtype)
        elif visible.state is not self._state:  # a fit has failed since it was shown
            self._hold(self._state)
        if not visible.is_held():
            self._visible = None

    def _weights(self, name: str) -> list[Array]:
        """One of the lists of `VisibleWeights`."""
        with visible_lock:
            visible = self._visible
            # `coefs_` may have been given new shapes that `intercepts_` has yet to get.
            is_incomplete = visible and name != "theta" and visible.has_new_coefs()
            # Edits in place wait for the model's next use, so that one that is refused can be undone.
            if visible and not is_incomplete and (visible.assigned() is not None or not visible.are_edited()):
                self._take_in_visible()
            self._visible = self._visible or VisibleWeights(self._state)
            return getattr(self._visible, name)  # type: ignore[no-any-return]

    def _assign(self, name: str, arrays: list[Array]) -> None:
        """Replace one of the lists of `VisibleWeights`. The arrays are copied at the model's next use."""
        with visible_lock:
            self._visible = self._visible or VisibleWeights(self._state)
            setattr(self._visible, name, arrays)

    @property
    def theta(self) -> list[Array]:
        """Θ⁽¹⁾ … Θ⁽ᴸ⁾ as NumPy arrays, (units, 1 + inputs) with the bias in column 0. Changes take effect."""
        return self._weights("theta")

    @theta.setter
    def theta(self, theta: Sequence[Any]) -> None:
        self._check_shapes(theta)
        with visible_lock:  # arrays that were taken out earlier keep their values
            self._state, self._visible = with_theta(self._state, theta, weight_type(self.precision)), None

    def _check_shapes(self, theta: Sequence[Any]) -> None:
        if (sizes := flatten_theta(theta)[0]) != (own := self._state.architecture.layout.sizes):
            raise ValueError(f"theta has layers of {sizes} units, not {own}. Use Network.from_theta.")
