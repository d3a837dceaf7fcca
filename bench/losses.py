"""Two fits that need more than a loss on each output, on the hidden layers of the usual workloads.

gaussian     the mean and the standard deviation of one target, with ReLU
derivatives  one target and its derivative by every feature, with tanh

The peers run as in the row "train": only their loss differs. Their y holds the target, then its derivatives.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from bench.contenders import Contender
from bench.contenders.estimators import Gpunn, require
from bench.trials import Job, Trial, training_speed
from bench.workloads import Array, Workload


def data(workload: Workload) -> tuple[Array, Array, Array]:
    """X, a target whose noise depends on X, and the derivatives of its mean."""
    rng, features = np.random.default_rng(0), workload.layers[0]
    X = rng.standard_normal((workload.rows, features), dtype=np.float32)
    directions = rng.standard_normal((2, features)) / np.sqrt(features)
    a, b = directions @ X.T
    y = a + np.sin(2 * b) / 2 + 0.1 * (1 + np.tanh(a) / 2) * rng.standard_normal(workload.rows)
    gradients = directions[0] + np.cos(2 * b)[:, None] * directions[1]
    return X, y.astype(np.float32), gradients.astype(np.float32)


class _Gpunn(Gpunn):
    def __init__(self, job: Job, workload: Workload, X: Array, y: Array, gradients: Array) -> None:
        super().__init__(workload, X, y, job.device, job.variant)
        require(self.kind.fit, "y_gradients")
        if gradients is not None and job.device == "cuda":
            import cupy

            gradients = cupy.asarray(gradients)
        self.gradients = gradients

    def fit(self, epochs: int) -> None:
        options = {"loss": "gaussian"} if self.gradients is None else {"activation": "tanh"}
        self.model = self.estimator(epochs).set_params(**options)
        self.model.fit(self.X, self.y, y_gradients=self.gradients)
        self.synchronize()
        self.models, self.note = [self.model], self.model.engine_


def _jax(job: Job, workload: Workload, X: Array, y: Array) -> Contender:
    import jax
    import jax.numpy as jnp

    from bench.contenders.with_jax import Jax

    class Gaussian(Jax):
        def _loss(self, weights: list[Array], X: Array, y: Array, step: Array = None) -> Array:
            mean, log_sd = self._forward(weights, X).T
            return jnp.mean(((mean - y) * jnp.exp(-log_sd)) ** 2 / 2 + log_sd)

        def outcome(self, rows: int) -> Array:
            return np.asarray(self._forward(self.weights, self.X[:rows]))[:, 0]

    class Derivatives(Jax):
        def _forward(self, weights: list[Array], h: Array, step: Array = None) -> Array:
            for i in range(0, len(weights), 2):
                h = self._affine(jnp.tanh(h) if i else h, *weights[i : i + 2])
            return h

        def _loss(self, weights: list[Array], X: Array, y: Array, step: Array = None) -> Array:
            u, pull_back = jax.vjp(lambda X: self._forward(weights, X), X)
            (slopes,) = pull_back(jnp.ones_like(u))
            return (jnp.sum((u - y[:, :1]) ** 2) / 2 + jnp.sum((slopes - y[:, 1:]) ** 2)) / len(y)

    return (Gaussian if job.row == "gaussian" else Derivatives)(workload, X, y, job.device)


def _torch(job: Job, workload: Workload, X: Array, y: Array) -> Contender:
    import torch
    from torch.nn import functional

    from bench.contenders.with_torch import Torch

    class Gaussian(Torch):
        def _loss(self, weights: list[Array], rows: Array) -> Array:
            mean, log_sd = self._forward(weights, functional.embedding(rows, self.X)).unbind(1)
            return (((mean - self.y.take(rows)) * torch.exp(-log_sd)) ** 2 / 2 + log_sd).mean()

        def outcome(self, rows: int) -> Array:
            return self._forward(self.weights, self.X[:rows])[:, 0].detach().cpu().numpy()

    class Derivatives(Torch):
        def _forward(self, weights: list[Array], h: Array, training: bool = False) -> Array:
            for i in range(0, len(weights), 2):
                h = torch.addmm(weights[i + 1], h.tanh() if i else h, weights[i])
            return h

        def _loss(self, weights: list[Array], rows: Array) -> Array:
            X, y = functional.embedding(rows, self.X), functional.embedding(rows, self.y)
            if job.variant == "compile":  # which cannot trace torch.autograd.grad
                both: Any = torch.func.vjp(lambda X: self._forward(weights, X), X)
                u, (slopes,) = both[0], both[1](torch.ones_like(both[0]))
            else:
                u = self._forward(weights, X.requires_grad_())
                (slopes,) = torch.autograd.grad(u.sum(), X, create_graph=True)
            return ((u - y[:, :1]).square().sum() / 2 + (slopes - y[:, 1:]).square().sum()) / len(y)

    return (Gaussian if job.row == "gaussian" else Derivatives)(workload, X, y, job.device, job.variant)


def trial(job: Job) -> Trial:
    workload, is_gaussian = job.shape(), job.row == "gaussian"
    workload = replace(workload, layers=(*workload.layers[:-1], 1))
    X, y, gradients = data(workload)
    if peer := {"jax": _jax, "torch": _torch}.get(job.contender.partition("-")[0]):
        workload = replace(workload, layers=(*workload.layers[:-1], 1 + is_gaussian))
        contender = peer(job, workload, X, y if is_gaussian else np.c_[y, gradients])
    else:
        contender = _Gpunn(job, workload, X, y, None if is_gaussian else gradients)
    yield from training_speed(job, contender, y)
