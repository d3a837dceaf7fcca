"""scikit-learn's estimator checks, and its tools around our estimators."""

import pickle

import numpy as np
import pytest
import sklearn
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import BaggingRegressor
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from gpunn import MLPClassifier, MLPEnsembleClassifier, MLPEnsembleRegressor, MLPRegressor
from tests.support import assert_close, problem

QUICK = {"hidden_layer_sizes": 8, "max_iter": 15, "learning_rate_init": 0.1}
BY_ROUNDING = {
    **dict.fromkeys(
        ["check_sample_weight_equivalence_on_dense_data", "check_sample_weight_equivalence_on_sparse_data"],
        "weighted and repeated rows are summed in another order, and the check allows 1e-7",
    ),
    **dict.fromkeys(
        ["check_methods_sample_order_invariance", "check_methods_subset_invariance"],
        "BLAS rounds a row by its place in the batch, and the check allows 1e-7",
    ),
}


def failures(model, **options):
    results = check_estimator(model, on_fail=None, on_skip=None, **options)
    assert sum(result["status"] == "passed" for result in results) > 50
    return {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", [MLPClassifier, MLPRegressor])
def test_every_check_passes_in_float64(cls, device):
    engine = "graph" if device == "cuda" else "auto"  # `fused` would compile a kernel for each check's shapes
    assert failures(cls(**QUICK, precision="float64", device=device, engine=engine)) == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cls", [MLPClassifier, MLPRegressor])
def test_float32_fails_checks_only_by_rounding(cls):
    assert failures(cls(**QUICK, device="cpu"), expected_failed_checks=BY_ROUNDING) == {}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ensemble", "cls"), [(MLPEnsembleClassifier, MLPClassifier), (MLPEnsembleRegressor, MLPRegressor)]
)
def test_ensembles_pass_every_check(ensemble, cls):
    assert failures(ensemble(cls(**QUICK, precision="float64", device="cpu"), 2)) == {}


X, LABELS = problem(120, 4, 3, "cross_entropy")
CLASSIFIER = MLPClassifier(**QUICK, random_state=0, device="cpu")


def test_a_parallel_search_on_read_only_memory_maps():
    wide = np.tile(X, 300)  # over a megabyte, so joblib hands it over as a memory map
    pipeline, grid = make_pipeline("passthrough", CLASSIFIER), {"mlpclassifier__alpha": [0.01, 100]}
    scores = [
        GridSearchCV(pipeline, grid, cv=2, n_jobs=jobs, error_score="raise")
        .fit(wide, LABELS)
        .cv_results_["mean_test_score"]
        for jobs in (1, 2)
    ]
    assert_close(*scores)


def test_meta_estimators():
    assert (cross_val_predict(make_pipeline(StandardScaler(), CLASSIFIER), X, LABELS) == LABELS).mean() > 0.85
    assert CalibratedClassifierCV(CLASSIFIER, cv=2).fit(X, LABELS).score(X, LABELS) > 0.85
    bagging = BaggingRegressor(MLPRegressor(**QUICK, device="cpu"), 3, random_state=0)
    assert bagging.fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9


def test_metadata_routing():
    weights = 1.0 + LABELS
    with sklearn.config_context(enable_metadata_routing=True):
        model = (
            clone(CLASSIFIER)
            .set_fit_request(sample_weight=True, X_val=True, y_val=True)
            .set_score_request(sample_weight=False)
        )
        split = [(np.arange(80), np.arange(80, 120))]
        routed = {"sample_weight": weights, "X_val": X[:7], "y_val": LABELS[:7]}
        (fitted,) = cross_validate(model, X, LABELS, cv=split, params=routed, return_estimator=True)[
            "estimator"
        ]
    assert_close(fitted.coefs_, clone(CLASSIFIER).fit(X[:80], LABELS[:80], weights[:80]).coefs_, 0)
    assert len(fitted.validation_scores_) == 15


def test_a_pickle_keeps_live_weights_and_the_optimizer():
    model = clone(CLASSIFIER).fit(X, LABELS)
    copy = pickle.loads(pickle.dumps(model))
    for each in (model, copy):
        each.coefs_[0][0] = 0
        each.partial_fit(X, LABELS)
    assert_close(copy.coefs_, model.coefs_, 0)
    assert copy.loss_curve_ == model.loss_curve_
