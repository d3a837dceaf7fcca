"""A parameter that a step uses more than once gets the sum of its gradients."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import sparse

import gpunn
from gpunn.engines.numba import rules, skipping
from gpunn.program.architecture import Architecture
from tests.support import REFERENCE, assert_close

USES, RATE, ROWS = 3, 0.1, 70


class Recurrent(Architecture):
    """The first hidden layer runs three times over."""

    @property
    def layers(self):
        *hidden, last = super().layers
        return [*hidden * USES, last]


class SharedNorm(Architecture):
    """Every hidden layer uses the first one's layer norm."""

    @property
    def layers(self):
        layers = super().layers
        return [layers[1] if isinstance(layer, type(layers[1])) else layer for layer in layers]


def build(kind, sizes, activation="tanh", **options):
    net = gpunn.Network(sizes, activation, "squared_error", random_state=0, precision="float64", **options)
    architecture = kind(**net._state.architecture.__getstate__())
    parameters = np.random.default_rng(0).normal(0, sizes[0] ** -0.5, architecture.n_parameters)
    net._hold(replace(net._state, architecture=architecture, parameters=parameters))
    rng = np.random.default_rng(1)
    return net, rng.normal(size=(ROWS, sizes[0])), rng.normal(size=(ROWS, sizes[-1]))


def assert_a_step_follows_the_gradient(net, X, T, given=None):
    """Against central differences of the predictions' loss, along a random direction in each parameter."""
    start, rng = net._state.parameters.copy(), np.random.default_rng(2)
    net.fit(X if given is None else given, T, 1, ROWS, gpunn.SGD(RATE))
    gradient, layout = (start - net._state.parameters) / RATE, net._state.architecture.layout
    net.device = "cpu"

    def loss(parameters):
        net._hold(replace(net._state, parameters=parameters))
        return ((net.predict(X) - T) ** 2).sum(axis=1).mean()

    for number in range(len(layout.parameters)):
        direction = np.zeros_like(start)
        view = layout.views(direction)[number]
        view[...] = rng.normal(size=view.shape) / np.sqrt(view.size)
        slope = (loss(start + 1e-6 * direction) - loss(start - 1e-6 * direction)) / 2e-6
        assert_close(gradient @ direction, slope, 1e-7)


def test_a_shared_vector(placement):
    assert_a_step_follows_the_gradient(*build(SharedNorm, [3, 5, 5, 5, 2], layer_norm=True, **placement))


def test_a_shared_matrix(placement):
    net, X, T = build(Recurrent, [5, 5, 2], layer_norm=True, **placement)
    if placement["engine"] != "fused":
        return assert_a_step_follows_the_gradient(net, X, T)
    with pytest.raises(ValueError, match=r"engine='fused' cannot run this model.* gradients of theta_1"):
        net.fit(X, T)


@pytest.mark.gpu
def test_a_shared_matrix_so_wide_that_a_map_would_sum_its_biases():
    assert_a_step_follows_the_gradient(*build(Recurrent, [512, 512, 2], device="cuda", engine="graph"))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_shared_matrix_that_threads_divide_and_whose_zeros_are_skipped(threads, monkeypatch):
    monkeypatch.setattr(rules, "thread_count", lambda: threads)
    monkeypatch.setattr(skipping, "SUITS_CPU", True)
    assert_a_step_follows_the_gradient(
        *build(Recurrent, [200, 200, 2], "relu", device="cpu", engine="compiled")
    )


def test_a_shared_matrix_on_sparse_inputs():
    net, X, T = build(Recurrent, [5, 5, 2], **REFERENCE)
    X *= X > 0
    assert_a_step_follows_the_gradient(net, X, T, sparse.csr_array(X))
    net.engine = "compiled"
    with pytest.raises(ValueError, match="engine='compiled' cannot train theta_1"):
        net.fit(sparse.csr_array(X), T)
