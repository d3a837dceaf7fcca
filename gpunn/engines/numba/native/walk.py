"""What Python calls: it makes the recorded calls of many steps, on as many threads as call it."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpunn.engines.numba.native.instructions import (
    atomic_claim,
    atomic_increment,
    atomic_read,
    call,
    jit,
    pointer,
    record,
    rewrite_byte,
    swap_denormal_mode,
)
from gpunn.engines.numba.records import CACHE_LINE, LINE, RECLAIM, STEP, WALK

_SPINS = 20_000  # before a waiting thread offers its core to another


@jit
def _take_turn(job: Any, turn: int, model: Any, worker: int) -> None:
    batch = turn // job.phases * job.models + model
    plan = pointer(job.plan + batch * job.plan_pitch, np.float64)
    if not plan[job.skip_column]:
        return
    step_address = job.steps + 8 * LINE * worker
    step = record(step_address, STEP)
    step.model, step.batch, step.offset = model, batch, model * job.model_bytes
    step.plan, step.loss_weight = job.plan + batch * job.plan_pitch, plan[job.loss_weight_column]
    step.totals = job.totals + 8 * LINE * (model if job.parts == 1 else worker)
    # A call is three addresses: of the op, of its arguments, and of its condition or 0. A 0 ends the list.
    calls = pointer(pointer(job.lists, np.int64)[worker * job.phases + turn % job.phases], np.int64)
    at = 0
    while calls[at]:
        if not calls[at + 2] or pointer(calls[at + 2], np.int64)[0]:
            call(calls[at], calls[at + 1], step_address)
        at += 3


def walk_models() -> Any:
    """Each thread takes whole models."""

    def op(arguments: int, worker: int) -> None:
        job, mode = record(arguments, WALK), swap_denormal_mode(-1)
        model = atomic_increment(job.counters)
        while model < job.models:
            for turn in range(job.first_turn, job.end_turn):
                _take_turn(job, turn, model, worker)
            model = atomic_increment(job.counters)
        swap_denormal_mode(mode)

    return op


def walk_parts() -> Any:
    """The threads share one model. Each claims its own part of a turn, then any still unclaimed.

    So a thread that has lost its core holds no one up, and the result does not depend on who did what.
    """

    def op(arguments: int, worker: int) -> None:
        job, mode = record(arguments, WALK), swap_denormal_mode(-1)
        done = spins = 0
        while job.first_turn + done < job.end_turn:
            spins += 1
            for offset in range(job.parts):
                part = (worker + offset) % job.parts
                claims = job.counters + 8 * LINE * (1 + part)
                if atomic_read(claims) == done and atomic_claim(claims, done):
                    _take_turn(job, job.first_turn + done, np.int64(0), part)
                    atomic_increment(job.counters)
                    spins = 0
            if spins > _SPINS:
                call(job.yield_cpu, 0, 0)
            done = atomic_read(job.counters) // job.parts
        swap_denormal_mode(mode)

    return op


def reclaim() -> Any:
    """Take back cache lines that other cores have read, before this one writes them.

    A core waits for as many lines at once as its queue of stores covers. One byte a line covers several
    times as many as an op's own stores do. A prefetch does not help where the core still has its copy.
    """

    def op(arguments: int, step: int) -> None:
        r = record(arguments, RECLAIM)
        for address in range(r.start, r.stop, CACHE_LINE):
            rewrite_byte(address)

    return op
