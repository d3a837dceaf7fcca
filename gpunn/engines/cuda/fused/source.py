"""The ops as lines of CUDA: recording the step gives the source of the `fused` kernel. Needs no device.

A buffer is a NumPy array that is never read. It stands for a piece of shared memory, so that the
slices and transposes which backprop takes of it turn into offsets and steps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gpunn.engines.cuda.source import source
from gpunn.engines.ops import Task
from gpunn.layers import backprop
from gpunn.layers.architecture import Array, Layout

THREADS = 256
KERNEL = "train<Net>"
STORED_TYPES = {
    "bool": "bool",
    "int8": "signed char",
    "uint8": "unsigned char",
    "int16": "short",
    "uint16": "unsigned short",
    "int32": "int",
    "uint32": "unsigned",
    "int64": "long long",
    "uint64": "unsigned long long",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
}
_WARPS, _SCHEDULERS = THREADS // 32, 4
_PACK_BYTES = 16
_TILES = {"float32": (64, 32), "float64": (64, 32, 16)}  # at least a pack for each of 8 lanes
_TILE_OVERHEAD = 16  # a tile's barriers, counted as rows
_HELD_INPUTS, _HELD_TARGETS = 16, 4  # values of the next tile in each thread's registers
_FILES = (
    *("activations.cuh", "dropout.cuh", "gather.cuh", "losses.cuh", "optimizers.cuh"),
    *(f"fused_{name}.cuh" for name in ("block", "product", "layers", "gather", "update")),
    "fused_train.cu",
)


@dataclass(frozen=True)
class Variant:
    """All of a task that is compiled in. Rates, strides and the numbers of rows and models are arguments."""

    layout: Layout
    activations: tuple[str, ...]
    loss: str
    dtype: str
    optimizer: tuple[str, int, bool, bool]  # its name, its moments, and whether it penalises and clips
    drops: tuple[bool, ...]
    stored: tuple[str, str]  # the dtypes of the inputs and of the targets
    scaled: tuple[bool, bool]  # likewise
    labels: bool

    @classmethod
    def of(cls, task: Task) -> Variant:
        stack, data, architecture = task.stack, task.data, task.stack.architecture
        assert stack.optimizer is not None
        return cls(
            stack.layout,
            architecture.activations,
            architecture.loss,
            stack.dtype.name,
            (stack.optimizer, len(stack.moments), stack.penalised, stack.clipped),
            tuple(stack.drops(layer) for layer in range(1, architecture.depth)),
            (data.X.dtype.name, data.targets.dtype.name),
            (stack.input_scaling is not None, stack.target_scaling is not None),
            data.targets.ndim == 1,
        )


@dataclass(frozen=True)
class Program:
    source: str
    tile: int  # rows
    shared_bytes: int
    global_gradient: int  # its length for one model; 0 where it lies in shared memory
    ops: int  # in a step


def _template(name: str, *arguments: object) -> str:
    return f"{name}<{', '.join(str(a).lower() if isinstance(a, bool) else str(a) for a in arguments)}>"


def _register_tile(rows: int, columns: int, heights: Sequence[int], widths: Sequence[int]) -> tuple[int, ...]:
    """The sums that a lane keeps, high and wide, and the warps' worth of work that the product then is."""

    def parts(height: int, width: int) -> int:
        return math.ceil(rows / (4 * height)) * math.ceil(columns / (8 * width))

    def cost(shape: tuple[int, int]) -> int:
        """Large tiles load less for each multiplication, and small ones keep every scheduler at work."""
        return math.ceil(parts(*shape) / _SCHEDULERS) * (math.prod(shape) + 2 * sum(shape))

    best = min(itertools.product(heights, widths), key=cost)
    return (*best, parts(*best))


