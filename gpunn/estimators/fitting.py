"""`fit` and `resume`, whose keywords are the same for one estimator and for an ensemble."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning

from gpunn.data.heads import Head
from gpunn.errors import warn
from gpunn.estimators import changes
from gpunn.estimators.estimator import Estimator
from gpunn.estimators.inputs import read_X
from gpunn.estimators.model import FitOptions, Given, fit_model
from gpunn.program.parameters import Array
from gpunn.storage.writing import PathLike
from gpunn.training import inspection
from gpunn.training.fit import ModelFit
from gpunn.training.ranks import Ranks


class MLPEstimator(Estimator):
    """One MLP or an ensemble. Subclasses make the fits, and have the other methods of `Trainable`."""

    _head_type: type[Head]
    _checkpoint: tuple[str, float] | None = None
    _fitted_with: dict[str, Any] = {}  # noqa: RUF012  (the parameters that the latest run took in)

    def _begin_fits(self, given: Given) -> Sequence[ModelFit]:
        raise NotImplementedError

    def _resume_fits(self, given: Given) -> Sequence[ModelFit]:
        raise NotImplementedError

    def _watched_parameters(self) -> dict[str, Any]:
        return self._parameters()

    def _refuse_fixed(self, allowed: Collection[str], when: str) -> None:
        changes.refuse_fixed(self._fitted_with, self._watched_parameters(), allowed, when)

    def _remember_parameters(self) -> None:
        self._fitted_with = self._watched_parameters()

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Self], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float = 60.0,
        comm: Any = None,
    ) -> Self:
        """Train on X and y. If that fails, the estimator stays as it was.

        A regressor also learns any `y_gradients`, shaped as `input_gradients` and NaN where not known: each
        row's loss gains `gradient_weight` times the sum of their squared errors.
        X_val and y_val are scored after each epoch, and with `early_stopping` take the place of the split.
        `callback(estimator)` runs after each epoch and stops the fit by returning True. `checkpoint` names
        a file for `resume`. With `comm`, an MPI communicator, X and y are this process's share.
        """
        held_out, derivatives = (X_val, y_val, sample_weight_val), (y_gradients, gradient_weight)
        given = Given((X, y, sample_weight), held_out, Ranks(comm), derivatives)
        fit_model(self, given, self._begin_fits, FitOptions(callback, checkpoint, checkpoint_interval))
        return self

    def resume(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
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
        held_out, derivatives = (X_val, y_val, sample_weight_val), (y_gradients, gradient_weight)
        given = Given((X, y, sample_weight), held_out, Ranks(comm), derivatives)
        options = FitOptions(callback, checkpoint, checkpoint_interval, resumes=True)
        fit_model(self, given, self._resume_fits, options)
        return self

    def to_torch(self) -> Any:
        """A PyTorch module in `eval()` mode, with copies of the weights and the scaling.

        It gives what `predict_proba` does, or for a regressor what `predict` does.
        """
        from gpunn.storage.to_torch import to_torch

        return to_torch(self._ensemble())

    def input_gradients(self, X: Any) -> Array:
        """The derivative of `predict`, or of `predict_proba`, by each feature.

        (rows, features) for one output or for the second of two classes; else (rows, outputs, features).
        """
        ensemble, X = self._ensemble(), read_X(self, X, reset=False)
        gradients = inspection.input_gradients(ensemble, self._placement()[0], X)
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
