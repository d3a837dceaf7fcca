"""A checkpoint costs neither this fit nor an earlier one, and a run follows `set_params`."""

import errno
import warnings

import numpy as np
import pytest
from sklearn.base import clone

import gpunn
from gpunn.storage import files
from tests.support import REFERENCE, assert_close, problem

X, Y = problem(60, 4, 1, "huber")
Y = Y[:, 0]


def regressor(**changes):
    options = {"hidden_layer_sizes": 5, "max_iter": 6, "batch_size": 20, "precision": "float64"}
    return gpunn.MLPRegressor(**options | REFERENCE | {"random_state": 0} | changes)


def ensemble(**changes):
    return gpunn.MLPEnsembleRegressor(regressor(**changes), 2)


def crash(model, path, after):
    """Leaves at `path` the checkpoint of the epoch `after`."""

    def callback(model):
        if model.n_iter_ > after:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        model.fit(X, Y, checkpoint=path, checkpoint_interval=0, callback=callback)
    return gpunn.load(path)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.safetensors"


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "full"), PermissionError("in use"), MemoryError()])
def test_a_failed_write_warns_once_and_is_tried_again(error, path, monkeypatch):
    write, calls = files.write, []

    def fail_thrice(*arguments):
        calls.append(1)
        if len(calls) <= 3:
            raise error
        write(*arguments)

    monkeypatch.setattr(files, "write", fail_thrice)
    with pytest.warns(RuntimeWarning, match="could not be written.*goes on") as caught:
        model = regressor().fit(X, Y, checkpoint=path, checkpoint_interval=0)
    assert sum(w.category is RuntimeWarning for w in caught) == 1
    assert_close(model.coefs_, regressor().fit(X, Y).coefs_, 0)
    assert gpunn.load(path).n_iter_ == 6


def test_a_folder_that_vanishes_leaves_the_model_fitted(tmp_path):
    (folder := tmp_path / "gone").mkdir()
    net = gpunn.Network([4, 3, 1], loss="huber", random_state=0, **REFERENCE)
    with pytest.warns(RuntimeWarning, match="model is fitted"):
        history = net.fit(X, Y, 1, checkpoint=folder / "run", callback=lambda _: folder.rmdir())
    assert len(history.loss) == 1


@pytest.mark.parametrize("make", [regressor, ensemble])
def test_a_requeued_fit_keeps_each_unfinished_run(make, path):
    crash(make(), path, 5)
    with pytest.warns(UserWarning, match="unfinished run, at epoch 5.*earlier-1.*resume"):
        crash(make(), path, 3)
    with pytest.warns(UserWarning, match="at epoch 3.*earlier-2"):
        make().fit(X, Y, checkpoint=path)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "checkpoint")
        make().fit(X, Y, checkpoint=path)  # a finished run is written over, as any saved model is
    epochs = {file.name: gpunn.load(file).n_iter_ for file in path.parent.iterdir()}
    assert epochs == {"run.safetensors": 6, "run.earlier-1.safetensors": 5, "run.earlier-2.safetensors": 3}


def test_resume_does_not_write_over_another_run(path, tmp_path):
    loaded, before = crash(regressor(), path, 2), path.read_bytes()
    loaded.fit(X, -Y, checkpoint=tmp_path / "second").resume(X, -Y)
    assert path.read_bytes() == before
    with pytest.warns(UserWarning, match="another run"):
        gpunn.load(path).resume(X, Y, checkpoint=tmp_path / "second")
    assert_close(gpunn.load(tmp_path / "second.earlier-1").coefs_, loaded.coefs_, 0)


@pytest.mark.parametrize("options", [{}, {"early_stopping": True, "learning_rate_init": 0.03}])
def test_resume_follows_a_higher_max_iter(options, path):
    longer = regressor(max_iter=9, **options).fit(X, Y)
    resumed = crash(regressor(**options), path, 3).set_params(max_iter=9).resume(X, Y)
    assert_close(resumed.coefs_, longer.coefs_, 0)
    regressor(**options).fit(X, Y, checkpoint=path)
    assert_close(gpunn.load(path).set_params(max_iter=9).resume(X, Y).loss_curve_, longer.loss_curve_, 0)


def test_resume_says_when_new_parameters_leave_nothing_to_do(path):
    model = regressor(early_stopping=True).fit(X, Y, checkpoint=path)
    with pytest.warns(UserWarning, match="trains nothing"):
        gpunn.load(path).set_params(alpha=1).resume(X, Y)
    with pytest.raises(ValueError, match="no longer holds its validation split"):
        model.set_params(max_iter=9).resume(X, Y)


