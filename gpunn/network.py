"""`Network`: a multilayer perceptron exactly as docs/mathematics.md states it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.rows import Rows
from gpunn.data.summary import Summary
from gpunn.data.targets import read_targets, without_weight
from gpunn.design import Design, read_loss, with_new_head
from gpunn.engines.device import weight_type
from gpunn.engines.ops import Dataset
from gpunn.formulas.activations import Activation, read_activation
from gpunn.formulas.losses import LOSSES, Loss, loss_parameter
from gpunn.inference import inspection
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.model import FitOptions, Given, fit_model
from gpunn.optimizers import SGD, Adam, Optimizer
from gpunn.scaling import Scaling, as_scaling, scaling_of, with_scaling
from gpunn.state import History, Progress, State, check_version
from gpunn.storage import files
from gpunn.storage.files import PathLike
from gpunn.theta import flatten_theta, with_theta
from gpunn.training import randomness
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters
from gpunn.training.placement import Placement, settle_here
from gpunn.training.ranks import Ranks
from gpunn.training.resuming import resumed_fit


class Network:
    """A multilayer perceptron with `layer_sizes` units: the inputs first, the outputs last.

    layer_sizes : sequence of int
    activation : name or Activation, or one for each hidden layer
        "relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid", "sine"
        or "identity".
    loss : name or Loss
        "cross_entropy", "binary_cross_entropy" and "poisson" bring their own output activation;
        "squared_error", "half_squared_error", "absolute_error", "huber" and "quantile" have none.
    dropout : float, or one for each hidden layer
    random_state : int, a NumPy generator or None
        Decides the initial weights, the order of the rows and the dropout masks.
    output_activation : name, Activation or None
        For a loss that has none of its own.
    quantile : float, or a list with one for each output
        What loss="quantile" estimates.
    huber_delta : float
        The error past which loss="huber" is linear.
    embedding : int
        Learned waves for each feature, which the first layer sees beside the feature.
    embedding_scale : float
        The standard deviation of their initial frequencies.
    layer_norm : bool
        Normalise each hidden layer's u over its units.
    residual : bool
        Add a hidden layer's input to its output, where the hidden layer below is as wide.
    frozen_layers : int
        The first so many of `theta` do not train. It can be assigned later.
    weight_averaging : float
        A decay such as 0.99: validation and predictions use the weights' moving average. Likewise assignable.
    missing_targets : "error" or "ignore"
        With "ignore", a NaN in T adds nothing to the loss, and a row of NaN has weight 0.
    device : "auto", "cpu", "cuda" or "cuda:N"
    precision : "float32", "float64", "tf32" or "bfloat16"
    engine : "auto", "eager", "compiled", "graph" or "fused"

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
        activation: str | Activation | Sequence[str | Activation] = "relu",
        loss: str | Loss = "cross_entropy",
        dropout: float | Sequence[float] = 0.0,
        random_state: int | np.random.RandomState | np.random.Generator | None = None,
        *,
        output_activation: str | Activation | None = None,
        quantile: float | Sequence[float] = 0.5,
        huber_delta: float = 1.0,
        embedding: int = 0,
        embedding_scale: float = 0.3,
        layer_norm: bool = False,
        residual: bool = False,
        frozen_layers: int = 0,
        weight_averaging: float = 0.0,
        missing_targets: str = "error",
        device: str = "auto",
        precision: str = "float32",
        engine: str = "auto",
    ) -> None:
        if not isinstance(layer_sizes, Sized) or isinstance(layer_sizes, str) or len(layer_sizes) < 2:
            raise ValueError(f"layer_sizes={layer_sizes!r} is too short. Give [inputs, …hidden…, outputs].")
        sizes = checks.layer_sizes("layer_sizes", layer_sizes)
        design, loss = Design.read(locals(), len(sizes) - 2), read_loss(loss, LOSSES)
        architecture = design.architecture(sizes, loss, loss_parameter(loss, quantile, huber_delta))
        checks.network_size("layer_sizes", architecture)
        vars(self).update(vars(Placement(device, precision, engine)))
        generator = randomness.generator_for(random_state)
        state = design.new_state(architecture, generator, weight_type(precision))
        self._hold(replace(state, generator=randomness.state_of(generator)))

    device: str
    precision: str
    engine: str

    @classmethod
    def from_theta(
        cls,
        theta: Sequence[Any],
        activation: str | Activation | Sequence[str | Activation] = "relu",
        loss: str | Loss = "cross_entropy",
        **options: Any,
    ) -> Network:
        """With copies of these matrices, each (units, 1 + inputs), and the constructor's options.

        The parameters of an embedding or of layer norm are not among them, and get their initial values.
        """
        (inputs, *units), _ = flatten_theta(theta, np.dtype(np.float64))
        features = inputs // (1 + checks.whole_number("embedding", options.get("embedding", 0), 0))
        network = cls([features, *units], activation, loss, **options)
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
        if sizes != (own := self._state.architecture.layout.sizes):
            raise ValueError(f"theta has layers of {sizes} units, not {own}. Use Network.from_theta.")
        self._hold(with_theta(self._state, parameters))

    @property
    def frozen_layers(self) -> int:
        return self._state.architecture.frozen_layers

    @frozen_layers.setter
    def frozen_layers(self, count: int) -> None:
        state, count = self._current(), checks.whole_number("frozen_layers", count, 0)
        self._hold(replace(state, architecture=replace(state.architecture, frozen_layers=count)))

    @property
    def weight_averaging(self) -> float:
        return self._state.weight_averaging

    @weight_averaging.setter
    def weight_averaging(self, decay: float) -> None:
        self._hold(replace(self._current(), weight_averaging=checks.number("weight_averaging", decay, 0, 1)))

    @property
    def scaling_(self) -> Scaling | None:
        """How the inputs and targets are standardised, as in an estimator's `network_`; or None."""
        return scaling_of(self._state)

    @scaling_.setter
    def scaling_(self, scaling: Any) -> None:
        state = self._current()
        self._hold(with_scaling(state, as_scaling(scaling), state.architecture.objective.classifies))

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
        options = {"activation": activation, "loss": architecture.loss}
        shown = ("output_activation", "embedding", "layer_norm", "residual", "frozen_layers")
        options |= {name: getattr(architecture, name) for name in shown if getattr(architecture, name)}
        listed = ", ".join(f"{name}={value!r}" for name, value in options.items())
        return f"Network({list(architecture.sizes)}, {listed})"

    def with_new_head(
        self,
        classes_or_outputs: int | Sized,
        *,
        loss: str | Loss | None = None,
        output_activation: str | Activation | None = None,
        quantile: float | Sequence[float] = 0.5,
        huber_delta: float = 1.0,
        frozen_layers: int | None = None,
    ) -> Network:
        """A copy whose last layer is new and has so many outputs, or one for each of these classes.

        With `loss`, the head has that loss and the options beside it; else it keeps this network's.
        """
        state, count = self._current(), classes_or_outputs
        is_listed = isinstance(count, Sized) and not isinstance(count, str)
        outputs = checks.whole_number("classes_or_outputs", len(count) if is_listed else count)  # type: ignore[arg-type]
        head: dict[str, Any] = {"sizes": (*self.layer_sizes[:-1], outputs)}
        if loss is not None:
            head |= {"loss": read_loss(loss, LOSSES), "output_activation": None}
            head["loss_parameter"] = loss_parameter(loss, quantile, huber_delta)
        if output_activation is not None:
            head["output_activation"] = read_activation("output_activation", output_activation)
        if frozen_layers is not None:
            head["frozen_layers"] = checks.whole_number("frozen_layers", frozen_layers, 0)
        generator = randomness.restored(state.generator) if state.generator else randomness.generator_for(0)
        state = with_new_head(state, replace(state.architecture, **head), generator)
        return self._around(replace(state, generator=randomness.state_of(generator)), Placement.of(self))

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
        rows = self._read(X, T, None, self._current().parameters.dtype)
        X, device = rows.data.X, self._predictor.device_for(self.device, rows.data.X)
        result = inspection.backward(self._predictor, device, X, rows.data.targets)
        factor = len(rows) / (rows.total_weight or 1)  # a row whose targets are all missing does not count
        return replace(result, loss=factor * result.loss, gradients=[factor * g for g in result.gradients])

    def input_gradients(self, X: Any) -> Array:
        """The derivative of `predict` by each input, (rows, outputs, inputs)."""
        predictor, X = self._ready(X)
        return inspection.input_gradients(predictor, predictor.device_for(self.device, X), X)

    def _read(self, X: Any, T: Any, weights: Any, dtype: np.dtype[Any], held_out: bool = False) -> Rows:
        names = ("X_val", "y_val", "sample_weight_val") if held_out else ("X", "T", "sample_weight")
        X = reading.read_inputs(X, self.layer_sizes[0], names[0])
        reading.check_finite(names[0], X, dtype)
        T, empty = read_targets(T, X.shape[0], self._state.architecture, dtype, names[1])
        weights = reading.read_weights(weights, X.shape[0], dtype, names[2])
        return Rows(Dataset(X, T), without_weight(weights, empty))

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
        self._hold(State.decode(encoded["state"]))
        settle_here(self)
        return self

    @classmethod
    def _decode(cls, encoded: dict[str, Any]) -> Network:
        return cls.__new__(cls)._restore(encoded)

    def __getstate__(self) -> dict[str, Any]:
        encoded = self._encode(True)
        return {"version": files.version_needed(encoded), **encoded}

    def __setstate__(self, encoded: dict[str, Any]) -> None:
        check_version(encoded["version"], "This pickle")
        self._restore(encoded)
