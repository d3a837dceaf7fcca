"""Which rows a table model is judged on, by what, and for how long it trains."""

import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, log_loss, make_scorer, mean_absolute_error, r2_score, roc_auc_score

import gpunn
from gpunn import TabularClassifier, TabularRegressor
from gpunn.tabular import holdout, learning
from gpunn.tabular.weighting import greedy_weights
from gpunn.training.trainer import Trainer
from tests.support import assert_close, needs_counters

QUICK = {"effort": "fast", "random_state": 0, "device": "cpu"}


def line(rows, seed=0, noise=0.5):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=rows), "b": rng.normal(size=rows)})
    return X, 2 * X["a"].to_numpy() + noise * rng.normal(size=rows)


X, Y = line(600)
X_VAL, Y_VAL = line(200, 1)


@pytest.fixture
def learners(monkeypatch):
    """Of the fits that a test makes."""
    made, run = [], learning.Learner.run
    monkeypatch.setattr(
        learning.Learner, "run", lambda self, *rest, **more: made.append(self) or run(self, *rest, **more)
    )
    return made


def test_the_validation_score_is_that_of_new_rows():
    model = TabularRegressor(4, **QUICK).fit(*line(1500, noise=2))
    assert model.validation_metric_ == "r2"
    assert model.validation_score_ == pytest.approx(0.5, abs=0.1)  # the signal and the noise are alike
    assert model.constant_score_ == pytest.approx(0, abs=0.02)


def test_given_validation_rows_are_scored_and_not_trained_on():
    model = TabularRegressor(**QUICK).fit(X, Y, X_val=X_VAL, y_val=Y_VAL + 1)
    predicted = model.predict(X_VAL)
    assert model.validation_score_ == pytest.approx(r2_score(Y_VAL + 1, predicted), abs=1e-5)
    assert abs(np.mean(predicted - Y_VAL)) < 0.3


def test_given_validation_rows_pick_the_epoch():
    """On these, all that is learned does harm, so the first epoch is the best."""
    first = []

    def note_first(model):
        first.append(model.predict(X_VAL))

    model = TabularRegressor(1, **QUICK).fit(X, Y, X_val=X_VAL, y_val=-Y_VAL, callback=note_first)
    assert np.std(model.predict(X_VAL)) <= np.std(first[0]) + 1e-6
    assert np.std(first[-1]) > 1.5


def patients(count=150, visits=6):
    """Each patient's target is chance, but is the same at every visit."""
    rng = np.random.default_rng(0)
    who = rng.permutation(np.repeat(np.arange(count), visits))
    X = pd.DataFrame(rng.normal(size=(count, 5))[who] + 0.01 * rng.normal(size=(len(who), 5)))
    return X.add_prefix("x"), rng.normal(size=count)[who], who


def test_groups_are_held_out_whole():
    X, y, who = patients()
    assert TabularRegressor(4, **QUICK).fit(X, y).validation_score_ > 0.5
    assert TabularRegressor(4, **QUICK).fit(X, y, groups=who).validation_score_ < 0.15


def test_what_the_encoder_learns_from_y_respects_the_groups(learners):
    """So many labels are given as their mean targets."""
    _, y, who = patients(300)
    X = pd.DataFrame({"patient": pd.Categorical(who)})
    for groups in (None, who):
        TabularRegressor(1, **QUICK, max_time=1e-9).fit(X, y, groups=groups)
    mixed, apart = (one._rows.X[:, one._encoder.blocks["target_encoding"]][:, 0] for one in learners)
    assert np.corrcoef(mixed, y)[0, 1] > 0.9
    assert_close(apart, np.zeros(len(y)), 1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"groups": np.zeros(600)}, "groups has one group"),
        ({"groups": np.arange(5)}, "X has 600 rows"),
        ({"groups": [None, *range(599)]}, "groups is blank at row 0"),
        ({"X_val": X_VAL}, "y_val"),
        ({"X_val": X_VAL[["a"]], "y_val": Y_VAL}, "'b'"),
        ({"X_val": X_VAL, "y_val": np.c_[Y_VAL, Y_VAL]}, "y_val has shape"),
        ({"callback": 3}, "callback=3 cannot be called"),
    ],
)
def test_bad_arguments_of_fit_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**QUICK).fit(X, Y, **arguments)


def test_copies_of_a_row_are_held_out_together(learners):
    rng = np.random.default_rng(0)
    original = rng.permutation(np.repeat(np.arange(200), 4))
    X, y = rng.normal(size=(200, 5))[original], rng.normal(size=200)[original]
    assert TabularRegressor(4, **QUICK).fit(X, y).validation_score_ < 0.15
    folds = learners[0]._fold_of_row
    assert (folds != holdout.NEVER).any()
    assert (pd.Series(folds).groupby(original).nunique() == 1).all()


