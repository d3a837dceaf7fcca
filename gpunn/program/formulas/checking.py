"""Numerical checks of a user's function: that its trace computes it, and that its derivative is right."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.tracing import COMPARISONS, primitive

Points: TypeAlias = dict[str, Any]  # an array for each argument, by name, with u first

_STEP, _TOLERANCE = 1e-7, 1e-5  # both relative
_NEGLIGIBLE = 1e-7  # times the median size
_SMALLEST = 1e-290  # smaller differences lose digits to underflow
_ROUNDING = 4 * np.finfo(np.float64).eps
_EXACT = {"constant", "negative", "absolute", "sign", "maximum", "minimum", "where", *COMPARISONS}
_SAMPLED_TARGETS, _POINTS_PER_TARGET = 64, 8


class Claim(NamedTuple):
    """That an output of a formula is another's derivative by an input; with the words for a message."""

    value: int
    derivative: int
    by: int
    name: str
    place: str


FIRST = Claim(0, 1, 0, "derivative", "the second thing that it returns")
SECOND = Claim(1, 2, 0, "second derivative", "the third thing that it returns")


def usual_points(names: Sequence[str]) -> Points:
    """Values of u from −30 to 30, and targets of every kind: any numbers, probabilities, labels, counts."""
    generator = np.random.default_rng(0)
    u = np.concatenate([generator.uniform(-reach, reach, 256) for reach in (3, 0.3, 10, 30)])
    kinds = [generator.normal(0, 2, len(u)), generator.random(len(u)), generator.integers(0, 2, len(u))]
    kinds += [generator.poisson(3, len(u))]
    return dict(zip(names, [u, np.choose(np.arange(len(u)) % len(kinds), kinds)]))


def points_for_targets(loss: Formula, targets: Any) -> Points | None:
    """A sample of the targets, with values of u that training on them may reach. None if all are missing.

    u need not be in the targets' units: it may be a logarithm. So its range runs from 0, where training
    starts, over the values of u that minimise the loss of each sampled target.
    """
    generator, targets = np.random.default_rng(0), np.asarray(targets)
    if not targets.size:
        return None
    extremes = [np.fmin.reduce(targets, axis=None), np.fmax.reduce(targets, axis=None)]
    t = np.append(targets.flat[generator.integers(targets.size, size=_SAMPLED_TARGETS)], extremes)
    t = t[np.isfinite(t)].astype(np.float64)
    if not len(t):
        return None
    candidates = np.array(sorted({*t, *np.arange(-30.0, 31)}, key=abs))
    with np.errstate(all="ignore"):
        losses = np.broadcast_to(loss(candidates, t[:, None])[0], (len(t), len(candidates)))
    if not np.isfinite(losses).any():
        raise ValueError(
            f"its value is not finite for the targets, which lie from {t.min():.6g} to {t.max():.6g}. "
            "Correct the function or the targets"
        )
    best = candidates[np.where(np.isfinite(losses), losses, np.inf).argmin(axis=1)]
    low, high = min(0, best.min()), max(0, best.max())
    margin = (high - low) / 10 or 1.0
    u = generator.uniform(low - margin, high + margin, (_POINTS_PER_TARGET, len(t)))
    closeness = np.geomspace(1e-3, 1e3, _POINTS_PER_TARGET).clip(max=1)[
        :, None
    ]  # half of them have small errors
    return {"u": (best + (u - best) * closeness).ravel(), "t": np.tile(t, _POINTS_PER_TARGET)}


def points_for_rows(names: Sequence[str], targets: Any) -> Points:
    """For a `RowLoss`: these rows of targets, each with a few u. An output is near 0, or near a target."""
    generator, t = np.random.default_rng(0), np.repeat(targets, _POINTS_PER_TARGET, axis=0)
    shape = len(t), len(names) - t.shape[1]
    near_targets = np.take_along_axis(t, generator.integers(t.shape[1], size=shape), axis=1)
    is_near = (generator.random(shape) < 0.5) & (np.arange(len(t)) % 2 == 1)[:, None] & (near_targets != 0)
    u = np.where(is_near, near_targets * generator.uniform(0.5, 1.5, shape), generator.uniform(-3, 3, shape))
    return dict(zip(names, [*u.T, *t.T]))


def sampled_rows(targets: Any) -> Any:
    """Some rows of the targets that have no missing value, with those that hold each column's extremes."""
    whole = np.flatnonzero(~np.isnan(targets).any(axis=1))
    if not len(whole):
        return targets[:0]
    targets = targets if len(whole) == len(targets) else targets[whole]
    some = np.random.default_rng(0).integers(len(targets), size=_SAMPLED_TARGETS)
    return targets[np.unique([*some, *targets.argmin(axis=0), *targets.argmax(axis=0)])].astype(np.float64)


