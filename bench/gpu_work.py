"""The work that gpunn gives a GPU, counted with no card: tests/cudasim/run python -m bench.gpu_work

Instructions are those of NVRTC's own machine code. The other counts are the simulated device's.
"""

from __future__ import annotations

import argparse
import importlib
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import cupy
import numpy as np

from bench.gpu_code import Source
from bench.table_speed import made_up
from bench.workloads import MODERN, WORKLOADS
from gpunn import HashGrid, Network, TabularRegressor
from gpunn.command.measuring import ENGINE_OF, compiling_afresh
from gpunn.engines.backend import choose_device
from gpunn.engines.cuda import cublas, feed, kernel
from gpunn.engines.cuda.fused import arguments, engine, rules
from gpunn.training.plan import Planner

ARCHITECTURES = 75, 80, 90, 120
COUNTED = "tiny", "tabular", "mnist", "modern"
TILE = 128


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


def fitter(sizes: Sequence[int], batch: int, steps: int = 1, **options: Any) -> Callable[[int], object]:
    """Fits a ReLU network for a number of epochs: a classifier, unless it has one output."""
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((steps * batch, sizes[0]), np.float32), rng.integers(0, 2, steps * batch)
    options = {"engine": "graph", "loss": "squared_error" if sizes[-1] == 1 else "cross_entropy"} | options
    return lambda epochs: Network(sizes, device="cuda", random_state=0, **options).fit(X, y, epochs, batch)


def relu_kernels(precision: str) -> tuple[Source, Source]:
    """Those that give h and δ."""
    sources = kernel_sources(lambda: fitter([3, 4, 2], 8, precision=precision)(1))
    value, slope = (source for source in sources if " gpunn_map_" in source.code)
    return value, slope


def _added(smaller: Callable[[], object], larger: Callable[[], object]) -> Counter[str]:
    choose_device("cuda")  # whose first use runs a check
    counts = []
    for work in (smaller, larger):
        with importlib.import_module("cudasim").count() as counted:
            work()
        counts.append(counted)
    return Counter({name: counts[1][name] - counts[0][name] for name in counts[1]})


def step_counts(sizes: Sequence[int], batch: int, **options: Any) -> Counter[str]:
    """What one more step adds to an epoch."""
    one, two = (fitter(sizes, batch, steps, **options) for steps in (1, 2))
    return _added(lambda: one(1), lambda: two(1))


def epoch_counts(steps: int, **options: Any) -> Counter[str]:
    """What one more epoch adds to the fit of a small network."""
    fit = fitter([3, 4, 2], 4, steps, **options)
    return _added(lambda: fit(1), lambda: fit(2))


def fused_launches(work: Callable[[], object]) -> list[tuple[Source, int]]:
    """Each kernel of `fused` that `work` sets up, and its blocks."""
    with mock.patch.object(engine, "launcher", wraps=arguments.launcher) as spy:
        work()
    launches = [call.args for call in spy.call_args_list]
    return [(Source(one.source, templates=(one.name,)), math.prod(grid)) for one, grid in launches]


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


def chain_a_step(sizes: Sequence[int], batch: int) -> int:
    return longest_chain(lambda: fitter(sizes, batch, 2)(1)) - longest_chain(
        lambda: fitter(sizes, batch, 1)(1)
    )


def products(work: Callable[[], object]) -> list[tuple[Any, Any, Any]]:
    """The arrays a, b and out of each product that `work` binds."""
    with mock.patch.object(
        cublas.BlasProducts, "record", autospec=True, side_effect=cublas.BlasProducts.record
    ) as spy:
        work()
    return [call.args[1:] for call in spy.call_args_list]


