"""The benchmark workloads and their data: Adam, float32, reshuffled each epoch, and ReLU unless modern."""

import gzip
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from bench import field

Array = Any  # NumPy, SciPy, CuPy, PyTorch or JAX, whichever the contender takes

FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))

WAVES, DROPOUT = 6, 0.1
MODERN = {"embedding": WAVES, "layer_norm": True, "residual": True, "activation": "silu", "dropout": DROPOUT}


@dataclass(frozen=True)
class Workload:
    name: str
    layers: tuple[int, ...]
    batch: int
    rows: int
    models: int = 1
    precision: str = "float32"
    learning_rate: float = 1e-3
    gpu_only: bool = False
    modern: bool = False  # with all of MODERN
    grid: field.GridShape | None = None

    @property
    def regression(self) -> bool:
        return self.layers[-1] == 1

    @property
    def widths(self) -> tuple[int, ...]:
        """The layers as the products see them: an embedding widens the first."""
        if self.grid:
            return (self.grid.levels * self.grid.features, *self.layers[1:])
        return (self.layers[0] * (1 + WAVES), *self.layers[1:]) if self.modern else self.layers

    def toy(self) -> "Workload":
        """The same kind of work, small enough for a simulated device, and still learned in TOY_EPOCHS."""
        layers = (8, 16, 16, min(self.layers[-1], 3))
        models = min(self.models, 3)
        if self.grid:
            small = field.GridShape(levels=3, table_size=32, coarsest=2, finest=8)
            return replace(self, layers=(2, 16, 16, 1), batch=16, rows=136, learning_rate=0.02, grid=small)
        return replace(self, layers=layers, batch=16, rows=136, models=models, learning_rate=0.02)


TOY_EPOCHS = 5

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("tiny", (8, 32, 32, 1), 32, 20_000),
        Workload("tabular", (54, 128, 128, 7), 256, 100_000),
        Workload("mnist", (784, 256, 128, 10), 128, 60_000),
        Workload("wide", (1024, 1024, 1024, 1024, 10), 1024, 16_384),
        Workload("many", (16, 64, 64, 1), 128, 20_000, models=32),
        Workload("modern", (54, 128, 128, 7), 256, 100_000, modern=True),
        Workload("field", (2, 64, 64, 1), 4096, 262_144, learning_rate=0.01, grid=field.GridShape()),
        Workload("many-1024", (16, 64, 64, 1), 128, 20_000, models=1024, gpu_only=True),
        Workload("wide-bfloat16", (4096,) * 4 + (10,), 8192, 16_384, precision="bfloat16", gpu_only=True),
        Workload("wide-tf32", (4096,) * 4 + (10,), 8192, 16_384, precision="tf32", gpu_only=True),
    )
}


def synthetic(workload: Workload) -> tuple[Array, Array]:
    """Data that one epoch visibly learns, with noise so that the gradients never die away."""
    if workload.grid:
        return field.image(workload.rows, workload.grid.finest)
    rng = np.random.default_rng(0)
    inputs, outputs = workload.layers[0], workload.layers[-1]
    X = rng.standard_normal((workload.rows, inputs), dtype=np.float32)
    if workload.regression:
        u = X @ (rng.standard_normal((inputs, 2)) / np.sqrt(inputs)).astype(np.float32)
        y = u[:, 0] + np.sin(2 * u[:, 1]) / 2 + 0.1 * rng.standard_normal(workload.rows)
        return X, (y / y.std()).astype(np.float32)
    y = rng.integers(outputs, size=workload.rows)
    centres = (rng.standard_normal((outputs, inputs)) * 3 / np.sqrt(inputs)).astype(np.float32)
    for start in range(0, workload.rows, 4096):  # in pieces, or the temporary would set the peak memory
        X[start : start + 4096] += centres[y[start : start + 4096]]
    return X, np.where(rng.random(workload.rows) < 0.1, rng.integers(outputs, size=workload.rows), y)


def fashion_mnist(part: str = "train") -> tuple[Array, Array]:
    """Pixels in 0..1 and labels of "train" or "t10k", from Debian's dataset-fashion-mnist."""

    def read(name: str, header: int) -> Array:
        return np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, offset=header)

    pixels = read(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 784)
    labels = read(f"{part}-labels-idx1-ubyte.gz", 8)
    return np.divide(pixels, 255, dtype=np.float32), labels.astype(np.int64)


def mnist_source() -> str:
    if FASHION_MNIST.is_dir():
        return "Fashion-MNIST"
    return "random data of Fashion-MNIST's shape (Debian's dataset-fashion-mnist is absent)"


def load(workload: Workload) -> tuple[Array, Array]:
    if workload == WORKLOADS["mnist"] and FASHION_MNIST.is_dir():
        return fashion_mnist()
    return synthetic(workload)


def letter(folder: Path) -> tuple[Array, Array]:
    """UCI's letter recognition, standardised: 20,000 rows, 16 features, 26 classes."""
    table = np.loadtxt(folder / "letter-recognition.data", delimiter=",", skiprows=1, dtype=str)
    X = table[:, 1:].astype(np.float32)
    return (X - X.mean(axis=0)) / X.std(axis=0), np.unique(table[:, 0], return_inverse=True)[1]


def sofia(folder: Path) -> tuple[Array, Array]:
    """The sparse text of sofia-ml's demo, as CSR."""
    from sklearn.datasets import load_svmlight_file

    X, y = load_svmlight_file(str(folder / "sofia-demo.train"), dtype=np.float32, zero_based=False)
    return X, (y > 0).astype(np.int64)


def relative_error(predicted: Array, y: Array) -> float:
    """The worst model's error over that of the best constant guess; NaN if any prediction is not finite.

    `predicted` holds values or labels, for one model or with one row a model.
    """
    predicted = np.asarray(predicted, dtype=np.float64).reshape(-1, len(y))
    if not np.isfinite(predicted).all():
        return float("nan")
    if y.dtype.kind == "f":
        return float(((predicted - y) ** 2).mean(axis=1).max() / y.var())
    return float((predicted != y).mean(axis=1).max() / (1 - np.bincount(y).max() / len(y)))


def learned(error: float) -> bool:
    """Whether a relative error is well under a constant guess's. NaN is not."""
    return error < 0.75
