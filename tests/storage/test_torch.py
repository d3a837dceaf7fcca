import copy
import pickle

import numpy as np
import pytest

import gpunn
from gpunn.program.formulas.tracing import PRIMITIVES, primitive
from tests.storage.models import ALL_LAYERS, ESTIMATORS, NETWORKS, SIGNAL, X, estimator, network, outputs
from tests.support import assert_close, run_python

torch = pytest.importorskip("torch")
nn = torch.nn

TOLERANCE = {"float32": 1e-5, "float64": 1e-12}


def run(module, rows):
    return module(torch.from_numpy(rows)).detach().numpy()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_each_primitive_is_numpys(name):
    from gpunn.storage.to_torch import apply_primitive

    grids = np.meshgrid(*[np.array([-9, -1, -1e-9, 0, 1e-9, 0.5, 2, 30])] * PRIMITIVES[name])
    with np.errstate(all="ignore"):
        expected = primitive(name)(*grids)
    found = apply_primitive(name, *map(torch.from_numpy, grids)).numpy()
    np.testing.assert_allclose(found, expected, rtol=1e-13, strict=True)


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("kind", NETWORKS)
def test_a_networks_module_predicts_the_same(kind, precision):
    net, rows = network(kind, precision), SIGNAL.astype(precision)
    assert_close(run(net.to_torch(), rows), net.predict(rows), TOLERANCE[precision])


@pytest.mark.parametrize("members", [0, 2])
@pytest.mark.parametrize("kind", ESTIMATORS)
def test_an_estimators_module_predicts_the_same(kind, members):
    model = estimator(kind, members, **ALL_LAYERS)
    for rows in (X, X.astype(np.float32)):
        assert_close(run(model.to_torch(), rows), outputs(model, rows), 1e-5)


def test_the_module_is_trainable_and_has_weights_of_its_own():
    net, random_state = network("all layers", "float64"), torch.get_rng_state()
    module, before, labels = net.to_torch(), net.predict(SIGNAL), SIGNAL.argmax(axis=1)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert sum(parameter.numel() for parameter in module.parameters()) == net._state.parameters.size
    logits = module[:-1](torch.from_numpy(SIGNAL))
    nn.functional.cross_entropy(logits, torch.from_numpy(labels)).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in module.parameters())
    first, ours = module[1].weight.grad.numpy(), net.backward(SIGNAL, labels).gradients[0][:, 1:]
    assert_close(first / np.abs(first).max(), ours / np.abs(ours).max())
    torch.optim.SGD(module.parameters(), 0.1).step()
    assert (run(module, SIGNAL) != before).all()
    assert (net.predict(SIGNAL) == before).all()
    assert (run(module.train(), SIGNAL) != run(module, SIGNAL)).any()  # dropout


@pytest.mark.parametrize(
    "function",
    [
        lambda u: (np.where(u > 0, u**1.5, 0), np.where(u > 0, 1.5 * u**0.5, 0)),
        lambda u: (abs(u) ** 1.5, 1.5 * np.sign(u) * abs(u) ** 0.5),
        lambda u: (np.where(u > 0, u * np.log(u), u), np.where(u > 0, np.log(u) + 1, 1)),
        lambda u: (np.where(u > 1, np.tanh(1 / u), u), np.where(u > 1, -1 / (u * np.cosh(1 / u)) ** 2, 1)),
        lambda u: (np.where(u < 0, np.expm1(u), u), np.where(u < 0, np.exp(u), 1)),
        lambda u: (1 / (1 + np.exp(-u)), 1 / (2 + 2 * np.cosh(u))),
    ],
)
def test_an_own_activation_has_its_derivatives_where_an_unused_value_is_not_finite(function):
    activation = gpunn.Activation(function)
    net = gpunn.Network.from_theta([[[0, 1]]] * 2, activation, "squared_error", precision="float64")
    u = torch.tensor([[-1000.0], [0], [-0.7], [0.4], [3], [1000]], dtype=torch.float64, requires_grad=True)
    (first,) = torch.autograd.grad(net.to_torch()(u).sum(), u, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), u)
    with np.errstate(all="ignore"):
        below, slope, above = (activation(u.detach().numpy() + step)[1] for step in (-1e-6, 0, 1e-6))
    assert_close(first.detach().numpy(), slope)
    assert_close(second[2:5].numpy(), (above - below)[2:5] / 2e-6, 1e-6)


def test_the_module_is_copied_and_loaded_without_gpunn(tmp_path):
    model = estimator("quantiles", 2, **ALL_LAYERS)
    module = copy.deepcopy(model.to_torch())
    assert_close(run(module.double(), X), model.predict(X), 1e-5)
    torch.save([module, torch.from_numpy(X), torch.from_numpy(model.predict(X))], tmp_path / "saved")
    code = """
        import sys, torch
        sys.modules["gpunn"] = None
        module, X, y = torch.load("saved", weights_only=False)
        print(torch.allclose(module(X), y, atol=1e-4))
    """
    assert run_python(code, cwd=tmp_path).strip() == "True"


def layers(*middle, end=()):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), *middle, nn.Linear(4, 2), *end).double().eval()


ACTIVATIONS = [nn.ReLU, nn.Sigmoid, nn.Tanh, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Softplus, nn.Mish]


