"""What `MLPClassifier` and `MLPRegressor` share: turning a call of `fit` into a job for the training loop."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from gpunn import checks
from gpunn.data import reading
from gpunn.data.arrays import is_sparse
from gpunn.data.rows import Rows
from gpunn.engines.device import weight_type
from gpunn.engines.ops import Dataset
from gpunn.errors import warn
from gpunn.estimators.fitted import FittedMLP
from gpunn.estimators.fitting import NOTHING, Fitting, Given
from gpunn.estimators.inputs import Problem, read_X, warn_of_bad_scale
from gpunn.estimators.predicting import Predicting
from gpunn.estimators.settings import Settings, read_settings
from gpunn.inference import inspection
from gpunn.inference.predictor import Predictor
from gpunn.layers.architecture import Array
from gpunn.model import RunOptions, resumed_job
from gpunn.network import keep_buffer
from gpunn.state import State
from gpunn.training import randomness
from gpunn.training.job import Job, begin_run
from gpunn.training.ranks import Ranks


def is_stochastic(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit needs solver='adam' or 'sgd', not 'lbfgs'.")
    return True


class BaseMLP(Fitting, Predicting, FittedMLP):
    def _keep_parameters(self, given: dict[str, Any]) -> None:
        for name, value in given.items():
            if name not in ("self", "__class__"):
                setattr(self, name, value)

    def _settings(self) -> Settings:
        return read_settings(self)

    def _read_targets(
        self, y: Any, rows: int, name: str, classes: Array, ranks: Ranks
    ) -> tuple[Array, Array]:
        """The targets, and the classes: those given, or else those of every rank's y."""
        raise NotImplementedError

    def _adopt_targets(self, problem: Problem, continues_fit: bool, ranks: Ranks) -> tuple[Rows, Rows | None]:
        """Check the targets against this estimator; returns the rows with their final weights."""
        raise NotImplementedError

    def _target_scaling(self, rows: Rows, ranks: Ranks) -> Array:
        return None

    def _continues_fit(self) -> bool:
        return bool(self.warm_start) and self.__sklearn_is_fitted__()

    def _read(
        self, training: Given, held_out: Given, ranks: Ranks, continues_fit: bool, classes: Array = None
    ) -> Problem:
        """`classes` are those that the targets must be among, where they are known ahead."""
        reading.check_validation_arguments(*held_out)
        dtype, shares = weight_type(self.precision), []
        # Ahead of all else that the ranks share, since these decide what that is.
        asked = (
            self.standardize,
            self.early_stopping,
            str(getattr(self, "class_weight", None)),
            self.batch_size,
        )
        ranks.check_same("The settings", (type(self).__name__, *asked, continues_fit, held_out[0] is None))
        if continues_fit:
            self._network()
        for suffix, (X, y, weights) in (("", training), ("_val", held_out))[: 1 + (held_out[0] is not None)]:
            X = read_X(self, X, not (continues_fit or suffix), f"X{suffix}")
            reading.check_finite(f"X{suffix}", X, dtype)
            targets, classes = self._read_targets(y, X.shape[0], f"y{suffix}", classes, ranks)
            shares.append(
                Rows(
                    Dataset(X, targets),
                    reading.read_weights(weights, X.shape[0], dtype, f"sample_weight{suffix}"),
                )
            )
        outputs = [len(classes) if s.data.targets.ndim == 1 else s.data.targets.shape[1] for s in shares]
        if outputs[-1] != outputs[0]:
            raise ValueError(
                f"y_val has {outputs[-1]} outputs, but y has {outputs[0]}. Give both the same columns."
            )
        ranks.check_same("The features", (self.n_features_in_, list(getattr(self, "feature_names_in_", ()))))
        ranks.check_same("The number of outputs", outputs[0])
        if not ranks.sum(shares[0].total_weight) > 0:
            raise ValueError("sample_weight is zero for every row. Give at least one row a positive weight.")
        named = training[0] if hasattr(training[0], "columns") else shares[0].data.X
        validation = shares[1] if shares[1:] else None
        return Problem(shares[0], validation, self, named, outputs[0], classes, is_sparse(training[1]))

    def _begin(self, problem: Problem, ranks: Ranks, continues_fit: bool, incremental: bool = False) -> Job:
        """The generator is used in scikit-learn's order: weights, validation split, then row orders."""
        settings, X = self._settings(), problem.rows.data.X
        if problem.reader is not self:
            validate_data(self, problem.named_X, reset=not continues_fit, skip_check_array=True)
        rows, validation = self._adopt_targets(problem, continues_fit, ranks)
        generator = self._generator()
        state = self._starting_state(
            (X.shape[1], *settings.hidden, problem.outputs), settings, generator, continues_fit
        )
        recipe = replace(settings.recipe, epochs=1) if incremental else settings.recipe
        if state.architecture.loss == "half_squared_error":  # scikit-learn reports the mean over the outputs
            recipe = replace(recipe, loss_scale=1 / problem.outputs)
        if not incremental:
            state.optimizer = None  # scikit-learn starts a new optimizer even on a warm start
        if recipe.lbfgs_evaluations and validation:
            raise ValueError("X_val needs solver='adam' or 'sgd', not 'lbfgs'.")
        split = (
            self._split(rows, generator, ranks)
            if settings.early_stopping and not validation
            else (None, None)
        )
        run = begin_run(state, recipe, settings.placement, randomness.state_of(generator))
        run.rows, run.validation_rows = split
        job = Job(state, settings.placement, rows, validation)
        if not continues_fit:
            self._scale(job, problem, settings, ranks)
        if (
            self.batch_size != "auto"
            and not recipe.lbfgs_evaluations
            and recipe.batch_size > max(ranks.gather(len(job.rows)))
        ):
            message = f"batch_size={self.batch_size} is clipped to the {len(job.rows)} rows."
            warn(message, UserWarning)
        return job

    def _generator(self) -> np.random.RandomState:
        """With no seed this is NumPy's global generator, as in scikit-learn."""
        seed = self.random_state
        return randomness.generator_for(
            check_random_state(None) if seed is None or seed is np.random else seed
        )

    def _starting_state(
        self, sizes: tuple[int, ...], settings: Settings, generator: Any, continues_fit: bool
    ) -> State:
        architecture = self._architecture(sizes, settings.activations)
        if not continues_fit:
            dtype = weight_type(self.precision)
            parameters = randomness.initial_parameters(architecture, self.activation, generator, dtype)
            return State(architecture, parameters, settings.dropout)
        state = self._network()._state.copy()
        if state.architecture.sizes != sizes:
            raise ValueError(
                f"The fitted layers have {state.architecture.sizes} units, but hidden_layer_sizes and "
                f"the data now ask for {sizes}. Keep them as they were, or fit with warm_start=False."
            )
        state.architecture, state.dropout = architecture, settings.dropout
        return state

    def _split(self, rows: Rows, generator: Any, ranks: Ranks) -> tuple[Array, Array]:
        from sklearn.model_selection import train_test_split

        targets = rows.data.targets
        binary = is_classifier(self) and targets.shape[1:] == (1,) and ranks.size == 1
        fraction = checks.number("validation_fraction", self.validation_fraction, 0, 1, closed="neither")
        everything = np.arange(len(rows), dtype=np.int32)
        stratify = targets.ravel() if binary else None
        kept, held_out = train_test_split(
            everything, test_size=fraction, random_state=generator, stratify=stratify
        )
        if ranks.sum(len(held_out)) < 2:
            raise ValueError(
                f"The validation set is too small: validation_fraction={fraction} of {len(rows)} rows is "
                f"{len(held_out)}. Raise it, give more rows, or pass X_val and y_val."
            )
        return kept, held_out

    def _scale(self, job: Job, problem: Problem, settings: Settings, ranks: Ranks) -> None:
        """From the rows that are trained on, and no others."""
        if not settings.standardize:
            if not ranks.rank:
                warn_of_bad_scale(problem, getattr(self, "feature_names_in_", None), not is_classifier(self))
            return
        rows, whole = job.rows, job.rows is problem.rows
        inputs = problem.standardising if whole else None
        inputs = rows.standardising(rows.data.X, ranks) if inputs is None else inputs
        problem.standardising = inputs if whole else problem.standardising
        job.state.input_scaling, job.state.target_scaling = inputs, self._target_scaling(rows, ranks)

    def _show(self, job: Job) -> None:
        self._publish(job.state, job.engine or getattr(self, "engine_", ""))

    def _conclude(self, job: Job) -> None:
        if not isinstance(self.random_state, int | np.integer):
            randomness.move_on(self._generator(), job.first_generator, job.run.generator)
        self._show(job)

    def _run(
        self,
        job: Job,
        ranks: Ranks,
        options: RunOptions,
        continues_fit: bool = False,
        incremental: bool = False,
    ) -> None:
        earlier = self._network()._state.parameters if continues_fit else None
        self._train(
            [job], ranks, options, lambda: self._show(job), lambda: [self._network()._state], not incremental
        )
        if not incremental and not ranks.rank:
            warn_if_unconverged([job])
        keep_buffer(job.state, earlier)
        self._conclude(job)

    def _fit(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        self._settings()
        continues_fit = self._continues_fit()
        self._run(
            self._begin(self._read(training, held_out, ranks, continues_fit), ranks, continues_fit),
            ranks,
            options,
            continues_fit,
        )

    def _partial_fit(self, training: Given, classes: Array, ranks: Ranks) -> Self:
        self._settings()
        whole_fit = {"early_stopping": True, "learning_rate": "cosine", "class_weight": "balanced"}
        for name, value in whole_fit.items():
            if getattr(self, name, None) == value:
                raise ValueError(
                    f"partial_fit does not support {name}={value!r}, which needs a whole fit. Use fit."
                )
        continues_fit = self.__sklearn_is_fitted__()
        problem = self._read(training, NOTHING, ranks, continues_fit, classes)
        job = self._begin(problem, ranks, continues_fit, incremental=True)
        self._run(job, ranks, RunOptions(), continues_fit, incremental=True)
        return self

    def _resumed(self, problem: Problem, ranks: Ranks) -> Job:
        rows, validation = self._adopt_targets(problem, True, ranks)
        return resumed_job(self._network()._state, self._settings().placement, rows, validation, ranks)

    def _resume(self, training: Given, held_out: Given, ranks: Ranks, options: RunOptions) -> None:
        self._run(self._resumed(self._read(training, held_out, ranks, True), ranks), ranks, options)

    def _predictor(self) -> tuple[Predictor, str]:
        return self._network()._predictor, self.device

    def hidden_features(self, X: Any, layer: int = -1) -> Array:
        """The activations of a hidden layer, (rows, units). `layer` indexes `hidden_layer_sizes`."""
        hidden = self._network()._state.architecture.depth - 1
        if not isinstance(layer, int | np.integer) or not -hidden <= layer < hidden:
            way_out = f"Use {-hidden} to {hidden - 1}." if hidden else "Fit a model that has one."
            raise ValueError(f"layer={layer!r} is not one of the {hidden} hidden layers. {way_out}")
        return self._map(X, lambda _, h, dtype: h[0].T.astype(dtype, copy=False), 1 + layer % hidden)

    def input_gradients(self, X: Any) -> Array:
        """The derivative of `predict`, or of `predict_proba`, by each feature.

        (rows, features) for one output or for the second of two classes; else (rows, outputs, features).
        """
        predictor, X = self._network()._predictor, read_X(self, X, reset=False)
        gradients = inspection.input_gradients(predictor, predictor.device_for(self.device, X), X)
        return gradients[:, 0] if gradients.shape[1] == 1 else gradients

    def to_sklearn(self) -> Any:
        """scikit-learn's own estimator with these weights, and any standardisation folded into them."""
        from gpunn.storage.to_sklearn import to_sklearn

        return to_sklearn(self)


def warn_if_unconverged(jobs: list[Job]) -> None:
    """A cosine schedule is meant to run to its end, so that is no cause."""
    late = [job for job in jobs if job.run.ended in ("epochs", "stalled") and job.recipe.schedule != "cosine"]
    if not late:
        return
    recipe, which = late[0].recipe, "" if len(jobs) == 1 else f" for {len(late)} of {len(jobs)} models"
    cause = f"Maximum iterations ({recipe.epochs}) reached"
    if recipe.lbfgs_evaluations and late[0].state.progress.epochs < recipe.epochs:
        cause = "L-BFGS ran out of max_fun or found no lower loss"
    solver = "lbfgs" if recipe.lbfgs_evaluations else "Stochastic Optimizer"
    message = (
        f"{solver}: {cause}{which} before the loss had settled. Raise max_iter, or try standardize=True."
    )
    warn(message, ConvergenceWarning)
