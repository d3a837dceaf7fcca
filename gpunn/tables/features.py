"""One column as a network's inputs. The fitted classes' fields are those of a model file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import ndtr, ndtri
from sklearn.linear_model import Ridge
from sklearn.preprocessing import RobustScaler, TargetEncoder
from sklearn.tree import DecisionTreeRegressor

from gpunn.errors import warn
from gpunn.layers.architecture import Array
from gpunn.tables.reading import as_numbers, distinct, parse

_SAMPLED_ROWS, _SAMPLED_INPUTS = 50_000, 1 << 24  # for quantiles, trees and linear models
_FEW_LABELS, _MOST_ONE_HOT = 20, 64
_COMMON_ROWS = 5  # that earn one of many labels an input of its own
_PRIOR_ROWS = 10  # a category's mean target is pulled towards the overall mean, as if by so many rows
_FOLDS = 5
_DAY = 86_400
_TREE_SHARE, _LEAF_ROWS = 0.4, 20  # of the bins, and in each of the tree's
_LARGEST_GAIN, _LEAST_SHARE = 6.0, 0.04

_PARTS: dict[str, dict[str, Callable[[Array], Array]]] = {
    "number": {"value": lambda x: x},
    "date": {
        "time": lambda seconds: seconds,
        "time_of_day": lambda seconds: seconds % _DAY,
        "weekday": lambda seconds: (seconds // _DAY + 3) % 7,
        "time_of_year": lambda seconds: seconds // _DAY % 365.2425,
    },
}


@dataclass(frozen=True)
class EncoderTrainingData:
    """What the training rows offer besides the column itself."""

    targets: Array  # (rows, outputs), centred and of a scale near 1
    weights: Array
    order: Array  # the rows, shuffled
    bins: int


@dataclass
class Quantity:
    """A robustly scaled value, its normal score, a mark for a blank, and one ramp for each bin."""

    centre: float
    spread: float
    quantiles: Array
    scores: Array
    marks_blanks: bool
    edges: Array
    gain: float = 1.0  # of the ramps, set by `weigh_ramps`

    @classmethod
    def fit(cls, x: Array, lesson: EncoderTrainingData) -> Self | None:
        finite = np.isfinite(x)
        rows = lesson.order[finite[lesson.order]]
        if not len(rows) or (finite.all() and x.min() == x.max()):
            return None
        scaler = RobustScaler().fit(x[rows, None])
        centre, spread = scaler.center_[0], scaler.scale_[0]
        if spread == 1 and (away := np.abs(x[rows] - centre)).any():
            spread = np.median(away[away > 0])  # 1 is also its answer for mostly zeros, or tiny units
        rows = rows[:_SAMPLED_ROWS]
        edges = _edges(x[rows], lesson.targets[rows], lesson.weights[rows], lesson.bins)
        return cls(float(centre), float(spread), *_normal_scores(x[rows]), bool(np.isnan(x).any()), edges)

    def inputs(self, x: Array) -> Array:
        blank = np.isnan(x)
        x = np.where(blank, self.centre, x)[:, None]
        with np.errstate(over="ignore"):
            z = np.clip((x - self.centre) / self.spread, -1e6, 1e6)
            ramps = self.gain * (self._ramps(x) - self._ramps(self.centre)).astype(np.float32)
        squashed = z / np.sqrt(1 + (z / 3) ** 2)
        score, marks = np.interp(x, self.quantiles, self.scores), [blank[:, None]] * self.marks_blanks
        return np.hstack([squashed, score, *marks, ramps], dtype=np.float32)

    @property
    def widths(self) -> tuple[int, int]:
        """Of the inputs before the ramps, and of the ramps."""
        return 2 + self.marks_blanks, max(0, len(self.edges) - 1)

    def _ramps(self, x: Array) -> Array:
        return np.clip((x - self.edges[:-1]) / np.diff(self.edges), 0, 1)


def _normal_scores(x: Array) -> tuple[Array, Array]:
    """Points of the curve that makes x normal. It turns a skewed size into something like its logarithm."""
    scores = np.linspace(-3, 3, 25)
    quantiles, which = np.unique(np.quantile(x, ndtr(scores), method="nearest"), return_inverse=True)
    shares = np.bincount(which, ndtr(scores)) / np.bincount(which)
    return quantiles, ndtri(shares)


def _edges(x: Array, targets: Array, weights: Array, bins: int) -> Array:
    """Quantiles cover the bulk of the values, and a tree finds the places where the target changes."""
    values, ranks = np.unique(x, return_inverse=True)
    if len(values) < 3 or bins < 2:
        return values[:0]
    if len(values) <= bins + 1:
        return values
    leaves = int(bins * _TREE_SHARE)
    even = np.quantile(x, np.linspace(0.001, 0.999, bins - leaves + 1), method="nearest")
    if leaves < 2:
        return np.unique(even)
    tree = DecisionTreeRegressor(max_leaf_nodes=leaves, min_samples_leaf=_LEAF_ROWS, random_state=0)
    nodes = tree.fit(ranks[:, None], targets, weights).tree_  # ranks survive its cast to float32
    cuts = nodes.threshold[nodes.feature == 0].astype(np.intp)
    return np.unique(np.concatenate([even, values[cuts], values[cuts + 1]]))  # both sides, for a step


@dataclass(frozen=True)
class Numbers:
    """A column of numbers, or of dates, which are several quantities."""

    kind: str
    parts: dict[str, Quantity]
    had_strays: bool  # text stood among the values at fit, so at prediction it is no reason to stop

    @classmethod
    def fit(cls, cells: Array, kind: str, lesson: EncoderTrainingData) -> tuple[Self, Array]:
        x, strays = as_numbers(cells, kind)
        fitted = {name: Quantity.fit(part(x), lesson) for name, part in _PARTS[kind].items()}
        column = cls(kind, {name: quantity for name, quantity in fitted.items() if quantity}, bool(strays))
        return column, column._inputs(x)

    def inputs(self, cells: Array, name: Any) -> Array:
        x, strays = as_numbers(cells, self.kind)
        if strays:
            finding = f"Column {name!r} was fitted as {self.kind}s, but holds {strays[:3]}"
            if not self.had_strays:
                way_out = "numbers" if self.kind == "number" else "dates, or to text such as '2024-01-31'"
                raise ValueError(f"{finding}. Convert those to {way_out}, or make them blank.")
            warn(f"{finding}, which count as blanks.", UserWarning)
        return self._inputs(x)

    def _inputs(self, x: Array) -> Array:
        blocks = [quantity.inputs(_PARTS[self.kind][name](x)) for name, quantity in self.parts.items()]
        return np.hstack(blocks or [np.empty((len(x), 0))])


@dataclass(frozen=True)
class Categories:
    """One input for each of the commonest labels; where there are more, also each label's mean target."""

    kind: str
    labels: list[str | None]  # the commonest first; None is the blank
    one_hot: int
    means: Array  # (labels, outputs or 0)

    @classmethod
    def fit(cls, cells: Array, lesson: EncoderTrainingData) -> tuple[Self, Array]:
        values, codes = distinct(cells)
        counts: dict[str | None, int] = {}
        for value, count in zip(values, np.bincount(codes).tolist()):
            counts[_label(value)] = counts.get(_label(value), 0) + count
        filled = len(cells) - counts.get(None, 0)
        common = 1 if len(counts) <= _FEW_LABELS else _COMMON_ROWS
        least = common if len(counts) > 0.8 * filled else min(2, common)  # an ID's repeats are accidents
        labels = [label for label in counts if least <= counts[label] < len(cells)]
        labels.sort(key=lambda label: (-counts[label], label or ""))
        one_hot = min(_MOST_ONE_HOT, sum(counts[label] >= common for label in labels))
        column = cls("category", labels, one_hot, np.empty((len(labels), 0), np.float32))
        codes = column._codes(values)[codes]
        if one_hot == len(labels):
            return column, column._inputs(codes)
        # A row's own target must not reach its inputs, so each fold gets the means of the others.
        # TargetEncoder's own folds have no way to be seeded that scikit-learn 1.7 and 1.9 share.
        held_out = np.empty(lesson.targets.shape, np.float32)
        for fold in np.array_split(lesson.order, _FOLDS):
            others = np.delete(codes, fold), np.delete(lesson.targets, fold, axis=0)
            held_out[fold] = _means(*others, len(labels))[codes[fold]]
        means = _means(codes, lesson.targets, len(labels))[:-1]
        return cls("category", labels, one_hot, means), np.hstack([column._inputs(codes), held_out])

    def inputs(self, cells: Array, name: Any) -> Array:
        values, codes = distinct(cells)
        return self._inputs(self._codes(values)[codes])

    def _codes(self, values: list[Any]) -> Array:
        """Positions in `labels`, and one past them for a stranger."""
        known: dict[Any, int] = {label: code for code, label in enumerate(self.labels)}
        codes = [known.get(_label(value), len(self.labels)) for value in values]
        for i, value in enumerate(values):
            # read_csv makes 7 of "007" and True of "true", in a file that has no other kind of label.
            if codes[i] == len(self.labels) and not isinstance(value, str | None):
                if len(known) == len(self.labels):
                    known |= {parse(label): code for label, code in reversed(known.items())}
                kind, number = parse(value)
                codes[i] = known.get((kind, number), codes[i]) if abs(number) < 2**53 else codes[i]
        return np.array(codes)

    def _inputs(self, codes: Array) -> Array:
        means = np.pad(self.means, ((0, 1), (0, 0)))[codes]
        return np.hstack([codes[:, None] == np.arange(self.one_hot), means], dtype=np.float32)


