"""Our estimators as steps of skl2onnx's graphs, with the outputs that it gives scikit-learn's MLP."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper
from skl2onnx import update_registered_converter
from skl2onnx.common import shape_calculator
from skl2onnx.common.data_types import DoubleTensorType
from sklearn.base import ClassifierMixin

from gpunn.data.labels import Classes
from gpunn.storage.onnx_export import coarse_columns, decide, mean_outputs
from gpunn.storage.onnx_graph import Graph, onnx_type

_CLASSIFIER_OPTIONS = {
    "zipmap": [True, False, "columns"],
    "output_class_labels": [False, True],
    "nocl": [True, False],
}


def register(cls: type) -> None:
    alias = f"Gpunn{cls.__name__}"
    if issubclass(cls, ClassifierMixin):
        update_registered_converter(cls, alias, _classifier_shapes, _convert, options=_CLASSIFIER_OPTIONS)
    else:
        update_registered_converter(cls, alias, _regressor_shape, _convert)


def _classifier_shapes(operator: Any) -> None:
    shape_calculator.calculate_linear_classifier_output_shapes(operator)
    if operator.raw_operator._ensemble().head.is_multilabel:
        operator.outputs[0].type.shape = operator.outputs[1].type.shape


def _regressor_shape(operator: Any) -> None:
    shape_calculator.calculate_linear_regressor_output_shapes(operator)
    operator.outputs[0].type.shape[1] = operator.raw_operator._ensemble().head.predicted


def _convert(scope: Any, operator: Any, container: Any) -> None:
    ensemble, x = operator.raw_operator._ensemble(), operator.inputs[0]
    dtype = np.float64 if isinstance(x.type, DoubleTensorType) else np.float32
    if dtype is np.float32 and (coarse := coarse_columns(ensemble)):
        raise ValueError(f"{coarse} Declare the input as float64.")
    g = Graph(dtype, container.target_opset_any_domain(""), f"{scope.get_unique_operator_name('gpunn')}/")
    y = mean_outputs(g, ensemble, x.full_name, ensemble.states[0].architecture.sizes[0])
    results: tuple[str, ...] = (y,)
    if isinstance(head := ensemble.head, Classes):
        classes = np.asarray(head.classes)
        if classes.dtype.kind in "buf":  # skl2onnx declares every number as int64
            classes = _as_int64(classes)
        results = decide(g, y, replace(head, classes=classes))
    for result, output in zip(results, operator.outputs):
        g("Identity", result, name=output.full_name)
    g.prune(output.full_name for output in operator.outputs)
    _copy_into(container, g)


def _as_int64(classes: Any) -> Any:
    if classes.astype(np.int64).tolist() != classes.tolist():
        raise ValueError(f"skl2onnx cannot express labels such as {classes[-1]!r}. Use the model's to_onnx.")
    return classes.astype(np.int64)


def _copy_into(container: Any, g: Graph) -> None:
    for name, array in g.constants.items():
        values = [text.encode() for text in array] if array.dtype.kind == "O" else array.ravel()
        container.add_initializer(name, onnx_type(array.dtype), list(array.shape), values)
    for node in g.nodes:
        attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        container.add_node(node.op_type, list(node.input), list(node.output), name=node.name, **attributes)