def gradient_tiles(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """Down and across each layer's gradient. Its product is the one that sums over the batch of 24."""
    results = [
        out for a, _, out in products(lambda: fitter(sizes, 24, engine="eager")(1)) if a.shape[2] == 24
    ]
    return [tuple(-(-extent // TILE) for extent in out.shape[1:]) for out in results]


def _timed(owner: Any, name: str, seconds: list[float]) -> Any:
    """A patch that notes the CPU time of each call of this function."""
    function = getattr(owner, name)

    def call(*given: Any, **more: Any) -> Any:
        started = time.thread_time()
        result = function(*given, **more)
        seconds.append(time.thread_time() - started)
        return result

    return mock.patch.object(owner, name, call)


def table_work(rows: int, columns: int = 30) -> dict[str, float]:
    """What a default table fit asks of a GPU, in a process that has compiled nothing yet.

    The simulator would need days for the steps, so gpunn's kernels and the products are launched but not run.
    """
    X, y = made_up(rows)
    device, compiles, plans = importlib.import_module("cudasim.device"), list[float](), list[float]()
    submit = device.submit

    def submit_without_running(stream: Any, work: Any) -> None:
        is_ours = re.search("gpunn_(?!proof)|spread_|one_block|cuBLAS", work.name)
        submit(stream, device.Work(work.name, list) if is_ours else work)

    choose_device("cuda")
    with (
        _timed(cupy.cuda.compiler, "_compile_with_cache_cuda", compiles),
        _timed(Planner, "_plan", plans),
        mock.patch.object(feed, "upload", wraps=feed.upload) as uploads,
        mock.patch.object(device, "submit", submit_without_running),
        importlib.import_module("cudasim").count() as counted,
    ):
        TabularRegressor(random_state=0, device="cuda").fit(X.iloc[:, :columns], y)
    shapes = [call.args[0].shape for call in uploads.call_args_list]
    return {
        "kernels compiled": len(compiles),
        "CPU seconds compiling": round(sum(compiles), 1),
        "MB uploaded": round(counted["h2d_bytes"] / 1e6),
        "uploads of the inputs": sum(len(s) == 2 and s[0] == rows and s[1] > 1 for s in shapes),
        "waits": counted["syncs"],
        "host seconds planning": round(sum(plans), 2),
    }


def _print_table(rows: int) -> None:
    with compiling_afresh():
        counts = ", ".join(f"{count:,} {name}" for name, count in table_work(rows).items())
    print(f"A default fit of a table of {rows:,} rows: {counts}")


def _print_graph() -> None:
    print("graph\n  Instructions an element, on", ", ".join(f"sm_{number}" for number in ARCHITECTURES))
    for precision, elements in (("float32", 4), ("bfloat16", 8)):
        for name, source in zip(("ReLU", "its δ"), relu_kernels(precision)):
            counts = [source.compiled(number).instructions() / elements for number in ARCHITECTURES]
            print(f"    {name}, {precision}:", ", ".join(f"{count:.1f}" for count in counts))
    for name, precision in (*((name, "float32") for name in COUNTED), ("tabular", "bfloat16")):
        step = step_counts(**_shape(name), precision=precision)
        print(
            f"  A step of {name}, {precision}: {step['kernels']} kernels and {step['gemms']} products; the "
            f"kernels read {step['kernel_bytes_read']:,} bytes and write {step['kernel_bytes_written']:,}"
        )
    print("  Nodes of a step of tabular that wait for each other:", chain_a_step(**_shape("tabular")))
    tiles = ", ".join(f"{down} × {across}" for down, across in gradient_tiles(WORKLOADS["wide"].layers))
    print(f"  Tiles of {TILE} in wide's gradient products: {tiles}")


def _print_field() -> None:
    """With a grid so fine that its last levels are hashed at each of these sizes."""
    field = WORKLOADS["field"]
    fitter(field.layers, 8, encoding=HashGrid(levels=1))(
        1
    )  # compiling a kernel launches it, which would count
    for bits in (14, 18, 22):
        step = step_counts(field.layers, field.batch, encoding=HashGrid(table_size=2**bits, finest=4096))
        print(
            f"  A step of field, 2^{bits} entries a level: {step['kernels']} kernels and {step['gemms']} "
            f"products; the kernels read {step['kernel_bytes_read']:,} bytes and write "
            f"{step['kernel_bytes_written']:,}"
        )


def _print_spread(name: str) -> None:
    with rules.forcing("spread"):
        launches = fused_launches(lambda: fitter(**_shape(name), engine="fused")(1))
        step = step_counts(**_shape(name), engine="fused")
    print(f"  A step of {name}: {step['kernels']} kernels, of blocks", [blocks for _, blocks in launches])


def _print_one_block(name: str) -> None:
    with rules.forcing("block"):
        ((source, _),) = fused_launches(lambda: fitter(**_shape(name), engine="fused")(1))
    loop = source.compiled(90).step_loop()
    barriers, doubles = loop.count("bar.sync"), len(re.findall(r"^.*\.f64", loop, re.M))
    print(f"  A tile of {name}, with the update: {barriers} barriers, {doubles} instructions in float64")


def _print_host(steps: int) -> None:
    print(f"The host's part in an epoch of {steps} steps of two layers")
    for way in ("eager", "graph", "spread", "block"):
        with rules.forcing(way):  # which only `fused` heeds
            epoch = epoch_counts(steps, engine=ENGINE_OF[way])
        print(
            f"  {way}: {epoch['launches']} launches, {epoch['graph_launches']} graphs, {epoch['h2d_copies']} "
            f"uploads, {epoch['syncs']} waits, {epoch['d2h_bytes']} bytes read back, {epoch['arrays']} arrays"
        )


def _shape(name: str) -> dict[str, Any]:
    workload = WORKLOADS[name]
    return {"sizes": workload.layers, "batch": workload.batch, **(MODERN if workload.modern else {})}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu_work", description=__doc__)
    parser.add_argument("--table", type=int, metavar="ROWS", help="count a default table fit instead")
    options = parser.parse_args()
    if not os.environ.get("CUDASIM"):
        raise SystemExit("Only the simulator counts work: tests/cudasim/run python -m bench.gpu_work")
    if options.table:
        return _print_table(options.table)
    _print_graph()
    _print_field()
    print("fused, spread")
    for name in COUNTED:
        _print_spread(name)
    print("fused, one block")
    _print_one_block("tiny")
    _print_host(640)


if __name__ == "__main__":
    main()
