"""The one way in which networks are fitted, whatever model they are the members of."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from gpunn.engines.device import explaining_memory_errors
from gpunn.training.distributed import DistributedLoop
from gpunn.training.fit import ModelFit
from gpunn.training.loop import FitHooks, Loop
from gpunn.training.ranks import ALONE, Ranks


def fit_members(
    fits: Sequence[ModelFit], hooks: FitHooks, ranks: Ranks = ALONE, keep: Callable[[], bool] = bool
) -> None:
    """Run the fits to their ends, stacked where they can be.

    One that diverges raises its `error`, unless the fits are independent. Ctrl-C leaves each with usable
    weights, calls `keep`, and is raised again. `keep` returns whether the model has taken those weights.
    """
    try:
        (Loop(fits, hooks) if ranks.size == 1 else DistributedLoop(fits, hooks, ranks)).run()
    except KeyboardInterrupt as interrupt:
        interrupt.keeps_model = keep()  # type: ignore[attr-defined]
        raise
    if not hooks.independent and (error := next((fit.error for fit in fits if fit.error), None)):
        raise error


def snapshot(model: object) -> Callable[[], None]:
    """Returns a function that puts the model back as it is now. A fit builds new state and changes no old."""
    owners = [model, network] if (network := getattr(model, "_net", None)) else [model]
    before = [dict(vars(owner)) for owner in owners]
    # The arrays that the user holds are the exception, since they are updated in place.
    visible = getattr(owners[-1], "_visible", None)
    put_back_weights = visible.snapshot() if visible else None

    def put_back() -> None:
        for owner, attributes in zip(owners, before):
            owner.__dict__ = attributes  # in one step, since another thread may be predicting
        if put_back_weights:
            put_back_weights()

    return put_back


@contextlib.contextmanager
def unchanged_on_failure(model: object) -> Iterator[None]:
    put_back = snapshot(model)
    try:
        with explaining_memory_errors():
            yield
    except BaseException as error:
        if not getattr(error, "keeps_model", False):
            put_back()
        raise
