"""Small models with every kind of layer and output, for the exporters."""

import numpy as np

import gpunn
from gpunn.program.formulas.activations import ACTIVATIONS
from tests.support import problem

X, SIGNAL = problem(60, 4, 3, "huber")
X = X * [1, 10, 0.1, 1] + [0, 50, 0, -3]


@gpunn.Activation
def bent(u):
    slope = np.where(u > 0.5, 0.7, 1 / (1 + abs(u)) ** 2)
    return np.where(u > 0.5, 0.7 * (u - 0.5) + 1 / 3, u / (1 + abs(u))) * 0.3, slope * 0.3


@gpunn.Loss
def log_cosh(u, t):
    return np.logaddexp(u - t, t - u) - np.log(2), np.tanh(u - t)


ALL_LAYERS = {"embedding": 2, "layer_norm": True, "residual": True, "dropout": 0.2}
NETWORKS = {name: {"activation": name} for name in ACTIVATIONS} | {
    "own formulas": {"activation": bent, "loss": log_cosh},
    "embedding": {"embedding": 3},
    "layer norm": {"layer_norm": True, "activation": "tanh"},
    "residual": {"residual": True, "activation": ["relu", "silu"]},
    "all layers": ALL_LAYERS | {"activation": "mish"},
    "output activation": {"loss": "squared_error", "output_activation": "softplus"},
    "quantiles": {"loss": "quantile", "quantile": [0.5, 0.9, 0.1]},
    "poisson": {"loss": "poisson"},
    "labels": {"loss": "binary_cross_entropy"},
}


def network(kind, precision):
    """No parameter is left at its initial 0 or 1."""
    net = gpunn.Network([3, 5, 5, 3], random_state=0, precision=precision, device="cpu", **NETWORKS[kind])
    parameters = net._state.parameters
    parameters += np.random.default_rng(0).normal(0, 0.2, parameters.shape).astype(precision)
    return net


CLASSES = {
    "binary": SIGNAL[:, 0] > 0,
    "text": np.array(["=a", "né", "c"], object)[SIGNAL.argmax(axis=1)],
    "numbers": SIGNAL.argmax(axis=1) * 10,
    "multilabel": (SIGNAL > 0).astype(int),
}
TARGETS = {"squared_error": SIGNAL * 30 + 7, "poisson": np.exp(SIGNAL[:, 0] + 3), "quantile": SIGNAL[:, 0]}
ESTIMATORS = [*CLASSES, *TARGETS, "quantiles"]


def estimator(kind, members=0, **options):
    options |= {"hidden_layer_sizes": (5, 5), "max_iter": 3, "random_state": 0, "learning_rate_init": 0.05}
    options |= {"standardize": True, "device": "cpu", "engine": "eager"}
    if kind == "quantiles":
        kind, options["quantile"] = "quantile", [0.51, 0.49, 0.5]
    model = gpunn.MLPClassifier(**options) if kind in CLASSES else gpunn.MLPRegressor(kind, **options)
    if members:
        ensemble = gpunn.MLPEnsembleClassifier if kind in CLASSES else gpunn.MLPEnsembleRegressor
        model = ensemble(model.set_params(early_stopping=True), members)
    return model.fit(X, (CLASSES | TARGETS)[kind])


def outputs(model, rows):
    return getattr(model, "predict_proba", model.predict)(rows)
