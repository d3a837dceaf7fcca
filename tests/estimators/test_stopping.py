"""Validation, callbacks and time limits, and what a fit that fails or is repeated leaves behind."""

import gc
import warnings
import weakref

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, r2_score

import gpunn
from gpunn import MLPClassifier
from tests.estimators.small import (
    LABELS,
    SIGNAL,
    X,
    Y,
    classifier,
    flat,
    regressor,
)
from tests.support import assert_close


@pytest.mark.parametrize("monitor", ["score", "loss"])
def test_given_validation_data_picks_the_best_epoch(monitor, placement):
    noisy, held_out = (
        np.where(np.arange(80) % 3, LABELS, 2),
        {"X_val": X[50:], "y_val": LABELS[50:], "sample_weight_val": 1 + LABELS[50:]},
    )
    model = classifier(
        early_stopping=True,
        monitor=monitor,
        n_iter_no_change=2,
        learning_rate_init=0.2,
        max_iter=50,
        **placement,
    )
    model.fit(X[:50], noisy[:50], **held_out)
    best = (
        np.argmax(model.validation_scores_) if monitor == "score" else np.argmin(model.validation_loss_curve_)
    )
    assert best < model.n_iter_ - 1 < 49
    assert model.t_ == 50 * model.n_iter_
    assert_close(model.score(*held_out.values()), model.best_validation_score_)
    assert_close(
        log_loss(LABELS[50:], model.predict_proba(X[50:]), sample_weight=1 + LABELS[50:]),
        model.validation_loss_curve_[best],
    )


def test_the_validation_score_is_r2_in_the_targets_own_units(device):
    y = np.c_[SIGNAL[:, :2] * [1, 1e4], np.ones(80)]
    model = regressor(standardize=True, device=device).fit(X, y, X_val=X[:20], y_val=y[:20])
    assert_close(model.validation_scores_[-1], r2_score(y[:20], model.predict(X[:20])))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_a_callback_or_max_time_stops_the_fit(solver):
    with warnings.catch_warnings(action="error"):
        assert (
            classifier(max_iter=50, solver=solver)
            .fit(X, LABELS, callback=lambda model: model.n_iter_ == 4)
            .n_iter_
            == 4
        )
        assert classifier(max_iter=50, solver=solver, max_time=1e-9).fit(X, LABELS).n_iter_ == 1


def test_a_callback_may_return_a_score_and_draw_random_numbers():
    drawn = []
    model = regressor(random_state=None, shuffle=False)
    assert model.fit(X, Y, callback=lambda _: drawn.append(np.random.rand()) or 0.9).n_iter_ == 3
    assert np.random.rand() not in drawn


def test_divergence_is_told_at_once_and_the_model_stays_as_it_was(placement):
    model, epochs = regressor(solver="sgd", **placement).fit(X, Y), []
    before, curve = flat(model), list(model.loss_curve_)
    model.set_params(learning_rate_init=1e150)
    for attempt in (lambda: model.fit(X[:, :2], Y, callback=epochs.append), lambda: model.partial_fit(X, Y)):
        with pytest.raises(gpunn.DivergenceError, match=r"loss diverged in epoch 1. Lower the learning rate"):
            attempt()
        assert_close(flat(model), before, 0)
        assert (model.loss_curve_, model.n_features_in_, epochs) == (curve, 4, [])


def test_a_failure_half_way_leaves_no_trace():
    def fail(model):
        raise OSError("no more")

    fresh, fitted = classifier(), classifier(warm_start=True).fit(X, LABELS)
    before = flat(fitted)
    for model in (fresh, fitted):
        with pytest.raises(OSError, match="no more"):
            model.fit(X, LABELS, callback=fail)
    with pytest.raises(ValueError, match=r"classes not in `self.classes_`: \[7\]"):
        fitted.partial_fit(X, np.r_[LABELS[1:], 7])
    with pytest.raises(NotFittedError):
        fresh.predict(X)
    assert vars(fresh) == vars(classifier())
    assert_close(flat(fitted), before, 0)
    assert len(fitted.loss_curve_) == 3


def test_a_refit_leaves_nothing_stale():
    model = regressor(standardize=True).fit(X, Y + 9)
    with pytest.raises(ValueError, match="cannot continue from a fit on centred targets"):
        model.set_params(loss="poisson", warm_start=True).fit(X, Y + 9)
    assert not hasattr(model.set_params(solver="lbfgs", warm_start=False).fit(X, Y + 9), "loss_curve_")
    assert model.set_params(device="auto").network_.device == "auto"


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_thousand_fits_leak_nothing(engine):
    def objects_after(fits):
        for _ in range(fits):
            model = classifier(max_iter=1, engine=engine).fit(X, LABELS)
            model.predict(X)
        gc.collect()
        return len(gc.get_objects()), weakref.ref(model.network_)

    objects_after(5)
    before, _ = objects_after(5)
    after, last = objects_after(1000)
    assert after - before < 100
    assert last() is None


def test_a_warm_start_does_not_compare_a_loss_with_an_earlier_score():
    model = regressor(early_stopping=True, warm_start=True, max_iter=30, learning_rate_init=0.01).fit(X, Y)
    assert model.best_validation_score_ > 0  # and so above any negated loss
    assert model.set_params(monitor="loss", tol=0).fit(X, Y).n_iter_ > 12


@pytest.mark.parametrize("kind", ["several", "two", "multilabel"])
def test_no_class_is_lost_to_the_validation_split(kind, monkeypatch):
    trained, begin = [], MLPClassifier._begin
    monkeypatch.setattr(MLPClassifier, "_begin", lambda *given: trained.append(begin(*given)) or trained[-1])
    for row in range(20):
        is_rare = np.arange(20) == row
        y = {
            "several": np.where(is_rare, 7, np.arange(20) % 3),
            "two": is_rare,
            "multilabel": np.c_[~is_rare, is_rare],
        }
        classifier(early_stopping=True, max_iter=1, batch_size="auto").fit(X[:20], y[kind])
        assert row in trained[-1].rows.index
