"""Learning online: one small batch, then one row predicted, again and again, with the data on the host."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from bench.trials import CHECKED_ROWS, Job, Sample, Trial, timed
from bench.workloads import Array

HIDDEN, BATCH, CALLS = (64, 64), 32, 2000
INPUTS, OUTPUTS = 4, 2


class Learner(NamedTuple):
    learn: Callable[[Array, Array], object]
    predict: Callable[[Array], Array]
    note: Callable[[], str] = str


def _estimator(job: Job, hidden: tuple[int, ...], rate: float) -> Learner:
    settings: dict[str, Any] = {"hidden_layer_sizes": hidden, "learning_rate_init": rate, "random_state": 0}
    if job.contender == "sklearn":
        from sklearn.neural_network import MLPRegressor

        model = MLPRegressor(**settings)
    elif job.variant == "network":
        import gpunn

        net, adam = (
            gpunn.Network([INPUTS, *hidden, OUTPUTS], loss="squared_error", device=job.device),
            gpunn.Adam(rate),
        )
        learn = getattr(net, "partial_fit", partial(net.fit, epochs=1))  # as a baseline may have to
        return Learner(partial(learn, optimizer=adam), net.predict, lambda: net.engine_)
    else:
        import gpunn

        model = gpunn.MLPRegressor(**settings, device=job.device, engine=job.variant)
    return Learner(model.partial_fit, model.predict, lambda: getattr(model, "engine_", ""))


def _torch(job: Job, hidden: tuple[int, ...], rate: float) -> Learner:
    import torch
    from torch import nn

    from bench.contenders.with_torch import prepare

    prepare(job.device, "float32")
    torch.set_num_threads(1)  # the fastest for steps this small
    torch.manual_seed(0)
    first, second = hidden
    layers = [nn.Linear(INPUTS, first), nn.ReLU(), nn.Linear(first, second), nn.ReLU()]
    model = nn.Sequential(*layers, nn.Linear(second, OUTPUTS)).to(job.device)
    adam = torch.optim.Adam(model.parameters(), rate, fused=True)

    def learn(X: Array, y: Array) -> None:
        adam.zero_grad()
        predicted = model(torch.as_tensor(X, device=job.device))
        loss: Any = nn.functional.mse_loss(predicted, torch.as_tensor(y, device=job.device))
        loss.backward()
        adam.step()

    def predict(X: Array) -> Array:
        with torch.inference_mode():
            return model(torch.as_tensor(X, device=job.device)).cpu().numpy()

    return Learner(learn, predict)


def trial(job: Job) -> Trial:
    """Microseconds for a step and a prediction, over the whole life of a new model."""
    calls, hidden, rate = (20, (8, 8), 0.03) if job.rehearse else (CALLS, HIDDEN, 1e-3)
    rng = np.random.default_rng(0)
    X = rng.standard_normal((calls, BATCH, INPUTS), dtype=np.float32)
    y = np.tanh(X @ rng.standard_normal((INPUTS, OUTPUTS), dtype=np.float32))
    checked_X, checked_y = X.reshape(-1, INPUTS)[:CHECKED_ROWS], y.reshape(-1, OUTPUTS)[:CHECKED_ROWS]
    new = _torch if job.contender == "torch-eager" else _estimator

    def live(learner: Learner) -> None:
        for batch, targets in zip(X, y, strict=True):
            learner.learn(batch, targets)
            learner.predict(batch[:1])

    learner = new(job, hidden, rate)
    yield None
    live(learner)  # loads whichever engine so many calls take
    while True:
        learner = new(job, hidden, rate)
        seconds = timed(live, learner)
        error = np.mean((learner.predict(checked_X) - checked_y) ** 2) / checked_y.var()
        yield Sample(1e6 * seconds / calls, float(error), learner.note())
