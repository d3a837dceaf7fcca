import json
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpunn
from gpunn import TabularClassifier, TabularRegressor
from gpunn.training.trainer import Trainer
from tests.support import assert_close, run_python

QUICK = {"n_estimators": 2, "random_state": 0, "device": "cpu"}


def sales(rows, seed):
    """Every column but the constant one moves the target."""
    rng = np.random.default_rng(seed)
    size, town = rng.lognormal(size=rows), rng.choice(["Oslo", "Lima", "Pune"], rows)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(700, size=rows), "D")
    new, unknown = rng.random(rows) < 0.5, rng.random(rows) < 0.2
    y = np.log(size) + 2 * (town == "Lima") + 2 * (day.day_of_week >= 5) + new - 2 * unknown
    size[:3] = 1e12
    columns = {"size": size, "town": town, "day": day.strftime("%Y-%m-%d"), "new": new, "firm": "Acme"}
    columns["age"] = pd.array(np.where(unknown, None, rng.integers(50, size=rows)), "Int64")
    return pd.DataFrame(columns), 1e9 + 1000 * y


X, Y = sales(600, 0)
X_TEST, Y_TEST = (part[3:] for part in sales(300, 1))


def grades(y):
    return np.where(y > 1e9 + 2000, "$high$", np.where(y > 1e9, "fair", "low"))


@pytest.fixture(scope="module")
def regressor():
    return TabularRegressor(**QUICK).fit(X, Y)


@pytest.fixture(scope="module")
def classifier():
    return TabularClassifier(**QUICK).fit(X, grades(Y))


def test_the_regressor_learns_from_every_kind_of_column(regressor):
    assert regressor.score(X_TEST, Y_TEST) > 0.95
    assert regressor.feature_names_in_.tolist() == list(X)


def test_the_classifier_learns_and_its_answers_agree(classifier):
    probabilities = classifier.predict_proba(X_TEST)
    assert classifier.score(X_TEST, grades(Y_TEST)) > 0.85
    assert (classifier.classes_[probabilities.argmax(axis=1)] == classifier.predict(X_TEST)).all()
    assert_close(np.exp(classifier.predict_log_proba(X_TEST)), probabilities)


def test_polars_and_reordered_columns_predict_alike(regressor):
    pl = pytest.importorskip("polars")
    other = pl.read_csv(X_TEST.iloc[:, ::-1].to_csv().encode(), try_parse_dates=True)
    assert_close(regressor.predict(other), regressor.predict(X_TEST), 0)


def test_strangers_blanks_and_outliers_get_sane_predictions(regressor):
    odd = X_TEST[:3].assign(town="Bern", size=[np.nan, -1e30, np.inf], day=["2999-01-01", None, "1700-01-01"])
    assert (np.abs(regressor.predict(odd) - Y.mean()) < 5 * Y.std()).all()


