"""The first layer's two products for sparse inputs, at a cost that goes by their non-zeros."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


class SparseInputs:
    """Stands for [1; x]. Each model's batch is held as CSR over just the columns that it uses."""

    def __init__(self, stack: Stack, batch: int) -> None:
        self._stack, self._batch = stack, batch
        self._held: list[Any] = [None] * stack.models
        # Centring would fill in the zeros, so its part of each product is taken apart: (x − shift) · factor.
        scaling = stack.input_scaling
        self._centres = None if scaling is None else (scaling[:, 0] * scaling[:, 1]).astype(stack.dtype)

    @property
    def mT(self) -> SparseInputs:
        return copy.copy(self)  # shares the batches; only the gradient's product takes the transpose

    def hold(self, model: int, rows: Any, live: Array = None) -> None:
        """Take CSR `rows`, at most a batch of them. Those that `live` does not mark count as empty."""
        columns, indices = np.unique(rows.indices, return_inverse=True)
        values = rows.data
        if self._stack.input_scaling is not None:
            values = values * self._stack.input_scaling[model, 1, rows.indices]
        if live is not None:
            values = values * np.repeat(live, np.diff(rows.indptr))
        starts = np.pad(rows.indptr, (0, self._batch - rows.shape[0]), "edge")
        compact = type(rows)((values.astype(self._stack.dtype), indices, starts), (self._batch, len(columns)))
        self._held[model] = 1 + columns, compact

    def forward(self, theta: Array, out: Array) -> None:
        for model, (columns, x) in enumerate(self._held):
            np.add((x @ theta[model].T[columns]).T, theta[model, :, :1], out=out[model])
            if self._centres is not None:
                out[model] -= theta[model, :, 1:] @ self._centres[model, :, None]

    def gradient(self, delta: Array, out: Array) -> None:
        for model, (columns, x) in enumerate(self._held):
            by_input = out[model].T
            # The update uses the gradient as scratch, so all of it is cleared.
            by_input.fill(0)
            by_input[0] = delta[model].sum(axis=1)
            by_input[columns] = x.T @ delta[model].T
            if self._centres is not None:
                by_input[1:] -= np.outer(self._centres[model], by_input[0])
