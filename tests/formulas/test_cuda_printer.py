"""Printed CUDA against NumPy and SciPy, at ordinary values and at the edges."""

import itertools

import numpy as np
import pytest

from gpunn.engines.cuda.source import source
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.printers.cuda import device_function
from gpunn.program.formulas.tracing import PRIMITIVES, primitive

pytestmark = pytest.mark.gpu
VALUES = [0, 1, -1, 1e-9, 0.3, -2.5, 9, -30, 80, -800, 12345.678, np.inf, -np.inf, np.nan]


def on_device(formula, arguments):
    import cupy

    inputs = [f"x{number}" for number in range(formula.inputs)]
    outputs = [f"y{number}" for number in range(len(formula.outputs))]
    kernel = cupy.ElementwiseKernel(
        ", ".join(f"T {name}" for name in inputs),
        ", ".join(f"T {name}" for name in outputs),
        f"printed({', '.join(inputs + outputs)})",
        preamble=source("primitives.cuh") + device_function(formula, "printed"),
    )
    return [result.get() for result in kernel(*map(cupy.asarray, arguments))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-13)])
def test_every_primitive_is_numpys(dtype, tolerance):
    def everything(*arguments):
        return [primitive(name)(*arguments[:count]) for name, count in PRIMITIVES.items()]

    arguments = np.array(list(itertools.product(VALUES, repeat=3)), dtype).T.copy()
    with np.errstate(all="ignore"):
        expected = everything(*arguments)
    for name, result, right in zip(PRIMITIVES, on_device(Formula.trace(everything, 3), arguments), expected):
        floor = tolerance / 10 if name in ("sin", "cos") else 0
        np.testing.assert_allclose(result, right, tolerance, floor, err_msg=name)


def test_the_order_of_operations_and_every_digit_of_a_constant_are_kept():
    formula = Formula.trace(lambda x: [(x + 1e17) - 1e17, x * -0.1234567890123456, x, 2], 1)
    assert np.ravel(on_device(formula, np.ones((1, 1)))).tolist() == [0, -0.1234567890123456, 1, 2]


def test_constants_beyond_float32_become_infinite_or_zero():
    formula = Formula.trace(lambda x: [np.minimum(x, 1e300), x * 1e-300], 1)
    assert np.ravel(on_device(formula, np.ones((1, 1), np.float32))).tolist() == [1, 0]
