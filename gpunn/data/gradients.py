"""Reading `y_gradients`: the derivatives of the targets by the features, as further targets."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data.arrays import is_sparse, to_device_of, to_host
from gpunn.data.heads import Head, known_or_zero, without_weight
from gpunn.data.reading import as_numbers, check_finite, read_weights
from gpunn.data.rows import Rows
from gpunn.program.derivatives import MOST_DERIVATIVES, goes_by_feature


def with_gradients(
    rows: Rows, head: Head, derivatives: tuple[Any, Any], sample_weight: Any, dtype: np.dtype[Any]
) -> Rows:
    """`derivatives` are `y_gradients` and `gradient_weight`, and `rows` were read with `sample_weight`."""
    given, weight = derivatives
    if given is None:
        return rows
    if head.objective.classifies:
        raise ValueError(
            f"y_gradients needs a regression's loss, not loss={head.loss!r}. Use 'squared_error'."
        )
    weight, X, outputs = checks.number("gradient_weight", weight), rows.data.X, head.predicted
    count, features = X.shape
    if is_sparse(X):
        raise ValueError("y_gradients needs dense X, and X is sparse. Pass X.toarray().")
    if features * outputs > MOST_DERIVATIVES:
        raise ValueError(
            f"y_gradients would have {features:,} features × {outputs:,} outputs for each row, and the limit "
            f"is {MOST_DERIVATIVES:,}. Use fewer features, or fit a model for each group of outputs."
        )
    given = as_numbers("y_gradients", given)
    shapes = [(count, features)] * (outputs == 1) + [(count, outputs, features)]
    if given.shape not in shapes + [(count,)] * (features == outputs == 1):
        raise ValueError(
            f"y_gradients has shape {given.shape}. Give {shapes[0]}, as input_gradients does, with NaN for "
            "a derivative that is not known."
        )
    given = given.reshape(count, outputs, features)
    check_finite("y_gradients", known_or_zero(given).reshape(count, -1), dtype)
    if not weight:
        return rows
    flat = (given.swapaxes(1, 2) if goes_by_feature(outputs, features) else given).reshape(count, -1)
    data = replace(rows.data, gradients=to_device_of(flat, rows.data.targets), gradient_weight=weight)
    if not head.ignores_missing:
        return replace(rows, data=data)
    # A row with no target still counts if it has a derivative.
    empty = to_host(np.isnan(data.targets).all(axis=1) & np.isnan(data.gradients).all(axis=1))
    weights = without_weight(read_weights(sample_weight, count, dtype), empty if empty.any() else None)
    return replace(rows, data=data, weights=weights)
