"""Small data, and small models of it."""

import numpy as np
from sklearn.base import clone

from gpunn import MLPClassifier, MLPRegressor
from tests.support import problem

X, SIGNAL = problem(80, 4, 3, "huber")
LABELS, Y = (SIGNAL + np.array([1, 0, 0])).argmax(axis=1), SIGNAL[:, 0]
BASE = {
    "hidden_layer_sizes": 6,
    "batch_size": 32,
    "max_iter": 3,
    "random_state": 0,
    "precision": "float64",
    "device": "cpu",
}
ONE_PLAIN_STEP = {
    "solver": "sgd",
    "momentum": 0,
    "batch_size": 80,
    "max_iter": 1,
    "alpha": 0,
    "learning_rate_init": 0.1,
}


def classifier(**options):
    return MLPClassifier(**BASE | options)


def regressor(**options):
    return MLPRegressor(**BASE | options)


def flat(model):
    return np.concatenate([array.ravel() for array in model.coefs_ + model.intercepts_])


def start_of(model, y):
    return clone(model).set_params(learning_rate_init=1e-300, max_iter=1).fit(X, y)
