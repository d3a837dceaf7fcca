"""The rows of the comparison: who is measured on what, and the ratios that gpunn aims for."""

from dataclasses import dataclass

from bench.workloads import WORKLOADS

PEERS = ("sklearn", "torch-eager", "torch-compile", "torch-graph", "jax")
BEST_PEER, BEST_GPUNN = "best peer", "best gpunn"


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    workloads: tuple[str, ...]
    cpu: tuple[str, ...]  # the contenders on each device
    cuda: tuple[str, ...] = ()
    rounds: int = 3
    fresh: bool = False  # a new process for every sample
    uncached: bool = False  # and empty caches of compiled code
    needs_data: bool = False


_ENGINES = ("gpunn-compiled", "gpunn-eager")
_CPU_PEERS = ("sklearn", "torch-eager", "torch-compile", "jax")
_GPU = ("gpunn-fused", "gpunn-graph", "gpunn-eager", "torch-eager", "torch-compile", "torch-graph", "jax")
_PLAIN = ("gpunn-auto", "sklearn", "torch-eager", "jax")
_PLAIN_GPU = ("gpunn-auto", "torch-eager", "jax")
_FIRST = ("gpunn-compiled", *_PLAIN)
_STACKS = ("gpunn-own", "gpunn-shared", "gpunn-loop")
_OURS = ("gpunn-auto",)
_GROWING = ("categories", "numbers", "dates", "digits", "slashes", "commas", "words")
_SMALL = ("tiny", "tabular")
_PAIR = ("gpunn-auto", "sklearn")

ROWS = {
    row.name: row
    for row in (
        Row(
            "train",
            "rows/s",
            tuple(WORKLOADS),
            (*_ENGINES, *_CPU_PEERS, "products", "limit"),
            (*_GPU, "products"),
        ),
        Row("gaussian", "rows/s", _SMALL, (*_ENGINES, *_CPU_PEERS[1:]), _GPU),
        Row("derivatives", "rows/s", _SMALL, (*_ENGINES, *_CPU_PEERS[1:]), _GPU[1:]),
        Row("predict-one", "µs", ("tabular",), _PLAIN, _PLAIN_GPU),
        Row("predict-bulk", "rows/s", ("tabular",), _FIRST, _PLAIN_GPU),
        Row(
            "online",
            "µs",
            ("online",),
            ("gpunn-auto", "gpunn-network", "sklearn", "torch-eager"),
            ("gpunn-auto", "torch-eager"),
        ),
        Row("ensemble-one", "x one network's time", ("tiny", "tabular"), _OURS),
        Row("own-rows", "s", ("small",), _STACKS, _STACKS),
        Row("cold", "s", ("tiny",), _FIRST, _PLAIN_GPU, fresh=True),
        Row(
            "uncached",
            "s",
            ("tiny",),
            _FIRST,
            ("gpunn-fused", "gpunn-graph", *_PLAIN_GPU),
            1,
            fresh=True,
            uncached=True,
        ),
        Row("memory", "MB over data", ("mnist",), (*_ENGINES, *_PLAIN[1:]), rounds=1, fresh=True),
        Row("scaling", "x time for 10x rows", ("tabular",), _ENGINES, ("gpunn-auto",)),
        Row("late", "x early epochs' time", ("mnist",), _ENGINES, rounds=2),
        Row("sparse", "rows/s", ("sofia",), _PAIR, needs_data=True),
        Row("grid", "s", ("tabular",), ("gpunn-jobs2", "gpunn-jobs1")),
        Row("search", "s", ("letter",), _PAIR, _PAIR, rounds=2, needs_data=True),
        Row("ranks", "rows/s", ("wide",), ("gpunn-1x1", "gpunn-1x2", "gpunn-2x1")),
        Row("host-gap", "ms", ("tiny", "many-1024"), _OURS),
        Row("table-one", "µs", ("dict", "frame"), _OURS),
        Row("table-memory", "MB over data", ("million", "3-million"), _OURS, rounds=1, fresh=True),
        Row("table-growth", "x time for 10x size", _GROWING, _OURS, rounds=1),
        Row("streaming", "MB", ("csv", "csv.gz", "jsonl", "parquet"), _OURS, rounds=1, fresh=True),
    )
}


