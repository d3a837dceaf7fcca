"""An epoch's plan: the host works out every step's numbers ahead, so that engines only look them up."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gpunn.engines.ops import Order, Plan, Setting, Stack, Walk
from gpunn.layers import dropout
from gpunn.layers.architecture import Array
from gpunn.training.fit import ModelFit


def plan_epoch(fits: Sequence[ModelFit], stack: Stack, order: Order, weights: Array) -> tuple[Array, Array]:
    """The plan, and the rows that each model trains on at each step, (S, M): 0 where it skips the step."""
    step = np.arange(order.steps)[:, None]
    rows = np.minimum(np.maximum(order.walks[:, Walk.COUNT] - step * order.batch, 0), order.batch)
    rows, weight = fits[0].rows.total(
        np.array([rows, rows if weights is None else weights.sum(axis=2)], float)
    )
    taken = weight > 0
    plan = np.zeros((*rows.shape, len(Plan)))
    np.divide(1, weight, out=plan[..., Plan.INVERSE_BATCH_WEIGHT], where=taken)
    np.divide(rows, weight, out=plan[..., Plan.LOSS_WEIGHT], where=taken)
    plan[..., Plan.RATE] = [fit.state.progress.rate for fit in fits]
    if cosine := [model for model, fit in enumerate(fits) if fit.hyperparameters.schedule == "cosine"]:
        steps = np.maximum(np.count_nonzero(rows[:, cosine], axis=0), 1)
        position = np.array([_position(fits[m], step[:, 0] / own) for m, own in zip(cosine, steps)]).T
        plan[:, cosine, Plan.RATE] *= (1 + np.cos(np.pi * position)) / 2
    count = np.maximum(taken.cumsum(axis=0) + [fit.state.steps for fit in fits], 1)
    plan[..., Plan.RATE] *= np.minimum(1, count / [fit.hyperparameters.warmup_steps or 1 for fit in fits])
    plan[..., Plan.STEP_SIZE] = plan[..., Plan.RATE] * fits[0].hyperparameters.optimizer._correction(
        stack.settings, count
    )
    if stack.averages:  # corrected as Adam's moments are, so that the initial weights do not linger in it
        decay = stack.settings[:, Setting.AVERAGING]
        plan[..., Plan.AVERAGE_WEIGHT] = (1 - decay) / (1 - decay**count)
    if stack.dropout.any():
        plan[..., Plan.KEY] = dropout.step_keys(np.array([fit.run.dropout_seed for fit in fits]), count)
    return plan, rows * taken


def _position(fit: ModelFit, share: Array) -> Array:
    """How far along its cosine schedule a fit is, from 0 to 1, at these shares of the coming epoch."""
    hyper, progress = fit.hyperparameters, fit.state.progress
    position = (progress.epochs + share) / hyper.epochs
    if hyper.anneals_in_time and progress.history.seconds:
        seconds = fit.run.seconds + share * progress.history.seconds[-1]
        return np.maximum(position, np.minimum(1, seconds / hyper.max_time))
    return position
