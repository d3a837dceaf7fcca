"""Test scores and fit times of the table estimators, beside scikit-learn's MLP and gradient boosting."""

import argparse
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets, ensemble, neural_network
from sklearn.compose import make_column_transformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gpunn
from bench import machine

Split = list[Any]  # X_train, X_test, y_train, y_test


def split(frame: pd.DataFrame, target: str, stratify: bool = False) -> Split:
    X, y = frame.drop(columns=target), frame[target].to_numpy()
    return list(train_test_split(X, y, test_size=0.2, random_state=0, stratify=y if stratify else None))


def adult(folder: Path) -> Split:
    files = (folder / f"adult-{part}.csv" for part in ("train", "test"))
    frames = [pd.read_csv(file, header=None, skipinitialspace=True, comment="|") for file in files]
    targets = [frame.pop(14).str.startswith(">50K").to_numpy(int) for frame in frames]
    return [*frames, *targets]


def letter(folder: Path) -> Split:
    frame = pd.read_csv(folder / "letter-recognition.data")
    return split(frame, frame.columns[0], stratify=True)


def bike_hour(folder: Path) -> Split:
    frame = pd.read_csv(folder / "bike-hour.csv")
    return split(frame.drop(columns=["instant", "dteday", "casual", "registered"]), "cnt")


def wine_white(folder: Path) -> Split:
    """Repeated rows would leak across the split."""
    return split(pd.read_csv(folder / "winequality-white.csv", sep=";").drop_duplicates(), "quality")


# Each table's measure and reader.
TABLES: dict[str, tuple[str, Callable[[Path], Split]]] = {
    "housing": ("R²", lambda folder: split(pd.read_csv(folder / "housing.csv"), "median_house_value")),
    "adult": ("accuracy", adult),
    "letter": ("accuracy", letter),
    "bike-hour": ("R²", bike_hour),
    "wine-white": ("R²", wine_white),
    "penguins": ("accuracy", lambda folder: split(pd.read_csv(folder / "penguins.csv"), "species", True)),
    "diabetes": ("R²", lambda _: split(datasets.load_diabetes(as_frame=True).frame, "target")),
    "breast-cancer": (
        "accuracy",
        lambda _: split(datasets.load_breast_cancer(as_frame=True).frame, "target", True),
    ),
    "digits": ("accuracy", lambda _: split(datasets.load_digits(as_frame=True).frame, "target", True)),
}
# Numbers that are codes. The peers are told so; gpunn is not.
CODES = {"bike-hour": ["season", "mnth", "hr", "weekday", "weathersit"]}


def contenders(X: pd.DataFrame, codes: list[str], task: str, seed: int, device: str) -> dict[str, Any]:
    """`task` is "Classifier" or "Regressor". The peers get imputed, standardised and one-hot columns."""
    is_label = np.array([name in codes or not pd.api.types.is_numeric_dtype(X[name]) for name in X])

    def prepared(peer: Any) -> Any:
        columns = make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ~is_label),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), is_label),
        )
        return make_pipeline(columns, peer(random_state=seed))

    return {
        "scikit-learn's MLP": prepared(getattr(neural_network, f"MLP{task}")),
        "HistGradientBoosting": prepared(getattr(ensemble, f"HistGradientBoosting{task}")),
        "gpunn": getattr(gpunn, f"Tabular{task}")(random_state=seed, device=device),
    }


def compare(name: str, folder: Path, seeds: int, device: str) -> dict[str, tuple[float, float]]:
    """Each contender's mean test score and mean seconds to fit."""
    measure, read = TABLES[name]
    X, X_test, y, y_test = read(folder)
    task = "Regressor" if measure == "R²" else "Classifier"
    results: dict[str, list[tuple[float, float]]] = {}
    for seed in range(seeds):
        for contender, model in contenders(X, CODES.get(name, []), task, seed, device).items():
            start = time.perf_counter()
            model.fit(X, y)
            seconds = time.perf_counter() - start
            results.setdefault(contender, []).append((model.score(X_test, y_test), seconds))
    return {contender: tuple(np.mean(runs, axis=0)) for contender, runs in results.items()}


def line(name: str, results: dict[str, tuple[float, float]]) -> str:
    """The best score is in bold, whoever has it."""
    best = max(round(score, 3) for score, _ in results.values())
    cells = [
        ("**{:.3f}** in {:.1f} s" if round(score, 3) == best else "{:.3f} in {:.1f} s").format(score, seconds)
        for score, seconds in results.values()
    ]
    return f"| {name}, {TABLES[name][0]} | {' | '.join(cells)} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("folder", type=Path, help="that holds the files which docs/tables.md lists")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--seeds", type=int, default=1, help="to average over; the split stays the same")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error(f"--seeds is {options.seeds}. Use at least 1")
    try:
        for name in options.tables:
            TABLES[name][1](options.folder)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Add it, or name other --tables")
    host = machine.describe(options.device)
    machine.refuse_simulated(host)
    print(machine.summary(host).rpartition("\n")[0], end="\n\n")  # its last line is about MNIST
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # Compiling is done once for an installation, so it is not timed. A small fit would not compile.
        gpunn.TabularRegressor(device=options.device).fit(*datasets.make_friedman1(5000, random_state=0))
        for number, name in enumerate(options.tables):
            results = compare(name, options.folder, options.seeds, options.device)
            if not number:
                print(f"| Table | {' | '.join(results)} |\n|{' --- |' * (1 + len(results))}")
            print(line(name, results), flush=True)


if __name__ == "__main__":
    main()
