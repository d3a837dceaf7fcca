"""The optimizers: their settings beside their rule. The CUDA twins are in kernels/optimizers.cuh."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, TypeAlias

import numpy as np

from gpunn import checks
from gpunn.engines.numpy.calls import Calls
from gpunn.engines.ops import Setting
from gpunn.layers.architecture import Array


def _keep_checked(optimizer: object, name: str, high: float = np.inf, closed: str = "left") -> None:
    value = checks.number(name, getattr(optimizer, name), 0, high, closed=closed)
    object.__setattr__(optimizer, name, value)  # as a plain float, which a model file can hold


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent with rate r and momentum μ.

    v ← μ v − r g, then Θ ← Θ + v, or with `nesterov` Θ ← Θ + μ v − r g.
    `weight_decay` λ first multiplies the weights, but not the biases, by 1 − r λ.
    """

    learning_rate: float
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    _name: ClassVar[str] = "sgd"
    _moments: ClassVar[int] = 1

    def __post_init__(self) -> None:
        _keep_checked(self, "learning_rate", closed="neither")
        _keep_checked(self, "momentum", 1, "both")
        _keep_checked(self, "weight_decay")
        object.__setattr__(self, "nesterov", checks.flag("nesterov", self.nesterov))

    def _settings(self) -> dict[Setting, float]:
        return {Setting.MOMENTUM: self.momentum, Setting.NESTEROV: self.nesterov}

    @staticmethod
    def _correction(settings: Array, steps: Array) -> Array:
        return 1.0

    @staticmethod
    def _record(do: Calls, theta: Array, g: Array, moments: Array, settings: Array, descent: Array) -> None:
        """`descent` is −r."""
        momentum, velocity = float(settings[Setting.MOMENTUM]), moments[0]
        do.scale(velocity, momentum)
        do.add_multiple(velocity, descent, g)
        do.add_multiple(theta, momentum if settings[Setting.NESTEROV] else 1.0, velocity)
        if settings[Setting.NESTEROV]:
            do.add_multiple(theta, descent, g)


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba), and with `weight_decay` AdamW (Loshchilov and Hutter).

    m ← β₁ m + (1 − β₁) g and v ← β₂ v + (1 − β₂) g², then at step t
    Θ ← Θ − r · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε).
    ε is added to the uncorrected root as in scikit-learn; PyTorch corrects the root first.
    `weight_decay` λ first multiplies the weights, but not the biases, by 1 − r λ.
    """

    learning_rate: float = 1e-3
    _: KW_ONLY
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    _name: ClassVar[str] = "adam"
    _moments: ClassVar[int] = 2

    def __post_init__(self) -> None:
        _keep_checked(self, "learning_rate", closed="neither")
        _keep_checked(self, "beta_1", 1)
        _keep_checked(self, "beta_2", 1)
        _keep_checked(self, "epsilon", closed="neither")
        _keep_checked(self, "weight_decay")

    def _settings(self) -> dict[Setting, float]:
        return {Setting.MOMENTUM: self.beta_1, Setting.BETA_2: self.beta_2, Setting.EPSILON: self.epsilon}

    @staticmethod
    def _correction(settings: Array, steps: Array) -> Array:
        """What the learning rate is multiplied by at each of these steps, (S, M)."""
        logs = np.log(np.maximum(settings[:, [Setting.MOMENTUM, Setting.BETA_2]].T, 1e-300))
        first, second = -np.expm1(np.maximum(steps * logs[:, None], -50))  # 1 − βᵗ, with no slow underflow
        return np.sqrt(second) / first

    @staticmethod
    def _record(do: Calls, theta: Array, g: Array, moments: Array, settings: Array, descent: Array) -> None:
        """`descent` is −r with the correction. Overwrites g."""
        beta_1, beta_2 = float(settings[Setting.MOMENTUM]), float(settings[Setting.BETA_2])
        m, v = moments
        do.scale(m, beta_1)
        do.add_multiple(m, 1 - beta_1, g)
        do.scale(v, beta_2)
        do.add_multiple(v, 1 - beta_2, do(np.square, g, out=g))
        do(np.add, do(np.sqrt, v, out=g), float(settings[Setting.EPSILON]), out=g)
        do.add_multiple(theta, descent, do(np.divide, m, g, out=g))


Optimizer: TypeAlias = SGD | Adam
OPTIMIZERS: dict[str, type[Optimizer]] = {SGD._name: SGD, Adam._name: Adam}
