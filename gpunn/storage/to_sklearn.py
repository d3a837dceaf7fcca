"""A fitted estimator as scikit-learn's own."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.base import is_classifier
from sklearn.preprocessing import LabelBinarizer

from gpunn.estimators.labels import is_multilabel
from gpunn.layers.architecture import Array
from gpunn.state import State

_ACTIVATIONS = {"relu": "relu", "sigmoid": "logistic", "tanh": "tanh", "identity": "identity"}
SHARED_ATTRIBUTES = (
    *(
        "n_features_in_",
        "feature_names_in_",
        "classes_",
        "n_layers_",
        "n_outputs_",
        "out_activation_",
        "n_iter_",
    ),
    *("t_", "loss_", "loss_curve_", "best_loss_", "validation_scores_", "best_validation_score_"),
)


def _folded(state: State) -> list[Array]:
    """Θ that takes raw inputs and gives raw targets. Folding cancels digits, so it is done in float64."""
    if state.input_scaling is None and state.target_scaling is None:
        return state.architecture.layout.theta(state.parameters)
    theta = state.architecture.layout.theta(state.parameters.astype(np.float64))
    if state.input_scaling is not None:
        shift, factor = state.input_scaling
        theta[0][:, 1:] *= factor
        theta[0][:, 0] -= theta[0][:, 1:] @ shift
    if state.target_scaling is not None:
        shift, factor = state.target_scaling
        if state.architecture.loss == "poisson":
            theta[-1][:, 0] -= np.log(factor)
        else:
            theta[-1] /= factor[:, None]
            theta[-1][:, 0] += shift
    return theta


def to_sklearn(model: Any) -> Any:
    state = model._network()._state
    architecture = state.architecture
    names = set(architecture.activations) or {"relu"}
    if len(names) > 1 or not names <= set(_ACTIVATIONS):
        raise ValueError(
            f"scikit-learn's MLP cannot express activation={model.activation!r}: it has one of "
            f"{', '.join(_ACTIVATIONS.values())} for all layers. Use to_onnx or save."
        )
    theirs = neural_network.MLPClassifier() if is_classifier(model) else neural_network.MLPRegressor()
    parameters = {name: copy.deepcopy(getattr(model, name)) for name in theirs.get_params()}
    parameters |= {"activation": _ACTIVATIONS[names.pop()], "hidden_layer_sizes": architecture.sizes[1:-1]}
    if model.learning_rate == "cosine":
        parameters["learning_rate"] = "constant"
    if not is_classifier(model):
        parameters["loss"] = "poisson" if architecture.loss == "poisson" else "squared_error"
    theirs.set_params(**parameters)
    vars(theirs).update(
        {name: copy.deepcopy(getattr(model, name)) for name in SHARED_ATTRIBUTES if hasattr(model, name)}
    )
    theta = _folded(state)
    theirs.coefs_, theirs.intercepts_ = [m[:, 1:].T.copy() for m in theta], [m[:, 0].copy() for m in theta]
    # Its predict, partial_fit and warm start read these.
    theirs._best_coefs, theirs._best_intercepts = theirs.coefs_, theirs.intercepts_
    theirs._no_improvement_count = state.progress.stale_epochs
    if is_classifier(model):
        classes = model.classes_
        example = (
            np.array(classes.tolist())
            if classes.dtype.kind == "O" and not isinstance(classes[0], str)
            else classes
        )
        theirs._label_binarizer = LabelBinarizer().fit(
            np.eye(len(classes)) if is_multilabel(architecture) else example
        )
        theirs._label_binarizer.sparse_input_ = model._sparse_labels
    return theirs
