import numpy as np
import pytest
from scipy import special

from gpunn.engines.numba import compiler
from gpunn.engines.numba.calls import address
from gpunn.program.formulas.tracing import primitive

SOURCE = """
import numpy as np
from gpunn.engines.numba.native.primitives import *
from gpunn.engines.numba.native.vectors import *

def op(first, second):
    zero, size = zeros(np.{dtype}, 8), {dtype.itemsize}
    for at in range(0, {count} * size, 8 * size):
        x, y = load(first + at, zero), load(second + at, zero)
        store(first + at, {call})
"""


def compiled(call, x, y):
    source, result = SOURCE.format(dtype=x.dtype, count=len(x), call=call), x.copy()
    compiler.as_function(compiler.load([source])[source])(address(result), address(y))
    return result


def numbers(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    any_size = rng.choice([-1, 1], 2000) * np.exp(rng.uniform(np.log(info.tiny) - 5, np.log(info.max), 2000))
    near_overflow = np.log(info.max) * rng.uniform(-1.01, 1.01, 2000)
    edges = [0, 1, -1, np.inf, -np.inf, np.nan, info.max, -info.max]
    near_zeros = np.arange(-100, 100) * np.pi / 2
    return np.r_[3 * rng.normal(size=2000), any_size, near_overflow, edges, near_zeros].astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "expit", "tanh", "log", "log1p", "sin", "cos", "ndtr"])
def test_functions_are_accurate_to_rounding(name, dtype):
    x, info = numbers(dtype), np.finfo(dtype)
    with np.errstate(all="ignore"):
        wide = x.astype(np.float64)
        expected = (getattr(np, name, None) or getattr(special, name))(wide).astype(dtype)
        # In the far tail, SciPy's own ndtr is off by the rounding of x².
        roundings = 8 + np.clip(wide, -40, 0) ** 2 * (dtype == np.float64) if name == "ndtr" else 3
        actual, finite = compiled(f"{name}(x)", x, x), np.isfinite(expected)
        is_close = np.abs(actual - expected) <= roundings * info.eps * np.abs(expected) + info.tiny
    assert is_close[finite].all(), x[finite & ~is_close]
    np.testing.assert_array_equal(actual[~finite], expected[~finite])


@pytest.mark.parametrize(
    ("call", "reference"),
    [
        ("maximum(x, y)", np.maximum),
        ("minimum(x, y)", np.minimum),
        ("weighted(x, y)", primitive("weighted")),
        ("where(x, y, 5)", lambda x, y: np.where(x, y, 5)),
        ("sign(x) * sqrt(absolute(y))", lambda x, y: np.sign(x) * np.sqrt(np.abs(y))),
        ("(x < y) + 2 * (x <= y) + 4 * (x != y)", lambda x, y: (x < y) + 2 * (x <= y) + 4 * (x != y)),
    ],
)
def test_nan_and_infinity_keep_their_meaning(call, reference):
    edges = np.array([0, 1, -1, 2, -0.5, np.inf, -np.inf, np.nan], np.float32)
    x, y = np.repeat(edges, 8), np.tile(edges, 8)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(compiled(call, x, y), reference(x, y))
