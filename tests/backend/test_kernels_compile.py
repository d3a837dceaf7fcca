"""Every kernel through NVRTC for each generation of GPU. It needs CuPy, but no device or driver."""

import numpy as np
import pytest

from gpunn.formulas.activations import ACTIVATIONS
from gpunn.formulas.losses import LOSSES
from gpunn.optimizers import OPTIMIZERS

cupy = pytest.importorskip("cupy")
ml_dtypes = pytest.importorskip("ml_dtypes")
kernels = pytest.importorskip("gpunn.engines.cuda.kernels")
ARRAY, INDEXER, SCALAR = 1, 2, 3


def elementwise_source(kernel, types, name):
    """What CuPy would generate at the first call; only its private functions give that without a device."""
    private = cupy._core._kernel
    dtypes = [
        tuple(np.dtype(p.dtype or types[p.ctype]) for p in side)
        for side in (kernel.in_params, kernel.out_params)
    ]
    *_, type_map = kernel._decide_params_type(*dtypes)
    kinds = [SCALAR if p.dtype and not p.raw else ARRAY for p in kernel.in_params] + [ARRAY] * kernel.nout
    infos = [
        private._ArgInfo(kind, cupy.ndarray, dtype, 1, True, True)
        for kind, dtype in zip(kinds, sum(dtypes, ()))
    ]
    infos.append(private._ArgInfo(INDEXER, cupy._core._carray.Indexer, None, 1, True, True))
    return private._get_elementwise_kernel_code(
        tuple(infos), type_map, kernel.params, kernel.operation, name, kernel.preamble
    )


def every_elementwise_kernel():
    yield kernels.row_order()
    for flag in (False, True):
        yield kernels.gather(*[flag] * 5)
        yield from (kernels.update(name, *[flag] * 3) for name in OPTIMIZERS)
    yield from (make(name, True) for name in ACTIVATIONS for make in (kernels.activate, kernels.times_slope))
    yield from (make(name) for name in LOSSES for make in (kernels.loss, kernels.score))


def compiled(source, architecture, names=()):
    options = *cupy._core.core.assemble_cupy_compiler_options(()), "-ftz=true", f"-arch=sm_{architecture}"
    program = cupy.cuda.compiler._NVRTCProgram(source, "kernels.cu", name_expressions=names, method="cubin")
    return program.compile((*options, "--device-as-default-execution-space"))[0]


@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize(
    ("weights", "operands"), [("float32", "float32"), ("float64", "float64"), ("float32", "bfloat16")]
)
def test_every_kernel_compiles(architecture, weights, operands):
    types = {"T": weights, "H": operands, "X": "uint8", "Y": "float16", "I": "int32", "J": "int64"}
    headers = [*cupy._core.core._cupy_header_list, "cupy/float16.cuh", "cupy/bfloat16.cuh"]
    elementwise = list(every_elementwise_kernel())
    # One program, a namespace a kernel: the headers take most of the time.
    source = "".join(f"#include <{header}>\n" for header in headers) + "".join(
        f"namespace k{n} {{ {elementwise_source(kernel, types, f'kernel_{n}_')} }}\n"
        for n, kernel in enumerate(elementwise)
    )
    binary = compiled(source, architecture)
    assert all(f"kernel_{n}_".encode() in binary for n in range(len(elementwise)))
    raw = [kernels.many_outputs(name, weights, operands) for name in LOSSES]
    for group in (raw, [kernels.take_totals(), kernels.gradient_squares(weights)]):
        binary = compiled(group[-1].source, architecture, [kernel.name for kernel in group])
        assert all(kernel.name.partition("<")[0].encode() in binary for kernel in group)
