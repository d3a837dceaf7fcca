"""Both forms of `fused` against NumPy's results."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse

import gpunn
from gpunn.engines.cuda.fused import rules
from gpunn.engines.device import Gpu
from tests.engines.fused_cases import FORMS, FUSED, MANY, NESTEROV, TINY, Case, digest, outcome, trained
from tests.support import REFERENCE, assert_close, needs_counters, problem, run_python

pytestmark = pytest.mark.gpu
both_forms = pytest.mark.parametrize("form", FORMS)


@gpunn.Activation
def softsign(u):
    return u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2


@gpunn.Loss
def log_cosh(u, t):
    return np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)


# Each case is a kernel to compile, so each tries several things at once. test_agreement.py has every formula.
CASES = {
    "odd widths": Case((5, 17, 9, 3), "cross_entropy", ("tanh", "relu"), everything=True, batch=70),
    "129 units": Case((3, 129, 2), "huber", "gelu", NESTEROV, everything=True, stored="float32"),
    "one unit": Case((1, 1, 1), "squared_error", "sigmoid", gpunn.SGD(0.1), rows=5, batch=1),
    "long rows": Case((300, 2), "half_squared_error", (), stored="uint8", rows=50),
    "many outputs": Case((2, 70), "binary_cross_entropy", (), NESTEROV, stored="float16"),
    "quantiles of a whole batch": Case(
        (3, 3), "quantile", (), stored="bool", batch=90, layers={"loss_parameter": (0.1, 0.5, 0.8)}
    ),
    "every layer": Case(
        (5, 7, 7, 3),
        "squared_error",
        "silu",
        everything=True,
        layers={"embedding": 3, "embedding_rate": 0.5, "layer_norm": True, "residual": True},
    ),
    "frozen, with own formulas and missing targets": Case(
        (4, 6, 6, 2),
        log_cosh,
        softsign,
        everything=True,
        stored="int64",
        layers={"embedding": 2, "embedded_inputs": 3, "frozen_layers": 1, "ignores_missing": True}
        | {"layer_norm": True, "output_activation": "tanh"},
    ),
    "float32": replace(TINY, activation="tanh", rows=96, epochs=2),
    "float32, odd": Case(
        (7, 13, 13, 5),
        "cross_entropy",
        "sigmoid",
        NESTEROV,
        precision="float32",
        layers={"embedding": 2, "layer_norm": True, "residual": True},
    ),
}
ODD, EVERY_LAYER = CASES["odd widths"], CASES["every layer"]
SLICED = Case((523, 67, 3), "cross_entropy", "tanh", everything=True, stored="uint8", rows=21, batch=11)


@pytest.fixture
def engines(monkeypatch):
    """The fused engines that a test builds."""
    from gpunn.engines.cuda.fused.engine import Fused

    built, build = [], Fused.__init__
    monkeypatch.setattr(Fused, "__init__", lambda self, task: built.append(self) or build(self, task))
    return built


def assert_matches_numpy(case, form):
    tolerance = 1e-10 if case.precision == "float64" else 1e-5
    assert_close(outcome(case.trained(form)), outcome(case.trained(None)), tolerance)


@both_forms
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_whole_runs_match_numpy(case, form, engines):
    assert_matches_numpy(case, form)
    assert [engine.form for engine in engines] == [form]


def test_a_wide_first_layer_is_taken_in_slices(engines):
    assert_matches_numpy(SLICED, "spread")
    assert engines[0].launches.kernels[0].name == "spread_slices"


@both_forms
def test_a_small_gpu_keeps_in_global_memory_what_shared_memory_cannot_hold(form, monkeypatch):
    """The one-block form's gradient, and the spread form's values."""
    limits = rules.Limits({"block": 25_000, "spread": 3000}[form], 1, 2)
    monkeypatch.setattr(rules, "current_limits", lambda: limits)
    case = Case((40, 19, 3), "cross_entropy", "silu", rows=50)
    if form == "block":
        assert not rules.block_design(case.task(), limits).gradient_on_chip
    else:
        needed = rules.spread_design(case.task(), replace(limits, shared_bytes=1 << 20)).rows_kernel
        assert 0 < rules.spread_design(case.task(), limits).rows_kernel.shared_bytes < needed.shared_bytes
    assert_matches_numpy(case, form)


@both_forms
@pytest.mark.parametrize("case", [ODD, EVERY_LAYER], ids=["plain", "every layer"])
def test_stacked_models_end_as_they_would_alone(case, form):
    X, T = case.data()
    no_first_batch = np.arange(len(X)) >= case.batch

    def fits(where):
        return [
            case.fit(where, 1, epochs=3, schedule="cosine"),
            case.fit(where, 2, epochs=1, dropout=0.0, penalty=0.0, max_norm=np.inf),
            case.fit(where, 3, (X[:23], T[:23]), optimizer=gpunn.Adam(0.05, beta_1=0.5)),
            case.fit(where, 4, weights=no_first_batch, shuffle=False),
        ]

    for stacked, alone in zip(trained(form, *fits(FUSED)), fits(REFERENCE)):
        assert_close(outcome(stacked), outcome(*trained(None, alone)))


@both_forms
def test_a_diverging_model_spares_its_stack(form):
    case = CASES["one unit"]
    wild, tame = trained(form, case.fit(FUSED, optimizer=gpunn.SGD(1e200)), case.fit(FUSED))
    assert isinstance(wild.error, gpunn.DivergenceError)
    assert digest(tame) == digest(case.trained(form))


@both_forms
def test_device_data_is_read_in_its_own_strides(form):
    import cupy

    case = CASES["129 units"]
    X, T = case.data()
    expected = digest(case.trained(form))
    columns = [cupy.asfortranarray(cupy.asarray(values)) for values in (X, T)]
    backwards = [cupy.asarray(np.repeat(values[::-1], 2, axis=1))[::-1, ::2] for values in (X, T)]
    for data in (columns, backwards):
        assert digest(case.trained(form, data=data)) == expected


@both_forms
def test_short_launches_and_streaming_give_the_same_bits(form, monkeypatch, engines):
    case = replace(ODD, rows=150, batch=20)
    expected = digest(case.trained(form))
    monkeypatch.setattr(rules, "_MOST_STEPS_PER_LAUNCH", 3)
    assert digest(case.trained(form)) == expected
    fit = case.fit(FUSED)
    monkeypatch.setattr(Gpu, "free_bytes", lambda self: 0)
    assert digest(*trained(form, fit)) == expected
    assert [(e.steps_per_call > 3, e.feed.longest_span) for e in engines] == [(1, 8), (0, 8), (0, 1)]


def digests():
    runs = [(case, form) for case in (EVERY_LAYER, CASES["float32"]) for form in FORMS]
    return [digest(case.trained(form)) for case, form in [*runs, (SLICED, "spread")]]


@needs_counters
def test_the_order_of_blocks_and_threads_changes_no_bit():
    code = "from tests.engines.test_fused import digests; print(*digests())"
    assert run_python(code, CUDASIM_ORDER="reverse").split() == digests()


def train_many_on_a_t4():
    assert rules.current_limits().shared_bytes == 64 * 1024
    assert_matches_numpy(replace(MANY, optimizer=NESTEROV), "spread")
    too_large = replace(MANY, sizes=(16, 128, 128, 1))
    with pytest.raises(ValueError, match="one block, with 64 KB of shared memory, cannot train it"):
        too_large.trained("block")


@needs_counters
def test_a_t4_takes_what_its_blocks_cannot_hold():
    run_python("from tests.engines.test_fused import *; train_many_on_a_t4()", CUDASIM_ARCH="75")


def test_auto_takes_it_for_a_long_fit_and_naming_it_raises_where_it_cannot_run():
    X, T = TINY.data()
    net = gpunn.Network(TINY.sizes, TINY.activation, TINY.loss, device="cuda")
    for epochs, engine in ((1, "graph"), (10**6, "fused")):
        net.fit(X, T, epochs, TINY.batch, callback=lambda *_: True)
        assert net.engine_ == engine
    net.engine = "fused"
    with pytest.raises(ValueError, match=r"engine='fused' cannot run this model: .*X is sparse"):
        net.fit(scipy.sparse.csr_array(X), T)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_a_lower_precision_runs_in_float32(precision, form):
    def losses(precision):
        net = gpunn.Network([5, 17, 3], random_state=0, precision=precision, **FUSED)
        with rules.forcing(form):
            return net.fit(*problem(40, 5, 3, "cross_entropy"), 3, 16).loss

    assert_close(losses(precision), losses("float32"), 1e-6)
