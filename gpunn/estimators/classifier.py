"""`MLPClassifier`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpunn import checks
from gpunn.data import labels
from gpunn.data.arrays import to_host
from gpunn.data.heads import Head
from gpunn.data.labels import Classes
from gpunn.estimators.estimator import known_to_skl2onnx
from gpunn.estimators.inputs import Problem, as_labels
from gpunn.estimators.predicting import Classifying
from gpunn.estimators.settings import Settings
from gpunn.estimators.streaming import StreamingMLP, is_stochastic
from gpunn.program.formulas.activations import Activation
from gpunn.program.layers.hash_grid import HashGrid
from gpunn.program.parameters import Array


@known_to_skl2onnx
class MLPClassifier(Classifying, StreamingMLP):
    """scikit-learn's `MLPClassifier`, with all its parameters and attributes, and more after `max_fun`.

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
    class_weight : dict, "balanced" or None
    label_smoothing : float
        The share of each target that is spread evenly over the classes.
    standardize : "auto" or bool
        Bring each feature to mean 0 and variance 1 for training; "auto" does so if the data is badly scaled.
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
        The second class's probability never falls (1), or never rises (-1), as such a column rises.
    device : "auto", "cpu", "cuda" or "cuda:N"
    precision : "float32", "float64", "tf32" or "bfloat16"
    engine : "auto", "eager", "compiled", "graph" or "fused"

    docs/scikit-learn.md lists every difference.
    """

    _kind = "MLPClassifier"
    loss = "log_loss"

    def __init__(
        self,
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
        class_weight: Mapping[Any, float] | str | None = None,
        label_smoothing: float = 0.0,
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
        labels.check_class_weight(self.class_weight)
        return super()._settings()

    def _head_with(self, outputs: int) -> Head:
        if not hasattr(self, "classes_"):
            raise ValueError("coefs_ was assigned to an unfitted classifier. Assign classes_ as well.")
        is_multilabel = outputs > 1 and getattr(self, "out_activation_", "softmax") != "softmax"
        return Classes.for_labels(np.arange(max(2, outputs)), is_multilabel, outputs=outputs)

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> tuple[Head, Problem]:
        rows, validation = problem.rows, problem.validation
        head = Classes.for_labels(problem.classes, rows.data.targets.shape[1:] > (1,))
        activation = head.output.name
        if not continues_fit:
            self.classes_, self._sparse_labels, self.out_activation_ = (
                problem.classes,
                problem.sparse_labels,
                activation,
            )
        elif (
            problem.classes.tolist() != np.asarray(self.classes_).tolist()
            or activation != self.out_activation_
        ):
            known, now = np.asarray(self.classes_).tolist(), problem.classes.tolist()
            is_subset = set(now) < set(known) and rows.data.targets.shape[1:] <= (1,)
            way_out = "partial_fit" if is_subset else "with_new_head(classes)"
            raise ValueError(
                "warm_start can only be used where `y` has the same classes, in the same form, as before: "
                f"{known[:20]}. It now has {now[:20]}. Use {way_out}, or warm_start=False."
            )
        if self.class_weight is None:
            return head, problem
        by_class = labels.class_weights(self.class_weight, self.classes_, rows)
        validation = validation and labels.reweighed(validation, by_class)
        return head, replace(problem, rows=labels.reweighed(rows, by_class), validation=validation)

    def _adopt_head(self, classes_or_outputs: Any) -> Head:
        classes, is_multilabel = classes_or_outputs, False
        if isinstance(classes, str) or not isinstance(classes, Iterable):
            classes = np.arange(checks.whole_number("classes_or_outputs", classes, 2, labels.MOST_CLASSES))
            is_multilabel = Classes.of(self._network()._state.architecture).is_multilabel
        self.classes_ = _read_classes(classes)
        checks.whole_number("The number of classes", len(self.classes_), 2)
        self._sparse_labels = self._sparse_labels and is_multilabel
        return Classes.for_labels(self.classes_, is_multilabel, self.missing_targets == "ignore")

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch on X and y. The first call names all the `classes` that any later one will have."""
        known = np.asarray(self.classes_) if self.__sklearn_is_fitted__() else None
        if classes is None and known is None:
            way_out = " It is the fourth argument, so pass it by name." if sample_weight is not None else ""
            raise ValueError(f"classes must be passed on the first call to partial_fit.{way_out}")
        if classes is not None:
            classes = _read_classes(classes)
            if known is not None and np.ndim(y) == 1 and classes.tolist() != known.tolist():
                raise ValueError(
                    f"classes={classes.tolist()[:20]} was {known.tolist()[:20]} at first. "
                    "Leave it out, or give the model other classes with with_new_head."
                )
        return self._partial_fit((X, y, sample_weight), classes if known is None else known)


def _read_classes(classes: Any) -> Array:
    return labels.distinct(
        as_labels(list(classes) if isinstance(classes, set) else to_host(classes)).ravel(), "classes"
    )
