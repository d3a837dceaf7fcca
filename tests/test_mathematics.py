import math

import numpy as np
import pytest

from gpunn import SGD, Adam, Network, check_gradients
from gpunn.program.formulas.activations import ACTIVATIONS, Activation
from gpunn.program.formulas.losses import LOSSES
from tests import oracle
from tests.support import assert_close

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

SEPARABLE = [name for name, objective in LOSSES.items() if objective.blocks == (1, 1)]
INPUTS = [[0, 0], [1, 0], [0, 1], [1, 1]]
GATES = {
    "and": ([[[-30, 20, 20]]], [0, 0, 0, 1]),
    "or": ([[[-10, 20, 20]]], [0, 1, 1, 1]),
    "nor": ([[[10, -20, -20]]], [1, 0, 0, 0]),
    "xor": ([[[30, -20, -20], [-10, 20, 20]], [[-30, 20, 20]]], [0, 1, 1, 0]),
    "xnor": ([[[-30, 20, 20], [10, -20, -20]], [[-10, 20, 20]]], [1, 0, 0, 1]),
}


@pytest.mark.parametrize("gate", GATES)
def test_logic_gates(gate, device):
    theta, truth = GATES[gate]
    net = Network.from_theta(theta, activation="sigmoid", loss="binary_cross_entropy", device=device)
    assert_close(net.predict(INPUTS)[:, 0], truth, 1e-4)


def test_the_hidden_units_of_xor_are_nand_and_or(device):
    net = Network.from_theta(GATES["xor"][0], "logistic", "binary_cross_entropy", device=device)
    values = net.forward(INPUTS)
    assert_close(values.u[0], [[30, -10], [10, 10], [10, 10], [-10, 30]])
    assert_close(values.h[0], [[1, 0], [1, 1], [1, 1], [0, 1]], 1e-4)
    assert_close(values.h[1], net.predict(INPUTS))


def test_xor_is_learned_from_a_random_start(placement):
    net = Network([2, 8, 1], "tanh", "binary_cross_entropy", random_state=0, **placement)
    history = net.fit(INPUTS, [0, 1, 1, 0], epochs=80, optimizer=Adam(0.1))
    assert_close(net.predict(INPUTS)[:, 0], [0, 1, 1, 0], 0.02)
    assert len(history.loss) == len(history.seconds) == 80
    assert net.engine_ == placement["engine"]


@pytest.mark.parametrize("activation", ["relu", "leaky_relu"])
def test_the_slope_at_zero_is_one(activation, placement):
    net = Network.from_theta(
        [[[-1, 1]], [[0, 3]]], activation, "squared_error", precision="float64", **placement
    )
    assert_close(net.backward([[1]], [1]).delta[0], [[-6]])
    net.fit([[1]], [1], epochs=1, optimizer=SGD(0.5))
    assert_close(net.theta[0], [[2, 4]])


# x = 2 gives the hidden u = (3, −1) and h = (3, 0), then the logits (log 3, 0).
@pytest.mark.parametrize(
    ("loss", "value", "last_delta"),
    [
        ("squared_error", math.log(3) ** 2 + 1, [2 * math.log(3), -2]),
        ("cross_entropy", math.log(4), [3 / 4, -3 / 4]),
        ("binary_cross_entropy", math.log(4) + math.log(2), [3 / 4, -1 / 2]),
    ],
)
def test_one_step_worked_by_hand(loss, value, last_delta, placement):
    first, second = np.array([[1.0, 1], [1, -1]]), np.array([[math.log(3) - 3, 1, 5], [6, -2, 7]])
    a, b = last_delta
    hidden = a - 2 * b
    gradients = [np.array([[hidden, 2 * hidden], [0, 0]]), np.array([[a, 3 * a, 0], [b, 3 * b, 0]])]
    net = Network.from_theta([first, second], "relu", loss, precision="float64", **placement)
    result = net.backward([[2]], [[0, 1]])
    assert_close(result.loss, value)
    assert_close(result.delta, [np.array([[hidden, 0]]), np.array([[a, b]])])
    assert_close(result.gradients, gradients)
    assert_close(net.fit([[2]], [[0, 1]], epochs=1, optimizer=SGD(0.1)).loss, [value])
    assert_close(net.theta, [first - 0.1 * gradients[0], second - 0.1 * gradients[1]])


