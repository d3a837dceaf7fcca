"""`Network`: a multilayer perceptron exactly as docs/mathematics.md states it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import to_host
from gpunn.data.rows import Rows
from gpunn.data.summary import Summary
from gpunn.engines.device import weight_type
from gpunn.engines.ops import Dataset
from gpunn.formulas.activations import activation_names
from gpunn.formulas.losses import LOSSES, loss_parameter
from gpunn.inference import inspection
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Architecture, Array
from gpunn.model import FitOptions, Given, fit_model
from gpunn.optimizers import SGD, Adam, Optimizer
from gpunn.scaling import Scaling, as_scaling, scaling_of, with_scaling
from gpunn.state import FORMAT_VERSION, History, Progress, State, check_version
from gpunn.storage import files
from gpunn.storage.files import PathLike
from gpunn.training import randomness
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters
from gpunn.training.placement import Placement, settle_here
from gpunn.training.ranks import Ranks
from gpunn.training.resuming import resumed_fit


def flatten_theta(theta: Any, dtype: np.dtype[Any]) -> tuple[tuple[int, ...], Array]:
    """The layers' sizes and the flat parameters, from matrices that are checked to chain."""
    if not isinstance(theta, list | tuple) or not theta:
        raise ValueError(f"theta={theta!r} is not a list of matrices. Give [Θ1, Θ2, …], even for one layer.")
    matrices = [to_host(reading.as_numbers(f"theta[{i}]", matrix)) for i, matrix in enumerate(theta)]
    for i, matrix in enumerate(matrices):
        if matrix.ndim != 2 or matrix.shape[0] < 1 or matrix.shape[1] < 2:
            raise ValueError(
                f"theta[{i}] has shape {matrix.shape}. Give (units, 1 + inputs), biases in column 0."
            )
        if i and matrix.shape[1] != 1 + (units := len(matrices[i - 1])):
            raise ValueError(
                f"theta[{i}] has shape {matrix.shape}, which does not chain with the {units} units below. "
                f"Give it {1 + units} columns: the bias, then one for each of those units."
            )
        reading.check_finite(f"theta[{i}]", matrix, dtype)
    sizes = (matrices[0].shape[1] - 1, *map(len, matrices))
    return sizes, np.concatenate([matrix.T.ravel() for matrix in matrices], dtype=dtype)


