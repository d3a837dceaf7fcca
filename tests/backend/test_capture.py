"""A fit on a GPU survives whatever other threads do to its captures, and does nothing to theirs."""

import contextlib
import gc
import threading

import pytest

from gpunn import Network
from tests.support import REFERENCE, assert_close, needs_counters, problem

pytestmark = pytest.mark.gpu
X, LABELS = problem(70, 3, 2, "cross_entropy")
GRAPH = {"device": "cuda", "engine": "graph"}


def fit(where, epochs=2, batch=1):
    """At one row a batch, an epoch takes two graphs."""
    net = Network([3, 4, 2], random_state=0, precision="float64", **where)
    return net, net.fit(X, LABELS, epochs, batch, X_val=X, y_val=LABELS).loss


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def break_captures(monkeypatch, doomed):
    """Another thread waits for the device in the middle of these captures. Returns a list of all begun."""
    import cupy

    from gpunn.engines.cuda import cublas

    begun, bind = [], cublas.BlasProducts._bind

    class Counting(cupy.cuda.Stream):
        def begin_capture(self):
            begun.append(len(begun))
            super().begin_capture()

    def wait_for_the_device():
        with contextlib.suppress(RuntimeError):  # the waiting thread gets an error too
            cupy.cuda.runtime.deviceSynchronize()

    def interrupted(products):
        bind(products)
        if cupy.cuda.get_current_stream().is_capturing() and begun[-1] in doomed:
            in_a_thread(wait_for_the_device)

    monkeypatch.setattr(cupy.cuda, "Stream", Counting)
    monkeypatch.setattr(cublas.BlasProducts, "_bind", interrupted)
    return begun


@pytest.mark.parametrize("doomed", [0, 1])
def test_steps_whose_capture_fails_are_launched_directly_and_captured_next_time(monkeypatch, doomed):
    begun = break_captures(monkeypatch, {doomed})
    (net, losses), (expected, expected_losses) = fit(GRAPH), fit(REFERENCE)
    assert len(begun) == 3
    assert_close(net.theta, expected.theta)
    assert_close(losses, expected_losses)


def test_captures_that_keep_failing_are_given_up_with_one_warning(monkeypatch):
    begun = break_captures(monkeypatch, range(99))
    with pytest.warns(RuntimeWarning, match="graphs could not be captured") as caught:
        net, _ = fit(GRAPH, 5, 35)
    assert (len(begun), len(caught)) == (3, 1)
    assert_close(net.theta, fit(REFERENCE, 5, 35)[0].theta)


@needs_counters
@pytest.mark.parametrize("engine", ["eager", "graph"])
def test_threads_that_end_leave_their_cublas_handles_for_the_next(engine):
    from cudasim.cublas import _handles

    def work():
        net, _ = fit({"device": "cuda", "engine": engine}, 1, 70)
        net.predict(X)
        alive.append(set(_handles))

    alive = []
    gc.collect()
    work()
    for _ in range(2):
        in_a_thread(work)
    assert alive == [set(_handles)] * 3
