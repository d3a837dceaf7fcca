"""`gpunn demo`."""

from __future__ import annotations

import argparse

import gpunn


def run(options: argparse.Namespace) -> None:
    """Train on scikit-learn's bundled digits, and print the speed and the accuracy."""
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    X, y = load_digits(return_X_y=True)
    X, X_test, y, y_test = train_test_split(X / 16, y, test_size=0.25, random_state=0, stratify=y)
    net = gpunn.Network([64, 128, 10], random_state=0)
    history = net.fit(X, y, epochs=60, batch_size=64, optimizer=gpunn.Adam(3e-3))
    accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"back end  {gpunn.get_backend().name}, engine {net.engine_}")
    print(f"trained   a 64-128-10 network on {len(X):,} digits for {len(history.loss)} epochs")
    print(f"speed     {len(X) * len(history.loss) / sum(history.seconds):,.0f} rows/s")
    print(f"accuracy  {accuracy:.1%} on {len(X_test)} held-out digits")
