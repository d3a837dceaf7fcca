"""Users' own activations and losses, and the printer of NumPy calls."""

import copy
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

from gpunn.engines.numpy.calls import Calls
from gpunn.formulas.activations import ACTIVATIONS, Activation
from gpunn.formulas.formula import Formula
from gpunn.formulas.losses import Loss
from gpunn.formulas.tracing import PRIMITIVES, apply
from tests.support import assert_close

U = np.linspace(-3, 3, 25)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_built_in_activations_pass_the_check_that_users_face(name):
    assert Activation(ACTIVATIONS[name]) == ACTIVATIONS[name]


@pytest.mark.parametrize(
    "function",
    [
        lambda u: u**3 - 2 / (1 + u**2) + (u * u + 1) ** -1.5 + abs(u) ** 0.5 + (u * u + 1) ** 0.3 + 2.0**u,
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


def test_a_loss_that_is_wrong_only_for_some_targets_is_refused():
    with pytest.raises(ValueError, match=r"The loss '<lambda>'.*At u=.*, t="):
        Loss(lambda u, t: (t * u * u, 2 * u * abs(t)))


def test_a_formula_is_copied_and_pickled_without_its_function():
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


@settings(max_examples=300)
@given(seed=st.integers(0, 2**32 - 1), shape=st.sampled_from([(7,), (2, 3, 4)]))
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
