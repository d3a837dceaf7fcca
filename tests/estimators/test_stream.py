"""`partial_fit` keeps its step between calls, and must give what a new start on each call would."""

import copy
import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import scipy.sparse
from sklearn import neural_network

import gpunn
from gpunn.engines.choice import watching
from gpunn.training.loop import Loop
from tests.support import assert_close, needs_counters, problem

SMALL = {"hidden_layer_sizes": (7, 7), "precision": "float64", "learning_rate_init": 0.01}


def batches(sizes, loss="squared_error", outputs=2):
    X, y = problem(sum(sizes), 4, outputs, loss)
    cuts = np.cumsum(sizes)[:-1]
    return list(zip(np.split(X, cuts), np.split(y, cuts)))


def through_the_loop(model, *data, **keywords):
    """A copy holds no recorded step."""
    return copy.deepcopy(model).partial_fit(*data, **keywords)


def assert_same(model, expected, tolerance=1e-10):
    assert_close(model.coefs_ + model.intercepts_, expected.coefs_ + expected.intercepts_, tolerance)
    assert_close(model.loss_curve_, expected.loss_curve_, tolerance)
    assert (model.t_, model.n_iter_) == (expected.t_, expected.n_iter_)
    assert_close([model.loss_, model.best_loss_], [expected.loss_, expected.best_loss_], tolerance)


def builds(work):
    asked = []
    with watching(lambda engine, task: asked.append(task)):
        work()
    return len(asked)


@pytest.mark.parametrize("kind", ["MLPRegressor", "MLPClassifier"])
@pytest.mark.parametrize("seed", [0, "generator", None])
def test_a_stream_matches_scikit_learn(kind, seed):
    def learned(library, **options):
        np.random.seed(1)
        state = np.random.RandomState(3) if seed == "generator" else seed
        model = getattr(library, kind)(hidden_layer_sizes=(7, 5), batch_size=8, random_state=state, **options)
        classes = {"classes": [0, 1, 2]} if kind == "MLPClassifier" else {}
        for X, y in batches([20] * 30 + [17, 9, 30], "cross_entropy" if classes else "squared_error", 3):
            model.partial_fit(X, y, **classes)
        return model

    ours, theirs = learned(gpunn, precision="float64", device="cpu"), learned(neural_network)
    assert_close(ours.coefs_, theirs.coefs_, 1e-9)
    assert_close(ours.loss_curve_, theirs.loss_curve_, 1e-9)


