"""A fitted estimator as scikit-learn's own."""

from __future__ import annotations

import copy
from dataclasses import fields
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.base import is_classifier
from sklearn.preprocessing import LabelBinarizer

from gpunn.data.heads import Head
from gpunn.data.labels import Classes
from gpunn.program.architecture import Architecture
from gpunn.training.standardizing import in_own_units

_ACTIVATIONS = {"relu": "relu", "sigmoid": "logistic", "tanh": "tanh", "identity": "identity"}
_FOR_TRAINING = ("frozen_layers", "ignores_missing", "embedding_rate", "monotonic")
_WAY_OUT = "Use to_onnx, to_torch or save."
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


def _hidden_activation(architecture: Architecture) -> str:
    first, *others = architecture.activations or ("relu",)
    is_mixed = any(other != first for other in others)
    if is_mixed or not isinstance(first, str) or first not in _ACTIVATIONS:
        given = list(architecture.activations) if is_mixed else first
        raise ValueError(
            f"scikit-learn's MLP cannot express activation={given!r}: it has one of "
            f"{', '.join(_ACTIVATIONS.values())} for all layers. {_WAY_OUT}"
        )
    return _ACTIVATIONS[first]


def _check_plain(architecture: Architecture) -> None:
    """Any setting that is not known to act on training alone is refused, so that no new one is lost."""
    for setting in fields(architecture):
        value = getattr(architecture, setting.name)
        if setting.kw_only and value != setting.default and setting.name not in _FOR_TRAINING:
            raise ValueError(f"scikit-learn's MLP cannot express {setting.name}={value!r}. {_WAY_OUT}")
    if architecture.objective.link:
        raise ValueError(
            f"scikit-learn's MLP cannot express loss={architecture.loss!r}, whose prediction is not the last "
            f"layer's output. {_WAY_OUT}"
        )
    if isinstance(quantiles := architecture.loss_parameter, tuple):
        raise ValueError(
            f"scikit-learn's MLP cannot express quantile={list(quantiles)}, which sorts. {_WAY_OUT}"
        )


def to_sklearn(model: Any) -> Any:
    state = model._network()._state
    architecture = state.architecture
    _check_plain(architecture)
    activation = _hidden_activation(architecture)
    theirs = neural_network.MLPClassifier() if is_classifier(model) else neural_network.MLPRegressor()
    parameters = {name: copy.deepcopy(getattr(model, name)) for name in theirs.get_params()}
    parameters |= {"activation": activation, "hidden_layer_sizes": architecture.sizes[1:-1]}
    if model.learning_rate == "cosine":
        parameters["learning_rate"] = "constant"
    if not is_classifier(model):
        parameters["loss"] = "squared_error" if Head.of(architecture).can_centre else "poisson"
    theirs.set_params(**parameters)
    vars(theirs).update(
        {name: copy.deepcopy(getattr(model, name)) for name in SHARED_ATTRIBUTES if hasattr(model, name)}
    )
    theta = architecture.layout.theta(in_own_units(state).parameters)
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
            np.eye(len(classes)) if Classes.of(architecture).is_multilabel else example
        )
        theirs._label_binarizer.sparse_input_ = model._sparse_labels
    return theirs
