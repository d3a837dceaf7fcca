"""`MLPRegressor`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpunn import checks
from gpunn.data.rows import Rows
from gpunn.data.targets import check_target_range, check_targets_finite, empty_rows
from gpunn.design import read_loss
from gpunn.engines.device import weight_type
from gpunn.estimators.base import BaseMLP, is_stochastic
from gpunn.estimators.inputs import Problem, read_y
from gpunn.estimators.predicting import Regressing
from gpunn.estimators.settings import Settings
from gpunn.formulas.activations import Activation
from gpunn.formulas.losses import LOSSES, Loss, loss_parameter, objective_of
from gpunn.formulas.outputs import EXP
from gpunn.layers.architecture import Architecture, Array
from gpunn.storage.skl2onnx_hook import known_to_skl2onnx


@known_to_skl2onnx
class MLPRegressor(Regressing, BaseMLP):
    """scikit-learn's `MLPRegressor`, with all its parameters and attributes, and more after `max_fun`.

    loss : "squared_error", "absolute_error", "huber", "quantile", "poisson" or a Loss
        The squared error is halved, as there.
    hidden_layer_sizes : int, or one for each hidden layer
    activation : name or Activation, or one for each hidden layer
        "relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh", "logistic", "sine"
        or "identity".
    solver : "adam", "sgd" or "lbfgs"
    alpha : float
        The strength of the L2 penalty.
    batch_size : int, or "auto" for 200
    learning_rate : "constant" or "cosine"; for SGD also "invscaling" or "adaptive"
    learning_rate_init : float
    power_t : float
        The exponent of "invscaling".
    max_iter : int
        The most epochs, or iterations of L-BFGS.
    shuffle : bool
    random_state : int, a NumPy generator or None
    tol, n_iter_no_change : float, int
        The fit ends once it has gained less than `tol` for more than so many epochs running.
    verbose : bool
    warm_start : bool
        `fit` goes on from the fitted weights.
    momentum, nesterovs_momentum : float, bool
        For SGD.
    early_stopping, validation_fraction : bool, float
        Hold out that share of the rows, stop by them, and keep the best epoch.
    beta_1, beta_2, epsilon : float
        For Adam.
    max_fun : int
        The most evaluations of the loss by L-BFGS.
    output_activation : name, Activation or None
        Bounds the predictions, so `standardize` then leaves the targets as they are.
    quantile : float, or a list of them
        What loss="quantile" estimates. A list gives one output each, which never cross.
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
    embedding : int
        Learned waves for each feature, which the first layer sees beside the feature.
    embedding_scale : float
        The standard deviation of their initial frequencies.
    layer_norm : bool
        Normalise each hidden layer over its units, before the activation.
    residual : bool
        Add a hidden layer's input to its output, where the hidden layer below is as wide.
    frozen_layers : int
        The first so many of `coefs_` and `intercepts_` do not train.
    weight_averaging : float
        A decay such as 0.99: validation and the fitted model use the weights' moving average.
    missing_targets : "error" or "ignore"
        With "ignore", a NaN in y adds nothing to the loss or the score, and a row of NaN has weight 0.
    device : "auto", "cpu", "cuda" or "cuda:N"
    precision : "float32", "float64", "tf32" or "bfloat16"
    engine : "auto", "eager", "compiled", "graph" or "fused"

    docs/scikit-learn.md lists every difference.
    """

    _kind = "MLPRegressor"

    def __init__(
        self,
        loss: str | Loss = "squared_error",
        hidden_layer_sizes: int | Sequence[int] = (100,),
        activation: str | Activation | Sequence[str | Activation] = "relu",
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
        output_activation: str | Activation | None = None,
        quantile: float | Sequence[float] = 0.5,
        huber_delta: float = 1.0,
        dropout: float | Sequence[float] = 0.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        standardize: bool = False,
        monitor: str = "score",
        max_time: float | None = None,
        embedding: int = 0,
        embedding_scale: float = 0.3,
        layer_norm: bool = False,
        residual: bool = False,
        frozen_layers: int = 0,
        weight_averaging: float = 0.0,
        missing_targets: str = "error",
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
        names = [name for name, objective in LOSSES.items() if not objective.classifies]
        read_loss(self.loss, [name for name in names if name != "half_squared_error"])
        loss_parameter(self.loss, self.quantile, self.huber_delta)
        return super()._settings()

    def _architecture(self, sizes: tuple[int, ...], settings: Settings) -> Architecture:
        loss = "half_squared_error" if self.loss == "squared_error" else self.loss
        return settings.design.architecture(
            sizes, loss, loss_parameter(loss, self.quantile, self.huber_delta)
        )

    def _read_y(self, y: Any, rows: int, name: str) -> tuple[Array, Array]:
        y = read_y(self, y, rows, name, numeric=True)
        check_targets_finite(name, y, weight_type(self.precision), self._ignores_missing)
        return y.reshape(rows, -1), empty_rows(y) if self._ignores_missing else None

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> Problem:
        for name, rows in (("y", problem.rows), ("y_val", problem.validation)):
            if rows:
                check_target_range(name, rows.data.targets, self.loss)
        scaling = self._network()._state.target_scaling if continues_fit else None
        if self._needs_positive_targets and scaling is not None and scaling[0].any():
            raise ValueError(
                f"loss={self.loss!r} cannot go on from a fit on centred targets. Use warm_start=False."
            )
        quantiles = self.loss == "quantile" and loss_parameter(self.loss, self.quantile, self.huber_delta)
        if not isinstance(quantiles, tuple):
            return problem
        if problem.outputs > 1:
            raise ValueError(
                f"quantile={list(quantiles)} needs one column of y, not {problem.outputs}. "
                "Fit a model for each column, or give one quantile."
            )
        return problem.with_targets_repeated(len(quantiles))

    @property
    def _needs_positive_targets(self) -> bool:
        return objective_of(self.loss).output is EXP

    def _target_scaling(self, rows: Rows) -> Array:
        if self.output_activation is not None:
            return None
        scaling = rows.moments(rows.data.targets).standardising()
        if not self._needs_positive_targets:
            return scaling
        mean = scaling[0]  # counts are only brought to a mean of 1
        return np.stack([np.zeros_like(mean), 1 / np.where(mean > 0, mean, 1)])

    def _adopt_head(self, classes_or_outputs: Any) -> int:
        return checks.whole_number("classes_or_outputs", classes_or_outputs)

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on X and y."""
        return self._partial_fit((X, y, sample_weight), None)
