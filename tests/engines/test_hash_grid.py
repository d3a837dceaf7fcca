"""The hash grid's ops on every engine, against a version in plain Python that shares no code with them."""

import itertools
import math

import numpy as np
import pytest

import gpunn
from gpunn import SGD, Adam, HashGrid, Network
from gpunn.engines.numba import rules
from tests.support import PLACEMENTS, REFERENCE, assert_close

TAKE_A_GRID = [case for case in PLACEMENTS if "fused" not in case.id]
# In two dimensions, the first level fits its table and the others are hashed.
GRID = HashGrid(levels=3, features=2, table_size=16, coarsest=2, finest=8, bounds=(-1, 3))
PRIMES = 1, 2654435761, 805459861, 3674653429


def corners(grid, point):
    """The level, entry and weight of each corner."""
    low, high = grid.bounds
    point, start = [min(max((x - low) / (high - low), 0), 1) for x in point], 0
    for level in range(grid.levels):
        cells = round(grid.coarsest * (grid.finest / grid.coarsest) ** (level / (grid.levels - 1)))
        first, count = [min(math.floor(x * cells), cells - 1) for x in point], (cells + 1) ** len(point)
        for corner in itertools.product(*((c, c + 1) for c in first)):
            entry = sum(c * (cells + 1) ** axis for axis, c in enumerate(corner))
            if count > grid.table_size:
                entry = np.bitwise_xor.reduce([c * p for c, p in zip(corner, PRIMES)]) % grid.table_size
            yield level, start + entry, math.prod(1 - abs(x * cells - c) for x, c in zip(point, corner))
        start += min(count, grid.table_size)


def table_of(net):
    state = net._current()
    table = state.architecture.layout.views(state.parameters)[-1]
    return table.reshape(-1, state.architecture.encoding.features).copy()


def features(grid, table, X):
    result = np.zeros((len(X), grid.levels, grid.features))
    for row, point in enumerate(X):
        for level, entry, weight in corners(grid, point):
            result[row, level] += weight * table[entry]
    return result.reshape(len(X), -1)


def points(rows, dimensions=2):
    X = np.random.default_rng(0).uniform(-1.3, 3.3, (rows, dimensions))
    X[:2] = [[-1], [3]]  # the box's own corners
    return X, np.sin(X.sum(axis=1, keepdims=True))


def network(sizes, grid=GRID, **options):
    options = {"precision": "float64", "random_state": 0} | options
    return Network(sizes, "tanh", "half_squared_error", encoding=grid, **options)


def adam_by_hand(grid, theta, table, X, T, weights, batch, rate, decay):
    """A linear layer on the grid. Only the touched entries move, and only the layer's weights decay."""
    moments = [np.zeros((2, *theta.shape)), np.zeros((2, *table.shape))]
    for step, start in enumerate(range(0, len(X), batch), 1):
        x, t, w = (array[start : start + batch] for array in (X, T, weights))
        h = np.c_[np.ones(len(x)), features(grid, table, x)]
        delta = (h @ theta.T - t) * w[:, None] / w.sum()
        errors = (delta @ theta[:, 1:]).reshape(len(x), grid.levels, -1)
        gradient, touched = np.zeros_like(table), np.zeros(len(table), bool)
        for row in np.flatnonzero(w):
            for level, entry, weight in corners(grid, x[row]):
                gradient[entry] += weight * errors[row, level]
                touched[entry] = True
        theta[:, 1:] *= 1 - rate * decay
        size = rate * math.sqrt(1 - 0.999**step) / (1 - 0.9**step)
        for values, g, (m, v), own in zip((theta, table), (delta.T @ h, gradient), moments, (..., touched)):
            m[own], v[own] = 0.9 * m[own] + 0.1 * g[own], 0.999 * v[own] + 0.001 * g[own] ** 2
            values[own] -= size * m[own] / (np.sqrt(v[own]) + 1e-8)


@pytest.mark.parametrize("placement", TAKE_A_GRID)
@pytest.mark.parametrize(("dimensions", "width", "table_size"), [(2, 2, 16), (3, 1, 512)])
def test_training_is_adam_on_the_touched_entries_alone(placement, dimensions, width, table_size):
    grid, (X, T) = HashGrid(3, width, table_size, 2, 8, (-1, 3)), points(23, dimensions)
    weights = np.resize([1, 2, 0, 0.5], len(X))
    net = network([dimensions, 1], grid, **placement)
    theta, table = net.theta[0].copy(), table_of(net)
    adam_by_hand(grid, theta, table, X, T, weights, 5, 0.01, 0.5)
    net.fit(X, T, 1, 5, Adam(0.01, weight_decay=0.5), shuffle=False, sample_weight=weights)
    assert_close(table_of(net), table)
    assert_close(net.theta[0], theta)


