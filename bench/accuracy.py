"""Test errors and CPU times of the table estimators, beside CatBoost, LightGBM and scikit-learn's MLP."""

import argparse
import json
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import gmean
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import TruncatedSVD
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from threadpoolctl import threadpool_limits

import gpunn
from bench.accuracy_tables import HARD, LONG, READERS, SUITE, Split

Result = dict[str, float]  # error, score, seconds, and for gpunn's regressor the coverage of its intervals
Fitted = tuple[Any, Callable[[pd.DataFrame], Any]]  # a model, and what readies a frame for it


def _for_trees(training: pd.DataFrame, ids: tuple[str, ...]) -> Callable[[pd.DataFrame], pd.DataFrame]:
    """Text and `ids` as categories, free text as 64 components of its TF-IDF, and a date in four parts."""
    as_text = dict.fromkeys(ids, str)
    training = training.astype(as_text | dict.fromkeys(training.select_dtypes("datetime"), str))
    texts = training.select_dtypes(exclude=["number", "bool"]).fillna("").astype(str)
    dates = [name for name in texts if texts[name].str.match(r"\d{4}-\d\d-\d\d").all()]
    topics = {
        name: make_pipeline(TfidfVectorizer(), TruncatedSVD(64, random_state=0)).fit(column)
        for name, column in texts.items()
        if column.nunique() > len(column) / 2 and column.str.count(" ").mean() >= 2
    }
    labels = {name: pd.CategoricalDtype(sorted({"", *texts[name]})) for name in texts if name not in dates}

    def ready(frame: pd.DataFrame) -> pd.DataFrame:
        columns = []
        for name, column in frame.astype(as_text).items():
            if name in dates:
                when = pd.to_datetime(column, utc=True).dt
                seconds = when.as_unit("s").astype("int64")
                columns += [seconds, when.day_of_week, when.day_of_year, when.hour]
            elif name in topics:
                columns += [
                    pd.Series(one, frame.index) for one in topics[name].transform(column.fillna("")).T
                ]
            elif name in labels:
                columns.append(column.where(column.isin(labels[name].categories), "").astype(labels[name]))
            else:
                columns.append(column)
        return pd.DataFrame({f"x{number}": column for number, column in enumerate(columns)})

    return ready


def _catboost(split: Split, seed: int, device: str) -> Fitted:
    import catboost

    ready = _for_trees(split.X, split.ids)
    X = ready(split.X)
    model = getattr(catboost, f"CatBoost{split.task}")(
        random_seed=seed, thread_count=1, verbose=False, allow_writing_files=False
    )
    return model.fit(X, split.y, cat_features=list(X.select_dtypes("category"))), ready


def _lightgbm(split: Split, seed: int, device: str) -> Fitted:
    import lightgbm

    ready = _for_trees(split.X, split.ids)
    model = getattr(lightgbm, f"LGBM{split.task}")(random_state=seed, n_jobs=1, verbose=-1)
    return model.fit(ready(split.X), split.y), ready


def _scikit_learn(split: Split, seed: int, device: str) -> Fitted:
    """On imputed, standardised and one-hot columns, and a standardised target."""
    ready = _for_trees(split.X, split.codes + split.ids)
    X = ready(split.X)
    is_label = (X.dtypes == "category").to_numpy()
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), ~is_label),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False, max_categories=100), is_label),
    )
    model = MLPClassifier(random_state=seed)
    if split.task == "Regressor":
        model = TransformedTargetRegressor(MLPRegressor(random_state=seed), transformer=StandardScaler())
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return make_pipeline(columns, model).fit(X, split.y), ready


def _gpunn(effort: str, split: Split, seed: int, device: str) -> Fitted:
    model = getattr(gpunn, f"Tabular{split.task}")(
        effort=effort, categorical_features=split.ids, on_drift="warn", random_state=seed, device=device
    )
    return model.fit(split.X, split.y), lambda frame: frame


PEERS = {"catboost": _catboost, "lightgbm": _lightgbm, "scikit-learn": _scikit_learn}
NAMES = {"catboost": "CatBoost", "lightgbm": "LightGBM", "scikit-learn": "scikit-learn"}
CONTENDERS = PEERS | {effort: partial(_gpunn, effort) for effort in ("fast", "balanced", "best")}


def measure(contender: str, split: Split, seed: int, device: str) -> Result:
    """The seconds are those of the fit with its encoding: CPU time on one thread, or wall time on a GPU."""
    clock = time.process_time if device == "cpu" else time.perf_counter
    with threadpool_limits(1):
        started = clock()
        model, ready = CONTENDERS[contender](split, seed, device)
        result = {"seconds": clock() - started}
        X_test = ready(split.X_test)
        result |= {"error": split.error(model, X_test), "score": float(model.score(X_test, split.y_test))}
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(X_test, 0.9).T
            result["coverage"] = float(np.mean((low <= split.y_test) & (split.y_test <= high)))
    return result


