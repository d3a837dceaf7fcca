"""What an MLP minimises, and how it steps: weights, smoothing, clipping, decay, schedules and losses."""

import warnings

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.class_weight import compute_sample_weight

from tests.estimators.small import (
    LABELS,
    ONE_PLAIN_STEP,
    X,
    Y,
    classifier,
    flat,
    regressor,
    start_of,
)
from tests.support import assert_close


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


def test_warm_starts_draw_fresh_dropout_masks():
    model = regressor(warm_start=True, max_iter=1, dropout=0.5, learning_rate_init=1e-300)
    assert len({model.fit(X, Y).loss_ for _ in range(4)}) == 4


def test_a_cosine_schedule_runs_to_its_end_unless_it_stops_early():
    model = regressor(learning_rate="cosine", tol=1e9, n_iter_no_change=2, max_iter=12)
    assert model.fit(X, Y).n_iter_ == 12
    assert model.set_params(early_stopping=True).fit(X, Y).n_iter_ == 4


def test_lbfgs_with_no_tolerance_goes_on():
    x = np.linspace(-1, 1, 50)[:, None]
    model = regressor(solver="lbfgs", activation="tanh", alpha=0, tol=0, max_iter=400)
    assert model.fit(x, np.sin(3 * x[:, 0])).n_iter_ == 400
