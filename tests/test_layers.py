"""Each layer and option against PyTorch's autograd over a whole short run, and the programs they give."""

import numpy as np
import pytest

import gpunn
from gpunn.program import steps
from gpunn.program.architecture import Architecture
from gpunn.program.ops import Map, OuterProduct, Style, TransposedProduct
from gpunn.program.optimizers import _update_op
from gpunn.program.steps import Variant, record_variant
from tests.support import assert_close

SIZES, RATE, DECAY, EPOCHS, BATCH = [3, 5, 5, 4, 2], 0.05, 0.1, 3, 8
softsign = gpunn.Activation(lambda u: (u / (1 + abs(u)), 1 / (1 + abs(u)) ** 2))
log_cosh = gpunn.Loss(lambda u, t: (np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)))

CASES = {
    "elu": {"activation": "elu"},
    "softplus": {"activation": "softplus"},
    "mish": {"activation": "mish"},
    "sine": {"activation": "sine"},
    "own formulas": {"activation": softsign, "loss": log_cosh},
    "output activation": {"activation": "sigmoid", "output_activation": "sigmoid"},
    "embedding": {"embedding": 2},
    "layer norm": {"layer_norm": True},
    "residual": {"residual": True},
    "frozen": {"frozen_layers": 2, "embedding": 1, "layer_norm": True, "residual": True},
    "averaging": {"weight_averaging": 0.8},
    "missing targets": {"missing_targets": "ignore"},
    "quantiles": {"loss": "quantile", "quantile": [0.2, 0.9]},
    "all together": {"activation": "silu", "embedding": 3, "layer_norm": True, "residual": True},
}


def build(case, **placement):
    options = {"activation": "tanh", "loss": "squared_error"} | CASES[case]
    net = gpunn.Network(SIZES, random_state=0, precision="float64", **options, **placement)
    rng = np.random.default_rng(0)
    X, T = rng.normal(size=(20, 3)), rng.random((20, 2))
    if case == "missing targets":
        T[::3, 0] = T[1::3, 1] = np.nan
    if case == "quantiles":
        T[:, 1] = T[:, 0]
    return net, options, X, T


def parameters_of(net):
    architecture = net._state.architecture
    views = architecture.layout.views(net._state.parameters)
    return {parameter.name: view for parameter, view in zip(architecture.parameters, views)}


def torch_outputs(torch, p, options, x):
    functional = torch.nn.functional
    known = {"sine": torch.sin, softsign: functional.softsign}
    activation = known.get(options["activation"]) or getattr(functional, options["activation"])
    h = x
    if waves := options.get("embedding"):
        angle = 2 * torch.pi * (p["frequency"].T * x.repeat(1, waves) + p["phase"].T)
        h = torch.cat([p["scale"].T * x, p["amplitude"].T * torch.cos(angle)], 1)
    for layer in range(1, len(SIZES)):
        theta = p[f"theta_{layer}"]
        u = functional.linear(h, theta[:, 1:], theta[:, 0])
        if layer == len(SIZES) - 1:
            return torch.sigmoid(u) if "output_activation" in options else u
        if options.get("layer_norm"):
            u = functional.layer_norm(u, u.shape[1:], p[f"gain_{layer}"][:, 0], p[f"shift_{layer}"][:, 0])
        h = activation(u) + h if options.get("residual") and layer == 2 else activation(u)


def torch_loss(torch, options, y, t):
    error = torch.where(t.isnan(), 0, y - t.nan_to_num())
    if options["loss"] == "quantile":
        q = torch.tensor(options["quantile"], dtype=torch.float64)
        return torch.maximum(-q * error, (1 - q) * error).sum(1).mean()
    return (error.cosh().log() if options["loss"] is log_cosh else error**2).sum(1).mean()