class Network:
    """A multilayer perceptron with `layer_sizes` units: the inputs first, the outputs last.

    `activation` and `dropout` are one value for all hidden layers, or one each. The loss fixes the
    output's activation. `quantile` and `huber_delta` belong to the losses of those names.

    >>> net = Network([2, 8, 1], activation="tanh", loss="binary_cross_entropy", random_state=0)
    >>> X = [[0, 0], [1, 0], [0, 1], [1, 1]]
    >>> history = net.fit(X, [0, 1, 1, 0], epochs=100, optimizer=Adam(0.1))
    >>> net.predict(X).round().ravel().tolist()
    [0.0, 1.0, 1.0, 0.0]
    """

    engine_: str  # that the latest fit ran on
    _checkpoint: tuple[str, float] | None = None

    def __init__(
        self,
        layer_sizes: Sequence[int],
        activation: str | Sequence[str] = "relu",
        loss: str = "cross_entropy",
        dropout: float | Sequence[float] = 0.0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        *,
        quantile: float = 0.5,
        huber_delta: float = 1.0,
        device: str = "auto",
        precision: str = "float32",
        engine: str = "auto",
    ) -> None:
        if not isinstance(layer_sizes, Sized) or isinstance(layer_sizes, str) or len(layer_sizes) < 2:
            raise ValueError(f"layer_sizes={layer_sizes!r} is too short. Give [inputs, …hidden…, outputs].")
        sizes = checks.layer_sizes("layer_sizes", layer_sizes)
        checks.network_size("layer_sizes", sizes)
        parameter = loss_parameter(checks.one_of("loss", loss, LOSSES), quantile, huber_delta)
        architecture = Architecture(sizes, activation_names(activation, len(sizes) - 2), loss, parameter)
        rates = checks.dropout_rates(dropout, len(sizes) - 2)
        vars(self).update(vars(Placement(device, precision, engine)))
        generator = randomness.generator_for(random_state)
        parameters = randomness.initial_parameters(
            architecture, activation, generator, weight_type(precision)
        )
        self._hold(State(architecture, parameters, rates, generator=randomness.state_of(generator)))

    device: str
    precision: str
    engine: str

    @classmethod
    def from_theta(
        cls,
        theta: Sequence[Any],
        activation: str | Sequence[str] = "relu",
        loss: str = "cross_entropy",
        **options: Any,
    ) -> Network:
        """With copies of these matrices, each (units, 1 + inputs), and the constructor's options."""
        sizes, _ = flatten_theta(theta, np.dtype(np.float64))
        network = cls(sizes, activation, loss, **options)
        network.theta = list(theta)
        return network

    @classmethod
    def _around(cls, state: State, placement: Placement) -> Network:
        network = cls.__new__(cls)
        vars(network).update(vars(placement))
        network._hold(state)
        return network

    def _hold(self, state: State) -> None:
        self._state, self._predictor = state, Predictor([state])
        self._views = state.architecture.layout.theta(state.parameters)
        self._theta = list(self._views)

    def _current(self) -> State:
        """The state, with whatever has been put into the list `theta` taken in."""
        if len(self._theta) != len(self._views) or not all(map(operator.is_, self._theta, self._views)):
            assigned, self._theta = self._theta, list(self._views)
            self.theta = assigned
        return self._state

    @property
    def theta(self) -> list[Array]:
        """Θ⁽¹⁾ … Θ⁽ᴸ⁾ as NumPy arrays, (units, 1 + inputs) with the bias in column 0. Changes take effect."""
        self._current()
        return self._theta

    @theta.setter
    def theta(self, theta: Sequence[Any]) -> None:
        sizes, parameters = flatten_theta(theta, self._state.parameters.dtype)
        if sizes != self.layer_sizes:
            raise ValueError(
                f"theta has layers of {sizes} units, not {self.layer_sizes}. Use Network.from_theta."
            )
        self._hold(replace(self._state, parameters=parameters))  # arrays taken out earlier keep their values

    @property
    def scaling_(self) -> Scaling | None:
        """How the inputs and targets are standardised, as in an estimator's `network_`; or None."""
        return scaling_of(self._state)

    @scaling_.setter
    def scaling_(self, scaling: Any) -> None:
        state = self._current()
        self._hold(with_scaling(state, as_scaling(scaling), LOSSES[state.architecture.loss].classifies))

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return self._state.architecture.sizes

    @property
    def history_(self) -> History:
        """Of the latest fit, or of the one in progress."""
        return self._state.progress.history

    def __repr__(self) -> str:
        architecture = self._state.architecture
        names = architecture.activations or ("relu",)
        activation = names[0] if len(set(names)) == 1 else list(names)
        return f"Network({list(architecture.sizes)}, activation={activation!r}, loss={architecture.loss!r})"

    def _ready(self, X: Any) -> tuple[Predictor, Any]:
        self._current()
        return self._predictor, reading.read_inputs(X, self.layer_sizes[0])

    def predict(self, X: Any) -> Array:
        """The output y, (rows, outputs), where X lives."""
        predictor, X = self._ready(X)
        dtype = predictor.output_type(X)
        return predictor.map(self.device, X, lambda u: predictor.outputs(u, dtype)[0].T)

    def forward(self, X: Any) -> inspection.Forward:
        """Every layer's `u` and `h`, without dropout."""
        predictor, X = self._ready(X)
        return inspection.forward(predictor, predictor.device_for(self.device, X), X)

    def backward(self, X: Any, T: Any) -> inspection.Backward:
        """The `loss`, every layer's `delta` and the `gradients`, without dropout. No weight changes."""
        data = self._read(X, T, None, self._current().parameters.dtype).data
        return inspection.backward(
            self._predictor, self._predictor.device_for(self.device, data.X), data.X, data.targets
        )

    def _read(self, X: Any, T: Any, weights: Any, dtype: np.dtype[Any], held_out: bool = False) -> Rows:
        names = ("X_val", "y_val", "sample_weight_val") if held_out else ("X", "T", "sample_weight")
        X = reading.read_inputs(X, self.layer_sizes[0], names[0])
        reading.check_finite(names[0], X, dtype)
        T = reading.read_targets(T, X.shape[0], self._state.architecture, dtype, names[1])
        return Rows(Dataset(X, T), reading.read_weights(weights, X.shape[0], dtype, names[2]))

    def _read_both(self, given: Given) -> tuple[Rows, Rows | None]:
        dtype, validates = weight_type(self.precision), given.held_out[0] is not None
        reading.check_validation_arguments(*given.held_out)
        rows = replace(self._read(*given.training, dtype), total=given.ranks.sum)
        validation = (
            replace(self._read(*given.held_out, dtype, True), total=rows.total) if validates else None
        )
        rows.total(Summary(len(rows), {"Whether there is validation data": validates}))
        return rows, validation

    def fit(
        self,
        X: Any,
        T: Any,
        epochs: int = 10,
        batch_size: int = 128,
        optimizer: Optimizer | None = None,
        shuffle: bool = True,
        *,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Network], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float = 60.0,
        comm: Any = None,
    ) -> History:
        """Train on from the present weights, by default with `Adam()`.

        T is one row of targets for each row of X; for classification also integer labels.
        `callback(net)` runs after each epoch and stops the fit by returning True. `checkpoint` names
        a file for `resume`. With `comm`, an MPI communicator, X and T are this process's share.
        """
        earlier = self._current().parameters

        def begin(given: Given) -> list[ModelFit]:
            if not isinstance(optimizer, SGD | Adam | None):
                raise ValueError(
                    f"optimizer={optimizer!r} is unknown. Use gpunn.Adam(...) or gpunn.SGD(...)."
                )
            hyperparameters = Hyperparameters(
                optimizer or Adam(),
                checks.whole_number("epochs", epochs),
                checks.whole_number("batch_size", batch_size),
                checks.flag("shuffle", shuffle),
            )
            placement, state = Placement.of(self), self._state.copy()
            state.progress = Progress()
            generator = state.generator or randomness.state_of(randomness.generator_for(None))
            begin_run(state, hyperparameters, placement, generator)
            return [ModelFit(state, placement, *self._read_both(given), earlier_parameters=earlier)]

        given = Given((X, T, sample_weight), (X_val, y_val, sample_weight_val), Ranks(comm))
        fit_model(self, given, begin, FitOptions(callback, checkpoint, checkpoint_interval))
        return self.history_

    def resume(
        self,
        X: Any,
        T: Any,
        *,
        sample_weight: Any = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Network], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float | None = None,
        comm: Any = None,
    ) -> History:
        """Finish the fit that a loaded checkpoint was in, given the same data, saving to the same file."""
        state = self._current()

        def take_up(given: Given) -> list[ModelFit]:
            return [resumed_fit(state, Placement.of(self), *self._read_both(given), given.ranks)]

        given = Given((X, T, sample_weight), (X_val, y_val, sample_weight_val), Ranks(comm))
        fit_model(self, given, take_up, FitOptions(callback, checkpoint, checkpoint_interval, resumes=True))
        return self.history_

    def _show(self, fits: Sequence[ModelFit]) -> None:
        (fit,) = fits
        fit.state.generator, self.engine_ = fit.run.generator, fit.engine or getattr(self, "engine_", "")
        self._hold(fit.state)

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        fits[0].take_weights(self._current())

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        fits[0].keep_buffer()
        self._show(fits)

    def save(self, path: PathLike, optimizer: bool = True) -> None:
        """Write one safetensors file, atomically. `optimizer=False` keeps only what prediction needs."""
        files.write(path, self._encode(optimizer))

    def to_onnx(self, path: PathLike, *, dtype: Any = None) -> None:
        """Write an ONNX graph from `X`, with any number of rows, to `y`, in `dtype` or the weights' own."""
        from gpunn.storage.onnx_export import export

        export(path, [self._current()], dtype=dtype)

    def to_torch(self) -> Any:
        """A `torch.nn.Sequential` in `eval()` mode, with copies of the weights, that gives `predict`'s y."""
        from gpunn.storage.to_torch import to_torch

        return to_torch([self._current()], as_estimator=False)

    def _encode(self, optimizer: bool) -> dict[str, Any]:
        placement, state = vars(Placement.of(self)), self._current().encode(optimizer)
        return {"kind": "Network", **placement, "engine_": getattr(self, "engine_", None), "state": state}

    def _restore(self, encoded: dict[str, Any]) -> Network:
        vars(self).update(vars(Placement(encoded["device"], encoded["precision"], encoded["engine"])))
        if encoded["engine_"]:
            self.engine_ = encoded["engine_"]
        state = State.decode(encoded["state"])
        checks.one_of("loss", state.architecture.loss, LOSSES)
        activation_names(state.architecture.activations, state.architecture.depth - 1)
        self._hold(state)
        settle_here(self)
        return self

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Network:
        return cls.__new__(cls)._restore(encoded)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **self._encode(True)}

    def __setstate__(self, encoded: dict[str, Any]) -> None:
        check_version(encoded["version"], "This pickle")
        self._restore(encoded)
