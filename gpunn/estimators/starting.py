"""Builds the training loop's `ModelFit` from an MLP's settings, its head and the data."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import labels
from gpunn.data.arrays import is_sparse
from gpunn.data.heads import Head
from gpunn.data.labels import Classes
from gpunn.data.rows import Rows
from gpunn.engines.device import weight_type
from gpunn.errors import warn
from gpunn.estimators.inputs import Problem
from gpunn.estimators.network_options import check_size
from gpunn.estimators.settings import Settings
from gpunn.estimators.weights import Scaling, box_or, read_scaling
from gpunn.program.architecture import Architecture
from gpunn.program.monotonic import read_constraints
from gpunn.program.parameters import Array
from gpunn.program.state import Progress, State
from gpunn.training import coordinates, randomness, standardizing
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.ranks import Ranks
from gpunn.training.resuming import resumed_fit

_OPTIONS = ("learning_rate_init", "standardize", "max_grad_norm")  # an error message may suggest these


def architecture_for(settings: Settings, features: int, names: Array, head: Head) -> Architecture:
    sizes, signs = (
        (features, *settings.hidden, head.outputs),
        read_constraints(settings.monotonic_cst, names, features),
    )
    architecture = settings.network.architecture(sizes, head.loss, head.loss_parameter)
    return replace(architecture, monotonic=signs) if signs else architecture


def begin_fit(
    settings: Settings,
    head: Head,
    problem: Problem,
    generator: np.random.RandomState,
    earlier: State | None,
    scaling: Scaling | None,
    is_partial: bool,
) -> ModelFit:
    """A fit that continues from `earlier`, if that is given. `scaling` is one assigned before a first fit.

    The generator is used in scikit-learn's order: weights, validation split, then row orders.
    """
    rows, validation, hyper = problem.rows, problem.validation, settings.hyperparameters
    hyper = replace(hyper, epochs=1 if is_partial else hyper.epochs, loss_scale=head.reported_share)
    if hyper.lbfgs_evaluations and validation:
        raise ValueError("X_val needs solver='adam' or 'sgd', not 'lbfgs'.")
    state = _starting_state(
        settings, architecture_for(settings, rows.data.X.shape[1], problem.names, head), generator, earlier
    )
    head.check_loss(rows.data.targets)
    splits = settings.early_stopping and not validation
    split = _split(rows, head, settings.validation_fraction, generator) if splits else (None, None)
    trained = rows.subset(split[0])
    state = coordinates.with_bounds(state, trained, is_partial)
    if trained.total_weight > 0:  # or else the fit is about to refuse these rows
        if scaling is not None and earlier is None:
            inputs, state.target_scaling = read_scaling(scaling, head, rows.data.X.shape[1])
            state.input_scaling = box_or(state, inputs)
        else:
            state = _scaled(state, settings, head, problem, trained, earlier is None, is_partial)
        # With "auto" the user did not ask for scaling, so huber_delta stays in the data's units.
        keeps_units = settings.standardize == "auto" and head.has_threshold
        if not (is_partial and earlier and state.loss_factor and earlier.architecture == state.architecture):
            state = standardizing.with_loss_factor(state, head, trained, keeps_units)
    if not is_partial:
        state.optimizer, state.seen = None, None  # scikit-learn starts a new optimizer even on a warm start
        _forget_other_monitor(state.progress, hyper.monitor)
    run = begin_run(state, hyper, settings.placement, randomness.state_of(generator))
    run.rows, run.validation_rows = split
    fit = ModelFit(state, settings.placement, rows, validation, None, earlier is not None, is_partial)
    fit.options = _OPTIONS
    warn_of_clipped_batch(settings, fit.rows)
    return fit


def resume_fit(settings: Settings, problem: Problem, state: State, ranks: Ranks) -> ModelFit:
    fit = resumed_fit(state, settings.placement, problem.rows, problem.validation, ranks)
    fit.options = _OPTIONS
    return fit


def warn_of_clipped_batch(settings: Settings, rows: Rows) -> None:
    batch_size = settings.hyperparameters.batch_size
    if settings.chose_batch_size and not rows.total(len(rows) >= batch_size):
        warn(f"batch_size={batch_size} is clipped to the {len(rows)} rows.")


def _starting_state(
    settings: Settings, architecture: Architecture, generator: Any, earlier: State | None
) -> State:
    options = settings.network
    if earlier is None:
        check_size("hidden_layer_sizes", architecture)
        return options.new_state(architecture, generator, weight_type(settings.placement.precision))
    if earlier.architecture.sizes != architecture.sizes:
        raise ValueError(
            f"The fitted layers have {earlier.architecture.sizes} units, but hidden_layer_sizes and "
            f"the data now ask for {architecture.sizes}. Keep them as they were, or fit with "
            "warm_start=False."
        )
    if earlier.architecture.encoding != architecture.encoding:
        raise ValueError(
            f"The fitted model has encoding={earlier.architecture.encoding}, so it cannot continue with "
            f"{architecture.encoding}. Set it back, or fit with warm_start=False."
        )
    if earlier.architecture.layout.shapes != architecture.layout.shapes:
        before, now = earlier.architecture.options(), architecture.options()
        name = next(
            name for name in before | now if _has_parameters(name, earlier.architecture, architecture)
        )
        raise ValueError(
            f"The fitted model has {name}={getattr(earlier.architecture, name)}, so it cannot continue with "
            f"{getattr(architecture, name)}. Set it back, or fit with warm_start=False."
        )
    if architecture.monotonic and architecture.monotonic != earlier.architecture.monotonic:
        raise ValueError(
            "The model was not fitted with this monotonic_cst. Set it back, or use warm_start=False."
        )
    head, scaling = Head.of(architecture), earlier.target_scaling
    if scaling is not None and not head.can_centre and scaling[0].any():
        raise ValueError(
            f"loss={head.loss!r} cannot continue from a fit on centred targets. Use warm_start=False."
        )
    if scaling is not None and head.objective.blocks != earlier.architecture.objective.blocks:
        raise ValueError(
            f"loss={head.loss!r} cannot go on from a standardised fit with {earlier.architecture.loss!r}, "
            "whose outputs mean something else. Use warm_start=False."
        )
    state = earlier.copy()
    if scaling is not None and not head.can_scale and earlier.architecture.output_activation is None:
        # An output activation bounds the predictions themselves, so no scaling may follow it.
        state = standardizing.rescaled(state, state.input_scaling, None)
    if architecture != earlier.architecture:
        state.architecture = architecture
    state.dropout, state.weight_averaging = options.dropout, options.weight_averaging
    return state


def _has_parameters(name: str, one: Architecture, other: Architecture) -> bool:
    """Whether this option alone, as `other` has it, would change the shapes of `one`'s parameters."""
    plain = replace(one, monotonic=())
    return (
        name != "monotonic"
        and replace(plain, **{name: getattr(other, name)}).layout.shapes != one.layout.shapes
    )


