"""gpunn and scikit-learn, timed through the public `fit`: checks, set-up and the L2 penalty included."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.contenders import NotApplicable, decide
from bench.workloads import MODERN, Array, Workload


def settings(workload: Workload, epochs: int) -> dict[str, Any]:
    return {
        "hidden_layer_sizes": workload.layers[1:-1],
        "batch_size": workload.batch,
        "learning_rate_init": workload.learning_rate,
        "max_iter": epochs,
        "n_iter_no_change": np.inf,
        "random_state": 0,
        **(MODERN if workload.modern else {}),
        **({"encoding": hash_grid(workload)} if workload.grid else {}),
    }


def hash_grid(workload: Workload) -> Any:
    import gpunn

    if not hasattr(gpunn, "HashGrid"):
        raise NotApplicable("it has no encoding")
    return workload.grid and gpunn.HashGrid(*workload.grid, bounds=(0, 1))


def require(function: Any, *parameters: str) -> None:
    """scikit-learn, or another checkout of gpunn, may lack what a workload asks for."""
    if missing := [name for name in parameters if name not in inspect.signature(function).parameters]:
        raise NotApplicable(f"it has no {', '.join(missing)}")


def outcome(models: list[Any], X: Array, regression: bool) -> Array:
    """Each model's predictions of host rows."""
    outputs = [model.predict(X)[:, None] if regression else model.predict_proba(X) for model in models]
    return decide(np.stack(outputs), regression)


class Sklearn:
    def __init__(self, workload: Workload, X: Array, y: Array) -> None:
        from sklearn.neural_network import MLPClassifier, MLPRegressor

        self.kind = MLPRegressor if workload.regression else MLPClassifier
        require(self.kind, *settings(workload, 1))
        self.workload, self.X, self.y = workload, X, y
        self.rows = workload.rows * workload.models
        self.note = ""

    def estimator(self, epochs: int) -> Any:
        return self.kind(**settings(self.workload, epochs))

    def fit(self, epochs: int) -> None:
        from sklearn.utils.parallel import Parallel, delayed

        models = [self.estimator(epochs).set_params(random_state=i) for i in range(self.workload.models)]
        if len(models) == 1:
            self.models = [models[0].fit(self.X, self.y)]
        else:  # a process a core is scikit-learn's best way to train many
            self.models = Parallel(n_jobs=-1)(delayed(model.fit)(self.X, self.y) for model in models)
            self.note = "joblib on every core"

    def predict(self, X: Array) -> Array:
        return self.models[0].predict(X)

    def outcome(self, rows: int) -> Array:
        return outcome(self.models, self.X[:rows], self.workload.regression)


class Gpunn:
    def __init__(self, workload: Workload, X: Array, y: Array, device: str, engine: str) -> None:
        import gpunn

        self.kind: Any = gpunn.MLPRegressor if workload.regression else gpunn.MLPClassifier
        require(self.kind, *settings(workload, 1))
        self.workload, self.device, self.engine = workload, device, engine
        self.host_X, self.X, self.y = X, X, y
        self.rows = workload.rows * workload.models
        self.note = ""
        self.synchronize: Callable[[], None] = lambda: None
        if device == "cuda":
            import cupy

            self.X, self.y = cupy.asarray(X), cupy.asarray(y)
            self.synchronize = cupy.cuda.runtime.deviceSynchronize

    def estimator(self, epochs: int) -> Any:
        options = {"engine": self.engine, "device": self.device, "precision": self.workload.precision}
        return self.kind(**settings(self.workload, epochs), **options)

    def fit(self, epochs: int) -> None:
        import gpunn

        many = self.workload.models > 1
        self.model = self.estimator(epochs)
        if many:
            self.model = gpunn.MLPEnsembleRegressor(
                self.model, n_estimators=self.workload.models, random_state=0
            )
        try:
            self.model.fit(self.X, self.y)
        except ValueError as error:
            if self.engine == "auto" or "engine" not in str(error):
                raise
            raise NotApplicable(str(error)) from error
        self.synchronize()
        self.models = self.model.estimators_ if many else [self.model]
        self.note = self.models[0].engine_

    def predict(self, X: Array) -> Array:
        predicted = self.model.predict(X)
        self.synchronize()
        return predicted

    def outcome(self, rows: int) -> Array:
        spaced = self.models[:: max(1, len(self.models) // 32)]  # a thousand separate calls would take long
        return outcome(spaced, self.host_X[:rows], self.workload.regression)
