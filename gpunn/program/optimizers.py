"""The optimizers: their settings beside their rule, which is a formula that every engine prints."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gpunn import checks
from gpunn.program.formulas.formula import Formula
from gpunn.program.monotonic import projected
from gpunn.program.ops import Plan, Setting, Update
from gpunn.program.parameters import Array
from gpunn.program.stack import Stack


def _keep_checked(optimizer: object, name: str, high: float = np.inf, closed: str = "left") -> None:
    value = checks.number(name, getattr(optimizer, name), 0, high, closed=closed)
    object.__setattr__(optimizer, name, value)  # as a plain float, which a model file can hold


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent with rate r and momentum μ.

    v ← μ v − r g, then Θ ← Θ + v, or with `nesterov` Θ ← Θ + μ v − r g.
    `weight_decay` λ first multiplies the weights, but not the biases, by 1 − r λ.

    learning_rate : float, r
    momentum : float from 0 to 1, μ
    nesterov : bool
    weight_decay : float, λ
    """

    learning_rate: float
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    _name: ClassVar[str] = "sgd"
    _moments: ClassVar[int] = 1
    _columns: ClassVar = Setting.MOMENTUM, Setting.LOOKAHEAD, Setting.NESTEROV

    def __post_init__(self) -> None:
        _keep_checked(self, "learning_rate", closed="neither")
        _keep_checked(self, "momentum", 1, "both")
        _keep_checked(self, "weight_decay")
        object.__setattr__(self, "nesterov", checks.flag("nesterov", self.nesterov))

    def _settings(self) -> dict[Setting, float]:
        return {
            Setting.MOMENTUM: self.momentum,
            Setting.NESTEROV: self.nesterov,
            Setting.LOOKAHEAD: self.momentum if self.nesterov else 1.0,
        }

    @staticmethod
    def _correction(settings: Array, steps: Array) -> Array:
        return 1.0

    @staticmethod
    def _rule(theta: Any, g: Any, moments: list[Any], descent: Any, settings: list[Any]) -> list[Any]:
        """The new Θ and moments. `descent` is −r."""
        (velocity,), (momentum, lookahead, nesterov) = moments, settings
        velocity = momentum * velocity + descent * g
        return [theta + lookahead * velocity + (nesterov * descent) * g, velocity]


@dataclass(frozen=True)
class Adam:
    """Adam (Kingma and Ba), and with `weight_decay` AdamW (Loshchilov and Hutter).

    m ← β₁ m + (1 − β₁) g and v ← β₂ v + (1 − β₂) g², then at step t
    Θ ← Θ − r · √(1 − β₂ᵗ) / (1 − β₁ᵗ) · m / (√v + ε).
    ε is added to the uncorrected root as in scikit-learn; PyTorch corrects the root first.
    `weight_decay` λ first multiplies the weights, but not the biases, by 1 − r λ.

    learning_rate : float, r
    beta_1, beta_2 : float, at least 0 and below 1
        The decay of the means m and v.
    epsilon : float, ε
    weight_decay : float, λ
    """

    learning_rate: float = 1e-3
    _: KW_ONLY
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    _name: ClassVar[str] = "adam"
    _moments: ClassVar[int] = 2
    _columns: ClassVar = Setting.MOMENTUM, Setting.FORGET_1, Setting.BETA_2, Setting.FORGET_2, Setting.EPSILON

    def __post_init__(self) -> None:
        _keep_checked(self, "learning_rate", closed="neither")
        _keep_checked(self, "beta_1", 1)
        _keep_checked(self, "beta_2", 1)
        _keep_checked(self, "epsilon", closed="neither")
        _keep_checked(self, "weight_decay")

    def _settings(self) -> dict[Setting, float]:
        values = self.beta_1, 1 - self.beta_1, self.beta_2, 1 - self.beta_2, self.epsilon
        return dict(zip(self._columns, values))

    @staticmethod
    def _correction(settings: Array, steps: Array) -> Array:
        """What the learning rate is multiplied by at each of these steps, (S, M)."""
        logs = np.log(np.maximum(settings[:, [Setting.MOMENTUM, Setting.BETA_2]].T, 1e-300))
        first, second = -np.expm1(np.maximum(steps * logs[:, None], -50))  # 1 − βᵗ, with no slow underflow
        return np.sqrt(second) / first

    @staticmethod
    def _rule(theta: Any, g: Any, moments: list[Any], descent: Any, settings: list[Any]) -> list[Any]:
        """The new Θ and moments. `descent` is −r with the correction."""
        (m, v), (beta_1, forget_1, beta_2, forget_2, epsilon) = moments, settings
        m = beta_1 * m + forget_1 * g
        v = beta_2 * v + forget_2 * (g * g)
        return [theta + descent * (m / (np.sqrt(v) + epsilon)), m, v]


Optimizer: TypeAlias = SGD | Adam
OPTIMIZERS: dict[str, type[Optimizer]] = {SGD._name: SGD, Adam._name: Adam}


def update_op(stack: Stack) -> Update:
    """Weight decay, the optimizer's rule and the moving average as one formula, less what no model uses."""
    decays = bool(stack.settings[:, Setting.WEIGHT_DECAY].any())
    has_rates = any(segment.rate != 1 for segment in stack.architecture.layout.segments)
    return _update_op(
        stack.optimizer,
        decays,
        has_rates,
        stack.averages,
        stack.penalised,
        stack.clipped,
        bool(stack.architecture.monotonic),
    )


@cache
def _update_op(
    name: str,
    decays: bool,
    has_rates: bool,
    averages: bool,
    penalised: bool,
    clipped: bool,
    keeps_signs: bool,
) -> Update:
    optimizer = OPTIMIZERS[name]
    count = optimizer._moments + keeps_signs + averages
    columns: tuple[Plan | Setting, ...] = Plan.STEP_SIZE, Plan.RATE, Plan.AVERAGE_WEIGHT, Setting.WEIGHT_DECAY
    columns += optimizer._columns

    def update(theta: Any, weight: Any, g: Any, factor: Any, *others: Any) -> list[Any]:
        moments = list(others[:count])
        step_size, rate, average_weight, weight_decay, *settings = others[count:]
        if has_rates:
            step_size, rate = factor * step_size, factor * rate
        if decays:
            theta = theta + (-rate * weight_decay) * weight
        theta, *moved = optimizer._rule(theta, g, moments[: optimizer._moments], -step_size, settings)
        if keeps_signs:  # they lie among the moments, so that no engine need know of them
            moved.append(signs := moments[optimizer._moments])
            theta = projected(theta, signs)
        if averages:
            moved.append((1 - average_weight) * moments[-1] + average_weight * theta)
        return [theta, *moved]

    return Update(Formula.trace(update, 4 + count + len(columns)), count, columns, penalised, clipped)
