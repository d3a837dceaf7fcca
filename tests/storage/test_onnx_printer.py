import numpy as np
import pytest

from gpunn.formulas.formula import Formula
from gpunn.formulas.tracing import PRIMITIVES, primitive

onnxruntime = pytest.importorskip("onnxruntime")

from gpunn.formulas.printers.onnx import add_formula  # noqa: E402
from gpunn.storage.onnx_graph import Graph  # noqa: E402

SIZES = np.array([1e-30, 1e-9, 1e-4, 0.1, 0.5, 1, 1.7, 3, 8, 30, 80])
VALUES = np.concatenate([-SIZES, [0], SIZES])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_is_numpys(name, dtype, tmp_path):
    grids = np.meshgrid(*[VALUES.astype(dtype)] * PRIMITIVES[name])
    arguments = {f"x{number}": grid.ravel() for number, grid in enumerate(grids)}
    formula, g = Formula.trace(lambda *args: [primitive(name)(*args)], len(grids)), Graph(dtype)
    g.output(*add_formula(g, formula, [g.input(x, dtype) for x in arguments]), "y", dtype)
    g.save(tmp_path / "formula.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "formula.onnx").run(None, arguments)
    with np.errstate(all="ignore"):
        (expected,) = formula(*arguments.values())
    # The tails of these two are right only next to 1. All else must keep its digits near 0 too.
    floor = 8 * np.finfo(dtype).eps if name in ("expit", "ndtr") else 0
    np.testing.assert_allclose(found, expected, rtol=16 * np.finfo(dtype).eps, atol=floor)