@pytest.mark.parametrize("case", CASES)
def test_a_whole_run_matches_pytorch(case, placement):
    torch = pytest.importorskip("torch")
    net, options, X, T = build(case, **placement)
    p = {name: torch.tensor(values, requires_grad=True) for name, values in parameters_of(net).items()}
    trained = [name for name in p if case != "frozen" or name[-1] in "34"]
    optimizer = torch.optim.SGD([p[name] for name in trained], RATE, momentum=0.9)
    losses, history = np.zeros(EPOCHS), []
    for epoch in range(EPOCHS):
        for x, t in zip(torch.tensor(X).split(BATCH), torch.tensor(T).split(BATCH)):
            optimizer.zero_grad()
            loss = torch_loss(torch, options, torch_outputs(torch, p, options, x), t)
            loss.backward()
            losses[epoch] += loss.item() * len(x) / len(X)
            for name in trained:
                p[name].data[:, 1:] *= 1 - RATE * DECAY
            optimizer.step()
            history.append({name: values.detach().numpy().copy() for name, values in p.items()})
    counts = options.get("weight_averaging", 0.0) ** np.arange(len(history))[::-1]
    expected = [np.average([step[name] for step in history], 0, counts) for name in p]

    sgd = gpunn.SGD(RATE, momentum=0.9, weight_decay=DECAY)
    assert_close(net.fit(X, T, EPOCHS, BATCH, sgd, shuffle=False).loss, losses)
    assert_close(list(parameters_of(net).values()), expected)
    y = torch_outputs(torch, dict(zip(p, map(torch.tensor, expected))), options, torch.tensor(X)).numpy()
    assert_close(net.predict(X), np.sort(y) if case == "quantiles" else y)


@pytest.mark.parametrize("case", CASES)
def test_every_parameter_passes_the_gradient_check(case, device):
    net, _, X, T = build(case, device=device)
    flat = net._state.parameters
    flat += np.random.default_rng(1).normal(0, 0.2, len(flat))  # the waves start switched off
    assert gpunn.check_gradients(net, X[:6], T[:6]) < 1e-6


@pytest.mark.parametrize("ensemble", [False, True])
@pytest.mark.parametrize("quantile", [0.5, [0.55, 0.45, 0.5]])
def test_input_gradients_go_through_every_layer(ensemble, quantile, device):
    rng = np.random.default_rng(0)
    X = rng.normal(3, [1, 10, 0.1], (24, 3))
    layers = {"embedding": 2, "layer_norm": True, "residual": True, "frozen_layers": 0, "activation": "mish"}
    fit = {"max_iter": 3, "learning_rate_init": 0.05, "standardize": True, "precision": "float64"}
    model = gpunn.MLPRegressor("quantile", (4, 4), quantile=quantile, device=device, **layers, **fit)
    model = gpunn.MLPEnsembleRegressor(model, 2) if ensemble else model
    model.set_params(random_state=0).fit(X, 50 * X[:, 0])
    slopes = [(model.predict(X + step) - model.predict(X - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    assert_close(model.input_gradients(X), np.stack(slopes, axis=-1), 1e-5)


def program_of(depth, **options):
    architecture = Architecture((6,) * (depth + 1), ("relu",) * (depth - 1), "squared_error", **options)
    variant = Variant(architecture, tuple(range(1, depth)), _update_op("adam", *[False] * 6))
    return record_variant(steps.training_step, variant, Style())


@pytest.mark.parametrize("depth", [1, 3, 400])
def test_a_plain_step_is_five_ops_a_layer_even_with_dropout(depth):
    assert len(program_of(depth).ops) == 5 * depth


def test_a_residual_adds_no_op_and_its_maps_do_not_grow_with_depth():
    ops = program_of(30, residual=True).ops
    assert len(ops) == 5 * 30
    assert max(len(op.operands) for op in ops if isinstance(op, Map)) <= 4


def test_backprop_stops_above_frozen_layers():
    ops = program_of(4, frozen_layers=2, embedding=2).ops
    assert [op.parameter for op in ops if isinstance(op, OuterProduct)] == [2, 3]
    assert [op.parameter for op in ops if isinstance(op, TransposedProduct)] == [3]