@pytest.mark.parametrize("loss", SEPARABLE)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@hypothesis.given(
    sizes=st.lists(st.integers(1, 4), min_size=2, max_size=4), rows=st.integers(1, 4), seed=st.integers(0, 99)
)
def test_backprop_agrees_with_central_differences_and_the_oracle(activation, loss, sizes, rows, seed):
    rng = np.random.default_rng(seed)
    sizes = [*sizes[:-1], sizes[-1] + (loss == "cross_entropy")]  # a softmax needs two classes
    X, T = rng.normal(size=(rows, sizes[0])), rng.uniform(0.05, 1, (rows, sizes[-1]))
    T /= T.sum(axis=1, keepdims=True) if loss == "cross_entropy" else 1
    net = Network(sizes, activation, loss, random_state=seed, quantile=0.3, precision="float64", device="cpu")
    result = net.backward(X, T)
    assert_close(net.predict(X), np.array([oracle.predict(net.theta, activation, loss, x) for x in X]))
    assert_close(result.loss, oracle.mean_loss(net.theta, activation, loss, X, T))
    assert_close(result.gradients, oracle.gradients(net.theta, activation, loss, X, T), 1e-7)
    if max(np.abs(gradient).max() for gradient in result.gradients) > 1e-4:  # else the ratio is all rounding
        assert check_gradients(net, X, T) < 1e-6


@pytest.mark.parametrize("loss", SEPARABLE)
def test_every_activation_passes_the_gradient_check_on_each_device(loss, device):
    rng = np.random.default_rng(0)
    for activation in ACTIVATIONS:
        net = Network([2, 3, 2], activation, loss, random_state=1, device=device)
        assert check_gradients(net, rng.normal(size=(5, 2)), rng.dirichlet([1, 1], 5)) < 1e-6


def test_the_gradient_check_sees_a_wrong_derivative():
    unchecked = Activation._built_in(lambda u: (np.tanh(u), np.tanh(u) * (1 - np.tanh(u))))
    net = Network([2, 3, 2], unchecked, random_state=0, device="cpu")
    assert check_gradients(net, INPUTS, [0, 1, 1, 0]) > 0.1


def test_the_gradient_check_leaves_out_steps_across_a_kink():
    net = Network.from_theta([[[-1, 1], [1, 1]], [[0, 3, 1]]], "relu", "squared_error", device="cpu")
    assert check_gradients(net, [[1]], [1]) < 1e-6


@pytest.mark.parametrize(("loss", "value"), [("cross_entropy", 2e4), ("binary_cross_entropy", 2e4)])
def test_huge_logits_stay_finite(loss, value, placement):
    net = Network.from_theta([[[1e4, 0], [-1e4, 0]]], loss=loss, **placement)
    assert_close(net.predict([[1]]), [[1, 0]])
    assert_close(net.backward([[1]], [1]).delta[0], [[1, -1]])
    assert_close(net.fit([[1]], [1], epochs=1).loss, [value])


def test_labels_and_one_hot_rows_are_the_same_targets(device):
    net = Network([2, 3, 3], random_state=0, device=device)
    labels = np.array([2, 0, 1, 2])
    expected = net.backward(INPUTS, np.eye(3)[labels]).gradients
    for form in (labels, labels[:, None], labels.astype(float), labels.astype(np.uint8)):
        assert_close(net.backward(INPUTS, form).gradients, expected, 0)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(0.1, momentum=0.9),
        SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.2),
        Adam(0.05, beta_1=0.8, beta_2=0.9, epsilon=0.01, weight_decay=0.2),
    ],
)
def test_optimizers_follow_their_rules_across_fits(optimizer, placement):
    net = Network([2, 1], loss="squared_error", random_state=0, precision="float64", **placement)
    X, t = np.array(INPUTS, float), np.array([0.0, 1, 2, 5])
    theta, m, v, rate = net.theta[0][0].copy(), 0, 0, optimizer.learning_rate
    for step in range(1, 5):
        rows = np.c_[np.ones(4), X]
        g = 2 * rows.T @ (rows @ theta - t) / 4
        theta[1:] *= 1 - rate * optimizer.weight_decay
        if isinstance(optimizer, SGD):
            v = 0.9 * v - rate * g
            theta += 0.9 * v - rate * g if optimizer.nesterov else v
        else:
            m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
            theta -= rate * math.sqrt(1 - 0.9**step) / (1 - 0.8**step) * m / (np.sqrt(v) + 0.01)
    for _ in range(2):
        net.fit(X, t, epochs=2, optimizer=optimizer)
    assert_close(net.theta[0][0], theta)


def test_dropout_keeps_the_mean_and_draws_fresh_masks(placement):
    """Each of 64 units is 1 and the output is their mean, so its squared error is the masks' variance."""
    theta = [np.c_[np.ones(64), np.zeros(64)], np.r_[0, np.full(64, 1 / 64)][None]]
    net = Network.from_theta(theta, "relu", "squared_error", dropout=0.25, random_state=0, **placement)
    losses = net.fit(np.zeros((256, 1)), np.ones(256), epochs=4, batch_size=128, optimizer=SGD(1e-12)).loss
    assert np.mean(losses) == pytest.approx(0.25 / 0.75 / 64, rel=0.15)
    assert len(set(losses)) == 4
    assert_close(net.predict([[0]]), [[1]], 1e-6)
