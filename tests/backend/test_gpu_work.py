"""The work that a fit asks of the device, from the simulator's counters."""

import numpy as np
import pytest

from gpunn import HashGrid, MLPClassifier, MLPEnsembleRegressor, MLPRegressor, Network
from tests.support import assert_close, needs_counters, problem

pytestmark = [pytest.mark.gpu, needs_counters]


def counted(work):
    import cudasim

    with cudasim.count() as counts:
        work()
    return counts


def one_epoch(fit):
    """What a third epoch adds: the steady state."""
    fit(1)
    two, three = counted(lambda: fit(2)), counted(lambda: fit(3))
    return {name: three[name] - two[name] for name in three} | {"first": two}


def network_epoch(sizes, rows, batch, engine="graph", **options):
    X, labels = problem(rows, sizes[0], sizes[-1], "cross_entropy")
    X = X.astype(np.float32)
    return one_epoch(
        lambda epochs: Network(sizes, device="cuda", engine=engine, **options).fit(X, labels, epochs, batch)
    )


@pytest.mark.parametrize("engine", ["eager", "graph"])
@pytest.mark.parametrize("sizes", [[101, 3], [101, 17, 1, 3]])
def test_a_step_in_the_steady_state(engine, sizes):
    rows, steps, layers = 317, 32, len(sizes) - 1
    epoch = network_epoch(sizes, rows, 10, engine)
    assert steps * 5 * layers <= epoch["kernels"] + epoch["gemms"] <= steps * (5 * layers + 4)
    assert epoch["arrays"] == 0
    assert epoch["syncs"] == epoch["d2h_copies"] == 1
    assert epoch["d2h_bytes"] == 24  # the epoch's three totals
    assert epoch["first"]["gemms_unaligned"] == 0
    assert epoch["h2d_bytes"] < rows * 101 * 4 / 10
    assert rows * 101 * 4 < epoch["first"]["h2d_bytes"] < 1.5 * rows * 101 * 4
    if engine == "graph":
        assert epoch["launches"] + epoch["graph_launches"] + epoch["h2d_copies"] <= steps / 8


def test_a_grids_step_does_not_grow_with_its_table():
    X, y = problem(64, 3, 1, "huber")

    def epoch(table_size):
        grid = HashGrid(2, 2, table_size, 512, 4096)
        options = {"loss": "huber", "encoding": grid, "device": "cuda", "engine": "graph", "random_state": 0}
        return one_epoch(lambda epochs: Network([3, 4, 1], **options).fit(X, y, epochs, 16))

    small, large = epoch(2**12), epoch(2**18)
    assert small["kernels"] == large["kernels"]
    assert small["arrays"] == large["arrays"] == 0
    for traffic in ("kernel_bytes_read", "kernel_bytes_written"):
        assert small[traffic] <= large[traffic] < 1.02 * small[traffic]  # fewer corners share an entry


def test_validation_stays_on_the_device():
    X, y = problem(200, 5, 1, "huber")
    options = {
        "hidden_layer_sizes": 4,
        "early_stopping": True,
        "device": "cuda",
        "engine": "graph",
        "random_state": 0,
    }
    epoch = one_epoch(lambda epochs: MLPRegressor(max_iter=epochs, **options).fit(X, y[:, 0]))
    assert epoch["d2h_bytes"] == 48
    assert epoch["syncs"] == 2


def test_a_stack_of_32_takes_as_many_launches_as_one_model():
    X, y = problem(40, 3, 1, "huber")

    def epoch(models):
        member = MLPRegressor(hidden_layer_sizes=4, batch_size=16, device="cuda", engine="graph")
        return one_epoch(
            lambda n: MLPEnsembleRegressor(member.set_params(max_iter=n), models).fit(X, y[:, 0])
        )

    one, many = epoch(1), epoch(32)
    assert [many[name] for name in ("graph_launches", "kernels", "gemms", "launches")] == [
        1,
        one["kernels"],
        one["gemms"],
        0,
    ]


def test_softmax_is_linear_in_the_classes():
    small, large = (network_epoch([3, classes], 16, 16)["kernel_bytes_read"] for classes in (250, 1000))
    assert 3 * small < large <= 4 * small


@pytest.mark.parametrize(("precision", "operand"), [("float32", 4), ("bfloat16", 2)])
def test_kernels_move_little_more_than_they_must(precision, operand):
    """Low precision adds no launch: the kernel that writes a value writes its copy. -s shows the ratios."""
    inputs, hidden, outputs, batch = 1024, 2048, 8, 32
    X, labels = problem(batch, inputs, outputs, "cross_entropy")
    net = Network([inputs, hidden, outputs], device="cuda", engine="eager", precision=precision)
    epoch = one_epoch(lambda epochs: net.fit(X.astype(np.float32), labels, epochs, batch))
    parameters = (inputs + 1) * hidden + (hidden + 1) * outputs
    least_read = 4 * (batch * (inputs + 1 + 2 * outputs) + 4 * parameters) + operand * batch * 3 * hidden
    least_written = batch * (operand * (inputs + 2 * hidden + outputs) + 4 * outputs)
    least_written += parameters * (12 + operand % 4)
    read, written = epoch["kernel_bytes_read"] / least_read, epoch["kernel_bytes_written"] / least_written
    print(f"{precision}: {read:.2f} times the least bytes read, {written:.2f} times the least written")
    assert 1 <= read <= 1.25  # the counter takes a number that a whole warp shares as read by each thread
    assert 1 <= written <= 1.02
    assert epoch["kernels"] + epoch["gemms"] == 5 * 2 + 2
    assert epoch["first"]["gemms_unaligned"] == 0


def test_device_arrays_make_no_trip_through_the_host():
    import cupy

    X, labels = map(cupy.asarray, problem(400, 50, 3, "cross_entropy"))
    net = Network([50, 3], device="cuda", engine="graph")
    counts = counted(lambda: (net.fit(X, labels, epochs=1), net.predict(X)))
    assert counts["d2h_bytes"] + counts["h2d_bytes"] < X.nbytes / 10


@pytest.mark.parametrize("kind", [MLPRegressor, MLPClassifier])
@pytest.mark.parametrize("side", ["host", "device"])
def test_a_prediction_reuses_its_buffers_and_weights_and_waits_once(kind, side):
    import cupy

    X, y = problem(40, 5, 3, "cross_entropy")
    model = kind(hidden_layer_sizes=300, max_iter=1, standardize=True, device="cpu").fit(X, y)
    expected, rows = model.predict(X[:30]), (cupy.asarray if side == "device" else np.asarray)
    first = counted(lambda: model.set_params(device="cuda").predict(rows(X)))
    some, results = rows(X[:30]), []
    again = counted(lambda: results.append(model.predict(some)))
    assert_close(results[0], expected, 1e-5)
    assert again["syncs"] == 1
    assert again["h2d_bytes"] <= X[:30].nbytes * (side == "host") + 24
    assert again["peak_bytes"] < first["peak_bytes"] + X.nbytes
