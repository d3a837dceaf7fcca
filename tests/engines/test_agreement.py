"""Every engine against NumPy's eager one, over whole runs."""

from itertools import cycle, islice

import numpy as np
import pytest
from scipy import sparse

from gpunn import SGD, Adam, Network
from gpunn.program.formulas.activations import ACTIVATIONS
from gpunn.program.formulas.losses import LOSSES
from tests.support import PLACEMENTS, REFERENCE, assert_close, problem

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

pytestmark = pytest.mark.parametrize(
    "placement", [case for case in PLACEMENTS if case.values[0] != REFERENCE]
)


def agree(placement, sizes, X, T, model=None, tolerance=1e-10, **fit):
    results = []
    for where in (placement, REFERENCE):
        net = Network(sizes, **{"random_state": 0, "precision": "float64"} | (model or {}), **where)
        history = net.fit(X, T, **{"epochs": 2, "batch_size": 16} | fit)
        results.append(
            [*net.theta, np.array(history.loss + history.validation_loss + history.validation_score)]
        )
    assert_close(*results, tolerance)


@pytest.mark.parametrize("width", [1, 17, 129])
def test_widths_with_a_short_last_batch(placement, width):
    agree(placement, [5, width, 3], *problem(43, 5, 3, "cross_entropy"), {"dropout": 0.2}, epochs=3)


# Every loss and every activation comes up, whichever table is the longer.
PAIRS = list(islice(zip(cycle(LOSSES), cycle(ACTIVATIONS)), max(len(LOSSES), len(ACTIVATIONS))))


@pytest.mark.parametrize(("loss", "activation"), PAIRS)
def test_losses_and_activations(placement, loss, activation):
    X, T = problem(37, 4, 3, loss)
    weights = np.random.default_rng(0).random(37).round(1)
    held_out = {"X_val": X[:11], "y_val": T[:11], "sample_weight_val": weights[:11]}
    model = {"loss": loss, "activation": activation, "quantile": 0.8, "huber_delta": 0.5}
    optimizer = SGD(0.05, momentum=0.9, nesterov=True, weight_decay=0.1)
    sizes = [4, 6, 3 * LOSSES[loss].blocks[0]]
    agree(placement, sizes, X, T, model, optimizer=optimizer, sample_weight=weights, **held_out)


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "silu"])
def test_float32_agrees_to_rounding(placement, activation):
    X, T = problem(43, 5, 2, "binary_cross_entropy")
    model = {"precision": "float32", "activation": activation, "loss": "binary_cross_entropy"}
    agree(placement, [5, 9, 2], 4 * X, T, model, 2e-6, optimizer=SGD(0.1))


def test_an_activation_and_a_dropout_rate_for_each_layer(placement):
    model = {"activation": ["gelu", "relu", "tanh"], "dropout": [0.3, 0, 0.1]}
    agree(
        placement,
        [4, 7, 5, 6, 3],
        *problem(40, 4, 3, "cross_entropy"),
        model,
        optimizer=Adam(0.01, weight_decay=0.1),
    )


def test_no_hidden_layer_and_more_steps_than_one_graph_holds(placement):
    agree(placement, [2, 1], *problem(70, 2, 1, "huber"), {"loss": "squared_error"}, batch_size=1)


@pytest.mark.parametrize(("loss", "outputs"), [("cross_entropy", 1000), ("binary_cross_entropy", 33)])
def test_many_outputs(placement, loss, outputs):
    if placement["engine"] == "fused":
        outputs = min(outputs, 100)  # what fits in a block's shared memory
    agree(placement, [3, outputs], *problem(19, 3, outputs, loss), {"loss": loss}, batch_size=10, epochs=1)


def test_a_batch_of_weight_zero_is_skipped_whatever_it_holds(placement):
    X, T = problem(48, 3, 1, "poisson")
    X[16:32], weights = 1e30, np.repeat([1.0, 0, 1], 16)
    skipping, short = (
        Network([3, 4, 1], loss="poisson", random_state=0, precision="float64", **placement) for _ in "12"
    )
    losses = skipping.fit(X, T, 2, 16, shuffle=False, sample_weight=weights).loss
    assert_close(losses, short.fit(X[weights > 0], T[weights > 0], 2, 16, shuffle=False).loss)
    assert_close(skipping.theta, short.theta)


def test_sparse_inputs(placement):
    X, T = problem(41, 30, 3, "cross_entropy")
    X = sparse.csr_array(X * (np.abs(X) > 1.5))
    if placement["engine"] == "fused":
        with pytest.raises(ValueError, match="X is sparse"):
            agree(placement, [30, 9, 3], X, T)
    else:
        agree(placement, [30, 9, 3], X, T, sample_weight=np.arange(41) % 3)


@hypothesis.given(
    sizes=st.lists(st.integers(1, 20), min_size=2, max_size=4),
    rows=st.integers(1, 50),
    batch=st.integers(1, 40),
)
def test_any_shapes(placement, sizes, rows, batch):
    X, T = problem(rows, sizes[0], sizes[-1], "huber")
    agree(placement, sizes, X, T, {"loss": "squared_error"}, batch_size=batch, epochs=1)
