"""The work that `graph` gives a GPU, counted with no card: tests/cudasim/run python -m bench.gpu_work

Instructions are those of NVRTC's own machine code. The other counts are the simulated device's.
"""

from __future__ import annotations

import ctypes
import importlib
import os
import struct
from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import cupy
import numpy as np

from gpunn import Network
from gpunn.engines.backend import choose_device
from gpunn.engines.cuda import cublas, kernel

ARCHITECTURES = 75, 80, 90, 120
TILE = 128
_EXIT = 0x94D  # the low 12 of an instruction's 128 bits


class Source(NamedTuple):
    code: str
    options: tuple[str, ...]

    def compiled(self, architecture: int) -> tuple[str, bytes]:
        """The PTX, and the cubin from NVRTC itself, since the simulator replaces what CuPy reads."""
        program = cupy.cuda.compiler._NVRTCProgram(self.code, "kernel.cu", method="ptx")
        flags = "-ftz=true", f"-arch=sm_{architecture}", "--device-as-default-execution-space"
        ptx, _ = program.compile((*self.options, *flags))
        nvrtc = ctypes.CDLL(f"libnvrtc.so.{cupy.cuda.nvrtc.getVersion()[0]}")
        handle, size = ctypes.c_void_p(program.ptr), ctypes.c_size_t()
        nvrtc.nvrtcGetCUBINSize(handle, ctypes.byref(size))
        cubin = ctypes.create_string_buffer(size.value)
        nvrtc.nvrtcGetCUBIN(handle, cubin)
        return ptx.decode(), cubin.raw


def kernel_sources(work: Callable[[], object]) -> list[Source]:
    """Those of gpunn's kernels that `work` launches, as CuPy gives them to NVRTC."""
    for cache in (kernel._elementwise_kernel, kernel._raw_kernel):
        cache.cache_clear()
    cupy.clear_memo()
    compiler = cupy.cuda.compiler
    with mock.patch.object(
        compiler, "_compile_with_cache_cuda", wraps=compiler._compile_with_cache_cuda
    ) as spy:
        work()
    return [Source(*call.args[:2]) for call in spy.call_args_list if " gpunn_" in call.args[0]]


def instructions(cubin: bytes) -> int:
    """From the kernel's start to its last exit. A thread of a kernel with no branch runs each once."""
    (table,), (size, count) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<HH", cubin, 58)
    sections = [struct.unpack_from("<IIQQQQ", cubin, table + number * size) for number in range(count)]
    ((start, length),) = [(start, length) for _, _, flags, _, start, length in sections if flags & 4]  # code
    opcodes = np.frombuffer(cubin, "<u2", length // 2, start)[::8] & 0xFFF
    return int(np.flatnonzero(opcodes == _EXIT)[-1]) + 1


def fitter(sizes: list[int], batch: int, steps: int = 1, **options: Any) -> Callable[[int], object]:
    """Fits a ReLU classifier for a number of epochs."""
    rng = np.random.default_rng(0)
    X, labels = (
        rng.normal(size=(steps * batch, sizes[0])).astype(np.float32),
        rng.integers(0, 2, steps * batch),
    )
    options.setdefault("engine", "graph")
    return lambda epochs: Network(sizes, device="cuda", random_state=0, **options).fit(
        X, labels, epochs, batch
    )


def relu_kernels(precision: str) -> tuple[Source, Source]:
    """Those that give h and δ."""
    sources = kernel_sources(lambda: fitter([3, 4, 2], 8, precision=precision)(1))
    value, slope = (source for source in sources if " gpunn_map_" in source.code)
    return value, slope


def step_counts(sizes: list[int], batch: int, **options: Any) -> dict[str, int]:
    """What one more step adds to an epoch."""
    choose_device("cuda")  # whose first use runs a check
    counts: list[Counter[str]] = []
    for steps in (1, 2):
        with importlib.import_module("cudasim").count() as counted:
            fitter(sizes, batch, steps, **options)(1)
        counts.append(counted)
    return {name: counts[1][name] - counts[0][name] for name in counts[1]}


def longest_chain(work: Callable[[], object]) -> int:
    """The most nodes that must run one after another, in the last graph that `work` launches."""
    device = importlib.import_module("cudasim.device")
    with mock.patch.object(device, "replay", wraps=device.replay) as replay:
        work()
    depths: list[tuple[int, int, int]] = []  # each node's stream, its place on that stream, and its depth
    for _, stream, seen in replay.call_args.args[0].nodes:
        earlier = [depth for other, place, depth in depths if seen.get(other, 0) >= place]
        depths.append((stream, seen[stream], 1 + max(earlier, default=0)))
    return max(depth for _, _, depth in depths)


def chain_a_step(sizes: list[int], batch: int) -> int:
    return longest_chain(lambda: fitter(sizes, batch, 2)(1)) - longest_chain(
        lambda: fitter(sizes, batch, 1)(1)
    )


def products(work: Callable[[], object]) -> list[tuple[Any, Any, Any]]:
    """The arrays a, b and out of each product that `work` binds."""
    with mock.patch.object(
        cublas.Products, "record", autospec=True, side_effect=cublas.Products.record
    ) as spy:
        work()
    return [call.args[1:] for call in spy.call_args_list]


def gradient_tiles(sizes: list[int]) -> list[tuple[int, ...]]:
    """Down and across each layer's gradient. Its product is the one that sums over the batch of 24."""
    results = [
        out for a, _, out in products(lambda: fitter(sizes, 24, engine="eager")(1)) if a.shape[2] == 24
    ]
    return [tuple(-(-extent // TILE) for extent in out.shape[1:]) for out in results]


def main() -> None:
    print("Instructions an element, on", ", ".join(f"sm_{number}" for number in ARCHITECTURES))
    for precision, elements in (("float32", 4), ("bfloat16", 8)):
        for name, source in zip(("ReLU", "its δ"), relu_kernels(precision)):
            counts = [instructions(source.compiled(number)[1]) / elements for number in ARCHITECTURES]
            print(f"  {name}, {precision}:", ", ".join(f"{count:.1f}" for count in counts))
    if not os.environ.get("CUDASIM"):
        return
    tabular = [54, 128, 128, 7]
    modern = {"embedding": 6, "layer_norm": True, "residual": True, "activation": "silu", "dropout": 0.1}
    for name, options in (
        ("tabular", {}),
        ("tabular, bfloat16", {"precision": "bfloat16"}),
        ("modern", modern),
    ):
        step = step_counts(tabular, 256, **options)
        print(
            f"A step of {name}: {step['kernels']} kernels and {step['gemms']} products; the kernels read "
            f"{step['kernel_bytes_read']:,} bytes and write {step['kernel_bytes_written']:,}"
        )
    print("Nodes of a step of tabular that wait for each other:", chain_a_step(tabular, 256))
    tiles = gradient_tiles([1024, 1024, 1024, 1024, 10])
    print(
        f"Tiles of {TILE} in wide's gradient products:",
        ", ".join(f"{down} × {across}" for down, across in tiles),
    )


if __name__ == "__main__":
    main()
