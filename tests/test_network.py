import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import sparse

import gpunn
from gpunn import SGD, Adam, Network
from tests.support import assert_close, problem

X, LABELS = problem(30, 3, 4, "cross_entropy")


def network(**options):
    return Network([3, 5, 4], random_state=0, **options)


def spoiled(array, place, value):
    result = np.array(array, float)
    result[place] = value
    return result


def test_theta_is_live_and_assignable(device):
    net = network(device=device)
    held = net.theta
    net.fit(X, LABELS, epochs=1)
    assert_close(held, net.theta, 0)
    before, kept = net.predict(X), [matrix.copy() for matrix in held]
    net.theta[1] = np.zeros((4, 6))
    assert_close(net.predict(X), np.full((30, 4), 0.25))
    net.theta[1][2, 0] = 100
    assert_close(net.predict(X)[:, 2], np.ones(30))
    net.theta = kept
    assert_close(net.predict(X), before, 0)


def test_two_fits_equal_one_and_a_seed_repeats(placement):
    once, twice = (network(dropout=0.0, **placement) for _ in "12")
    once.fit(X, LABELS, epochs=4, batch_size=30, shuffle=False)
    for _ in "12":
        twice.fit(X, LABELS, epochs=2, batch_size=30, shuffle=False)
    assert_close(twice.theta, once.theta, 0)


def test_validation_and_the_callback(placement):
    net, seen = network(**placement), []

    def watch(model):
        seen.append(
            (model.backward(X[:9], LABELS[:9]).loss, np.mean(model.predict(X[:9]).argmax(1) == LABELS[:9]))
        )
        return len(model.history_.loss) == 3

    history = net.fit(X, LABELS, epochs=9, X_val=X[:9], y_val=LABELS[:9], callback=watch)
    assert_close(np.c_[history.validation_loss, history.validation_score], seen, 1e-6)
    assert len(history.loss) == 3


def test_what_a_callback_does_to_the_weights_takes_effect(placement):
    def pin(model):
        if len(model.history_.loss) == 1:
            model.theta[1][:] = 0

    history = network(**placement).fit(X, LABELS, epochs=2, callback=pin)
    assert_close(history.loss[1], np.log(4), 1e-6)


def test_the_users_arrays_are_never_written_to(placement):
    arrays = [X.copy(), LABELS.copy(), np.ones(30)]
    for array in arrays:
        array.flags.writeable = False
    network(**placement).fit(*arrays[:2], sample_weight=arrays[2], epochs=1)
    assert_close(arrays[0], X, 0)


def test_threads_share_a_model(device):
    net = network(device=device)
    pieces = [X[start : start + 1 + start % 3] for start in range(24)]
    expected = [net.predict(piece) for piece in pieces]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(net.predict, pieces * 3)), expected * 3, 0)


def test_many_chunks_give_what_one_does():
    net, (many, labels) = network(precision="float64", device="cpu"), problem(9001, 3, 4, "cross_entropy")
    parts = [net.backward(many[i::3], labels[i::3]) for i in range(3)]
    whole = net.backward(many, labels)
    assert_close(whole.delta[0][1::3], parts[1].delta[0])
    assert_close(whole.gradients[0], sum(p.gradients[0] * len(p.delta[0]) for p in parts) / 9001)
    assert_close(net.forward(many).h[-1][-5:], net.predict(many[-5:]))


