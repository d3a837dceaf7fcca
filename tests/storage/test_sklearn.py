import pandas as pd
import pytest
from sklearn import neural_network

import gpunn
from gpunn import MLPClassifier, MLPEnsembleRegressor, MLPRegressor
from tests.storage.models import CLASSES, SIGNAL, TARGETS, X, bent, log_cosh
from tests.support import assert_close

BASE = {"hidden_layer_sizes": (5, 4), "max_iter": 5, "random_state": 0, "learning_rate_init": 0.05}
OURS = BASE | {"standardize": True, "device": "cpu"}


@pytest.mark.parametrize("kind", [*CLASSES, *TARGETS])
def test_to_sklearn_and_back(kind):
    table, y = pd.DataFrame(X, columns=list("abcd")), (CLASSES | TARGETS)[kind]
    ours = MLPClassifier(**OURS) if kind in CLASSES else MLPRegressor(kind, **OURS)
    theirs = ours.set_params(precision="float64", activation="sigmoid").fit(table, y).to_sklearn()
    assert type(theirs) is getattr(neural_network, type(ours).__name__)
    for model in (theirs, gpunn.from_sklearn(theirs)):
        assert model.loss_curve_ == ours.loss_curve_
        if kind in CLASSES:
            assert (model.predict(table) == ours.predict(table)).all()
            assert_close(model.predict_proba(table), ours.predict_proba(table))
        else:
            assert_close(model.predict(table), ours.predict(table))
        assert len(model.partial_fit(table, y).loss_curve_) == 6


@pytest.mark.parametrize("options", [{"solver": "lbfgs"}, {"early_stopping": True}])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_from_sklearn_copies_the_model(dtype, options, tmp_path):
    theirs = neural_network.MLPClassifier(**BASE, **options).fit(X.astype(dtype), CLASSES["text"])
    gpunn.from_sklearn(theirs).save(tmp_path / "model")
    ours = gpunn.load(tmp_path / "model")
    assert (ours.precision, ours.n_iter_, ours.loss_) == (
        theirs.coefs_[0].dtype,
        theirs.n_iter_,
        theirs.loss_,
    )
    assert_close(ours.coefs_, theirs.coefs_, 0)
    assert_close(ours.predict_proba(X), theirs.predict_proba(X), 1e-5)


def test_what_cannot_be_expressed_is_refused_by_name():
    for activation in ("gelu", ["relu", "tanh"]):
        with pytest.raises(ValueError, match=r"cannot express activation=.*(gelu|tanh)"):
            MLPClassifier(**OURS, activation=activation).fit(X, CLASSES["binary"]).to_sklearn()
    with pytest.raises(ValueError, match="cannot express a MLPEnsembleRegressor"):
        MLPEnsembleRegressor().to_sklearn()
    with pytest.raises(ValueError, match=r"fitted is a MLPRegressor. Give scikit-learn's"):
        gpunn.from_sklearn(MLPRegressor())


@pytest.mark.parametrize(
    "options",
    [
        {"embedding": 2},
        {"layer_norm": True},
        {"residual": True},
        {"loss": "quantile", "quantile": [0.1, 0.9]},
    ],
)
def test_layers_that_scikit_learn_lacks_are_refused_by_name(options):
    model = MLPRegressor(**OURS, **options).fit(X, TARGETS["quantile"])
    with pytest.raises(ValueError, match=f"cannot express {list(options)[-1]}="):
        model.to_sklearn()


def test_what_acts_on_training_alone_is_left_behind():
    options = {"frozen_layers": 1, "missing_targets": "ignore", "weight_averaging": 0.9}
    model = MLPRegressor(log_cosh, **OURS, **options).fit(X, SIGNAL)
    assert_close(model.to_sklearn().predict(X), model.predict(X), 1e-5)
    with pytest.raises(ValueError, match=r"cannot express activation=Activation\(bent\)"):
        MLPRegressor(**OURS, activation=bent).fit(X, SIGNAL).to_sklearn()
