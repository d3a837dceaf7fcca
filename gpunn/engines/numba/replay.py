"""The one compiled function: it walks the recorded ops for many steps, on as many threads as call it."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import Any

import numba
import numpy as np

from gpunn.engines.numba import data_ops, layer_ops
from gpunn.engines.numba.native import (
    atomic_claim,
    atomic_increment,
    atomic_read,
    call,
    jit,
    pointer,
    swap_denormal_mode,
)
from gpunn.engines.numba.records import LINE, Code
from gpunn.engines.numba.update_ops import update
from gpunn.engines.ops import Plan, Total

_SCALE, _SHARE, _KEY, _COLUMNS, _LOSS = (
    int(Plan.INVERSE_BATCH_WEIGHT),
    int(Plan.LOSS_WEIGHT),
    int(Plan.KEY),
    len(Plan),
    int(Total.LOSS),
)
_GRADIENT, _MEASURE, _UPDATE = range(3)
_SPINS = 20_000  # before a waiting thread offers its core to another


@jit
def _gradient(
    one: Any, job: Any, shard: Any, ops: Any, sources: Any, step: int, model: int, plan: Any
) -> Any:
    loss = 0.0
    for number in range(len(ops)):
        op = ops[number]
        if op.code == Code.PRODUCT:
            layer_ops.product(one, op, job.gemm, model)
        elif op.code == Code.TRANSPOSE:
            layer_ops.transpose(one, op)
        elif op.code == Code.ACTIVATE:
            rate = pointer(job.dropout, np.float64)[model * (job.depth - 1) + op.layer - 1]
            layer_ops.activate(one, op, rate, int(plan[_KEY]), shard.first)
        elif op.code == Code.MULTIPLY:
            layer_ops.multiply(one, op)
        elif op.code == Code.LOSS:
            loss = layer_ops.loss(one, op, shard, pointer(job.loss_parameter, np.float64)[0])
        elif op.code == Code.GATHER:
            data_ops.gather(one, job, shard, sources[0], sources[1], step, model)
        elif op.code == Code.SPARSE_FORWARD:
            data_ops.sparse_forward(one, op, shard, sources[0], sources[2], sources[3], model)
        elif op.code == Code.SPARSE_GRADIENT:
            data_ops.sparse_gradient(one, op, shard, sources[0], sources[2], sources[3])
    return loss


@jit
def _phase(one: Any, tables: Any, phase: int, step: int, model: Any, worker: int, parts: Any) -> None:
    """One worker's part of one phase of a step; with `parts` = 1, all of it."""
    job, shards, programs, sources = tables
    plan = pointer(job.plan + 8 * _COLUMNS * (step * job.models + model), np.float64)
    if not plan[_SCALE]:
        return
    if phase != _GRADIENT:
        update(one, job, shards, worker, plan, model, parts, phase == _MEASURE)
    elif parts == 1 or worker < job.shards:
        loss = _gradient(one, job, shards[worker], programs[worker], sources, step, model, plan)
        pointer(job.sums, np.float64)[LINE * (model * parts + worker % parts) + _LOSS] += plan[_SHARE] * loss


@jit
def _walk(one: Any, tables: Any, worker: int, first_step: int, n_steps: int) -> None:
    job = tables[0]
    phases = 2 + job.clipped
    if job.models > 1 or job.workers == 1:  # each thread takes whole models
        while True:
            model = atomic_increment(job.counters)
            if model >= job.models:
                return
            for turn in range(first_step * phases, (first_step + n_steps) * phases):
                phase = _UPDATE if turn % phases == phases - 1 else turn % phases
                _phase(one, tables, phase, turn // phases, model, worker, np.int64(1))
    # A thread claims its own part of a phase, then any still unclaimed. So a thread that has lost its core
    # holds no one up, and the result does not depend on who did what.
    spins, parts = 0, job.workers
    while True:
        turn = atomic_read(job.counters) // parts
        if turn == n_steps * phases:
            return
        spins += 1
        for offset in range(parts):
            part = (worker + offset) % parts
            claims = job.counters + 8 * LINE * (1 + part)
            if atomic_read(claims) == turn and atomic_claim(claims, turn):
                phase = _UPDATE if turn % phases == phases - 1 else turn % phases
                _phase(one, tables, phase, first_step + turn // phases, np.int64(0), part, parts)
                atomic_increment(job.counters)
                spins = 0
        if spins > _SPINS:
            call(job.yield_cpu)


def _compile() -> Any:
    # Numba's cache watches only this file, but it does key on what a closure holds.
    package = Path(__file__).parents[2]
    inlined = [*package.glob("engines/numba/*.py"), package / "engines/ops.py"]
    inlined += [
        package / f"{table}.py"
        for table in ("formulas/activations", "formulas/losses", "optimizers", "layers/dropout")
    ]
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(inlined))).digest()[:7]
    number = int.from_bytes(version)

    def replay(
        one: Any, job: Any, shards: Any, programs: Any, sources: Any, worker: int, first: int, count: int
    ) -> int:
        mode = swap_denormal_mode(-1)
        _walk(one, (job[0], shards, programs, sources), worker, first, count)
        swap_denormal_mode(mode)
        return number

    return numba.njit(nogil=True, cache=True)(replay)


replay = _compile()