def test_a_pickle_goes_on_exactly(placement):
    net = network(dropout=0.0, **placement)
    net.fit(X, LABELS, epochs=1, batch_size=8)
    copy = pickle.loads(pickle.dumps(net))
    for model in (net, copy):
        model.fit(X, LABELS, epochs=1, batch_size=8)
    assert_close(copy.theta, net.theta, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": X[:, :2]}, "X has 2 features, but the network takes 3"),
        ({"X": X[0]}, r"X has shape \(3,\).*reshape"),
        ({"X": X[:0], "T": LABELS[:0]}, "X has no rows"),
        ({"X": spoiled(X, (7, 1), np.nan)}, "X contains NaN at row 7, column 1"),
        ({"X": sparse.csr_array(spoiled(X, (7, 1), -np.inf))}, "X contains infinity at row 7, column 1"),
        ({"X": spoiled(X, (2, 0), 1e39)}, r"X holds 1e\+39 at row 2.*precision='float64'"),
        ({"X": X.astype(str)}, "X has dtype <U"),
        ({"X": [[1, 2, 3], [1]]}, "X is not an array of numbers"),
        ({"X": np.ma.masked_less(X, 0)}, "X has masked entries"),
        ({"T": LABELS[1:]}, r"T has shape \(29,\) for 30 rows"),
        ({"T": np.ones((30, 3))}, r"T has shape \(30, 3\), but the network has 4 outputs"),
        ({"T": spoiled(LABELS, 5, 4)}, "label 4.0 at row 5.*0 to 3"),
        ({"T": spoiled(LABELS, 5, -1)}, "label -1.0 at row 5"),
        ({"T": spoiled(LABELS, 5, 1.5)}, "label 1.5 at row 5"),
        ({"T": spoiled(LABELS, 5, np.nan)}, "T contains NaN at row 5"),
        ({"T": -np.ones((30, 4))}, "T holds -1"),
        ({"sample_weight": spoiled(np.ones(30), 3, -2)}, r"sample_weight is negative \(-2\) at row 3"),
        ({"sample_weight": np.zeros(30)}, "sample_weight is zero for every row"),
        ({"X_val": X}, "X_val and y_val go together"),
        ({"X_val": X[:, :1], "y_val": LABELS}, "X_val has 1 features"),
        ({"epochs": 0}, "epochs=0"),
        ({"batch_size": 2.5}, "batch_size=2.5"),
        ({"optimizer": "adam"}, "optimizer='adam'.*gpunn.Adam"),
        ({"callback": 3}, "callback=3"),
        ({"checkpoint": "no/such/folder/file"}, "checkpoint='no/such/folder/file' cannot be written"),
        ({"comm": 2}, "comm=2"),
    ],
)
def test_bad_input_is_refused_before_any_weight_changes(arguments, message):
    net = network()
    with pytest.raises(ValueError, match=message):
        net.fit(**{"X": X, "T": LABELS} | arguments)
    assert_close(net.theta, network().theta, 0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Network([3]), r"layer_sizes=\[3\]"),
        (lambda: Network([3, 0, 2]), r"layer_sizes\[1\]=0"),
        (lambda: network(activation="swish"), "activation='swish' is unknown.*'relu'.*'silu'"),
        (lambda: network(activation=["relu", "tanh"]), "2 entries for 1 hidden"),
        (lambda: network(loss="mse"), "loss='mse' is unknown.*'squared_error'"),
        (lambda: network(dropout=1), r"dropout=1 .*\[0, 1\)"),
        (lambda: network(device="gpu"), "device='gpu' is unknown.*'cuda'"),
        (lambda: network(precision="half"), "precision='half' is unknown.*'bfloat16'"),
        (lambda: network(engine="jit"), "engine='jit' is unknown.*'graph'"),
        (
            lambda: network(engine="graph", device="cpu").fit(X, LABELS),
            "engine='graph' cannot.*device='cuda'",
        ),
        (lambda: Network([3, 2], random_state=-1), "random_state=-1"),
        (lambda: Network.from_theta([np.ones((2, 3)), np.ones((1, 2))]), r"theta\[1\].*not chain.*3 columns"),
        (lambda: Network.from_theta([[[1, np.nan]]]), r"theta\[0\] contains NaN"),
        (lambda: Network.from_theta([]), r"theta=\[\]"),
        (lambda: network().predict(spoiled(X, (4, 2), np.inf)), "infinity at row 4, column 2"),
        (lambda: Network([3, 1]).fit(X, LABELS % 2), "binary_cross_entropy"),
        (lambda: SGD(0), "learning_rate=0"),
        (lambda: Adam(beta_2=1), "beta_2=1"),
        (lambda: Adam(float("nan")), "learning_rate=nan"),
    ],
)
def test_bad_settings_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_divergence_raises_and_leaves_the_weights(placement):
    net = network(loss="squared_error", **placement)
    with pytest.raises(gpunn.DivergenceError, match=r"loss diverged in epoch 1. Lower the learning rate"):
        net.fit(X, np.ones((30, 4)), batch_size=2, optimizer=SGD(1e9))
    assert_close(net.theta, network().theta, 0)


def test_a_cosine_schedule_gives_each_step_its_share_of_the_rate():
    net = Network.from_theta([[[0.0, 0.0]]], loss="absolute_error", precision="float64", device="cpu")
    net.fit(np.zeros((2, 1)), [100, 100], 2, 1, gpunn.SGD(1.0), schedule="cosine")
    assert_close(net.theta[0][0, 0], sum((1 + np.cos(np.pi * step / 4)) / 2 for step in range(4)))
    with pytest.raises(ValueError, match="schedule='linear' is unknown"):
        net.fit([[0]], [1], schedule="linear")


@pytest.mark.parametrize("T", [[[1, 3]], [[0.2, 0.3]], [[1, 1]], [[-0.5, 1.5]], [0.7]], ids=str)
def test_a_softmax_is_not_trained_on_targets_that_are_no_probabilities(T):
    with pytest.raises(ValueError, match="For a regression, use loss='squared_error'"):
        Network([1, 2]).fit([[0]], T)
    assert Network([1, 3]).fit([[0]], [[0.33, 0.33, 0.33]], 1).loss[0] > 0