def _with_rounding_errors(formula: Formula, *arguments: Any) -> list[tuple[Any, Any]]:
    """Each output, with an estimate of its rounding error, which is large where terms cancel."""
    zeros = np.zeros_like(arguments[0])
    values, errors = list(arguments), [zeros] * len(arguments)
    for op, args, constant in formula.nodes[formula.inputs :]:
        operands = [values[arg] for arg in args]
        value = zeros + constant if op == "constant" else primitive(op)(*operands)
        error = zeros if op in _EXACT else _ROUNDING * np.abs(value)
        moved = list(operands)
        for place, arg in enumerate(args):  # one more at a time, so that a product of two zeros moves too
            moved[place] = values[arg] + errors[arg]
            error = error + np.abs(primitive(op)(*moved) - value)
        values.append(value)
        errors.append(np.where(np.isfinite(value), error, 0.0))
    return [(values[output], errors[output]) for output in formula.outputs]


def _described(points: Points, index: int) -> str:
    return ", ".join(f"{name}={x[index]:.6g}" for name, x in points.items())


@np.errstate(all="ignore")
def check_trace(function: Callable[..., Any], formula: Formula, points: Points, first: str = "value") -> None:
    """The formula must give what the function gives on arrays, wherever that is finite."""
    results = function(*(x.copy() for x in points.values()))
    traced = _with_rounding_errors(formula, *points.values())
    for number, (result, (found, error)) in enumerate(zip(results, traced)):
        what = "derivative" if number and first == "value" else first
        expected = np.broadcast_to(np.asarray(result, np.float64), found.shape)
        allowed = _TOLERANCE * np.abs(expected) + _negligible(expected) + 2 * np.nan_to_num(error, nan=np.inf)
        differs = np.isfinite(expected) & ~(np.abs(found - expected) <= allowed)
        if differs.any():
            at = int(differs.argmax())
            raise ValueError(
                f"at {_described(points, at)} its {what} is {expected[at]:.6g} in NumPy, but would be "
                f"{found[at]:.6g} once compiled. Multiply comparisons by 1.0 before you add them, change no "
                "array in place, draw no random numbers, and raise negative numbers only to constant powers"
            )


def _negligible(values: Any) -> float:
    """A difference that is too small to matter beside these values."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return max(_SMALLEST, _NEGLIGIBLE * float(np.median(sizes)) if len(sizes) else 0.0)


@np.errstate(all="ignore")
def check_derivative(
    formula: Formula, points: Points, allows_overflow: bool = False, claim: Claim = FIRST
) -> None:
    """Against central differences. With `allows_overflow`, a derivative that is not finite is not judged."""
    arguments = list(points.values())
    u = arguments[claim.by]
    shifted = u + np.array([-2, -1, 0, 1, 2])[:, None] * _STEP * np.abs(u)
    arguments[claim.by] = shifted
    results = _with_rounding_errors(formula, *np.broadcast_arrays(*arguments))
    (values, errors), (derivatives, derivative_errors) = results[claim.value], results[claim.derivative]

    def slope(first: int, last: int) -> Any:
        return (values[last] - values[first]) / (shifted[last] - shifted[first])

    measured, derivative = slope(1, 3), derivatives[2]
    allowed = _TOLERANCE * np.abs(measured) + _negligible(measured)
    allowed += (errors[1] + errors[3]) / (shifted[3] - shifted[1])
    # Two step sizes disagree near a kink or a pole, where no difference can judge.
    judged = np.isfinite(allowed) & (np.abs(measured - slope(0, 4)) <= allowed / 2)
    if allows_overflow:
        judged &= np.isfinite(derivative)
    # On a kink itself, any slope between the left one and the right one is correct.
    allowed += np.abs(slope(2, 3) - slope(1, 2)) + np.nan_to_num(derivative_errors[2], nan=np.inf)
    wrong = judged & ~(np.abs(derivative - measured) <= allowed)
    if wrong.any():
        at = int(wrong.argmax())
        raise ValueError(
            f"its {claim.name} is wrong. At {_described(points, at)} it gives {derivative[at]:.6g}, but the "
            f"{'derivative' if claim.value else 'value'}'s slope in {list(points)[claim.by]} is "
            f"{measured[at]:.6g}. Correct {claim.place}"
        )
