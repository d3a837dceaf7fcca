"""From an MLP estimator's parameters and the user's data to a `ModelFit` for the training loop."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import ClassifierMixin, is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import is_sparse
from gpunn.data.rows import Rows
from gpunn.data.summary import Summary
from gpunn.data.targets import without_weight
from gpunn.engines.device import weight_type
from gpunn.engines.ops import Dataset
from gpunn.errors import warn
from gpunn.estimators import labels
from gpunn.estimators.inputs import Problem, read_X, warn_of_bad_scale
from gpunn.estimators.settings import Settings
from gpunn.layers.architecture import Array
from gpunn.model import Given
from gpunn.scaling import with_scaling
from gpunn.state import State
from gpunn.training import randomness
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters

if TYPE_CHECKING:
    from gpunn.estimators.base import BaseMLP

_FEWEST_ROWS_TO_SCALE_BY = 10


def read_problem(model: BaseMLP, given: Given, continues_fit: bool, classes: Array = None) -> Problem:
    """`classes` are those that the targets must be among, where they are known ahead."""
    reading.check_validation_arguments(*given.held_out)
    if continues_fit:
        model._network()  # takes in assigned weights, which say how many features there are
    X, y, weights = _read_arrays(model, given.training, "", reset=not continues_fit)
    validates = given.held_out[0] is not None
    summary = given.ranks.sum(_summary(model, y, (continues_fit, validates)))
    if summary.classes is not None and classes is None:
        classes = labels.distinct(summary.classes)
        if not continues_fit and not given.ranks.rank:
            labels.warn_of_many_classes(len(classes), summary.rows)
    elif isinstance(model, ClassifierMixin) and y.ndim == 2:
        classes = np.arange(y.shape[1])

    def share(X: Any, y: Array, weights: Array, name: str) -> Rows:
        targets = labels.encode(y, classes, name) if y.ndim == 1 else y
        return Rows(Dataset(X, targets), weights, total=given.ranks.sum)

    rows, validation = share(X, y, weights, "y"), None
    outputs = _outputs(rows, classes)
    if validates:
        validation = share(*_read_arrays(model, given.held_out, "_val", reset=False), "y_val")
        if _outputs(validation, classes) != outputs:
            raise ValueError(
                f"y_val has {_outputs(validation, classes)} outputs, but y has {outputs}. "
                "Give both the same columns."
            )
    named = given.training[0] if hasattr(given.training[0], "columns") else X
    problem = Problem(rows, validation, model, named, outputs, classes, is_sparse(given.training[1]))
    problem.warned = bool(given.ranks.rank)
    return problem


def _read_arrays(
    model: BaseMLP, arrays: tuple[Any, Any, Any], suffix: str, reset: bool
) -> tuple[Any, Array, Array]:
    """X; y as one column of labels, or else as (rows, outputs); and the weights or None."""
    X, dtype = read_X(model, arrays[0], reset, f"X{suffix}"), weight_type(model.precision)
    reading.check_finite(f"X{suffix}", X, dtype)
    y, empty = model._read_y(arrays[1], X.shape[0], f"y{suffix}")
    weights = reading.read_weights(arrays[2], X.shape[0], dtype, f"sample_weight{suffix}")
    return X, y, without_weight(weights, empty)


def _summary(model: BaseMLP, y: Array, kind_of_fit: tuple[bool, ...]) -> Summary:
    class_weight = getattr(model, "class_weight", None)
    agreed = {
        # These decide which sums over the ranks follow.
        "The settings": (type(model).__name__, model.standardize, model.early_stopping, str(class_weight)),
        "The kind of fit": (*kind_of_fit, model.batch_size),
        "The features": (model.n_features_in_, list(getattr(model, "feature_names_in_", ()))),
        "The number of outputs": y.shape[1:],
    }
    return Summary(len(y), agreed, labels.distinct(y) if y.ndim == 1 else None)


def _outputs(rows: Rows, classes: Array) -> int:
    targets = rows.data.targets
    return len(classes) if targets.ndim == 1 else int(targets.shape[1])


def generator_of(model: BaseMLP) -> np.random.RandomState:
    """With no seed this is NumPy's global generator, as in scikit-learn."""
    seed = model.random_state
    return randomness.generator_for(check_random_state(None) if seed is None or seed is np.random else seed)