def _mean_over_seeds(contender: str, split: Split, seeds: int, device: str) -> Result:
    runs = [measure(contender, split, seed, device) for seed in range(seeds)]
    return {key: float(np.mean([run[key] for run in runs])) for key in runs[0]}


def _warm_up(contender: str, splits: list[Split], device: str) -> None:
    """One untimed fit for each loss, so that compiling, which a machine does once, is in no table's time."""
    longest_first = sorted(splits, key=lambda split: -split.X.size)
    by_loss = {(split.task, len(np.unique(split.y)) == 2): split for split in longest_first}
    for split in by_loss.values():
        CONTENDERS[contender](split, 0, device)


def _row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def _cell(result: Result, measure: str) -> str:
    covers = f", covers {result['coverage']:.1%}" if "coverage" in result else ""
    return f"{result[measure]:.4g} in {result['seconds']:.2f} s{covers}"


def ratios(results: list[dict[str, Result]]) -> list[str]:
    """A table of each contender against the first, from each table's results."""
    first, *others = results[0]
    heads = "Error, geometric mean", "Median", "Tables won", "Time, geometric mean", "Time in all"
    lines = [_row(f"As a ratio to {first}", *heads), _row(*["---"] * 6)]
    for contender in others:
        pairs = [(table[contender], table[first]) for table in results]
        errors = np.array([own["error"] / other["error"] for own, other in pairs])
        own_times, other_times = np.array([(own["seconds"], other["seconds"]) for own, other in pairs]).T
        cells = f"{gmean(errors):.3f}", f"{np.median(errors):.3f}", f"{(errors < 1).sum()} of {len(errors)}"
        times = f"{gmean(own_times / other_times):.2f}", f"{own_times.sum() / other_times.sum():.2f}"
        lines.append(_row(contender, *cells, *times))
    return lines


def _draw(results: list[dict[str, Result]], hardware: str, path: Path) -> None:
    from bench.chart import draw_error_against_time

    first = next(iter(results[0]))

    def ratio(contender: str, key: str) -> float:
        return float(gmean([table[contender][key] / table[first][key] for table in results]))

    points = {
        NAMES.get(one, f"gpunn, {one}"): (ratio(one, "seconds"), ratio(one, "error")) for one in results[0]
    }
    draw_error_against_time(points, f"{len(results)} real tables, on {hardware}", path)


def _options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="that holds the files which docs/accuracy.md lists")
    add("--tables", nargs="+", choices=[*READERS, "suite", "hard", "long"], default=["suite"])
    add("--contenders", nargs="+", choices=CONTENDERS, default=["catboost", "lightgbm", "fast", "balanced"])
    add("--show", choices=["error", "score"], default="error", help="the score is accuracy or R²")
    add("--seeds", type=int, default=1, help="to average over; the split stays the same")
    add("--peers", type=Path, help="a JSON file that keeps the peers' results, so that each is run once")
    add("--chart", type=Path, help="a PNG file to draw error against time in")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="gpunn's; the peers stay on the CPU")
    options = parser.parse_args(arguments)
    if options.seeds < 1:
        parser.error(f"--seeds is {options.seeds}. Use at least 1")
    sets = {"suite": list(SUITE), "hard": list(HARD), "long": list(LONG)}
    names = [name for given in options.tables for name in sets.get(given, [given])]
    try:
        options.splits = {name: READERS[name](options.folder) for name in names}
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing. Add it, or name other --tables")
    return options


def main(arguments: list[str] | None = None) -> None:
    options = _options(arguments)
    if options.device == "cuda":
        from bench import machine

        machine.refuse_simulated(machine.describe(options.device))
    kept = json.loads(options.peers.read_text("utf-8")) if options.peers and options.peers.exists() else {}
    for contender in options.contenders:
        if contender not in PEERS:
            _warm_up(contender, list(options.splits.values()), options.device)
    print(_row("Table", *options.contenders), _row(*["---"] * (1 + len(options.contenders))), sep="\n")
    results: list[dict[str, Result]] = []
    for name, split in options.splits.items():
        results.append({})
        for contender in options.contenders:
            key = f"{name}, {contender}, {options.seeds} seed(s)"
            result = kept.get(key) or _mean_over_seeds(contender, split, options.seeds, options.device)
            results[-1][contender] = result
            if options.peers and contender in PEERS:
                kept[key] = result
                options.peers.write_text(json.dumps(kept, indent=1), "utf-8")
        print(_row(name, *(_cell(result, options.show) for result in results[-1].values())), flush=True)
    if len(options.contenders) > 1:
        print("", *ratios(results), sep="\n")
    if options.chart:
        _draw(
            results, "one CPU thread" if options.device == "cpu" else "a GPU (gpunn) or a CPU", options.chart
        )


if __name__ == "__main__":
    main()
