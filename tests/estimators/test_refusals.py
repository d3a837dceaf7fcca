"""Bad settings and sizes past the limits are named, with advice that would help."""

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import gpunn
from gpunn import MLPRegressor
from tests.estimators.small import (
    LABELS,
    SIGNAL,
    X,
    Y,
    classifier,
    regressor,
)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MLPRegressor((50,)).fit(X, Y), r"MLPRegressor\(hidden_layer_sizes=\(50,\)\)"),
        (lambda: regressor(loss="l1").fit(X, Y), "loss='l1' is unknown.*'absolute_error'"),
        (lambda: regressor(loss="poisson").fit(X, Y), "loss='poisson' needs targets of 0 or more"),
        (lambda: regressor(learning_rate=0.01).fit(X, Y), "Write learning_rate_init=0.01"),
        (lambda: regressor(standardize="yes").fit(X, Y), "standardize='yes'.*'auto', True or False"),
        (lambda: regressor(quantile=1).fit(X, Y), "quantile=1"),
        (lambda: regressor(hidden_layer_sizes=(4, 0)).fit(X, Y), r"hidden_layer_sizes\[1\]=0"),
        (lambda: regressor(dropout=[0.1, 0.1]).fit(X, Y), "2 entries for 1 hidden"),
        (lambda: regressor(solver="lbfgs", dropout=0.1).fit(X, Y), "dropout=0.1 needs solver='adam'"),
        (
            lambda: regressor(solver="lbfgs", engine="compiled").fit(X, Y),
            "engine='compiled' cannot run solver='lbfgs'",
        ),
        (
            lambda: regressor(early_stopping=True).partial_fit(X, Y),
            "partial_fit does not support early_stopping",
        ),
        (
            lambda: regressor(learning_rate="cosine").partial_fit(X, Y),
            "does not support learning_rate='cosine'",
        ),
        (lambda: regressor(early_stopping=True).fit(X[:8], Y[:8]), "validation set is too small"),
        (lambda: regressor(warm_start=True).fit(X, Y).fit(X, SIGNAL), "fitted layers have"),
        (lambda: regressor().fit(X, Y * 1e300 * 1e300), "y contains infinity"),
        (lambda: classifier(class_weight={"0": 2}).fit(X, LABELS), r"class_weight names \['0'\]"),
        (lambda: classifier(class_weight="auto").fit(X, LABELS), "class_weight='auto' is unknown"),
        (lambda: classifier().partial_fit(X, LABELS, [0, 1, 2]), "fourth argument"),
        (lambda: classifier(warm_start=True).fit(X, LABELS).fit(X, LABELS + 1), "same classes"),
        (lambda: classifier().fit(X, LABELS, X_val=X, y_val=LABELS + 1), r"y_val has classes not in"),
    ],
)
def test_bad_settings_are_named(attempt, message):
    with np.errstate(over="ignore"), pytest.raises(ValueError, match=message):
        attempt()


@pytest.mark.parametrize(
    ("fit", "message"),
    [
        (lambda: regressor(hidden_layer_sizes=(10**6, 10**6)).fit(X, Y), "hidden_layer_sizes.*2,147,483,647"),
        (lambda: regressor(hidden_layer_sizes=10**30).fit(X, Y), "hidden_layer_sizes.*narrower"),
        (
            lambda: regressor(hidden_layer_sizes=range(1, 10**12)).fit(X, Y),
            "hidden_layer_sizes.*1,000 layers",
        ),
        (lambda: gpunn.Network([10**6, 10**6]), "layer_sizes.*at most"),
        (lambda: gpunn.Network(range(1, 10**12)), "layer_sizes.*1,000 layers"),
        (lambda: gpunn.MLPEnsembleRegressor(None, 10**9).fit(X, Y), "n_estimators=1000000000.*10,000"),
        (
            lambda: gpunn.MLPEnsembleRegressor(regressor(hidden_layer_sizes=(999, 999)), 9999).fit(X, Y),
            "Lower n_estimators",
        ),
        (lambda: classifier().fit(np.zeros((100_001, 1)), np.arange(100_001)), "y has 100,001 classes"),
        (lambda: classifier().partial_fit(X, LABELS, classes=range(10**6)), "classes has 1,000,000 classes"),
    ],
)
def test_sizes_past_the_limits_are_refused(fit, message):
    with pytest.raises(ValueError, match=message):
        fit()


def test_advice_is_only_what_would_help():
    for standardize in (False, True):
        with pytest.warns(ConvergenceWarning, match="max_iter") as caught:
            regressor(standardize=standardize).fit(X, Y)
        assert ("standardize" in str(caught[0].message)) != standardize
    model = classifier(warm_start=True).fit(X, LABELS)
    with pytest.raises(ValueError, match="Use with_new_head"):
        model.fit(X, LABELS + 1)
    with pytest.raises(ValueError, match="Use partial_fit"):
        model.fit(X, LABELS % 2)
    assert model.partial_fit(X, LABELS % 2).t_ == 320