OPTIONS = {
    "modern": {"embedding": 2, "layer_norm": True, "residual": True, "dropout": 0.2, "weight_averaging": 0.9},
    "sgd": {"solver": "sgd", "learning_rate": "invscaling", "max_grad_norm": 0.5, "standardize": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_each_engine_gives_what_the_loop_gives(placement, options):
    settings = SMALL | options | {"random_state": 0, "batch_size": 8}
    model, expected = (
        gpunn.MLPRegressor(**settings, **placement),
        gpunn.MLPRegressor(**settings, device="cpu"),
    )
    for call, (X, y) in enumerate(batches([20, 20, 20, 11, 20])):
        weights = np.arange(len(X)) % 3 * 1.5
        weights[: 15 * (call == 2)] = 0  # whole batches are then skipped
        model.partial_fit(X, y, weights)
        expected = through_the_loop(expected, X, y, weights)
    assert model.engine_ == placement["engine"]
    assert_same(model, expected)


def test_the_step_is_recorded_once(placement):
    model, (first, *others) = gpunn.MLPRegressor(**SMALL, **placement), batches([16, 16, 16, 5, 16])
    model.partial_fit(*first)
    assert builds(lambda: [model.partial_fit(*batch).predict(batch[0][:1]) for batch in others]) == 1


@pytest.mark.gpu
@needs_counters
def test_rows_may_come_from_the_device_or_the_host():
    import cupy

    model, expected = (gpunn.MLPRegressor(**SMALL, random_state=0, device=name) for name in ("cuda", "cpu"))
    for call, (X, y) in enumerate(batches([16] * 4)):
        model.partial_fit(*((cupy.asarray(X), cupy.asarray(y)) if call % 2 else (X, y)))
        expected.partial_fit(X, y)
    assert_same(model, expected)


def _edit(model):
    model.coefs_[0][1] = 0.25


def _assign(model):
    model.intercepts_ = [bias + 1 for bias in model.intercepts_]


def _edit_a_list(model):
    model.dropout[1] = 0.5


CHANGES = {
    "edit": _edit,
    "assign": _assign,
    "list": _edit_a_list,
    "rate": lambda model: model.set_params(learning_rate_init=0.1),
    "solver": lambda model: model.set_params(solver="sgd"),
    "fit": lambda model: model.set_params(max_iter=2).fit(*batches([30])[0]),
    "network": lambda model: model.network_.fit(*batches([30])[0], epochs=1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_between_calls_takes_effect(change):
    model, data = gpunn.MLPRegressor(**SMALL, dropout=[0.0, 0.0], random_state=0), batches([16] * 5)
    for batch in data[:3]:
        model.partial_fit(*batch)
    untouched = copy.deepcopy(model)
    change(model)
    expected = copy.deepcopy(model)
    for batch in data[3:]:
        model.partial_fit(*batch)
        expected, untouched = through_the_loop(expected, *batch), through_the_loop(untouched, *batch)
    assert_same(model, expected)
    assert not np.allclose(model.predict(data[0][0]), untouched.predict(data[0][0]))


def test_the_data_may_change_its_form():
    model, data = (
        gpunn.MLPRegressor(**SMALL, random_state=0, device="cpu"),
        batches([12] * 3 + [300, 1, 12, 12]),
    )
    forms = [np.float32, np.float32, np.float64, np.asfortranarray, list, scipy.sparse.csr_array, np.int8]
    expected = copy.deepcopy(model)
    for form, (X, y) in zip(forms, data, strict=True):
        model.partial_fit(form(X), y)
        expected = through_the_loop(expected, form(X), y)
    assert_same(model, expected)


def test_a_failed_call_changes_nothing(placement):
    settings = {"hidden_layer_sizes": 5, "solver": "sgd", "random_state": np.random.RandomState(0)}
    model, data = gpunn.MLPRegressor(**settings, **placement), batches([16] * 4)
    for batch in data[:3]:
        model.partial_fit(*batch)
    (X, y), before = data[3], pickle.dumps(model)
    for error, arguments in [
        (gpunn.DivergenceError, (X * 1e30, y * 1e30)),
        (ValueError, (X, y * np.nan)),
        (ValueError, (X[:, :3], y)),
        (ValueError, (X, y[:, 0])),
        (ValueError, (X, y, np.zeros(16))),
    ]:
        with pytest.raises(error):
            model.partial_fit(*arguments)
        assert pickle.dumps(model) == before
    assert_same(model.partial_fit(X, y), pickle.loads(before).partial_fit(X, y), 0)


def test_auto_counts_the_calls():
    model, (batch,) = gpunn.MLPRegressor(hidden_layer_sizes=8, device="cpu"), batches([4])
    engines = [model.partial_fit(*batch).engine_ for _ in range(300)]
    assert (engines[0], engines[100], engines[-1]) == ("eager", "eager", "compiled")


def test_a_stream_keeps_no_data_no_thread_and_not_its_model():
    model, (batch,) = gpunn.MLPRegressor(hidden_layer_sizes=(256, 256), engine="compiled"), batches([128])
    threads, given = threading.active_count(), []
    gc.disable()
    try:
        for _ in range(3):
            X = batch[0].copy()
            given.append(weakref.ref(X))
            model.partial_fit(X, batch[1])
            del X
        assert threading.active_count() == threads
        assert given[-1]() is None
        gc.collect()
        assert [X() for X in given] == [None] * 3
        alive = weakref.ref(model)
        del model
        assert alive() is None
    finally:
        gc.enable()


def test_each_call_warns_and_prints_as_the_first(capsys):
    model, (batch,) = gpunn.MLPRegressor(hidden_layer_sizes=3, batch_size=50, verbose=True), batches([10])
    for _ in range(3):
        with pytest.warns(UserWarning, match="clipped to the 10 rows"):
            model.partial_fit(*batch)
        assert capsys.readouterr().out == f"Iteration 1, loss = {model.loss_:.8f}\n"


def test_weights_taken_out_stay_live_through_partial_fit():
    X, Y = batches([32])[0]
    Y = Y[:, 0]
    model = gpunn.MLPRegressor(**SMALL).fit(X, Y)
    coefs = model.coefs_
    model.partial_fit(X, Y)
    coefs[1] = coefs[1] * 0
    assert np.ptp(model.predict(X)) == 0


def test_a_streams_file_does_not_grow_without_bound(tmp_path, monkeypatch):
    monkeypatch.setattr("gpunn.estimators.model._SAVED_EPOCHS", 10)
    model = gpunn.MLPRegressor(**SMALL)
    for batch in batches([16] * 30):
        model.partial_fit(*batch)
    model.save(tmp_path / "stream")
    assert gpunn.load(tmp_path / "stream").loss_curve_ == model.loss_curve_[20:]
    model.set_params(max_iter=30, n_iter_no_change=30).fit(*batch).save(tmp_path / "fit")
    assert len(gpunn.load(tmp_path / "fit").loss_curve_) == 30


@pytest.mark.parametrize("options", [{}, {"dropout": 0.3, "weight_averaging": 0.5}], ids=str)
def test_a_networks_partial_fit_is_a_fit_of_one_epoch(placement, options, monkeypatch):
    data, optimizer = batches([16, 16, 9, 6, 6, 16, 40, 16]), gpunn.SGD(0.1, momentum=0.5)
    sizes = [data[0][0].shape[1], 5, 2]
    quick, expected = (
        gpunn.Network(sizes, loss="huber", random_state=0, precision="float64", **options, **where)
        for where in (placement, {"device": "cpu", "engine": "eager"})
    )
    first = copy.deepcopy(expected).fit(*data[0], 1, 8, optimizer).loss
    for X, y in data:
        expected = copy.deepcopy(expected)  # which has no stream, so each call goes through the loop
        losses = expected.partial_fit(X, y, 8, optimizer).loss
    assert losses[:1] == first
    loops, run = [], Loop.run
    monkeypatch.setattr(Loop, "run", lambda loop: loops.append(loop) or run(loop))
    for X, y in data:
        history = quick.partial_fit(X, y, 8, optimizer)
        quick.predict(X)
    assert_close(quick.theta, expected.theta)
    assert_close(quick.predict(X), expected.predict(X))
    assert_close(history.loss, losses)
    assert len(loops) == 1
