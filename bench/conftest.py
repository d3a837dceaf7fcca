import os

from bench.machine import BLAS_OVERRIDES

# Before NumPy loads. The benchmarks record which kernel they got.
for name in BLAS_OVERRIDES:
    os.environ.pop(name, None)
