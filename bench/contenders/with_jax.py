"""JAX: a whole epoch under `jit` and `lax.scan`, with `vmap` over many models. Compilation is not timed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench.contenders import Missing, batch_positions, decide, initial_weights
from bench.workloads import Array, Workload


class Jax:
    def __init__(self, workload: Workload, X: Array, y: Array, device: str) -> None:
        if device == "cuda" and jax.default_backend() != "gpu":
            raise Missing("this JAX has no GPU back end")
        self.workload, self.device = workload, device
        self.X, self.y = jnp.asarray(X), jnp.asarray(y)
        self.initial = [jnp.asarray(weights) for weights in initial_weights(workload)]
        self.positions = jnp.asarray(batch_positions(workload))
        self.rows = int(self.positions.size)
        self.note = "vmap" if workload.models > 1 else ""
        self.epoch = jax.jit(self._epoch, donate_argnums=0)
        self.shuffle = jax.jit(lambda seed: jax.random.permutation(jax.random.key(seed), workload.rows))
        self.labels = jax.jit(lambda weights, X: self._forward(weights, X).argmax(axis=-1))

    def _forward(self, weights: list[Array], h: Array) -> Array:
        dtype = jnp.bfloat16 if self.workload.precision == "bfloat16" else jnp.float32
        # On a GPU JAX's default for float32 is TF32, which is another workload.
        precision = "highest" if (self.device, self.workload.precision) == ("cuda", "float32") else None
        for i in range(0, len(weights), 2):
            h = jax.nn.relu(h) if i else h.astype(dtype)
            h = jnp.matmul(h, weights[i].astype(dtype), precision=precision) + weights[i + 1].astype(dtype)
        return h.astype(jnp.float32)

    def _loss(self, weights: list[Array], X: Array, y: Array) -> Array:
        u = self._forward(weights, X)
        if self.workload.regression:
            return jnp.mean((u[:, 0] - y) ** 2) / 2
        return -jnp.sum(jax.nn.log_softmax(u) * jax.nn.one_hot(y, u.shape[1])) / len(y)

    def _epoch(self, state: Any, X: Array, y: Array, order: Array, positions: Array) -> Any:
        gradient = jax.vmap(jax.grad(self._loss)) if self.workload.models > 1 else jax.grad(self._loss)

        def step(state: Any, rows: Array) -> tuple[Any, None]:
            weights, m, v, t = state
            g = gradient(weights, *(a.at[rows].get(mode="promise_in_bounds") for a in (X, y)))
            m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, m, g)
            v = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, v, g)
            rate = self.workload.learning_rate * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            weights = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), weights, m, v)
            return (weights, m, v, t + 1), None

        # Unrolling saves the loop's own cost, which shows on a GPU and in small steps.
        unroll = 4 if self.device == "cuda" or max(self.workload.layers) <= 128 else 1
        return jax.lax.scan(step, state, order[positions], unroll=unroll)[0]

    def fit(self, epochs: int) -> None:
        rng = np.random.default_rng(0)
        m, v = ([jnp.zeros_like(weights) for weights in self.initial] for _ in range(2))
        state = ([jnp.copy(weights) for weights in self.initial], m, v, jnp.float32(1))
        for epoch in range(epochs):
            # JAX shuffles by sorting, which on a CPU is far slower than NumPy's way.
            order = self.shuffle(epoch) if self.device == "cuda" else rng.permutation(self.workload.rows)
            state = self.epoch(state, self.X, self.y, order, self.positions)
        self.weights = state[0]
        for weights in self.weights:
            weights.block_until_ready()

    def predict(self, X: Array) -> Array:
        return self.labels(self.weights, X).block_until_ready()

    def outcome(self, rows: int) -> Array:
        outputs = jax.jit(self._forward)(self.weights, self.X[:rows])
        return decide(np.asarray(outputs), self.workload.regression)
