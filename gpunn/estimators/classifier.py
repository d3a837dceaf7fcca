"""`MLPClassifier`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.metaestimators import available_if

from gpunn.data.arrays import to_host
from gpunn.data.rows import Rows
from gpunn.estimators import labels
from gpunn.estimators.base import BaseMLP, is_stochastic
from gpunn.estimators.inputs import Problem, as_labels, read_y
from gpunn.estimators.predicting import Classifying
from gpunn.estimators.settings import Settings
from gpunn.layers.architecture import Architecture, Array
from gpunn.storage.skl2onnx_hook import known_to_skl2onnx


@known_to_skl2onnx
class MLPClassifier(Classifying, BaseMLP):
    """scikit-learn's `MLPClassifier`, with all its parameters and attributes, and these besides.

    class_weight : dict, "balanced" or None
    label_smoothing : float
        The share of each target that is spread evenly over the classes.
    standardize : bool
        Bring each feature to mean 0 and variance 1 inside the model.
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

    _kind = "MLPClassifier"
    loss = "log_loss"

    def __init__(
        self,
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
        class_weight: Mapping[Any, float] | str | None = None,
        label_smoothing: float = 0.0,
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
        if not (isinstance(self.class_weight, Mapping | None) or str(self.class_weight) == "balanced"):
            raise ValueError(
                f"class_weight={self.class_weight!r} is unknown. Use a dict, 'balanced' or None."
            )
        return super()._settings()

    def _architecture(self, sizes: tuple[int, ...], settings: Settings) -> Architecture:
        if not hasattr(self, "classes_"):
            raise ValueError("coefs_ was assigned to an unfitted classifier. Assign classes_ as well.")
        softmax = sizes[-1] > 1 and getattr(self, "out_activation_", "softmax") == "softmax"
        return Architecture(
            sizes, settings.activations, "cross_entropy" if softmax else "binary_cross_entropy"
        )

    def _read_y(self, y: Any, rows: int, name: str) -> Array:
        y = read_y(self, y, rows, name, numeric=False)
        return labels.check_indicators(y, name) if y.ndim == 2 else y

    def _adopt_targets(self, problem: Problem, continues_fit: bool) -> tuple[Rows, Rows | None]:
        rows, validation = problem.rows, problem.validation
        activation = "softmax" if rows.data.targets.ndim == 1 else "logistic"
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
            return rows, validation
        by_class = labels.class_weights(self.class_weight, self.classes_, rows)
        return labels.reweighed(rows, by_class), validation and labels.reweighed(validation, by_class)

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