@dataclass(frozen=True)
class Goal:
    """`subject` at least `bound` times as fast as `rival`; with no rival, its own value at most `bound`.

    With no bound, the ratio is only reported.
    """

    row: str
    workload: str
    subject: str
    rival: str | None
    bound: float | None = None


def _training(subject: str, rival: str, **bounds: float) -> list[Goal]:
    return [Goal("train", name.replace("_", "-"), subject, rival, bound) for name, bound in bounds.items()]


def _reported(subject: str, *rivals: str) -> list[Goal]:
    return [Goal("train", name, subject, rival) for name in WORKLOADS for rival in rivals]


_OWN_ROWS = [
    Goal("own-rows", "small", "gpunn-own", "gpunn-shared", 1 / 1.3),
    Goal("own-rows", "small", "gpunn-own", "gpunn-loop"),
]
_LOSSES = [
    Goal(row, name, BEST_GPUNN, BEST_PEER, 2.0) for row in ("gaussian", "derivatives") for name in _SMALL
]

GOALS = {
    "cpu": [
        *_LOSSES,
        *_training("gpunn-compiled", "jax", tiny=3.0, tabular=1.6, mnist=1.4, wide=1.1, many=2.0),
        Goal("train", "modern", "gpunn-compiled", "jax"),
        Goal("train", "field", "gpunn-compiled", BEST_PEER, 3.0),
        *_training("gpunn-eager", "sklearn", tiny=8.0, tabular=3.2, mnist=2.2, wide=1.35),
        *_training("gpunn-compiled", "sklearn", many=20.0),
        *_reported("gpunn-compiled", "sklearn", "torch-compile", "products", "limit"),
        Goal("online", "online", "gpunn-auto", "sklearn", 5.0),
        Goal("online", "online", "gpunn-auto", "torch-eager", 2.0),
        Goal("online", "online", "gpunn-network", "gpunn-auto", 1.0),
        *(Goal("ensemble-one", name, "gpunn-auto", None, 3.0) for name in ("tiny", "tabular")),
        *(Goal("ranks", "wide", name, "gpunn-1x1") for name in ("gpunn-1x2", "gpunn-2x1")),
        *(Goal("table-growth", name, "gpunn-auto", None, 15.0) for name in _GROWING),
        *_OWN_ROWS,
        Goal("predict-one", "tabular", "gpunn-auto", "sklearn", 3.0),
        Goal("predict-bulk", "tabular", "gpunn-auto", "sklearn", 1.5),
        Goal("cold", "tiny", "gpunn-auto", "sklearn", 1 / 1.25),
        *(Goal("memory", "mnist", engine, None, 250.0) for engine in _ENGINES),
        *(Goal("scaling", "tabular", engine, None, 11.0) for engine in _ENGINES),
        *(Goal("late", "mnist", engine, None, 1.1) for engine in _ENGINES),
        Goal("sparse", "sofia", "gpunn-auto", "sklearn", 3.0),
        Goal("grid", "tabular", "gpunn-jobs2", "gpunn-jobs1", 1.0),
        Goal("search", "letter", "gpunn-auto", "sklearn", 5.0),
    ],
    "cuda": [
        *_LOSSES,
        *_training(BEST_GPUNN, BEST_PEER, tiny=5.0, tabular=2.0, mnist=1.5, many=5.0, many_1024=5.0),
        *_training(BEST_GPUNN, BEST_PEER, wide=1.0, wide_tf32=1.0, wide_bfloat16=1.0),
        *_training(BEST_GPUNN, "products", wide=0.8, wide_tf32=0.8, wide_bfloat16=0.8),
        Goal("train", "modern", BEST_GPUNN, BEST_PEER),
        Goal("train", "field", BEST_GPUNN, BEST_PEER),
        Goal("online", "online", "gpunn-auto", "torch-eager"),
        *_OWN_ROWS,
        Goal("scaling", "tabular", "gpunn-auto", None, 11.0),
    ],
}
