"""The `products` contender: a step's matrix products alone, each run in the fastest of several ways.

Operands are in cache, aligned and laid out as suits BLAS best, and nothing waits between products. BLAS is
slow on a very thin product, which a trainer can do in a loop of its own, so that is counted at the best rate
of any product in the step. A trainer that leaves its other products to BLAS cannot be as fast. One with
products of its own (gpunn's `compiled` and `fused`) may be faster.
"""

import math
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise, product

import numpy as np
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import ThreadpoolController

from bench.machine import cores
from bench.workloads import Array, Workload

Shape = tuple[int, int, int]  # (m, k) @ (k, n)
Way = Callable[[], float]  # seconds for one model's product

SMALL_PRODUCT = 1_000_000  # multiply-adds up to which OpenBLAS does not pack its operands
THIN = 8  # a product with a side shorter than this fills no vector register


def products(workload: Workload) -> Counter[Shape]:
    """Each layer's forward product and weight gradient, and δ for each layer that has parameters below."""
    pairs, batch = list(pairwise(workload.widths)), workload.batch
    return Counter(
        [(batch, inputs, units) for inputs, units in pairs]
        + [(inputs, batch, units) for inputs, units in pairs]
        + [
            (batch, units, inputs)
            for inputs, units in (pairs if workload.modern or workload.grid else pairs[1:])
        ]
    )


def _tiles(m: int, k: int, n: int) -> set[tuple[int, int]]:
    tiles = {(m, n)}
    for columns in {n, 64} if n % 64 == 0 else {n}:
        fitting = [rows for rows in range(8, m + 1) if m % rows == 0 and rows * k * columns <= SMALL_PRODUCT]
        tiles |= {(rows, columns) for rows in fitting[-1:]}
    return tiles


def _aligned(*shape: int, transposed: bool = False) -> Array:
    """Ones that start on a cache line, which NumPy's own arrays need not."""
    if transposed:
        return _aligned(*shape[:-2], shape[-1], shape[-2]).mT
    buffer = np.ones(math.prod(shape) + 16, np.float32)
    return buffer[-buffer.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def _repeated(
    shape: Shape, tile: tuple[int, int], repeats: int, flips: tuple[bool, bool]
) -> Callable[[], object]:
    """One call that does the product `repeats` times, looping in C along an axis of stride zero."""
    (m, k, n), (rows, columns) = shape, tile
    a = _aligned(m // rows, 1, rows, k, transposed=flips[0])
    b = _aligned(1, n // columns, k, columns, transposed=flips[1])
    c = _aligned(m // rows, n // columns, rows, columns)
    a, b, c = (as_strided(x, (repeats, *x.shape), (0, *x.strides)) for x in (a, b, c))
    return lambda: np.matmul(a, b, out=c)


def cpu_ways(shape: Shape, multiply_adds: float) -> Iterator[Way]:
    """Each orientation and layout, whole or tiled, on BLAS's threads or on one thread of ours a core."""
    pool, blas = ThreadPoolExecutor(cores()), ThreadpoolController()
    repeats = max(1, int(min(multiply_adds / np.prod(shape), multiply_adds / 20_000)))

    def run(calls: list[Callable[[], object]]) -> float:
        with blas.limit(limits=1 if len(calls) > 1 else None):
            start = time.perf_counter()
            list(pool.map(lambda call: call(), calls))
            return (time.perf_counter() - start) / (repeats * len(calls))

    for oriented in {shape, shape[::-1]}:
        for tile, flips in product(_tiles(*oriented), [(False, False), (True, False), (False, True)]):
            yield partial(run, [_repeated(oriented, tile, repeats, flips) for _ in range(cores())])
    yield partial(run, [_repeated(shape, (shape[0], shape[2]), repeats, (False, False))])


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


def step_seconds(counts: Counter[Shape], seconds: dict[Shape, float]) -> float:
    """From the time of each product that is not thin."""
    fastest = min(taken / math.prod(shape) for shape, taken in seconds.items())
    return sum(
        count * (fastest * math.prod(shape) if min(shape) < THIN else seconds[shape])
        for shape, count in counts.items()
    )


def rates(workload: Workload, device: str, rehearse: bool) -> Iterator[float]:
    """Rows a second, again and again, if a step were nothing but its products."""
    counts, best = products(workload), {}
    for shape in [shape for shape in counts if min(shape) >= THIN]:
        ways = gpu_ways(shape, workload) if device == "cuda" else cpu_ways(shape, 1e5 if rehearse else 5e8)
        best[shape] = min(ways, key=lambda way: min(way(), way()))
    while True:
        seconds = {shape: min(way() for _ in range(3)) for shape, way in best.items()}
        yield workload.batch / step_seconds(counts, seconds)
