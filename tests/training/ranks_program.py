"""What each process of test_ranks.py runs. A failed assertion ends them all."""

import contextlib
import io
import sys
import warnings

import numpy as np
import pytest
from mpi4py import MPI

import gpunn
from tests.support import assert_close, problem

comm, (device, folder) = MPI.COMM_WORLD, sys.argv[1:]
warnings.simplefilter("ignore")
BATCH, LENGTHS = 8, [43, 24, 16][: comm.size]
X, labels = problem(sum(LENGTHS), 4, 3, "cross_entropy")
X, names = X * [1, 10, 100, 1] + 5, np.array(["a", "bb", "ccc"])[labels]
owner = np.repeat(np.arange(comm.size), LENGTHS)
names[(owner == 1) & (names == "ccc")] = "a"  # one shard lacks a class
mine = owner == comm.rank
options = {
    "hidden_layer_sizes": 5,
    "shuffle": False,
    "max_iter": 3,
    "precision": "float64",
    "standardize": True,
}

# One process sees the same batches if each shard is filled up to the longest with rows of weight zero.
places = np.full((comm.size, 48), -1)
for rank, length in enumerate(LENGTHS):
    places[rank, :length] = np.flatnonzero(owner == rank)
places = places.reshape(comm.size, -1, BATCH).swapaxes(0, 1).ravel()


def together_and_alone(cls, y, engine, **more):
    more |= options
    held_out = {"X_val": X[mine][:5], "y_val": y[mine][:5]}
    together = cls(batch_size=BATCH, random_state=comm.rank, device=device, engine=engine, **more).fit(
        X[mine], y[mine], comm=comm, **held_out
    )
    held_out = {name: np.concatenate(comm.allgather(part)) for name, part in held_out.items()}
    alone = cls(batch_size=BATCH * comm.size, random_state=0, device="cpu", **more)
    alone.fit(X[places], y[places], places >= 0, **held_out)
    for name in ("coefs_", "intercepts_", "validation_scores_", "validation_loss_curve_"):
        assert_close(getattr(together, name), getattr(alone, name), 1e-9)
    assert_close(together.coefs_, comm.bcast(together.coefs_), 0)
    assert together.engine_ == engine
    return together


for engine in ("eager", "compiled") if device == "cpu" else ("graph", "fused"):
    model = together_and_alone(
        gpunn.MLPClassifier, names, engine, class_weight="balanced", early_stopping=True, max_grad_norm=0.3
    )
    assert model.classes_.tolist() == ["a", "bb", "ccc"]
    together_and_alone(gpunn.MLPRegressor, X[:, 1] * X[:, 0], engine, solver="sgd")
    together_and_alone(gpunn.MLPRegressor, X[:, 1], engine, embedding=2, layer_norm=True)

# With equal shards the loss and the dropout masks are one process's too.
rows = np.arange(BATCH * comm.size * 2).reshape(2, comm.size, BATCH)
nets = [
    gpunn.Network([4, 5, 3], dropout=0.3, random_state=0, precision="float64", device=d)
    for d in (device, "cpu")
]
own = rows[:, comm.rank].ravel()
shared = nets[0].fit(X[own], labels[own], 2, BATCH, shuffle=False, comm=comm)
assert_close(
    shared.loss,
    nets[1].fit(X[rows.ravel()], labels[rows.ravel()], 2, BATCH * comm.size, shuffle=False).loss,
    1e-9,
)
assert_close(nets[0].theta, nets[1].theta, 1e-9)

solved = [gpunn.MLPClassifier(solver="lbfgs", random_state=0, device=d, **options) for d in (device, "cpu")]
assert_close(solved[0].fit(X[mine], names[mine], comm=comm).coefs_, solved[1].fit(X, names).coefs_, 1e-9)


def classifier(**more):
    return gpunn.MLPClassifier(
        5, batch_size=BATCH, max_iter=4, random_state=0, device=device, early_stopping=True, **more
    )


def fail(model):
    if comm.rank == 1 and model.n_iter_ == 3:
        raise OSError("the callback failed")


with contextlib.redirect_stdout(io.StringIO()) as printed:
    unbroken = classifier(verbose=True).fit(X[mine], names[mine], comm=comm)
assert bool(printed.getvalue()) == (comm.rank == 0)
path = f"{folder}/run-{comm.rank}"
with pytest.raises((OSError, RuntimeError), match="the callback failed"):
    classifier().fit(X[mine], names[mine], comm=comm, checkpoint=path, checkpoint_interval=0, callback=fail)
resumed = gpunn.load(f"{folder}/run-0")
comm.Barrier()
assert resumed.n_iter_ == 2
assert_close(resumed.resume(X[mine], names[mine], comm=comm).coefs_, unbroken.coefs_, 0)
assert classifier().fit(X[mine], names[mine], comm=comm, callback=lambda _: comm.rank == 1).n_iter_ == 1

last = comm.rank == comm.size - 1
for data, more, message in [
    ((X[mine] * (np.nan if last else 1), names[mine]), {}, "NaN"),
    ((X[mine][:, : 4 - last], names[mine]), {}, "features must be the same"),
    ((X[mine], names[mine][last:]), {}, "inconsistent numbers"),
    ((X[mine][: 0 if last else None], names[mine][: 0 if last else None]), {}, "0 sample"),
    ((X[mine], names[mine]), {"encoding": gpunn.HashGrid(table_size=16)}, "comm cannot go with encoding"),
    ((X[mine], names[mine]), {"alpha": float(last)}, "settings must be the same"),
    ((X[mine], names[mine]), {"standardize": last}, "settings must be the same"),
    ((X[mine], names[mine]), {"engine": "graph" if device == "cpu" else "compiled"}, "cannot run this model"),
]:
    with pytest.raises(ValueError, match=message):
        classifier(**more).fit(*data, comm=comm)
print("done")
