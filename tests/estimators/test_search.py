import os
from unittest import mock

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse, stats
from sklearn import neural_network
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning, UnsetMetadataPassedError
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, RandomizedSearchCV, cross_val_score
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import gpunn
from gpunn import MLPClassifier, MLPRegressor, MLPSearchCV
from gpunn.training.trainer import Trainer
from tests.storage.models import bent, log_cosh
from tests.support import assert_close, problem

X, SIGNAL = problem(83, 4, 3, "huber")
LABELS, Y = np.array(["a", "b", "c"])[SIGNAL.argmax(axis=1)], SIGNAL[:, 0]
BASE = {
    "hidden_layer_sizes": 5,
    "batch_size": 16,
    "max_iter": 3,
    "random_state": 0,
    "precision": "float64",
    "device": "cpu",
}
GRID = {"learning_rate_init": [0.001, 0.1], "dropout": [0.0, 0.2], "hidden_layer_sizes": [(3,), (4, 2)]}


@pytest.fixture
def stacks(monkeypatch):
    sizes, start = [], Trainer.__init__
    monkeypatch.setattr(
        Trainer, "__init__", lambda self, jobs, *rest: (sizes.append(len(jobs)), start(self, jobs, *rest))[1]
    )
    return sizes


def assert_same_search(ours, theirs, data=X):
    assert list(ours.cv_results_) == list(theirs.cv_results_)
    for name, expected in theirs.cv_results_.items():
        found = ours.cv_results_[name]
        if name.startswith("param"):
            assert list(map(str, found)) == list(map(str, expected))
        elif name.endswith("_time"):
            assert found.shape == expected.shape
        else:
            assert_close(found, expected, 1e-9)
    assert {name for name in vars(theirs) if name.endswith("_")} <= set(vars(ours))
    if theirs.refit:
        assert (ours.best_index_, str(ours.best_params_)) == (theirs.best_index_, str(theirs.best_params_))
        assert (ours.predict(data) == theirs.predict(data)).all()


def both(model, grid, data, fit=None, **options):
    return [search(model, grid, **options).fit(*data, **fit or {}) for search in (MLPSearchCV, GridSearchCV)]


def test_it_stands_in_for_a_grid_search(placement, stacks):
    model, grid = MLPClassifier(**BASE | placement), {"learning_rate_init": [0.001, 0.1], "alpha": [0, 1]}
    ours, theirs = both(model, grid, (X, LABELS), cv=3, scoring="neg_log_loss", return_train_score=True)
    assert_same_search(ours, theirs)
    assert stacks[:2] == [12, 1]
    assert_close([ours.best_score_, ours.score(X, LABELS)], [theirs.best_score_, theirs.score(X, LABELS)])


@pytest.mark.parametrize(
    ("options", "fit"),
    [
        ({"scoring": ["r2", "neg_mean_absolute_error"], "refit": "r2"}, {}),
        ({"scoring": {"fit": "r2"}, "refit": False}, {}),
        ({"refit": lambda results: int(results["mean_test_score"].argmin())}, {}),
        ({"cv": GroupKFold(3)}, {"groups": np.arange(83) % 5, "sample_weight": 1.0 + np.arange(83) % 3}),
        ({"scoring": lambda model, X, y: {"a": model.score(X, y), "b": model.loss_}, "refit": "a"}, {}),
        ({"n_jobs": 2}, {}),
    ],
)
def test_scoring_refitting_and_fit_parameters(options, fit):
    grid = [GRID, {"solver": ["lbfgs", "sgd"], "standardize": [True]}, {"early_stopping": [True]}]
    assert_same_search(*both(MLPRegressor(**BASE), grid, (X, Y), fit, **{"cv": 3} | options))


def test_sparse_data_and_folds_that_lack_a_class():
    order = np.argsort(LABELS)
    data = sparse.csr_array(X[order] * (X[order] > 0))
    assert_same_search(*both(MLPClassifier(**BASE), GRID, (data, LABELS[order]), cv=KFold(2)), data)


class CountingScaler(StandardScaler):
    rows = []  # noqa: RUF012

    def fit(self, X, y=None):
        self.rows.append(len(X))
        return super().fit(X, y)


def test_a_pipeline_is_prepared_once_a_fold_and_only_equal_widths_stack(stacks):
    table = pd.DataFrame(X, columns=list("abcd")).assign(kind=["rare"] + ["x", "y"] * 41)
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["kind"]), remainder="passthrough"
    )
    pipeline = Pipeline([("encode", encode), ("scale", CountingScaler()), ("mlp", MLPRegressor(**BASE))])
    grid, weights = (
        {"scale__with_mean": [True, False], "mlp__alpha": [0, 1, 2]},
        {"mlp__sample_weight": 1.0 + np.arange(83) % 3},
    )
    CountingScaler.rows.clear()
    ours = MLPSearchCV(pipeline, grid, cv=3).fit(table, Y, **weights)
    assert CountingScaler.rows == [55, 55, 56] * 2 + [83]
    assert stacks == [6, 12, 1]
    assert_same_search(ours, GridSearchCV(pipeline, grid, cv=3).fit(table, Y, **weights), table)


