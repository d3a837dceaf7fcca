"""`MLPRegressor`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from sklearn.utils.metaestimators import available_if

from gpunn import checks
from gpunn.data.gradients import with_gradients
from gpunn.data.heads import Head, Quantities
from gpunn.engines.device import weight_type
from gpunn.estimators.estimator import known_to_skl2onnx
from gpunn.estimators.inputs import Problem
from gpunn.estimators.model import Given
from gpunn.estimators.network_options import read_loss
from gpunn.estimators.predicting import Regressing
from gpunn.estimators.settings import Settings
from gpunn.estimators.streaming import StreamingMLP, is_stochastic
from gpunn.program.formulas.activations import Activation, read_activation
from gpunn.program.formulas.losses import LOSSES, loss_parameter, objective_of
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.layers.hash_grid import HashGrid
from gpunn.program.parameters import Array
from gpunn.training.ensemble import Ensemble, check_has_spread


@known_to_skl2onnx
class MLPRegressor(Regressing, StreamingMLP):
    """scikit-learn's `MLPRegressor`, with all its parameters and attributes, and more after `max_fun`.

    loss : name, Loss or RowLoss
        "squared_error", which is halved as in scikit-learn, "absolute_error", "huber", "quantile", "poisson",
        "gamma", "tweedie", or "gaussian", which also learns each prediction's standard deviation.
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
        The error past which loss="huber" is linear; with standardize=True, in standard deviations.
    tweedie_power : float, between 1 and 2
        loss="tweedie" takes the variance to grow as this power of the mean.
    standardize : "auto" or bool
        Train on features and targets of mean 0 and variance 1; "auto" does so if the data is badly scaled.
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
        Periodic features with learned frequencies, so many for each feature, which the first layer also sees.
    embedding_scale : float
        The standard deviation of their initial frequencies.
    encoding : HashGrid or None
        Learned features of 1 to 4 coordinates, which the first layer sees in their place.
    sine_frequency : float or None
        With activation="sine", SIREN's initial weights for this ω₀, such as 30.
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
    monotonic_cst : dict from columns to 1 or -1, one sign for each column, or None
        The prediction never falls (1), or never rises (-1), as such a column rises.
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
        tweedie_power: float = 1.5,
        dropout: float | Sequence[float] = 0.0,
        weight_decay: float = 0.0,
        max_grad_norm: float | None = None,
        standardize: bool | str = "auto",
        monitor: str = "score",
        max_time: float | None = None,
        embedding: int = 0,
        embedding_scale: float = 0.3,
        encoding: HashGrid | None = None,
        sine_frequency: float | None = None,
        layer_norm: bool = False,
        residual: bool = False,
        frozen_layers: int = 0,
        weight_averaging: float = 0.0,
        missing_targets: str = "error",
        monotonic_cst: Mapping[Any, int] | Sequence[int] | None = None,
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
        loss_parameter(self.loss, self.quantile, self.huber_delta, self.tweedie_power)
        return super()._settings()

    def _head_for(self, columns: int) -> Head:
        parameter = loss_parameter(self.loss, self.quantile, self.huber_delta, self.tweedie_power)
        own = self.output_activation and read_activation("output_activation", self.output_activation)
        ignores_missing = self.missing_targets == "ignore"
        return Quantities.named(
            self.loss, parameter, columns, output_activation=own, ignores_missing=ignores_missing
        )

    def _head_with(self, outputs: int) -> Head:
        return replace(self._head_for(objective_of(self.loss).blocks[1]), outputs=outputs)

    def _read(self, given: Given, continues_fit: bool, classes: Array = None) -> Problem:
        problem = super()._read(given, continues_fit, classes)
        if given.derivatives[0] is not None:
            head, dtype = self._head_for(problem.rows.data.targets.shape[1]), weight_type(self.precision)
            problem.rows = with_gradients(problem.rows, head, given.derivatives, given.training[2], dtype)
        return problem

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> tuple[Head, Problem]:
        columns, stream = problem.rows.data.targets.shape[1], self._stream
        head = stream.head if stream and stream.head.targets == columns else self._head_for(columns)
        for name, rows in (("y", problem.rows), ("y_val", problem.validation)):
            if rows:
                head.check_range(name, rows.data.targets)
        return head, problem

    def _adopt_head(self, classes_or_outputs: Any) -> Head:
        count = checks.whole_number("classes_or_outputs", classes_or_outputs)
        return head if (head := self._head_with(2 * count)).has_spread else self._head_with(count)

    def predict(self, X: Any, *, return_std: bool = False) -> Any:
        """The targets: (rows,) for one, else (rows, targets).

        With loss="gaussian" and `return_std`, also their standard deviations, in the same shape.
        """
        if not return_std:
            return super().predict(X)
        check_has_spread(self._ensemble().head, ", or an MLPEnsembleRegressor")
        return tuple(self._map(X, Ensemble.with_spread).swapaxes(0, 1))

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
    ) -> Self:
        """One epoch on X and y, and on any `y_gradients` as in `fit`."""
        return self._partial_fit((X, y, sample_weight), None, derivatives=(y_gradients, gradient_weight))
