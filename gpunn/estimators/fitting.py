"""`fit` and `resume`, whose keywords are the same for one estimator and for an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpunn.errors import warn
from gpunn.estimators import labels
from gpunn.estimators.estimator import Estimator
from gpunn.estimators.inputs import read_X
from gpunn.inference import inspection
from gpunn.layers.architecture import Array
from gpunn.model import FitOptions, Given, fit_model
from gpunn.storage.files import PathLike
from gpunn.training.fit import ModelFit
from gpunn.training.ranks import Ranks


class MLPEstimator(Estimator):
    """One MLP or an ensemble. Subclasses make the fits, and have the other methods of `Trainable`."""

    _checkpoint: tuple[str, float] | None = None
    _fitted_with: dict[str, Any] = {}  # noqa: RUF012  (the parameters that the latest run took in)

    def _begin_fits(self, given: Given) -> Sequence[ModelFit]:
        raise NotImplementedError

    def _resume_fits(self, given: Given) -> Sequence[ModelFit]:
        raise NotImplementedError

    def _watched_parameters(self) -> dict[str, Any]:
        return self._parameters()

    def _remember_parameters(self) -> None:
        self._fitted_with = self._watched_parameters()

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Self], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float = 60.0,
        comm: Any = None,
    ) -> Self:
        """Train on X and y. If that fails, the estimator stays as it was.

        X_val and y_val are scored after each epoch, and with `early_stopping` take the place of the split.
        `callback(estimator)` runs after each epoch and stops the fit by returning True. `checkpoint` names
        a file for `resume`. With `comm`, an MPI communicator, X and y are this process's share.
        """
        given = Given((X, y, sample_weight), (X_val, y_val, sample_weight_val), Ranks(comm))
        fit_model(self, given, self._begin_fits, FitOptions(callback, checkpoint, checkpoint_interval))
        return self

    def resume(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Self], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float | None = None,
        comm: Any = None,
    ) -> Self:
        """Finish the fit that a loaded checkpoint was in, given the same data, saving to the same file.

        What `set_params` has changed since takes effect, or is refused if it is fixed for the whole run.
        """
        given = Given((X, y, sample_weight), (X_val, y_val, sample_weight_val), Ranks(comm))
        options = FitOptions(callback, checkpoint, checkpoint_interval, resumes=True)
        fit_model(self, given, self._resume_fits, options)
        return self

    def to_torch(self) -> Any:
        """A PyTorch module in `eval()` mode, with copies of the weights and the scaling.

        It gives what `predict_proba` does, or for a regressor what `predict` does.
        """
        from gpunn.storage.to_torch import to_torch

        return to_torch(self._predictor()[0].states, as_estimator=True)

    def input_gradients(self, X: Any) -> Array:
        """The derivative of `predict`, or of `predict_proba`, by each feature.

        (rows, features) for one output or for the second of two classes; else (rows, outputs, features).
        """
        (predictor, device), X = self._predictor(), read_X(self, X, reset=False)
        gradients = inspection.input_gradients(predictor, predictor.device_for(device, X), X)
        return gradients[:, 0] if gradients.shape[1] == 1 else gradients


def warn_if_unconverged(fits: Sequence[ModelFit]) -> None:
    """A cosine schedule is meant to run to its end, so that is no cause."""
    late = [
        f for f in fits if f.run.ended in ("epochs", "stalled") and f.hyperparameters.schedule != "cosine"
    ]
    if not late:
        return
    hyper, state = late[0].hyperparameters, late[0].state
    cause, cures = f"Maximum iterations ({hyper.epochs}) reached", ["max_iter"]
    if hyper.lbfgs_evaluations and state.progress.epochs < hyper.epochs:
        cause, cures = "L-BFGS ran out of max_fun or found no lower loss", ["max_fun"]
    cures.append("try standardize=True" if state.input_scaling is None else "tol")
    solver = "lbfgs" if hyper.lbfgs_evaluations else "Stochastic Optimizer"
    which = "" if len(fits) == 1 else f" for {len(late)} of {len(fits)} models"
    warn(
        f"{solver}: {cause}{which} before the loss had settled. Raise {', or '.join(cures)}.",
        ConvergenceWarning,
    )


def warn_of_untrained_classes(fits: Sequence[ModelFit]) -> None:
    """Those whose every row fell into the validation split, for each of one model's networks."""
    classes = getattr(fits[0].model, "classes_", None)
    if classes is None or fits[0].run.rows is None:
        return
    trained = sum(labels.rows_by_class(fit.rows, len(classes)) for fit in fits)
    lost = np.flatnonzero((labels.rows_by_class(fits[0].given, len(classes)) > 0) & (trained == 0))
    if len(lost):
        warn(
            f"Every row of the classes {np.asarray(classes)[lost[:10]].tolist()} fell into the validation "
            "split, so they will never be predicted. Pass X_val and y_val, or use early_stopping=False."
        )
