"""Class labels of any type, to targets and back. Two classes share one sigmoid unit, as in scikit-learn."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data.arrays import is_sparse, namespace, to_device_of, to_host
from gpunn.data.heads import Head
from gpunn.data.reading import check_finite
from gpunn.data.rows import Rows
from gpunn.errors import warn
from gpunn.program.formulas.outputs import SIGMOID, log_sigmoid, log_softmax
from gpunn.program.parameters import Array

MOST_CLASSES = 100_000


def distinct(y: Array, name: str = "y") -> Array:
    """The sorted classes of a column of labels."""
    if len(y) > 10 * MOST_CLASSES and y.dtype.kind in "iuU":  # millions of classes take seconds to list
        _check_count(len(np.unique(y[:: len(y) // (2 * MOST_CLASSES)])), name, "at least ")
    if y.dtype.kind == "T":  # NumPy's own strings, which may have missing values too
        distinct(y.astype(object), name)
    if y.dtype.kind == "O":
        classes = _distinct_objects(y, name)
        numbers = np.array(classes.tolist())
    else:
        if y.dtype.kind in "Mm" and np.isnat(y).any():
            raise ValueError(
                f"{name} contains NaT at row {np.isnat(y).argmax()}. Give each row a label, or drop it."
            )
        check_finite(name, y, np.dtype(np.float64))
        numbers = classes = np.unique(y)
    if (
        numbers.dtype.kind == "f"
        and (fractions := numbers[(numbers != np.floor(numbers)) | np.isinf(numbers)]).size
    ):
        raise ValueError(
            f"Unknown label type: continuous. {name} holds {fractions[0]:g}, which is no class. "
            "For a quantity use a regressor; for classes give whole numbers or text."
        )
    _check_count(len(classes), name)
    return classes


def _check_count(count: int, name: str, qualifier: str = "") -> None:
    if count > MOST_CLASSES:
        raise ValueError(
            f"{name} has {qualifier}{count:,} classes, and at most {MOST_CLASSES:,} are supported. "
            "For a quantity use a regressor; else merge the rare classes."
        )


def _distinct_objects(y: Array, name: str) -> Array:
    try:
        found = set(y.tolist())
        if not any(label is None or label != label for label in found):
            return np.array(sorted(found) if len(found) <= MOST_CLASSES else list(found), object)
    except TypeError:
        pass
    kinds = sorted({type(label).__name__ for label in y})
    raise ValueError(
        f"{name} has missing or mixed labels ({', '.join(kinds)}). Give each row one, of one type."
    )


def warn_of_many_classes(classes: int, rows: int) -> None:
    if classes > 20 and classes > rows / 2:
        warn(
            f"y has {classes:,} classes in {rows:,} rows, so most have a single row to learn from. "
            "If it is a quantity, use a regressor; if it is an identifier, it is the wrong column."
        )


def missing(y: Array) -> Array:
    """Where there is no label: None, NaN, NaT or pandas' NA."""
    if y.dtype.kind not in "OT":
        return y != y
    cells = y.astype(object, copy=False).ravel()
    # NA is no more equal to itself than NaN is, but refuses to say so as a bool.
    is_label = [
        cell is not None and isinstance(same := cell == cell, bool | np.bool_) and same for cell in cells
    ]
    return ~np.array(is_label, bool).reshape(y.shape)


def filling_missing(y: Array, name: str) -> tuple[Array, Array]:
    """A column of labels with another of them in each gap; and where the gaps were, or None."""
    gaps = missing(y)
    if gaps.all():
        raise ValueError(f"Every label of {name} is missing. Give at least one row a label.")
    if not gaps.any():
        return y, None
    y = y.copy()
    y[gaps] = y[gaps.argmin()]
    return y, gaps


def check_indicators(y: Array, name: str, ignores_missing: bool = False) -> Array:
    """As booleans; or with missing ones, as numbers with NaN."""
    if ignores_missing and (gaps := missing(y)).any():
        return np.where(gaps, np.float32("nan"), check_indicators(np.where(gaps, 0, y), name))
    if not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"Unknown label type: {name} has {y.shape[1]} columns, and values other than 0 and 1. "
            "Multioutput classes are not supported: give one column of labels, or a 0/1 column a label."
        )
    return y.astype(bool)


def _codes(y: Array, classes: Array, name: str) -> Array:
    """Each label's place among `classes`."""
    present = distinct(y, name)
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in numbers]:
        raise ValueError(
            f"{name} has classes not in `self.classes_`: {unknown[:10]}, beside {classes.tolist()[:20]}. "
            "Name every class in the first call of partial_fit, or include them in fit's y. "
            "To give a fitted model other classes, use with_new_head."
        )
    if y.dtype.kind == "O":
        return np.fromiter(map(numbers.__getitem__, y), np.int32, len(y))
    return np.array([numbers[label] for label in present.tolist()], np.int32)[present.searchsorted(y)]


def encode(y: Array, classes: Array, name: str) -> Array:
    """Targets for one column of labels: int32 (rows,) for softmax, and bool (rows, 1) for two classes."""
    codes = _codes(y, classes, name)
    return codes if len(classes) > 2 else codes.astype(bool)[:, None]


def rows_by_class(rows: Rows, classes: int) -> Array:
    """How many rows with any weight have each class, or for multilabel targets each label."""
    targets = rows.targets if rows.weights is None else rows.targets[rows.weights > 0]
    if targets.shape[1:] > (1,):
        return rows.total((targets == 1).sum(axis=0))
    return rows.total(np.bincount(targets.ravel(), minlength=classes))