@pytest.mark.parametrize(
    "module",
    [
        *(layers(activation(), end=[activation()]) for activation in ACTIVATIONS),
        layers(),
        layers(nn.Dropout(0.5), nn.ReLU(), nn.Identity(), end=[nn.Softmax(1)]),
        layers(
            nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 4, False), nn.LayerNorm(4, elementwise_affine=False))
        ),
        nn.Linear(3, 2).double(),
    ],
)
def test_from_torch_predicts_the_same(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += torch.linspace(-0.3, 0.5, parameter.numel()).view_as(parameter)
    assert_close(gpunn.from_torch(module, device="cpu").predict(SIGNAL), run(module, SIGNAL), 1e-12)


def test_a_module_of_logits_is_fine_tuned_and_goes_back():
    module = layers(nn.LayerNorm(4), nn.GELU(), nn.Dropout(0.25)).float()
    rows = SIGNAL.astype(np.float32)
    net = gpunn.from_torch(module, loss="cross_entropy", frozen_layers=1, device="cpu", engine="eager")
    assert net.precision == "float32"
    assert_close(net.predict(rows), run(nn.Sequential(module, nn.Softmax(1)), rows), 1e-6)
    net.fit(rows, (rows[:, 0] > 0) * 1, 2)
    back = net.to_torch()
    assert repr(back[:-1]) == repr(module)
    assert torch.equal(back[0].weight, module[0].weight)
    assert not torch.equal(back[4].weight, module[4].weight)


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked():
    module = layers()
    module[1].register_forward_hook(lambda layer, x, y: -y)
    return module


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (layers(nn.BatchNorm1d(4)), r"module\[1\], BatchNorm1d\(4.*It takes Linear"),
        (layers(nn.Sequential(nn.ReLU(), Doubled(4, 4))), r"module\[1\]\[1\], Doubled"),
        (layers(nn.LeakyReLU(0.2)), "negative_slope=0.01"),
        (layers(nn.GELU("tanh")), "approximate='none'"),
        (layers(nn.Softplus(threshold=1)), "threshold of 20"),
        (layers(nn.LayerNorm(4, 1e-3)), "eps=1e-05"),
        (layers(nn.ReLU(), nn.LayerNorm(4)), "before the activation"),
        (layers(nn.LayerNorm(4), nn.Linear(4, 4)), "only some hidden layers"),
        (layers(nn.ReLU(), nn.Tanh()), "one activation"),
        (layers(nn.Softmax(1)), "Softmax must be the last"),
        (layers(end=[nn.Softmax(0)]), "dim=-1"),
        (layers(end=[nn.Dropout()]), "Dropout after the last Linear"),
        (layers(nn.Linear(5, 4)), "before it has 4 units"),
        (nn.Sequential(nn.Flatten(), nn.Linear(3, 2)), "Flatten"),
        (nn.Sequential(nn.Dropout(), nn.Linear(3, 2)), "first layer must be a Linear"),
        (nn.Sequential(), "no Linear"),
        (hooked(), r"module\[1\], since its hooks"),
        (layers().state_dict(), "module is a OrderedDict"),
    ],
)
def test_from_torch_names_what_it_cannot_take(module, message):
    with pytest.raises(ValueError, match=message):
        gpunn.from_torch(module)


def test_pytorch_stays_optional():
    code = """
        import sys
        sys.modules["torch"] = None
        import gpunn
        for convert in (gpunn.Network([2, 2]).to_torch, lambda: gpunn.from_torch(None)):
            try:
                convert()
            except ImportError as error:
                print(error)
    """
    assert run_python(code).count("pip install torch") == 2


@pytest.mark.parametrize("kind", ["squared_error", "poisson", "two classes", "three classes"])
def test_a_standardised_model_comes_back_and_trains_on(kind):
    x = 1.7e9 + 100 * np.random.default_rng(0).normal(size=(60, 3))
    signal, small = (
        (x[:, 0] - 1.7e9) / 100,
        {"hidden_layer_sizes": 8, "max_iter": 3, "random_state": 0, "device": "cpu"},
    )
    if "classes" in kind:
        y = np.digitize(signal, [0] if kind == "two classes" else [-0.5, 0.5])
        model = gpunn.MLPClassifier(**small).fit(x, y)
    else:
        model = gpunn.MLPRegressor(kind, **small).fit(x, y := 1e6 + 1e4 * signal)
    net = gpunn.from_torch(pickle.loads(pickle.dumps(model.to_torch())), device="cpu")
    assert_close(net.predict(x), model.network_.predict(x), 1e-6)
    assert net.fit(x, y, 1).loss[0] < 3 * model.loss_


def test_frozen_layers_stay_frozen_both_ways():
    layers = [
        torch.nn.Linear(3, 4),
        torch.nn.Tanh(),
        torch.nn.Linear(4, 4),
        torch.nn.Tanh(),
        torch.nn.Linear(4, 1),
    ]
    module = torch.nn.Sequential(*layers)
    layers[2].requires_grad_(False)
    with pytest.raises(ValueError, match=r"Linear number 2 .* frozen_layers"):
        gpunn.from_torch(module)
    layers[0].requires_grad_(False)
    net = gpunn.from_torch(module)
    assert net.frozen_layers == 2
    assert [weights.requires_grad for weights in net.to_torch().parameters()] == [False] * 4 + [True] * 2
    assert gpunn.from_torch(module.requires_grad_(False)).frozen_layers == 0
