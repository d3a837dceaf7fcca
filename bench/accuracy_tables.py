"""The tables that bench.accuracy fits, each split into training and test rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

SUITE = {
    "bank": "Classifier",
    "churn": "Classifier",
    "credit-scoring": "Classifier",
    "electrical-grid": "Classifier",
    "telescope": "Classifier",
    "flights": "Classifier",
    "attrition": "Classifier",
    "satellite": "Classifier",
    "hpc-jobs": "Classifier",
    "concrete": "Regressor",
    "diamonds": "Regressor",
    "ames": "Regressor",
    "hotel-rates": "Regressor",
    "chicago": "Regressor",
}
# Each with its task, and its columns of numbers that are IDs.
HARD = {
    "singapore-flats": ("Regressor", ["postal"]),
    "houston-delays": ("Classifier", ["FlightNum"]),
    "dominicks-demand": ("Regressor", ["store", "brand"]),
    "belgian-claims": ("Regressor", ["postcode"]),
    "basket-fraud": ("Classifier", []),
    "amazon-access": ("Classifier", slice(None)),
    "hiva-molecules": ("Classifier", []),
    "permeability": ("Regressor", []),
    "coffee-reviews": ("Regressor", []),
    "game-sales": ("Regressor", []),
    "gas-drift": ("Classifier", []),
}


@dataclass(frozen=True)
class Split:
    task: str  # "Classifier" or "Regressor"
    X: pd.DataFrame
    X_test: pd.DataFrame
    y: Any
    y_test: Any
    codes: tuple[str, ...] = ()  # numbers that are labels; scikit-learn's MLP is told so, and gpunn is not
    ids: tuple[str, ...] = ()  # numbers that every contender is told are categories

    def error(self, model: Any, X_test: Any) -> float:
        """RMSE for a quantity, 1 − AUC for two classes, and log loss for more."""
        if self.task == "Regressor":
            return float(root_mean_squared_error(self.y_test, model.predict(X_test)))
        probabilities = model.predict_proba(X_test)
        if probabilities.shape[1] == 2:
            return 1 - float(roc_auc_score(self.y_test, probabilities[:, 1]))
        return float(log_loss(self.y_test, probabilities, labels=np.unique(self.y)))


def _in_order(task: str, frame: pd.DataFrame, ids: tuple[str, ...] = ()) -> Split:
    """The target is the last column, and the first three quarters of the rows train."""
    X, y, cut = frame.iloc[:, :-1], frame.iloc[:, -1].to_numpy(), len(frame) * 3 // 4
    return Split(task, X[:cut], X[cut:], y[:cut], y[cut:], ids=ids)


def _of_suite(name: str, folder: Path) -> Split:
    return _in_order(SUITE[name], pd.read_csv(folder / "suite" / f"{name}.csv.gz"))


def _hard(name: str, folder: Path) -> Split:
    task, ids = HARD[name]
    frame = pd.read_parquet(folder / "hard" / f"{name}.parquet")
    return _in_order(task, frame, tuple(frame.iloc[:0, :-1].loc[:, ids]))


def _at_random(task: str, frame: pd.DataFrame, target: str, codes: tuple[str, ...] = ()) -> Split:
    X, y = frame.drop(columns=target), frame[target].to_numpy()
    strata = y if task == "Classifier" else None
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.2, random_state=0, stratify=strata)
    return Split(task, X, X_test, y, y_test, codes)


def _housing(folder: Path) -> Split:
    return _at_random("Regressor", pd.read_csv(folder / "housing.csv"), "median_house_value")


def _adult(folder: Path) -> Split:
    files = (folder / f"adult-{part}.csv" for part in ("train", "test"))
    X, X_test = (pd.read_csv(file, header=None, skipinitialspace=True, comment="|") for file in files)
    y, y_test = (frame.pop(14).str.startswith(">50K").to_numpy(int) for frame in (X, X_test))
    return Split("Classifier", X.rename(columns=str), X_test.rename(columns=str), y, y_test)


def _letter(folder: Path) -> Split:
    frame = pd.read_csv(folder / "letter-recognition.data")
    return _at_random("Classifier", frame, frame.columns[0])


def _bike_hour(folder: Path) -> Split:
    frame = pd.read_csv(folder / "bike-hour.csv").drop(columns=["instant", "dteday", "casual", "registered"])
    return _at_random("Regressor", frame, "cnt", ("season", "mnth", "hr", "weekday", "weathersit"))


def _wine_white(folder: Path) -> Split:
    """Repeated rows would leak across the split."""
    frame = pd.read_csv(folder / "winequality-white.csv", sep=";").drop_duplicates()
    return _at_random("Regressor", frame, "quality")


def _penguins(folder: Path) -> Split:
    return _at_random("Classifier", pd.read_csv(folder / "penguins.csv"), "species")


LONG = {"housing": _housing, "adult": _adult, "letter": _letter, "bike-hour": _bike_hour}
READERS: dict[str, Callable[[Path], Split]] = {
    **{name: partial(_of_suite, name) for name in SUITE},
    **{name: partial(_hard, name) for name in HARD},
    **LONG,
    "wine-white": _wine_white,
    "penguins": _penguins,
}
