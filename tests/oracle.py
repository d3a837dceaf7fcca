"""The mathematics written again, row by row and with nothing from gpunn."""

import math

import numpy as np

ACTIVATIONS = {
    "relu": lambda u: max(u, 0.0),
    "sigmoid": lambda u: 1 / (1 + math.exp(-u)),
    "tanh": math.tanh,
    "identity": lambda u: u,
    "leaky_relu": lambda u: u if u >= 0 else u / 100,
    "gelu": lambda u: u * (1 + math.erf(u / math.sqrt(2))) / 2,
    "silu": lambda u: u / (1 + math.exp(-u)),
    "elu": lambda u: u if u > 0 else math.exp(u) - 1,
    "softplus": lambda u: math.log(1 + math.exp(u)),
    "mish": lambda u: u * math.tanh(math.log(1 + math.exp(u))),
    "sine": math.sin,
}
OUTPUTS = {
    "cross_entropy": lambda u: np.exp(u) / np.exp(u).sum(),
    "binary_cross_entropy": lambda u: 1 / (1 + np.exp(-u)),
    "poisson": np.exp,
    "gamma": np.exp,
    "tweedie": np.exp,
}
LOSSES = {
    "squared_error": lambda y, t: (y - t) ** 2,
    "half_squared_error": lambda y, t: (y - t) ** 2 / 2,
    "cross_entropy": lambda y, t: -t * math.log(y),
    "binary_cross_entropy": lambda y, t: -t * math.log(y) - (1 - t) * math.log(1 - y),
    "poisson": lambda y, t: t * math.log(t / y) - t + y,
    "gamma": lambda y, t: t / y - math.log(t / y) - 1,
    "tweedie": lambda y, t: -4 * t**0.5 + 2 * t / y**0.5 + 2 * y**0.5,
    "absolute_error": lambda y, t: abs(y - t),
    "huber": lambda y, t: (y - t) ** 2 / 2 if abs(y - t) <= 1 else abs(y - t) - 0.5,
    "quantile": lambda y, t: 0.3 * (t - y) if t > y else 0.7 * (y - t),
}


def predict(theta, activation, loss, x):
    for matrix in theta[:-1]:
        x = [ACTIVATIONS[activation](u) for u in matrix @ [1, *x]]
    return OUTPUTS.get(loss, lambda u: u)(theta[-1] @ [1, *x])


def mean_loss(theta, activation, loss, X, T):
    return np.mean([sum(map(LOSSES[loss], predict(theta, activation, loss, x), t)) for x, t in zip(X, T)])


def gradients(theta, *arguments, step=1e-6):
    theta = [matrix.copy() for matrix in theta]
    result = [np.zeros_like(matrix) for matrix in theta]
    for matrix, gradient in zip(theta, result):
        for place, value in np.ndenumerate(matrix.copy()):
            for sign in (1, -1):
                matrix[place] = value + sign * step
                gradient[place] += sign * mean_loss(theta, *arguments) / (2 * step)
            matrix[place] = value
    return result