@pytest.mark.parametrize(("dimensions", "width"), [(1, 8), (2, 2), (3, 1), (4, 4)])
def test_predictions_and_both_gradients(device, dimensions, width):
    grid, (X, T) = HashGrid(3, width, 4**dimensions, 2, 8, (-1, 3)), points(12, dimensions)
    net = network([dimensions, 3, 1], grid, **REFERENCE)
    net.fit(X, T, 5, 4, Adam(0.1))
    net.device = device
    (first, second), table = net.theta, table_of(net)

    def by_hand(X):
        return (
            np.tanh(features(grid, table, X) @ first[:, 1:].T + first[:, 0]) @ second[:, 1:].T + second[:, 0]
        )

    assert_close(net.predict(X), by_hand(X))
    assert_close(net.predict(X[5:6]), by_hand(X[5:6]))
    slopes = [(by_hand(X[2:] + step) - by_hand(X[2:] - step)) / 2e-6 for step in 1e-6 * np.eye(dimensions)]
    assert_close(net.input_gradients(X[2:]), np.stack(slopes, axis=2), 1e-8)
    if dimensions == 2:
        assert gpunn.check_gradients(net, X, T) < 1e-7


@pytest.mark.parametrize("placement", TAKE_A_GRID)
def test_an_untouched_entry_keeps_its_bits(placement):
    net = network([2, 1], HashGrid(3, 2, 128, 2, 8, (-1, 3)), **placement)
    initial, (X, T) = table_of(net), points(16)
    assert 0.9e-4 < np.abs(initial).max() <= 1e-4
    net.fit(X, T, 1, 8, Adam(0.01, weight_decay=0.5))
    before, grid = table_of(net), net._state.architecture.encoding
    net.fit(X[5:6], T[5:6], 3, 1, Adam(0.01, weight_decay=0.5))
    moved = np.flatnonzero((table_of(net) != before).any(axis=1))
    assert set(moved) == {entry for _, entry, _ in corners(grid, X[5])}


@pytest.mark.parametrize("placement", TAKE_A_GRID)
def test_a_stack_trains_as_its_models_do_alone(placement):
    X, T = points(30)
    options = {"encoding": HashGrid(3, 2, 512, 2, 32), "precision": "float64", "max_iter": 2, "batch_size": 5}
    options |= {"hidden_layer_sizes": (), "learning_rate": "cosine", "alpha": 0}
    rows = [np.arange(30), np.arange(8, 19)]  # each has its own box, and the second fewer steps
    models = [gpunn.MLPRegressor(random_state=seed, **options, **placement) for seed in range(2)]
    gpunn.fit_together(models, X, T[:, 0], rows=rows)
    for seed, own in enumerate(rows):
        alone = gpunn.MLPRegressor(random_state=seed, **options, **REFERENCE).fit(X[own], T[own, 0])
        assert_close(table_of(models[seed].network_), table_of(alone.network_))


@pytest.mark.parametrize(("threads", "grid"), [(2, GRID), (4, GRID), (2, HashGrid(3, 2, 2**15, 2, 400))])
def test_threads_share_the_levels_and_repeat_to_the_bit(monkeypatch, threads, grid):
    """The last grid has levels that `compiled` sweeps, and one that is too large for that."""
    monkeypatch.setattr(rules, "team", lambda task: (threads, threads))
    X, T = points(700)
    nets = [
        network([2, 1], grid, device="cpu", engine=engine) for engine in ("eager", "compiled", "compiled")
    ]
    for net in nets:
        net.fit(X, T, 2, 300, Adam(0.01, weight_decay=0.5))
    assert_close(table_of(nets[1]), table_of(nets[0]))
    assert np.array_equal(table_of(nets[1]), table_of(nets[2]))


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_the_gpus_sums_keep_their_digits_at_any_scale(size):
    """The last layer is scaled, and the targets with it, so the table's errors are size² times as large."""
    (X, T), tables = points(24), []
    for placement in (REFERENCE, {"device": "cuda", "engine": "graph"}):
        net = network([2, 1], precision="float32", **placement)
        net.theta = [net.theta[0] * np.float32(size)]
        net.fit(X, T * size, 1, 24, SGD(size**-2))
        tables.append(table_of(net))
    assert 0.01 < np.abs(tables[0]).max() < 1
    assert_close(tables[1], tables[0], 1e-7)


@pytest.mark.gpu
def test_the_gpus_engines_give_the_same_bits_and_bfloat16_comes_near():
    X, T = points(40)
    runs = [("eager", "float32"), ("graph", "float32"), ("graph", "bfloat16")]
    nets = [network([2, 4, 1], device="cuda", engine=engine, precision=kind) for engine, kind in runs]
    for net in nets:
        net.fit(X, T, 2, 16, SGD(0.5, momentum=0.5))
    eager, graph, narrow = map(table_of, nets)
    assert np.array_equal(eager, graph)
    assert_close(narrow / np.abs(graph).max(), graph / np.abs(graph).max(), 0.03)


@pytest.mark.gpu
def test_fused_refuses_a_grid_by_name():
    with pytest.raises(ValueError, match=r"engine='fused' cannot run this model: .*encoding=HashGrid"):
        network([2, 1], device="cuda", engine="fused").fit(*points(8))
