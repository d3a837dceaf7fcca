"""A fitted scikit-learn MLP as one of ours."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.utils.validation import check_is_fitted

from gpunn.estimators.classifier import MLPClassifier
from gpunn.estimators.regressor import MLPRegressor
from gpunn.program.state import History, Progress


def from_sklearn(fitted: Any) -> MLPClassifier | MLPRegressor:
    """Our estimator with the parameters, weights and curves of scikit-learn's, in its weights' precision.

    The optimizer's moments are not taken over, so `partial_fit` starts them anew.
    """
    if not isinstance(fitted, neural_network.MLPClassifier | neural_network.MLPRegressor):
        raise ValueError(
            f"fitted is a {type(fitted).__name__}. Give scikit-learn's MLPClassifier or MLPRegressor."
        )
    check_is_fitted(fitted)
    classifies = isinstance(fitted, neural_network.MLPClassifier)
    model = MLPClassifier() if classifies else MLPRegressor()
    model.set_params(
        **{name: copy.deepcopy(v) for name, v in fitted.get_params().items() if name in model.get_params()}
    )
    model.set_params(precision="float32" if fitted.coefs_[0].dtype == np.float32 else "float64")
    for name in ("classes_", "feature_names_in_", "out_activation_"):
        if hasattr(fitted, name):
            setattr(model, name, copy.deepcopy(getattr(fitted, name)))
    if classifies:
        model._sparse_labels = bool(fitted._label_binarizer.sparse_input_)
    model.coefs_, model.intercepts_ = fitted.coefs_, fitted.intercepts_
    state = replace(model._network()._state)
    curves = [
        [float(x) for x in getattr(fitted, name, None) or ()]
        for name in ("loss_curve_", "validation_scores_")
    ]
    best_loss, best_score = (
        getattr(fitted, "best_loss_", fitted.loss_),
        getattr(fitted, "best_validation_score_", None),
    )
    state.progress = Progress(
        History(loss=curves[0], validation_score=curves[1]),
        int(fitted.n_iter_),
        int(fitted.t_),
        best_loss=math.inf if best_loss is None else float(best_loss),
        best_validation=-math.inf if best_score is None else float(best_score),
    )
    model._publish(state, "")
    return model
