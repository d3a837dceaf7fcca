"""JAX: a whole epoch under `jit` and `lax.scan`, with `vmap` over many models. Compilation is not timed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bench import field
from bench.contenders import Missing, batch_positions, decide, initial_weights
from bench.workloads import DROPOUT, Array, Workload


class Jax:
    def __init__(self, workload: Workload, X: Array, y: Array, device: str) -> None:
        if device == "cuda" and jax.default_backend() != "gpu":
            raise Missing("this JAX has no GPU back end")
        self.workload, self.device = workload, device
        self.encode = field.jax_encoder(workload.grid) if workload.grid else None
        self.X, self.y = jnp.asarray(X), jnp.asarray(y)
        self.initial = [jnp.asarray(weights) for weights in initial_weights(workload)]
        self.positions = jnp.asarray(batch_positions(workload))
        self.rows = int(self.positions.size)
        self.note = "vmap" if workload.models > 1 else ""
        self.epoch = jax.jit(self._epoch, donate_argnums=0)
        self.shuffle = jax.jit(lambda seed: jax.random.permutation(jax.random.key(seed), workload.rows))
        self.labels = jax.jit(lambda weights, X: self._forward(weights, X).argmax(axis=-1))

    def _affine(self, h: Array, matrix: Array, bias: Array) -> Array:
        dtype = jnp.bfloat16 if self.workload.precision == "bfloat16" else jnp.float32
        # On a GPU JAX's default for float32 is TF32, which is another workload.
        precision = "highest" if (self.device, self.workload.precision) == ("cuda", "float32") else None
        return jnp.matmul(h.astype(dtype), matrix.astype(dtype), precision=precision) + bias.astype(dtype)

    def _forward(self, weights: list[Array], h: Array, step: Array = None) -> Array:
        """`step` seeds the dropout, of which there is none without it."""
        if self.workload.modern:
            return self._modern(weights, h, step)
        if self.encode:
            weights, h = weights[:-1], self.encode(weights[-1], h)
        for i in range(0, len(weights), 2):
            h = self._affine(jax.nn.relu(h) if i else h, *weights[i : i + 2])
        return h.astype(jnp.float32)

    def _modern(self, weights: list[Array], x: Array, step: Array) -> Array:
        hidden = len(self.workload.layers) - 2
        dense, (s, g, w, b, *norms) = weights[: 2 * hidden + 2], weights[2 * hidden + 2 :]
        waves = g * jnp.cos(2 * jnp.pi * (w * x[:, None] + b))
        h = jnp.concatenate([s * x, waves.reshape(len(x), -1)], axis=1)
        for layer in range(hidden):
            gain, shift = norms[2 * layer : 2 * layer + 2]
            u = self._affine(h, *dense[2 * layer : 2 * layer + 2])
            a = jax.nn.silu(jax.nn.standardize(u, epsilon=1e-5) * gain + shift)
            if step is not None:
                key = jax.random.key(step.astype(jnp.int32) * hidden + layer)
                a = jnp.where(jax.random.bernoulli(key, 1 - DROPOUT, a.shape), a / (1 - DROPOUT), 0)
            h = a + h if layer else a
        return self._affine(h, *dense[-2:])

    def _loss(self, weights: list[Array], X: Array, y: Array, step: Array = None) -> Array:
        u = self._forward(weights, X, step)
        if self.workload.regression:
            return jnp.mean((u[:, 0] - y) ** 2) / 2
        return -jnp.sum(jax.nn.log_softmax(u) * jax.nn.one_hot(y, u.shape[1])) / len(y)

    def _epoch(self, state: Any, X: Array, y: Array, order: Array, positions: Array) -> Any:
        gradient = jax.vmap(jax.grad(self._loss)) if self.workload.models > 1 else jax.grad(self._loss)

        def step(state: Any, rows: Array) -> tuple[Any, None]:
            weights, m, v, t = state
            batch = [a.at[rows].get(mode="promise_in_bounds") for a in (X, y)]
            g = gradient(weights, *batch, t if self.workload.modern else None)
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