def test_files_and_pickles_predict_the_same_bits(regressor, classifier, tmp_path):
    for model, method in ((regressor, "predict"), (classifier, "predict_proba")):
        model.save(tmp_path / "model")
        for copy in (gpunn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
            assert type(copy) is type(model) and copy.get_params() == model.get_params()
            assert_close(getattr(copy, method)(X_TEST), getattr(model, method)(X_TEST), 0)


def test_the_file_has_the_documented_fields(regressor, tmp_path):
    regressor.save(tmp_path / "model")
    with safe_open(tmp_path / "model", "numpy") as file:
        model = json.loads(file.metadata()["model"])
    assert list(model) == [
        *("kind", "parameters", "attributes", "table", "ensemble", "clipped", "mean_inputs"),
        *("epochs", "engine", "validation", "importances", "intervals", "balance", "trend", "time"),
    ]
    assert list(model["ensemble"]) == ["members", "weights"]


def test_a_model_loads_and_predicts_without_pandas(classifier, tmp_path):
    classifier.save(tmp_path / "model")
    row = [2.0, "Lima", "2024-06-01", True, "Acme", None]
    code = f"""
        import sys
        sys.modules["pandas"] = sys.modules["polars"] = None
        import gpunn
        print(gpunn.load("model").predict([{row!r}])[0])
    """
    expected = classifier.predict(pd.DataFrame([row], columns=X.columns))[0]
    assert run_python(code, cwd=tmp_path).strip() == expected


def test_what_cannot_be_expressed_is_refused_by_name(regressor, tmp_path):
    with pytest.raises(ValueError, match="cannot express a TabularRegressor"):
        regressor.to_sklearn()
    with pytest.raises(NotFittedError):
        TabularRegressor().save(tmp_path / "model")


@pytest.mark.parametrize(
    ("parameters", "table", "y", "message"),
    [
        ({"n_estimators": 0}, X, Y, "n_estimators=0"),
        ({"max_time": -1}, X, Y, "max_time=-1"),
        ({"device": "gpu"}, X, Y, "device='gpu'"),
        ({}, X, np.append(Y[1:], np.nan), "y contains NaN at row 599"),
        ({}, X, Y[1:], "600 rows of X"),
        ({}, X[["firm"]], -Y, "no column to learn from"),
    ],
)
def test_a_failed_fit_says_why_and_changes_nothing(regressor, parameters, table, y, message):
    model = pickle.loads(pickle.dumps(regressor)).set_params(**parameters)
    with pytest.raises(ValueError, match=message):
        model.fit(table, y)
    assert_close(model.set_params(**QUICK).predict(X_TEST), regressor.predict(X_TEST), 0)


def test_ctrl_c_keeps_a_model_that_predicts(monkeypatch):
    run_epoch, epochs = Trainer.run_epoch, iter(range(9))

    def interrupted(*arguments):
        if next(epochs, None) is None:
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    monkeypatch.setattr(Trainer, "run_epoch", interrupted)
    model = TabularRegressor(**QUICK)
    with pytest.raises(KeyboardInterrupt):
        model.fit(X, Y)
    assert model.n_iter_ == 9
    assert model.score(X_TEST, Y_TEST) > 0.7


def test_max_time_ends_the_fit():
    assert TabularRegressor(**QUICK, max_time=1e-9).fit(X, Y).n_iter_ == 1


def test_rows_of_weight_zero_are_as_good_as_absent(regressor):
    doubled, weights = pd.concat([X, X.assign(town="Bern")]), np.repeat([3.0, 0.0], len(X))
    model = TabularRegressor(**QUICK).fit(doubled, np.append(Y, -Y), weights)
    assert_close((model.predict(X_TEST) - regressor.predict(X_TEST)) / Y.std(), np.zeros(len(X_TEST)), 1e-3)


def test_weights_move_the_prediction_to_the_weighted_mean():
    x, y = np.repeat([[0.0], [1.0]], 40, axis=0), np.tile([0.0, 1.0], 40)
    model = TabularRegressor(**QUICK).fit(x, y, 1 + 8 * y)
    assert_close(model.predict([[0.0], [1.0]]), [0.9, 0.9], 0.05)


def test_a_class_with_one_row_does_not_stop_the_fit():
    assert TabularClassifier(**QUICK).fit(X[:150], np.arange(150) == 7).classes_.tolist() == [False, True]


def test_prediction_holds_only_a_chunk_of_encoded_rows(regressor):
    many = X.sample(400_000, replace=True, random_state=0)
    whole = len(many) * regressor._encoder.n_inputs * 4
    tracemalloc.start()
    try:
        predicted = regressor.predict(many)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < whole / 2
    assert_close((predicted - regressor.predict(X)[many.index]) / Y.std(), np.zeros(len(many)), 1e-5)


def test_it_works_in_a_pipeline_under_cross_validation(regressor):
    pipeline = make_pipeline(FunctionTransformer(lambda frame: frame.drop(columns="firm")), clone(regressor))
    assert cross_val_score(pipeline, X, Y, cv=2, error_score="raise").min() > 0.8


@pytest.mark.gpu
def test_device_arrays_give_device_results():
    import cupy

    x = np.linspace(-1, 1, 16)[:, None]
    model = TabularRegressor(1, max_time=1e-9, random_state=0, device="cuda").fit(cupy.asarray(x), x[:, 0])
    predicted = model.predict(cupy.asarray(x))
    assert isinstance(predicted, cupy.ndarray)
    assert_close(predicted, model.set_params(device="cpu").predict(x), 1e-5)


@pytest.mark.gpu
def test_a_whole_fit_on_the_device_learns_and_answers_as_on_the_host():
    x = np.random.default_rng(0).normal(size=(48, 2))
    model = TabularRegressor(1, effort="fast", random_state=0, device="cuda")
    model.fit(x[:32], x[:32, 0], X_val=x[32:], y_val=x[32:, 0])
    assert model.validation_score_ > 0.8 and model.feature_importances_[0] > 0.7
    intervals, shares = model.predict_interval(x[:4], 0.8), model.explain(x[:4])
    model.set_params(device="cpu")
    assert_close(intervals, model.predict_interval(x[:4], 0.8), 1e-9)
    assert_close(shares, model.explain(x[:4]), 1e-9)


@pytest.mark.filterwarnings("ignore:Column .* is left out")
@parametrize_with_checks(
    [TabularClassifier(1, device="cpu"), TabularRegressor(1, device="cpu")],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "a repeated row draws its own dropout"
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
