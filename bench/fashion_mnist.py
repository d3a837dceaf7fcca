"""Train 784-256-128-10 on Fashion-MNIST. On the full set, exits non-zero under 88% test accuracy."""

import argparse
import sys

import numpy as np

import gpunn
from bench import workloads
from bench.workloads import WORKLOADS, Array

GOAL, EPOCHS = 0.88, 20  # under what it reaches, which moves by some tenths with the seed and the CPU


def data(rows: int | None) -> tuple[Array, Array, Array, Array]:
    if workloads.FASHION_MNIST.is_dir():
        (X, y), (X_test, y_test) = workloads.fashion_mnist("train"), workloads.fashion_mnist("t10k")
    else:
        X, y = workloads.synthetic(WORKLOADS["mnist"])
        X, y, X_test, y_test = X[:50_000], y[:50_000], X[50_000:], y[50_000:]
    return X[:rows], y[:rows], X_test[:rows], y_test[:rows]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fashion_mnist", description=__doc__)
    parser.add_argument("--rows", type=int, help="use only the first rows of the training and test sets")
    parser.add_argument("--epochs", type=int, default=EPOCHS, choices=range(1, EPOCHS + 1), metavar="1..20")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    if options.rows is not None and options.rows < 1:
        parser.error(f"--rows must be at least 1, not {options.rows}")

    X, y, X_test, y_test = data(options.rows)
    # Chosen on the last 10,000 training images, not on the test set.
    model = gpunn.MLPClassifier(
        (256, 128),
        standardize=True,
        dropout=0.2,
        weight_decay=0.1,
        batch_size=128,
        learning_rate="cosine",
        learning_rate_init=2e-3,
        max_iter=options.epochs,
        random_state=options.seed,
        device=options.device,
        engine=options.engine,
    ).fit(X, y)

    probabilities = model.predict_proba(X_test)
    accuracy = float(np.mean(probabilities.argmax(axis=1) == y_test))
    print(f"{workloads.mnist_source()}: {len(y):,} rows, {options.epochs} epochs, engine {model.engine_}")
    print(f"Test accuracy: {accuracy:.2%}")
    if not np.isfinite(probabilities).all():
        print("Some probabilities are not finite.")
        return 1
    if len(y) == WORKLOADS["mnist"].rows:
        print(f"The goal of {GOAL:.0%} is {'met' if accuracy >= GOAL else 'MISSED'}.")
        return int(accuracy < GOAL)
    print(
        f"This is not the full Fashion-MNIST, so the goal of {GOAL:.0%} is not judged, only that it learns."
    )
    return int(not workloads.learned(workloads.relative_error(probabilities.argmax(axis=1), y_test)))


if __name__ == "__main__":
    sys.exit(main())
