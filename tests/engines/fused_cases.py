"""What the tests of `fused` share: fits with every option, and tasks that need no device."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

import gpunn
from gpunn.data.rows import Dataset
from gpunn.engines.cuda.fused.rules import Limits, forcing
from gpunn.engines.task import Task
from gpunn.program.architecture import Architecture
from gpunn.program.formulas.activations import activation_names
from gpunn.program.ops import Setting
from gpunn.program.parameters import Layout
from gpunn.program.stack import Stack
from gpunn.program.state import State
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters, Placement
from gpunn.training.loop import FitHooks
from gpunn.training.members import fit_members
from tests.support import REFERENCE, problem

FUSED = {"device": "cuda", "engine": "fused"}
FORMS = "block", "spread"
H100, T4 = Limits(227 * 1024, 132, 2), Limits(64 * 1024, 40, 32)
ADAM, NESTEROV = gpunn.Adam(0.01, weight_decay=0.1), gpunn.SGD(0.02, momentum=0.8, nesterov=True)


@dataclass(frozen=True)
class Case:
    """With `everything`: dropout, sample weights, a penalty, clipping, and scaled inputs and targets."""

    sizes: tuple
    loss: object
    activation: object = "relu"
    optimizer: object = ADAM
    everything: bool = False
    precision: str = "float64"
    stored: str = "float64"
    rows: int = 90
    batch: int = 40
    epochs: int = 2
    dropout: float = 0.0
    layers: dict = field(default_factory=dict)  # options of the architecture
    training: dict = field(default_factory=dict)  # hyperparameters

    @property
    def architecture(self):
        activations = activation_names(self.activation, len(self.sizes) - 2)
        return Architecture(self.sizes, activations, self.loss, **{"loss_parameter": 0.3} | self.layers)

    def data(self):
        X, T = problem(self.rows, self.sizes[0], self.architecture.targets, self.loss)
        return (np.abs(2 * X) if self.stored == "uint8" else X).astype(self.stored), T

    def fit(self, where, seed=0, data=None, weights=None, dropout=None, **changes):
        rng, architecture = np.random.default_rng(seed), self.architecture
        loss = self.loss if isinstance(self.loss, str) else "huber"
        sizes = self.sizes[0], architecture.targets
        reader = gpunn.Network(sizes, loss=loss, random_state=seed, precision=self.precision, **where)
        # Not the usual initial values, under which an embedding's waves would have no gradient.
        parameters = rng.uniform(-1, 1, architecture.n_parameters) / np.sqrt(max(self.sizes))
        rate = (self.dropout or 0.25 * self.everything) if dropout is None else dropout
        rates = (rate,) * (len(self.sizes) - 2)
        state = State(architecture, parameters, rates, generator=reader._state.generator)
        hyper = Hyperparameters(self.optimizer, self.epochs, self.batch, **self.training)
        X, T = data or self.data()
        if self.everything:
            weights = rng.integers(0, 4, len(T)) / 2 if weights is None else weights
            hyper = replace(hyper, penalty=0.3, max_norm=0.5)
            state.input_scaling = rng.uniform(0.5, 1.5, (2, self.sizes[0]))
            if architecture.objective.classifies:
                hyper = replace(hyper, label_smoothing=0.1)
            else:
                state.target_scaling = rng.uniform(0.5, 1.5, (2, self.sizes[-1]))
        begin_run(state, replace(hyper, **changes), Placement.of(reader), state.generator)
        rows = reader._read(X, T, weights, np.dtype(self.precision))
        if architecture.ignores_missing:
            rows.data.targets[::3, 0] = np.nan
        return ModelFit(state, Placement.of(reader), rows)

    def trained(self, form, **options):
        """One model, in a form of `fused` or with None by NumPy."""
        return trained(form, self.fit(FUSED if form else REFERENCE, **options))[0]

    def task(self, models=1, total_steps=10**7):
        """With no device behind it."""
        architecture, dtype = self.architecture, "float64" if self.precision == "float64" else "float32"
        layout = Layout(architecture.parameters, 4)
        zeros = np.broadcast_to(np.zeros((), dtype), (2, models, layout.size))
        settings = np.zeros((models, len(Setting)))
        settings[:, [Setting.PENALTY, Setting.MAX_NORM]] = (1, 1) if self.everything else (0, np.inf)
        stack = Stack(architecture, layout, zeros[0], self.precision, "adam", zeros, settings)
        stack.dropout = np.full((models, len(self.sizes) - 2), self.dropout or 0.25 * self.everything)
        if self.everything:
            stack.input_scaling, stack.target_scaling = (np.ones((models, 2, self.sizes[i])) for i in (0, -1))
        targets = (
            np.zeros(1, np.int32) if self.loss == "cross_entropy" else np.zeros((1, self.sizes[-1]), dtype)
        )
        data = Dataset(np.zeros((1, self.sizes[0]), self.stored), targets)
        return Task(stack, data, self.batch, 1, self.everything, (1, 1, 1), total_steps=total_steps)


def workload(sizes, loss, batch, activation="relu", **options):
    """As the benchmarks have it, for one step."""
    settings = {"precision": "float32", "stored": "float32", "rows": batch, "batch": batch, "epochs": 1}
    return Case(sizes, loss, activation, gpunn.Adam(), **settings | options)


TINY = workload((8, 32, 32, 1), "squared_error", 32)
MANY = workload((16, 64, 64, 1), "squared_error", 128)
TABULAR = workload((54, 128, 128, 7), "cross_entropy", 256)
MNIST = workload((784, 256, 128, 10), "cross_entropy", 128)
MODERN = replace(
    TABULAR, activation="silu", dropout=0.1, layers={"embedding": 6, "layer_norm": True, "residual": True}
)


def trained(form, *fits):
    with forcing(form):
        fit_members(fits, FitHooks(None, shows_progress=False, independent=True))
    assert {fit.engine for fit in fits} == {fits[0].placement.engine}
    return fits


def outcome(fit):
    assert fit.error is None
    return [fit.state.parameters, fit.state.moments, np.array(fit.state.progress.history.loss)]


def digest(fit):
    assert all(np.isfinite(part).all() for part in outcome(fit))
    return hashlib.sha256(b"".join(part.tobytes() for part in outcome(fit))).hexdigest()