def test_n_iter_samples_as_a_randomized_search_does():
    model, space = MLPRegressor(**BASE), {"alpha": stats.loguniform(1e-3, 10), "activation": ["relu", "tanh"]}
    assert_same_search(
        *(
            search(model, space, n_iter=5, random_state=0, cv=2).fit(X, Y)
            for search in (MLPSearchCV, RandomizedSearchCV)
        )
    )


def test_it_nests_and_clones():
    scores = [
        cross_val_score(clone(search(MLPClassifier(**BASE), GRID, cv=2)), X, LABELS, cv=2)
        for search in (MLPSearchCV, GridSearchCV)
    ]
    assert_close(*scores)


def test_a_candidate_that_diverges_scores_nan_and_ranks_last():
    search = MLPSearchCV(MLPRegressor(**BASE, solver="sgd"), {"learning_rate_init": [1e100, 0.01]}, cv=2)
    with pytest.warns(FitFailedWarning, match="2 fits failed out of 4.*diverged"):
        results = search.fit(X, Y).cv_results_
    assert np.isnan(results["mean_test_score"]).tolist() == [True, False]
    assert results["rank_test_score"].tolist() == [2, 1]
    with pytest.raises(ValueError, match="The loss diverged"):
        search.set_params(error_score="raise").fit(X, Y)
    with pytest.raises(ValueError, match="All the 2 fits failed"):
        search.set_params(error_score=0, param_grid={"learning_rate_init": [1e100]}).fit(X, Y)


@pytest.mark.filterwarnings("ignore")
@mock.patch.dict(os.environ)  # Dask leaves OMP_NUM_THREADS=1 there, for later tests' processes to inherit
def test_a_local_dask_cluster_gives_the_same_results():
    distributed = pytest.importorskip("distributed")
    search = MLPSearchCV(MLPRegressor(**BASE), GRID, cv=2, n_jobs=2)
    cluster = distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    )
    with cluster, distributed.Client(cluster) as client, joblib.parallel_config("dask"):
        search.fit(X, Y)
        trained = client.run(lambda: "gpunn.training.loop" in __import__("sys").modules)
    assert any(trained.values())
    assert_same_search(search, GridSearchCV(search.estimator, GRID, cv=2).fit(X, Y))


@pytest.mark.parametrize(
    ("model", "grid", "options", "message"),
    [
        (MLPRegressor(), {}, {}, "param_grid={} is empty"),
        (MLPRegressor(), [], {}, "is empty"),
        (MLPRegressor(), {"alpha": []}, {}, "'alpha' need to be a non-empty"),
        (MLPRegressor(), {"alfa": [1]}, {}, "Invalid parameter 'alfa'"),
        (MLPRegressor(), {"alpha": [1, -1]}, {}, "alpha=-1"),
        (MLPRegressor(), {"alpha": stats.uniform()}, {}, "Pass n_iter"),
        (
            MLPRegressor(),
            {"alpha": [1]},
            {"scoring": ["r2", "max_error"]},
            "max_error|refit=True must be one of",
        ),
        (MLPRegressor(), {"alpha": range(1000), "tol": range(101)}, {}, "has 101,000 candidates.*n_iter"),
        (MLPRegressor(), dict.fromkeys("abcdefg", range(1000)), {}, "at most 100,000"),
        (MLPRegressor(), {"alpha": stats.uniform()}, {"n_iter": 10**9}, "n_iter=1000000000 asks"),
        (neural_network.MLPRegressor(), {"alpha": [1]}, {}, "estimator is a sklearn"),
        (
            Pipeline([("last", MLPRegressor())]),
            {"last": [MLPClassifier()]},
            {},
            "mixes classifiers and regressors",
        ),
    ],
)
def test_bad_searches_are_refused_before_any_training(model, grid, options, message, stacks):
    with pytest.raises(ValueError, match=message):
        MLPSearchCV(model, grid, **options).fit(X, Y)
    assert stacks == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["metric", "weights", "step", "candidate"])
def test_a_failure_costs_only_what_failed(case):
    model, grid, y, fit = MLPRegressor(**BASE), {"learning_rate_init": [1e-5, 0.1]}, Y, {}
    options = {"cv": 3}
    if case == "metric":
        options |= {"scoring": ["r2", "neg_mean_poisson_deviance"], "refit": "r2"}
    elif case == "weights":
        options["scoring"], fit = lambda fitted, X, y: fitted.score(X, y), {"sample_weight": 1 + Y**2}
    elif case == "step":
        model, grid = Pipeline([("pca", PCA()), ("mlp", model)]), {"pca__n_components": [9, 2]}
    else:
        grid = {"loss": ["poisson", "huber"]}
    ours, theirs = both(model, grid, (X, y), fit, **options)
    assert ours.best_index_ == theirs.best_index_ == 1
    for name, scores in theirs.cv_results_.items():
        if "test" in name:
            assert np.isnan(ours.cv_results_[name]).tolist() == np.isnan(scores).tolist()
            assert_close(np.nan_to_num(ours.cv_results_[name]), np.nan_to_num(scores))