def first_of_other_classes(rows: Rows, others: Rows, classes: int) -> Array:
    """The position in `rows` of one row for each class, or label, that `others` lack."""
    lacking = np.flatnonzero(rows_by_class(replace(others, total=np.asarray), classes) == 0)
    targets = rows.targets
    has = targets[:, lacking] == 1 if targets.shape[1:] > (1,) else targets.reshape(-1, 1) == lacking
    has = has if rows.weights is None else has & (rows.weights > 0)[:, None]
    return np.unique(has.argmax(axis=0)[has.any(axis=0)])


def check_class_weight(class_weight: object) -> None:
    if not (isinstance(class_weight, Mapping | None) or str(class_weight) == "balanced"):
        raise ValueError(f"class_weight={class_weight!r} is unknown. Use a dict, 'balanced' or None.")


def class_weights(class_weight: Any, classes: Array, rows: Rows) -> Array:
    check_class_weight(class_weight)
    targets = rows.targets
    if targets.shape[1:] > (1,):
        raise ValueError(f"class_weight={class_weight!r} cannot weigh multilabel targets. Use sample_weight.")
    if isinstance(class_weight, Mapping):
        labels = classes.tolist()
        strangers = [label for label in class_weight if label not in labels]
        if strangers and any(label not in class_weight for label in labels):  # a fold may just lack a class
            raise ValueError(
                f"class_weight names {strangers}, which are not among the classes {labels[:20]}."
            )
        return np.array(
            [checks.number(f"class_weight[{label!r}]", class_weight.get(label, 1)) for label in labels]
        )
    totals = rows.total(np.bincount(targets.ravel(), rows.weights, len(classes)).astype(float))
    return np.divide(totals.sum() / len(classes), totals, out=np.zeros_like(totals), where=totals > 0)


def reweighed(rows: Rows, by_class: Array) -> Rows:
    weights = by_class[rows.targets.ravel().astype(np.intp)]
    return replace(rows, weights=weights if rows.weights is None else weights * rows.weights)


@dataclass(frozen=True, eq=False)
class Classes(Head):
    """The head of a classifier."""

    classes: Array = None
    metric = "accuracy"

    @classmethod
    def for_labels(
        cls, classes: Array, is_multilabel: bool, ignores_missing: bool = False, outputs: int = 0
    ) -> Classes:
        outputs = outputs or (len(classes) if len(classes) > 2 or is_multilabel else 1)
        loss = "cross_entropy" if outputs > 1 and not is_multilabel else "binary_cross_entropy"
        return cls(loss, outputs, ignores_missing=ignores_missing, classes=classes)

    @cached_property
    def is_multilabel(self) -> bool:
        return self.output is SIGMOID and self.outputs > 1

    def numbers(self, targets: Array) -> Array:
        """Each row's place among the classes, or None for multilabel targets."""
        return None if self.is_multilabel else targets.ravel().astype(np.intp)

    @staticmethod
    def with_both_classes(u: Array) -> Array:
        """A logit for each of two classes, since 1 − y would round a small probability to 0."""
        return namespace(u).concatenate([-u, u], axis=1) if u.shape[1] == 1 else u

    def log_probabilities(self, u: Array) -> Array:
        """From logits (M, K, B) to (M, classes, B), finite where the probability itself rounds to 0."""
        return log_sigmoid(self.with_both_classes(u)) if self.output is SIGMOID else log_softmax(u)

    def predictions(self, outputs: Array) -> Array:
        return self.decide(outputs, 0.5)

    def decide(self, scores: Array, threshold: float) -> Array:
        """Each row's label, from logits or probabilities (K, B)."""
        classes = np.asarray(self.classes)
        if self.is_multilabel:
            return (scores > threshold).T.astype(np.int64)
        chosen = scores.argmax(axis=0) if len(scores) > 1 else (scores[0] > threshold) * (len(classes) - 1)
        if type(chosen) is np.ndarray or classes.dtype.kind not in "biuf":
            return classes[to_host(chosen)]
        return to_device_of(classes, chosen)[chosen]

    def score(self, truth: Array, guess: Array, weights: Array) -> float:
        """The accuracy. A missing one of several labels counts as right, and a row with none is left out."""
        from sklearn.metrics import accuracy_score

        if self.ignores_missing and not is_sparse(truth):
            gaps = missing(truth := truth.reshape(guess.shape))
            kept = ~gaps.reshape(len(gaps), -1).all(axis=1)
            if guess.ndim == 2:
                truth = np.asarray(np.where(gaps, guess, truth), np.int64)
            truth, guess, weights = truth[kept], guess[kept], None if weights is None else weights[kept]
            if truth.dtype.kind == "O" and guess.dtype.kind in "biuf":  # None had made objects of numbers
                truth = np.array(truth.tolist())
        # scikit-learn's metrics take neither NumPy's StringDType, nor objects other than str.
        if guess.dtype.kind == "T" or (guess.dtype.kind == "O" and not isinstance(guess[0], str)):
            numbers = {label: number for number, label in enumerate(self.classes)}
            truth, guess = ([numbers.get(label, -1) for label in np.ravel(part)] for part in (truth, guess))
        return float(accuracy_score(truth, guess, sample_weight=weights))