def begin_fit(model: BaseMLP, problem: Problem, is_partial: bool = False) -> ModelFit:
    """The generator is used in scikit-learn's order: weights, validation split, then row orders."""
    settings, continues_fit = model._settings(), model._continues_fit(is_partial)
    if problem.reader is not model:
        validate_data(model, problem.named_X, reset=not continues_fit, skip_check_array=True)
    problem = model._adopt_targets(problem, continues_fit)
    rows, validation = problem.rows, problem.validation
    earlier = model._network()._state if continues_fit else None
    generator = generator_of(model)
    state = _starting_state(model, problem.sizes(settings.hidden), settings, generator, earlier)
    hyper = replace(settings.hyperparameters, epochs=1) if is_partial else settings.hyperparameters
    if state.architecture.loss == "half_squared_error":  # scikit-learn reports the mean over the outputs
        hyper = replace(hyper, loss_scale=1 / problem.outputs)
    if not is_partial:
        state.optimizer = None  # scikit-learn starts a new optimizer even on a warm start
    if hyper.lbfgs_evaluations and validation:
        raise ValueError("X_val needs solver='adam' or 'sgd', not 'lbfgs'.")
    split = _split(model, rows, generator) if settings.early_stopping and not validation else (None, None)
    run = begin_run(state, hyper, settings.placement, randomness.state_of(generator))
    run.rows, run.validation_rows = split
    fit = ModelFit(
        state, settings.placement, rows, validation, model, earlier and earlier.parameters, is_partial
    )
    has_new_head = model.__dict__.pop("_has_new_head", False)
    if earlier is None:
        _scale(model, fit, problem, settings)
    elif has_new_head and earlier.input_scaling is not None:
        state.target_scaling = model._target_scaling(fit.rows) if settings.standardize else None
    elif settings.standardize and earlier.input_scaling is None:
        warn(
            "standardize=True has no effect here: this fit goes on from weights that have no scaling_. "
            "Assign the scaling_ that they were trained with, set standardize=False, or fit anew."
        )
    warn_of_clipped_batch(model, fit.rows, hyper)
    model._remember_parameters()
    return fit


def warn_of_clipped_batch(model: BaseMLP, rows: Rows, hyper: Hyperparameters) -> None:
    chose_batch = model.batch_size != "auto" and not hyper.lbfgs_evaluations
    if chose_batch and not rows.total(len(rows) >= hyper.batch_size):
        warn(f"batch_size={model.batch_size} is clipped to the {len(rows)} rows.")


def _starting_state(
    model: BaseMLP, sizes: tuple[int, ...], settings: Settings, generator: Any, earlier: State | None
) -> State:
    architecture, design = model._architecture(sizes, settings), settings.design
    if earlier is None:
        checks.network_size("hidden_layer_sizes", architecture)
        return design.new_state(architecture, generator, weight_type(model.precision))
    if earlier.architecture.sizes != sizes:
        raise ValueError(
            f"The fitted layers have {earlier.architecture.sizes} units, but hidden_layer_sizes and "
            f"the data now ask for {sizes}. Keep them as they were, or fit with warm_start=False."
        )
    for name in ("embedding", "layer_norm"):  # these have parameters of their own
        if (before := getattr(earlier.architecture, name)) != getattr(architecture, name):
            raise ValueError(
                f"The fitted model has {name}={before}, so it cannot go on with {getattr(model, name)}. "
                "Set it back, or fit with warm_start=False."
            )
    state = replace(earlier.copy(), architecture=architecture)
    state.dropout, state.weight_averaging = design.dropout, design.weight_averaging
    return state


def _split(model: BaseMLP, rows: Rows, generator: Any) -> tuple[Array, Array]:
    from sklearn.model_selection import train_test_split

    is_whole = rows.total(1) == 1  # one shard may have too few of a class to stratify by
    binary = is_classifier(model) and rows.data.targets.shape[1:] == (1,)
    fraction = checks.number("validation_fraction", model.validation_fraction, 0, 1, closed="neither")
    kept, held_out = train_test_split(
        np.arange(len(rows), dtype=np.int32),
        test_size=fraction,
        random_state=generator,
        stratify=rows.targets.ravel() if binary and is_whole else None,
    )
    if rows.total(len(held_out)) < 2:
        raise ValueError(
            f"The validation set is too small: validation_fraction={fraction} of {len(rows)} rows is "
            f"{len(held_out)}. Raise it, give more rows, or pass X_val and y_val."
        )
    return kept, held_out


def _scale(model: BaseMLP, fit: ModelFit, problem: Problem, settings: Settings) -> None:
    """From the rows that are trained on, and no others."""
    rows, state, assigned = fit.rows, fit.state, model.__dict__.pop("_assigned_scaling", None)
    if assigned is not None:
        scaled = with_scaling(state, assigned, is_classifier(model))
        state.input_scaling, state.target_scaling = scaled.input_scaling, scaled.target_scaling
        return
    if not settings.standardize:
        warn_of_bad_scale(problem, getattr(model, "feature_names_in_", None), not is_classifier(model))
        return
    is_whole = rows is problem.rows
    state.input_scaling = problem.standardising() if is_whole else rows.moments(rows.data.X).standardising()
    state.target_scaling = model._target_scaling(rows)
    count = rows.total(len(rows) if rows.weights is None else np.count_nonzero(rows.weights))
    if count < _FEWEST_ROWS_TO_SCALE_BY and (fit.is_partial or model.warm_start):
        warn(
            f"standardize=True fixes the scaling for good from this first batch, which has only {count} "
            f"row{'s' * (count > 1)}. Start with a larger one, or assign scaling_ before the first call."
        )
