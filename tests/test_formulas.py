"""Users' own activations and losses, and the printer of NumPy calls."""

import copy
import math
import pickle

import numpy as np
import pytest
from scipy import special

from gpunn.engines.numpy.calls import Calls
from gpunn.program.formulas.activations import ACTIVATIONS, Activation
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.formulas.tracing import PRIMITIVES, apply
from tests.support import assert_close

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

U = np.linspace(-3, 3, 25)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_built_in_activations_pass_the_check_that_users_face(name):
    assert Activation(ACTIVATIONS[name]) == ACTIVATIONS[name]


@pytest.mark.parametrize(
    "function",
    [
        lambda u: u**3 - 2 / (1 + u**2) + (u * u + 1) ** -1.5 + abs(u) ** 0.5 + (u * u + 1) ** 0.3 + 2.0**u,
        lambda u: (u / 3) ** 70 + (u / 3) ** 101 + abs(u / 3) ** 80.5 + (u + 3.1) ** -2.5 / 300,
        lambda u: np.clip(u, -1, 2) + u.clip(0) + np.clip(u, None, 1) + np.clip(u, 0, np.inf),
        lambda u: np.where((u > 0) & (u < 2) | ~(u >= -2), np.square(u), np.zeros_like(u)),
        lambda u: np.logical_and(u, u > 1) * 1.0 + np.logical_or(u, 0) + np.logical_not(u),
        lambda u: np.heaviside(u, 0.25) + np.sign(u) + (u > 0).astype(u.dtype) + np.full_like(u, 3),
        lambda u: np.sinh(u) + np.cosh(u) + np.exp2(u) + np.hypot(u, 2) + np.log2(u + 4) + np.log10(u + 4),
        lambda u: special.erf(u) + special.erfc(2 * u) + special.log_expit(u) + special.ndtr(u),
        lambda u: special.xlogy(np.maximum(u, 0), np.maximum(u, 0)) + np.logaddexp(300 * u, 1),
    ],
)
def test_a_traced_function_gives_what_numpy_gives(function):
    with np.errstate(divide="ignore", invalid="ignore"):
        assert_close(Formula.trace(lambda u: [function(u)], 1)(U)[0], function(U), 1e-14)


def branching(u):
    if u > 0:
        return u, 1
    return 0, 0


def aliasing(u):
    same = u
    same *= 2
    return u, 1


def in_place(u):
    u[u < 0] = 0
    return u, 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda u: (np.sin(u), np.sin(u)), "derivative is wrong. At u="),
        (lambda u: (np.minimum(np.maximum(u, 0), 20), u > 0), "derivative is wrong"),
        (lambda u: (u * u, 2.001 * u), "derivative is wrong"),
        (lambda u: (u, np.log(-abs(u))), "derivative is wrong.* gives nan"),
        (branching, "'branching' cannot be used: .*Python's `if`.*np.where"),
        (lambda u: (max(u, 0), 1), "Python's `if`"),
        (lambda u: (np.arctan(u), 1 / (1 + u * u)), "calls arctan, which gpunn cannot compile"),
        (lambda u: (math.exp(u), math.exp(u)), "`math` module"),
        (lambda u: (u - np.mean(u), 1), "calls mean, which mixes values"),
        (lambda u: (u / u.sum(), 1), "no attribute 'sum'"),
        (in_place, "indexes an array"),
        (lambda u: (u * np.ones(3), 1), "single finite numbers"),
        (np.tanh, "return two things"),
        (lambda u, t: (u, 1), "missing 1 required"),
        (lambda u: (np.log(-1 - u * u), u), "not finite anywhere"),
        (lambda u: (u * ((u > 0) + (u > -1)), 1.0 * ((u > 0) + (u > -1))), "value is .* in NumPy, but would"),
        (lambda u: (np.maximum(u, 0), (u > 0) + (u > 1)), "derivative is 1 in NumPy, but would be 2"),
        (lambda u: (u ** (0 * u + 2), 2 * u), "would be nan once compiled"),
        (aliasing, "in NumPy, but would be"),
        (lambda u: (1, 0), "does not depend on u"),
        (lambda u: (1e-12 * u * u, 1e-12 * u), "derivative is wrong"),
        ("relu", "cannot be called"),
    ],
)
def test_an_unusable_activation_is_refused_with_the_cause(function, message):
    with pytest.raises(ValueError, match=message):
        Activation(function)


