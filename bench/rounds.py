"""Interleaved rounds: one process a contender, all but one of them stopped at any moment."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from tempfile import TemporaryDirectory
from typing import Any

from bench.machine import ROOT, environment
from bench.report import Cell
from bench.trials import Job


class Worker:
    """A contender's process, in a group of its own so that its joblib workers stop and end with it."""

    def __init__(self, job: Job) -> None:
        argument = json.dumps(asdict(replace(job, started=time.monotonic())))
        self.process: Any = subprocess.Popen(
            [sys.executable, "-m", "bench.worker", argument],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=ROOT,
            env=environment(job.device, job.caches),
            process_group=0,
        )

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def receive(self) -> dict[str, Any]:
        line = self.process.stdout.readline()
        self._signal(signal.SIGSTOP)  # idle BLAS and OpenMP threads spin, and would slow the next contender
        return dict(json.loads(line)) if line else {"status": "failed", "note": "its process died"}

    def ask(self) -> dict[str, Any]:
        self._signal(signal.SIGCONT)
        with suppress(BrokenPipeError):
            self.process.stdin.write(b"\n")
        return self.receive()

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        self.process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)  # a clean exit lets joblib remove its shared memory
        self._signal(signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()


def _once(job: Job, uncached: bool) -> dict[str, Any]:
    with (
        TemporaryDirectory() as empty,
        closing(Worker(replace(job, caches=empty) if uncached else job)) as worker,
    ):
        return worker.receive()


def measure(jobs: list[Job], rounds: int, *, fresh: bool = False, uncached: bool = False) -> list[Cell]:
    """One cell a job.

    With `fresh`, each sample comes from a new process. One before them fills the caches of compiled code,
    unless `uncached` asks for empty ones each time.
    """
    cells = [Cell(job.row, job.workload, job.contender) for job in jobs]
    with ExitStack() as stack:
        workers = [] if fresh else [stack.enter_context(closing(Worker(job))) for job in jobs]
        for i, cell in enumerate([] if uncached else cells):
            reply = _once(jobs[i], uncached) if fresh else workers[i].receive()
            if reply["status"] != "ok":
                cell.record(reply)
        for turn in range(rounds):
            for i in [(i + turn) % len(jobs) for i in range(len(jobs))]:  # no one always goes first
                if cells[i].status == "ok":
                    cells[i].record(_once(jobs[i], uncached) if fresh else workers[i].ask())
    return cells