class SourceOps:
    """Every op before `update` runs once for each tile of a batch."""

    def __init__(self, variant: Variant, tile: int, gradient_on_chip: bool) -> None:
        self._variant, self._tile, self._gradient_on_chip = variant, tile, gradient_on_chip
        self._pack = _PACK_BYTES // np.dtype(variant.dtype).itemsize
        self._starts: dict[int, tuple[Array, str, int]] = {}
        self._used = {"shared": 0, "gradient": 0}
        self._prepare: list[str] = []
        self._take_tile: list[str] = []
        self._end_step: list[str] = []
        self._ops = self._next_warp = 0
        self.theta, self.gradient = self._weights("shared"), self._weights("gradient")
        self._used["shared"] += self._used["gradient"] if gradient_on_chip else 0
        sizes = variant.layout.sizes
        self.inputs, self._targets = self._with_ones(sizes[0]), self._values(sizes[-1])
        self._spare: list[Array] = []
        # Since the last barrier. The previous step's update may still be at work when a tile begins.
        self._read = {id(gradient.base) for gradient in self.gradient}
        self._written = {id(theta.base) for theta in self.theta}

    def _buffer(self, space: str, lines: int, length: int) -> Array:
        """Lines lie an odd number of packs apart, which keeps products free of bank conflicts."""
        buffer = np.empty((1, lines, (math.ceil(length / self._pack) | 1) * self._pack), self._variant.dtype)
        self._starts[id(buffer)] = buffer, space, self._used[space]
        self._used[space] += buffer.size
        return buffer[:, :, :length]

    def _weights(self, space: str) -> list[Array]:
        layout = self._variant.layout
        layers = zip(layout.shapes, itertools.pairwise(layout.sizes))
        return [self._buffer(space, *shape).mT[:, :units, : 1 + inputs] for shape, (inputs, units) in layers]

    def _values(self, units: int) -> Array:
        return self._buffer("shared", units, self._tile)

    def _with_ones(self, units: int) -> Array:
        h = self._values(1 + units)
        self._prepare.append(f"fill_ones({self._matrix(h)});")
        return h

    def _result(self, units: int) -> Array:
        for number, spare in enumerate(self._spare):
            if spare.shape[1] >= units:
                return self._spare.pop(number)[:, :units]
        return self._values(units)

    def _locate(self, view: Array) -> tuple[str, int]:
        buffer, space, start = self._starts[id(view.base)]
        return space, start + (view.ctypes.data - buffer.ctypes.data) // view.itemsize

    def _matrix(self, view: Array) -> str:
        space, offset = self._locate(view)
        steps = (stride // view.itemsize for stride in view.strides[1:])
        return f"{_template('Matrix', *view.shape[1:], *steps)}{{model.{space} + {offset}}}"

    def _wait_for(self, reads: Sequence[Array], writes: Sequence[Array]) -> None:
        """A barrier, if an op since the last one is in the way of the next."""
        read, written = ({id(view.base) for view in views} for views in (reads, writes))
        if (read | written) & self._written or written & self._read:
            self._take_tile.append("__syncthreads();")
            self._read, self._written, self._next_warp = set(), set(), 0
        self._read |= read
        self._written |= written

    def _call(self, function: str, *arguments: Array) -> None:
        spelled = (a if isinstance(a, str) else self._matrix(a) for a in arguments)
        self._take_tile.append(f"{function}({', '.join(spelled)});")
        self._ops += 1

    def gather(self) -> None:
        self._wait_for([], [self.inputs, self._targets])
        self._call("gather", "model, feed", self.inputs[:, 1:], self._targets)

    def product(self, a: Array, b: Array, out: Array = None) -> Array:
        # What outlives a tile is a sum over the batch's rows, which each later tile adds to.
        adds = "false" if out is None else "model.first_row > 0"
        out = self._result(a.shape[1]) if out is None else out
        # Where an operand's packs run along the sum, a lane may take any number of its lines.
        heights = (1, 2, 3, 4) if a.strides[2] == a.itemsize else (1, 2, 4)
        widths = (1, 2, 3, 4, 5) if b.strides[1] == b.itemsize else range(self._pack, 5, self._pack)
        height, width, parts = _register_tile(out.shape[1], out.shape[2], heights, widths)
        self._wait_for([a, b], [out])
        self._call(_template("product", height, width, self._next_warp), a, b, out, adds)
        self._next_warp = (self._next_warp + parts) % _WARPS
        return out

    def _on_layer(self, function: str, layer: int) -> str:
        activation, drops = self._variant.activations[layer - 1], self._variant.drops[layer - 1]
        return _template(function, f"activation::{activation}", layer, drops)

    def activate(self, layer: int, u: Array) -> Array:
        h = self._with_ones(u.shape[1])
        self._wait_for([u], [h])
        self._call(self._on_layer("activate", layer), "model", u, h[:, 1:])
        return h

    def loss(self, u: Array) -> Array:
        self._wait_for([u], [self._targets])
        self._call(f"take_loss<loss::{self._variant.loss}>", "model", u, self._targets)
        self._spare.append(u.base[:, :, : self._tile])
        return self._targets

    def times_slope(self, layer: int, error: Array, u: Array, h: Array) -> Array:
        self._wait_for([error], [u])
        self._call(self._on_layer("times_slope", layer), "model", error, u)
        self._spare.append(error.base[:, :, : self._tile])
        return u

    def update(self) -> None:
        name, *options = self._variant.optimizer
        self._end_step.append(f"{_template('update', 'Theta', f'optimizer::{name}', *options)}(model);")
        self._ops += 1

    def _declarations(self) -> list[str]:
        variant, layout = self._variant, self._variant.layout
        layers = [
            _template("Layer", start, columns, self._locate(theta)[1], theta.strides[2] // theta.itemsize)
            for start, (_, columns), theta in zip(layout.offsets, layout.shapes, self.theta)
        ]
        inputs = _template("Table", "X", layout.sizes[0], _HELD_INPUTS, variant.scaled[0], False)
        targets = _template("Table", "Y", layout.sizes[-1], _HELD_TARGETS, variant.scaled[1], variant.labels)
        return [
            *(f"using {name} = {STORED_TYPES[dtype]};" for name, dtype in zip("XY", variant.stored)),
            f"using Inputs = {inputs};",
            f"using Targets = {targets};",
            f"using Theta = {_template('Parameters', layout.size, *layers)};",
            f"static constexpr int WEIGHTS = {self._used['gradient']}, SHARED = {self._used['shared']};",
            f"static constexpr int HIDDEN_LAYERS = {len(variant.activations)};",
            f"static constexpr bool GRADIENT_ON_CHIP = {int(self._gradient_on_chip)};",
        ]

    def program(self) -> Program:
        members = self._declarations()
        for signature, body in (
            ("prepare(Model& model)", self._prepare),
            ("take_tile(Model& model, Feed<Inputs, Targets>& feed)", self._take_tile),
            ("end_step(Model& model)", self._end_step),
        ):
            members += [f"static __device__ __forceinline__ void {signature} {{"]
            members += [*(f"    {line}" for line in body), "}"]
        lines = [
            f"using T = {STORED_TYPES[self._variant.dtype]};",
            f"constexpr int THREADS = {THREADS}, TILE = {self._tile};",
            source(*_FILES),
            *["struct Net {", *(f"    {member}" for member in members), "};\n"],
        ]
        shared_bytes = 8 * _WARPS + self._used["shared"] * np.dtype(self._variant.dtype).itemsize
        global_gradient = 0 if self._gradient_on_chip else self._used["gradient"]
        return Program("\n".join(lines), self._tile, shared_bytes, global_gradient, self._ops)


@lru_cache(maxsize=256)
def _record(variant: Variant, tile: int, gradient_on_chip: bool) -> Program:
    ops = SourceOps(variant, tile, gradient_on_chip)
    backprop.training_step(ops)
    return ops.program()


def program_for(task: Task, shared_bytes: int) -> Program:
    """The best program that needs no more shared memory than this; if there is none, the smallest."""
    variant, tiles = Variant.of(task), _TILES[task.stack.dtype.name]
    by_cost = sorted(tiles, key=lambda tile: math.ceil(task.batch / tile) * (tile + _TILE_OVERHEAD))
    programs = (_record(variant, tile, on_chip) for on_chip in (True, False) for tile in by_cost)
    fitting = next((program for program in programs if program.shared_bytes <= shared_bytes), None)
    return fitting or _record(variant, min(tiles), False)