def test_a_new_rate_is_that_of_the_next_step(path):
    plain = {"solver": "sgd", "momentum": 0, "batch_size": 60, "alpha": 0, "max_iter": 3}
    model = crash(regressor(**plain), path, 2)
    net = gpunn.Network.from_theta(model.network_.theta, loss="half_squared_error", precision="float64")
    expected = [theta - 0.25 * g for theta, g in zip(net.theta, net.backward(X, Y).gradients)]
    assert_close(model.set_params(learning_rate_init=0.25).resume(X, Y).network_.theta, expected)


@pytest.mark.parametrize(("make", "prefix"), [(regressor, ""), (ensemble, "estimator__")])
@pytest.mark.parametrize(
    "change",
    [{"learning_rate_init": 0.1}, {"alpha": 3}, {"dropout": 0.3}, {"batch_size": 7}, {"max_iter": 4}],
)
def test_a_callback_and_resume_follow_a_change_alike(make, prefix, change, path):
    change = {prefix + name: value for name, value in change.items()}
    resumed = crash(make(), path, 3).set_params(**change).resume(X, Y)
    called = make().fit(X, Y, callback=lambda model: model.n_iter_ == 3 and model.set_params(**change))
    assert_close(called.predict(X), resumed.predict(X), 0)
    assert np.abs(called.predict(X) - make().fit(X, Y).predict(X)).max() > 1e-5


@pytest.mark.parametrize(
    "change",
    [
        {"solver": "sgd"},
        {"hidden_layer_sizes": 6},
        {"standardize": True},
        {"random_state": 1},
        {"loss": "huber"},
    ],
    ids=str,
)
def test_what_is_fixed_is_refused_by_name(change, path):
    (name,) = change
    with pytest.raises(ValueError, match=f"{name} was changed from .* before resume"):
        crash(regressor(), path, 2).set_params(**change).resume(X, Y)
    with pytest.raises(ValueError, match=f"{name} was changed from .* in a callback"):
        regressor().fit(X, Y, callback=lambda model: model.set_params(**change))
    with pytest.raises(ValueError, match=f"estimator__{name} was changed"):
        ensemble().fit(X, Y, callback=lambda model: model.estimator.set_params(**change))


def test_the_advice_on_divergence_works(path):
    model = regressor(solver="sgd", learning_rate_init=1.5, standardize=True, max_iter=50, momentum=0)
    with pytest.raises(gpunn.DivergenceError, match="Lower the learning rate") as raised:
        clone(model).set_params(learning_rate_init=1e9).fit(X, Y)
    assert "standardize" not in str(raised.value)
    loaded = crash(model.set_params(learning_rate_init=0.01), path, 1)
    with pytest.raises(gpunn.DivergenceError, match=r"now 1e\+09"):
        loaded.set_params(learning_rate_init=1e9).resume(X, Y, checkpoint_interval=60)
    assert loaded.set_params(learning_rate_init=0.05).resume(X, Y).score(X, Y) > 0.9


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("rows", np.full(54, -5, np.int32)),
        ("rows", np.arange(54) + 7),
        ("rows", np.arange(54.0)),
        ("validation_rows", np.array([1, 60])),
        ("validation_rows", np.zeros(0, int)),
        ("validation_rows", None),
        ("validation_rows", np.arange(60)),
        ("shuffle", np.arange(55)),
        ("shuffle", np.zeros(54, int)),
        ("stride", 2),
        ("stride", -1),
        ("shift", 54),
        ("dropout_seed", "seed"),
        ("best_parameters", np.zeros(3)),
    ],
)
def test_an_index_out_of_range_is_refused(name, value, path):
    crash(regressor(early_stopping=True), path, 2)
    edited = files.read(path)
    edited["network"]["state"]["run"][name] = value
    files.write(path, edited)
    with pytest.raises(ValueError, match="checkpoint has been altered"):
        gpunn.load(path).resume(X, Y)


def test_a_generator_past_its_buffer_is_refused(path):
    crash(regressor(), path, 2)
    edited = files.read(path)
    edited["network"]["state"]["run"]["generator"]["state"]["pos"] = 10**8
    files.write(path, edited)
    with pytest.raises(ValueError, match="generator's position"):
        gpunn.load(path).resume(X, Y)
