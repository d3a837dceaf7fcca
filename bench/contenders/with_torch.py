"""PyTorch three ways. Compilation and capture are not timed.

eager    autograd and fused Adam
graph    the same, many steps to one captured CUDA graph
compile  forward, backward and Adam as one `torch.compile` graph; on a GPU that is captured too
"""

from collections.abc import Callable

import torch
from torch.nn import functional

from bench import field
from bench.contenders import Missing, batch_positions, decide, initial_weights
from bench.workloads import DROPOUT, Array, Workload


def prepare(device: str, precision: str) -> None:
    if device == "cuda" and not torch.cuda.is_available():
        raise Missing("this PyTorch has no GPU back end")
    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    torch.set_flush_denormal(True)


def capture(work: Callable[[], None]) -> Callable[[], None]:
    """Record `work` as a CUDA graph, after the run on a side stream that capture needs."""
    side = torch.cuda.Stream()  # type: ignore[no-untyped-call, unused-ignore]
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(2):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    replay: Callable[[], None] = graph.replay
    return replay


class Torch:
    def __init__(self, workload: Workload, X: Array, y: Array, device: str, variant: str) -> None:
        prepare(device, workload.precision)
        self.workload, self.device = workload, device
        self.encode = field.torch_encoder(workload.grid, device) if workload.grid else None
        self.X, self.y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)
        self.initial = [torch.as_tensor(weights, device=device) for weights in initial_weights(workload)]
        self.weights = [weights.clone() for weights in self.initial]
        self.positions = torch.as_tensor(batch_positions(workload), device=device).long()
        self.rows = self.positions.numel()
        self.note = "batched products" if workload.models > 1 else ""
        self.captured = device == "cuda" and variant != "eager"
        self.moments: list[Array] = []
        self.step = self._compiled_step() if variant == "compile" else self._eager_step()
        if self.captured:
            steps = len(self.positions)
            self.chunk = self.positions[: max(n for n in range(1, 33) if steps % n == 0)].clone()
            self.replay = capture(lambda: self._steps(self.chunk))

    def _modern(self, weights: list[Array], x: Array, training: bool) -> Array:
        hidden = len(self.workload.layers) - 2
        dense, (s, g, w, b, *norms) = weights[: 2 * hidden + 2], weights[2 * hidden + 2 :]
        waves = g * torch.cos(2 * torch.pi * torch.addcmul(b, w, x[:, None]))
        h = torch.cat([s * x, waves.flatten(1)], dim=1)
        for layer in range(hidden):
            gain, shift = norms[2 * layer : 2 * layer + 2]
            u = torch.addmm(dense[2 * layer + 1], h, dense[2 * layer])
            a = functional.silu(functional.layer_norm(u, gain.shape, gain, shift))
            a = functional.dropout(a, DROPOUT, training)
            h = a + h if layer else a
        return torch.addmm(dense[-1], h, dense[-2])

    def _forward(self, weights: list[Array], h: Array, training: bool = False) -> Array:
        if self.workload.modern:
            return self._modern(weights, h, training)
        if self.encode:
            weights, h = weights[:-1], self.encode(weights[-1], h)
        affine = torch.baddbmm if self.workload.models > 1 else torch.addmm
        low = self.workload.precision == "bfloat16"
        for i in range(0, len(weights), 2):
            operands = (weights[i + 1], h.relu_() if i else h, weights[i])
            h = affine(*(operand.bfloat16() for operand in operands)) if low else affine(*operands)
        return h.float() if low else h

    def _loss(self, weights: list[Array], rows: Array) -> Array:
        # embedding is PyTorch's fast gather of rows, for an index of any shape.
        u, y = self._forward(weights, functional.embedding(rows, self.X), training=True), self.y.take(rows)
        if self.workload.regression:  # Adam does not feel the scale of a mean over models
            return functional.mse_loss(u.squeeze(-1), y)
        return functional.cross_entropy(u, y)

    def _eager_step(self) -> Callable[[Array], None]:
        weights = [weights.requires_grad_() for weights in self.weights]
        adam = torch.optim.Adam(weights, self.workload.learning_rate, fused=True, capturable=self.captured)

        def step(rows: Array) -> None:
            adam.zero_grad()
            self._loss(weights, rows).backward()
            adam.step()

        step(self.positions[0])
        self.moments = [moment for state in adam.state.values() for moment in state.values()]
        return step

    def _compiled_step(self) -> Callable[[Array], None]:
        first, second = ([torch.zeros_like(weights) for weights in self.weights] for _ in range(2))
        t, rate = torch.zeros((), device=self.device), torch.zeros((), device=self.device)
        self.moments = [*first, *second, t, rate]

        def step(rows: Array) -> None:
            gradients = torch.func.grad(self._loss)(self.weights, rows)
            for w, m, v, g in zip(self.weights, first, second, gradients, strict=True):
                m.lerp_(g, 0.1)
                v.lerp_(g * g, 0.001)
                w.sub_(rate * m / (v.sqrt() + 1e-8))
            # The rate is stored for the next step, or the compiler would redo its powers for every
            # weight. So the very first step only starts the moments.
            t.add_(1)
            rate.copy_(self.workload.learning_rate * (1 - 0.999 ** (t + 1)).sqrt() / (1 - 0.9 ** (t + 1)))

        compiled: Callable[[Array], None] = torch.compile(step, fullgraph=True, dynamic=False)
        compiled(self.positions[0])
        return compiled

    def _steps(self, batches: Array) -> None:
        for rows in batches.unbind():
            self.step(rows)

    def _wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def fit(self, epochs: int) -> None:
        torch.manual_seed(0)
        with torch.no_grad():  # in place, as compiled and captured steps hold these addresses
            for weights, initial in zip(self.weights, self.initial, strict=True):
                weights.copy_(initial)
            for moment in self.moments:
                moment.zero_()
        for _ in range(epochs):
            batches = torch.randperm(self.workload.rows, device=self.device).take(self.positions)
            if self.captured:
                for start in range(0, len(batches), len(self.chunk)):
                    self.chunk.copy_(batches[start : start + len(self.chunk)])
                    self.replay()
            else:
                self._steps(batches)
        self._wait()

    def predict(self, X: Array) -> Array:
        with torch.inference_mode():
            labels = self._forward(self.weights, X).argmax(dim=-1)
        self._wait()
        return labels

    def outcome(self, rows: int) -> Array:
        X = self.X[:rows].expand(self.workload.models, -1, -1) if self.workload.models > 1 else self.X[:rows]
        with torch.no_grad():
            return decide(self._forward(self.weights, X).cpu().numpy(), self.workload.regression)