WEIGHTS, OTHER_WEIGHTS = 1.0 + np.arange(83) % 3, 1.0 + np.arange(83) % 7


@pytest.mark.parametrize("case", ["plain", "alias", "unweighted", "pipeline", "metrics"])
@sklearn.config_context(enable_metadata_routing=True)
def test_metadata_goes_where_it_is_requested(case):
    request = {"alias": "importance", "unweighted": False}.get(case, True)
    model = MLPRegressor(**BASE).set_fit_request(sample_weight=request).set_score_request(sample_weight=True)
    grid, options = {"alpha": [0, 1]}, {"cv": GroupKFold(3), "return_train_score": True}
    fit = {"sample_weight": WEIGHTS, "groups": np.arange(83) % 5}
    if case == "alias":
        fit["importance"] = OTHER_WEIGHTS
    elif case == "pipeline":
        scale = StandardScaler().set_fit_request(sample_weight="importance")
        model, grid = Pipeline([("scale", scale), ("mlp", model)]), {"mlp__alpha": [0, 1]}
        fit["importance"] = OTHER_WEIGHTS
    elif case == "metrics":
        scoring = {str(on): get_scorer("r2").set_score_request(sample_weight=on) for on in (True, False)}
        options |= {"scoring": scoring, "refit": "True"}
    assert_same_search(*both(model, grid, (X, Y), fit, **options))


@sklearn.config_context(enable_metadata_routing=True)
def test_metadata_that_nothing_requested_is_refused_before_any_training(stacks):
    search = MLPSearchCV(MLPRegressor(**BASE), {"alpha": [0, 1]})
    with pytest.raises(UnsetMetadataPassedError, match="set_fit_request"):
        search.fit(X, Y, sample_weight=WEIGHTS)
    search.estimator.set_fit_request(X_val=True)
    with pytest.raises(ValueError, match="cannot pass on 'X_val'"):
        search.fit(X, Y, X_val=X)
    assert stacks == []


@pytest.mark.parametrize("n_jobs", [None, 2])
def test_candidates_stack_only_where_their_layers_agree(n_jobs, stacks):
    same_layers = {"embedding": [2], "embedding_scale": [0.1, 1], "weight_averaging": [0.0, 0.9]}
    others = {"layer_norm": True, "residual": True, "frozen_layers": 1, "activation": bent, "loss": log_cosh}
    grid = [same_layers, *({name: [value]} for name, value in others.items())]
    model = MLPRegressor(**BASE | {"hidden_layer_sizes": (4, 4), "engine": "eager"})
    with joblib.parallel_config("threading"):
        ours = MLPSearchCV(model, grid, cv=4, n_jobs=n_jobs).fit(X, Y)
    assert sorted(stacks) == ([1, *[2] * 10, 8, 8] if n_jobs else [1, *[4] * 5, 16])
    assert_same_search(ours, GridSearchCV(model, grid, cv=4).fit(X, Y))


def test_callbacks_get_the_tasks_that_scikit_learns_search_gives_them():
    pytest.importorskip("sklearn.callback")

    class Recorder(list):
        def setup(self, estimator, context):
            self.append("setup")

        def teardown(self, estimator, context):
            self.append("teardown")

        def on_fit_task_begin(self, estimator, context):
            self.append(f"begin {context.task_name} {context.task_id}")

        def on_fit_task_end(self, estimator, context, *, X=None):
            self.append(f"end {context.task_name} {context.task_id} {np.shape(X)}")

    x, ours, theirs = np.random.default_rng(0).normal(size=(40, 2)), Recorder(), Recorder()
    model, grid = gpunn.MLPRegressor(hidden_layer_sizes=3, max_iter=2, device="cpu"), {"alpha": [0.1, 1]}
    for kind, calls in ((gpunn.MLPSearchCV, ours), (GridSearchCV, theirs)):
        kind(model, grid, cv=2).set_callbacks(calls).fit(x, x[:, 0])
    assert sorted(ours) == sorted(theirs) and len(ours) == 16
    assert (ours[0], ours[-1]) == ("setup", "teardown")


def test_a_search_with_no_score_names_no_best():
    x, model = np.random.default_rng(0).normal(size=(40, 2)), gpunn.MLPRegressor(max_iter=1, device="cpu")
    with pytest.raises(ValueError, match="none is the best"):
        gpunn.MLPSearchCV(model, {"alpha": [1, 2]}, scoring=lambda *_: np.nan, cv=2).fit(x, x[:, 0])