def test_kinks_poles_and_narrow_domains_are_no_wrong_derivative():
    relu6 = Activation(lambda u: (np.clip(u, 0, 6), (u > 0) & (u < 6)))
    siren = Activation(lambda u: (np.sin(30 * u), 30 * np.cos(30 * u)))
    gamma = Loss(lambda u, t: (t / u + np.log(u) - np.log(t), 1 / u - t / u**2))
    assert_close(relu6(np.array([-1.0, 3, 7]))[1], [0, 1, 0])
    assert_close(siren(np.zeros(1))[1], [30])
    assert_close(gamma(np.array([2.0]), np.array([2.0]))[1], [0])


@pytest.mark.parametrize(
    "function",
    [
        lambda u: (u * np.tanh(u) * u + u * u, 2 * u * np.tanh(u) + u * u * (1 - np.tanh(u) ** 2) + 2 * u),
        lambda u: (np.cosh(u) - np.sinh(u), -np.exp(-u)),
        lambda u: (np.exp(-u), np.sinh(u) - np.cosh(u)),
        lambda u: ((u + 1e6) ** 2 - 1e12, 2 * (u + 1e6)),
        lambda u: (np.log(1 + np.exp(u)), special.expit(u)),
        lambda u: (np.sin(1000 * u), 1000 * np.cos(1000 * u)),
        lambda u: ((u / 30) ** 70, 70 / 30 * (u / 30) ** 69),
        lambda u: (u * (1 + special.erf(u)), 1 + special.erf(u) + u * np.exp(-u * u) * 2 / np.sqrt(np.pi)),
    ],
)
def test_rounding_does_not_get_a_correct_derivative_refused_nor_a_wrong_one_accepted(function):
    assert_close(Activation(function)(U)[1], function(U)[1], 1e-12)
    with pytest.raises(ValueError, match="derivative is wrong"):
        Activation(lambda u: (function(u)[0], 1.01 * function(u)[1]))


def test_a_loss_that_ignores_u_is_refused():
    with pytest.raises(ValueError, match=r"The loss .* does not depend on u"):
        Loss(lambda u, t: (t * t, 0 * t))


def huber_at(threshold, sign=np.sign):
    def huber(u, t):
        error, near = u - t, abs(u - t) < threshold
        value = np.where(near, error**2 / 2, threshold * (abs(error) - threshold / 2))
        return value, np.where(near, error, threshold * sign(error))

    return Loss(huber)


TARGETS = {
    "prices": np.random.default_rng(0).lognormal(12, 1, (5000, 2)).astype(np.float32),
    "counts": np.random.default_rng(0).poisson(300, 100),
    "timestamps": 1.7e9 + np.arange(100.0),
    "missing values": np.where(np.arange(300) % 3, np.arange(300.0) * 10, np.nan),
    "one outlier": np.r_[np.ones(9999), 1e4],
    "one row": np.array([[5000.0]]),
    "tiny": np.linspace(1e-9, 1e-8, 50),
    "all missing": np.full(3, np.nan),
}


@pytest.mark.parametrize("name", TARGETS)
def test_correct_losses_pass_on_real_targets(name):
    for loss in [
        huber_at(1),
        huber_at(100),
        Loss(lambda u, t: (abs(u - t), np.sign(u - t))),
        Loss(lambda u, t: ((u / t - 1) ** 2, 2 * (u / t - 1) / t)),
        Loss(lambda u, t: (u * u - 2 * u * t + t * t, 2 * (u - t))),
        Loss(lambda u, t: (t * np.exp(-u) + u, 1 - t * np.exp(-u))),
        Loss(lambda u, t: (np.logaddexp(u - t, t - u), np.sinh(u - t) / np.cosh(u - t))),
    ]:
        assert loss._check_on(TARGETS[name]) is None


@pytest.mark.parametrize("name", ["prices", "timestamps", "missing values", "one outlier", "one row"])
def test_a_derivative_that_is_wrong_only_at_the_targets_scale_is_refused(name):
    without_sign = huber_at(100, np.ones_like)
    with pytest.raises(ValueError, match="The loss 'huber' cannot be used: its derivative is wrong"):
        without_sign._check_on(TARGETS[name])


