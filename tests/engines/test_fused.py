"""The `fused` engine: its results against NumPy's, and the work that it counts."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import pytest
import scipy.sparse

import gpunn
from gpunn.engines.cuda.fused import rules as fused_rules
from gpunn.engines.device import Gpu
from gpunn.formulas.activations import ACTIVATIONS
from gpunn.formulas.losses import LOSSES
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters
from gpunn.training.loop import FitHooks, train
from gpunn.training.placement import Placement
from tests.support import REFERENCE, assert_close, needs_counters, problem, run_python

gpu = pytest.mark.gpu
FUSED = {"device": "cuda", "engine": "fused"}
ADAM, NESTEROV = gpunn.Adam(0.01, weight_decay=0.1), gpunn.SGD(0.02, momentum=0.8, nesterov=True)


@dataclass(frozen=True)
class Case:
    """With `everything`: dropout, sample weights, a penalty, clipping, and scaled inputs and targets."""

    sizes: tuple
    loss: str
    activation: object = "relu"
    optimizer: object = ADAM
    everything: bool = False
    precision: str = "float64"
    stored: str = "float64"
    rows: int = 90
    batch: int = 40

    def data(self):
        X, T = problem(self.rows, self.sizes[0], self.sizes[-1], self.loss)
        return (np.abs(2 * X) if self.stored == "uint8" else X).astype(self.stored), T

    def fit(self, where, seed=0, data=None, weights=None, dropout=0.25, **changes):
        rng, rate = np.random.default_rng(seed), dropout * self.everything
        net = gpunn.Network(
            self.sizes,
            self.activation,
            self.loss,
            rate,
            seed,
            quantile=0.3,
            precision=self.precision,
            **where,
        )
        state, hyper = net._state.copy(), Hyperparameters(self.optimizer, 2, self.batch)
        X, T = data or self.data()
        if self.everything:
            weights = rng.integers(0, 4, len(T)) / 2 if weights is None else weights
            hyper = replace(hyper, penalty=0.3, max_norm=0.5)
            state.input_scaling = rng.uniform(0.5, 1.5, (2, self.sizes[0]))
            if LOSSES[self.loss].classifies:
                hyper = replace(hyper, label_smoothing=0.1)
            else:
                state.target_scaling = rng.uniform(0.5, 1.5, (2, self.sizes[-1]))
        begin_run(state, replace(hyper, **changes), Placement.of(net), state.generator)
        return ModelFit(state, Placement.of(net), net._read(X, T, weights, state.parameters.dtype))


# Each case is a kernel to compile, so each tries several things at once.
CASES = {
    "odd widths": Case((5, 17, 9, 3), "cross_entropy", ("tanh", "relu"), everything=True, batch=70),
    "129 units": Case((3, 129, 2), "huber", "gelu", NESTEROV, everything=True),
    "one unit": Case((1, 1, 1), "squared_error", "sigmoid", gpunn.SGD(0.1), rows=5, batch=1),
    "deep": Case((4, 6, 5, 7, 2), "poisson", ("silu", "identity", "leaky_relu"), stored="float32"),
    "long rows": Case((300, 2), "half_squared_error", (), stored="uint8"),
    "many outputs": Case((2, 70), "binary_cross_entropy", (), NESTEROV, stored="float16"),
    "whole batch": Case((3, 1), "absolute_error", (), stored="int64", batch=90),
    "quantile": Case((3, 2), "quantile", (), stored="bool"),
}
ODD = CASES["odd widths"]
TINY = Case((8, 32, 32, 1), "squared_error", "tanh", precision="float32", stored="float32", rows=96, batch=32)


def trained(*fits, callback=None):
    train(fits, FitHooks(callback, shows_progress=False, independent=True))
    assert {fit.engine for fit in fits} == {fits[0].placement.engine}
    return fits


def outcome(fit):
    assert fit.error is None
    return [fit.state.parameters, fit.state.moments, np.array(fit.state.progress.history.loss)]


def digest(fit):
    assert all(np.isfinite(part).all() for part in outcome(fit))
    return hashlib.sha256(b"".join(part.tobytes() for part in outcome(fit))).hexdigest()


@pytest.fixture
def engines(monkeypatch):
    """The fused engines that a test builds."""
    from gpunn.engines.cuda.fused.engine import Fused

    built, build = [], Fused.__init__
    monkeypatch.setattr(Fused, "__init__", lambda self, task: built.append(self) or build(self, task))
    return built


def test_the_cases_cover_every_activation_and_loss():
    assert {case.loss for case in CASES.values()} == set(LOSSES)
    assert {str(name) for case in CASES.values() for name in np.ravel(case.activation)} == set(ACTIVATIONS)


@gpu
@pytest.mark.parametrize("case", [*CASES.values(), TINY], ids=[*CASES, "float32"])
def test_whole_runs_match_numpy_without_spills(case, engines):
    (fused,), (reference,) = trained(case.fit(FUSED)), trained(case.fit(REFERENCE))
    assert_close(outcome(fused), outcome(reference), 1e-10 if case.precision == "float64" else 1e-5)
    assert [engine.kernel.local_size_bytes for engine in engines] == [0]


@gpu
def test_stacked_models_end_as_they_would_alone():
    X, T = ODD.data()
    no_first_batch = np.arange(len(X)) >= ODD.batch

    def fits(where):
        return [
            ODD.fit(where, 1, epochs=3, schedule="cosine"),
            ODD.fit(where, 2, epochs=1, dropout=0.0, penalty=0.0, max_norm=np.inf),
            ODD.fit(where, 3, (X[:23], T[:23]), optimizer=gpunn.Adam(0.05, beta_1=0.5)),
            ODD.fit(where, 4, weights=no_first_batch, shuffle=False),
        ]

    for stacked, alone in zip(trained(*fits(FUSED)), fits(REFERENCE)):
        assert_close(outcome(stacked), outcome(*trained(alone)))


@gpu
def test_a_diverging_model_spares_its_stack():
    case = CASES["one unit"]
    wild, tame = trained(case.fit(FUSED, optimizer=gpunn.SGD(1e200)), case.fit(FUSED))
    assert isinstance(wild.error, gpunn.DivergenceError)
    assert digest(tame) == digest(*trained(case.fit(FUSED)))


@gpu
def test_device_data_is_read_in_its_own_strides():
    import cupy

    case = CASES["129 units"]
    X, T = case.data()
    expected = digest(*trained(case.fit(FUSED)))
    columns = [cupy.asfortranarray(cupy.asarray(values)) for values in (X, T)]
    backwards = [cupy.asarray(np.repeat(values[::-1], 2, axis=1))[::-1, ::2] for values in (X, T)]
    for data in (columns, backwards):
        assert digest(*trained(case.fit(FUSED, data=data))) == expected


@gpu
def test_short_launches_and_streaming_give_the_same_bits(monkeypatch, engines):
    case = replace(ODD, rows=150, batch=20)
    expected = digest(*trained(case.fit(FUSED)))
    monkeypatch.setattr(fused_rules, "_MOST_STEPS_PER_LAUNCH", 3)
    assert digest(*trained(case.fit(FUSED))) == expected
    fit = case.fit(FUSED)
    monkeypatch.setattr(Gpu, "free_bytes", lambda self: 0)
    assert digest(*trained(fit)) == expected
    assert [(e.steps_per_call > 3, e.feed.longest_span) for e in engines] == [(1, 8), (0, 8), (0, 1)]


@gpu
@needs_counters
def test_the_order_of_threads_changes_no_bit():
    code = """
        from tests.engines.test_fused import *
        print(*(digest(*trained(case.fit(FUSED))) for case in (ODD, TINY)))
    """
    expected = [digest(*trained(case.fit(FUSED))) for case in (ODD, TINY)]
    assert run_python(code, CUDASIM_ORDER="reverse").split() == expected


@gpu
@needs_counters
def test_limits_come_from_the_device():
    code = """
        from tests.engines.test_fused import *
        from tests.engines.test_fused_program import program_for, refusal, task_of
        case = Case((60, 50, 3), "cross_entropy", everything=True, rows=50)
        program = program_for(task_of(case.sizes, 40, 1, "float64"), 64 * 1024)
        assert program.global_gradient and program.shared_bytes > 48 * 1024
        assert_close(outcome(*trained(case.fit(FUSED))), outcome(*trained(case.fit(REFERENCE))))
        with pytest.raises(ValueError, match="gives a block 64 KB"):
            trained(Case((16, 128, 128, 1), "squared_error", precision="float32").fit(FUSED))
    """
    run_python(code, CUDASIM_ARCH="75")
    code = """
        from tests.engines.test_fused import *
        from tests.engines.test_fused_program import program_for, refusal, task_of
        with Gpu(0).active():
            assert refusal(task_of((16, 128, 128, 1))) is None
            assert "gives a block 227 KB" in refusal(task_of((16, 256, 256, 1)))
    """
    run_python(code, CUDASIM_ARCH="90")


def work_of(fits):
    import cudasim

    with cudasim.count() as counted:
        trained(*fits)
    return counted


def work_of_an_epoch(case, where, models=1):
    """A longer fit's counts less a shorter one's, which takes out the set-up."""
    short, long = (work_of([case.fit(where, s, epochs=n) for s in range(models)]) for n in (2, 3))
    return Counter(long) - Counter(short)


@gpu
@needs_counters
def test_an_epoch_is_two_launches_and_less_work_than_graph():
    fused, stacked = work_of_an_epoch(TINY, FUSED), work_of_an_epoch(TINY, FUSED, models=3)
    graph = work_of_an_epoch(TINY, {"device": "cuda", "engine": "graph"})
    for counted in (fused, stacked):
        assert (counted["launches"], counted["arrays"], counted["gemms"]) == (2, 0, 0)
    assert 10 * fused["kernels"] < graph["kernels"] + graph["gemms"]
    for traffic in ("kernel_bytes_read", "kernel_bytes_written"):  # graph's products are not even counted
        assert 0 < fused[traffic] < graph[traffic]


@gpu
@needs_counters
def test_a_stopped_model_costs_next_to_nothing():
    def bytes_read(*epochs):
        return work_of([TINY.fit(FUSED, epochs=n) for n in epochs])["kernel_bytes_read"]

    running, stopped = bytes_read(2) - bytes_read(1), bytes_read(2, 1) - bytes_read(1, 1)
    assert running < stopped < 1.25 * running


@gpu
def test_auto_chooses_it_and_naming_it_raises_where_it_cannot_run():
    X, T = TINY.data()
    net = gpunn.Network(TINY.sizes, TINY.activation, TINY.loss, device="cuda")
    net.fit(X, T, 1, TINY.batch)
    assert net.engine_ == "fused"
    net.engine = "fused"
    with pytest.raises(ValueError, match=r"engine='fused' cannot run this model: .*X is sparse"):
        net.fit(scipy.sparse.csr_array(X), T)