def _label(value: Any) -> str | None:
    whole = isinstance(value, float) and value.is_integer()  # one blank turns whole numbers into floats
    return None if value is None else str(int(value) if whole else value)


def _means(codes: Array, targets: Array, labels: int) -> Array:
    """Each label's shrunken mean target, and 0, the overall mean, for a stranger."""
    encoder = TargetEncoder([np.arange(labels + 1)], target_type="continuous", smooth=_PRIOR_ROWS)
    means = np.zeros((labels + 1, targets.shape[1]), np.float32)
    for column, target in zip(means.T, targets.T):
        column[:labels] = encoder.fit(codes[:, None], target).encodings_[0][:labels] - encoder.target_mean_
    return means


def weigh_ramps(
    columns: list[Numbers | Categories], blocks: list[Array], lesson: EncoderTrainingData
) -> None:
    """Set each quantity's gain, also in `blocks`, by how much its ramps explain that a linear model cannot.

    Ramps let a network follow fine detail, such as a latitude's, and elsewhere only help it to overfit.
    """
    smooth, ramps = [], []
    for column, block in zip(columns, blocks):
        for quantity in column.parts.values() if isinstance(column, Numbers) else ():
            before, own, block = np.split(block, np.cumsum(quantity.widths), axis=1)
            smooth.append(before)
            ramps += [(quantity, own)] if own.size else []
        smooth.append(block)
    if not ramps:
        return
    rows = lesson.order[: min(_SAMPLED_ROWS, _SAMPLED_INPUTS // sum(block.shape[1] for block in smooth))]

    def unexplained(inputs: Array, targets: Array) -> Array:
        inputs = inputs.astype(np.float64)
        ridge = Ridge().fit(inputs, targets, lesson.weights[rows])
        return targets - ridge.predict(inputs).reshape(targets.shape)

    def squares(errors: Array) -> float:
        return float(lesson.weights[rows] @ np.square(errors).sum(axis=1))

    errors = unexplained(np.hstack([block[rows] for block in smooth]), lesson.targets[rows])
    total = squares(errors)
    # By chance alone, each ramp explains about one row's share.
    details = [
        max(0, total * (1 - 2 * own.shape[1] / len(rows)) - squares(unexplained(own[rows], errors)))
        for _, own in ramps
    ]
    # Columns share one budget, which is not all spent where they explain little.
    budget = max(float(np.linalg.norm(details)), 0.02 * total) or 1.0
    for (quantity, own), detail in zip(ramps, details):
        share = detail / budget
        quantity.gain = _LARGEST_GAIN * max(_LEAST_SHARE, share) / own.shape[1] ** 0.5
        own *= quantity.gain
