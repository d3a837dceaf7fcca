"""`MLPRegressor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpunn import checks
from gpunn.data.reading import check_finite, check_target_range
from gpunn.data.rows import Rows
from gpunn.engines.device import weight_type
from gpunn.estimators.base import BaseMLP, is_stochastic
from gpunn.estimators.inputs import Problem, read_y
from gpunn.estimators.predicting import Regressing
from gpunn.estimators.settings import Settings
from gpunn.formulas.losses import loss_parameter
from gpunn.layers.architecture import Architecture, Array
from gpunn.storage.skl2onnx_hook import known_to_skl2onnx

_LOSSES = ("squared_error", "poisson", "absolute_error", "huber", "quantile")


@known_to_skl2onnx
class MLPRegressor(Regressing, BaseMLP):
    """scikit-learn's `MLPRegressor`, with all its parameters and attributes, and these besides.

    `loss` may also be "absolute_error", "huber" or "quantile". The squared error is halved, as there.

    quantile : float
        The quantile that loss="quantile" estimates.
    huber_delta : float
        The error past which loss="huber" is linear; with `standardize`, in standard deviations.
    standardize : bool
        Bring each feature and target to mean 0 and variance 1 inside the model.
    dropout : float, or one for each hidden layer
    weight_decay : float
        Decoupled from the gradient, as in AdamW; `alpha` is the L2 penalty.
    max_grad_norm : float or None
        A batch's gradient is scaled down to at most this norm.
    monitor : "score" or "loss"
        What `early_stopping` watches on the validation rows.
    max_time : float or None
        Seconds of training after which the fit ends.
    device : "auto", "cpu", "cuda" or "cuda:N"
    precision : "float32", "float64", "tf32" or "bfloat16"
    engine : "auto", "eager", "compiled", "graph" or "fused"

    `activation` may also be "leaky_relu", "gelu" or "silu", or one for each hidden layer, and
    `learning_rate` may be "cosine". docs/scikit-learn.md lists every difference.
    """

    _kind = "MLPRegressor"

    def __init__(
        self,
        loss: str = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str | Sequence[str] = "relu",
        *,
        solver: str = "adam",
        alpha: float = 0.0001,
        batch_size: int | str = "auto",
        learning_rate: str = "constant",
        learning_rate_init: float = 0.001,
        power_t: float = 0.5,
        max_iter: int = 200,
        shuffle: bool = True,
        random_state: Any = None,
        tol: float = 1e-4,
        verbose: bool | int = False,
        warm_start: bool = False,
        momentum: float = 0.9,
        nesterovs_momentum: bool = True,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        n_iter_no_change: float = 10,
        max_fun: int = 15000,
        quantile: float = 0.5,
        huber_delta: float = 1.0,
        dropout: float | Sequence[float] = 0.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        standardize: bool = False,
        monitor: str = "score",
        max_time: float | None = None,
        device: str = "auto",
        precision: str = "float32",
        engine: str = "auto",
    ) -> None:
        self._keep_parameters(locals())

    def _settings(self) -> Settings:
        if isinstance(self.loss, tuple | list | int):
            raise ValueError(
                f"loss={self.loss!r} looks like the layers' sizes, but the first parameter is the loss. "
                f"Write MLPRegressor(hidden_layer_sizes={self.loss!r})."
            )
        checks.one_of("loss", self.loss, _LOSSES)
        loss_parameter(self.loss, self.quantile, self.huber_delta)
        return super()._settings()

    def _architecture(self, sizes: tuple[int, ...], settings: Settings) -> Architecture:
        loss = "half_squared_error" if self.loss == "squared_error" else self.loss
        return Architecture(
            sizes, settings.activations, loss, loss_parameter(loss, self.quantile, self.huber_delta)
        )

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        y = read_y(self, y, rows, name, numeric=True)
        check_finite(name, y, weight_type(self.precision))
        return y.reshape(rows, -1)

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> tuple[Rows, Rows | None]:
        for name, rows in (("y", problem.rows), ("y_val", problem.validation)):
            if rows:
                check_target_range(name, rows.data.targets, self.loss)
        scaling = self._network()._state.target_scaling if continues_fit else None
        if self.loss == "poisson" and scaling is not None and scaling[0].any():
            raise ValueError(
                "loss='poisson' cannot go on from a fit on centred targets. Use warm_start=False."
            )
        return problem.rows, problem.validation

    def _target_scaling(self, rows: Rows) -> Array:
        scaling = rows.moments(rows.data.targets).standardising()
        if self.loss != "poisson":
            return scaling
        mean = scaling[0]  # counts must stay positive, so they are only brought to a mean of 1
        return np.stack([np.zeros_like(mean), 1 / np.where(mean > 0, mean, 1)])

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on X and y."""
        return self._partial_fit((X, y, sample_weight), None)
