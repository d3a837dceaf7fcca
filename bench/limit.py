"""The limit: a step's matrix products alone, each run in the fastest of several ways.

Operands are in cache and already transposed, and nothing waits between products, so a trainer that calls
BLAS cannot reach it. One that multiplies inside its own kernel (gpunn's `fused`) may pass it.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import ThreadpoolController

from bench.machine import cores
from bench.workloads import Workload

Shape = tuple[int, int, int]  # (m, k) @ (k, n)
Way = Callable[[], float]  # seconds for one model's product

SMALL_PRODUCT = 1_000_000  # multiply-adds up to which OpenBLAS does not pack its operands


def products(workload: Workload) -> Counter[Shape]:
    """Each layer's forward product and weight gradient, and δ for every layer but the first."""
    pairs, batch = list(zip(workload.layers, workload.layers[1:], strict=False)), workload.batch
    return Counter(
        [(batch, inputs, units) for inputs, units in pairs]
        + [(inputs, batch, units) for inputs, units in pairs]
        + [(batch, units, inputs) for inputs, units in pairs[1:]]
    )


def _tiles(m: int, k: int, n: int) -> set[tuple[int, int]]:
    tiles = {(m, n)}
    for columns in {n, 64} if n % 64 == 0 else {n}:
        fitting = [rows for rows in range(8, m + 1) if m % rows == 0 and rows * k * columns <= SMALL_PRODUCT]
        tiles |= {(rows, columns) for rows in fitting[-1:]}
    return tiles


def _repeated(shape: Shape, tile: tuple[int, int], repeats: int) -> Callable[[], object]:
    """One call that does the product `repeats` times, looping in C along an axis of stride zero."""
    (m, k, n), (rows, columns) = shape, tile
    rng = np.random.default_rng(0)
    a = rng.random((m // rows, 1, rows, k), dtype=np.float32)
    b = rng.random((1, n // columns, k, columns), dtype=np.float32)
    c = np.zeros((m // rows, n // columns, rows, columns), np.float32)
    a, b, c = (as_strided(x, (repeats, *x.shape), (0, *x.strides)) for x in (a, b, c))
    return lambda: np.matmul(a, b, out=c)


def cpu_ways(shape: Shape, multiply_adds: float) -> Iterator[Way]:
    """Either orientation, whole or tiled, on BLAS's threads or on one thread of ours a core."""
    pool, blas = ThreadPoolExecutor(cores()), ThreadpoolController()
    repeats = max(1, int(min(multiply_adds / np.prod(shape), multiply_adds / 20_000)))

    def run(calls: list[Callable[[], object]]) -> float:
        with blas.limit(limits=1 if len(calls) > 1 else None):
            start = time.perf_counter()
            list(pool.map(lambda call: call(), calls))
            return (time.perf_counter() - start) / (repeats * len(calls))

    for oriented in {shape, shape[::-1]}:
        for tile in _tiles(*oriented):
            yield partial(run, [_repeated(oriented, tile, repeats) for _ in range(cores())])
    yield partial(run, [_repeated(shape, (shape[0], shape[2]), repeats)])


def gpu_ways(shape: Shape, workload: Workload) -> Iterator[Way]:
    """cuBLAS from a CUDA graph, through PyTorch: either operand transposed, as is or padded to 16 bytes."""
    import torch

    from bench.contenders.with_torch import capture, prepare

    prepare("cuda", workload.precision)
    dtype = torch.bfloat16 if workload.precision == "bfloat16" else torch.float32
    stack = (workload.models,) if workload.models > 1 else ()
    repeats = 4 if np.prod(shape) * workload.models > 1e10 else 100

    def operand(rows: int, columns: int, transposed: bool) -> torch.Tensor:
        values = torch.randn((*stack, rows, columns), dtype=dtype, device="cuda")
        return values.mT.contiguous().mT if transposed else values

    def repeat(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
        for _ in range(repeats):
            torch.matmul(a, b, out=c)

    def run(replay: Callable[[], None], *held: torch.Tensor) -> float:  # the graph does not keep them alive
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(4):
            replay()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / (4 * repeats * workload.models)

    padded = tuple(size + -size % (16 // dtype.itemsize) for size in shape)
    for (m, k, n), flip_a, flip_b in product({shape, padded}, (False, True), (False, True)):
        operands = operand(m, k, flip_a), operand(k, n, flip_b), operand(m, n, False)
        yield partial(run, capture(partial(repeat, *operands)), *operands)


def rates(workload: Workload, device: str, rehearse: bool) -> Iterator[float]:
    """Rows a second, again and again, if a step were nothing but its products."""
    counts, best = products(workload), {}
    for shape in counts:
        ways = gpu_ways(shape, workload) if device == "cuda" else cpu_ways(shape, 1e5 if rehearse else 5e8)
        best[shape] = min(ways, key=lambda way: min(way(), way()))
    while True:
        yield workload.batch / sum(n * min(best[shape]() for _ in range(3)) for shape, n in counts.items())
