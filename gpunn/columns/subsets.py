"""Some rows of columns that are already read: to fit an encoder to, or to encode without reading again."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpunn.columns.columns import Categories, Columns, Numbers, Texts, is_constant
from gpunn.columns.encoding import Encoder
from gpunn.columns.fitted import TextColumn
from gpunn.columns.readers import CategoryReader
from gpunn.program.parameters import Array

_CHUNK_INPUTS = 1 << 20


def take(columns: Columns, rows: Array) -> Columns:
    """As if the table had only these rows, so without the categories that they lack."""
    subset = replace(columns, rows=len(rows), used={}, left_out=dict(columns.left_out), notes={})
    for position, column in columns.used.items():
        own = replace(column, values=column.values[rows])
        if isinstance(own, Categories):
            known = own.reader.categories
            counts = np.bincount(own.values, minlength=len(known))[: len(known)]
            reader = CategoryReader([category for category, count in zip(known, counts) if count > 1])
            common = int((counts[: own.common] > 1).sum())
            own = replace(own, reader=reader, values=_codes(own, reader, slice(None)), common=common)
            varies = len(reader.categories) > 0
        else:
            finite = own.values[np.isfinite(own.values)]
            varies = len(finite) > 0 and (len(finite) < len(rows) or not is_constant(finite))
        if varies:
            subset.used[position] = own
    return subset


def _codes(column: Categories, reader: CategoryReader, rows: Array) -> Array:
    """The rows' codes by another reader."""
    if reader is column.reader:
        return column.values[rows]
    known = [reader.read_cell(category, {}) for category in column.reader.categories]
    return np.array([*known, len(reader.categories), reader.read_cell(None, {})], np.int32)[
        column.values[rows]
    ]


def _text_inputs(fitted: TextColumn, column: Texts, rows: Array) -> Array:
    present, codes = np.unique(column.values[rows], return_inverse=True)
    return fitted.inputs(fitted.terms.tf_idf([column.distinct[code] for code in present]))[codes]


def input_chunks(encoder: Encoder, columns: Columns, rows: Array) -> Iterator[Array]:
    """What `encoder.chunks` gives for these rows of the table."""
    step = max(1, _CHUNK_INPUTS // encoder.n_inputs)
    for start in range(0, len(rows), step):
        some, numbers, codes, texts = rows[start : start + step], [], [], []
        for fitted in encoder.layout.columns:
            column = columns.used[fitted.position]
            if isinstance(column, Numbers):
                numbers.append(column.values[some])
            elif isinstance(fitted, TextColumn) and isinstance(column, Texts):
                texts.append(_text_inputs(fitted, column, some))
            else:
                codes.append(_codes(column, fitted.reader, some))  # type: ignore[arg-type, union-attr]
        yield encoder._inputs(np.reshape(numbers, (-1, len(some))), np.reshape(codes, (-1, len(some))), texts)


def inputs_for(encoder: Encoder, columns: Columns, rows: Array) -> Array:
    return np.concatenate(list(input_chunks(encoder, columns, rows)))


def at_most(rows: Array, most: int, generator: np.random.Generator | np.random.RandomState) -> Array:
    return rows if len(rows) <= most else np.sort(generator.choice(rows, most, replace=False))
