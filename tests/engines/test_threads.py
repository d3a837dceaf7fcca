import os
import threading

import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (it has a BLAS of its own)
from threadpoolctl import threadpool_info, threadpool_limits

from gpunn import Network
from gpunn.engines import threads
from tests.support import assert_close, problem, run_python

X, LABELS = problem(600, 100, 5, "cross_entropy")
SMALL, LARGE = 1 << 20, 1 << 30

pytestmark = pytest.mark.skipif(not threads.blas_libraries(), reason="threadpoolctl cannot see this BLAS")


def limits():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(threads, "core_count", lambda: 8)
    originals = [(library, library.num_threads) for library in threads.blas_libraries()]
    for library, _ in originals:
        threads._set_limit(library, 3)
    yield
    for library, limit in originals:
        threads._set_limit(library, limit)


@pytest.fixture
def alone(monkeypatch):
    """Whatever threads other tests have left behind."""
    monkeypatch.setattr(threads, "_is_alone", lambda: True)


@pytest.mark.parametrize("engine", ["eager", "compiled"])
def test_a_fit_leaves_the_limits_to_the_user(engine):
    def limited():
        with threadpool_limits(2):
            return limits()

    def fit(callback):
        return Network([100, 100, 5], device="cpu", engine=engine).fit(X, LABELS, 1, 256, callback=callback)

    def look(_):
        seen.append((limits(), on_another_thread(limited)))

    seen = []
    fit(lambda _: on_another_thread(lambda: fit(look)) and look(_))
    assert seen == [({3}, {2})] * 2
    assert limits() == {3}


def test_threads_are_counted_within_every_limit(monkeypatch):
    assert threads.thread_count() == 3
    with threadpool_limits(1):
        assert threads.thread_count() == 1
    monkeypatch.setattr(threads, "core_count", lambda: 2)  # a container's quota
    assert threads.thread_count() == 2
    code = "from gpunn.engines.threads import *; print(thread_count())"
    assert run_python(code, OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="") == "1\n"


def test_a_blas_that_threadpoolctl_cannot_see_leaves_us_every_core(monkeypatch):
    monkeypatch.setattr(threads, "blas_libraries", list)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.delenv("VECLIB_MAXIMUM_THREADS", raising=False)
    assert threads.thread_count() == 8
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", "2")
    assert threads.thread_count() == 2


def test_only_small_products_lose_their_threads(alone):
    with threads.blas_threads_for(LARGE):
        assert limits() == {3}
    with pytest.raises(KeyError), threads.blas_threads_for(SMALL):
        assert (limits(), threads.thread_count()) == ({1}, 3)
        raise KeyError
    assert limits() == {3}


def test_the_limit_is_not_touched_while_the_user_has_other_threads():
    def inside():
        with threads.blas_threads_for(SMALL):
            return limits()

    assert on_another_thread(inside) == {3}
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    seen = inside()
    done.set()
    assert seen == {3}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_the_users_limit():
    code = """
        import os, numpy
        from gpunn.engines import threads
        (blas,) = threads.blas_libraries()
        blas.set_num_threads(3)
        with threads.blas_threads_for(1 << 20):
            if not os.fork():
                print(blas.num_threads, flush=True)
                os._exit(0)
            os.wait()
            print(blas.num_threads)
    """
    assert run_python(code).split() == ["3", "1"]


def test_a_prediction_on_our_threads_is_that_of_one(alone):
    network, many = Network([100, 100, 5], device="cpu", random_state=0), np.tile(X, (12, 1))
    with threadpool_limits(1):
        expected = network.predict(many)
    assert_close(network.predict(many), expected, 1e-6)
    many[[5000, 7000], 0] = np.nan
    with pytest.raises(ValueError, match="5000"):
        network.predict(many)


def test_runs_cover_the_rows_once(alone):
    runs = []
    threads.spread_chunks(lambda *run: runs.append(run), 1005, 10, SMALL)
    assert sorted(runs) == [(0, 10), (10, 350), (350, 690), (690, 1005)]