def test_every_member_trains_on_a_rare_class(learners):
    y = np.where(Y > 0, "up", "down").astype(object)
    y[:2], y[2] = "rare", "single"
    TabularClassifier(5, **QUICK, max_time=1e-9).fit(X, y)
    assert [set(y[member.fold.training]) for member in learners[0]._members] == [set(y)] * 5


def test_the_epoch_is_picked_by_loss_so_a_rare_event_is_learned():
    """No row's chance reaches a half, so the accuracy is that of a constant in every epoch."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 2))
    risky = X[:, 0] * X[:, 1] > 1
    chances = TabularClassifier(1, **QUICK).fit(X, rng.random(5000) < 0.002 + 0.25 * risky).predict_proba(X)
    assert chances[risky, 1].mean() == pytest.approx(0.25, abs=0.07)
    assert chances[~risky, 1].mean() < 0.015


def test_the_callback_sees_each_epoch_and_can_stop_the_fit():
    seen = []

    def callback(model):
        seen.append((model.n_iter_, model.progress_, model.score(X_VAL, Y_VAL)))
        return model.n_iter_ == 6

    model = TabularRegressor(**QUICK).fit(X, Y, callback=callback)
    epochs, progress, scores = np.array(seen).T
    assert epochs.tolist() == [1, 2, 3, 4, 5, 6] and model.n_iter_ == 6
    assert (np.diff(progress) > 0).all() and progress[-1] < 1
    assert scores[-1] > max(scores[0], 0.8)
    assert model.validation_score_ > 0.8


@pytest.mark.parametrize(
    ("monitor", "sign"),
    [
        ("neg_mean_absolute_error", -1),
        (mean_absolute_error, 1),
        (make_scorer(mean_absolute_error, greater_is_better=False), -1),
        (lambda model, X, y: -np.abs(model.predict(X) - y).mean(), -1),
    ],
    ids=["name", "metric", "scorer", "own scorer"],
)
def test_a_monitor_gives_the_validation_score_and_is_made_better(monitor, sign):
    model = TabularRegressor(**QUICK, monitor=monitor).fit(X, Y, X_val=X_VAL, y_val=Y_VAL)
    error = mean_absolute_error(Y_VAL, model.predict(X_VAL))
    assert model.validation_score_ == pytest.approx(sign * error, abs=1e-5)
    assert error < 0.5  # the noise alone gives 0.4


def test_a_monitor_picks_the_epoch():
    def flatness(model, X, y):
        return -np.std(model.predict(X))

    spreads = []
    model = TabularRegressor(1, **QUICK, monitor=flatness)
    model.fit(X, Y, X_val=X_VAL, y_val=Y_VAL, callback=lambda now: spreads.append(now.predict(X_VAL).std()))
    assert model.predict(X_VAL).std() == pytest.approx(min(spreads), abs=1e-5)
    assert min(spreads) < spreads[-1] - 0.01


@pytest.mark.parametrize("monitor", ["roc_auc", roc_auc_score, "f1"])
def test_a_classifiers_monitor_gets_probabilities_or_labels(monitor):
    y, y_val = (np.where(part > 1, "yes", "no") for part in (Y, Y_VAL))
    model = TabularClassifier(**QUICK, monitor=monitor).fit(X, y, X_val=X_VAL, y_val=y_val)
    chances = model.predict_proba(X_VAL)[:, 1]
    right = f1_score(y_val == "yes", chances > 0.5) if monitor == "f1" else roc_auc_score(y_val, chances)
    assert model.validation_score_ == pytest.approx(right, abs=1e-3)


def test_an_unknown_or_unfit_monitor_is_refused():
    with pytest.raises(ValueError, match=r"monitor='rocauc' is unknown.*roc_auc"):
        TabularClassifier(monitor="rocauc").fit(X, Y > 0)
    with pytest.raises(ValueError, match="monitor='roc_auc' cannot score"):
        TabularRegressor(monitor="roc_auc").fit(X, Y)


def test_greedy_weights_find_the_blend_that_is_right():
    candidates = [np.array([1.0, 0.0]), np.array([0.0, 1.0]), np.array([9.0, 9.0]), np.full(2, np.nan)]
    weights = greedy_weights(candidates, lambda mean: -np.square(mean - [0.75, 0.25]).sum())
    assert_close(weights, [0.75, 0.25, 0, 0])


@pytest.mark.parametrize(("effort", "count"), [("fast", 3), ("balanced", 1), ("balanced", 7), ("best", 2)])
def test_n_estimators_overrides_the_efforts_count(learners, effort, count):
    model = TabularRegressor(count, effort=effort, random_state=0, device="cpu").fit(X[:100], Y[:100])
    assert sum(member.epochs > 0 for member in learners[0]._members) == count
    assert model._model.ensemble.weights.min() > 0


def test_max_time_covers_the_whole_fit_and_the_schedule_still_ends(monkeypatch):
    """On a clock that only epochs move, a second each, and the encoding, by four."""
    clock = [0.0]

    def taking(seconds, function):
        def slow(*arguments):
            clock[0] += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(Trainer, "_validated", taking(1, Trainer._validated))
    monkeypatch.setattr(learning, "fit_encoder", taking(4, learning.fit_encoder))
    model = TabularRegressor(**QUICK, max_time=14).fit(X, Y)
    assert 12 <= clock[0] <= 15  # it may end with its epoch
    assert model.n_iter_ <= 9
    assert model.score(X_VAL, Y_VAL) > 0.9  # the noise allows 0.94


def test_another_thread_sees_the_old_model_or_the_new():
    model = TabularRegressor(1, **QUICK).fit(X, Y)
    refit = threading.Thread(target=model.fit, args=(X[["b", "a"]], 1000 - 5 * Y))
    seen = [model.predict(X[:1])[0]]
    refit.start()
    while refit.is_alive():
        seen.append(model.predict(X[:1])[0])
    refit.join()
    seen.append(model.predict(X[:1])[0])
    assert seen[-1] > 900 and set(seen) == {seen[0], seen[-1]}


def test_a_monitor_that_is_a_function_is_left_out_of_the_file(tmp_path):
    model = TabularRegressor(1, **QUICK, monitor=mean_absolute_error).fit(X, Y)
    model.save(tmp_path / "model")
    loaded = gpunn.load(tmp_path / "model")
    assert (loaded.monitor, loaded.validation_metric_) == (None, "mean_absolute_error")
    assert loaded.validation_score_ == model.validation_score_


@pytest.mark.gpu
@needs_counters
def test_many_members_take_as_many_launches_as_one():
    import cudasim

    def work(members):
        """Of the second and third epochs."""
        counts = []

        def callback(model):
            counts.append(cudasim.counters.copy())
            return len(counts) == 3

        model = TabularClassifier(members, effort="fast", random_state=0, device="cuda")
        model.fit(X[:64], Y[:64] > 0, X_val=X_VAL[:16], y_val=Y_VAL[:16] > 0, callback=callback)
        assert model.engine_ in ("fused", "graph")
        return sum(counts[-1][name] - counts[0][name] for name in ("kernels", "gemms"))

    # Keeping an epoch's best weights takes no launch if no member gained, and three if only some did.
    assert work(1) > 50 and abs(work(8) - work(1)) <= 2 * 3


def test_a_short_table_of_noise_is_not_learned_by_heart():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(560, 5)), rng.integers(2, size=560)
    probabilities = TabularClassifier(**QUICK).fit(x[:60], y[:60]).predict_proba(x[60:])
    assert log_loss(y[60:], probabilities) < 1.3 * np.log(2)


@pytest.mark.parametrize("rows", [12, 29])
def test_a_tiny_table_is_not_sure_of_coin_flips_and_still_learns_a_clear_rule(rows):
    rng = np.random.default_rng(0)
    x, flips = rng.normal(size=(500, 5)), rng.integers(0, 2, 500)
    chances = TabularClassifier(**QUICK).fit(x[:rows], flips[:rows]).predict_proba(x[rows:])
    assert -np.log(chances[np.arange(500 - rows), flips[rows:]]).mean() < 0.95
    assert TabularClassifier(**QUICK).fit(x[:rows, :1], x[:rows, 0] > 0).score(x[:, :1], x[:, 0] > 0) > 0.8
    assert TabularRegressor(**QUICK).fit(x[:rows, :1], x[:rows, 0]).score(x[:, :1], x[:, 0]) > 0.7


def test_a_metric_with_no_value_for_a_constant_still_gets_its_direction():
    def correlation(y, predictions):
        return np.corrcoef(y, predictions)[0, 1]

    higher, lower = (
        TabularRegressor(**QUICK, monitor=monitor).fit(X, Y).predict(X)
        for monitor in (correlation, lambda *both: 1 - correlation(*both))
    )
    assert_close(lower, higher)
    with pytest.raises(ValueError, match="whether higher is better"):
        TabularRegressor(**QUICK, monitor=lambda y, predictions: 1.0).fit(X, Y)


def test_a_monitor_silences_only_its_own_thread():
    def monitor(y, predictions):
        warnings.warn("the metric's own", stacklevel=1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(warnings.warn, "another thread's").result()
        return -np.abs(y - predictions).mean()

    with warnings.catch_warnings(record=True, action="always") as caught:
        before = list(warnings.filters)
        TabularRegressor(**QUICK, monitor=monitor).fit(X[:60], Y[:60])
        assert warnings.filters == before
    assert {str(one.message) for one in caught} == {"another thread's"}