def _split(rows: Rows, head: Head, fraction: float, generator: Any) -> tuple[Array, Array]:
    """scikit-learn's validation split, except that every class keeps at least one training row."""
    from sklearn.model_selection import train_test_split

    is_binary = isinstance(head, Classes) and head.outputs == 1
    # One process's shard may have too few of a class to stratify by.
    stratifies = is_binary and rows.total(1) == 1 and 1 not in np.bincount(rows.targets.ravel())
    kept, held_out = train_test_split(
        np.arange(len(rows), dtype=np.int32),
        test_size=checks.number("validation_fraction", fraction, 0, 1, closed="neither"),
        random_state=generator,
        stratify=rows.targets.ravel() if stratifies else None,
    )
    is_enough = rows.total(len(held_out)) >= 2
    if isinstance(head, Classes):
        needed = labels.first_of_other_classes(rows.subset(held_out), rows.subset(kept), len(head.classes))
        kept, held_out = np.r_[kept, held_out[needed]], np.delete(held_out, needed)
    if not (is_enough and rows.total(len(held_out))):
        raise ValueError(
            f"The validation set is too small: validation_fraction={fraction} of {len(rows)} rows leaves "
            f"{len(held_out)}. Raise it, give more rows, or pass X_val and y_val."
        )
    return kept, held_out


def _scaled(
    state: State, settings: Settings, head: Head, problem: Problem, rows: Rows, is_new: bool, is_partial: bool
) -> State:
    """Standardise the state if the settings call for it. Only the training `rows` decide the scaling."""
    is_auto, has_scaling = settings.standardize == "auto", state.input_scaling is not None
    # A stream revises its own scaling, so "auto" looks only at its first batch.
    is_going_on = is_partial and not is_new and state.optimizer is not None
    # A field's inputs are scaled by their box, whatever their units, and so "auto" scales its targets too.
    is_siren = is_new and state.architecture.sine_frequency and not is_sparse(rows.data.X)
    if state.architecture.encoding or is_siren:
        is_wanted = bool(settings.standardize) and state.target_scaling is None and not is_going_on
    elif has_scaling:
        is_wanted = state.has_new_head and bool(settings.standardize)
    elif is_auto:
        is_bad = partial(standardizing.is_badly_scaled, problem.rows, head)
        is_wanted = not is_going_on and problem.once(("is bad", head.can_scale), is_bad)
    else:
        is_wanted = bool(settings.standardize)
    if is_wanted:

        def of_inputs() -> Array:
            return (
                coordinates.scaling_for_sines(rows) if is_siren else rows.moments(rows.data.X).standardising()
            )

        inputs = (
            None
            if has_scaling
            else problem.once("box" if is_siren else "inputs", of_inputs)
            if rows is problem.rows
            else of_inputs()
        )
        state = standardizing.standardized(state, head, inputs, rows, is_new)
    if is_partial and settings.standardize and (is_new or is_wanted):
        state = standardizing.begin_stream(replace(state, is_new_in_stream=is_new), head, rows)
    return state


def _forget_other_monitor(progress: Progress, monitor: str) -> None:
    """A warm start must not compare a validation loss with the best score so far, or the other way round."""
    history = progress.history
    merits = history.validation_score if monitor == "score" else [-loss for loss in history.validation_loss]
    if (
        monitor != "training"
        and progress.best_validation > -math.inf
        and progress.best_validation not in merits
    ):
        progress.best_validation, progress.stale_epochs = -math.inf, 0