def test_u_is_checked_only_as_far_as_training_takes_it():
    def clipped_poisson(u, t):  # u is a logarithm, so the clip never acts, and the derivative ignores it
        y = np.exp(np.clip(u, -31, 31))
        return y - t * u, y - t

    assert Loss(clipped_poisson)._check_on(TARGETS["counts"]) is None


def test_a_loss_that_is_defined_only_for_large_targets_is_judged_on_those():
    loss = Loss(lambda u, t: ((u - np.log(t - 50)) ** 2, 2 * (u - np.log(t - 50))))
    loss._check_on(TARGETS["counts"])
    with pytest.raises(ValueError, match="not finite for the targets, which lie from 0 to 9"):
        loss._check_on(np.arange(10))


def test_retracing_follows_a_variable_and_leaves_the_old_formula_alone():
    scale = slope = 1.0
    inner = Activation(lambda u: (scale * u, slope))
    outer = Activation(lambda u: tuple(2 * part for part in inner(u)))
    assert inner._retraced() is inner and outer._retraced() is outer
    scale = slope = 3.0
    for old, factor in ((inner, 1), (outer, 2)):
        for twin in (old, copy.deepcopy(old), pickle.loads(pickle.dumps(old))):
            assert_close(twin._retraced()(U)[0], 3 * factor * U)
            assert_close(twin(U)[0], factor * U)
    slope = 4.0
    with pytest.raises(ValueError, match="derivative is wrong"):
        inner._retraced()
    assert pickle.loads(pickle.dumps(inner)) == inner


def test_a_loss_that_is_wrong_only_for_some_targets_is_refused():
    with pytest.raises(ValueError, match=r"The loss '<lambda>'.*At u=.*, t="):
        Loss(lambda u, t: (t * u * u, 2 * u * abs(t)))


def test_a_formula_is_copied_and_pickled_although_its_function_cannot_be():
    scale = 3.0
    activation = Activation(lambda u: (np.tanh(scale * u), scale / np.cosh(scale * u) ** 2))
    for twin in (copy.deepcopy(activation), pickle.loads(pickle.dumps(activation))):
        assert twin == activation
        assert hash(twin) == hash(activation)
        assert_close(twin(U)[0], np.tanh(3 * U))
    assert activation != ACTIVATIONS["tanh"]


@pytest.mark.parametrize(
    ("nodes", "outputs"),
    [
        ([["system", 0]], [0, 1]),
        ([["exp", 1]], [0, 1]),
        ([["exp", 0, 0]], [0, 1]),
        ([["exp", "0"]], [0, 1]),
        ([["constant", "1; exit()"]], [0, 1]),
        ([["constant", math.inf]], [0, 1]),
        ([["exp", 0]], [0, 2]),
        ([["exp", 0]], [1]),
        ([["exp", 0]] * 1001, [0, 1]),
    ],
)
def test_a_stored_formula_holds_only_known_names_and_numbers(nodes, outputs):
    with pytest.raises(ValueError, match="A formula"):
        Activation._decode({"name": "stored", "formula": {"nodes": nodes, "outputs": outputs}})


@hypothesis.settings(max_examples=300)
@hypothesis.given(seed=st.integers(0, 2**32 - 1), shape=st.sampled_from([(7,), (2, 3, 4)]))
def test_printed_calls_give_the_formulas_results_even_over_their_own_operands(seed, shape):
    rng = np.random.default_rng(seed)
    names = [*PRIMITIVES, *["add", "multiply"] * 8]

    def function(*values):
        values = [*values, 0.5]
        for name in rng.choice(names, rng.integers(1, 12)):
            arguments = [values[i] for i in rng.integers(len(values), size=PRIMITIVES[name] - 1)]
            values.append(apply(str(name), *arguments, values[rng.choice([0, 1, *range(4, len(values))])]))
        return [values[i] for i in rng.integers(len(values), size=3)]

    formula = Formula.trace(function, 3)
    operands = [rng.normal(size=shape).round(), rng.normal(size=shape), rng.normal(size=shape)]
    outputs = [[*operands[:2], *np.zeros((2, *shape))][i] for i in rng.permutation(4)[:3]]
    do = Calls(np.dtype(np.float64))
    with np.errstate(all="ignore"):
        expected = [np.full(shape, result) for result in formula(*operands)]
        do.formula(formula, operands, outputs)
        do.replay()
    np.testing.assert_allclose(outputs, expected, rtol=1e-12, atol=1e-12)
