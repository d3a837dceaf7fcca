"""One contender's process: answers once on starting, then once for each line that it reads."""

import importlib
import json
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from bench import host_gap, losses, online, own_rows, ranks, trials
from bench.contenders import Missing, NotApplicable
from bench.trials import Job

TRIALS = trials.TRIALS | {
    "online": online.trial,
    "gaussian": losses.trial,
    "derivatives": losses.trial,
    "own-rows": own_rows.trial,
    "host-gap": host_gap.trial,
    "ranks": ranks.trial,
}
_ON_TABLES = {
    "table-one": "one_row",
    "table-memory": "fit_memory",
    "table-growth": "growth",
    "streaming": "streaming",
}
PEERS = ("sklearn", "torch", "jax", "jaxlib")
AT_MAX_ITER = "Stochastic Optimizer"  # how scikit-learn's warning starts; every fit here runs to max_iter


def replies(job: Job) -> Iterator[dict[str, Any]]:
    try:
        # Those on tables import pandas, which would count in the other rows' memory and start-up.
        trial = TRIALS.get(job.row) or getattr(
            importlib.import_module("bench.table_trials"), _ON_TABLES[job.row]
        )
        for sample in trial(job):
            yield {"status": "ok"} | (asdict(sample) if sample else {})
    except Missing as error:
        yield {"status": "missing", "note": str(error)}
    except NotApplicable as error:
        yield {"status": "not applicable", "note": str(error)}
    except Exception as error:  # one contender's failure must not cost the others their turn
        if isinstance(error, ModuleNotFoundError) and error.name in PEERS:
            yield {"status": "missing", "note": f"{error.name} is not installed"}
        else:
            traceback.print_exc()
            yield {"status": "failed", "note": f"{type(error).__name__}: {error}"}


def main() -> None:
    channel = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints stays out of the replies
    warnings.filterwarnings("ignore", message=f"{AT_MAX_ITER}|.*max_iter")
    job = Job(**json.loads(sys.argv[1]))
    if job.checkout:
        sys.path.insert(0, job.checkout)  # bench itself is imported by now, and gpunn is not
    for reply in replies(job):
        print(json.dumps(reply), file=channel, flush=True)
        if not sys.stdin.readline():
            break


if __name__ == "__main__":
    main()
