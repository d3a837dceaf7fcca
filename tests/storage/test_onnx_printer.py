import numpy as np
import pytest

from gpunn.program.formulas.tracing import PRIMITIVES, primitive

onnxruntime = pytest.importorskip("onnxruntime")

from gpunn.storage.onnx_graph import Graph  # noqa: E402
from gpunn.storage.onnx_primitives import add_primitive  # noqa: E402

SIZES = np.array([1e-30, 1e-9, 1e-4, 0.1, 0.5, 1, 1.7, 3, 8, 30, 80])
VALUES = np.concatenate([-SIZES, [0], SIZES])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_is_numpys(name, dtype, tmp_path):
    grids = np.meshgrid(*[VALUES.astype(dtype)] * PRIMITIVES[name])
    arguments = {f"x{number}": grid.ravel() for number, grid in enumerate(grids)}
    g = Graph(dtype)
    g.output(add_primitive(g, name, *(g.input(x, dtype) for x in arguments)), "y", dtype)
    g.save(tmp_path / "formula.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "formula.onnx").run(None, arguments)
    with np.errstate(all="ignore"):
        expected = primitive(name)(*arguments.values())
    # The tails of ndtr are right only next to 1. All else must keep its digits near 0 too.
    floor = 8 * np.finfo(dtype).eps if name == "ndtr" else 0
    np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps, atol=floor)


def test_a_saved_graph_holds_only_what_its_outputs_need(tmp_path, capfd):
    g = Graph("float64")
    x = g.input("x", "float64")
    g("Mul", g("Add", x, 1.0), 2.0)
    g.output(add_primitive(g, "maximum", x, g.constant(0.0)), "y", "float64")  # a Relu, which needs no 0
    g.save(tmp_path / "graph.onnx")
    graph = pytest.importorskip("onnx").load(tmp_path / "graph.onnx").graph
    assert [node.op_type for node in graph.node] == ["Relu", "Identity"] and not graph.initializer
    onnxruntime.InferenceSession(tmp_path / "graph.onnx")
    assert capfd.readouterr().err == ""
