"""`Network`: a multilayer perceptron exactly as docs/mathematics.md states it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace
from typing import Any

import numpy as np

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import device_of
from gpunn.data.gradients import with_gradients
from gpunn.data.heads import Head, without_weight
from gpunn.data.rows import Dataset, Rows
from gpunn.data.summary import Summary
from gpunn.engines.device import weight_type
from gpunn.estimators.model import FitOptions, Given, fit_model, without_early_history
from gpunn.estimators.network_options import NetworkOptions, check_size, read_loss, with_new_head
from gpunn.estimators.visible import WeightHolder
from gpunn.estimators.weights import Scaling, as_scaling, flatten_theta, scaling_of, with_scaling
from gpunn.program.formulas.activations import Activation, read_activation
from gpunn.program.formulas.losses import LOSSES, loss_parameter
from gpunn.program.formulas.own_losses import Loss
from gpunn.program.layers.hash_grid import HashGrid
from gpunn.program.optimizers import SGD, Adam, Optimizer
from gpunn.program.parameters import Array
from gpunn.program.state import History, Progress, State
from gpunn.storage import files
from gpunn.storage.migrations import FORMAT_VERSION, check_version
from gpunn.storage.migrations.models import upgrade_model
from gpunn.storage.writing import PathLike
from gpunn.training import inspection, randomness
from gpunn.training.coordinates import with_bounds
from gpunn.training.ensemble import Ensemble, check_has_spread, ensemble_of
from gpunn.training.fit import ModelFit, begin_run
from gpunn.training.hyperparameters import Hyperparameters, Placement, settle_here
from gpunn.training.members import unchanged_on_failure
from gpunn.training.online import Stream
from gpunn.training.ranks import Ranks
from gpunn.training.resuming import resumed_fit
from gpunn.training.standardizing import in_own_units, standardized, with_loss_factor

_OPTIONS = ("optimizer",)  # the options that an error message may suggest


class Network(WeightHolder):
    """A multilayer perceptron with `layer_sizes` units: the inputs first, the outputs last.

    layer_sizes : sequence of int
    activation : name or Activation, or one for each hidden layer
        "relu", "leaky_relu", "elu", "gelu", "silu", "mish", "softplus", "tanh", "sigmoid", "sine"
        or "identity".
    loss : name, Loss or RowLoss
        "cross_entropy", "binary_cross_entropy", "poisson", "gamma" and "tweedie" bring an output activation;
        "squared_error", "half_squared_error", "absolute_error", "huber" and "quantile" have none.
        "gaussian" needs two outputs for each target: the means, and then each one's log σ.
    dropout : float, or one for each hidden layer
    random_state : int, a NumPy generator or None
        Decides the initial weights, the order of the rows and the dropout masks.
    output_activation : name, Activation or None
        For a loss that has none of its own.
    quantile : float, or a list with one for each output
        What loss="quantile" estimates.
    huber_delta : float
        The error past which loss="huber" is linear.
    tweedie_power : float, between 1 and 2
        loss="tweedie" takes the variance to grow as this power of the mean.
    embedding : int
        The number of periodic features, with learned frequencies, for each input. The first layer sees
        them beside the inputs.
    embedding_scale : float
        The standard deviation of their initial frequencies.
    encoding : HashGrid or None
        Learned features of 1 to 4 coordinates, which the first layer sees in their place.
    sine_frequency : float or None
        With activation="sine", SIREN's initial weights for this ω₀, such as 30.
    layer_norm : bool
        Normalise each hidden layer's u over its units.
    residual : bool
        Add a hidden layer's input to its output, where the hidden layer below is as wide.
    frozen_layers : int
        How many matrices of `theta`, counted from the first, do not train. It can be assigned later.
    weight_averaging : float
        A decay such as 0.99: validation and predictions use the weights' moving average.
        It can be assigned later.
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

    engine_: str  # the engine that ran the latest fit
    _checkpoint: tuple[str, float] | None = None
    _stream: Stream | None = None  # what the fast path of partial_fit keeps between calls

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
        tweedie_power: float = 1.5,
        embedding: int = 0,
        embedding_scale: float = 0.3,
        encoding: HashGrid | None = None,
        sine_frequency: float | None = None,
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
        options, loss = NetworkOptions.read(locals(), len(sizes) - 2), read_loss(loss, LOSSES)
        architecture = options.architecture(
            sizes, loss, loss_parameter(loss, quantile, huber_delta, tweedie_power)
        )
        check_size("layer_sizes", architecture)
        vars(self).update(vars(Placement(device, precision, engine)))
        generator = randomness.generator_for(random_state)
        state = options.new_state(architecture.retraced(), generator, weight_type(precision))
        self._state = replace(state, generator=randomness.state_of(generator), random_layers=len(sizes) - 1)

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
        """A network with copies of these matrices, each (units, 1 + inputs). Options are the constructor's.

        The parameters of an embedding or of layer norm are not among them, and get their initial values.
        """
        if options.get("encoding") is not None:
            raise ValueError(
                "theta does not hold the table of an encoding. Use Network(...), or load a model."
            )
        (inputs, *units), _ = flatten_theta(theta)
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

    def named_parameters(self) -> dict[str, Array]:
        """Copies of every parameter: "theta_1" and so on, and the vectors of an embedding or layer norm."""
        state = in_own_units(self._current())
        return inspection.by_name(state.architecture.layout, state.parameters.copy())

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
        """How training standardises the inputs and targets, or None.

        Assigning it changes no prediction of a trained network. Random initial weights adopt the new units.
        """
        return scaling_of(self._state)

    @scaling_.setter
    def scaling_(self, scaling: Any) -> None:
        self._hold(with_scaling(self._current(), as_scaling(scaling), weight_type(self.precision)))

    @property
    def layer_sizes(self) -> tuple[int, ...]:
        return self._state.architecture.sizes

    @property
    def history_(self) -> History:
        """The history of the latest fit, or of the one in progress."""
        return self._state.progress.history

    def __repr__(self) -> str:
        architecture = self._state.architecture
        names = architecture.activations or ("relu",)
        activation = names[0] if len(set(names)) == 1 else list(names)
        options = {"activation": activation, "loss": architecture.loss}
        options |= {
            k: v for k, v in architecture.options().items() if k in inspect.signature(Network).parameters
        }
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
        tweedie_power: float = 1.5,
        frozen_layers: int | None = None,
    ) -> Network:
        """A copy with a new last layer, which has this number of outputs, or one for each of these classes.

        If `loss` is given, the copy uses it with the options given here. Otherwise it keeps this network's.
        """
        state, count = self._current(), classes_or_outputs
        is_listed = isinstance(count, Sized) and not isinstance(count, str)
        outputs = checks.whole_number("classes_or_outputs", len(count) if is_listed else count)  # type: ignore[arg-type]
        head: dict[str, Any] = {"sizes": (*self.layer_sizes[:-1], outputs)}
        if loss is not None:
            head |= {"loss": read_loss(loss, LOSSES), "output_activation": None}
            head["loss_parameter"] = loss_parameter(loss, quantile, huber_delta, tweedie_power)
        if output_activation is not None:
            head["output_activation"] = read_activation("output_activation", output_activation)
        if frozen_layers is not None:
            head["frozen_layers"] = checks.whole_number("frozen_layers", frozen_layers, 0)
        generator = randomness.restored(state.generator) if state.generator else randomness.generator_for(0)
        state = with_new_head(state, replace(state.architecture, **head), generator)
        return self._around(replace(state, generator=randomness.state_of(generator)), Placement.of(self))

    def _ready(self, X: Any) -> tuple[Ensemble, Any]:
        return ensemble_of(self, [self._current()], None, Head), reading.read_inputs(X, self.layer_sizes[0])

    def _predicting_engine(self) -> str:
        """If `compiled` trained the network, its code is loaded already, so large predictions use it."""
        return "compiled" if getattr(self, "engine_", "") == "compiled" else self.engine

    def predict(self, X: Any, *, return_std: bool = False) -> Array:
        """The output y, (rows, outputs), on the same device as X.

        With loss="gaussian" and `return_std`, a pair: the means and their standard deviations.
        """
        ensemble, X = self._ready(X)
        if return_std:
            check_has_spread(ensemble.head)
        result = Ensemble.with_spread if return_std else Ensemble.outputs
        rows = ensemble.map(result, X, self.device, self._predicting_engine())
        return tuple(rows.swapaxes(0, 1)) if return_std else rows

    def forward(self, X: Any) -> inspection.Forward:
        """Every layer's `u` and `h`, without dropout."""
        ensemble, X = self._ready(X)
        return inspection.forward(ensemble, self.device, X)

    def backward(self, X: Any, T: Any) -> inspection.Backward:
        """The `loss`, every layer's `delta` and the `gradients`, without dropout. No weight changes."""
        ensemble, X = self._ready(X)
        return inspection.backward(ensemble, self.device, self._read(X, T, None, ensemble.dtype))

    def input_gradients(self, X: Any) -> Array:
        """The derivative of `predict` with respect to each input, (rows, outputs, inputs)."""
        ensemble, X = self._ready(X)
        return inspection.input_gradients(ensemble, self.device, X)

    def _read(
        self,
        X: Any,
        T: Any,
        weights: Any,
        dtype: np.dtype[Any],
        held_out: bool = False,
        head: Head | None = None,
        derivatives: tuple[Any, float] = (None, 1.0),
    ) -> Rows:
        names = ("X_val", "y_val", "sample_weight_val") if held_out else ("X", "T", "sample_weight")
        X = reading.read_inputs(X, self.layer_sizes[0], names[0])
        reading.check_finite(names[0], X, dtype)
        head = head or Head.of(self._state.architecture)
        T, empty = head.read(T, X.shape[0], dtype, names[1])
        weights = reading.read_weights(weights, X.shape[0], dtype, names[2])
        rows = Rows(Dataset(X, T), without_weight(weights, empty))
        return with_gradients(rows, head, derivatives, weights, dtype)

    def _read_both(self, given: Given) -> tuple[Rows, Rows | None]:
        dtype, validates = weight_type(self.precision), given.held_out[0] is not None
        reading.check_validation_arguments(*given.held_out)
        rows = replace(
            self._read(*given.training, dtype, derivatives=given.derivatives), total=given.ranks.sum
        )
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
        schedule: str = "constant",
        sample_weight: Any = None,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Network], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float = 60.0,
        comm: Any = None,
    ) -> History:
        """Continue training from the current weights, by default with `Adam()`.

        T is one row of targets for each row of X; for classification also integer labels.
        `y_gradients` are targets for `input_gradients`, with NaN where none is known: each row's loss gains
        `gradient_weight` times the sum of their squared errors.
        With schedule="cosine", the learning rate falls to 0 by the end of the last epoch.
        `callback(net)` runs after each epoch and stops the fit by returning True. `checkpoint` names
        a file for `resume`. With `comm`, an MPI communicator, X and T are this process's share.
        """
        hyperparameters = _hyperparameters(optimizer, epochs, batch_size, shuffle, schedule)

        def begin(given: Given) -> list[ModelFit]:
            state = replace(self._current(), progress=Progress())
            return [self._begin(state, hyperparameters, *self._read_both(given))]

        held_out, derivatives = (X_val, y_val, sample_weight_val), (y_gradients, gradient_weight)
        given = Given((X, T, sample_weight), held_out, Ranks(comm), derivatives)
        fit_model(self, given, begin, FitOptions(callback, checkpoint, checkpoint_interval))
        return self.history_

    def _begin(
        self,
        state: State,
        hyperparameters: Hyperparameters,
        rows: Rows,
        validation: Rows | None = None,
        is_partial: bool = False,
    ) -> ModelFit:
        state = replace(state, architecture=state.architecture.retraced())
        head, placement = Head.of(state.architecture), Placement.of(self)
        head.check_loss(rows.data.targets)
        state = with_bounds(state, rows, is_partial)
        if state.has_new_head and state.input_scaling is not None and not state.architecture.encoding:
            state = standardized(state, head, state.input_scaling, rows, is_new=False)
        if state.loss_factor is None or not state.progress.rows_seen:
            state = with_loss_factor(state, head, rows, keeps_units=state.loss_factor is not None)
        state = state.copy()
        generator = state.generator or randomness.state_of(randomness.generator_for(None))
        begin_run(state, hyperparameters, placement, generator)
        return ModelFit(state, placement, rows, validation, options=_OPTIONS)

    def partial_fit(
        self,
        X: Any,
        T: Any,
        batch_size: int = 128,
        optimizer: Optimizer | None = None,
        shuffle: bool = True,
        *,
        sample_weight: Any = None,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
    ) -> History:
        """One epoch, as `fit` would run it, but quick on a few rows. Its loss is added to `history_`."""
        state, stream = self._current(), self._stream
        settings = batch_size, optimizer, shuffle, self.device, self.precision, self.engine
        with unchanged_on_failure(self), device_of(X):
            dtype, head = weight_type(self.precision), stream.head if stream else None
            rows = self._read(X, T, sample_weight, dtype, False, head, (y_gradients, gradient_weight))
            # A single batch is the same in any order, and shuffling would take a third of such a call.
            is_one_batch = len(rows) <= checks.whole_number("batch_size", batch_size)
            shuffle = checks.flag("shuffle", shuffle) and not is_one_batch
            is_unchanged = state.architecture.retraced() is state.architecture
            if stream and is_unchanged and stream.settings == settings and stream.takes(state, rows):
                self._learn(stream, state, rows, shuffle)
                return self.history_
            fit = self._begin(
                state, _hyperparameters(optimizer, 1, batch_size, shuffle), rows, is_partial=True
            )
            fit.is_partial, fit.expected_epochs = True, stream.expected_calls if stream else 1
            fit_model(self, Given((X, T, sample_weight)), lambda _: [fit], FitOptions())
            self._stream = Stream(fit, stream, settings)
        return self.history_

    def _learn(self, stream: Stream, state: State, rows: Rows, shuffle: bool) -> None:
        assert state.generator
        seed = randomness.dropout_seed(state.generator, state.progress.rows_seen) if any(state.dropout) else 0
        if shuffle:
            generator, stream.generator = stream.generator or randomness.restored(state.generator), None
            state, self.engine_ = stream.learn(state, rows, generator.permutation(len(rows)), seed)
            state.generator, stream.generator = randomness.state_of(generator), generator
        else:
            stream.order = stream.order if len(stream.order) == len(rows) else np.arange(len(rows))
            state, self.engine_ = stream.learn(state, rows, stream.order, seed)
        self._hold(state)

    def resume(
        self,
        X: Any,
        T: Any,
        *,
        sample_weight: Any = None,
        y_gradients: Any = None,
        gradient_weight: float = 1.0,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: Any = None,
        callback: Callable[[Network], object] | None = None,
        checkpoint: PathLike | None = None,
        checkpoint_interval: float | None = None,
        comm: Any = None,
    ) -> History:
        """Finish a loaded checkpoint's fit. It needs the same data, and keeps saving to the same file."""
        state = self._current()

        def take_up(given: Given) -> list[ModelFit]:
            fit = resumed_fit(state, Placement.of(self), *self._read_both(given), given.ranks)
            fit.options = _OPTIONS
            return [fit]

        held_out, derivatives = (X_val, y_val, sample_weight_val), (y_gradients, gradient_weight)
        given = Given((X, T, sample_weight), held_out, Ranks(comm), derivatives)
        fit_model(self, given, take_up, FitOptions(callback, checkpoint, checkpoint_interval, resumes=True))
        return self.history_

    def _show(self, fits: Sequence[ModelFit]) -> None:
        (fit,) = fits
        self._stream, self.engine_ = None, fit.engine or getattr(self, "engine_", "")
        self._hold(replace(fit.state, generator=fit.run.generator))

    def _take_edits(self, fits: Sequence[ModelFit]) -> None:
        fits[0].take_weights(self._current())

    def _conclude(self, fits: Sequence[ModelFit], warns: bool) -> None:
        self._show(fits)

    def save(self, path: files.PathOrFile, optimizer: bool = True) -> None:
        """Write the model to a path or a binary file. `optimizer=False` keeps only what prediction needs."""
        files.write(path, without_early_history(self._encode(optimizer)))

    def to_onnx(self, path: PathLike, *, dtype: Any = None) -> None:
        """Write an ONNX graph from `X`, with any number of rows, to `y`, in `dtype` or the weights' own."""
        from gpunn.storage.onnx_export import export

        export(path, ensemble_of(self, [self._current()], None, Head), dtype)

    def to_torch(self) -> Any:
        """A `torch.nn.Sequential` in `eval()` mode, with copies of the weights, that gives `predict`'s y."""
        from gpunn.storage.to_torch import to_torch

        return to_torch(ensemble_of(self, [self._current()], None, Head))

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
        # Unlike a file, a copy keeps the user's functions, so that its next fit can trace them again.
        return {
            "version": FORMAT_VERSION,
            **self._encode(True),
            "functions": self._state.architecture.functions,
        }

    def __setstate__(self, encoded: dict[str, Any]) -> None:
        self._restore(upgrade_model(encoded, check_version(encoded["version"], "This pickle")))
        self._state.architecture = replace(self._state.architecture, **encoded.get("functions", {}))


def _hyperparameters(
    optimizer: Optimizer | None, epochs: int, batch_size: int, shuffle: bool, schedule: str = "constant"
) -> Hyperparameters:
    if not isinstance(optimizer, SGD | Adam | None):
        raise ValueError(f"optimizer={optimizer!r} is unknown. Use gpunn.Adam(...) or gpunn.SGD(...).")
    return Hyperparameters(
        optimizer or Adam(),
        checks.whole_number("epochs", epochs),
        checks.whole_number("batch_size", batch_size),
        checks.flag("shuffle", shuffle),
        schedule=checks.one_of("schedule", schedule, ("constant", "cosine")),
    )
