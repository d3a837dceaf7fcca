"""Class labels of any type, to targets and back. Two classes share one sigmoid unit, as in scikit-learn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data.arrays import namespace, to_device_of, to_host
from gpunn.data.reading import check_finite
from gpunn.data.rows import Rows
from gpunn.formulas.losses import log_sigmoid, log_softmax
from gpunn.layers.architecture import Architecture, Array
from gpunn.training.ranks import Ranks


def distinct(y: Array, name: str = "y") -> Array:
    """The sorted classes of a column of labels."""
    if y.dtype.kind == "O":
        try:
            classes = np.array(sorted(set(y.tolist())), object)
            missing = any(label is None or label != label for label in classes)
        except TypeError:
            missing = True
        if missing:
            kinds = sorted({type(label).__name__ for label in y})
            raise ValueError(
                f"{name} has missing or mixed labels ({', '.join(kinds)}). Give each row one, of one type."
            )
        numbers = np.array(classes.tolist())
    else:
        check_finite(name, y, np.dtype(np.float64))
        numbers = classes = np.unique(y)
    if numbers.dtype.kind == "f" and (fractions := numbers[numbers != np.floor(numbers)]).size:
        raise ValueError(
            f"Unknown label type: continuous. {name} holds {fractions[0]:g}, which is no class. "
            "For a quantity use a regressor; for classes give whole numbers or text."
        )
    return classes


def check_indicators(y: Array, name: str) -> Array:
    if not np.isin(y, (0, 1)).all():
        raise ValueError(
            f"Unknown label type: {name} has {y.shape[1]} columns, and values other than 0 and 1. "
            "Multioutput classes are not supported: give one column of labels, or a 0/1 column a label."
        )
    return y.astype(bool)


def encode(y: Array, classes: Array, name: str) -> Array:
    """Targets for one column of labels: int32 (rows,) for softmax, and bool (rows, 1) for two classes."""
    present = distinct(y, name)
    numbers = {label: number for number, label in enumerate(classes.tolist())}
    if unknown := [label for label in present.tolist() if label not in numbers]:
        raise ValueError(
            f"{name} has classes not in `self.classes_`: {unknown[:10]}, beside {classes.tolist()[:20]}. "
            "Name every class in the first call of partial_fit, or include them in fit's y."
        )
    if y.dtype.kind == "O":
        codes = np.fromiter(map(numbers.__getitem__, y), np.int32, len(y))
    else:
        codes = np.array([numbers[label] for label in present.tolist()], np.int32)[present.searchsorted(y)]
    return codes if len(classes) > 2 else codes.astype(bool)[:, None]


def is_multilabel(architecture: Architecture) -> bool:
    return architecture.loss == "binary_cross_entropy" and architecture.sizes[-1] > 1


def class_weights(class_weight: Any, classes: Array, rows: Rows, ranks: Ranks) -> Array:
    targets = rows.data.targets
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
    totals = ranks.sum(np.bincount(targets.ravel(), rows.weights, len(classes)).astype(float))
    return np.divide(totals.sum() / len(classes), totals, out=np.zeros_like(totals), where=totals > 0)


def reweighed(rows: Rows, by_class: Array) -> Rows:
    weights = by_class[rows.data.targets.ravel().astype(np.intp)]
    return Rows(rows.data, weights if rows.weights is None else weights * rows.weights)


def decide(scores: Array, threshold: float, classes: Array, multilabel: bool) -> Array:
    """Each row's label, from logits or probabilities (K, B)."""
    if multilabel:
        return (scores > threshold).T.astype(np.int64)
    chosen = scores.argmax(axis=0) if len(scores) > 1 else (scores[0] > threshold) * (len(classes) - 1)
    if type(chosen) is np.ndarray or classes.dtype.kind not in "biuf":
        return classes[to_host(chosen)]
    return to_device_of(classes, chosen)[chosen]


def class_logits(u: Array) -> Array:
    """A logit for each of two classes, since 1 − y would round a small probability to 0."""
    return namespace(u).concatenate([-u, u], axis=1) if u.shape[1] == 1 else u


def log_probabilities(u: Array, architecture: Architecture) -> Array:
    """From logits (M, K, B) to (M, classes, B), finite where the probability itself rounds to 0."""
    return log_softmax(u) if architecture.loss == "cross_entropy" else log_sigmoid(class_logits(u))
