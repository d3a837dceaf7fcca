import gc
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss, r2_score
from sklearn.utils.class_weight import compute_sample_weight

import gpunn
from gpunn import MLPClassifier, MLPRegressor
from tests.support import DATA, assert_close, needs_data, problem

X, SIGNAL = problem(80, 4, 3, "huber")
LABELS, Y = (SIGNAL + np.array([1, 0, 0])).argmax(axis=1), SIGNAL[:, 0]
BASE = {
    "hidden_layer_sizes": 6,
    "batch_size": 32,
    "max_iter": 3,
    "random_state": 0,
    "precision": "float64",
    "device": "cpu",
}
ONE_PLAIN_STEP = {
    "solver": "sgd",
    "momentum": 0,
    "batch_size": 80,
    "max_iter": 1,
    "alpha": 0,
    "learning_rate_init": 0.1,
}


def classifier(**options):
    return MLPClassifier(**BASE | options)


def regressor(**options):
    return MLPRegressor(**BASE | options)


def flat(model):
    return np.concatenate([array.ravel() for array in model.coefs_ + model.intercepts_])


def start_of(model, y):
    return clone(model).set_params(learning_rate_init=1e-300, max_iter=1).fit(X, y)


@pytest.mark.parametrize("class_weight", ["balanced", {0: 0.5, 2: 3}])
def test_class_weights_are_sample_weights(class_weight):
    weights = compute_sample_weight(class_weight, LABELS)
    assert_close(
        flat(classifier(class_weight=class_weight).fit(X, LABELS)), flat(classifier().fit(X, LABELS, weights))
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_label_smoothing_is_soft_targets(classes, placement):
    model, labels = classifier(label_smoothing=0.3, **ONE_PLAIN_STEP | placement), LABELS % classes
    network = start_of(model, labels).network_
    soft = (0.7 * np.eye(classes)[labels] + 0.3 / classes)[:, classes == 2 :]
    expected = network.backward(X, soft)
    assert_close(model.fit(X, labels).loss_, expected.loss)
    assert_close(
        model.network_.theta, [theta - 0.1 * g for theta, g in zip(network.theta, expected.gradients)]
    )


@pytest.mark.parametrize("limit", [0.01, 100])
def test_clipping_shortens_only_a_long_gradient(limit, placement):
    model = regressor(**ONE_PLAIN_STEP | placement | {"alpha": 5})
    start = flat(start_of(model, Y))
    free, clipped = (flat(clone(model).set_params(max_grad_norm=n).fit(X, Y)) - start for n in (None, limit))
    assert_close(clipped, free * min(1, 0.1 * limit / np.linalg.norm(free)))


def test_weight_decay_shrinks_weights_and_spares_biases():
    start, plain, decayed = (
        start_of(regressor(), Y),
        *(regressor(weight_decay=w, **ONE_PLAIN_STEP).fit(X, Y) for w in (0, 2)),
    )
    assert_close(decayed.coefs_, [a - 0.2 * b for a, b in zip(plain.coefs_, start.coefs_)])
    assert_close(decayed.intercepts_, plain.intercepts_)


def test_the_cosine_schedule_falls_step_by_step(placement):
    """With no inputs and a far target, each step moves the bias by just its learning rate."""
    options = (
        ONE_PLAIN_STEP
        | placement
        | {"hidden_layer_sizes": (), "loss": "absolute_error", "batch_size": 30, "max_iter": 4}
    )
    model, biases = regressor(learning_rate="cosine", **options), []
    with warnings.catch_warnings(
        action="error"
    ):  # running to max_iter is the plan, not a failure to converge
        model.fit(0 * X, np.full(80, 50), callback=lambda model: biases.append(model.intercepts_[0][0]))
    rates = 0.1 * (1 + np.cos(np.pi * np.arange(12) / 12)) / 2
    assert_close(np.diff(biases), rates.reshape(4, 3).sum(axis=1)[1:])


@pytest.mark.parametrize(
    ("options", "centre"),
    [
        ({"loss": "absolute_error"}, 0.5),
        ({"loss": "quantile", "quantile": 0.8}, 0.8),
        ({"loss": "huber", "huber_delta": 0.01}, 0.5),
    ],
)
def test_robust_losses_find_their_quantile(options, centre):
    y = np.r_[np.linspace(0, 1, 80)[:-4], [500] * 4]
    model = regressor(
        **options,
        hidden_layer_sizes=(),
        learning_rate="cosine",
        learning_rate_init=0.05,
        max_iter=200,
        tol=0,
        n_iter_no_change=np.inf,
    )
    assert_close(model.fit(0 * X, y).predict(0 * X[:1]), [centre], 0.02)


def test_standardize_is_scaling_by_hand(placement):
    raw, dollars = X * [1e6, 1e-6, 1, 0] + [1e9, 0, 5, 0.1], SIGNAL * 1e5 + 2e5
    scaled = np.c_[(raw[:, :3] - raw[:, :3].mean(0)) / raw[:, :3].std(0), np.zeros(80)]
    by_hand = regressor().fit(scaled, (dollars - dollars.mean(0)) / dollars.std(0))
    model = regressor(standardize=True, **placement).fit(raw, dollars)
    assert_close(model.predict(raw), by_hand.predict(scaled) * dollars.std(0) + dollars.mean(0), 1e-9)
    assert_close(model.network_.predict(raw), model.predict(raw))


def test_standardised_counts_stay_positive():
    counts = np.exp(Y + 6).round()
    model = regressor(loss="poisson", standardize=True, max_iter=150, learning_rate_init=0.01).fit(X, counts)
    assert model.predict(X * 5).min() > 0
    assert model.score(X, counts) > 0.95


@needs_data
def test_house_prices_in_dollars():
    sys.path.insert(0, str(DATA))
    import tasks

    train, prices, test, test_prices = tasks.housing(DATA)
    model = MLPRegressor(standardize=True, random_state=0, device="cpu").fit(train, prices)
    assert model.score(test, test_prices) >= 0.76


def test_badly_scaled_data_gets_one_warning_that_names_it():
    table = pd.DataFrame({"age": X[:, 0], "income": X[:, 1] * 1e5})
    with pytest.warns(UserWarning, match=r"column 'income' of X.*y has values.*standardize=True") as caught:
        regressor(tol=1e30, max_iter=20, n_iter_no_change=1).fit(table, Y * 1e6)
    assert len(caught) == 1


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


def test_hidden_features(device):
    model = classifier(hidden_layer_sizes=(5, 3), activation=["tanh", "relu"], device=device).fit(X, LABELS)
    first = np.tanh(X @ model.coefs_[0] + model.intercepts_[0])
    assert_close(model.hidden_features(X, layer=0), first)
    assert_close(model.hidden_features(X), np.maximum(first @ model.coefs_[1] + model.intercepts_[1], 0))
    with pytest.raises(ValueError, match="layer=2 is not one of the 2 hidden layers"):
        model.hidden_features(X, 2)


@pytest.mark.parametrize("kind", ["binary", "multiclass", "multilabel", "regression", "poisson"])
def test_input_gradients_match_central_differences(kind, device):
    options, raw = {"activation": "silu", "standardize": True, "device": device}, X * [1, 2, 3, 4]
    if kind in ("regression", "poisson"):
        model = regressor(loss="poisson" if kind == "poisson" else "huber", **options)
        output = model.fit(raw, 3 * np.exp(SIGNAL if kind == "poisson" else Y)).predict
    else:
        model = classifier(**options).fit(
            raw, {"binary": LABELS > 0, "multiclass": LABELS, "multilabel": SIGNAL > 0}[kind]
        )
        output = (lambda x: model.predict_proba(x)[:, 1]) if kind == "binary" else model.predict_proba
    slopes = [(output(raw[:5] + step) - output(raw[:5] - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    assert_close(model.input_gradients(raw[:5]), np.stack(slopes, axis=-1), 1e-8)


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


def test_log_probabilities_stay_finite():
    for labels in (LABELS, LABELS > 0):
        logs = classifier(precision="float32").fit(X, labels).predict_log_proba(X * 1e5)
        assert np.isfinite(logs).all()
        assert logs.min() < -1000


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: MLPRegressor((50,)).fit(X, Y), r"MLPRegressor\(hidden_layer_sizes=\(50,\)\)"),
        (lambda: regressor(loss="l1").fit(X, Y), "loss='l1' is unknown.*'absolute_error'"),
        (lambda: regressor(loss="poisson").fit(X, Y), "loss='poisson' needs targets of 0 or more"),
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


def test_threads_predict_with_one_model():
    model = classifier().fit(X, LABELS)
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(model.predict_proba, X[:, None].repeat(20, axis=0)))
    assert_close(np.concatenate(rows)[::20], model.predict_proba(X))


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


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("weighted", [False, True])
def test_constant_columns_are_not_magnified_however_many_rows(form, weighted):
    rng = np.random.default_rng(0)
    data = np.c_[rng.normal(size=20_000) * 1e-3 + 1e6, np.tile(np.arange(1, 100) / 100, (20_000, 1))]
    weights = rng.random(20_000).round(1) if weighted else None
    model = regressor(standardize=True, batch_size=5000, max_iter=1).fit(form(data), data[:, 0], weights)
    assert_close(model.network_._state.input_scaling[1], np.r_[1000, np.ones(99)], 0.03)


def test_warm_starts_draw_fresh_dropout_masks():
    model = regressor(warm_start=True, max_iter=1, dropout=0.5, learning_rate_init=1e-300)
    assert len({model.fit(X, Y).loss_ for _ in range(4)}) == 4


def test_a_callback_may_return_a_score_and_draw_random_numbers():
    drawn = []
    model = regressor(random_state=None, shuffle=False)
    assert model.fit(X, Y, callback=lambda _: drawn.append(np.random.rand()) or 0.9).n_iter_ == 3
    assert np.random.rand() not in drawn


def test_weights_taken_out_stay_live_through_partial_fit():
    model = regressor().fit(X, Y)
    coefs = model.coefs_
    model.partial_fit(X, Y)
    coefs[1] = coefs[1] * 0
    assert np.ptp(model.predict(X)) == 0


def test_a_refit_leaves_nothing_stale():
    model = regressor(standardize=True).fit(X, Y + 9)
    with pytest.raises(ValueError, match="cannot go on from a fit on centred targets"):
        model.set_params(loss="poisson", warm_start=True).fit(X, Y + 9)
    assert not hasattr(model.set_params(solver="lbfgs", warm_start=False).fit(X, Y + 9), "loss_curve_")
    assert model.set_params(device="auto").network_.device == "auto"
