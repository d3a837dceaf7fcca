"""A small builder of ONNX graphs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpunn.errors import warn
from gpunn.storage.writing import PathLike, holds_data, write_atomically

try:
    from onnx import ModelProto, checker, defs, helper, numpy_helper
except ImportError as error:
    raise ImportError('to_onnx needs the onnx package: pip install ".[onnx]".') from error

_IR_VERSION, _ML_DOMAIN, _ML_OPSET = 8, "ai.onnx.ml", 2
_MOST_BYTES = 2**31 - 2**20  # of a protocol buffer


def onnx_type(dtype: Any) -> int:
    """ONNX's number for a NumPy type. Text is `str` or `object`."""
    dtype = np.dtype(dtype)
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(object) if dtype.kind == "U" else dtype))


def _is_onnx(path: PathLike) -> bool:
    """By its ending, or by the start that gpunn gives it."""
    start = ModelProto(ir_version=_IR_VERSION, producer_name="gpunn").SerializeToString()
    with open(path, "rb") as file:
        return os.path.realpath(path).lower().endswith(".onnx") or file.read(len(start)) == start


class Graph:
    """`g("Add", x, array)` adds a node, and gives the name of its result.

    An operand is a value's name, an array, or a Python float, which becomes a constant of the graph's
    `dtype`. The graph's own names begin with `prefix`, so that they cannot be a column's.
    """

    def __init__(self, dtype: Any, opset: int = 17, prefix: str = "gpunn/") -> None:
        self.dtype, self.opset, self._prefix = np.dtype(dtype), opset, prefix
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray[Any, Any]] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def __call__(self, operator: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        return self.several(operator, operands, [name], **attributes)[0]

    def several(
        self, operator: str, operands: Sequence[Any], names: Sequence[str], **attributes: Any
    ) -> list[str]:
        """A node with a result for each of `names`. An empty name is replaced by a new one."""
        own = f"{self._prefix}{operator}_{len(self.nodes)}"
        results = [name or f"{own}.{number}" for number, name in enumerate(names)]
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        attributes.setdefault("domain", "" if defs.has(operator) else _ML_DOMAIN)
        self.nodes.append(helper.make_node(operator, inputs, results, own, **attributes))
        return results

    def constant(self, value: Any) -> str:
        name = f"{self._prefix}constant_{len(self.constants)}"
        self.constants[name] = np.array(value, self.dtype) if type(value) is float else np.asarray(value)
        return name

    def cast(self, x: str, dtype: Any = None) -> str:
        """Converts x to `dtype`, by default the graph's own."""
        return self("Cast", x, to=onnx_type(self.dtype if dtype is None else dtype))

    def sum(self, x: str, axis: int, keepdims: bool = False) -> str:
        if self.opset < 13:
            return self("ReduceSum", x, axes=[axis], keepdims=int(keepdims))
        return self("ReduceSum", x, np.array([axis], np.int64), keepdims=int(keepdims))

    def input(self, name: str, dtype: Any, *shape: int) -> str:
        """Declare an input with any number of rows, each of this shape."""
        self._inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), ["rows", *shape]))
        return name

    def output(self, x: str, name: str, dtype: Any, *shape: int) -> None:
        """Declare an output likewise. If an input has its name, it gains an underscore."""
        usual = name
        while name in {value.name for value in self._inputs}:
            name += "_"
        if name != usual:
            warn(f"The graph's output is named {name!r}, since a column has its usual name, {usual!r}.")
        self("Identity", x, name=name)
        self._outputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), ["rows", *shape]))

    def prune(self, outputs: Iterable[str]) -> None:
        """Drops the nodes and constants that these outputs do not need. Nothing may be added afterwards.

        A runtime warns of each unused constant whenever it loads the file.
        """
        needed, kept = set(outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        self.nodes = kept[::-1]
        self.constants = {name: array for name, array in self.constants.items() if name in needed}

    def save(self, path: PathLike) -> None:
        if holds_data(path) and not _is_onnx(path):
            raise ValueError(
                f"{os.fspath(path)!r} was not written: it holds something other than an ONNX model. "
                "Name another file, or delete it first."
            )
        self.prune(output.name for output in self._outputs)
        if (size := sum(array.nbytes for array in self.constants.values())) > _MOST_BYTES:
            raise ValueError(f"The weights take {size:,} bytes, and one ONNX file holds 2 GB. Use save.")
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        opsets = [helper.make_opsetid("", self.opset)]
        if any(node.domain for node in self.nodes):
            opsets.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
        graph = helper.make_graph(self.nodes, "gpunn", self._inputs, self._outputs, constants)
        model = helper.make_model(graph, producer_name="gpunn", ir_version=_IR_VERSION, opset_imports=opsets)
        checker.check_model(model)
        write_atomically(path, model.SerializeToString())
