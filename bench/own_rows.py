"""Many small models, each on rows of its own.

own     one `fit_together(..., rows=)`
shared  one `fit_together` in which every model has the same rows, as many of them
loop    a `fit` for each model
"""

from dataclasses import replace
from typing import Any

import numpy as np

from bench.contenders.estimators import require, settings
from bench.trials import Job, Sample, Trial, timed
from bench.workloads import Workload, relative_error, synthetic

SMALL, EPOCHS = Workload("small", (16, 32, 32, 1), 32, 500, models=200), 30  # the rows are each model's


def trial(job: Job) -> Trial:
    import gpunn

    workload = SMALL.toy() if job.rehearse else SMALL
    X, y = synthetic(replace(workload, rows=workload.models * workload.rows))
    rows = list(np.random.default_rng(0).permutation(len(y)).reshape(workload.models, -1))
    if job.variant == "own":
        require(gpunn.fit_together, "rows")
    elif job.variant == "shared":
        rows = [rows[0]] * workload.models

    def fit(models: list[Any]) -> None:
        if job.variant == "own":
            gpunn.fit_together(models, X, y, rows=rows)
        elif job.variant == "shared":
            gpunn.fit_together(models, X[rows[0]], y[rows[0]])
        else:
            for model, own in zip(models, rows, strict=True):
                model.fit(X[own], y[own])

    def new_models() -> list[Any]:
        chosen: dict[str, Any] = settings(workload, job.epochs(EPOCHS)) | {"device": job.device}
        return [gpunn.MLPRegressor(**chosen).set_params(random_state=seed) for seed in range(workload.models)]

    yield None
    fit(new_models())
    while True:
        models = new_models()
        seconds = timed(fit, models)
        errors = [
            relative_error(model.predict(X[own]), y[own]) for model, own in zip(models, rows, strict=True)
        ]
        yield Sample(seconds, float(np.max(errors)), models[-1].engine_)
